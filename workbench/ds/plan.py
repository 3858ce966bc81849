"""Decide how a run uses a machine: its device, dtype, ranks, ZeRO stage and micro-batch size."""

import math
from dataclasses import dataclass, replace

from workbench.config.project import Project
from workbench.config.schema import Train
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.hardware import Hardware

MAX_MICRO_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}
"""By device, the most tokens in a micro-batch under `train.micro_batch_size: auto`. Larger micro-batches are
no faster. `memory.fit` lowers the limit until the run fits in memory."""
LOWEST_STAGE = {"none": 0, "optimizer": 1, "all": 3}
"""For each value of `deepspeed.offload`, the lowest ZeRO stage at which DeepSpeed acts on it."""
MIN_LIVE_PARAMETERS = 30_000_000
"""ZeRO-3's limit on gathered weights, unless `memory.fit` finds room for one that is sized to the model."""
LONG_CONTEXT_KEYS = ("tiled_mlp", "offload_activations")
"""The keys of `train`, and fields of `Plan`, that save memory beyond gradient checkpointing."""


@dataclass(frozen=True)
class Plan:
    """The settings that depend on the machine, with every `auto` decided. job.json stores them by name."""

    device: str
    """`cpu` or `cuda`."""
    dtype: str
    emulated: bool
    """Whether the device lacks instructions for `dtype`."""
    world_size: int
    """The number of ranks over all nodes."""
    zero_stage: int
    """The ZeRO stage that is run. In fp16 and bf16, it is 1 if the settings ask for 0."""
    micro_batch_size: int
    """The most examples in a micro-batch. It also limits how many prompts a rank samples for at a time."""
    accumulation_steps: int
    """How many micro-batches of that size cover a rank's part of a step."""
    pass_tokens: int | None
    """The most tokens in a micro-batch of several examples. None if `train.micro_batch_size` is a number."""
    eval_completions: int = 0
    """How many completions a rank generates at a time for `eval.metrics`. 0 if there are no metrics."""
    shared_tokens: int = 0
    """What stands for `pass_tokens` if sampled completions share their prompt. 0 if nothing does."""
    tiled_mlp: bool = False
    """Whether each MLP takes a tile of the tokens at a time."""
    offload_activations: bool = False
    """Whether the layers' inputs that gradient checkpointing keeps are held in host memory."""
    reduce_once: bool = False
    """Whether ZeRO-2 reduces the gradients once in an update, and not after each micro-batch."""
    live_parameters: int = MIN_LIVE_PARAMETERS
    """ZeRO-3 prefetches weights only while it holds fewer than this many."""
    gather_to_sample: bool = False
    """Whether ZeRO-3 gathers the policy once to sample a step's completions, and not for every token."""

    @property
    def shards_sums(self) -> bool:
        """Whether this is ZeRO-2 on several ranks, where alone `reduce_once` is a choice."""
        return self.zero_stage == 2 and self.world_size > 1

    def is_frugal(self, train: Train) -> bool:
        """Whether a CPU spends time to save memory. Micro-batches of one example ask for that."""
        return self.device == "cpu" and train.micro_batch_size == 1

    def remakes_activations(self, train: Train) -> bool:
        """Whether `nn/cheap_activations.py` applies."""
        is_possible = self.zero_stage < 3 and not (train.gradient_checkpointing or train.compile)
        return self.is_frugal(train) and is_possible


def ranks_per_node(project: Project, hardware: Hardware) -> int:
    """Return `launch.nproc`, where `auto` is one rank per GPU, or a single rank on a CPU."""
    nproc = project.settings.launch.nproc
    return max(len(hardware.gpus), 1) if nproc == "auto" else nproc


