"""DeepSpeed's engine behind the loop's few calls. Its private names stay here and in setup.py."""

import math
from collections.abc import Callable, Sequence
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import deepspeed
import torch
import torch.distributed as dist

Batch = TypeVar("Batch")


def shape_of(parameter: torch.Tensor) -> torch.Size:
    """Under ZeRO-3 a parameter's own shape is empty."""
    return getattr(parameter, "ds_shape", parameter.shape)


def own_share(parameter: torch.Tensor) -> torch.Tensor:
    """This rank's slice of the flattened parameter, without padding. The slices cover it exactly once."""
    count = shape_of(parameter).numel()
    size = math.ceil(count / dist.get_world_size())
    start = size * dist.get_rank()
    if (shard := getattr(parameter, "ds_tensor", None)) is not None:
        return shard.detach()[: max(min(size, count - start), 0)]
    return parameter.detach().reshape(-1)[start : start + size]


@dataclass(frozen=True)
class Update:
    loss: float
    grad_norm: float
    """Unscaled, and before clipping."""
    applied: bool


class Engine:
    def __init__(self, module: torch.nn.Module, config: dict[str, Any]) -> None:
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in trained if len(shape_of(p)) >= 2]},
            {"params": [p for p in trained if len(shape_of(p)) < 2], "weight_decay": 0.0},  # biases and norms
        ]
        self.module = module
        self._engine, *_ = deepspeed.initialize(
            model=module, model_parameters=[group for group in groups if group["params"]], config=config
        )
        self.device: torch.device = self._engine.device
        if self._scaler:
            self._scaler.raise_error_at_min_scale = False  # the loop gives up, and says why

    @property
    def _scaler(self) -> Any:
        return self._engine.optimizer.loss_scaler if self._engine.fp16_enabled() else None

    def __call__(self, **inputs: Any) -> Any:
        return self._engine(**inputs)

    @property
    def loss_scale(self) -> float | None:
        return float(self._scaler.cur_scale) if self._scaler else None

    @property
    def can_lower_loss_scale(self) -> bool:
        return bool(self._scaler and self._scaler.dynamic and self._scaler.cur_scale > self._scaler.min_scale)

    def sum_over_ranks(self, value: torch.Tensor | float) -> float:
        total = torch.as_tensor(value, dtype=torch.float64, device=self.device).clone()
        dist.all_reduce(total)
        return total.item()

    def update(
        self, batches: Sequence[Batch], loss_of: Callable[[Batch], torch.Tensor], weight: int, lr: float
    ) -> Update:
        """One step on the mean loss: `loss_of` gives sums, of `weight` terms over all ranks."""
        engine = self._engine
        for group in engine.optimizer.param_groups:
            group["lr"] = lr
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        for number, batch in enumerate(batches, 1):
            engine.set_gradient_accumulation_boundary(number == len(batches))
            loss = loss_of(batch)
            total += loss.detach()
            # DeepSpeed averages over ranks. It skips only on a bad gradient, so a bad loss must make one.
            factor = torch.where(loss.isfinite(), dist.get_world_size() / weight, torch.nan)
            engine.backward(loss * factor, scale_wrt_gas=False)
            if number < len(batches):
                engine.step()
        grad_norm, applied = self._step()
        return Update(self.sum_over_ranks(total) / weight, grad_norm, applied)

    def _step(self) -> tuple[float, bool]:
        engine = self._engine
        if engine.zero_optimization():
            engine.step()
            return float(engine.get_global_grad_norm()), engine.was_step_applied()
        # ZeRO-0 neither reports the norm nor keeps a non-finite gradient out of the weights.
        gradients = [parameter.grad for parameter in self.module.parameters() if parameter.grad is not None]
        norms = [torch.linalg.vector_norm(gradient, dtype=torch.float64) for gradient in gradients]
        norm = torch.stack(norms).norm().item()
        if not math.isfinite(norm):
            engine.zero_grad()
            return math.inf, False
        engine.step()
        return norm, True

    def save(self, folder: Path, tag: str) -> None:
        self._engine.save_checkpoint(str(folder), tag=tag, save_latest=False)

    def load(self, folder: Path, universal: bool) -> None:
        optimizer = self._engine.basic_optimizer
        own = [
            {key: value for key, value in group.items() if key != "params"}
            for group in optimizer.param_groups
        ]
        self._engine._config.load_universal_checkpoint = universal
        with chdir(folder.parent):  # DeepSpeed globs the path, so a `[` anywhere above would hide the files
            loaded, _ = self._engine.load_checkpoint(".", tag=folder.name)
        self._engine._config.load_universal_checkpoint = False
        if loaded is None:  # DeepSpeed only warns
            raise FileNotFoundError(f"DeepSpeed found no checkpoint in {folder}")
        # From a universal checkpoint ZeRO-3 gives every group the first one's weight decay, and all of them
        # one step counter, which Adam then advances once for each.
        for group, settings in zip(optimizer.param_groups, own, strict=True):
            group.update(settings)
        for state in optimizer.state.values():
            if torch.is_tensor(state.get("step")):
                state["step"] = state["step"].clone()

    def whole_weights(self) -> dict[str, torch.Tensor] | None:
        """Called on every rank; whole on rank 0. ZeRO-3's own state_dict holds empty tensors."""
        if self._engine.zero_optimization_partition_weights():
            return self._engine._zero3_consolidated_16bit_state_dict()
        return self.module.state_dict()

    def close(self) -> None:
        self._engine.destroy()
