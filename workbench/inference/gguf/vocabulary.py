"""Describes a tokenizer to llama.cpp: its tokens, how they merge, BOS, the stop tokens and the chat template.

Two kinds are known. Byte-level BPE, as in Llama 3 and Qwen, is given by its merges. SentencePiece-style BPE,
as in Mistral and Gemma, is given by a score for each token: llama.cpp makes the best-scoring merge first.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gguf import Keys, TokenType

from workbench.data.tokenizer import opening_ids
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.inference.gguf.architecture import Metadata
from workbench.inference.gguf.pre_tokenizers import Json, identify, refuse_tokenizer, steps_of
from workbench.inference.gguf.quantization import FILE_NAME

SPACE = "▁"
"""What SentencePiece writes for a space."""
STOP_KEYS = (
    Keys.Tokenizer.EOS_ID,
    Keys.Tokenizer.EOT_ID,
    Keys.Tokenizer.EOM_ID,
    Keys.Tokenizer.FIM_PAD_ID,
    Keys.Tokenizer.FIM_REP_ID,
    Keys.Tokenizer.FIM_SEP_ID,
)
"""llama.cpp reads no list of stop tokens, but it stops at the token under each of these keys."""
STOP_LIST_KEY = "tokenizer.ggml.eos_token_ids"
"""The list of them that Ollama reads."""
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_LOWEST_SCORE = -1e9


@dataclass
class Vocabulary:
    """All that a GGUF file says about a tokenizer."""

    tokens: dict[int, str]
    types: dict[int, TokenType]
    scores: dict[int, float] | None = None
    metadata: Metadata = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    def metadata_for(self, rows: int) -> Metadata:
        """Return the file's keys, for an embedding of so many rows. llama.cpp needs one token for each."""
        ids = range(rows)
        metadata = self.metadata | {
            Keys.Tokenizer.LIST: [self.tokens.get(index, f"[UNUSED_ROW_{index}]") for index in ids],
            Keys.Tokenizer.TOKEN_TYPE: [int(self.types.get(index, TokenType.UNUSED)) for index in ids],
        }
        if self.scores is not None:
            metadata[Keys.Tokenizer.SCORES] = [self.scores.get(index, _LOWEST_SCORE) for index in ids]
        return metadata

    def warn(self, message: str) -> None:
        """Record a way in which llama.cpp's ids can differ from those of training."""
        self.findings.append(Finding("warning", FILE_NAME, message))


def tokenizer_json(tokenizer: Any, folder: Path) -> Json:
    """Return the tokenizer as tokenizer.json defines it, with the tokens that training added.

    The steps that split text are read from the file in `folder`, since transformers may swap them for others.
    """
    loaded = json.loads(tokenizer.backend_tokenizer.to_str())
    path = folder / "tokenizer.json"
    if not path.is_file():
        return loaded
    stored = json.loads(path.read_bytes())
    loaded["model"]["ignore_merges"] = stored["model"].get("ignore_merges", False)
    return loaded | {key: stored.get(key) for key in ("normalizer", "pre_tokenizer")}


def _add_byte_level(vocabulary: Vocabulary, definition: Json) -> None:
    normalizers = steps_of(definition["normalizer"])
    if normalizers == [{"type": "NFC"}]:
        message = "llama.cpp does not apply NFC, so an accent typed apart from its letter gives other ids"
        vocabulary.findings.append(Finding("note", FILE_NAME, message))
    elif normalizers:
        refuse_tokenizer("normalizer", normalizers)
    merges = [" ".join(pair) for pair in definition["model"]["merges"]]
    vocabulary.metadata |= {
        Keys.Tokenizer.MODEL: "gpt2",
        Keys.Tokenizer.PRE: identify(definition),
        # llama.cpp insists on a merge. No byte is written as this character, so this one never applies.
        Keys.Tokenizer.MERGES: merges or [f"{SPACE} {SPACE}"],
    }


