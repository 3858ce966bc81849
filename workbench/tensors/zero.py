"""A DeepSpeed checkpoint of any ZeRO stage, read straight from its shards."""

from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.tensors import zero_optimizer
from workbench.tensors.checkpoint import Checkpoint, Tensor
from workbench.tensors.sources import Rounded
from workbench.tensors.torch_file import add_tensors, refuse_endless_views
from workbench.tensors.zero_files import ZeroFiles, refuse_layout, understanding
from workbench.tensors.zero_partitions import cut_group, deal_fragments, deal_groups

Tensors = dict[str, Tensor]


def _refuse_model_parallel(model: Any, folder: Path) -> None:
    degrees = model.get("checkpoint_parallel_dimensions") or {"tp_degree": model.get("mp_world_size", 1)}
    if model["module"] is None or degrees.get("pp_degree", 1) > 1:
        raise refuse_layout(folder, "pipeline parallel")
    if degrees.get("tp_degree", 1) > 1:
        raise refuse_layout(folder, "tensor parallel")
    if model.get("ds_autoep_layers") or model.get("autoep_layers") or model.get("num_experts"):
        raise refuse_layout(folder, "expert parallel (MoE)")
    if (folder / "offloaded_tensors").exists():
        raise refuse_layout(folder, "NVMe offload")


def _trained(files: ZeroFiles, model: Any, state: str) -> Tensors:
    """What the optimizer's shards hold. All are opened even if none is needed, to find a bad one."""
    checkpoint, ranks = files.checkpoint, model["dp_world_size"]
    is_needed = files.is_stage_3 or state != "weights"
    by_rank, steps, paddings, stage = [], set(), None, 3 if files.is_stage_3 else "1 or 2"
    for path in files.of_every_rank("optim", ranks):
        with understanding(path):
            saved = files.load(path)["optimizer_state_dict"]
            counts = saved["partition_count"]
            if any(count != ranks for count in (counts if isinstance(counts, list) else [counts])):
                raise ValueError(f"it is not one of {ranks} partitions, as the model's file says")
            stage = int(saved.get("zero_stage", 1))  # bf16's ZeRO-1 optimizer leaves it out
            if stage not in (1, 2, 3):
                raise ValueError("its ZeRO stage is not 1, 2 or 3")
            paddings = saved.get("param_alignment_paddings")
            steps.add(zero_optimizer.steps_taken(saved))
            by_rank.append(zero_optimizer.partitions(saved, state, path) if is_needed else [])
    checkpoint.kind = f"ZeRO-{stage}, {ranks} rank{'s' * (ranks > 1)}"
    if len(steps - {None}) > 1:
        checkpoint.findings.append(Finding("error", str(files.folder), "the shards are from different steps"))
    if len(by_rank) < ranks or not is_needed:
        return {}
    groups = model["param_shapes"]
    with understanding(files.folder):
        if files.is_stage_3:
            return dict(deal_groups(by_rank, groups))
        by_group = zip(zip(*by_rank, strict=True), groups, paddings or [None] * len(groups), strict=True)
        return {name: tensor for group in by_group for name, tensor in cut_group(*group)}


def _frozen(files: ZeroFiles, model: Any) -> Tensors:
    """ZeRO-3 keeps these in the ranks' model files, in the training dtype."""
    paths = files.of_every_rank("model", model["dp_world_size"])
    shapes = model.get("frozen_param_shapes") or {}
    fragments: dict[str, list[Tensor]] = {name: [] for name in shapes}
    for rank, path in enumerate(paths):
        with understanding(path):
            content = files.load(path) if rank else model
            for name, parts in fragments.items():
                parts.append(content["frozen_param_fragments"][name])
    if len(paths) < model["dp_world_size"]:
        return {}
    return {name: deal_fragments(parts, shapes[name]) for name, parts in fragments.items()}


def _partitioned(files: ZeroFiles, model: Any, module: Tensors, state: str) -> Tensors:
    found = _trained(files, model, state)
    if state == "weights":  # ZeRO-3 saves only the masters: the weights are those, rounded
        for name, master in found.items():
            if (element := module.get(name, master).element) is not master.element:
                found[name] = Tensor(element, master.shape, Rounded(master.source, master.element, element))
    frozen = _frozen(files, model) if files.is_stage_3 else {}
    if state in ("weights", "master"):
        if files.checkpoint.missing and (files.is_stage_3 or state == "master"):
            return found | frozen  # the module's own tensors would be mistaken for what is missing
        found = module | frozen | found
    for alias, name in (model.get("shared_params") or {}).items():
        if name in found and found[name].count:
            found[alias] = found[name]
        elif name not in module:  # exclude_frozen_parameters forgets a tied weight's other name
            found.pop(alias, None)
    return found


def _unpartitioned(files: ZeroFiles, model: Any, module: Tensors, state: str, path: Path) -> Tensors:
    files.checkpoint.kind = "ZeRO-3" if files.is_stage_3 else "ZeRO-0"
    if files.is_stage_3:
        module = module | _frozen(files, model)
    if state == "weights":
        return module
    if not (saved := model.get("optimizer")):
        raise WorkbenchError("saved without an optimizer", where=path, fix="Leave out --state.")
    if state == "master" and "fp32_groups" not in saved and "fp32_groups_flat" not in saved:
        return module  # the optimizer updates the weights themselves
    buffers = {name for name in model.get("buffer_names", ()) if isinstance(name, str)}
    owners = {tensor.identity(): name for name, tensor in reversed(module.items()) if tensor.count}
    owner = {name: owners.get(tensor.identity()) for name, tensor in module.items() if name not in buffers}
    weights = {name: module[name] for name in owner if owner[name] == name}
    found = dict(zero_optimizer.unpartitioned(saved, state, weights, files.checkpoint, path))
    is_named = found.keys() <= module.keys()
    found |= {alias: found[name] for alias, name in owner.items() if name in found}
    return module | found if state == "master" and is_named else found


def read_deepspeed(folder: Path, state: str) -> Checkpoint:
    checkpoint = Checkpoint(str(folder), "DeepSpeed", state=state)
    files = ZeroFiles(checkpoint, folder)
    if (path := files.first_model_file()) is None:
        return checkpoint
    with understanding(path):
        model = files.load(path)
        _refuse_model_parallel(model, folder)
        module = Checkpoint(str(path), "", findings=checkpoint.findings)
        add_tensors(module, model["module"])
        if model.get("param_shapes"):
            tensors = _partitioned(files, model, module.tensors, state)
        else:
            tensors = _unpartitioned(files, model, module.tensors, state, path)
        for name, tensor in tensors.items():
            if not isinstance(name, str) or not isinstance(tensor, Tensor):
                raise ValueError("a parameter has no name or no tensor")
            checkpoint.add(name, tensor)
    refuse_endless_views(checkpoint, files.stored_bytes)
    checkpoint.kind += f", {state}"
    return checkpoint
