"""One rank keeps no copy that only sharding needs, and computes what DeepSpeed does with those copies."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from workbench.launch.process.ranks import local_environment

PRECISIONS = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True}},
    "fp16": {"fp16": {"enabled": True, "loss_scale": 8}},
}
CASES = {
    "fp32, ZeRO-1": ("fp32", {"stage": 1}),
    "fp32, ZeRO-2": ("fp32", {"stage": 2}),
    "fp32, ZeRO-1, no hooks": ("fp32", {"stage": 1, "contiguous_gradients": False}),
    "fp32, ZeRO-2, aligned": ("fp32", {"stage": 2, "parameter_alignment": True, "overlap_comm": True}),
    "bf16, ZeRO-2": ("bf16", {"stage": 2}),
    "fp16, ZeRO-1": ("fp16", {"stage": 1}),
    "fp16, ZeRO-2": ("fp16", {"stage": 2}),
}
VOCABULARY, WIDTH = 2001, 35  # odd sizes need padding, and the embeddings are longer than one chunk


def new_engine(case, is_plain):
    """A `plain` engine is DeepSpeed's own, with all its copies."""
    from workbench.worker import engine

    torch.manual_seed(0)
    layers = [
        torch.nn.Embedding(VOCABULARY, WIDTH),
        torch.nn.Linear(WIDTH, WIDTH),
        torch.nn.Linear(WIDTH, VOCABULARY, bias=False),
    ]
    layers[2].weight = layers[0].weight
    module = torch.nn.Sequential(*layers)
    module[1].never_used = torch.nn.Parameter(torch.ones(3, 3))
    dtype, zero = CASES[case]
    config = PRECISIONS[dtype] | {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 3,
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "gradient_clipping": 0.5,
        "optimizer": {"type": "AdamW", "params": {"torch_adam": True, "fused": True, "weight_decay": 0.1}},
        "zero_optimization": zero | {"reduce_bucket_size": 5000},
    }
    nothing = dict.fromkeys(["add_gradients_directly", "step_weights_in_place"], lambda _: False)
    with patch.multiple(engine, **nothing) if is_plain else nullcontext():
        return engine.Engine(module, config)


def take_steps(engine, steps):
    """Step N has N micro-batches, and step 2 a loss that is not finite. Return all that can be observed."""
    from workbench.nn.statistics import ParameterProbe
    from workbench.nn.update_watch import UpdateWatch
    from workbench.worker.engine import UpdateBatch

    def loss_sum(ids, factor):
        logits = engine.run(lambda: engine.module.forward(ids))
        return factor * torch.nn.functional.cross_entropy(logits.float(), ids.roll(1), reduction="sum")

    seen = []
    for step in steps:
        rows = torch.randint(20, (step, 6), generator=torch.Generator().manual_seed(step))
        losses = [partial(loss_sum, ids, torch.inf if step == 2 else 1) for ids in rows]
        watch = UpdateWatch(engine.optimizer)
        update = engine.update(UpdateBatch(losses, rows.numel()), lr=0.01)
        watch.close()
        weights = [weight.tolist() for weight in engine.module.parameters()]
        seen.append((update, ParameterProbe(engine.module).statistics(watch, update.grad_norm), weights))
    return seen


def storage(tensor):
    return tensor.untyped_storage().data_ptr()


def copies_in(engine):
    """Count what a step holds, beside the weights, Adam's moments and one sum of the gradients."""
    zero, sums, buckets, stepped = engine.optimizer, set(), [], []

    def in_backward(*_):
        buckets.extend(buffer.numel() for bucket in zero.ipg_buckets.values() for buffer in bucket.buffer)

    def before_step(optimizer, *_):
        stepped.append(storage(optimizer.param_groups[0]["params"][0].grad))

    def before_norm():
        sums.update(storage(part) for group in zero.averaged_gradients.values() for part in group)
        return real_norm()

    real_norm = zero.scaled_global_norm
    with (
        engine.module[0].weight.register_hook(in_backward),
        zero.optimizer.register_step_pre_hook(before_step),
        patch.object(zero, "scaled_global_norm", before_norm),
    ):
        take_steps(engine, [1])
    weights = list(engine.module.parameters())
    masters = [*zero.single_partition_of_fp32_groups, *(weight._hp_mapping.hp_fragment for weight in weights)]
    return {
        "masters": len({*map(storage, masters)} - {*map(storage, weights)}),
        "gradients": len(set(stepped) - sums),
        "bucket": max(buckets, default=0),
    }


