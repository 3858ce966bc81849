"""Run folders written by hand, for states that are slow or hard to reach by training."""

import json
import math
import random
from dataclasses import asdict, replace

from workbench.config.document import put
from workbench.config.schema import Settings
from workbench.ds.plan import Plan
from workbench.runs import lines
from workbench.runs.create import add_attempt, new_run
from workbench.runs.job import Job

KINDS = (
    "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj",
    "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj", "input_layernorm", "post_attention_layernorm",
)  # fmt: skip
EPOCH = 1_700_000_000


def live_run(root, name="a", steps=100, model="tiny", changes=None):
    """Make a run with no steps, and return its attempt. The test's process stands in for its supervisor."""
    plan = Plan("cpu", "fp16", True, 1, 2, 8, 1, None)
    settings = Settings(model=model).model_dump()
    for key, value in (changes or {}).items():
        put(settings, tuple(key.split(".")), value)
    with new_run(root / "runs", name, "sft") as run:
        return add_attempt(run, 1, Job(settings, asdict(plan), model, {}, steps, []))


def resumed(attempt, step):
    return add_attempt(attempt.run, attempt.number + 1, replace(Job.read(attempt), start_step=step))


def add_steps(attempt, losses, first=1, **series):
    """Record a step for each loss. Each of `series` is another metric, with a value for every step."""
    records = []
    for index, loss in enumerate(losses):
        step = first + index
        record = {"step": step, "loss": loss, "lr": 1e-4, "grad_norm": loss, "tokens": 100, "seconds": 0.5}
        record |= {"skipped": loss != loss, "time": step, "loss_scale": 8}
        records.append({"kind": "step", **record, **{name: values[index] for name, values in series.items()}})
    lines.append(attempt.records, *records)


def tensor_names(layers):
    inner = [f"model.layers.{layer}.{kind}.weight" for layer in range(layers) for kind in KINDS]
    return ["model.embed_tokens.weight", *inner, "model.norm.weight"]


def statistics(step, count, rng):
    def each(scale, drift=0.0):
        return [
            scale * (1 + index % 9) * (1 + rng.random() / 5) * (1 + step) ** (drift * (1 + index / count))
            for index in range(count)
        ]

    return {
        "step": step, "mean": each(1e-4), "std": each(0.02, 0.01), "min": each(-0.1), "max": each(0.1, 0.05),
        "nonfinite": [0] * count, "grad_norm": each(0.05, -0.2), "update_ratio": each(1e-3, -0.3),
    }  # fmt: skip


def step_record(step, steps, rng, floor=1.2):
    loss = floor + 4 / (1 + 12 * step / steps) + rng.gauss(0, 0.12)
    lr = 1e-4 * min(step / steps * 20, (1 + math.cos(math.pi * step / steps)) / 2)
    shares = {"data": 0.02, "forward": 0.3, "backward": 0.55, "optimizer": 0.1, "statistics": 0.01}
    seconds = 2 + rng.random() / 5
    return {
        "kind": "step", "step": step, "loss": loss, "lr": lr, "grad_norm": loss / 3 + rng.random() / 4,
        "tokens": rng.randrange(7500, 8192), "seconds": seconds, "skipped": False, "loss_scale": 65536.0,
        "time": EPOCH + 2.2 * step + rng.random() / 9,
        "phases": {name: seconds * share for name, share in shares.items()},
    }  # fmt: skip


def busy_run(root, name="a", done=300, steps=400, layers=4, spike=180, changes=None, floor=1.2):
    """Make a live run with all the files that training writes. It is the same on every machine."""
    attempt = live_run(root, name, steps, changes=changes)
    rng = random.Random(name)
    names = tensor_names(layers)
    attempt.run.marker.write_text(json.dumps({"format": 1, "created": EPOCH + sum(name.encode())}))
    attempt.run.deepspeed_json.write_text(
        json.dumps({"fp16": {"enabled": True}, "zero_optimization": {"stage": 2}})
    )
    shapes = [[64] if "norm" in name else [64, 64] for name in names]
    lines.append(attempt.parameters, {"name": names, "shape": shapes, "dtype": ["float16"] * len(names)})
    for step in range(1, done + 1):
        record = step_record(step, steps, rng, floor)
        losses = [record["loss"] + rng.gauss(0, 0.3) for _ in range(8)]
        if step == spike:
            record["loss"] += 2.5
            losses[5] += 20
        numbers = rng.sample(range(5000), 8)
        rows = {
            "index": numbers,
            "file": ["data/train.jsonl"] * 8,
            "line": [number + 1 for number in numbers],
        }
        lines.append(attempt.records, record)
        lines.append(attempt.rows, {"step": step, **rows, "loss": losses, "tokens": [1000] * 8})
        if step % 10 == 0:
            lines.append(attempt.parameters, statistics(step, len(names), rng))
        if step % 50 == 0:
            loss = floor + 0.1 + 4 / (1 + 12 * step / steps)
            lines.append(attempt.records, {"kind": "eval", "step": step, "eval_loss": loss})
            samples = [
                {"prompt": f"Count to {end}.", "answer": f"{step}: " + "one, " * end} for end in (3, 30)
            ]
            lines.append(attempt.samples, {"step": step, "kind": "fixed", "samples": samples})
            with attempt.log(0).open("a") as log:
                print(f"step {step}: evaluation loss {loss:.4f}", file=log)
        if step % 200 == 0:
            attempt.run.checkpoint(step).mkdir(parents=True)
            lines.append(attempt.records, {"kind": "checkpoint", "step": step})
        if step % 3 == 0:
            lines.append(attempt.system(0), system_record(record["time"], rng))
    return attempt


def system_record(time, rng):
    gpus = [
        {"index": index, "name": "Some GPU", "utilization": rng.randrange(80, 100) - 30 * index, "power": 310}
        | {"memory_used": (60 + 18 * index) << 30, "memory_total": 80 << 30, "temperature": 61}
        for index in range(2)
    ]
    ranks = [{"rank": rank, "cpu": 99.0, "memory": 3 << 30} for rank in range(2)]
    memory = {"memory_used": 20 << 30, "memory_total": 128 << 30}
    return {"time": time, "cpu": 12 + rng.random() * 5, **memory, "ranks": ranks, "gpus": gpus}
