"""Statistics of every parameter during training: mean, standard deviation, range, gradient and update.

Each rank measures its own shard in float64, and one collective combines the results. The model is never
gathered.
"""

import math
from typing import Any

import torch
import torch.distributed as dist

from workbench.nn.shards import chunks, exchange_device, local_shard, rank_and_world, shape_of
from workbench.nn.update_watch import UpdateSums, UpdateWatch

_MOMENT_COLUMNS = 5


def _moments(shard: torch.Tensor) -> list[float]:
    """Return the count, mean, sum of squared deviations, minimum and maximum of the finite values."""
    if not len(shard) or shard.is_meta:
        return [0, 0, 0, math.inf, -math.inf]
    low, high, first = torch.stack([*shard.aminmax(), shard[0]]).tolist()
    if not (math.isfinite(low) and math.isfinite(high)):
        return _moments(torch.cat([chunk[chunk.isfinite()] for chunk in chunks(shard)]))
    # The sums are taken around the first value, since Σx² − n·mean² would cancel for 1000 ± 0.001.
    sums = []
    for chunk in chunks(shard):
        deviations = chunk.to(torch.float64, copy=True).sub_(first)
        sums += [deviations.sum(), deviations.dot(deviations)]
    total, squares = torch.stack(sums).view(-1, 2).sum(0).tolist()
    offset = total / len(shard)
    return [len(shard), first + offset, max(squares - total * offset, 0), low, high]


def _merge(parts: torch.Tensor) -> list[torch.Tensor]:
    """Combine the `_moments` of several shards, which lie along the first axis.

    squares = Σ (squares_i + count_i (mean_i − mean)²), as in Chan, Golub and LeVeque's parallel variance.
    """
    counts, means, squares, lows, highs = parts.unbind(-1)
    count = counts.sum(0)
    mean = (counts * means).sum(0) / count.clamp(min=1)
    merged_squares = (squares + counts * (means - mean).square()).sum(0)
    return [count, mean, merged_squares, lows.amin(0), highs.amax(0)]


def _quant_state(parameter: torch.Tensor) -> Any:
    """Return bitsandbytes' description of a parameter that is held in 4 bits, or None for any other."""
    return getattr(parameter, "quant_state", None)


def _dequantized(parameter: torch.Tensor) -> torch.Tensor:
    if state := _quant_state(parameter):
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(parameter.data, state)
    return parameter


def _logical_shape(parameter: torch.Tensor) -> torch.Size:
    if state := _quant_state(parameter):
        return torch.Size(state.shape)
    return shape_of(parameter)


def _dtype_name(parameter: torch.Tensor) -> str:
    if state := _quant_state(parameter):
        return state.quant_type
    return str(parameter.dtype).removeprefix("torch.")


def _from_all_ranks(rows: list[list[float]]) -> torch.Tensor:
    """Gather every rank's rows into a CPU tensor of shape [ranks, parameters, columns]."""
    local = torch.tensor(rows, dtype=torch.float64, device=exchange_device())
    _, world_size = rank_and_world()
    if world_size == 1:
        return local[None].cpu()
    gathered = [torch.empty_like(local) for _ in range(world_size)]
    dist.all_gather(gathered, local)
    return torch.stack(gathered).cpu()


def _update_columns(sums: torch.Tensor, grad_norm: float | None) -> dict[str, list[Any]]:
    """Turn the `UpdateSums` of each parameter, added up over the ranks, into the two reported columns."""
    gradient, change, weight, stepped = sums.sqrt().unbind(-1)
    # The optimizer sees the gradients after clipping, so scale them back to their norm before it.
    if grad_norm is not None and 0 < gradient.norm() < math.inf:
        gradient = gradient * (grad_norm / gradient.norm())
    update_ratio = (change / weight).where(change != 0, 0)
    columns = {}
    for name, column in {"grad_norm": gradient, "update_ratio": update_ratio}.items():
        pairs = zip(column.tolist(), stepped.tolist(), strict=True)
        columns[name] = [value if was_stepped else None for value, was_stepped in pairs]
    return columns


class ParameterProbe:
    """Measures the parameters of one module. Results are columns: lists with one entry for each parameter."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.parameters = dict(module.named_parameters())
        self.shapes = [_logical_shape(parameter) for parameter in self.parameters.values()]
        self._frozen_moments: dict[str, list[float]] = {}

    def layout(self) -> dict[str, list[Any]]:
        """Return the columns that never change: name, shape and dtype."""
        return {
            "name": list(self.parameters),
            "shape": [list(shape) for shape in self.shapes],
            "dtype": [_dtype_name(parameter) for parameter in self.parameters.values()],
        }

    def _local_moments(self, name: str, parameter: torch.Tensor) -> list[float]:
        """Measure this rank's shard. A parameter is measured only once for as long as it stays frozen."""
        if parameter.requires_grad:
            self._frozen_moments.pop(name, None)
            return _moments(local_shard(parameter))
        if name not in self._frozen_moments:
            self._frozen_moments[name] = _moments(local_shard(_dequantized(parameter)))
        return self._frozen_moments[name]

    @torch.no_grad()
    def statistics(
        self, watch: UpdateWatch | None = None, grad_norm: float | None = None
    ) -> dict[str, list[Any]]:
        """Return one column for each statistic. Call it on every rank.

        With the `watch` of the step that just ended, `grad_norm` and `update_ratio` (‖change‖ / ‖weight‖)
        are filled in too. The argument `grad_norm` is that step's total gradient norm before clipping.
        """
        update_sums = watch.sums if watch else {}
        rows = [
            [*self._local_moments(name, parameter), *update_sums.get(id(parameter), UpdateSums())]
            for name, parameter in self.parameters.items()
        ]
        table = _from_all_ranks(rows)
        count, mean, squares, low, high = _merge(table[..., :_MOMENT_COLUMNS])
        moments = {"mean": mean, "std": (squares / count).sqrt(), "min": low, "max": high}
        columns = {name: column.where(count > 0, torch.nan).tolist() for name, column in moments.items()}
        sizes = torch.tensor([shape.numel() for shape in self.shapes])
        columns["nonfinite"] = (sizes - count).long().tolist()
        return columns | _update_columns(table[..., _MOMENT_COLUMNS:].sum(0), grad_norm)
