"""Makes a CPU add up 16-bit values as a GPU does: in fp32, with one rounding at the end."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode  # documented, though its module is private

from workbench.ds.plan import Plan
from workbench.nn.cpu_kernels import Kernel, replaced_kernel

_aten = torch.ops.aten
_ATTENTION = _aten._scaled_dot_product_flash_attention_for_cpu.default
# On a CPU with no instructions for the dtype, torch's 16-bit products are many times slower than fp32's.
_MATRIX_PRODUCTS = {
    _aten.mm.default,
    _aten.addmm.default,
    _aten.bmm.default,
    _aten.baddbmm.default,
    _ATTENTION,
    _aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
}
MAX_BLOCK = 1 << 25
"""The most numbers of a matrix that are held in fp32 at once. A large vocabulary's head has more."""


def _embedding_gradient(
    own_kernel: Kernel,
    gradient: torch.Tensor,
    ids: torch.Tensor,
    vocabulary: int,
    padding_id: int,
    by_frequency: bool,
) -> torch.Tensor:
    """Add up in fp32 only the rows of the tokens that occur.

    On every CPU, torch would add up a token's gradients in 16 bits, and so lose those of frequent tokens.
    """
    if gradient.element_size() != 2:
        return own_kernel(gradient, ids, vocabulary, padding_id, by_frequency)
    tokens, places = ids.unique(return_inverse=True)
    rows = own_kernel(gradient.float(), places, len(tokens), -1, by_frequency)
    rows[tokens == padding_id] = 0
    return gradient.new_zeros(vocabulary, rows.shape[1]).index_copy_(0, tokens, rows.to(gradient.dtype))


def _product_in_blocks(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Multiply in fp32, a block of the longest dimension at a time."""
    (rows, inner), columns = left.shape, right.shape[1]
    _, middle, longest = sorted((rows, inner, columns))
    size = max(MAX_BLOCK // 4 // middle, 1)
    if longest == inner:
        total = left.new_zeros(rows, columns, dtype=torch.float32)
        for of_left, of_right in zip(left.split(size, 1), right.split(size), strict=True):
            total.addmm_(of_left.float(), of_right.float())
        return total.to(left.dtype)
    result = left.new_empty(rows, columns)
    if longest == rows:
        whole = right.float()
        for block, part in zip(left.split(size), result.split(size), strict=True):
            part.copy_(block.float() @ whole)
    else:
        whole = left.float()
        for block, part in zip(right.split(size, 1), result.split(size, 1), strict=True):
            part.copy_(whole @ block.float())
    return result


class _InFp32(TorchDispatchMode):
    """Runs matrix products in fp32 whenever their input has 16 bits, and rounds the result back."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _MATRIX_PRODUCTS or args[0].element_size() != 2:
            return func(*args, **kwargs)
        if func is _aten.mm.default:
            left, right = args
            if max(left.numel(), right.numel(), len(left) * right.shape[1]) > MAX_BLOCK:
                return _product_in_blocks(left, right)
        dtype = args[0].dtype

        def upcast(value: Any) -> Any:
            return value.float() if torch.is_tensor(value) and value.dtype == dtype else value

        result = func(*map(upcast, args), **{name: upcast(value) for name, value in kwargs.items()})
        if func is _ATTENTION:
            output, logsumexp = result
            return output.to(dtype), logsumexp  # which is fp32 in any dtype
        if isinstance(result, tuple):
            return tuple(part.to(dtype) for part in result)
        return result.to(dtype)


def products_in_fp32() -> AbstractContextManager[Any]:
    """Return a context in which a CPU multiplies 16-bit matrices quickly, even in a run in fp32."""
    return _InFp32()


@contextmanager
def sums_in_fp32(plan: Plan) -> Iterator[None]:
    """The context in which to run a model under `plan`. It does nothing on a GPU or in fp32."""
    if plan.device != "cpu" or plan.dtype == "fp32":
        yield
        return
    with (
        replaced_kernel(_aten.embedding_dense_backward.default, _embedding_gradient),
        products_in_fp32() if plan.emulated else nullcontext(),
    ):
        yield
