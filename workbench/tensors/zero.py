"""The reader for a DeepSpeed checkpoint of any ZeRO stage. It reads the shards in place, and merges nothing.

`zero_files` finds the files, `zero_optimizer` the flat tensors in an optimizer's state, and `zero_partitions`
the parameters in those flat tensors. This module decides which tensors make up what `--state` asks for: the
weights, the optimizer's fp32 copies of them (the masters), or one of Adam's moments.

`model_states` is the content of rank 0's model file, with these keys:

    module                  the model's state dict; under ZeRO-3 its parameters are empty placeholders
    param_shapes            under ZeRO, the names and shapes of each optimizer group's parameters
    frozen_param_shapes     the same for the parameters that are not trained
    frozen_param_fragments  under ZeRO-3, this rank's partition of each of those
    shared_params           for each later name of a tied weight, the name that `param_shapes` uses
    buffer_names            the entries of `module` that are not parameters
    dp_world_size           the number of ranks
    optimizer               without ZeRO, the optimizer's state dict
"""

from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.tensors import zero_optimizer
from workbench.tensors.checkpoint import Checkpoint, Tensor
from workbench.tensors.sources import MalformedError, Rounded
from workbench.tensors.torch_file import add_tensors, refuse_endless_views
from workbench.tensors.zero_files import ZeroFiles, reporting_damage, unsupported_layout
from workbench.tensors.zero_partitions import gather_frozen, gather_trained, unflatten_group

Tensors = dict[str, Tensor]


def _refuse_other_layouts(model_states: Any, folder: Path) -> None:
    """Refuse the layouts that the names of the files do not give away."""
    degrees = model_states.get("checkpoint_parallel_dimensions")
    if not degrees:  # older versions of DeepSpeed save only this
        degrees = {"tp_degree": model_states.get("mp_world_size", 1)}
    if model_states["module"] is None or degrees.get("pp_degree", 1) > 1:
        raise unsupported_layout(folder, "pipeline parallel")
    if degrees.get("tp_degree", 1) > 1:
        raise unsupported_layout(folder, "tensor parallel")
    if any(model_states.get(key) for key in ("ds_autoep_layers", "autoep_layers", "num_experts")):
        raise unsupported_layout(folder, "expert parallel (MoE)")
    if (folder / "offloaded_tensors").exists():
        raise unsupported_layout(folder, "NVMe offload")


def _checked_stage(saved: Any, ranks: int) -> int:
    """Return the ZeRO stage of a rank's optimizer state, having checked that `ranks` ranks saved with it."""
    counts = saved["partition_count"]
    if not isinstance(counts, list):  # ZeRO-1 and 2 save one count for each group
        counts = [counts]
    if any(count != ranks for count in counts):
        raise MalformedError(f"it is not one of {ranks} partitions, as the model's file says")
    stage = int(saved.get("zero_stage", 1))  # bf16's ZeRO-1 optimizer leaves it out
    if stage not in (1, 2, 3):
        raise MalformedError("its ZeRO stage is not 1, 2 or 3")
    return stage


def _read_trained(files: ZeroFiles, model_states: Any, state: str) -> Tensors:
    """Return the trained parameters' masters or moments, or no tensors if an optimizer file is missing.

    Under ZeRO-1 and 2 the weights are whole in the model file, so for `weights` no tensors are returned. The
    optimizer files are opened even then, so that a damaged one is reported.
    """
    checkpoint = files.checkpoint
    ranks = model_states["dp_world_size"]
    is_needed = files.is_stage_3 or state != "weights"
    stage: int | str = 3 if files.is_stage_3 else "1 or 2"  # until an optimizer file tells
    partitions_by_rank = []
    steps = set()
    paddings = None
    paths = files.of_every_rank("optim", ranks)
    for path in paths:
        with reporting_damage(path):
            saved = files.load(path)["optimizer_state_dict"]
            stage = _checked_stage(saved, ranks)
            paddings = saved.get("param_alignment_paddings")
            steps.add(zero_optimizer.steps_taken(saved))
            if is_needed:
                partitions_by_rank.append(zero_optimizer.partitions(saved, state, path))
            if path == paths[0]:
                zero_optimizer.note_missing_moments(saved, state, checkpoint)
    noun = "rank" if ranks == 1 else "ranks"
    checkpoint.kind = f"ZeRO-{stage}, {ranks} {noun}"
    if len(steps - {None}) > 1:
        message = "the shards are from different steps"
        checkpoint.findings.append(Finding("error", str(files.folder), message, code="mixed-steps"))
    if len(paths) < ranks or not is_needed:
        return {}

    groups = model_states["param_shapes"]
    with reporting_damage(files.folder):
        if files.is_stage_3:
            return dict(gather_trained(partitions_by_rank, groups))
        partitions_by_group = zip(*partitions_by_rank, strict=True)
        paddings_by_group = paddings or [None] * len(groups)
        tensors: Tensors = {}
        for partitions, shapes, padding in zip(partitions_by_group, groups, paddings_by_group, strict=True):
            if any(partitions):  # Muon's groups have no second moment
                tensors.update(unflatten_group(partitions, shapes, padding))
        return tensors


