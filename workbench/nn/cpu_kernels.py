"""Replaces single CPU kernels of torch.

A dispatch mode could do the same, but it sends every other operator through Python too, and keeps autograd
from adding gradients in place.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

Kernel = Callable[..., Any]


@contextmanager
def replaced_kernel(operator: Any, kernel: Kernel) -> Iterator[None]:
    """Within this context, in all threads, `kernel` computes the operator on a CPU.

    It is given the kernel that it replaces, and then the operator's arguments.
    """
    own = torch.library.get_kernel(operator, "CPU")

    def call(keys: Any, *arguments: Any, **options: Any) -> Any:
        return kernel(partial(own.call_boxed, keys), *arguments, **options)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        library.impl(operator, call, "CPU", with_keyset=True, allow_override=True)
    try:
        yield
    finally:
        del library  # which takes the kernel back
