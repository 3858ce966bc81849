"""Wraps DeepSpeed's engine: forward passes, optimizer updates, and saving and loading its state."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK

from workbench.nn.allocator import release_before_gradient, release_sums
from workbench.nn.cheap_activations import remade_in_backward
from workbench.nn.forward import as_forward_of
from workbench.nn.shards import shape_of
from workbench.worker.gradient_norm import find_overflow_by_norm, take_norm_in_pieces
from workbench.worker.local_sums import can_sum_locally, summing_locally
from workbench.worker.one_rank import add_gradients_directly, step_weights_in_place
from workbench.worker.optimizers.choice import client_optimizer
from workbench.worker.phases import Phases
from workbench.worker.recomputing import hold_recomputed_weights
from workbench.worker.waiting import gather_without_waiting, keep_host_ahead

T = TypeVar("T")

LR_SHARE = "lr_share"
"""A key of each optimizer group: the group's learning rate as a multiple of the run's."""


@dataclass(frozen=True)
class UpdateBatch:
    """The work of one optimizer update."""

    micro_batches: Sequence[Callable[[], torch.Tensor]]
    """Each runs one forward pass and returns the sum of its loss terms. All ranks have equally many."""
    term_count: int
    """How many loss terms there are on all ranks together. The update is on their mean."""


@dataclass(frozen=True)
class Update:
    """The result of one optimizer update."""

    loss: float
    grad_norm: float
    """The gradient's norm, without fp16's loss scale and before clipping."""
    applied: bool
    """False if the update was skipped because the gradient was not finite."""

    @classmethod
    def of(cls, updates: Sequence["Update"]) -> "Update":
        """Sum up a step's updates: their mean loss, their largest norm, and whether all were applied."""
        return cls(
            loss=sum(update.loss for update in updates) / len(updates),
            grad_norm=max(update.grad_norm for update in updates),
            applied=all(update.applied for update in updates),
        )


class InferenceEngine:
    """An engine with no optimizer, for a frozen model. Under ZeRO-3 it still shards the weights."""

    def __init__(
        self, module: torch.nn.Module, config: dict[str, Any], groups: Any = None, make_optimizer: Any = None
    ) -> None:
        self.module = module
        self._engine, *_ = deepspeed.initialize(
            model=module, model_parameters=groups, optimizer=make_optimizer, config=config
        )
        self.device: torch.device = self._engine.device
        self._is_running = False
        gather_without_waiting(module)

    def run(self, compute: Callable[[], T]) -> T:
        """Call `compute` as the engine's forward pass. It may use any part of the module, and may nest."""
        if self._is_running:
            return compute()
        self._is_running = True
        try:
            return as_forward_of(self.module, self._engine, compute)
        finally:
            self._is_running = False

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Within this context, a pass with `torch.autograd.grad` leaves no trace, even if it fails.

        Only ZeRO-3 would notice one. It reduces a block of experts' gradients in a hook on that block, and it
        keeps weights gathered for modules whose backward pass it has not seen end.
        """
        if not self._engine.zero_optimization_partition_weights():
            yield
            return
        zero = self._engine.optimizer
        sharder = getattr(
            zero, "parameter_offload", zero
        )  # a frozen model's engine has no optimizer around it
        hooks = {block: block._backward_hooks for block in getattr(zero, "leaf_parameters", ())}
        depth = len(FWD_MODULE_STACK)
        for block in hooks:
            block._backward_hooks = OrderedDict()
        try:
            yield
        finally:
            for block, own in hooks.items():
                block._backward_hooks = own
            del FWD_MODULE_STACK[depth:]
            sharder.release_backward_leftovers()
            sharder.partition_all_parameters()

    def sum_over_ranks(self, value: torch.Tensor | float) -> float:
        """Add up one number from every rank, in float64."""
        total = torch.as_tensor(value, dtype=torch.float64, device=self.device).clone()
        dist.all_reduce(total)
        return total.item()

    def close(self) -> None:
        """Remove DeepSpeed's hooks and release its buffers."""
        self._engine.destroy()


