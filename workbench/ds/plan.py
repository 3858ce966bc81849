"""Every `auto` decided, each with its reason."""

import math
from dataclasses import dataclass

from workbench.config.project import Project
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.hardware import Hardware

AUTO_PASS_TOKENS = {"cpu": 1024, "cuda": 16384}
"""Larger passes are no faster. ds/fitting.py lowers these until the run fits."""
LOWEST_STAGE = {"none": 0, "optimizer": 1, "all": 3}


@dataclass(frozen=True)
class Plan:
    device: str
    dtype: str
    emulated: bool
    world_size: int
    zero_stage: int
    micro_batch_size: int
    accumulation_steps: int
    pass_tokens: int | None
    """With an automatic micro-batch size, the most tokens in a forward pass of several examples."""


def make_plan(project: Project, hardware: Hardware, nodes: int = 1) -> tuple[Plan, list[Finding]]:
    settings = project.settings
    device = "cuda" if hardware.gpus else "cpu"
    dtype, findings = _choose_dtype(project, hardware)
    zero_stage, stage_findings = _choose_stage(project, dtype)
    nproc = max(len(hardware.gpus), 1) if settings.launch.nproc == "auto" else settings.launch.nproc
    world_size = nproc * nodes

    batch_size, asked = settings.train.batch_size, settings.train.micro_batch_size
    per_rank = math.ceil(batch_size / world_size)
    micro = per_rank if asked == "auto" else min(asked, per_rank)
    if batch_size < world_size:
        message = f"{batch_size} leaves {world_size - batch_size} of the {world_size} ranks with no example"
        findings.append(Finding("warning", "train.batch_size", message))
    if hardware.unusable_gpus:
        message = "this machine has a GPU, but the installed torch has no CUDA: training uses the CPU"
        findings.append(Finding("warning", "", message))
    if settings.train.compile and device == "cpu" and dtype != "fp32":
        message = f"has no effect in {dtype} on a CPU, where torch compiles nothing under wb's fp32 sums"
        findings.append(Finding("warning", "train.compile", message))
    plan = Plan(
        device=device,
        dtype=dtype,
        emulated=dtype not in hardware.native_dtypes,
        world_size=world_size,
        zero_stage=zero_stage,
        micro_batch_size=micro,
        accumulation_steps=math.ceil(per_rank / micro),
        pass_tokens=AUTO_PASS_TOKENS[device] if asked == "auto" else None,
    )
    return plan, findings + stage_findings


def _choose_dtype(project: Project, hardware: Hardware) -> tuple[str, list[Finding]]:
    dtype, device = project.settings.dtype, "GPU" if hardware.gpus else "CPU"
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


def _choose_stage(project: Project, dtype: str) -> tuple[int, list[Finding]]:
    stage, offload = project.settings.deepspeed.zero_stage, project.settings.deepspeed.offload
    if stage < LOWEST_STAGE[offload]:
        raise WorkbenchError(
            f"`{offload}` does nothing at ZeRO stage {stage} ({project.where('deepspeed.zero_stage')})",
            where=project.where("deepspeed.offload"),
            fix=f"Set deepspeed.zero_stage to {LOWEST_STAGE[offload]}, or offload less.",
        )
    if stage == 0 and dtype != "fp32":
        fault = "gets fp16's loss scale wrong" if dtype == "fp16" else f"sums gradients in {dtype}"
        message = f"using stage 1, which computes the same update: DeepSpeed's ZeRO-0 {fault}"
        return 1, [Finding("warning", "deepspeed.zero_stage", message)]
    return stage, []
