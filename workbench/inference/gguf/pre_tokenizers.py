"""Finds llama.cpp's name for the way in which a byte-level tokenizer splits text before it merges bytes.

A GGUF file holds only that name. With a wrong one the model loads and answers, but from other ids. So the
steps in tokenizer.json are compared with what each name stands for, and a tokenizer like none is refused.
"""

import json
from typing import Any, NamedTuple, NoReturn

from tokenizers import Tokenizer

from workbench.errors import WorkbenchError

Json = dict[str, Any]

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = _WORDS + r"|\p{N}{1,3}|" + _REST
_QWEN2 = _WORDS + r"|\p{N}|" + _REST
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class PreTokenizer(NamedTuple):
    """What llama.cpp does for one value of `tokenizer.ggml.pre`."""

    name: str
    patterns: tuple[str, ...]
    """Regular expressions that split the text in turn, as tokenizer.json spells them."""
    ignores_merges: bool
    """Whether a word that is in the vocabulary is taken whole, whatever the merges would make of it."""


PRE_TOKENIZERS = (
    PreTokenizer("gpt-2", (_GPT2,), False),
    PreTokenizer("smollm", (_DIGIT, _GPT2), False),
    PreTokenizer("llama-bpe", (_LLAMA3,), True),
    PreTokenizer("dbrx", (_LLAMA3,), False),
    PreTokenizer("qwen2", (_QWEN2,), False),
    PreTokenizer("tekken", (_TEKKEN,), True),
)


def steps_of(component: Json | None) -> list[Json]:
    """Flatten a normalizer or a pre-tokenizer of tokenizer.json into the steps that it takes."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    parts = component.get("pretokenizers") or component.get("normalizers") or []
    return [step for part in parts for step in steps_of(part)]


def refuse_tokenizer(what: str, found: object) -> NoReturn:
    """Raise the error for a part of tokenizer.json that has no known counterpart in llama.cpp."""
    shown = json.dumps(found, ensure_ascii=False)[:300]
    raise WorkbenchError(
        f"wb knows nothing in llama.cpp that matches its {what}: {shown}",
        where="tokenizer.json",
        fix="A guess would change the ids. Give --llama-cpp DIR to use the converter of a llama.cpp "
        "checkout, which knows more tokenizers, or use --format hf.",
    )


def _patterns(steps: list[Json]) -> tuple[str, ...] | None:
    """Return the regular expressions that the steps amount to, or None if they do anything else."""
    *splits, byte_level = steps
    if byte_level["type"] != "ByteLevel" or byte_level.get("add_prefix_space"):
        return None
    patterns = []
    for step in splits:
        keeps_matches = (step.get("behavior"), step.get("invert")) in (("Isolated", False), ("Removed", True))
        if step["type"] == "Digits" and step["individual_digits"]:
            patterns.append(_DIGIT)
        elif step["type"] == "Split" and keeps_matches and "Regex" in step["pattern"]:
            patterns.append(step["pattern"]["Regex"])
        else:
            return None
    if byte_level.get("use_regex", True):
        patterns.append(_GPT2)
    return tuple(patterns)


def _merges_reach_every_token(tokenizer: Json) -> bool:
    """Whether merging each token's bytes gives that token, in which case `ignore_merges` changes nothing."""
    merging = tokenizer | {"model": tokenizer["model"] | {"ignore_merges": False}}
    model = Tokenizer.from_str(json.dumps(merging)).model
    added = {token["content"] for token in tokenizer["added_tokens"]}
    return all(len(model.tokenize(text)) == 1 for text in tokenizer["model"]["vocab"] if text not in added)


def identify(tokenizer: Json) -> str:
    """Return llama.cpp's name for the pre-tokenizer of a byte-level tokenizer.json, or raise."""
    steps = steps_of(tokenizer["pre_tokenizer"])
    patterns = _patterns(steps)
    ignores_merges = bool(tokenizer["model"].get("ignore_merges"))
    if patterns is not None and not tokenizer["model"]["merges"] and not ignores_merges:
        return "gpt-2"  # every byte is a token, however the text is split
    same_splits = [known for known in PRE_TOKENIZERS if known.patterns == patterns]
    for known in same_splits:
        if known.ignores_merges == ignores_merges:
            return known.name
    if not same_splits:
        refuse_tokenizer("pre-tokenizer", steps)
    if not _merges_reach_every_token(tokenizer):
        refuse_tokenizer("pre-tokenizer", {"ignore_merges": ignores_merges, "steps": steps})
    return same_splits[0].name
