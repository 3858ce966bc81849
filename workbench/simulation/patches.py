"""Every change that the simulator makes to torch, DeepSpeed, transformers and wb. None is ever undone.

Each function in `PATCHES` is one change. tests/simulation/test_patches.py leaves out each in turn, and
requires the simulation to go wrong without it.
"""

import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial, wraps
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import deepspeed
import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from deepspeed.accelerator import set_accelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
from deepspeed.runtime.zero import linear, partition_parameters, partitioned_param_coordinator, stage_1_and_2
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from workbench.hardware import Hardware
from workbench.memory.gpu_peak import usable_bytes
from workbench.nn import generation, shards, untouched
from workbench.nn.kv_cache import KvCache
from workbench.nn.self_check import fastest_path
from workbench.nn.stateful import separate_sequences
from workbench.simulation import kernels
from workbench.simulation.device import META, ImaginaryDevice
from workbench.simulation.ledger import Ledger, current_place
from workbench.worker import self_check
from workbench.worker.engine import Engine, UpdateBatch
from workbench.worker.loop import Trainer
from workbench.worker.objectives.base import Objective
from workbench.worker.phases import Phases
from workbench.worker.process import setup
from workbench.worker.samples import FixedSamples
from workbench.worker.statistics import Statistics

SAMPLED_TOKENS = 3
"""How many tokens of a completion are really sampled: its last ones, at which the KV cache is largest."""
_PLAIN_TOKEN = ord("a")


@dataclass(frozen=True)
class _World:
    device: ImaginaryDevice
    ledger: Ledger
    machine: Hardware
    ranks: int

    @property
    def has_flash(self) -> bool | None:
        """FlashAttention came with the same GPUs as bf16. None on a CPU."""
        return "bf16" in self.machine.native_dtypes if self.machine.gpus else None


def _set(owner: Any, name: str, new: Any) -> None:
    """Replace an attribute that has to exist, so that a library's renaming cannot go unnoticed."""
    getattr(owner, name)
    setattr(owner, name, new)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function or method by `wrapper`, which gets the original as its first argument."""
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


def _globals_of(*packages: str) -> Iterator[dict[str, Any]]:
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in packages:
            yield vars(module)


def _set_everywhere(old: Callable[..., Any], new: Callable[..., Any]) -> None:
    """Replace a function under every name by which it has been imported."""
    for names in _globals_of("workbench", "transformers", "peft", "safetensors"):
        names.update({name: new for name, value in names.items() if value is old})


def _nothing(*_: Any, **__: Any) -> None:
    return None


def machine(imagined: Hardware) -> AbstractContextManager[Any]:
    """Within this context, a launch plans for the imagined machine."""
    return patch("workbench.launch.prepare.detect", return_value=imagined)


# torch


def _tensors_pass_for_cuda(world: _World) -> None:
    """Code that asks a tensor where it is, or the GPU what it can do, gets a GPU's answers."""
    _set(torch.Tensor, "is_meta", property(lambda tensor: False))
    _set(torch.Tensor, "__repr__", lambda tensor, **_: f"tensor{list(tensor.shape)}")  # ZeRO-3 logs some
    if world.machine.gpus:
        _set(torch.Tensor, "is_cuda", property(lambda tensor: tensor.device == META))
        _set(torch.cuda, "get_device_capability", lambda *_: (9, 0) if world.has_flash else (7, 5))
        _set(torch.cuda, "current_device", lambda: META)


def _lists_go_through_the_host(world: _World) -> None:
    """`meta` drops a list's values unseen. Copied from the host, they are kept, and can be read back."""

    def from_list(real: Any, data: Any, *args: Any, device: Any = None, **kwargs: Any) -> torch.Tensor:
        if device is None or torch.device(device) != META or torch.is_tensor(data):
            return real(data, *args, device=device, **kwargs)
        return real(data, *args, device="cpu", **kwargs).to(META)

    _wrap(torch, "tensor", from_list)
    _set(partition_parameters, "_orig_torch_tensor", torch.tensor)  # which ZeRO-3 puts back after loading
    _wrap(torch, "as_tensor", from_list)


