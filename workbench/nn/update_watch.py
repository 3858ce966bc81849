"""Measures each parameter's gradient and change during one optimizer step, on this rank's shard."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from workbench.nn.shards import chunks, local_shard, zero_layout


class UpdateSums(NamedTuple):
    """Sums of squares over this rank's shard of one parameter. Each adds up over the ranks."""

    gradient: float = 0.0
    change: float = 0.0
    weight: float = 0.0
    stepped: float = 0.0
    """1 if the optimizer stepped the parameter."""


@dataclass(frozen=True)
class _Piece:
    """This rank's shard of one parameter, inside a tensor that the optimizer steps."""

    parameter_id: int
    master: torch.Tensor
    """The parameter itself or, under ZeRO, a flat fp32 tensor that holds many."""
    group: dict[str, Any]
    select: Callable[[torch.Tensor], torch.Tensor]
    """Takes the shard out of `master`, or out of a gradient or moment of the same shape."""


def _sum_of_squares(parts: Iterable[torch.Tensor]) -> float:
    in_float64 = (part.double() for part in parts)
    return float(sum(part.dot(part) for part in in_float64))


def _can_be_undone(optimizer: torch.optim.Optimizer, piece: _Piece) -> bool:
    """Whether `_weights_before_adam` applies. A weight decay near 1 would make it divide by nearly zero."""
    group = piece.group
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and not group["amsgrad"]
    return is_adam and piece.master.dtype == torch.float32 and group["lr"] * group["weight_decay"] < 0.5


def _weights_before_adam(piece: _Piece, state: dict[str, Any]) -> Iterator[torch.Tensor]:
    """Yield the weights from before Adam's step, a chunk at a time, so that no copy of them is needed.

    With the moments m and v after step t, and the bias corrections b1 = 1 - β1^t and b2 = 1 - β2^t:

        before = (after + lr (m / b1) / (sqrt(v / b2) + eps)) / (1 - lr weight_decay)

    This rounds as the step did, so an update too small to move a weight counts as no change.
    """
    group = piece.group
    step, lr = float(state["step"]), float(group["lr"])
    first_correction, second_correction = (1 - float(beta) ** step for beta in group["betas"])
    root = second_correction**0.5
    decay = 1 - lr * group["weight_decay"] if group["decoupled_weight_decay"] else 1
    tensors = (piece.master, state["exp_avg"], state["exp_avg_sq"])
    for after, first, second in zip(*(chunks(piece.select(tensor)) for tensor in tensors), strict=True):
        denominator = second.sqrt().add_(group["eps"] * root)
        before = after.addcdiv(first, denominator, value=lr * root / first_correction)
        yield before if decay == 1 else before.div_(decay)


class UpdateWatch:
    """Hooks into the torch optimizer underneath DeepSpeed's or Accelerate's wrappers, until `close`."""

    def __init__(
        self, optimizer: Any, timed: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> None:
        """`timed` makes a context around each measurement, so that its time can be booked separately."""
        self.timed = timed
        self._layout = None
        while (inner := getattr(optimizer, "optimizer", None)) is not None:
            self._layout = zero_layout(optimizer)
            optimizer = inner
        self.sums: dict[int, UpdateSums] = {}
        """The results, by the `id` of each parameter that was stepped."""
        self._copies: dict[tuple[int, int], torch.Tensor] = {}
        """The weights before the step, where the step cannot be undone by arithmetic."""
        self._has_closure = False
        self._hooks = [
            optimizer.register_step_pre_hook(self._before),
            optimizer.register_step_post_hook(self._after),
        ]

    def close(self) -> None:
        """Remove the hooks. `sums` keeps its values."""
        for hook in self._hooks:
            hook.remove()

    def _pieces(self, optimizer: Any) -> Iterator[_Piece]:
        """Yield what this call of `step` changes. ZeRO calls it once for each master, with that gradient."""
        if getattr(optimizer, "found_inf", 0):  # a GradScaler has told a fused optimizer to skip the step
            return
        if self._has_closure:  # it computes the gradients inside the step, so those seen before are stale
            return
        for group in optimizer.param_groups:
            for master in group["params"]:
                if master.grad is None or master.grad.is_sparse:
                    continue
                if self._layout is None:
                    yield _Piece(id(master), master, group, local_shard)
                    continue
                for parameter, part in self._layout[id(master)]:
                    yield _Piece(id(parameter), master, group, itemgetter(part))

    @torch.no_grad()
    def _before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._has_closure = any(map(callable, [*args[1:], kwargs.get("closure")]))
        with self.timed():
            # A fused optimizer under a GradScaler is handed gradients that are still scaled.
            scale = float(getattr(optimizer, "grad_scale", None) or 1)
            for piece in self._pieces(optimizer):
                assert piece.master.grad is not None
                squares = _sum_of_squares(chunks(piece.select(piece.master.grad)))
                self.sums[piece.parameter_id] = UpdateSums(gradient=squares / scale**2, stepped=1.0)
                if not _can_be_undone(optimizer, piece):
                    copy = piece.select(piece.master).to("cpu", copy=True)
                    self._copies[piece.parameter_id, id(piece.master)] = copy

    @torch.no_grad()
    def _after(self, optimizer: Any, *_: Any) -> None:
        with self.timed():
            for piece in self._pieces(optimizer):
                after = chunks(piece.select(piece.master))
                copy = self._copies.pop((piece.parameter_id, id(piece.master)), None)
                if copy is None:
                    before = _weights_before_adam(piece, optimizer.state[piece.master])
                else:
                    before = (part.to(piece.master.device).double() for part in copy.split(len(after[0])))
                changes = (old.sub_(new) for old, new in zip(before, after, strict=True))
                self.sums[piece.parameter_id] = self.sums.get(piece.parameter_id, UpdateSums())._replace(
                    change=_sum_of_squares(changes), weight=_sum_of_squares(after)
                )
