"""Opens the fp32 master weights of a DeepSpeed checkpoint, of any ZeRO stage and number of ranks.

In 16-bit training the optimizer updates these masters, and the model's weights are rounded copies of them.
"""

import os
from dataclasses import replace
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.inference.stored_model import StoredModel
from workbench.models.adapters import ADAPTER_CONFIG, adapter_config
from workbench.runs.reader import RunReader
from workbench.tensors.checkpoint import Checkpoint, as_peft_saves
from workbench.tensors.opening import open_checkpoint
from workbench.tensors.survey import survey
from workbench.tensors.torch_file import verify
from workbench.tensors.verdict import PLACEHOLDER, missing_shards

_POLICY_PREFIX = "actor."
"""Starts the names of the policy's tensors, in the checkpoint of a run that also trains a critic."""


def _refuse_incomplete(checkpoint: Checkpoint) -> None:
    """Raise on a missing shard, a file that cannot be read, or a weight that was saved empty."""
    findings = [*missing_shards(checkpoint), *checkpoint.findings]
    for name, tensor in checkpoint.tensors.items():
        if not tensor.count and "weight" in name:
            findings.append(Finding("error", f"{checkpoint.where}: {name}", PLACEHOLDER, code="placeholder"))
    for finding in findings:
        if finding.level == "error":
            fix = "Restore it from a copy, or use another of the run's checkpoints."
            raise WorkbenchError.of(replace(finding, fix=fix))


def refuse_damaged_model(name: str) -> None:
    """Raise if a local model's weight files are incomplete. transformers would not say which is at fault."""
    if os.path.isabs(name):  # any other name is on Hugging Face
        _refuse_incomplete(open_checkpoint(Path(name)))


def open_masters(folder: Path) -> Checkpoint:
    """Open the policy's master weights, under the names that its model or its adapter's file gives them."""
    checkpoint = open_checkpoint(folder, "master")
    tensors = checkpoint.tensors
    if any(name.startswith(_POLICY_PREFIX) for name in tensors):
        tensors = {
            name.removeprefix(_POLICY_PREFIX): tensor
            for name, tensor in tensors.items()
            if name.startswith(_POLICY_PREFIX)
        }
    if (folder / ADAPTER_CONFIG).is_file():
        # Keep only the adapter's tensors, which are those that PEFT renames when it saves, and the
        # base's biases, which an adapter may train.
        tensors = {
            as_peft_saves(name): tensor
            for name, tensor in tensors.items()
            if as_peft_saves(name) != name or name.endswith(".bias")
        }
    checkpoint.tensors = tensors
    _refuse_incomplete(checkpoint)
    return checkpoint


def verify_checksums(checkpoint: Checkpoint) -> None:
    """Read all of the checkpoint's files, and raise if any differs from its checksum."""
    verify(checkpoint.checksums, lambda done, total: None)


def _differs_beyond_rounding(masters: Checkpoint, model: Path) -> bool:
    rows = survey(masters, other=open_checkpoint(model)).rows
    return any(row.measures.change and row.measures.change.moved for row in rows)


def holds_weights_of(model: Path, checkpoint: Path) -> bool:
    """Whether a model's weights are the checkpoint's, up to rounding. False if either cannot be read."""
    try:
        return not _differs_beyond_rounding(open_masters(checkpoint), model)
    except (WorkbenchError, OSError):
        return False


def prefer_masters(source: StoredModel, dtype: str) -> StoredModel:
    """Replace a finished 16-bit run's model/ by its last checkpoint, if that is more exact in `dtype`.

    If the checkpoint is gone, damaged or no longer matches model/, return `source` with a note added.
    """
    run, job = source.run, source.job
    if run is None or job is None or source.checkpoint or Path(source.model) != run.model.resolve():
        return source
    trained_in = job.plan["dtype"]
    # An adapter gains from its masters even in the dtype of training, since it is merged in fp32.
    if trained_in == "fp32" or (trained_in == dtype and not adapter_config(source.model)):
        return source
    last = run.checkpoint(RunReader(run).step)  # `eval.patience` may have ended the run before `job.steps`
    try:
        masters = open_masters(last)
        verify_checksums(masters)
        if not _differs_beyond_rounding(masters, run.model):
            name = os.path.relpath(run.path.resolve() / last.relative_to(run.path))
            return replace(source, name=name, checkpoint=last)
        cause = "model/ has changed since"
    except (WorkbenchError, OSError) as error:
        cause = str(error) if last.exists() else "it is gone"
    message = f"using the {trained_in} weights, not the last checkpoint's fp32 masters: {cause}"
    source.findings.append(Finding("note", source.name, message))
    return source
