"""Writes a trained model's config.json and generation_config.json in the spelling of its source.

transformers saves a config in the spelling of its own version, which an older one misreads without a word:
4.57 finds no `rope_theta` inside `rope_parameters`, and takes its default. So the source's file is kept, and
only the values that training changed are written into it.
"""

import json
from pathlib import Path
from typing import Any

import transformers

Json = dict[str, Any]

_DTYPE_KEYS = ("dtype", "torch_dtype")
_NOT_SETTINGS = {"transformers_version", "_name_or_path", "_commit_hash", *_DTYPE_KEYS}


def read_json(path: Path) -> Json:
    """Return the object in a JSON file, or an empty one if the file is missing or holds none.

    transformers loads a model whose generation_config.json is damaged, so saving must not fail on it either.
    """
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def write_json(path: Path, content: Json) -> None:
    """Write a JSON file as transformers lays it out."""
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8")


def as_list(token_ids: int | list[int] | None) -> list[int]:
    """Return an `eos_token_id` as a list."""
    if token_ids is None:
        return []
    return token_ids if isinstance(token_ids, list) else [token_ids]


def _settings(values: Json) -> Json:
    """Leave out, at every depth, the keys that say how a config was stored."""
    return {
        key: _settings(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if key not in _NOT_SETTINGS
    }


def _with_changes(stored: Json, before: Json, after: Json) -> Json:
    """Apply to `stored`, which transformers reads as `before`, the changes that lead to `after`."""
    result = {key: value for key, value in stored.items() if key in after or key not in before}
    for key, value in after.items():
        if key in before and before[key] == value:
            continue
        if all(isinstance(each.get(key), dict) for each in (stored, before, after)):
            result[key] = _with_changes(stored[key], before[key], value)
        else:
            result[key] = value
    return result


def _as_read(folder: Path) -> Json | None:
    """Return every setting that transformers reads from a folder's config, or None if it refuses it."""
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception:  # each family checks its own keys, and raises what it likes
        return None
    return _settings(json.loads(json.dumps(config.to_dict(), default=str)))


def _set_dtype(stored: Json, written: Json) -> None:
    """Put the dtype of the `written` config under whichever keys `stored` has for it, at every depth."""
    for key, value in stored.items():
        if key in _DTYPE_KEYS and value and written.get("dtype"):
            stored[key] = written["dtype"]
        elif isinstance(value, dict) and isinstance(written.get(key), dict):
            _set_dtype(value, written[key])


def respell_config(folder: Path, source: Path) -> None:
    """Replace the config.json that transformers wrote into `folder` by the source's, with the same values."""
    path = folder / "config.json"
    written, stored = read_json(path), read_json(source / path.name)
    before, after = _as_read(source), _as_read(folder)
    if not before or not after:
        return
    if before["model_type"] != after["model_type"]:  # it was trained without its towers
        stored, before = stored.get("text_config", {}), before.get("text_config", {})
    respelt = _with_changes(stored, before, after)
    respelt.pop("transformers_weights", None)  # it names one of the source's files
    if before.get("id2label") != after.get("id2label"):
        respelt.pop("num_labels", None)  # which would overrule `id2label`
    _set_dtype(respelt, written)
    if written.get("dtype") not in (None, "float32") and not any(map(respelt.get, _DTYPE_KEYS)):
        respelt |= dict.fromkeys(_DTYPE_KEYS, written["dtype"])
    write_json(path, respelt)
    # A family may derive a changed value from a key of another name. The right values come before spelling.
    if _as_read(folder) != after:
        write_json(path, written)


def add_stop_tokens(folder: Path, new_stops: list[int]) -> None:
    """Add stop tokens to the `eos_token_id` of a folder's config.json, and of its text model's."""
    path = folder / "config.json"
    config = read_json(path)
    holders = [config]
    if isinstance(config.get("text_config"), dict):
        holders.append(config["text_config"])
    for holder in holders:
        stops = list(dict.fromkeys([*as_list(holder.get("eos_token_id")), *new_stops]))
        holder["eos_token_id"] = stops[0] if len(stops) == 1 else stops
    write_json(path, config)
    if _as_read(folder) is None:  # some families take only one
        for holder in holders:
            holder["eos_token_id"] = new_stops[0]
        write_json(path, config)


def source_stop_tokens(source: Path) -> list[int]:
    """Return the stop tokens that a model's folder gives to `generate`."""
    stated = read_json(source / "generation_config.json") or read_json(source / "config.json")
    return as_list(stated.get("eos_token_id", (stated.get("text_config") or {}).get("eos_token_id")))


def write_generation_config(folder: Path, source: Path | None, generation: Any, stops: list[int]) -> None:
    """Write generation_config.json: the source's, with these stop tokens.

    transformers itself refuses to save what many published models have, such as a `temperature` without
    `do_sample`, though it loads them and servers use them.
    """
    path = folder / "generation_config.json"
    content = json.loads(generation.to_json_string())
    if source and (stored := read_json(source / path.name)):
        before = json.loads(transformers.GenerationConfig.from_pretrained(source).to_json_string())
        content = _with_changes(stored, _settings(before), _settings(content))
    if stops != as_list(content.get("eos_token_id")):
        content["eos_token_id"] = stops[0] if len(stops) == 1 else stops
        content.pop("_from_model_config", None)  # with which transformers 4 may go by config.json instead
    write_json(path, content)