def make_plan(project: Project, hardware: Hardware, nodes: int = 1) -> tuple[Plan, list[Finding]]:
    """Plan a run on `nodes` machines like `hardware`.

    The findings give the reason for each choice, and warn of wasteful ones. They name a setting's key, but
    not its file and line.
    """
    train = project.settings.train
    device = "cuda" if hardware.gpus else "cpu"
    dtype, dtype_findings = _choose_dtype(project, hardware)
    zero_stage, stage_findings = _choose_zero_stage(project, dtype)
    world_size = ranks_per_node(project, hardware) * nodes

    examples_per_rank = math.ceil(train.batch_size / world_size)
    if train.micro_batch_size == "auto":  # micro-batches are limited by tokens instead of examples
        micro_batch_size = examples_per_rank
        max_tokens = MAX_MICRO_BATCH_TOKENS[device]
    else:
        micro_batch_size = min(train.micro_batch_size, examples_per_rank)
        max_tokens = None
    plan = Plan(
        device=device,
        dtype=dtype,
        emulated=dtype not in hardware.native_dtypes,
        world_size=world_size,
        zero_stage=zero_stage,
        micro_batch_size=micro_batch_size,
        accumulation_steps=math.ceil(examples_per_rank / micro_batch_size),
        pass_tokens=max_tokens,
        eval_completions=micro_batch_size if project.settings.eval.metrics else 0,
        tiled_mlp=train.gradient_checkpointing and train.tiled_mlp is True,
        offload_activations=train.gradient_checkpointing and train.offload_activations is True,
    )
    plan = replace(plan, reduce_once=plan.shards_sums and project.settings.deepspeed.reduce_once is True)
    return plan, [*dtype_findings, *_waste_warnings(project, hardware, plan), *stage_findings]


def _choose_dtype(project: Project, hardware: Hardware) -> tuple[str, list[Finding]]:
    dtype = project.settings.dtype
    device = "GPU" if hardware.gpus else "CPU"
    if dtype == "auto":
        if "bf16" in hardware.native_dtypes:
            return "bf16", [Finding("note", "dtype", f"auto is bf16, which this {device} computes natively")]
        dtype = "fp16" if hardware.gpus else "fp32"
        return dtype, [Finding("note", "dtype", f"auto is {dtype}: this {device} has no native bf16")]
    if dtype not in hardware.native_dtypes or (dtype == "fp16" and not hardware.gpus):
        message = (
            f"{dtype} is emulated on this {device}: its rounding and overflow are real, its speed is not"
        )
        return dtype, [Finding("note", "dtype", message)]
    return dtype, []


def _choose_zero_stage(project: Project, dtype: str) -> tuple[int, list[Finding]]:
    stage = project.settings.deepspeed.zero_stage
    offload = project.settings.deepspeed.offload
    if stage < LOWEST_STAGE[offload]:
        raise WorkbenchError(
            f"`{offload}` does nothing at ZeRO stage {stage} ({project.where('deepspeed.zero_stage')})",
            where=project.where("deepspeed.offload"),
            fix=f"Set deepspeed.zero_stage to {LOWEST_STAGE[offload]}, or offload less.",
        )
    if stage == 0 and dtype != "fp32":
        # At ZeRO stage 0 DeepSpeed divides fp16 gradients by a loss scale that it never applied, and refuses
        # to accumulate bf16 gradients in fp32.
        defect = "gets fp16's loss scale wrong" if dtype == "fp16" else f"sums gradients in {dtype}"
        message = f"using stage 1, which computes the same update: DeepSpeed's ZeRO-0 {defect}"
        return 1, [Finding("warning", "deepspeed.zero_stage", message)]
    return stage, []


def _waste_warnings(project: Project, hardware: Hardware, plan: Plan) -> list[Finding]:
    """Warn of ranks, GPUs and settings that the run will make no use of."""
    train = project.settings.train
    findings = []
    if train.batch_size < plan.world_size:
        idle = plan.world_size - train.batch_size
        message = f"{train.batch_size} leaves {idle} of the {plan.world_size} ranks with no example"
        findings.append(Finding("warning", "train.batch_size", message))
    if hardware.unusable_gpus:
        message = "this machine has a GPU, but the installed torch has no CUDA: training uses the CPU"
        findings.append(Finding("warning", "", message))
    if train.compile and plan.device == "cpu" and plan.emulated:
        message = f"has no effect in {plan.dtype} on this CPU, since torch compiles nothing that wb emulates"
        findings.append(Finding("warning", "train.compile", message))
    for key in LONG_CONTEXT_KEYS:
        if getattr(train, key) is True and not train.gradient_checkpointing:
            message = "has no effect without train.gradient_checkpointing"
            findings.append(Finding("warning", f"train.{key}", message))
    if project.settings.deepspeed.reduce_once is True and plan.zero_stage == 3:
        message = "has no effect at ZeRO stage 3, which reduces after every micro-batch"
        findings.append(Finding("warning", "deepspeed.reduce_once", message))
    return findings
