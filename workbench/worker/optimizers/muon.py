"""Runs torch's Muon on whole matrices, though ZeRO's stages 1 and 2 give a rank only a flat range of them.

With the gradient G of a matrix W that has r rows and c columns:

    M = 0.95 M + 0.05 G
    W = (1 - lr weight_decay) W - lr 0.2 sqrt(max(r, c)) orthogonalize(0.95 M + 0.05 G)

The factor makes the update about as large as AdamW's (Liu et al., 2025), so one learning rate serves both.

DeepSpeed's own Muon is not used. It clips and reports the orthogonalized update in place of the gradient, and
it tells embeddings by their names, which misses GPT-2's.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from workbench.nn.emulation import products_in_fp32
from workbench.nn.shards import rank_and_world
from workbench.worker.optimizers.base import Group, MatrixOptimizer


@dataclass(frozen=True)
class _Matrix:
    """A matrix in a group's flat buffer, of which each rank holds `shard_size` consecutive elements."""

    start: int
    shape: torch.Size
    shard_size: int

    @property
    def ranks(self) -> range:
        """The ranks that hold a part of it."""
        last = self.start + self.shape.numel() - 1
        return range(self.start // self.shard_size, last // self.shard_size + 1)

    def in_shard(self, rank: int) -> slice:
        """Return where the part that `rank` holds is in that rank's shard."""
        start = self.start - rank * self.shard_size
        return slice(max(start, 0), min(start + self.shape.numel(), self.shard_size))

    def in_matrix(self, rank: int) -> slice:
        """Return where the same part is in the flattened matrix."""
        start = rank * self.shard_size - self.start
        return slice(max(start, 0), min(start + self.shard_size, self.shape.numel()))


class Muon(MatrixOptimizer):
    """Muon for the layers' matrices. Its momentum is saved as `exp_avg`, being the same kind of average."""

    def update(self, master: torch.Tensor, state: dict[str, Any], group: Group) -> None:
        assert master.grad is not None
        if "exp_avg" not in state:
            state["exp_avg"] = torch.zeros_like(master)
        weights, momentum = master.detach().view(-1), state["exp_avg"].view(-1)
        gradient = master.grad.reshape(-1)
        rank = 0 if self.layout is None else rank_and_world()[0]
        matrices = self._matrices(master)

        # The exchange comes first, so that no rank waits while another orthogonalizes.
        split = [matrix for matrix in matrices if len(matrix.ranks) > 1]
        gathered = _gather(split, gradient, momentum) if split else {}
        for matrix in matrices:
            if rank not in matrix.ranks:
                continue
            own = matrix.in_shard(rank)
            if matrix not in gathered:
                _step(matrix.shape, weights[own], gradient[own], momentum[own], group)
                continue
            # Each of its ranks steps the whole matrix, and keeps its own part. No weight affects another's
            # update, so zeros can stand in for those of the other ranks.
            whole_gradient, whole_momentum = gathered.pop(matrix)
            whole_weights, part = torch.zeros_like(whole_gradient), matrix.in_matrix(rank)
            whole_weights[part] = weights[own]
            _step(matrix.shape, whole_weights, whole_gradient, whole_momentum, group)
            weights[own], momentum[own] = whole_weights[part], whole_momentum[part]

    def _matrices(self, master: torch.Tensor) -> list[_Matrix]:
        """List the matrices of the master's group, on all ranks. Each of a stack of experts is one."""
        if self.layout is None:
            places = [(0, master.shape)]
        else:  # the parameters are views of the group's buffer
            places = [(int(each.storage_offset()), each.shape) for each, _ in self.layout[id(master)]]
        return [
            _Matrix(start + offset, shape[-2:], master.numel())
            for start, shape in places
            for offset in range(0, shape.numel(), shape[-2:].numel())
        ]


def _gather(
    split: list[_Matrix], gradient: torch.Tensor, momentum: torch.Tensor
) -> dict[_Matrix, torch.Tensor]:
    """Return the whole gradient and momentum, as two rows, of each `split` matrix that this rank is part of.

    Call it on every rank. Shards are consecutive, so two ranks have at most one matrix in common.
    """
    rank, world_size = rank_and_world()
    own = [matrix for matrix in split if rank in matrix.ranks]
    shared_with = {other: matrix for matrix in own for other in matrix.ranks}
    sent = [gradient.new_empty(0)] * world_size
    received_sizes = [0] * world_size
    for other, matrix in shared_with.items():
        if other != rank:
            mine, theirs = matrix.in_shard(rank), matrix.in_shard(other)
            sent[other] = torch.cat([gradient[mine], momentum[mine]])
            received_sizes[other] = 2 * (theirs.stop - theirs.start)
    sent_sizes, outgoing = [len(part) for part in sent], torch.cat(sent)
    del sent
    incoming = gradient.new_empty(sum(received_sizes))
    dist.all_to_all_single(incoming, outgoing, received_sizes, sent_sizes)
    del outgoing

    received = incoming.split(received_sizes)
    wholes = {}
    for matrix in own:
        mine = matrix.in_shard(rank)
        parts = [
            torch.stack([gradient[mine], momentum[mine]]) if other == rank else received[other].view(2, -1)
            for other in matrix.ranks
        ]
        wholes[matrix] = torch.cat(parts, dim=1)
    return wholes


def _step(
    shape: torch.Size, weights: torch.Tensor, gradient: torch.Tensor, momentum: torch.Tensor, group: Group
) -> None:
    """Let torch's Muon change one matrix's flat `weights` and `momentum` in place."""
    matrix = weights.view(shape)
    matrix.grad = gradient.view(shape)
    muon = torch.optim.Muon([matrix], group["lr"], group["weight_decay"], adjust_lr_fn="match_rms_adamw")
    muon.state[matrix]["momentum_buffer"] = momentum.view(shape)
    # torch orthogonalizes in bf16, whatever the run's dtype.
    with products_in_fp32() if matrix.device.type == "cpu" else nullcontext():
        muon.step()
    muon.zero_grad()  # the view would keep the whole shard's gradient in memory
