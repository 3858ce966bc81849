"""Sets up torch.distributed and DeepSpeed in a worker."""

import gc
import os
import warnings
from datetime import timedelta
from importlib import import_module
from typing import Any
from unittest.mock import patch

import deepspeed
import pynvml
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.utils.tensor_fragment import fragment_address
from torch.distributed import distributed_c10d

TIMEOUT = timedelta(days=1)
"""How long ranks wait for each other. NCCL would end the rest after ten minutes of rank 0 writing a model."""


def _ask_cuda_where_nvml_refuses(accelerator: Any) -> None:
    """ZeRO asks NVML for the free memory, which raises under MIG and for a GPU that shares the host's."""
    by_nvml = accelerator.available_memory

    def available_memory(device_index: int | None = None) -> int:
        try:
            return by_nvml(device_index)
        except pynvml.NVMLError:
            return torch.cuda.mem_get_info(device_index)[0]

    accelerator.available_memory = available_memory


def join_ranks() -> None:
    """Pick this rank's device and join the process group that the environment variables describe."""
    # Every engine imports Muon, whose decorators would spend two seconds on importing torch's compiler.
    with patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"):
        import_module("deepspeed.runtime.zero.muon.muon_optimizer")
    gc.freeze()  # DeepSpeed collects often, and each time would walk all that was imported
    warnings.filterwarnings("ignore", category=FutureWarning)  # ZeRO-3 repeats one on every step
    # DeepSpeed unpickles checkpoints without restriction, which would run code from them.
    os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"
    torch.serialization.add_safe_globals([DynamicLossScaler, LossScaler, ZeroStageEnum, fragment_address])
    accelerator = get_accelerator()
    if accelerator.device_name() == "cpu":
        deepspeed.ops.__compatible_ops__ = {}  # or a minute goes on compiling a shared-memory operator
        accelerator.is_fp16_supported = lambda: True  # torch computes fp16 on any CPU
    else:
        accelerator.set_device(int(os.environ["LOCAL_RANK"]))
        _ask_cuda_where_nvml_refuses(accelerator)
    # DeepSpeed makes process groups of its own, and gives them no timeout.
    distributed_c10d.default_pg_timeout = distributed_c10d.default_pg_nccl_timeout = TIMEOUT
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = os.environ.get("WB_STORE")  # a file through which the ranks meet; torchrun has its own way
    torch.distributed.init_process_group(
        accelerator.communication_backend_name(),
        store=torch.distributed.FileStore(store, world_size) if store else None,
        rank=rank,
        world_size=world_size,
        timeout=TIMEOUT,
    )
    deepspeed.init_distributed(auto_mpi_discovery=False)