def _refuse_unless_sentencepiece(definition: Json) -> None:
    """Raise unless the text is merged as a whole, with ▁ for each space and bytes for unknown characters."""
    replace_spaces = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    normalizers, splits = steps_of(definition["normalizer"]), steps_of(definition["pre_tokenizer"])
    if any(step not in (replace_spaces, {"type": "Prepend", "prepend": SPACE}) for step in normalizers):
        refuse_tokenizer("normalizer", normalizers)
    if replace_spaces in normalizers:
        # Gemma splits at spaces, when none is left.
        is_known = all(step["type"] == "Split" and step["pattern"] == {"String": " "} for step in splits)
    else:
        is_known = [step.get("replacement") for step in splits] == [SPACE]
        # Splitting before each ▁ changes nothing, unless a token has one inside it.
        if is_known and splits[0].get("split", True):
            is_known = not any(SPACE in right for _, right in definition["model"]["merges"])
    if not is_known:
        refuse_tokenizer("pre-tokenizer", splits)
    model = definition["model"]
    # Gemma has a token for the tab in place of that for its byte.
    spellings = [{f"<0x{byte:02X}>", chr(byte) if byte < 128 else None} for byte in range(256)]
    if not model["byte_fallback"] or any(model["vocab"].keys().isdisjoint(either) for either in spellings):
        refuse_tokenizer("lack of a token for every byte", {"byte_fallback": model["byte_fallback"]})


def _add_sentencepiece(vocabulary: Vocabulary, definition: Json) -> None:
    _refuse_unless_sentencepiece(definition)
    ids, merges = definition["model"]["vocab"], definition["model"]["merges"]
    vocabulary.scores = {}
    for rank, (left, right) in enumerate(merges):
        vocabulary.scores.setdefault(ids[left + right], -float(rank))
    for text, index in ids.items():
        if _BYTE_TOKEN.fullmatch(text):
            vocabulary.types[index] = TokenType.BYTE
        elif SPACE in text and index in vocabulary.scores:
            # Gemma lists runs of spaces as added tokens too, which llama.cpp would print as ▁▁.
            vocabulary.types[index] = TokenType.NORMAL
    vocabulary.metadata |= {Keys.Tokenizer.MODEL: "llama", Keys.Tokenizer.PRE: "default"}

    # SentencePiece itself, like llama.cpp, joins any two neighbours that make a token.
    listed = set(map(tuple, merges))
    for text, index in ids.items():
        if vocabulary.types[index] != TokenType.NORMAL:
            continue
        for left, right in ((text[:cut], text[cut:]) for cut in range(1, len(text))):
            if left in ids and right in ids and (left, right) not in listed:
                vocabulary.warn(
                    f"llama.cpp joins {left!r} and {right!r}, which tokenizer.json does not merge, "
                    "so some text gets other ids"
                )
                return


def _add_space_prefix(vocabulary: Vocabulary, tokenizer: Any, prompt: list[int], is_text: bool) -> None:
    """Say whether a space goes before the text.

    llama.cpp puts one both at the start and after every added token, or at neither. A tokenizer that puts
    one only at the start is matched where it matters: in the prompts that the model was trained on.
    """
    marker = next(iter(tokenizer.get_added_vocab()), "")
    at_start, after_token = (
        SPACE in "".join(tokenizer.tokenize(text)).removeprefix(marker) for text in ("a", f"{marker}a")
    )
    adds_space = at_start
    if at_start and not after_token and not is_text:
        adds_space = prompt[0] not in tokenizer.added_tokens_decoder
        if adds_space:
            vocabulary.warn("llama.cpp puts a space after each special token of a chat, and training did not")
        else:
            message = "chats get the ids of training; a prompt without the template needs a space before it"
            vocabulary.findings.append(Finding("note", FILE_NAME, message))
    vocabulary.metadata[Keys.Tokenizer.ADD_PREFIX] = adds_space


