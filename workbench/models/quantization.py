"""Says how a model's stored weights are quantised, from its config.json."""

from importlib.util import find_spec
from typing import Any

from workbench.config.schema import Settings
from workbench.errors import WorkbenchError

BITSANDBYTES = "bitsandbytes"
UNPACKED_ON_LOAD = ("fp8", "mxfp4")
"""The formats that are always unpacked, since their kernels are downloaded code for a few kinds of GPU."""
UNPACKABLE = (BITSANDBYTES, *UNPACKED_ON_LOAD)
"""The formats that can be turned into ordinary weights, which can be trained, merged with and exported."""
READ_BY_GPTQMODEL = ("gptq", "awq")
"""The formats that transformers loads through gptqmodel. They stay quantised."""
USE_ORIGINAL = "Use the unquantised model that it was made from."
"""What to do with a model whose stored format does not allow what is asked."""
MERGE_INTO_ORIGINAL = (
    "Merge it into the unquantised model that its base was made from: `wb export ADAPTER OUT --model BASE`."
)
"""What to do with an adapter whose base cannot be unpacked."""

_PACKAGES = {BITSANDBYTES: ["bitsandbytes"], "gptq": ["gptqmodel", "optimum"], "awq": ["gptqmodel"]}


def stored_format(config: dict[str, Any]) -> str | None:
    """Return the `quant_method` of a config.json, or None if its weights are ordinary floats."""
    stated = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if not isinstance(stated, dict):
        return None
    if stated.get("load_in_4bit") or stated.get("load_in_8bit"):  # old files name no method
        return BITSANDBYTES
    method = stated.get("quant_method", "an unnamed format")
    return str(getattr(method, "value", method))


def can_unpack(method: str | None) -> bool:
    """Whether weights in this `stored_format` are ordinary floats, or can be turned into them."""
    return method is None or method in UNPACKABLE


def require_packages(method: str | None, where: object) -> None:
    """Refuse a `stored_format` whose reader is not installed."""
    if missing := [package for package in _PACKAGES.get(method or "", ()) if not find_spec(package)]:
        message = f"its weights are stored in {method}, and {missing[0]} is not installed to read them"
        raise WorkbenchError(message, where=where, fix=f"Run `pip install {' '.join(missing)}`.")


def stays_quantized(settings: Settings, is_trained: bool = True) -> bool:
    """Whether a run can leave a model's weights quantised: they are neither changed, sharded nor compiled."""
    is_changed = is_trained and not settings.lora.rank
    return not (is_changed or settings.deepspeed.zero_stage == 3 or settings.train.compile)
