"""Saves a trained model or adapter, with its tokenizer, as a folder that from_pretrained loads."""

import copy
import shutil
from pathlib import Path
from typing import Any

import transformers

from workbench.files import atomic, sync
from workbench.models.quantization import stored_format
from workbench.nn import untouched
from workbench.nn.loading import is_multimodal, towers
from workbench.nn.lora import save_adapter
from workbench.nn.score_head import ScoreHead


def stop_tokens(model: Any, learnt: list[int]) -> list[int]:
    """Return the ids of the model's own stop tokens, followed by those that it `learnt` in training."""
    original = model.generation_config.eos_token_id
    if not isinstance(original, list):
        original = [original]
    return [token for token in dict.fromkeys([*original, *learnt]) if token is not None]


def _set_stop_tokens(model: Any, learnt: list[int]) -> None:
    generation = model.generation_config
    stops = stop_tokens(model, learnt)
    generation.eos_token_id = stops[0] if len(stops) == 1 else stops
    try:
        generation.validate(strict=True)
    except ValueError:
        # Published models carry sampling flags that have no effect. transformers loads them but refuses to
        # save them, so keep only the token ids.
        model.generation_config = transformers.GenerationConfig(
            bos_token_id=generation.bos_token_id,
            eos_token_id=generation.eos_token_id,
            pad_token_id=generation.pad_token_id,
        )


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


def save_model(module: Any, folder: Path, weights: Any, tokenizer: Any, stop_token_ids: list[int]) -> None:
    """Write `folder` atomically. Of a PEFT model, only the trained adapter is saved.

    `weights` is an unsharded state dict to save in place of the module's own, or None.
    """
    is_adapter = hasattr(module, "peft_config")
    model = module.get_base_model() if is_adapter else module
    tokenizer = copy.deepcopy(tokenizer)
    if model.can_generate():
        _set_stop_tokens(model, stop_token_ids)
    elif not isinstance(model, ScoreHead):  # which goes by the attention mask, and not by a pad token
        _set_pad_token(model.config, tokenizer, stop_token_ids)
    with atomic(folder) as temporary:
        if is_adapter:
            save_adapter(module, temporary, weights)
            if model.can_generate():
                model.generation_config.save_pretrained(temporary)
        else:
            module.save_pretrained(str(temporary), state_dict=_with_untouched(model, weights))
        if is_multimodal(model.config):
            for file in untouched.processor_files(model):
                shutil.copyfile(file, temporary / file.name)
        tokenizer.save_pretrained(temporary)
        # safetensors makes its files readable by their owner alone, whatever the umask.
        for weights_file in temporary.glob("*.safetensors"):
            shutil.copymode(temporary / "tokenizer_config.json", weights_file)
        sync(*temporary.rglob("*"), temporary)