def _read_frozen(files: ZeroFiles, model_states: Any) -> Tensors:
    """Return ZeRO-3's frozen parameters, which are in the ranks' model files, in the training dtype."""
    ranks = model_states["dp_world_size"]
    paths = files.of_every_rank("model", ranks)
    shapes = model_states.get("frozen_param_shapes") or {}
    fragments: dict[str, list[Tensor]] = {name: [] for name in shapes}
    for rank, path in enumerate(paths):
        with reporting_damage(path):
            content = model_states if rank == 0 else files.load(path)
            for name, parts in fragments.items():
                parts.append(content["frozen_param_fragments"][name])
    if len(paths) < ranks:
        return {}
    return {name: gather_frozen(parts, shapes[name]) for name, parts in fragments.items()}


def _read_sharded(files: ZeroFiles, model_states: Any, module: Tensors, state: str) -> Tensors:
    """Return `state` of a checkpoint whose optimizer is partitioned. `module` is the saved state dict."""
    tensors = _read_trained(files, model_states, state)
    if state == "weights":
        # ZeRO-3 saves only the masters. The weights are those, rounded to their placeholders' dtype.
        for name, master in tensors.items():
            element = module.get(name, master).element
            if element is not master.element:
                tensors[name] = Tensor(element, master.shape, Rounded(master.source, master.element, element))
    frozen = _read_frozen(files, model_states) if files.is_stage_3 else {}

    if state in ("weights", "master"):  # these include what is not trained, whereas the moments do not
        if files.checkpoint.missing and (files.is_stage_3 or state == "master"):
            # The module's placeholders or 16-bit weights would be mistaken for what is missing.
            return tensors | frozen
        tensors = module | frozen | tensors

    for alias, name in (model_states.get("shared_params") or {}).items():
        if name in tensors and tensors[name].count:
            tensors[alias] = tensors[name]
        elif name not in module:  # exclude_frozen_parameters drops a tied weight, but not its other name
            tensors.pop(alias, None)
    return tensors


def _first_names(module: Tensors) -> dict[str, str]:
    """Map each non-empty tensor's name to the first name under which `module` holds the same elements."""
    by_identity: dict[object, str] = {}
    first_names = {}
    for name, tensor in module.items():
        if tensor.count:
            first_names[name] = by_identity.setdefault(tensor.identity(), name)
    return first_names


def _read_unsharded(files: ZeroFiles, model_states: Any, module: Tensors, state: str, path: Path) -> Tensors:
    """Return `state` of a checkpoint without optimizer files: ZeRO-0, or ZeRO-3 with nothing to train."""
    files.checkpoint.kind = "ZeRO-3" if files.is_stage_3 else "ZeRO-0"
    if files.is_stage_3:
        module = module | _read_frozen(files, model_states)
    if state == "weights":
        return module
    saved = model_states.get("optimizer")
    if not saved:
        raise WorkbenchError("saved without an optimizer", where=path, fix="Leave out --state.")
    if state == "master" and "fp32_groups" not in saved and "fp32_groups_flat" not in saved:
        return module  # the optimizer updates the weights themselves

    # The optimizer knows nothing of buffers, and has one state for a tied weight.
    buffers = {name for name in model_states.get("buffer_names", ()) if isinstance(name, str)}
    first_names = {name: first for name, first in _first_names(module).items() if name not in buffers}
    weights = {name: module[name] for name, first in first_names.items() if name == first}
    tensors = zero_optimizer.unsharded_state(saved, state, weights, files.checkpoint, path)
    is_named = tensors.keys() <= module.keys()
    tensors |= {name: tensors[first] for name, first in first_names.items() if first in tensors}
    if state == "master" and is_named:
        return module | tensors  # with the frozen weights and the buffers
    return tensors


def read_deepspeed(folder: Path, state: str) -> Checkpoint:
    """Open the `weights`, `master`, `exp_avg` or `exp_avg_sq` tensors in the folder of one DeepSpeed save."""
    checkpoint = Checkpoint(str(folder), "DeepSpeed", state=state)
    files = ZeroFiles(checkpoint, folder)
    path = files.first_model_file()
    if path is None:
        return checkpoint
    with reporting_damage(path):
        model_states = files.load(path)
        _refuse_other_layouts(model_states, folder)
        module = Checkpoint(str(path), "", findings=checkpoint.findings)  # what it skips is listed with ours
        add_tensors(module, model_states["module"])
        if model_states.get("param_shapes"):
            tensors = _read_sharded(files, model_states, module.tensors, state)
        else:
            tensors = _read_unsharded(files, model_states, module.tensors, state, path)
        for name, tensor in tensors.items():
            if not isinstance(name, str) or not isinstance(tensor, Tensor):
                raise MalformedError("a parameter has no name or no tensor")
            checkpoint.add(name, tensor)
    refuse_endless_views(checkpoint, files.stored_bytes)
    checkpoint.kind += f", {state}"
    return checkpoint
