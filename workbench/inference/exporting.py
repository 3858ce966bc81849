"""Exports a model, in the short sequence of steps that `export` lists."""

import gc
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from workbench.dtypes import DTYPES, canonical
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.hardware import available_memory
from workbench.inference import loading
from workbench.inference.checkpoints import open_masters, prefer_masters, verify_checksums
from workbench.inference.destination import staged
from workbench.inference.export_record import ExportRecord, export_record
from workbench.inference.folder_check import check_folder
from workbench.inference.gguf.quantization import FILE_NAME, GgufOptions
from workbench.inference.logits_check import LogitsCheck, compare_logits
from workbench.inference.model_card import write_card
from workbench.inference.serving import llama_server_command, ollama_command, transformers_command
from workbench.inference.stored_model import StoredModel
from workbench.inference.survival import GgufCheck, Survival
from workbench.models.adapters import adapter_config
from workbench.models.config import model_config
from workbench.models.quantization import MERGE_INTO_ORIGINAL, can_unpack, stored_format
from workbench.nn.allocator import releasing_freed_memory
from workbench.nn.saving import save_model
from workbench.nn.score_head import ScoreHead

Say = Callable[[str], None]
"""Shows what the export is doing."""
_MAX_NAMED_WEIGHTS = 5


@dataclass(frozen=True)
class ExportOptions:
    """What the flags of `wb export` ask for, besides the model and its settings."""

    name: str
    """The folder as the user wrote it, for messages and for the command that serves it."""
    with_check: bool = True
    gguf: GgufOptions | None = None
    """None for a Hugging Face folder."""


@dataclass(frozen=True)
class ExportResult:
    """What was written. The field names are the keys of `wb export --json`."""

    path: str
    source: str
    """The model or checkpoint that the weights came from."""
    dtype: str
    """Of a GGUF file, its quantization."""
    parameters: int
    bytes: int
    """The size of the weights' files."""
    check: LogitsCheck | None
    """None if the check was skipped."""
    system_prompt: str | None
    """The one that every training row has, which a server must be sent."""
    serve: str | None
    """The command that serves the export. None for a reward model."""
    format: str = "hf"
    survival: Survival | None = None
    """None if the check was skipped, or there are no held-out rows of a run to make it on."""
    gguf_check: GgufCheck | None = None
    ollama: str | None = None
    """The commands that run a GGUF export in Ollama."""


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


def _write_model(source: StoredModel, record: ExportRecord, dtype: str, folder: Path, name: str) -> int:
    """Save the model into `folder`, which is new or empty, and return its number of parameters.

    `name` is what messages call that folder.
    """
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
        raise WorkbenchError(message, where=name, fix="Free some, or export to another disk.")
    with loading.explaining("write the export", name):
        save_model(model, folder, None, record.prompt_format.tokenizer, record.stop_token_ids, record.origin)
    return model.num_parameters()


def _check_logits(
    source: StoredModel, record: ExportRecord, dtype: str, folder: Path, parameters: int
) -> LogitsCheck | None:
    """Compare the logits of `folder` with the source's, or warn that too little memory is free for that."""
    gc.collect()
    fp32_bytes = 4 * parameters
    if fp32_bytes > available_memory():
        message = f"not checked: the source in fp32 needs {fp32_bytes / 1e9:.1f} GB of memory"
        source.findings.append(Finding("warning", source.name, message))
        return None
    return compare_logits(source, record.prompt_format.tokenizer, folder, dtype)


def _export_gguf(
    source: StoredModel, target: Path, options: ExportOptions, gguf: GgufOptions, say: Say
) -> ExportResult:
    from workbench.inference.gguf.check import GgufChecks, check_gguf  # these need the gguf extra
    from workbench.inference.gguf.exporting import export_gguf, plan_gguf
    from workbench.inference.ollama.modelfile import write_modelfile

    record = export_record(source)
    plan = plan_gguf(record, gguf)
    if source.checkpoint:
        verify_checksums(open_masters(source.checkpoint))
    source = prefer_masters(source, "fp32")

    def write_folder(folder: Path, dtype: str) -> int:
        return _write_model(source, record, dtype, folder, options.name)

    with staged(target) as staging:
        parameters = export_gguf(source, plan, staging, write_folder, say)
        size = (staging.folder / FILE_NAME).stat().st_size
        checks = GgufChecks()
        if options.with_check:
            checks = check_gguf(record, source, plan, staging, parameters, write_folder, say)
        write_modelfile(staging.folder, record, plan)
        write_card(staging.folder, record, gguf.quantization, parameters, checks.survival)

    return ExportResult(
        path=str(target),
        source=source.name,
        dtype=gguf.quantization,
        parameters=parameters,
        bytes=size,
        check=checks.logits,
        system_prompt=record.system_prompt,
        serve=llama_server_command(options.name, record),
        format="gguf",
        survival=checks.survival,
        gguf_check=checks.file,
        ollama=ollama_command(options.name),
    )


@releasing_freed_memory()
def export(source: StoredModel, target: Path, options: ExportOptions, say: Say) -> ExportResult:
    """Write `source` to the folder `target`, which appears complete or not at all.

    Warnings go to `source.findings`.
    """
    if options.gguf:
        return _export_gguf(source, target, options, options.gguf, say)
    dtype = _export_dtype(source)
    record = export_record(source)
    if source.checkpoint:
        verify_checksums(open_masters(source.checkpoint))
    source = prefer_masters(source, dtype)
    gc.freeze()  # so that each collection of a model need not search the libraries' objects

    def write_trial(folder: Path, dtype: str) -> int:
        return _write_model(replace(source, findings=[]), record, dtype, folder, options.name)

    with staged(target) as staging:
        say(f"Writing {target.name} in {dtype}")
        parameters = _write_model(source, record, dtype, staging.folder, options.name)
        size = sum(file.stat().st_size for file in staging.folder.glob("*.safetensors"))

        check, survival = None, None
        if options.with_check:
            say("Comparing its logits with the source's")
            check = _check_logits(source, record, dtype, staging.folder, parameters)
            survival = check_folder(record, staging, dtype, parameters, write_trial, say)
        write_card(staging.folder, record, dtype, parameters, survival)

    serve = transformers_command(options.name, record)
    return ExportResult(
        str(target),
        source.name,
        dtype,
        parameters,
        size,
        check,
        record.system_prompt,
        serve,
        survival=survival,
    )
