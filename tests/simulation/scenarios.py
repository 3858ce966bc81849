"""Published models' sizes, and a short way to write a scenario: `8b 4x80 lora.rank=16`.

`python -m tests.simulation.scenarios "8b 4x80 lora.rank=16" ...` prints each simulation beside the estimate.
"""

import json
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from workbench.config.document import Document
from workbench.config.project import Override, build
from workbench.hardware import Hardware
from workbench.memory.fit import GIB, MemoryOption, option_for
from workbench.memory.networks import workload_of
from workbench.memory.simulate import NotSimulated, Scenario, Simulation, simulate


def _config(family, hidden, mlp, layers, heads, key_heads, vocabulary, tied=False, **others):
    return {
        "model_type": family,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 1 << 20,
    } | others


MODELS = {
    "small": _config("llama", 256, 1024, 2, 4, 2, 4096),
    "1b": _config("llama", 2048, 8192, 16, 32, 8, 128256, True),
    "1b-scorer": _config(
        "llama", 2048, 8192, 16, 32, 8, 128256, True, architectures=["LlamaForSequenceClassification"],
        id2label={0: "score"},
    ),
    "3b": _config("llama", 3072, 8192, 28, 24, 8, 128256, True),
    "8b": _config("llama", 4096, 14336, 32, 32, 8, 128256),
    "70b": _config("llama", 8192, 28672, 80, 64, 8, 128256),
    "mistral-24b": _config("mistral", 5120, 32768, 40, 32, 8, 131072, head_dim=128, sliding_window=None),
    "qwen2-0.5b": _config("qwen2", 896, 4864, 24, 14, 2, 151936, True),
    "qwen2-1.5b": _config("qwen2", 1536, 8960, 28, 12, 2, 151936, True),
    "qwen3-4b": _config("qwen3", 2560, 9728, 36, 32, 8, 151936, True, head_dim=128),
    "qwen3-14b": _config("qwen3", 5120, 17408, 40, 40, 8, 151936, head_dim=128),
    "mixtral": _config("mixtral", 4096, 14336, 32, 32, 8, 32000, num_local_experts=8, num_experts_per_tok=2),
    "qwen3-30b-a3b": _config(
        "qwen3_moe", 2048, 6144, 48, 32, 4, 151936, head_dim=128, num_experts=128, num_experts_per_tok=8,
        moe_intermediate_size=768,
    ),
    "gemma2-2b": _config("gemma2", 2304, 9216, 26, 8, 4, 256000, True, head_dim=256),
    "gemma2-9b": _config("gemma2", 3584, 14336, 42, 16, 8, 256000, True, head_dim=256),
    "gemma3-1b": _config("gemma3_text", 1152, 6912, 26, 4, 1, 262144, True, head_dim=256, sliding_window=512),
    "gpt-oss-20b": _config(
        "gpt_oss", 2880, 2880, 24, 64, 8, 201088, head_dim=64, num_local_experts=32, num_experts_per_tok=4,
        sliding_window=128,
    ),
}  # fmt: skip
SHORT_KEYS = {
    "zero": "deepspeed.zero_stage",
    "offload": "deepspeed.offload",
    "once": "deepspeed.reduce_once",
    "micro": "train.micro_batch_size",
    "live": "deepspeed.overrides.zero_optimization.stage3_max_live_parameters",
    "ckpt": "train.gradient_checkpointing",
    "block": "data.block_size",
    "batch": "train.batch_size",
    "bucket": "deepspeed.overrides.zero_optimization.reduce_bucket_size",
    "layers": None,  # of the model
}


@dataclass(frozen=True)
class Case:
    """A scenario, with what `wb config plan` estimates for it."""

    scenario: Scenario
    option: MemoryOption


def _count(network, settings):
    from workbench.nn.parameter_count import counted

    return counted(network, settings)


def _machine(text):
    """`4x80` is four GPUs of 80 GiB, `1xT4` one without bf16 and FlashAttention, and `2xcpu` two ranks."""
    count, size = text.split("x")
    per_node = min(int(count), 8)
    if size == "cpu":
        return Hardware(host_memory=64 * GIB), per_node, 1
    dtypes = {"fp32", "fp16"} if size == "T4" else {"fp32", "fp16", "bf16"}
    memory = (15 if size == "T4" else int(size)) * GIB
    return Hardware(("GPU",) * per_node, frozenset(dtypes), 0, memory), per_node, int(count) // per_node


def case(folder, text):
    """Read `MODEL MACHINE KEY=VALUE...`. Each rank gets eight examples a step, unless `batch` is given."""
    name, machine_text, *assignments = text.split()
    machine, per_node, nodes = _machine(machine_text)
    values = {"model": name, "launch.nproc": per_node, "batch": 8 * per_node * nodes}
    values |= dict(assignment.split("=", 1) for assignment in assignments)
    layers = values.pop("layers", None)
    for key, value in values.items():
        if key.endswith(("model", "teacher")):
            config = MODELS[value] | ({"num_hidden_layers": int(layers)} if layers else {})
            values[key] = folder / f"{value}-{config['num_hidden_layers']}"
            values[key].mkdir(exist_ok=True)
            (values[key] / "config.json").write_text(json.dumps(config))
    overrides = [
        Override.parse(SHORT_KEYS.get(key, key), str(value), "--set") for key, value in values.items()
    ]
    project = build(folder, Document("", "wb.yaml"), overrides)
    option = option_for(project, workload_of(project, count=_count), machine, nodes)
    return Case(replace(Scenario.of(project, machine, nodes), cpu_seconds=120), option)


def simulated(folder, texts):
    """Map each text to its estimate and its simulation."""
    cases = [case(folder, text) for text in texts]
    results = simulate([each.scenario for each in cases])
    return {text: (each.option, result) for text, each, result in zip(texts, cases, results, strict=True)}


def _in_gib(sizes):
    return ", ".join(f"{name} {size / GIB:.2f}" for name, size in sizes.items() if size > GIB / 200)


def describe(text, option: MemoryOption, result: Simulation | NotSimulated):
    """Set a simulation beside its estimate, in GiB."""
    if isinstance(result, NotSimulated):
        frames = [line for line in result.traceback.splitlines() if line.startswith("  File")]
        return "\n".join([f"{text}: {result.cause}", *frames[-8:]])
    estimate = option.estimate
    held = {place.rpartition("/")[2]: size for place, size in result.held_at_peak.items()}
    return (
        f"{text}: simulated {result.peak_bytes / GIB:.2f}, estimated {estimate.device_bytes / GIB:.2f} "
        f"({estimate.device_bytes / result.peak_bytes - 1:+.1%}), "
        f"in {result.peak_phase} at {result.peak_place}\n"
        f"  estimate: {_in_gib(estimate.parts)}; {estimate.micro_batch_tokens} tokens, fits: {option.fits}\n"
        f"  phases: {_in_gib(result.phase_peaks)}\n"
        f"  held: {_in_gib(held)}\n"
        f"  host {result.host_bytes / GIB:.1f} (estimated {estimate.offloaded_bytes / GIB:.1f}), "
        f"sent {result.sent_bytes / GIB:.2f} (estimated {estimate.sent_bytes / GIB:.2f}), "
        f"prefetched {result.prefetched or 0:.0%}, copied {result.copied_bytes / GIB:.1f}, "
        f"waits {sum(result.waits.values())}, in micro-batches {result.micro_batch_waits}, "
        f"mixed {result.mixed_devices}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        for text, (option, result) in simulated(Path(name), sys.argv[1:]).items():
            print(describe(text, option, result))
