"""Checks that an export makes the same ids of a prompt as wb does, and stops at the same tokens.

A model with either fault loads and answers, so either one fails the export.
"""

import string
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product, zip_longest
from typing import Any

from tokenizers import Tokenizer

from workbench.data.dataset import IGNORED
from workbench.data.rendering import render_chat
from workbench.data.stored_tokenizer import stored_tokenizer
from workbench.data.tokenizer import opening_ids
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.inference.checked_rows import CheckedRows
from workbench.inference.export_record import ExportRecord
from workbench.inference.stopping import predictor_for
from workbench.models.config import model_folder
from workbench.nn.prompts import text_prompt

PROBES = (
    "What is 12 + 3456? It's 3468, I'LL say; McDonald's paid $7.50 in 2024.",
    "a  1, b   22,\tc\t\t333 and    four spaces\n\n1. one\n  2. two",
    "Emoji 😀👍🏽 in a row🚀. 你好，世界！今天是10月1日。Naïve café.",
    "def mean(values):\n    return sum(values) / len(values)  # see ./a/b\n//c",
)
"""Prompts that every export is given, besides the held-out ones."""
_FRAGMENTS = (
    "the", " and", "Mc", "HE", "'s", "'LL", "7", "2024", "1234567", " ", "  ", "    ", "\t", "\n", "\n\n",
    "\r\n", ".", "/", "(", "$", "...", "é", "你好", "，", "😀",
)  # fmt: skip
"""Pre-tokenizers differ in where they cut between such pieces, so each is put after each."""
_TOKENS_PER_PROBE = 2000
_PLAIN = frozenset(string.ascii_letters + string.digits + string.punctuation + " \t\r\n")
_FIX = "It would not answer as it was trained to, so nothing was written. --no-check writes it all the same."

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Prompter:
    """How the program that reads an export tokenizes."""

    name: str
    encode: Callable[[str, bool], list[int]]
    """Gives a text's ids: with BOS, if the second argument is true and the export asks for one."""
    encode_chat: Callable[[Messages], list[int]] | None
    """Gives a conversation's ids, by the export's own template. None if it cannot run a template."""


def _wrong_ids(prompter: Prompter, tokenizer: Any, what: str, found: list, expected: list) -> WorkbenchError:
    start = next(index for index, (one, other) in enumerate(zip_longest(found, expected)) if one != other)
    theirs, ours = (tokenizer.convert_ids_to_tokens(ids[start : start + 4]) for ids in (found, expected))
    message = f"gives other ids for {what}: {theirs} where the model expects {ours}"
    return WorkbenchError(message, where=prompter.name, fix=_FIX, exit_code=1, code="wrong_ids")


def _prompts(record: ExportRecord, rows: CheckedRows | None) -> Iterator[tuple[str, Messages]]:
    """Yield the prompts to compare, each with what to call it."""
    for probe in PROBES:
        yield "a test prompt", [{"role": "user", "content": probe}]
    if not record.prompt_format.is_text:
        turns = zip(
            ("system", "user", "assistant", "user"), ("Be brief.", "Hi", "Hello.", "Why?"), strict=True
        )
        yield "a test conversation", [{"role": role, "content": content} for role, content in turns]
    for case in rows.cases if rows else []:
        if case.messages:
            yield f"the prompt at {case.file}:{case.line}", case.messages


def _is_plain_chat(messages: Messages) -> bool:
    """Servers rewrite tool calls, and continue a last turn of the assistant's, before the template runs."""
    is_plain = all(set(turn) == {"role", "content"} and turn["role"] != "tool" for turn in messages)
    return is_plain and messages[-1]["role"] == "user"


def _stored(record: ExportRecord) -> Tokenizer | None:
    source = record.source
    return stored_tokenizer(record.prompt_format.tokenizer, model_folder(source.project, source.model))


