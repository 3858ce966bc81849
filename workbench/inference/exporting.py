"""Writes a model as a Hugging Face folder, and checks it by comparing its logits with the source's.

Only one model is in memory at a time.
"""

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
from workbench.inference.checkpoints import open_masters, prefer_masters, verify_checksums
from workbench.inference.prompting import PromptFormat
from workbench.inference.stored_model import StoredModel
from workbench.models.adapters import adapter_config
from workbench.models.config import model_config, model_limits
from workbench.models.quantization import MERGE_INTO_ORIGINAL, can_unpack, stored_format
from workbench.nn.allocator import releasing_freed_memory
from workbench.nn.saving import save_model
from workbench.nn.score_head import ScoreHead

CHECK_TEXT = (
    "The river rose by 3.5 metres overnight, so the ferry stayed in port. Why did nobody warn the village? "
    "First measure the depth, then divide by 12:\n\ndef mean(values):\n    return sum(values) / len(values)\n"
)
"""The text on which the export's logits are compared with the source's."""
MAX_CHECK_TOKENS = 64
EXPORT_TOLERANCE = {"fp32": 1e-3, "bf16": 0.2, "fp16": 0.05}
"""By dtype: the relative difference in logits that draws a warning. It is several times rounding's."""
_MAX_NAMED_WEIGHTS = 5


@dataclass(frozen=True)
class LogitsCheck:
    """How the export's logits, in its own dtype, differ from the source's in fp32.

    A classifier has only `max_difference`.
    """

    max_difference: float
    relative_difference: float | None = None
    """‖export - source‖₂ / ‖source‖₂, after each position's mean logit is subtracted."""
    same_top_token: float | None = None
    """The share of positions at which both find the same token likeliest."""
    tokens: int | None = None
    """How many positions were compared."""


@dataclass(frozen=True)
class ExportResult:
    """What was written. The field names are the keys of `wb export --json`."""

    path: str
    source: str
    """The model or checkpoint that the weights came from."""
    dtype: str
    parameters: int
    bytes: int
    """The size of the weights' files."""
    check: LogitsCheck | None
    """None if the check was skipped."""


def _export_dtype(source: StoredModel) -> str:
    """Return the dtype that --dtype or the run gives, or else the one that the model is stored in."""
    config = model_config(source.project, source.model)
    if ("dtype",) in source.project.origins:
        return loading.plan_for(source).dtype
    stored = canonical(str(config.get("dtype") or config.get("torch_dtype")))
    return stored if stored in DTYPES else "fp32"


def _refuse_not_finite(model: Any, source: StoredModel, dtype: str) -> None:
    """Raise if a weight is not finite. After a cast to 16 bits, infinity is taken for an overflow."""
    extremes = {
        name: torch.stack(weight.aminmax()) for name, weight in model.named_parameters() if weight.numel()
    }
    bad = [name for name, min_and_max in extremes.items() if not min_and_max.isfinite().all()]
    if not bad:
        return
    names = ", ".join(bad[:_MAX_NAMED_WEIGHTS])
    if len(bad) > _MAX_NAMED_WEIGHTS:
        names += f" and {len(bad) - _MAX_NAMED_WEIGHTS} more"
    if dtype == "fp32" or any(extremes[name].isnan().any() for name in bad):
        fix = "Export an earlier checkpoint with --step. `wb inspect` counts the bad values."
        raise WorkbenchError(f"not finite: {names}", where=source.name, fix=fix, exit_code=1)
    message = f"{names} would overflow {dtype}, which ends at {DTYPES[dtype].largest:.5g}"
    fix = "Use --dtype fp32." if dtype == "bf16" else "Use --dtype bf16 or fp32."
    raise WorkbenchError(message, where=source.name, fix=fix)


