"""An exponential moving average (EMA) of a model's trained weights, sharded over the ranks."""

from pathlib import Path

import torch
import torch.distributed as dist

from workbench.nn.shards import local_shard, shape_of


class MovingAverage:
    """Keeps average = decay × average + (1 - decay) × weight.

    The average is in fp32. In bf16, moving 0.8 % of the way towards the weight would round to no change.
    """

    def __init__(self, module: torch.nn.Module, decay: float) -> None:
        self.module = module
        self.decay = decay
        self._trained = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        self._shards = {
            name: local_shard(weight).to(torch.float32, copy=True) for name, weight in self._trained.items()
        }
        self.bytes = 4 * sum(shape_of(weight).numel() for weight in self._trained.values())
        """The size of the average on all ranks together."""

    def update(self) -> None:
        """Move the average towards the current weights."""
        for name, shard in self._shards.items():
            shard.lerp_(local_shard(self._trained[name]).float(), 1 - self.decay)

    def save(self, folder: Path) -> None:
        """Add this rank's shards to a checkpoint."""
        torch.save(self._shards, folder / f"ema-{dist.get_rank():05}.pt")

    def load(self, folder: Path) -> None:
        """Restore the average from a checkpoint, which any number of ranks may have written."""
        files = [
            torch.load(path, "cpu", mmap=True, weights_only=True) for path in sorted(folder.glob("ema-*.pt"))
        ]
        for name, shard in self._shards.items():
            shard.copy_(local_shard(torch.cat([file[name] for file in files])))

    def unsharded(self, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return the state dict `weights` with the averages in place of the trained weights.

        Call it on every rank. All but rank 0 get an empty dict.
        """
        is_first_rank = dist.get_rank() == 0
        averages = {}
        for name, shard in self._shards.items():
            parts: list[torch.Tensor] = [shard] * dist.get_world_size()
            dist.gather_object(shard.cpu(), parts if is_first_rank else None)
            if is_first_rank:
                weight = self._trained[name]
                averages[id(weight)] = torch.cat(parts).view(shape_of(weight)).to(weight.dtype)
        if not is_first_rank:
            return {}
        named = self.module.named_parameters(remove_duplicate=False)  # a tied weight has two names
        return weights | {name: averages[id(weight)] for name, weight in named if id(weight) in averages}
