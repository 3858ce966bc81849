"""Statistics of every parameter, in float64, reduced from the ranks' shares without gathering the model."""

from typing import Any

import torch
import torch.distributed as dist

from workbench.worker.engine import Engine, own_share, shape_of

CHUNK = {"cpu": 1 << 17, "cuda": 1 << 24}


def _moments(chunk: torch.Tensor) -> torch.Tensor:
    """Count, mean, sum of squared deviations, min and max of the finite values."""
    values = chunk.double()
    if not len(values):
        return values.new_tensor([0, 0, 0, torch.inf, -torch.inf])
    finite = values.isfinite()
    count = finite.sum()
    mean = values.where(finite, 0).sum() / count.clamp(min=1)
    squares = (values - mean).where(finite, 0).square().sum()
    low, high = values.where(finite, torch.inf).min(), values.where(finite, -torch.inf).max()
    return torch.stack([count, mean, squares, low, high])


def _merge(parts: torch.Tensor) -> torch.Tensor:
    """Combine moments along the first axis. Deviations are merged, as Σx² − n·mean² would cancel."""
    counts, means, squares, lows, highs = parts.unbind(-1)
    count = counts.sum(0)
    mean = (counts * means).sum(0) / count.clamp(min=1)
    spread = (squares + counts * (means - mean).square()).sum(0)
    return torch.stack([count, mean, spread, lows.amin(0), highs.amax(0)], -1)


def parameter_layout(engine: Engine) -> dict[str, list[Any]]:
    parameters = dict(engine.module.named_parameters())
    return {
        "name": list(parameters),
        "shape": [list(shape_of(parameter)) for parameter in parameters.values()],
        "dtype": [str(parameter.dtype).removeprefix("torch.") for parameter in parameters.values()],
    }


@torch.no_grad()
def parameter_statistics(engine: Engine) -> dict[str, list[Any]]:
    """A list per statistic, in the layout's order. Called on every rank; one collective in all."""
    parameters = list(engine.module.parameters())
    chunked = (own_share(parameter).split(CHUNK[engine.device.type]) for parameter in parameters)
    own = torch.stack([_merge(torch.stack([*map(_moments, chunks)])).to(engine.device) for chunks in chunked])
    everyone = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, own)
    count, mean, squares, low, high = _merge(torch.stack(everyone)).cpu().unbind(-1)
    columns = {"mean": mean, "std": (squares / count).sqrt(), "min": low, "max": high}
    sizes = torch.tensor([shape_of(parameter).numel() for parameter in parameters])
    return {name: column.where(count > 0, torch.nan).tolist() for name, column in columns.items()} | {
        "nonfinite": (sizes - count).long().tolist()
    }
