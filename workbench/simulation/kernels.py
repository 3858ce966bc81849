"""What CUDA's kernels allocate, where that differs from what torch's `meta` device does.

These are models, written from the kernels' source, and not the kernels themselves.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch

from workbench.memory.workload import FP32_BYTES

aten = torch.ops.aten
_math_attention = torch.nn.functional.scaled_dot_product_attention
_FLASH_BACKWARDS = ("aten::_scaled_dot_product_flash_attention_backward", "torch_attn::_varlen_attn_backward")
_REDUCTIONS = ("aten::sum", "aten::linalg_vector_norm", "aten::cumsum")
_IN_PLACE_WITHIN = {aten.scatter_add.default: "GatherBackward0", aten.index_put.default: "IndexBackward0"}
"""The operations by which these nodes of autograd fill a tensor of zeros."""


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """List the tensors among these values, and inside any lists among them."""
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += tensors_in(value)
    return tensors


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_describe, value))
    return type(value), value  # 1 and 1.0 give results of different dtypes


def _grouped_product(left: torch.Tensor, right: torch.Tensor, offs: Any = None, *_: Any, **__: Any) -> Any:
    """The result of experts' matrix products. `meta` has it for bf16 alone, and CUDA for every dtype."""
    if left.dim() == right.dim() == 2:  # the gradient of the experts' weights
        return left.new_empty(len(offs), left.shape[0], right.shape[1])
    return left.new_empty(left.shape[-2], right.shape[-1])


def _is_really_in_place(func: Any, args: Any) -> bool:
    """Whether autograd would write into the first argument. Under a dispatch mode it always makes a copy."""
    if func is not aten.add.Tensor and func not in _IN_PLACE_WITHIN:
        return False
    node = torch._C._current_autograd_node()
    if node is None or torch.is_grad_enabled():  # a forward pass, perhaps one that is being repeated
        return False
    if func in _IN_PLACE_WITHIN:
        return bool(node.name() == _IN_PLACE_WITHIN[func])
    # Two gradients of one matrix are summed in the first, unless that shares its storage.
    first, second = args[:2]
    is_matrix = (
        first.dim() == 2 and torch.is_tensor(second) and _describe(first)[::2] == _describe(second)[::2]
    )
    storage = first.untyped_storage()  # which is one more use
    return bool(is_matrix and torch._C._storage_Use_Count(storage._cdata) <= 2)


class ShapeCache:
    """Remembers the shapes of each operation's results. Most of `meta`'s kernels are slow Python."""

    def __init__(self) -> None:
        self._layouts: dict[Any, Any] = {}

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return what `func` does on `meta`."""
        if func is aten._grouped_mm.default:
            return _grouped_product(*args, **kwargs)
        if _is_really_in_place(func, args):
            return args[0]
        if torch.Tag.inplace_view in func.tags or "out" in kwargs:  # these change their argument's shape
            return func(*args, **kwargs)
        key = (func, _describe(args), _describe(list(kwargs.items())))
        if key in self._layouts:
            layouts, kind = self._layouts[key]
            if kind is None:
                return args[0]
            new = [
                torch.empty_strided(shape, stride, dtype=dtype, device="meta")
                for shape, stride, dtype in layouts
            ]
            return new[0] if kind is torch.Tensor else kind(new)
        result = func(*args, **kwargs)
        outputs = list(result) if isinstance(result, list | tuple) else [result]
        inputs = {tensor.untyped_storage()._cdata for tensor in tensors_in(args)}
        if func._schema.is_mutable:
            if result is args[0]:
                self._layouts[key] = ((), None)
        elif all(_is_new(output, inputs) for output in outputs):
            kind = torch.Tensor if isinstance(result, torch.Tensor) else tuple
            self._layouts[key] = (_describe(outputs), list if isinstance(result, list) else kind)
        return result


def _is_new(output: Any, inputs: set[int]) -> bool:
    is_on_meta = isinstance(output, torch.Tensor) and output.device.type == "meta"
    return is_on_meta and output.untyped_storage()._cdata not in inputs


def scratch_bytes(func: Any, args: Any, kwargs: dict[str, Any]) -> int:
    """Return the bytes that a kernel allocates for itself, and frees before it returns."""
    name = func._schema.name
    if name in _FLASH_BACKWARDS:
        _, query, key, *_ = args
        # The queries' gradient is summed in fp32. Shared keys and values get one for each query head first.
        shared = 2 * query.nbytes if key.numel() < query.numel() else 0
        return int(FP32_BYTES * query.numel() + shared)
    if name == "bitsandbytes::gemm_4bit":  # for more than a few tokens, it unpacks the whole matrix
        return int(math.prod(args[2]) * args[0].element_size())
    if name == "aten::isinf":  # it compares a copy of the magnitudes
        return int(args[0].nbytes)
    if name in _REDUCTIONS and kwargs.get("dtype") == torch.float64 != args[0].dtype:
        return int(args[0].numel() * torch.float64.itemsize)  # the input is converted first
    return 0


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    has_flash: bool | None,
) -> torch.Tensor:
    """Choose SDPA's kernel as torch does. `has_flash` says whether the GPU is new enough; None is a CPU.

    FlashAttention takes 16 bits and no mask. The memory-efficient kernel takes no shared keys. What neither
    takes goes to the `math` kernel, which stores every score in fp32, and is the only one on `meta`.
    """
    mask = attn_mask
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype)
    sizes = {query.shape[-1], value.shape[-1]}
    if has_flash is None:
        if len(sizes) == 1 and not dropout_p:
            on_cpu = aten._scaled_dot_product_flash_attention_for_cpu
            return on_cpu(query, key, value, 0.0, is_causal, attn_mask=mask)[0]
    elif has_flash and query.element_size() == 2 and mask is None and len(sizes) == 1 and max(sizes) <= 256:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal)[0]
    elif query.shape[1] == key.shape[1] and not any(size * query.element_size() % 16 for size in sizes):
        bias = None if mask is None else mask.expand(*query.shape[:3], key.shape[2])
        efficient = aten._scaled_dot_product_efficient_attention
        return efficient(query, key, value, bias, torch.is_grad_enabled(), dropout_p, is_causal)[0]
    return _math_attention(query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


class FusedNorm(torch.autograd.Function):
    """CUDA's RMSNorm, which keeps its input and one number for each token. `meta` takes it apart."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(hidden, weight, hidden.new_empty(hidden.shape[:-1], dtype=torch.float32))
        return hidden.new_empty(hidden.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        hidden, _, _ = ctx.saved_tensors
        of_weight = gradient.new_empty(gradient.shape[-1]) if ctx.needs_input_grad[1] else None
        return hidden.new_empty(hidden.shape), of_weight
