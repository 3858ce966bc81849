"""Says how a model's stored weights are quantised, from its config.json."""

from typing import Any

from workbench.config.schema import Settings

BITSANDBYTES = "bitsandbytes"
UNPACKED_ON_LOAD = ("fp8", "mxfp4")
"""The formats that are always unpacked, since their kernels are downloaded code for a few kinds of GPU."""
UNPACKABLE = (BITSANDBYTES, *UNPACKED_ON_LOAD)
"""The formats that can be turned into ordinary weights, which can be trained, merged with and exported."""


def stored_format(config: dict[str, Any]) -> str | None:
    """Return the `quant_method` of a config.json, or None if its weights are ordinary floats."""
    stated = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if not isinstance(stated, dict):
        return None
    if stated.get("load_in_4bit") or stated.get("load_in_8bit"):  # old files name no method
        return BITSANDBYTES
    method = stated.get("quant_method", "an unnamed format")
    return str(getattr(method, "value", method))


def stays_quantized(settings: Settings, is_trained: bool = True) -> bool:
    """Whether a run can leave a model's weights quantised: they are neither changed, sharded nor compiled."""
    is_changed = is_trained and not settings.lora.rank
    return not (is_changed or settings.deepspeed.zero_stage == 3 or settings.train.compile)
