"""Gives the matrices of a model's layers an update of their own, and every other parameter torch's AdamW."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from workbench.nn.shards import MasterLayout, shape_of, zero_layout

Group = dict[str, Any]

HOLDS_MATRICES = "holds_matrices"
"""A key of each optimizer group: whether it gets the subclass's update, instead of AdamW's."""


def layer_matrices(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    """Yield the weights of the linear layers, adapters and fused experts inside the model's stack of layers.

    Embeddings and heads lie outside that stack in every family, whatever they are called.
    """
    stacks = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    for stack in stacks:
        for name, module in stack.named_modules():
            if isinstance(module, torch.nn.Linear | Conv1D):
                if min(shape_of(module.weight)) > 1:  # with a single row or column, it is a vector
                    yield module.weight
            elif "experts" in name:
                yield from (own for own in module.parameters(recurse=False) if len(shape_of(own)) == 3)


class MatrixOptimizer(torch.optim.Optimizer):
    """The base of an optimizer that has to know where each matrix is.

    ZeRO replaces a group's parameters by a *master*: one flat fp32 tensor, which holds this rank's shard of
    all of them. At stage 0 each parameter is its own master.
    """

    min_elements = 0
    """A smaller matrix gets AdamW."""

    def __init__(self, groups: list[Group], model: torch.nn.Module, **adamw: Any) -> None:
        """`adamw` has the arguments of torch's AdamW, which the subclass's update may read too."""
        matrices = {
            id(matrix) for matrix in layer_matrices(model) if shape_of(matrix).numel() >= self.min_elements
        }
        halves = []
        for group in groups:
            for holds_matrices in (True, False):
                own = [each for each in group["params"] if (id(each) in matrices) == holds_matrices]
                if own:
                    halves.append(group | {"params": own, HOLDS_MATRICES: holds_matrices})
        self._adamw = torch.optim.AdamW(halves, **adamw)
        super().__init__(halves, self._adamw.defaults)
        self.layout: MasterLayout | None = None
        """Where the parameters are in the masters. None at stage 0."""

    def read_layout(self, zero: Any) -> None:
        """Learn from DeepSpeed's optimizer, which wraps this one, how it has sharded the parameters."""
        self.layout = zero_layout(zero)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update each master that has a gradient."""
        # ZeRO swaps the groups from call to call, and loading a checkpoint replaces the state.
        self._adamw.param_groups = [group for group in self.param_groups if not group[HOLDS_MATRICES]]
        self._adamw.state = self.state
        self._adamw.step()
        for group in self.param_groups:
            for master in group["params"]:
                if group[HOLDS_MATRICES] and master.grad is not None:
                    state = self.state[master]
                    state["step"] = int(state.get("step", 0)) + 1
                    self.update(master, state, group)

    def update(self, master: torch.Tensor, state: dict[str, Any], group: Group) -> None:
        """Update the matrices in `master`. At their first step, `state` holds only the `step`."""
        raise NotImplementedError
