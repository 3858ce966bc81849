"""Fuses the element-wise parts of a transformer layer into fewer kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch

# These compute weight * x / sqrt(mean(x²) + eps), as torch's kernel does. Gemma's scales by 1 + weight.
_PLAIN_NORMS = {
    f"{name}RMSNorm" for name in ("Llama", "Mistral", "Olmo2", "Phi3", "Qwen2", "Qwen3", "SmolLM3")
}


def _rms_norm(norm: Any, hidden: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.rms_norm(hidden, norm.weight.shape, norm.weight, norm.variance_epsilon)


def own_forward(module: Any) -> Callable[..., Any]:
    """Return the `forward` that the module came with."""
    return vars(module).get("unfused_forward", module.forward)


def replace_forward(module: Any, forward: Callable[..., Any]) -> None:
    """Give the module another `forward`, except within `unfused`."""
    module.unfused_forward, module.forward = own_forward(module), forward


def fuse_norms(network: torch.nn.Module) -> None:
    """Replace transformers' RMSNorm, eight kernels on CUDA, by torch's single one. Both sum in fp32."""
    for module in network.modules():
        if type(module).__name__ in _PLAIN_NORMS:
            replace_forward(module, MethodType(_rms_norm, module))


def compile_parts(network: torch.nn.Module) -> None:
    """Apply torch.compile to every MLP and RMSNorm.

    Attention is left out: each micro-batch has another number of sequences, and would be compiled anew.
    """
    for module in network.modules():
        if type(module).__name__.endswith(("MLP", "RMSNorm")):
            replace_forward(module, torch.compile(module.forward, dynamic=True))


@contextmanager
def unfused(network: torch.nn.Module) -> Iterator[None]:
    """Within this context, every fused, compiled or tiled module runs its own `forward`."""
    fused = {module: module.forward for module in network.modules() if "unfused_forward" in vars(module)}
    for module in fused:
        module.forward = vars(module)["unfused_forward"]
    try:
        yield
    finally:
        for module, forward in fused.items():
            module.forward = forward
