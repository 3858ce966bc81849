"""16-bit matrix products on a CPU that has no instructions for them."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from workbench.ds.plan import Plan

_aten = torch.ops.aten
_PRODUCTS = {_aten.mm.default, _aten.addmm.default, _aten.bmm.default, _aten.baddbmm.default}


class _ProductsInFp32(TorchDispatchMode):
    """Multiplies in fp32 and rounds the result once, as a GPU does. torch's own fallback is far slower."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and args[0].element_size() == 2 and len({x.dtype for x in args}) == 1:
            return func(*(operand.float() for operand in args), **(kwargs or {})).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


def matrix_products(plan: Plan) -> AbstractContextManager[Any]:
    return _ProductsInFp32() if plan.emulated and plan.device == "cpu" else nullcontext()
