"""16-bit sums on a CPU, taken as a GPU takes them: in fp32, with one rounding at the end."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from workbench.ds.plan import Plan

_aten = torch.ops.aten
# With no instructions for the dtype, torch's own products are many times slower than fp32's.
_PRODUCTS = {_aten.mm.default, _aten.addmm.default, _aten.bmm.default, _aten.baddbmm.default}
_ATTENTION = _aten._scaled_dot_product_flash_attention_for_cpu.default
_PRODUCTS |= {_ATTENTION, _aten._scaled_dot_product_flash_attention_for_cpu_backward.default}
# Every CPU adds up a token's embedding gradients in 16 bits, and so loses those of frequent tokens.
_SUMS = {_aten.embedding_dense_backward.default}


class _InFp32(TorchDispatchMode):
    def __init__(self, operators: set[Any]) -> None:
        super().__init__()
        self.operators = operators

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in self.operators or args[0].element_size() != 2:
            return func(*args, **(kwargs or {}))
        dtype = args[0].dtype

        def wide(x: Any) -> Any:
            return x.float() if torch.is_tensor(x) and x.dtype == dtype else x

        result = func(*map(wide, args), **{name: wide(x) for name, x in (kwargs or {}).items()})
        if func is _ATTENTION:
            return result[0].to(dtype), result[1]  # its log-sums are fp32 in any dtype
        return tuple(part.to(dtype) for part in result) if isinstance(result, tuple) else result.to(dtype)


def sums_in_fp32(plan: Plan) -> AbstractContextManager[Any]:
    if plan.device != "cpu" or plan.dtype == "fp32":
        return nullcontext()
    return _InFp32(_SUMS | _PRODUCTS if plan.emulated else _SUMS)