def _parameter_groups(lr_shares: Mapping[Any, float]) -> list[dict[str, Any]]:
    """Make two groups for each module: its matrices, and its biases and norms, which have no weight decay."""
    groups = []
    for module, share in lr_shares.items():
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        matrices = [parameter for parameter in trained if len(shape_of(parameter)) > 1]
        vectors = [parameter for parameter in trained if len(shape_of(parameter)) <= 1]
        groups.append({"params": matrices, "lr": share})
        groups.append({"params": vectors, "lr": share, "weight_decay": 0.0})
    return [group for group in groups if group["params"]]


class Engine(InferenceEngine):
    """An engine that trains its module."""

    def __init__(
        self,
        module: torch.nn.Module,
        config: dict[str, Any],
        lr_shares: Mapping[Any, float] | None = None,
        optimizer: str = "adamw",
    ) -> None:
        """`lr_shares` gives each part of the module its learning rate, as a multiple of the run's.

        `optimizer` is the value of `train.optimizer`.
        """
        # Frozen weights are those of LoRA's base or a model's towers, which every start loads anyway.
        self._omits_frozen = not all(parameter.requires_grad for parameter in module.parameters())
        make_optimizer = client_optimizer(optimizer, module, config)
        super().__init__(module, config, _parameter_groups(lr_shares or {module: 1.0}), make_optimizer)
        self.optimizer = self._engine.optimizer
        if make_optimizer:
            self._engine.basic_optimizer.read_layout(self.optimizer)
        take_norm_in_pieces(self.optimizer)
        find_overflow_by_norm(self.optimizer)
        step_weights_in_place(self.optimizer)
        self._adds_directly = add_gradients_directly(self.optimizer)
        for part in module.modules():
            if isinstance(part, torch.nn.Embedding) and self.device.type == "cpu":
                release_before_gradient(part)
        self._engine.tput_timer.config.synchronized = False  # it would wait for the GPU in each micro-batch
        keep_host_ahead(self.optimizer)
        hold_recomputed_weights(module)
        self.phases = Phases(self.device)
        self.gradient_of_sum = math.nan
        """During an update: the gradient that a micro-batch's loss sum is going to get."""
        self.has_room_for_sums = False
        """Whether each of several ranks may keep a whole sum of the gradients: `Plan.reduce_once`."""
        self.remakes_activations = False
        """Whether the backward pass makes the cheap activations again: `Plan.remakes_activations`."""
        # DeepSpeed may split and reorder the groups, as it does for Muon, and then keeps only the keys that
        # it knows. So each share went in as the group's `lr`, and is read back from there.
        for group in self.optimizer.param_groups:
            group[LR_SHARE] = group["lr"]
        if self._scaler:
            self._scaler.raise_error_at_min_scale = False  # the loop gives up instead, and says why

    @property
    def _can_reduce_once(self) -> bool:
        """Whether ZeRO-2 may skip its reduction after each micro-batch.

        That reduction shards the gradients and adds them up in fp32. One rank in fp32 needs neither, which
        matters only where the gradients are not added directly, as under Muon.
        """
        engine = self._engine
        if self.has_room_for_sums:
            return can_sum_locally(self.optimizer)
        is_fp32 = not (engine.fp16_enabled() or engine.bfloat16_enabled())
        is_alone = dist.get_world_size() == 1 and not engine.zero_use_cpu_optimizer()
        return engine.zero_optimization_stage() == 2 and is_fp32 and is_alone and not self._adds_directly

    @property
    def _scaler(self) -> Any:
        return self._engine.optimizer.loss_scaler if self._engine.fp16_enabled() else None

    @property
    def loss_scale(self) -> float | None:
        """fp16's current loss scale, or None in other dtypes."""
        return float(self._scaler.cur_scale) if self._scaler else None

    @property
    def can_lower_loss_scale(self) -> bool:
        """Whether fp16 would answer an overflow with a lower loss scale."""
        return bool(self._scaler and self._scaler.dynamic and self._scaler.cur_scale > self._scaler.min_scale)

    def update(self, batch: UpdateBatch, lr: float) -> Update:
        """Run every micro-batch forward and backward, and take one optimizer step on the mean loss."""
        engine = self._engine
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group[LR_SHARE]
        # DeepSpeed averages the gradients over the ranks, which the world size undoes.
        sum_to_mean = dist.get_world_size() / batch.term_count
        self.gradient_of_sum = sum_to_mean * (self.loss_scale or 1)
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        reduces_once = len(batch.micro_batches) > 1 and self._can_reduce_once
        with summing_locally(engine) if reduces_once else nullcontext():
            for number, loss_sum in enumerate(batch.micro_batches, 1):
                is_last = number == len(batch.micro_batches)
                engine.set_gradient_accumulation_boundary(is_last)
                self.phases.begin("forward")
                with remade_in_backward() if self.remakes_activations else nullcontext():
                    loss = loss_sum()
                self.phases.begin("backward")
                total += loss.detach()
                # DeepSpeed skips a step only for a non-finite gradient, so a non-finite loss must cause one.
                factor = torch.where(loss.isfinite(), sum_to_mean, torch.nan)
                engine.backward(loss * factor, scale_wrt_gas=False)
                if not is_last and not reduces_once:
                    engine.step()  # before the boundary, this only counts the micro-batch
        engine.set_gradient_accumulation_boundary(True)  # coalescing puts back the value that it found
        self.phases.begin("optimizer")
        grad_norm, applied = self._step()
        return Update(self.sum_over_ranks(total) / batch.term_count, grad_norm, applied)

    def _step(self) -> tuple[float, bool]:
        """Step the optimizer. Return the gradient's norm, and whether the step was applied."""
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
        """Write a DeepSpeed checkpoint to `folder/tag`, without the frozen weights."""
        release_sums()  # writing needs memory of its own
        named = self.module.named_parameters(remove_duplicate=False)
        frozen = [name for name, parameter in named if not parameter.requires_grad]

        def drop_frozen(_module: Any, weights: dict[str, Any], *_: Any) -> None:
            for name in frozen:  # DeepSpeed's own exclusion misses a tied weight's second name
                weights.pop(name, None)

        with self.module.register_state_dict_post_hook(drop_frozen):
            self._engine.save_checkpoint(
                str(folder), tag=tag, save_latest=False, exclude_frozen_parameters=self._omits_frozen
            )

    def load(self, folder: Path, universal: bool) -> None:
        """Restore the weights and the optimizer's state. The groups' settings stay those of this launch.

        A `universal` checkpoint is one that DeepSpeed has converted to load on any number of ranks.
        """
        optimizer = self._engine.basic_optimizer
        group_settings = [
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
        # From a universal checkpoint, ZeRO-3 gives every group the first group's weight decay.
        for group, settings in zip(optimizer.param_groups, group_settings, strict=True):
            group.update(settings)
        # It also makes all groups share one step counter, which Adam would advance once for each.
        for state in optimizer.state.values():
            if torch.is_tensor(state.get("step")):
                state["step"] = state["step"].clone()

    def unsharded_weights(self) -> dict[str, torch.Tensor] | None:
        """Return the module's state dict. Call it on every rank; under ZeRO-3 only rank 0 gets the result."""
        release_sums()
        if self._engine.zero_optimization_partition_weights():  # `state_dict` would hold empty tensors
            # An adapter is saved without its base, and a whole model with its frozen towers.
            is_adapter = any(hasattr(part, "peft_config") for part in self.module.modules())
            return self._engine._zero3_consolidated_16bit_state_dict(is_adapter)
        return self.module.state_dict()
