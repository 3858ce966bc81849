"""Faults that a test can have `many.train_all` plant in a run."""

import itertools
import os
import shutil
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest.mock import Mock, patch

from workbench.errors import WorkbenchError

EVERY_STEP = range(1, 100)


@dataclass(frozen=True)
class Faults:
    stop_at: int | None = None
    """A request to stop arrives during this step."""
    inf_gradient_at: tuple = ()
    """At these steps the last rank's gradient is infinite."""
    nan_loss_at: tuple = ()
    """At these steps the last rank's loss is NaN, and its gradient is finite."""
    critic_overflow_at: tuple = ()
    """At these steps the critic's gradient is infinite, and the policy's is not."""
    error_in_forward: bool = False
    disk_full: bool = False
    chunk_logits: int | None = None
    """The head computes this many logits at a time, so that a small vocabulary is chunked too."""
    recomputed_head: bool = False
    """The head takes no gradient in the forward pass."""
    avx512_bf16: bool = False
    """bitsandbytes takes this CPU for one on which it repacks 4-bit weights in evaluation mode."""
    leaky_packing: bool = False
    """On the last rank, packed examples attend to those before them."""
    stale_cache: bool = False
    """When the sampler's batch changes, each row gets the KV cache of its neighbour."""
    failing_packing: bool = False
    """Attention raises an error in packed micro-batches."""
    failing_samples: str | None = None
    """Sampling raises an error, on `all` ranks or on the `last`."""
    no_self_check: bool = False
    copies_to: Path | None = None
    """Before each record and rename, the run's folder is copied into this one, as a kill would leave it."""


@contextmanager
def copied_at_each_change(run, folder):
    from workbench.runs import lines

    numbers = itertools.count()

    def link_or_copy(source, target):
        is_rewritten_in_place = "attempts" in Path(source).relative_to(run.path).parts
        (shutil.copy if is_rewritten_in_place else os.link)(source, target)

    def copying(real):
        def changed(*arguments):
            shutil.copytree(run.path, folder / f"{next(numbers):03}", copy_function=link_or_copy)
            return real(*arguments)

        return changed

    with ExitStack() as patches:
        for holder, name in ((Path, "rename"), (Path, "replace"), (lines, "append")):
            patches.enter_context(patch.object(holder, name, copying(getattr(holder, name))))
        yield


@contextmanager
def changed_packed_attention(change):
    """`change(attend, *arguments, **options)` takes the place of attention in packed micro-batches."""
    from transformers import AttentionInterface

    from workbench.nn.attention import PACKED

    real = AttentionInterface()[PACKED]

    def attend(*arguments, **options):
        if options.get("packed_lengths") is None:
            return real(*arguments, **options)
        return change(real, *arguments, **options)

    AttentionInterface.register(PACKED, attend)
    try:
        yield
    finally:
        AttentionInterface.register(PACKED, real)


def leaky_packing():
    def as_one_sequence(attend, *arguments, packed_lengths, packed_bounds, **options):
        whole = {"packed_lengths": [sum(packed_lengths)], "packed_bounds": packed_bounds[[0, -1]]}
        return attend(*arguments, **whole, **options)

    return changed_packed_attention(as_one_sequence)


@contextmanager
def stale_cache():
    from transformers import Cache

    from workbench.nn.kv_cache import KvCache

    reorder, read = Cache.reorder_cache, KvCache.read_prompts

    def read_into_other_rows(cache, *arguments):
        logits = read(cache, *arguments)
        cache._layers = [[stored.roll(1, 0) for stored in layer] for layer in cache._layers]
        return logits

    with (
        patch.object(Cache, "reorder_cache", lambda cache, rows: reorder(cache, rows.roll(1))),
        patch.object(KvCache, "read_prompts", read_into_other_rows),
    ):
        yield


@contextmanager
def planted(faults, attempt):
    """Patches the worker, in the worker's own process."""
    import torch

    from workbench.worker.engine import Engine
    from workbench.worker.loop import Trainer
    from workbench.worker.model import Model

    real_step, real_update, real_values = Trainer._train_step, Engine.update, Model.values
    is_last_rank = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
    step = None

    def overflow(tensor):
        tensor.register_hook(lambda gradient: gradient * torch.inf)

    def train_step(trainer, number):
        nonlocal step
        step = number
        if step == faults.stop_at:
            attempt.request("stop").touch()
        return real_step(trainer, number)

    def loss_sum(real):
        if faults.error_in_forward:
            raise WorkbenchError("planted in a forward pass")
        loss = real()
        if is_last_rank and step in faults.inf_gradient_at:
            overflow(loss)
        if is_last_rank and step in faults.nan_loss_at:
            return loss + torch.nan
        return loss

    def update(engine, batch, lr):
        micro_batches = [partial(loss_sum, real) for real in batch.micro_batches]
        return real_update(engine, replace(batch, micro_batches=micro_batches), lr)

    def values(critic, batch):
        result = real_values(critic, batch)
        if result.requires_grad and step in faults.critic_overflow_at:
            overflow(result)
        return result

    with ExitStack() as patches:
        patches.enter_context(patch.object(Trainer, "_train_step", train_step))
        patches.enter_context(patch.object(Engine, "update", update))
        patches.enter_context(patch.object(Model, "values", values))
        if faults.chunk_logits:
            patches.enter_context(
                patch.dict("workbench.memory.workload.CHUNK_LOGITS", cpu=faults.chunk_logits)
            )
        if faults.recomputed_head:
            patches.enter_context(patch("workbench.nn.early_gradient.suits", return_value=False))
        if faults.disk_full:
            patches.enter_context(patch("shutil.disk_usage", return_value=Mock(free=1000)))
        if faults.avx512_bf16:
            patches.enter_context(patch("bitsandbytes.nn.modules.has_avx512bf16", return_value=True))
        if faults.leaky_packing and is_last_rank:
            patches.enter_context(leaky_packing())
        if faults.failing_packing:
            patches.enter_context(changed_packed_attention(Mock(side_effect=TypeError("planted"))))
        if faults.failing_samples == "all" or (faults.failing_samples and is_last_rank):
            patches.enter_context(patch.object(Model, "sample", side_effect=TypeError("planted")))
        if faults.no_self_check:
            patches.enter_context(patch("workbench.worker.loop.check_run"))
        if faults.copies_to:
            patches.enter_context(copied_at_each_change(attempt.run, faults.copies_to))
        if faults.stale_cache:
            patches.enter_context(stale_cache())
        yield
