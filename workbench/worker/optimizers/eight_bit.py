"""Runs bitsandbytes' 8-bit AdamW on each matrix in a ZeRO shard by itself.

A moment is stored as one byte for each element, and one scale for each block of 256:

    value = levels[code] * scale

Given a whole shard, bitsandbytes would let a block span two matrices, whose gradients can differ by orders of
magnitude, as LoRA's A and B do. Its CUDA kernel also counts elements in 32 bits, which a shard can exceed.
"""

import math
from itertools import pairwise
from typing import Any

import torch
from bitsandbytes.functional import create_dynamic_map, optimizer_update_8bit_blockwise

from workbench.tensors.eight_bit import BLOCK, STATE_KEY
from workbench.worker.optimizers.base import Group, MatrixOptimizer

MAX_PIECE = 1 << 22
"""The most elements in one call, since a CPU unpacks them all to fp32. It is a whole number of blocks."""


class AdamW8bit(MatrixOptimizer):
    """AdamW with 8-bit moments for the layers' matrices. `tensors/eight_bit.py` describes what it saves."""

    min_elements = 4096  # bitsandbytes' own `min_8bit_size`

    def update(self, master: torch.Tensor, state: dict[str, Any], group: Group) -> None:
        assert master.grad is not None
        if STATE_KEY not in state:
            state[STATE_KEY] = _zero_moments(master, self._bounds(master))
        moments = state[STATE_KEY]
        first, second = moments["exp_avg"], moments["exp_avg_sq"]
        weights, gradient = master.detach().view(-1), master.grad.reshape(-1)
        blocks = slice(0, 0)
        for start, stop in pairwise(moments["bounds"]):
            blocks = slice(blocks.stop, blocks.stop + math.ceil((stop - start) / BLOCK))
            optimizer_update_8bit_blockwise(
                "adam",
                g=gradient[start:stop],
                p=weights[start:stop],
                state1=first["codes"].view(-1)[start:stop],
                state2=second["codes"].view(-1)[start:stop],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                beta3=0.0,  # this and `alpha` are another optimizer's
                alpha=0.0,
                eps=group["eps"],
                step=state["step"],
                lr=group["lr"],
                qmap1=first["levels"],
                qmap2=second["levels"],
                absmax1=first["scales"][blocks],
                absmax2=second["scales"][blocks],
                weight_decay=group["weight_decay"],
            )

    def _bounds(self, master: torch.Tensor) -> list[int]:
        """Cut the master into pieces, none of which spans two matrices. Padding joins the piece before it."""
        size = master.numel()
        starts = [] if self.layout is None else [part.start for _, part in self.layout[id(master)]]
        edges = sorted({0, size, *(start for start in starts if start < size)})
        return [*(cut for start, stop in pairwise(edges) for cut in range(start, stop, MAX_PIECE)), size]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the 8-bit moments as they are. torch would convert their codes to the weights' dtype."""
        saved = state_dict["state"]
        rest = {
            index: {key: value for key, value in state.items() if key != STATE_KEY}
            for index, state in saved.items()
        }
        super().load_state_dict(state_dict | {"state": rest})
        masters = [master for group in self.param_groups for master in group["params"]]
        for index, state in saved.items():
            if STATE_KEY in state:
                self.state[masters[index]][STATE_KEY] = _moved(state[STATE_KEY], masters[index].device)


def _moved(moments: dict[str, Any], device: torch.device) -> dict[str, Any]:
    moved = {"bounds": moments["bounds"]}
    for name in ("exp_avg", "exp_avg_sq"):
        moved[name] = {key: tensor.to(device, copy=True) for key, tensor in moments[name].items()}
    return moved


def _zero_moments(master: torch.Tensor, bounds: list[int]) -> dict[str, Any]:
    blocks = sum(math.ceil((stop - start) / BLOCK) for start, stop in pairwise(bounds))

    def zeros(signed: bool) -> dict[str, torch.Tensor]:
        return {
            "codes": torch.zeros_like(master, dtype=torch.uint8),
            "scales": master.new_zeros(blocks),
            "levels": create_dynamic_map(signed).to(master.device),
        }

    return {"bounds": bounds, "exp_avg": zeros(signed=True), "exp_avg_sq": zeros(signed=False)}