def _stop_tokens(tokenizer: Any, stop_token_ids: list[int]) -> Metadata:
    # llama.cpp gives the template the first of these as `eos_token`, so that has to be the tokenizer's.
    stops = [token for token in dict.fromkeys([tokenizer.eos_token_id, *stop_token_ids]) if token is not None]
    if len(stops) > len(STOP_KEYS):
        message = f"the model has {len(stops)} stop tokens, and llama.cpp can be told of {len(STOP_KEYS)}"
        fix = "Shorten eos_token_id in its generation_config.json, or use --format hf."
        raise WorkbenchError(message, where="--format gguf", fix=fix)
    return dict(zip(STOP_KEYS, stops, strict=False)) | {STOP_LIST_KEY: stops}


def prompting_metadata(tokenizer: Any, stop_token_ids: list[int], prompt: list[int]) -> Metadata:
    """Return the keys that decide how a prompt begins, how a chat is written and where an answer ends.

    `prompt` is any prompt as training would encode it.
    """
    opening = opening_ids(tokenizer)
    if opening not in ([], [tokenizer.bos_token_id]):
        refuse_tokenizer("tokens before every text", tokenizer.convert_ids_to_tokens(opening))
    templates = tokenizer.chat_template
    if not isinstance(templates, dict):
        templates = {"default": templates}
    metadata = {
        # llama.cpp adds BOS to chats too, unless the template has written it. wb adds nothing to a chat.
        Keys.Tokenizer.ADD_BOS: bool(opening) and prompt[:1] == opening,
        Keys.Tokenizer.ADD_EOS: False,
        Keys.Tokenizer.BOS_ID: tokenizer.bos_token_id,
        Keys.Tokenizer.UNK_ID: tokenizer.unk_token_id,
        Keys.Tokenizer.PAD_ID: tokenizer.pad_token_id,
        Keys.Tokenizer.CHAT_TEMPLATE: templates.get("default"),
        Keys.Tokenizer.CHAT_TEMPLATE_N.format(name="tool_use"): templates.get("tool_use"),
    }
    stated = {key: value for key, value in metadata.items() if value is not None}
    return stated | _stop_tokens(tokenizer, stop_token_ids)


def _with_tokens(definition: Json, printed: Collection[str]) -> Vocabulary:
    tokens = {index: text for text, index in definition["model"]["vocab"].items()}
    vocabulary = Vocabulary(tokens, dict.fromkeys(tokens, TokenType.NORMAL))
    for token in definition["added_tokens"]:
        # llama.cpp matches both types before it splits the text. It leaves CONTROL out of its answers.
        is_hidden = token["special"] and token["content"] not in printed
        vocabulary.tokens[token["id"]] = token["content"]
        vocabulary.types[token["id"]] = TokenType.CONTROL if is_hidden else TokenType.USER_DEFINED
    for token in definition["added_tokens"]:
        if token["lstrip"] or token["rstrip"] or token["single_word"]:
            vocabulary.warn(f"llama.cpp ignores how {token['content']} treats its neighbours, such as spaces")
            break
    return vocabulary


def describe_vocabulary(
    tokenizer: Any, definition: Json, prompt: list[int], is_text: bool, printed: Collection[str]
) -> Vocabulary:
    """Describe a tokenizer, or raise if llama.cpp is not known to give its ids.

    `definition` is its `tokenizer_json`. `prompt` is any prompt as training would encode it: plain text if
    `is_text`, and else a chat. `printed` are special tokens that belong in an answer's text, such as tags.
    """
    model = definition["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        refuse_tokenizer("model", {key: model[key] for key in model if key not in ("vocab", "merges")})
    vocabulary = _with_tokens(definition, printed)
    if any(step["type"] == "ByteLevel" for step in steps_of(definition["pre_tokenizer"])):
        _add_byte_level(vocabulary, definition)
    else:
        _add_sentencepiece(vocabulary, definition)
        _add_space_prefix(vocabulary, tokenizer, prompt, is_text)
    return vocabulary