def _write(source: StoredModel, prompt_format: PromptFormat, dtype: str, folder: Path) -> int:
    """Save the model into `folder`, and return its number of parameters."""
    method = stored_format(model_config(source.project, source.model))
    if not can_unpack(method) and (source.checkpoint or adapter_config(source.model)):
        message = f"an adapter cannot be merged into weights stored in {method}"
        raise WorkbenchError(message, where=source.name, fix=MERGE_INTO_ORIGINAL)
    model = loading.load(source, dtype, unpack=True)
    if method:
        message = f"its base is stored in {method}; the export holds those weights unpacked, in {dtype}"
        source.findings.append(Finding("note", source.name, message))
    if isinstance(model, ScoreHead):
        message = (
            f"transformers has no {type(model).__name__}, so AutoModelForSequenceClassification cannot load "
            "the export. wb can; elsewhere, apply its score.weight to the model's last hidden state"
        )
        source.findings.append(Finding("note", source.name, message))
    _refuse_not_finite(model, source, dtype)
    needed = model.get_memory_footprint()
    free = shutil.disk_usage(folder.parent).free
    if needed > free:
        message = f"not enough disk space: it needs {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB is free"
        raise WorkbenchError(message, where=folder.parent, fix="Free some, or export to another disk.")
    with loading.explaining("write the export", folder.parent):
        save_model(model, folder, None, prompt_format.tokenizer, prompt_format.stop_token_ids())
    return model.num_parameters()


def _logits(source: StoredModel, tokenizer: Any, dtype: str) -> torch.Tensor:
    gc.collect()  # free the previous model before this one is loaded
    context_size, _ = model_limits(source.project, source.model)
    max_tokens = min(context_size or MAX_CHECK_TOKENS, MAX_CHECK_TOKENS)
    ids = tokenizer(CHECK_TEXT, truncation=True, max_length=max_tokens).input_ids
    # Unmerged, so that the merging of an adapter is checked too.
    model = loading.load(source, dtype, merged=False, unpack=True)
    with loading.explaining("run it", source.name):
        return model(input_ids=torch.tensor([ids])).logits[0].float()


def _compare(source: StoredModel, tokenizer: Any, folder: Path, dtype: str) -> LogitsCheck:
    written = StoredModel("the export", source.project, str(folder))
    actual = _logits(written, own_tokenizer(source.project, written.model), dtype)
    if not actual.isfinite().all():
        fix = "Use a --dtype with more range. `wb doctor` finds the layer that overflows."
        raise WorkbenchError(f"its logits are not finite in {dtype}", where=source.name, fix=fix, exit_code=1)
    expected = _logits(source, tokenizer, "fp32")
    max_difference = float((actual - expected).abs().max())
    if source.is_classifier:
        return LogitsCheck(max_difference)
    # A constant added to a position's logits changes no probability, but would inflate the norm.
    actual = actual - actual.mean(-1, keepdim=True)
    expected = expected - expected.mean(-1, keepdim=True)
    relative_difference = float((actual - expected).norm() / expected.norm())
    if not relative_difference <= EXPORT_TOLERANCE[dtype]:  # which includes NaN
        message = f"the export's logits are further from the source's than rounding to {dtype} usually leaves"
        source.findings.append(Finding("warning", source.name, message, "Compare the two with `wb eval`."))
    same_top_token = float((actual.argmax(-1) == expected.argmax(-1)).float().mean())
    return LogitsCheck(max_difference, relative_difference, same_top_token, len(actual))


@releasing_freed_memory()
def export(source: StoredModel, target: Path, with_check: bool, say: Callable[[str], None]) -> ExportResult:
    """Write `source` to the folder `target`, which appears complete or not at all.

    `say` shows progress. Warnings go to `source.findings`.
    """
    dtype = _export_dtype(source)
    prompt_format = PromptFormat(source)
    if source.checkpoint:
        verify_checksums(open_masters(source.checkpoint))
    source = prefer_masters(source, dtype)
    gc.freeze()  # so that each collection of a model need not search the libraries' objects
    check = None
    with atomic(target) as folder:
        say(f"Writing {target.name} in {dtype}")
        parameters = _write(source, prompt_format, dtype, folder)
        gc.collect()
        fp32_bytes = 4 * parameters
        if with_check and fp32_bytes > psutil.virtual_memory().available:
            message = f"not checked: the source in fp32 needs {fp32_bytes / 1e9:.1f} GB of memory"
            source.findings.append(Finding("warning", target.name, message))
        elif with_check:
            say("Comparing its logits with the source's")
            check = _compare(source, prompt_format.tokenizer, folder, dtype)
        size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    sync(target.parent)
    return ExportResult(str(target), source.name, dtype, parameters, size, check)
