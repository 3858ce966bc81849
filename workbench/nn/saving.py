"""Saves a trained model or adapter, with its tokenizer, as a folder that loads wherever its source did.

transformers writes the weights. All else is the source's own files, with only what training changed.
"""

import copy
import shutil
from pathlib import Path
from typing import Any

import transformers

from workbench.files import atomic, sync
from workbench.models.adapters import base_of
from workbench.models.config import tokenizer_source
from workbench.models.quantization import stored_format
from workbench.nn import saved_config, untouched
from workbench.nn.loading import is_multimodal, towers
from workbench.nn.lora import save_adapter
from workbench.nn.saved_tokenizer import save_tokenizer
from workbench.nn.score_head import ScoreHead
from workbench.nn.source_files import copy_unchanged, source_folder


def stop_tokens(model: Any, learnt: list[int]) -> list[int]:
    """Return the ids of the model's own stop tokens, followed by those that it `learnt` in training."""
    original = saved_config.as_list(model.generation_config.eos_token_id)
    return [token for token in dict.fromkeys([*original, *learnt]) if token is not None]


def _set_pad_token(config: Any, tokenizer: Any, stop_token_ids: list[int]) -> None:
    """Give a reward model a pad token that no conversation ends with.

    transformers reads the score at the last token that is not the pad token. If that were also the stop
    token, the score would be read one token earlier than it was trained.
    """
    special = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
    unusable = {None, tokenizer.eos_token_id, *stop_token_ids}
    candidates = [index for index in (tokenizer.pad_token_id, *special) if index not in unusable]
    if candidates:
        tokenizer.pad_token_id = candidates[0]
    # A multimodal classifier reads the pad token from its text config, so both are set.
    config.pad_token_id = config.get_text_config().pad_token_id = candidates[0] if candidates else None


def _with_untouched(model: Any, weights: Any) -> Any:
    """Add a multimodal model's towers, its vision and audio encoders, from the files that it came from."""
    if not is_multimodal(model.config):
        return weights
    weights = model.state_dict() if weights is None else weights
    # Stored tensors that transformers never loaded are copied too. That would be wrong for a quantised
    # source, whose scales no longer fit, and for a classifier, which must not get the next-token head back.
    with_unloaded = model.can_generate() and not stored_format(untouched.stored_config(model))
    return weights | untouched.stored_tensors(model, weights, towers(model), with_unloaded)


def _save_whole(model: Any, folder: Path, weights: Any, source: Path | None) -> None:
    """Write the weights and config.json of a model that has no adapter."""
    generation = getattr(model, "generation_config", None)
    model.generation_config = transformers.GenerationConfig()  # save_pretrained may refuse the model's own
    try:
        model.save_pretrained(str(folder), state_dict=_with_untouched(model, weights))
    finally:
        model.generation_config = generation
    if source:
        saved_config.respell_config(folder, source)


def _save_stop_tokens(model: Any, folder: Path, source: Path | None, learnt: list[int]) -> list[int]:
    """Write the stop tokens into the folder's configs, and return those that the source did not have."""
    generation = model.generation_config
    saved_config.write_generation_config(folder, source, generation, stop_tokens(model, learnt))
    known = saved_config.source_stop_tokens(source) if source else stop_tokens(model, [])
    new_stops = [token for token in learnt if token not in known]
    if new_stops and (folder / "config.json").is_file():
        saved_config.add_stop_tokens(folder, new_stops)
    return new_stops


def save_model(
    module: Any,
    folder: Path,
    weights: Any,
    tokenizer: Any,
    stop_token_ids: list[int],
    origin: str | None = None,
) -> None:
    """Write `folder` atomically. Of a PEFT model, only the trained adapter is saved.

    `weights` is an unsharded state dict to save in place of the module's own, or None. The files follow those
    that the model was loaded from, or those of an earlier model that it descends from, its `origin`.
    """
    is_adapter = hasattr(module, "peft_config")
    model = module.get_base_model() if is_adapter else module
    tokenizer = copy.deepcopy(tokenizer)
    if not model.can_generate() and not isinstance(model, ScoreHead):  # which goes by the attention mask
        _set_pad_token(model.config, tokenizer, stop_token_ids)
    loaded_from = source_folder(model.name_or_path)
    source = source_folder(origin and base_of(origin)) or loaded_from
    tokenizer_from = source_folder(origin and tokenizer_source(origin)) or source_folder(
        tokenizer.name_or_path
    )

    with atomic(folder) as temporary:
        temporary.mkdir(parents=True)
        for each in dict.fromkeys(filter(None, (source, loaded_from))):
            copy_unchanged(each, temporary)
        if is_adapter:
            save_adapter(module, temporary, weights)
        else:
            _save_whole(model, temporary, weights, source)
        stops = stop_token_ids if model.can_generate() else []
        new_stops = _save_stop_tokens(model, temporary, source, stops) if model.can_generate() else []
        save_tokenizer(tokenizer, temporary, tokenizer_from, stops, new_stops)
        # safetensors makes its files readable by their owner alone, whatever the umask.
        for weights_file in temporary.glob("*.safetensors"):
            shutil.copymode(temporary / "tokenizer_config.json", weights_file)
        sync(*temporary.rglob("*"), temporary)
