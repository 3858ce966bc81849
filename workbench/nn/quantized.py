"""Loads a model whose weights are stored quantised, and unpacks them into ordinary ones.

Unpacking changes no value: each weight becomes the number that its code and scale stand for.
"""

from importlib.util import find_spec
from typing import Any

from transformers.quantizers import AutoHfQuantizer

from workbench.errors import WorkbenchError
from workbench.models.quantization import BITSANDBYTES, UNPACKABLE, UNPACKED_ON_LOAD, stored_format

ORIGINAL = "Use the unquantised model that it was made from."


def take_quantization(config: Any) -> dict[str, Any]:
    """Remove `quantization_config` from a config and its text model's, and return it."""
    found = [vars(holder).pop("quantization_config", None) for holder in (config, config.get_text_config())]
    return dict(found[0] or found[1] or {})


def prepare(config: Any, name: str, needs_floats: bool) -> bool:
    """Ready `config` for from_pretrained, and return whether `unpack` must follow.

    Without `needs_floats`, weights stay quantised if they can be computed with as they are.
    """
    method = stored_format(config.to_dict())
    if method is None:
        return False
    settings = config.quantization_config = take_quantization(config)
    if not AutoHfQuantizer.supports_quant_method({"quant_method": method} | settings):
        # It would only warn, and read the codes as weights.
        message = f"its weights are stored in {method}, which transformers cannot read"
        raise WorkbenchError(message, where=name, fix=ORIGINAL)
    # Llama 4's experts are split into other modules for bitsandbytes, and nothing joins them again.
    can_unpack = method in UNPACKABLE and not (method == BITSANDBYTES and "llama4" in config.model_type)
    if needs_floats and not can_unpack:
        message = f"its weights are stored in {method}, and cannot be unpacked to be changed or merged with"
        raise WorkbenchError(message, where=name, fix=ORIGINAL)
    if method in UNPACKED_ON_LOAD:
        settings["dequantize"] = True
    if method != BITSANDBYTES:
        return False
    if not find_spec(BITSANDBYTES):
        message = "its weights are stored by bitsandbytes, which is not installed"
        raise WorkbenchError(message, where=name, fix="Run `pip install bitsandbytes`.")
    if skipped := settings.get("llm_int8_skip_modules"):  # the list replaces the default, which has the head
        settings["llm_int8_skip_modules"] = [*skipped, "score"]
    return needs_floats


def unpack(model: Any) -> Any:
    """Replace the layers of bitsandbytes by ordinary ones in the model's dtype."""
    model = model.dequantize()
    model.is_loaded_in_4bit = model.is_loaded_in_8bit = False  # peft chooses its layers by these
    return model.requires_grad_()
