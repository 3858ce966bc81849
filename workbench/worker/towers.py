"""Keeps a multimodal model's towers out of training, since text gives them no gradient.

A resumed run keeps the form of its checkpoint, whose optimizer state fits no other. An earlier version of wb
may have written one that has the towers in the optimizer, or the tensor names of the text-only class.
"""

from typing import Any

from workbench.nn import loading
from workbench.tensors.opening import open_checkpoint
from workbench.worker.context import Context


def _resumed_names(context: Context) -> set[str]:
    """Name the tensors of the checkpoint that this attempt starts from, as the policy and critic do."""
    step = context.job.start_step
    names = open_checkpoint(context.run.checkpoint(step), "master").tensors if step else {}
    return {name.removeprefix("actor.").removeprefix("critic.") for name in names}


def resumes_text_only(context: Context, name: str) -> bool:
    """Whether the run began on the model `name` in its text-only class."""
    config = loading.read_config(name)
    return loading.is_multimodal(config) and loading.are_text_only(config, _resumed_names(context))


def freeze_towers(context: Context, network: Any) -> None:
    """Freeze the towers, so that they get no weight decay, optimizer state or place in a checkpoint."""
    names = loading.towers(network)
    weights = {name: weight for name, weight in network.named_parameters() if name in names}
    if weights and _resumed_names(context).isdisjoint(weights):
        for weight in weights.values():
            weight.requires_grad_(False)
