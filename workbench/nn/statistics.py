"""Statistics of every parameter, in float64, reduced from the ranks' shares without gathering the model."""

import math
from typing import Any

import torch
import torch.distributed as dist

from workbench.nn.shards import chunks, exchange_device, local_shard, rank_and_world, shape_of
from workbench.nn.update_watch import UpdateWatch


def _moments(share: torch.Tensor) -> list[float]:
    """Count, mean, sum of squared deviations, min and max of the finite values."""
    if not len(share) or share.is_meta:
        return [0, 0, 0, math.inf, -math.inf]
    low, high, first = torch.stack([*share.aminmax(), share[0]]).tolist()
    if not (math.isfinite(low) and math.isfinite(high)):
        return _moments(torch.cat([chunk[chunk.isfinite()] for chunk in chunks(share)]))
    # Summed around one of the values, as Σx² − n·mean² would cancel in 1000 ± 0.001.
    sums = []
    for chunk in chunks(share):
        deviations = chunk.to(torch.float64, copy=True).sub_(first)
        sums += [deviations.sum(), deviations.dot(deviations)]
    total, squares = torch.stack(sums).view(-1, 2).sum(0).tolist()
    offset = total / len(share)
    return [len(share), first + offset, max(squares - total * offset, 0), low, high]


def _merge(parts: torch.Tensor) -> list[torch.Tensor]:
    """Combine moments along the first axis."""
    counts, means, squares, lows, highs = parts.unbind(-1)
    count = counts.sum(0)
    mean = (counts * means).sum(0) / count.clamp(min=1)
    spread = (squares + counts * (means - mean).square()).sum(0)
    return [count, mean, spread, lows.amin(0), highs.amax(0)]


def _packing(parameter: torch.Tensor) -> Any:
    """How bitsandbytes holds it in 4 bits, if it does."""
    return getattr(parameter, "quant_state", None)


def _values(parameter: torch.Tensor) -> torch.Tensor:
    if packing := _packing(parameter):
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(parameter.data, packing)
    return parameter


class ParameterProbe:
    def __init__(self, module: torch.nn.Module) -> None:
        self.parameters = dict(module.named_parameters())
        self.shapes = [
            torch.Size(_packing(p).shape) if _packing(p) else shape_of(p) for p in self.parameters.values()
        ]
        self._frozen: dict[str, list[float]] = {}

    def layout(self) -> dict[str, list[Any]]:
        dtypes = (_packing(p).quant_type if _packing(p) else str(p.dtype) for p in self.parameters.values())
        return {
            "name": list(self.parameters),
            "shape": [list(shape) for shape in self.shapes],
            "dtype": [dtype.removeprefix("torch.") for dtype in dtypes],
        }

    def _own_moments(self, name: str, parameter: torch.Tensor) -> list[float]:
        known = self._frozen.pop(name, None)
        if parameter.requires_grad:
            return _moments(local_shard(parameter))
        return self._frozen.setdefault(name, known or _moments(local_shard(_values(parameter))))

    @torch.no_grad()
    def statistics(
        self, watch: UpdateWatch | None = None, grad_norm: float | None = None
    ) -> dict[str, list[Any]]:
        """A list per statistic, in the layout's order. Called on every rank; one collective in all.

        The optimizer sees gradients after clipping. They are scaled back to `grad_norm`, their norm before.
        """
        sums = watch.sums if watch else {}
        rows = [self._own_moments(name, p) + sums.get(id(p), [0] * 4) for name, p in self.parameters.items()]
        own = torch.tensor(rows, dtype=torch.float64, device=exchange_device())
        everyone = [own] + [torch.empty_like(own) for _ in range(rank_and_world()[1] - 1)]
        if len(everyone) > 1:
            dist.all_gather(everyone, own.clone())
        table = torch.stack(everyone).cpu()
        count, mean, squares, low, high = _merge(table[..., :5])
        moments = {"mean": mean, "std": (squares / count).sqrt(), "min": low, "max": high}
        columns = {name: column.where(count > 0, torch.nan).tolist() for name, column in moments.items()}
        columns["nonfinite"] = (
            (torch.tensor([shape.numel() for shape in self.shapes]) - count).long().tolist()
        )

        gradient, change, weight, seen = table[..., 5:].sum(0).sqrt().unbind(-1)
        if grad_norm is not None and 0 < gradient.norm() < math.inf:
            gradient = gradient * (grad_norm / gradient.norm())
        ratio = (change / weight).where(change != 0, 0)
        for name, column in {"grad_norm": gradient, "update_ratio": ratio}.items():
            pairs = zip(column.tolist(), seen.tolist(), strict=True)
            columns[name] = [value if was_stepped else None for value, was_stepped in pairs]
        return columns
