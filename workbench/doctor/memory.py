"""Keeps the doctor within the memory that training needs, though it also runs in fp32."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from workbench.doctor.case import Case
from workbench.ds.plan import MAX_MICRO_BATCH_TOKENS, Plan
from workbench.errors import WorkbenchError
from workbench.hardware import Hardware
from workbench.memory.fit import option_for
from workbench.memory.networks import workload_of
from workbench.memory.workload import FP32_BYTES
from workbench.nn import loading


def recomputes(case: Case, hardware: Hardware) -> bool:
    """Whether activations are recomputed. On a GPU they always are, which more than makes up for fp32."""
    return bool(hardware.gpus or case.project.settings.train.gradient_checkpointing)


@contextmanager
def recomputing_layers(model: torch.nn.Module) -> Iterator[None]:
    """A forward pass within this context keeps only each layer's input for its backward pass.

    transformers' own gradient checkpointing acts only in training mode, which would turn dropout on.
    """
    layers: list[Any] = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
    own_forwards = [vars(layer).get("forward") for layer in layers]
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    try:
        yield
    finally:
        for layer, own in zip(layers, own_forwards, strict=True):
            del layer.forward
            if own:
                layer.forward = own


def fitted_plan(case: Case, plan: Plan, hardware: Hardware, block_size: int) -> Plan:
    """Limit the tokens of a micro-batch to what fits, both in training and as the doctor holds the model."""
    as_examined = {
        "dtype": "fp32",
        "launch.nproc": 1,
        "deepspeed.zero_stage": 0,
        "deepspeed.offload": "none",
        "lora.base_4bit": False,
        "lora.rank": case.project.settings.lora.rank or 1,  # no optimizer state or gradients are kept
        "train.micro_batch_size": "auto",
        "train.gradient_checkpointing": recomputes(case, hardware),
    }
    most = limit = MAX_MICRO_BATCH_TOKENS[plan.device]
    for project in (case.project, case.project.changed(as_examined)):
        with suppress(WorkbenchError):  # only a transformer's memory can be estimated
            option = option_for(project, workload_of(project, case.model, block_size), hardware)
            limit = min(limit, option.plan.pass_tokens or most)
    return replace(plan, pass_tokens=limit) if limit < most else plan


def require_room_for_fp32(case: Case, hardware: Hardware) -> None:
    """Refuse a model whose weights alone cannot fit in fp32, before they are downloaded.

    On a CPU the kernel would kill the process without a message.
    """
    config = loading.read_config(case.model)
    if not loading.is_causal(config):
        return
    with torch.device("meta"):
        skeleton = loading.auto_class("lm", config).from_config(config, trust_remote_code=False)
    needed = FP32_BYTES * skeleton.num_parameters()
    device, total = ("GPU", hardware.gpu_memory) if hardware.gpus else ("machine", hardware.host_memory)
    if not 0 < total < needed:
        return
    message = (
        f"takes {needed / 1e9:,.1f} GB in fp32, which the doctor compares the other dtypes with, and this "
        f"{device} has {total / 1e9:,.1f} GB of memory. Training may still fit, as `wb config plan` shows"
    )
    fix = "Run the doctor on a larger machine."
    if hardware.gpus and needed < hardware.host_memory:
        fix = "With CUDA_VISIBLE_DEVICES= the doctor runs on the CPU, which has the memory and is slow."
    raise WorkbenchError(message, where=case.name, fix=fix)