def sums_are_reused(folder):
    """For each thing that may come between two steps, whether the second adds to the first one's memory."""
    from workbench.nn import allocator

    engine, sums = new_engine("fp32, ZeRO-2", is_plain=False), []

    def before_step(optimizer, *_):
        sums.append(optimizer.param_groups[0]["params"][0].grad)  # held, so a new sum has a new address

    between = {
        "nothing": lambda: None,
        "a checkpoint": lambda: engine.save(folder, "between"),
        "a saved model": engine.unsharded_weights,
        "a release": allocator.release_freed_memory,
    }
    reused = {}
    with engine.optimizer.optimizer.register_step_pre_hook(before_step):
        take_steps(engine, [1])
        for name, action in between.items():
            action()
            take_steps(engine, [1])
            reused[name] = storage(sums[-1]) in map(storage, sums[:-1])
    return reused


def observe(folder):
    os.environ |= local_environment(0, 1, "cpu", folder / "store")
    from workbench.worker.process import setup

    setup.join_ranks()
    found = {"reused": sums_are_reused(folder)}
    for number, case in enumerate(CASES):
        for is_plain in (True, False):
            engine, resumed = new_engine(case, is_plain), new_engine(case, not is_plain)
            tag = f"{number}-{is_plain}"
            early = take_steps(engine, [1, 2, 3])
            engine.save(folder, tag)
            resumed.load(folder / tag, universal=False)
            found[case, is_plain] = {
                "steps": early + take_steps(engine, [4]),
                "resumed by the other": early + take_steps(resumed, [4]),
                "files": {path.name: path.stat().st_size for path in (folder / tag).iterdir()},
                "copies": copies_in(engine),
            }
            found[case, is_plain]["the other's copies"] = copies_in(resumed)
    return found


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["tests.worker.preload"])
    with chdir(Path(__file__).parents[2]), ProcessPoolExecutor(1, processes) as pool:
        return pool.submit(observe, tmp_path_factory.mktemp("one-rank")).result()


@pytest.mark.parametrize("case", CASES)
def test_weights_norms_and_statistics_are_deepspeeds_own_bit_for_bit(found, case):
    steps = found[case, False]["steps"]
    assert [update.applied for update, _, _ in steps] == [True, False, True, True]
    assert steps[-1][1]["update_ratio"][0] > 0
    is_same = steps == found[case, True]["steps"]  # pytest would take minutes to show a difference
    assert is_same


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_resumes_with_and_without_the_copies(found, case):
    own, plain = found[case, False], found[case, True]
    is_same = own["resumed by the other"] == plain["resumed by the other"] == plain["steps"]
    assert is_same
    assert own["files"] == plain["files"]


@pytest.mark.parametrize("case", CASES)
def test_there_is_no_bucket_no_second_gradient_and_in_fp32_no_master_copy(found, case):
    is_fp32 = case.startswith("fp32")
    for copies in (found[case, False]["copies"], found[case, True]["the other's copies"]):
        assert copies["bucket"] <= 1
        assert copies["gradients"] == 0
        assert copies["masters"] == (0 if is_fp32 else 2)


def test_the_sums_memory_serves_the_next_step_unless_it_is_needed_between_them(found):
    expected = {"nothing": True, "a checkpoint": False, "a saved model": False, "a release": False}
    assert found["reused"] == expected


def test_deepspeed_alone_has_those_copies(found):
    assert found["fp32, ZeRO-2", True]["copies"] == {"masters": 2, "gradients": 2, "bucket": 5000}
