"""Each parameter's gradient and change in one step, as this rank's optimizer sees them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from operator import itemgetter
from typing import Any

import torch

from workbench.nn.shards import chunks, local_shard, zero_layout

GRADIENT, CHANGE, WEIGHT, SEEN = range(4)
Cut = Callable[[torch.Tensor], torch.Tensor]


def _square(chunk: torch.Tensor) -> torch.Tensor:
    wide = chunk.double()
    return wide.dot(wide)


def _can_be_undone(optimizer: torch.optim.Optimizer, group: dict[str, Any], master: torch.Tensor) -> bool:
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and not group["amsgrad"]
    return is_adam and master.dtype == torch.float32 and group["lr"] * group["weight_decay"] < 0.5


def _undo_adam(
    master: torch.Tensor, state: dict[str, Any], group: dict[str, Any], cut: Cut
) -> Iterator[torch.Tensor]:
    """The weights before the step, from those after it and the moments. So no copy of them is needed.

    The sum is rounded as the step's was: an update too small to move a weight counts as no change.
    """
    step, lr = float(state["step"]), float(group["lr"])
    first_bias, second_bias = (1 - float(beta) ** step for beta in group["betas"])
    decay = 1 - lr * group["weight_decay"] if group["decoupled_weight_decay"] else 1
    root = second_bias**0.5
    parts = (chunks(cut(tensor)) for tensor in (master, state["exp_avg"], state["exp_avg_sq"]))
    for weight, first, second in zip(*parts, strict=True):
        before = weight.addcdiv(first, second.sqrt().add_(group["eps"] * root), value=lr * root / first_bias)
        yield before if decay == 1 else before.div_(decay)


class UpdateWatch:
    """Hooks into the torch optimizer at the bottom of DeepSpeed's or Accelerate's wrappers, for one step."""

    def __init__(
        self, optimizer: Any, timed: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> None:
        self.timed, self._layout = timed, None
        while (inner := getattr(optimizer, "optimizer", None)) is not None:
            self._layout, optimizer = zero_layout(optimizer), inner
        self.sums: dict[int, list[float]] = defaultdict(lambda: [0.0] * 4)
        """By the parameter's id: sums of squares, and whether the optimizer stepped it."""
        self._copies: dict[tuple[int, int], torch.Tensor] = {}
        self._has_closure = False
        self._hooks = [
            optimizer.register_step_pre_hook(self._before),
            optimizer.register_step_post_hook(self._after),
        ]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _pieces(self, optimizer: Any) -> Iterator[tuple[int, torch.Tensor, dict[str, Any], Cut]]:
        """ZeRO steps one flat master at a time, and only that one has a gradient."""
        if getattr(optimizer, "found_inf", 0):  # a GradScaler tells a fused optimizer to skip the step
            return
        if self._has_closure:  # it makes the gradients inside the step, so those seen before it are stale
            return
        for group in optimizer.param_groups:
            for master in group["params"]:
                if master.grad is None or master.grad.is_sparse:
                    continue
                if self._layout is None:
                    yield id(master), master, group, local_shard
                    continue
                for parameter, part in self._layout[id(master)]:
                    yield id(parameter), master, group, itemgetter(part)

    @torch.no_grad()
    def _before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._has_closure = any(map(callable, [*args[1:], kwargs.get("closure")]))
        with self.timed():
            scale = float(getattr(optimizer, "grad_scale", None) or 1)
            for key, master, group, cut in self._pieces(optimizer):
                squares = float(sum(map(_square, chunks(cut(master.grad)))))  # type: ignore[arg-type]
                self.sums[key] = [squares / scale**2, 0.0, 0.0, 1.0]
                if not _can_be_undone(optimizer, group, master):
                    self._copies[key, id(master)] = cut(master).to("cpu", copy=True)

    @torch.no_grad()
    def _after(self, optimizer: Any, *_: Any) -> None:
        with self.timed():
            for key, master, group, cut in self._pieces(optimizer):
                after = chunks(cut(master))
                if (copy := self._copies.pop((key, id(master)), None)) is None:
                    before = _undo_adam(master, optimizer.state[master], group, cut)
                else:
                    before = (part.to(master.device).double() for part in copy.split(len(after[0])))
                change = sum(_square(old.sub_(new)) for old, new in zip(before, after, strict=True))
                self.sums[key][CHANGE], self.sums[key][WEIGHT] = (
                    float(change),
                    float(sum(map(_square, after))),
                )
