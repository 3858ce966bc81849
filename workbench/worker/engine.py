"""DeepSpeed's engine behind a few calls."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import chdir, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import deepspeed
import torch
import torch.distributed as dist

from workbench.nn.forward import as_forward_of
from workbench.nn.shards import shape_of
from workbench.worker.phases import Phases

T = TypeVar("T")


@dataclass(frozen=True)
class UpdateBatch:
    """One optimizer update."""

    passes: Sequence[Callable[[], torch.Tensor]]
    """Each gives a sum of loss terms. All ranks have equally many."""
    weight: int
    """How many terms there are on all ranks."""


@dataclass(frozen=True)
class Update:
    loss: float
    grad_norm: float
    """Unscaled, and before clipping."""
    applied: bool

    @classmethod
    def of(cls, updates: Sequence["Update"]) -> "Update":
        """A step's updates as one."""
        loss = sum(update.loss for update in updates) / len(updates)
        return cls(
            loss, max(update.grad_norm for update in updates), all(update.applied for update in updates)
        )


class InferenceEngine:
    """An engine that only runs its model."""

    def __init__(self, module: torch.nn.Module, config: dict[str, Any], groups: Any = None) -> None:
        self.module = module
        self._engine, *_ = deepspeed.initialize(model=module, model_parameters=groups, config=config)
        self.device: torch.device = self._engine.device
        self._is_running = False

    def run(self, compute: Callable[[], T]) -> T:
        """As the engine's forward pass, in which `compute` may call any part of the module."""
        if self._is_running:
            return compute()
        self._is_running = True
        try:
            return as_forward_of(self.module, self._engine, compute)
        finally:
            self._is_running = False

    def sum_over_ranks(self, value: torch.Tensor | float) -> float:
        total = torch.as_tensor(value, dtype=torch.float64, device=self.device).clone()
        dist.all_reduce(total)
        return total.item()

    def close(self) -> None:
        self._engine.destroy()


class Engine(InferenceEngine):
    def __init__(
        self, module: torch.nn.Module, config: dict[str, Any], rates: Mapping[Any, float] | None = None
    ) -> None:
        """`rates` gives parts of the module their share of the learning rate."""
        groups, self._rates = [], []
        for part, rate in (rates or {module: 1.0}).items():
            for is_matrix, options in (
                (True, {}),
                (False, {"weight_decay": 0.0}),
            ):  # none on biases and norms
                own = [
                    p for p in part.parameters() if p.requires_grad and (len(shape_of(p)) > 1) == is_matrix
                ]
                if own:
                    groups.append({"params": own, **options})
                    self._rates.append(rate)
        # They are the base model's, which every start loads anyway.
        self._omits_frozen = not all(parameter.requires_grad for parameter in module.parameters())
        super().__init__(module, config, groups)
        self.optimizer, self.phases = self._engine.optimizer, Phases(self.device)
        if self._scaler:
            self._scaler.raise_error_at_min_scale = False  # the loop gives up, and says why

    @property
    def _can_reduce_once(self) -> bool:
        """ZeRO-2 reduces after every pass, to shard gradients or sum them in fp32. Here neither is needed."""
        engine = self._engine
        is_fp32 = not (engine.fp16_enabled() or engine.bfloat16_enabled())
        is_alone = dist.get_world_size() == 1 and not engine.zero_use_cpu_optimizer()
        return engine.zero_optimization_stage() == 2 and is_fp32 and is_alone

    @property
    def _scaler(self) -> Any:
        return self._engine.optimizer.loss_scaler if self._engine.fp16_enabled() else None

    @property
    def loss_scale(self) -> float | None:
        return float(self._scaler.cur_scale) if self._scaler else None

    @property
    def can_lower_loss_scale(self) -> bool:
        return bool(self._scaler and self._scaler.dynamic and self._scaler.cur_scale > self._scaler.min_scale)

    def update(self, work: UpdateBatch, lr: float) -> Update:
        """One step on the mean loss."""
        engine, weight = self._engine, work.weight
        for group, rate in zip(engine.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = lr * rate
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        reduces_once = len(work.passes) > 1 and self._can_reduce_once
        with engine.coalesce_grad_reduction() if reduces_once else nullcontext():
            for number, loss_sum in enumerate(work.passes, 1):
                engine.set_gradient_accumulation_boundary(number == len(work.passes))
                self.phases.begin("forward")
                loss = loss_sum()
                self.phases.begin("backward")
                total += loss.detach()
                # DeepSpeed averages over ranks. It skips only on a bad gradient, so a bad loss must make one.
                factor = torch.where(loss.isfinite(), dist.get_world_size() / weight, torch.nan)
                engine.backward(loss * factor, scale_wrt_gas=False)
                if number < len(work.passes) and not reduces_once:
                    engine.step()
        engine.set_gradient_accumulation_boundary(True)  # coalescing puts back the value that it found
        self.phases.begin("optimizer")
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
        named = self.module.named_parameters(remove_duplicate=False)
        frozen = [name for name, parameter in named if not parameter.requires_grad]

        def leave_out(_module: Any, weights: dict[str, Any], *_: Any) -> None:
            for name in frozen:  # DeepSpeed forgets a tied weight's second name
                weights.pop(name, None)

        with self.module.register_state_dict_post_hook(leave_out):
            self._engine.save_checkpoint(
                str(folder), tag=tag, save_latest=False, exclude_frozen_parameters=self._omits_frozen
            )

    def load(self, folder: Path, universal: bool) -> None:
        optimizer = self._engine.basic_optimizer
        own = [
            {key: value for key, value in group.items() if key != "params"}
            for group in optimizer.param_groups
        ]
        self._engine._config.load_universal_checkpoint = universal
        with chdir(folder.parent):  # DeepSpeed globs the path, so a `[` anywhere above would hide the files
            loaded, _ = self._engine.load_checkpoint(
                ".", tag=folder.name, load_module_strict=not self._omits_frozen
            )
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
            return self._engine._zero3_consolidated_16bit_state_dict(self._omits_frozen)
        return self.module.state_dict()
