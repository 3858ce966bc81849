"""Writes a source as a Hugging Face folder, and loads it again to check it, one model at a time."""

import gc
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from workbench.data.tokenizer import own_tokenizer
from workbench.dtypes import DTYPES, canonical
from workbench.errors import WorkbenchError
from workbench.files import atomic, sync
from workbench.findings import Finding
from workbench.inference import loading
from workbench.inference.checkpoints import most_exact, open_masters, refuse_corrupt
from workbench.inference.prompting import Prompting
from workbench.inference.stored_model import StoredModel
from workbench.models.config import model_config, model_limits
from workbench.nn.allocator import releasing_freed_memory
from workbench.nn.saving import save_model

PROBE = (
    "The river rose by 3.5 metres overnight, so the ferry stayed in port. Why did nobody warn the village? "
    "First measure the depth, then divide by 12:\n\ndef mean(values):\n    return sum(values) / len(values)\n"
)
MOST_PROBE_TOKENS = 64
EXPORT_TOLERANCE = {"fp32": 1e-3, "bf16": 0.2, "fp16": 0.05}
"""A relative difference that is several times what rounding gives."""


@dataclass(frozen=True)
class Check:
    """The export's logits in its own dtype, against the source's in fp32. A classifier has only the first."""

    max_difference: float
    relative_difference: float | None = None
    same_top_token: float | None = None
    tokens: int | None = None


@dataclass(frozen=True)
class Export:
    path: str
    source: str
    dtype: str
    parameters: int
    bytes: int
    check: Check | None


def _dtype_of(source: StoredModel) -> str:
    config = model_config(source.project, source.model)
    if config.get("quantization_config"):
        raise WorkbenchError("its weights are quantised", where=source.name, fix="Export the original model.")
    if ("dtype",) in source.project.origins:
        return loading.plan_for(source).dtype
    stored = canonical(str(config.get("dtype") or config.get("torch_dtype")))
    return stored if stored in DTYPES else "fp32"


def _refuse_unless_finite(model: Any, source: StoredModel, dtype: str) -> None:
    extremes = {name: torch.stack(x.aminmax()) for name, x in model.named_parameters() if x.numel()}
    bad = [name for name, both in extremes.items() if not both.isfinite().all()]
    if not bad:
        return
    names = ", ".join(bad[:5]) + f" and {len(bad) - 5} more" * (len(bad) > 5)
    if dtype == "fp32" or any(extremes[name].isnan().any() for name in bad):
        fix = "Export an earlier checkpoint with --step. `wb inspect` counts the bad values."
        raise WorkbenchError(f"not finite: {names}", where=source.name, fix=fix, exit_code=1)
    message = f"{names} would overflow {dtype}, which ends at {DTYPES[dtype].largest:.5g}"
    raise WorkbenchError(message, where=source.name, fix=f"Use --dtype {'bf16 or ' * (dtype != 'bf16')}fp32.")


def _write(source: StoredModel, prompting: Prompting, dtype: str, folder: Path) -> int:
    model = loading.load(source, dtype)
    _refuse_unless_finite(model, source, dtype)
    needed, free = model.get_memory_footprint(), shutil.disk_usage(folder.parent).free
    if needed > free:
        message = f"not enough disk space: it needs {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB is free"
        raise WorkbenchError(message, where=folder.parent, fix="Free some, or export to another disk.")
    with loading.explaining("write the export", folder.parent):
        save_model(model, folder, None, prompting.tokenizer, prompting.stops())
    return model.num_parameters()


def _logits(source: StoredModel, tokenizer: Any, dtype: str) -> torch.Tensor:
    gc.collect()  # the model before
    positions = model_limits(source.project, source.model)[0] or MOST_PROBE_TOKENS
    ids = tokenizer(PROBE, truncation=True, max_length=min(positions, MOST_PROBE_TOKENS)).input_ids
    model = loading.load(source, dtype, merged=False)  # so that the merge is checked too
    with loading.explaining("run it", source.name):
        return model(input_ids=torch.tensor([ids])).logits[0].float()


def _compare(source: StoredModel, tokenizer: Any, folder: Path, dtype: str) -> Check:
    written = StoredModel("the export", source.project, str(folder))
    found = _logits(written, own_tokenizer(source.project, written.model), dtype)
    if not found.isfinite().all():
        fix = "Use a --dtype with more range. `wb doctor` finds the layer that overflows."
        raise WorkbenchError(f"its logits are not finite in {dtype}", where=source.name, fix=fix, exit_code=1)
    wanted = _logits(source, tokenizer, "fp32")
    largest = float((found - wanted).abs().max())
    if source.is_classifier:
        return Check(largest)
    found, wanted = (x - x.mean(-1, keepdim=True) for x in (found, wanted))  # a shift changes no probability
    relative = float((found - wanted).norm() / wanted.norm())
    if not relative <= EXPORT_TOLERANCE[dtype]:
        message = f"the export's logits are further from the source's than rounding to {dtype} usually leaves"
        source.findings.append(Finding("warning", source.name, message, "Compare the two with `wb eval`."))
    return Check(largest, relative, float((found.argmax(-1) == wanted.argmax(-1)).float().mean()), len(found))


@releasing_freed_memory()
def export(source: StoredModel, target: Path, checked: bool, say: Callable[[str], None]) -> Export:
    dtype, prompting, check = _dtype_of(source), Prompting(source), None
    if source.checkpoint:
        refuse_corrupt(open_masters(source.checkpoint))
    source = most_exact(source, dtype)
    gc.freeze()  # so that collecting a model does not search the libraries
    with atomic(target) as folder:
        say(f"Writing {target.name} in {dtype}")
        parameters = _write(source, prompting, dtype, folder)
        gc.collect()
        if checked and 4 * parameters > psutil.virtual_memory().available:
            message = f"not checked: the source in fp32 needs {4 * parameters / 1e9:.1f} GB of memory"
            source.findings.append(Finding("warning", target.name, message))
        elif checked:
            say("Comparing its logits with the source's")
            check = _compare(source, prompting.tokenizer, folder, dtype)
        size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    sync(target.parent)
    return Export(str(target), source.name, dtype, parameters, size, check)
