"""Writes a trained model's tokenizer as the files of its source, with only training's changes made to them.

transformers 5 saves a tokenizer that transformers 4 cannot load, and without the SentencePiece model that
llama.cpp's converter reads. Training changes at most the added tokens, the chat template, and which tokens
pad and end a text.
"""

from pathlib import Path
from typing import Any

from workbench.data.tokenizer import ORIGINAL_EOS, read_tokenizer, tokenizer_files
from workbench.files import remove
from workbench.nn.saved_config import Json, read_json, write_json
from workbench.nn.source_files import copy_file, is_own_file

_CONFIG = "tokenizer_config.json"
_FAST = "tokenizer.json"
_TEMPLATE = "chat_template.jinja"


def _edit(path: Path, changes: Json, removed: tuple[str, ...] = ()) -> None:
    """Change keys of a JSON file, if it exists."""
    if path.is_file():
        content = {key: value for key, value in read_json(path).items() if key not in removed}
        write_json(path, content | changes)


def _set_special_token(folder: Path, role: str, token: str | None) -> None:
    for name in (_CONFIG, "special_tokens_map.json"):  # transformers 4 may prefer either
        _edit(folder / name, {role: token})


def _set_template(folder: Path, template: str) -> None:
    had_file = (folder / _TEMPLATE).is_file()
    (folder / _TEMPLATE).write_text(template, "utf-8")
    remove(folder / "additional_chat_templates")
    _edit(folder / "chat_template.json", {"chat_template": template})  # a processor's
    # Programs from before 2025 look for it only in the config.
    if not had_file or "chat_template" in read_json(folder / _CONFIG):
        _edit(folder / _CONFIG, {"chat_template": template})


def _add_tokens(folder: Path, tokens: dict[int, Any]) -> None:
    """Write added tokens, given by id, into each file that lists such tokens."""
    flags = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
    entries = {index: {flag: getattr(token, flag) for flag in flags} for index, token in tokens.items()}
    listed = {entry["id"]: entry for entry in read_json(folder / _FAST).get("added_tokens", [])}
    listed |= {index: {"id": index} | entry for index, entry in entries.items()}
    _edit(folder / _FAST, {"added_tokens": [listed[index] for index in sorted(listed)]})
    if (decoder := read_json(folder / _CONFIG).get("added_tokens_decoder")) is not None:
        decoder |= {str(index): entry for index, entry in entries.items()}
        _edit(folder / _CONFIG, {"added_tokens_decoder": decoder})
    _edit(folder / "added_tokens.json", {token.content: index for index, token in tokens.items()})


def _backend_json(tokenizer: Any) -> str:
    """Return all that decides the ids. The truncation and padding of the last call are cleared first."""
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    return backend.to_str()


def _is_same(found: Any, wanted: Any) -> bool:
    if (found.chat_template, found.special_tokens_map) != (wanted.chat_template, wanted.special_tokens_map):
        return False
    return _backend_json(found) == _backend_json(wanted)


def _copy_with_changes(tokenizer: Any, source: Path, folder: Path) -> bool:
    """Copy the source's files into `folder` and edit them. Return whether they now load as `tokenizer`."""
    for path in tokenizer_files(source):
        if path.name != "config.json" and is_own_file(path, source):
            copy_file(path, folder / path.relative_to(source))
    if not (folder / _FAST).is_file():
        (folder / _FAST).write_text(_backend_json(tokenizer), "utf-8")
    stated = read_json(folder / _CONFIG)
    if not (folder / "config.json").is_file() and "tokenizer_class" not in stated:  # as beside an adapter
        name = type(tokenizer).__name__.replace("TokenizersBackend", "PreTrainedTokenizerFast")
        write_json(folder / _CONFIG, stated | {"tokenizer_class": name})
    elif not stated:
        write_json(folder / _CONFIG, {})

    copied = read_tokenizer(str(folder))
    if _is_same(copied, tokenizer):
        return True
    known = copied.added_tokens_decoder
    if new := {index: token for index, token in tokenizer.added_tokens_decoder.items() if index not in known}:
        _add_tokens(folder, new)
    if tokenizer.pad_token != copied.pad_token:
        _set_special_token(folder, "pad_token", tokenizer.pad_token)
    if tokenizer.chat_template != copied.chat_template and isinstance(tokenizer.chat_template, str):
        _set_template(folder, tokenizer.chat_template)
    del copied
    return _is_same(read_tokenizer(str(folder)), tokenizer)


def _can_replace_eos(tokenizer: Any, folder: Path, token_id: int) -> bool:
    """Whether naming this token as EOS leaves the ids of every prompt as they are."""
    if "eos_token" in str(tokenizer.chat_template) or tokenizer.eos_token_id == tokenizer("a").input_ids[-1]:
        return False
    # Loading makes EOS a special token, so both have to be special whichever is named.
    special = {entry["id"] for entry in read_json(folder / _FAST).get("added_tokens", []) if entry["special"]}
    return {token_id, tokenizer.eos_token_id} <= special


def _set_end_of_turn(tokenizer: Any, folder: Path, stops: list[int], new_stops: list[int]) -> None:
    """Make a newly learnt stop token the tokenizer's EOS, which is the only one that some servers read.

    wb itself goes on ending documents with the original, which is kept under the key `ORIGINAL_EOS`.
    """
    was_replaced = ORIGINAL_EOS in read_json(folder / _CONFIG)  # by an earlier run
    if not new_stops and not was_replaced:
        return
    if stops and tokenizer.eos_token_id not in stops and _can_replace_eos(tokenizer, folder, stops[0]):
        token = tokenizer.convert_ids_to_tokens(stops[0])
        _set_special_token(folder, "eos_token", token)
        _edit(folder / _CONFIG, {ORIGINAL_EOS: {token: tokenizer.eos_token}})
    elif was_replaced:
        _set_special_token(folder, "eos_token", tokenizer.eos_token)
        _edit(folder / _CONFIG, {}, removed=(ORIGINAL_EOS,))


def save_tokenizer(
    tokenizer: Any, folder: Path, source: Path | None, stops: list[int], new_stops: list[int]
) -> None:
    """Write the tokenizer into `folder`, after the model's config.json.

    `stops` are the stop tokens of training, and `new_stops` those of them that the source did not have.
    """
    try:
        is_copied = source is not None and _copy_with_changes(tokenizer, source, folder)
    except Exception:  # transformers raises many kinds. If the disk is at fault, saving below says so
        is_copied = False
    if not is_copied:  # the right ids come before the spelling
        for path in tokenizer_files(folder):
            if path.name != "config.json" and path.suffix != ".model":
                path.unlink()
        tokenizer.save_pretrained(folder)
    _set_end_of_turn(tokenizer, folder, stops, new_stops)
