"""A trained model as a folder that from_pretrained loads."""

import copy
import shutil
from pathlib import Path
from typing import Any

import transformers

from workbench.files import atomic, sync


def stop_tokens(model: Any, learnt: list[int]) -> list[int]:
    """Those that the model came with, and then the others."""
    known = model.generation_config.eos_token_id
    tokens = dict.fromkeys([*(known if isinstance(known, list) else [known]), *learnt])
    return [token for token in tokens if token is not None]


def set_stop_tokens(model: Any, stop_token_ids: list[int]) -> None:
    generation, stops = model.generation_config, stop_tokens(model, stop_token_ids)
    generation.eos_token_id = stops[0] if len(stops) == 1 else stops
    try:
        generation.validate(strict=True)
    except ValueError:
        # Published models carry flags that transformers loads but refuses to save; they have no effect.
        tokens = {
            f"{name}_token_id": getattr(generation, f"{name}_token_id") for name in ("bos", "eos", "pad")
        }
        model.generation_config = transformers.GenerationConfig(**tokens)


def set_pad_token(config: Any, tokenizer: Any, stop_token_ids: list[int]) -> None:
    """transformers scores the last token that is not the pad token, so that must not be a stop token."""
    special = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
    unfit = {None, tokenizer.eos_token_id, *stop_token_ids}
    config.pad_token_id = next(
        (index for index in (tokenizer.pad_token_id, *special) if index not in unfit), None
    )
    if config.pad_token_id is not None:
        tokenizer.pad_token_id = config.pad_token_id


def save_model(module: Any, folder: Path, weights: Any, tokenizer: Any, stop_token_ids: list[int]) -> None:
    is_adapter, tokenizer = hasattr(module, "peft_config"), copy.deepcopy(tokenizer)
    model = module.get_base_model() if is_adapter else module
    if model.can_generate():
        set_stop_tokens(model, stop_token_ids)
    else:
        set_pad_token(model.config, tokenizer, stop_token_ids)
    with atomic(folder) as temporary:
        options = {"selected_adapters": ["default"], "save_embedding_layers": False} if is_adapter else {}
        module.save_pretrained(str(temporary), state_dict=weights, **options)
        if is_adapter:
            (temporary / "README.md").unlink(missing_ok=True)  # an empty form
            if model.can_generate():
                model.generation_config.save_pretrained(temporary)
        tokenizer.save_pretrained(temporary)
        for weights_file in temporary.glob("*.safetensors"):  # which are made readable to their owner alone
            shutil.copymode(temporary / "tokenizer_config.json", weights_file)
        sync(*temporary.rglob("*"), temporary)