def check_prompts(prompter: Prompter, record: ExportRecord, rows: CheckedRows | None) -> int:
    """Raise unless each prompt gets the ids that `wb chat` gives it. Return how many were compared.

    Two differences are not the export's doing, and only draw a warning: transformers may depart from
    tokenizer.json, and llama.cpp does not apply NFC.
    """
    tokenizer, is_text, stored = record.prompt_format.tokenizer, record.prompt_format.is_text, _stored(record)
    compared, excused = 0, []
    for what, messages in _prompts(record, rows):
        expected = None
        with suppress(WorkbenchError):  # a template may refuse a system prompt
            expected = record.prompt_format.encode(messages)
        if expected is None:
            continue
        if is_text:
            text = messages[-1]["content"]
            # Only wb leaves out a second BOS, where the text spells one.
            adds_bos = text_prompt(tokenizer, text) != tokenizer.encode(text, add_special_tokens=False)
            found = prompter.encode(text, adds_bos)
        else:
            adds_bos = False
            text = render_chat(tokenizer, messages, None, True, record.template_kwargs)
            if prompter.encode_chat and _is_plain_chat(messages):
                found = prompter.encode_chat(messages)
            else:
                found = prompter.encode(text, False)
        compared += 1
        if found == expected:
            continue
        opening = opening_ids(tokenizer) if adds_bos else []
        accepted = [expected]
        if stored:
            accepted.append(opening + stored.encode(text, add_special_tokens=False).ids)
        composed = unicodedata.normalize("NFC", text)
        if found not in accepted and (
            composed == text or prompter.encode(composed, adds_bos) not in accepted
        ):
            raise _wrong_ids(prompter, tokenizer, what, found, expected)
        if not what.startswith("a test"):
            excused.append(what)
    if excused:
        message = (
            f"gives other ids than training did for {len(excused)} held-out prompts, such as {excused[0]}"
        )
        fix = "transformers departs from tokenizer.json there, or the text is not in Unicode's NFC."
        record.source.findings.append(Finding("warning", prompter.name, message, fix))
    return compared


def _splitting_probes(tokenizer: Tokenizer) -> Iterator[str]:
    """Yield texts on which any other pre-tokenizer shows, if it can change ids with this vocabulary."""
    for first in _FRAGMENTS:
        yield "x".join(first + second + third for second, third in product(_FRAGMENTS, ("", "1")))
    # A token that one pre-tokenizer would cut through, or that no merge leads to, shows on its own text.
    added = tokenizer.get_added_tokens_decoder()
    ids = [[index] for index in range(tokenizer.get_vocab_size()) if index not in added]
    texts = [text for text in tokenizer.decode_batch(ids) if _PLAIN.issuperset(text)]
    for start in range(0, len(texts), _TOKENS_PER_PROBE):
        yield "\n".join(texts[start : start + _TOKENS_PER_PROBE])


def check_splitting(prompter: Prompter, record: ExportRecord) -> int:
    """Raise unless a byte-level tokenizer splits as tokenizer.json says. Return the number of texts."""
    tokenizer = record.prompt_format.tokenizer
    stored = _stored(record) or tokenizer.backend_tokenizer
    probes = [*PROBES, *_splitting_probes(stored)]
    for text in probes:
        found, expected = prompter.encode(text, False), stored.encode(text, add_special_tokens=False).ids
        if found != expected:
            raise _wrong_ids(prompter, tokenizer, "a test of the pre-tokenizer", found, expected)
    return len(probes)


def check_stopping(
    name: str,
    stops_at: Callable[[int], bool],
    declared: Collection[int],
    record: ExportRecord,
    rows: CheckedRows | None,
) -> list[int]:
    """Raise unless the export stops at each token that wb stops at, and return those tokens.

    It must not stop at another token that it `declared` a stop, or that the model learnt to write.
    """
    tokenizer = record.prompt_format.tokenizer
    stops = sorted(token for token in predictor_for(record).stop_token_ids if 0 <= token < len(tokenizer))
    written: set[int] = set(tokenizer.convert_tokens_to_ids(record.source.project.settings.data.add_tokens))
    for example in rows.examples if rows else []:
        written |= _special_in_answer(example.labels.tolist(), tokenizer, stops, record)
    for token in [*stops, *sorted({*declared, *written} - {*stops})]:
        if stops_at(token) != (token in stops):
            text = f"{tokenizer.convert_ids_to_tokens(token)!r} (id {token})"
            message = f"does not stop at {text}, which ends the model's answers"
            if token not in stops:
                message = f"stops at {text}, which does not end the model's answers"
            raise WorkbenchError(message, where=name, fix=_FIX, exit_code=1, code="wrong_stop")
    return stops


def _special_in_answer(labels: Sequence[int], tokenizer: Any, stops: list[int], record: ExportRecord) -> set:
    """Return the added tokens that an answer has before its end. llama.cpp stops at some by their name."""
    if IGNORED not in labels[1:] or record.source.project.settings.data.train_on_prompt:
        return set()  # the loss mask does not say what the answer is
    return set(labels).intersection(tokenizer.added_tokens_decoder).difference(stops)
