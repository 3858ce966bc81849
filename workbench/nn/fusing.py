"""Fewer kernels for the element-wise parts of a layer. The matrix products are already one each."""

from types import MethodType
from typing import Any

import torch

# Each scales by its weight alone. Gemma's adds one to it.
_PLAIN_NORMS = {
    f"{name}RMSNorm" for name in ("Llama", "Mistral", "Olmo2", "Phi3", "Qwen2", "Qwen3", "SmolLM3")
}


def _rms_norm(norm: Any, hidden: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.rms_norm(hidden, norm.weight.shape, norm.weight, norm.variance_epsilon)


def fuse_norms(network: torch.nn.Module) -> None:
    """On CUDA torch has one kernel for transformers' eight. It too sums in fp32."""
    for module in network.modules():
        if type(module).__name__ in _PLAIN_NORMS:
            module.forward = MethodType(_rms_norm, module)


def compile_parts(network: torch.nn.Module) -> None:
    """Not attention, whose examples differ in number with every pass and would each time be compiled anew."""
    for module in network.modules():
        if type(module).__name__.endswith(("MLP", "RMSNorm")):
            module.forward = torch.compile(module.forward, dynamic=True)
