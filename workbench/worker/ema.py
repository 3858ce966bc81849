"""A moving average of a model's trained weights, of which each rank holds a share."""

from pathlib import Path

import torch
import torch.distributed as dist

from workbench.nn.shards import local_shard, shape_of


class MovingAverage:
    """In fp32: in bf16 a step of 0.008 of the way would round to nothing."""

    def __init__(self, module: torch.nn.Module, decay: float) -> None:
        self.module, self.decay = module, decay
        self._trained = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        self._shares = {
            name: local_shard(x).to(torch.float32, copy=True) for name, x in self._trained.items()
        }
        self.bytes = 4 * sum(shape_of(weight).numel() for weight in self._trained.values())

    def update(self) -> None:
        for name, share in self._shares.items():
            share.lerp_(local_shard(self._trained[name]).float(), 1 - self.decay)

    def save(self, folder: Path) -> None:
        torch.save(self._shares, folder / f"ema-{dist.get_rank():05}.pt")

    def load(self, folder: Path) -> None:
        """From any number of ranks."""
        files = [
            torch.load(path, "cpu", mmap=True, weights_only=True) for path in sorted(folder.glob("ema-*.pt"))
        ]
        for name, share in self._shares.items():
            share.copy_(local_shard(torch.cat([file[name] for file in files])))

    def whole(self, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Called on every rank. On rank 0, `weights` with the averages in place of the trained ones."""
        averages = {}
        for name, share in self._shares.items():
            parts: list[torch.Tensor] = [share] * dist.get_world_size()
            dist.gather_object(share.cpu(), parts if dist.get_rank() == 0 else None)
            if dist.get_rank() == 0:
                weight = self._trained[name]
                averages[id(weight)] = torch.cat(parts).view(shape_of(weight)).to(weight.dtype)
        if dist.get_rank() > 0:
            return {}
        named = self.module.named_parameters(remove_duplicate=False)
        return weights | {name: averages[id(weight)] for name, weight in named if id(weight) in averages}
