"""A model's tensors, out of a DeepSpeed checkpoint of any stage and number of ranks."""

from dataclasses import replace
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.inference.stored_model import StoredModel
from workbench.models.adapters import ADAPTER_CONFIG, adapter_config
from workbench.tensors.checkpoint import Checkpoint, as_peft_saves
from workbench.tensors.opening import open_checkpoint
from workbench.tensors.survey import survey
from workbench.tensors.torch_file import verify
from workbench.tensors.verdict import PLACEHOLDER, missing_shards


def _whole(checkpoint: Checkpoint) -> Checkpoint:
    empty = [name for name, tensor in checkpoint.tensors.items() if not tensor.count and "weight" in name]
    placeholders = [Finding("error", f"{checkpoint.where}: {name}", PLACEHOLDER) for name in empty[:1]]
    for fault in [*missing_shards(checkpoint), *checkpoint.findings, *placeholders]:
        if fault.level == "error":
            fix = "Restore it from a copy, or use another of the run's checkpoints."
            raise WorkbenchError(fault.message, where=fault.where, fix=fix)
    return checkpoint


def refuse_damaged(folder: Path) -> None:
    """A model's own files, whose faults transformers would not name."""
    if folder.is_absolute():
        _whole(open_checkpoint(folder))


def open_masters(folder: Path) -> Checkpoint:
    """Under the names of the model or its adapter; of a PPO run, the actor's."""
    checkpoint = open_checkpoint(folder, "master")
    tensors = checkpoint.tensors
    actor = {name.removeprefix("actor."): x for name, x in tensors.items() if name.startswith("actor.")}
    tensors = actor or tensors
    if (folder / ADAPTER_CONFIG).is_file():
        tensors = {as_peft_saves(name): x for name, x in tensors.items() if as_peft_saves(name) != name}
    checkpoint.tensors = tensors
    return _whole(checkpoint)


def refuse_corrupt(checkpoint: Checkpoint) -> None:
    verify(checkpoint.checksums, lambda done, total: None)


def most_exact(source: StoredModel, dtype: str) -> StoredModel:
    """A finished 16-bit run's last checkpoint, if its fp32 masters would give other weights in `dtype`."""
    run, job = source.run, source.job
    if not (run and job) or source.checkpoint or Path(source.model) != run.model.resolve():
        return source
    if job.plan["dtype"] == "fp32" or (job.plan["dtype"] == dtype and not adapter_config(source.model)):
        return source
    last = run.checkpoint(job.steps)
    try:
        masters = open_masters(last)
        refuse_corrupt(masters)
        rows = survey(masters, other=open_checkpoint(run.model)).rows
        if not any(row.measures.change and row.measures.change.moved for row in rows):
            return replace(
                source, name=str(Path(source.name).parent / "checkpoints" / last.name), checkpoint=last
            )
        cause = "model/ has changed since"
    except (WorkbenchError, OSError) as error:
        cause = str(error) if last.exists() else "it is gone"
    message = f"using the {job.plan['dtype']} weights, not the last checkpoint's fp32 masters: {cause}"
    source.findings.append(Finding("note", source.name, message))
    return source