def _attention_kernels(world: _World) -> None:
    choose = partial(kernels.attention, has_flash=world.has_flash)
    _set(torch.nn.functional, "scaled_dot_product_attention", choose)


def _fused_norm(world: _World) -> None:
    def rms_norm(hidden: torch.Tensor, shape: Any, weight: Any = None, eps: Any = None) -> torch.Tensor:
        return kernels.FusedNorm.apply(hidden, weight)

    if world.machine.gpus:
        _set(torch.nn.functional, "rms_norm", rms_norm)


def _fused_adam(world: _World) -> None:
    _set(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", _nothing)


def _collectives(world: _World) -> None:
    """Each collective is counted, and leaves its tensors as they are. All ranks are taken to be alike."""
    others = (world.ranks - 1) / world.ranks

    def collective(share: float, *args: Any, **kwargs: Any) -> Any:
        given = [kernels.tensors_in([value]) for value in (*args, *kwargs.values())]
        if any(tensor.device != META for tensors in given for tensor in tensors) and world.machine.gpus:
            world.ledger.mixed_devices.add(f"a collective on a host tensor at {current_place()}")
        world.ledger.send(share * max(sum(tensor.nbytes for tensor in tensors) for tensors in given))
        return SimpleNamespace(wait=_nothing)

    def gather_objects(gathered: list[Any], own: Any, *_: Any, **__: Any) -> None:
        world.ledger.wait()
        gathered[:] = [own] * world.ranks

    # Round a ring, a rank sends each of the other ranks' parts once, and in an all-reduce twice.
    _set(dist, "all_reduce", partial(collective, 2 * others))
    for name in ("broadcast", "reduce", "all_gather", "reduce_scatter"):
        _set(dist, name, partial(collective, others))
    for name in (
        "all_gather_into_tensor",
        "all_gather_single",
        "reduce_scatter_tensor",
        "reduce_scatter_single",
    ):
        setattr(dist, name, partial(collective, others))  # torch is renaming these
    _set(dist, "all_gather_object", gather_objects)
    _set(dist, "gather_object", lambda own, gathered, **_: gather_objects(gathered, own))
    _set(dist, "broadcast_object_list", _nothing)
    _set(dist, "barrier", _nothing)


# DeepSpeed


class _Stream:
    """Stands for a CUDA stream, and for an event."""

    def __init__(self, ledger: Ledger, *_: Any, **__: Any) -> None:
        self.synchronize = ledger.wait

    record = wait = wait_stream = wait_event = _nothing

    def record_event(self, *_: Any) -> "_Stream":
        return self

    def query(self) -> bool:
        return True

    def elapsed_time(self, other: "_Stream") -> float:
        return 1.0


def _accelerator(world: _World) -> None:
    """DeepSpeed takes `meta` for a device with streams, and so goes the ways that it goes on CUDA."""
    ledger, stream = world.ledger, partial(_Stream, world.ledger)

    def pinned(tensor: torch.Tensor, shape: Sequence[int] | None = None) -> torch.Tensor:
        with _disable_current_modes():
            return world.device.on_host(tensor.shape if shape is None else shape, tensor.dtype, True)

    answers = {
        "device_name": "meta",
        "current_device_name": "meta",
        "current_device": "meta",
        "device": META,
        "communication_backend_name": "fake",
        "is_fp16_supported": True,
        "is_synchronized_device": not world.machine.gpus,
        # ZeRO-3 waits for an old event, to keep the host from running far ahead. The GPU stays busy then.
        "handles_memory_backpressure": True,
    }
    accelerator = type("Imaginary", (CPU_Accelerator,), {"Stream": stream, "Event": stream})()
    for name, answer in answers.items():
        _set(accelerator, name, lambda *_, answer=answer: answer)
    for name, dtype in {"FloatTensor": torch.float32, "ByteTensor": torch.uint8}.items():
        _set(type(accelerator), name, staticmethod(partial(torch.tensor, dtype=dtype, device=META)))
    memory = usable_bytes(world.machine.gpu_memory or world.machine.host_memory)
    _set(accelerator, "available_memory", lambda *_: memory - ledger.live_bytes)
    _set(accelerator, "on_accelerator", lambda tensor: tensor.device == META)
    _set(accelerator, "synchronize", lambda *_: ledger.wait())
    _set(accelerator, "stream", lambda _: nullcontext())
    _set(accelerator, "current_stream", stream)
    _set(accelerator, "default_stream", stream)
    if world.machine.gpus:
        _set(accelerator, "pin_memory", lambda tensor, **_: pinned(tensor))
        _set(accelerator, "_pin_fresh", pinned)
        _set(accelerator, "is_pinned", lambda tensor: True)
    set_accelerator(accelerator)
    _set(torch.Tensor, "record_stream", _nothing)
    deepspeed.ops.__compatible_ops__ = {}


def _no_autocast(world: _World) -> None:
    """ZeRO-3's linear layer asks whether autocast is on, and peft turns it off. `meta` has no autocast."""

    def start(real: Any, autocast: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        real(autocast, "cpu" if device_type == "meta" else device_type, *args, **kwargs)

    _set(linear, "_get_autocast_device_type", lambda tensor: "cpu")
    _wrap(torch.autocast, "__init__", start)


def _ranks_agree(world: _World) -> None:
    _set(partitioned_param_coordinator, "assert_ints_same_as_other_ranks", _nothing)


def _gathers(world: _World) -> None:
    """Tell the ledger what ZeRO-3 tells its profiler: what it gathers, and what it had not prefetched."""
    names = partitioned_param_coordinator.PartitionedParameterCoordinator

    def stop_event(real: Any, profiler: Any, name: str, count: int) -> None:
        if name in (names.FORWARD_ALL_GATHER, names.BACKWARD_ALL_GATHER):
            world.ledger.gather(count)
        elif name in (names.FORWARD_FETCH_SUBMIT, names.BACKWARD_FETCH_SUBMIT):
            world.ledger.miss(count * world.ranks)  # this count is of one shard
        real(profiler, name, count)

    _wrap(partitioned_param_coordinator.PartitionedParameterProfiler, "stop_event", stop_event)


def _sums_start_early(world: _World) -> None:
    """A rank makes its fp32 sum at its shard's first gradient. Do so as early as the last rank does."""

    def average_tensor(real: Any, zero: Any, *args: Any) -> None:
        for group in filter(zero._use_compact_grad_partition_buffer, range(len(zero.bit16_groups))):
            if zero.partition_gradients:  # stage 1 reduces only after the backward pass
                zero._get_compact_grad_partition_buffer(group)
        real(zero, *args)

    _wrap(stage_1_and_2.DeepSpeedZeroOptimizer, "average_tensor", average_tensor)


def _placeholders_are_free(world: _World) -> None:
    """ZeRO itself keeps each weight's shape as a tensor on `meta`, which it names as text."""

    def zeros_like(real: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        caller = sys._getframe(2)
        is_placeholder = caller.f_globals is vars(stage_1_and_2) and "meta_tensors" in caller.f_locals
        with world.device.uncounted() if is_placeholder else nullcontext():
            return real(*args, **kwargs)

    _wrap(torch, "zeros_like", zeros_like)


# transformers


def _hold_in_4_bits(model: Any, config: Any) -> None:
    import bitsandbytes
    from transformers.integrations import replace_with_bnb_linear
    from transformers.quantizers.base import HfQuantizer

    skipped = HfQuantizer.get_modules_to_not_convert(model, config.llm_int8_skip_modules)
    dtype = model.dtype
    replace_with_bnb_linear(model, skipped, config)
    for layer in model.modules():
        if isinstance(layer, bitsandbytes.nn.Linear4bit):
            layer.weight.data = layer.weight.data.to(dtype)
            layer.weight._quantize(META)
            if layer.bias is not None:
                layer.bias.data = layer.bias.data.to(dtype)
    model.is_loaded_in_4bit = model.is_quantized = True
    model.quantization_method = config.quant_method


def _models_without_weights(world: _World) -> None:
    """from_pretrained reads nothing. It builds the model on the device, sharded or in 4 bits as asked."""

    def from_pretrained(kind: Any, name: str, *, config: Any, dtype: torch.dtype, **options: Any) -> Any:
        attention = options.get("attn_implementation")
        with (
            # Only ZeRO-3 builds its layers on the GPU. Otherwise they get there in their final form.
            nullcontext() if is_deepspeed_zero3_enabled() else world.device.uncounted(),
            transformers.initialization.no_init_weights(),
            patch("transformers.integrations.deepspeed.initialize_weights_zero3"),
        ):
            with META:
                model = kind._from_config(config, dtype=dtype, attn_implementation=attention)
            model.tie_weights()
            if quantization := options.get("quantization_config"):
                _hold_in_4_bits(model, quantization)
        for weight in (*model.parameters(), *model.buffers()):
            state = getattr(weight, "quant_state", None)
            for tensor in (weight, state.absmax) if state else (weight,):
                if tensor.device == META:
                    world.ledger.allocate(tensor)
        return model.eval(), {"missing_keys": [], "unexpected_keys": [], "error_msgs": []}

    _set(transformers.PreTrainedModel, "from_pretrained", classmethod(from_pretrained))
    _set_everywhere(untouched.stored_tensors, lambda *_: {})


def _saving_clones_views(world: _World) -> None:
    """To save a weight that is a part of a shared storage, transformers clones it, except on `meta`."""

    def without_ties(real: Any, weights: dict[str, torch.Tensor], model: Any) -> Any:
        weights = real(weights, model)
        views = [name for name, it in weights.items() if it.untyped_storage().nbytes() > it.nbytes]
        return weights | {name: weights[name].clone() for name in views if weights[name].device == META}

    _wrap(transformers.modeling_utils, "remove_tied_weights_from_state_dict", without_ties)


def _files_without_tensors(world: _World) -> None:
    """Checkpoints and models are saved up to the call that would write their tensors."""
    save_file = safetensors.torch.save_file
    _set_everywhere(save_file, lambda tensors, filename, metadata=None: save_file({}, filename, metadata))
    _set(torch, "save", lambda state, path, **_: Path(path).touch())
    _set(shutil, "disk_usage", lambda path: SimpleNamespace(free=1 << 60))


# wb


def _sizes_by_device(world: _World) -> None:
    """Each of wb's tables with a value for `cpu` and one for `cuda` gets one for `meta`."""
    for names in _globals_of("workbench"):
        for table in names.values():
            if type(table) is dict and table.keys() == {"cpu", "cuda"}:
                table["meta"] = table["cuda" if world.machine.gpus else "cpu"]


def _large_chunks(world: _World) -> None:
    """Statistics take a host tensor in chunks that fit a CPU's cache, which for billions would take hours."""

    def start(real: Any, statistics: Statistics, *args: Any) -> None:
        # For a plan on a CPU, a chunk's copies stay near a hundredth of what is live.
        on_cpu = max(shards.CHUNK["cpu"], world.ledger.live_bytes // 2048)
        size = shards.CHUNK["cuda"] if world.machine.gpus else on_cpu
        shards.CHUNK.update(cpu=size, meta=size)
        real(statistics, *args)

    _wrap(Statistics, "__init__", start)


def _ordinary_last_step(world: _World) -> None:
    """The last step stands for any other, so its statistics are not measured merely for being the last."""

    def before_step(real: Any, statistics: Statistics, step: int) -> None:
        statistics.steps = 0
        real(statistics, step)

    _wrap(Statistics, "before_step", before_step)


def _exchange_on_the_device(world: _World) -> None:
    _set_everywhere(shards.exchange_device, lambda: META)


def _values_are_sound(world: _World) -> None:
    """The self-check compares values, and is taken to pass. The search for weights not finite is run."""

    def pass_check(objective: Objective, _attempt: Any) -> None:
        shares = fastest_path(objective.context.settings).shared
        for model in objective.models.values():
            can_share = model.path.packed and not separate_sequences(model.network)
            model.path = replace(model.path, shared=shares and can_share)

    _set_everywhere(self_check.check_run, pass_check)
    _wrap(Statistics, "count_nonfinite", lambda real, statistics: 0 * real(statistics))


def _phases(world: _World) -> None:
    """Tell the ledger what the run is doing."""
    ledger = world.ledger

    def begin(real: Any, phases: Phases, name: str) -> None:
        ledger.phase = name or ledger.phase
        real(phases, name)

    def train_step(real: Any, trainer: Trainer, step: int) -> Any:
        ledger.step, ledger.micro_batches = step, 0
        result = real(trainer, step)
        ledger.step = None
        return result

    def during(phase: str, real: Any, *args: Any) -> Any:
        with ledger.during(phase):
            return real(*args)

    _wrap(Phases, "begin", begin)
    _wrap(Trainer, "_train_step", train_step)
    _wrap(Trainer, "_evaluate", partial(during, "evaluation"))
    _wrap(Trainer, "_save", partial(during, "checkpoint"))
    _wrap(FixedSamples, "sample_if_due", partial(during, "samples"))
    _wrap(Objective, "save_result", partial(during, "save"))


def _three_micro_batches(world: _World) -> None:
    """Run an update's first two micro-batches and its last. The second counts for those that are left out."""
    ledger = world.ledger

    def counted(loss_sum: Callable[[], torch.Tensor], repeats: int) -> torch.Tensor:
        ledger.repeats = repeats
        return loss_sum()

    def update(real: Any, engine: Engine, batch: UpdateBatch, *args: Any) -> Any:
        whole = batch.micro_batches
        ledger.micro_batches += len(whole)
        if len(whole) > 3:
            kept = ((whole[0], 1), (whole[1], len(whole) - 2), (whole[-1], 1))
            batch = replace(batch, micro_batches=[partial(counted, *each) for each in kept])
        ledger.is_updating = True
        result = real(engine, batch, *args)
        ledger.is_updating = False
        return result

    _wrap(Engine, "update", update)


def _last_tokens_only(world: _World) -> None:
    """Every completion runs to its limit. All but its last tokens are read as if they were of its prompt."""
    real, ledger = generation.sample_in_passes, world.ledger
    tokens_per_step = 1.0

    def sample(model: Any, completions: Sequence[generation.Completion], *args: Any, **kwargs: Any) -> Any:
        nonlocal tokens_per_step
        shortened = []
        for completion in completions:
            skipped = np.full(max(completion.max_tokens - SAMPLED_TOKENS, 0), _PLAIN_TOKEN)
            prompt = np.concatenate([completion.prompt, skipped])
            shortened.append(
                replace(completion, prompt=prompt, max_tokens=completion.max_tokens - len(skipped))
            )
        longest = max((completion.max_tokens for completion in completions), default=1)
        ledger.repeats = longest / min(longest, SAMPLED_TOKENS)  # of a padded batch
        tokens_per_step = max((longest - 1) / (SAMPLED_TOKENS - 1), 1)
        yield from real(model, shortened, *args, **kwargs)
        ledger.repeats = 1
        for completion in completions:
            completion.tokens = [_PLAIN_TOKEN] * completion.max_tokens

    def read(is_step: bool, real: Any, *args: Any) -> Any:
        ledger.repeats = tokens_per_step if is_step else 1
        return real(*args)

    _set_everywhere(real, sample)
    _wrap(KvCache, "read_prompts", partial(read, False))
    _wrap(KvCache, "read_tokens", partial(read, True))


PATCHES = [
    _tensors_pass_for_cuda,
    _lists_go_through_the_host,
    _attention_kernels,
    _fused_norm,
    _fused_adam,
    _collectives,
    _accelerator,
    _no_autocast,
    _ranks_agree,
    _gathers,
    _sums_start_early,
    _placeholders_are_free,
    _models_without_weights,
    _saving_clones_views,
    _files_without_tensors,
    _sizes_by_device,
    _large_chunks,
    _ordinary_last_step,
    _exchange_on_the_device,
    _values_are_sound,
    _phases,
    _three_micro_batches,
    _last_tokens_only,
]


def install(device: ImaginaryDevice, imagined: Hardware, ranks: int) -> None:
    """Apply every patch, and join a process group as the first of `ranks`."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks), LOCAL_SIZE=str(ranks), WB_NODE="0")
    os.environ.pop("WB_STORE", None)
    world = _World(device, device.ledger, imagined, ranks)
    for apply in PATCHES:
        apply(world)
    _wrap(
        dist,
        "init_process_group",
        lambda real, *args, **kwargs: real(*args, **kwargs | {"store": FakeStore()}),
    )
    setup.join_ranks()
