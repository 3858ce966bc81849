"""The imaginary GPU: a dispatch mode that sees every operation of torch, and enters it in the ledger.

A tensor on `meta` counts as being on the GPU. A large tensor on the host is *hollow*: its pages are mapped
and never written, so that an offloaded optimizer of any size takes no memory.
"""

import math
import mmap
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from workbench.simulation.kernels import ShapeCache, scratch_bytes, tensors_in
from workbench.simulation.ledger import Ledger, current_place

aten = torch.ops.aten
META = torch.device("meta")
HOLLOW_ELEMENTS = 1 << 16
"""A host tensor of floats is hollow from this size up."""
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # Linux would refuse more than its memory
_INDEXING = (
    aten.index.Tensor,
    aten.index_put_.default,
    aten.index_put.default,
    aten._index_put_impl_.default,
)
_HOST_FACTORIES = (aten.empty.memory_format, aten.zeros.default, aten.ones.default, aten.full.default)
_NEW_TENSORS = (aten.new_empty.default, aten.new_zeros.default, aten.new_ones.default, aten.new_full.default)


class ImaginaryDevice(TorchDispatchMode):
    """Runs operations on shapes alone. Where the host asks for a value, it gets a harmless one."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ledger = ledger
        self._is_counting = True
        self._shapes = ShapeCache()
        self._hollow: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._known: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.Tensor]
        self._known = weakref.WeakKeyDictionary()
        """The values of small tensors that came from the host and have not changed, such as ranks' flags."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled, and the wrapper that keeps the compiler out is slow

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """Within this context, new tensors on `meta` take no memory, as they really do."""
        outer, self._is_counting = self._is_counting, False
        try:
            yield
        finally:
            self._is_counting = outer

    def on_host(self, shape: Sequence[int], dtype: torch.dtype, is_pinned: bool = False) -> torch.Tensor:
        """Make a host tensor whose values are made up: 1 for a few floats, and else 0 or false."""
        count = math.prod(shape)
        if count < HOLLOW_ELEMENTS:
            return torch.full(tuple(shape), dtype.is_floating_point, dtype=dtype, device="cpu")
        pages = mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        storage = torch.frombuffer(pages, dtype=dtype).untyped_storage()
        tensor = torch.empty(0, dtype=dtype, device="cpu")
        tensor.set_(storage, 0, tuple(shape))  # type: ignore[call-overload]  # the stub demands a stride
        self._hollow.add(storage)
        self.ledger.allocate_on_host(tensor, is_pinned)
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view and func is not aten.lift_fresh.default:
            return func(*args, **kwargs)
        tensors = tensors_in([*args, *kwargs.values()])
        on_device = [tensor for tensor in tensors if tensor.device == META]
        if func in (aten.copy_.default, aten._to_copy.default):
            return self._copy(func, args, kwargs)
        if not on_device and kwargs.get("device") != META:
            return self._run_on_host(func, args, kwargs, tensors)
        if func is aten._local_scalar_dense.default:
            self.ledger.wait()
            return self._read(args[0], args[0].dtype).item()
        if func is aten.equal.default:
            self.ledger.wait()
            return False
        if func._schema.name.startswith("aten::_fused_adam"):
            return None
        if on_device and len(on_device) < len(tensors):
            self._check_devices(func, args, tensors)
        return self._run_on_device(func, args, kwargs, on_device)

    def _check_devices(self, func: Any, args: Any, tensors: list[torch.Tensor]) -> None:
        """CUDA takes a host tensor beside its own only if it is a single number, or an index."""
        is_indexing = func in _INDEXING and args[0].device == META
        if not is_indexing and any(tensor.device != META and tensor.dim() for tensor in tensors):
            self.ledger.mixed_devices.add(f"{func} at {current_place()}")

    def _run_on_device(self, func: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor]) -> Any:
        indices = tensors_in(args[1]) if func in _INDEXING else []
        is_slow_index = any(index.dtype == torch.bool or not self.ledger.knows(index) for index in indices)
        if is_slow_index or func in (aten.nonzero.default, aten.lift_fresh.default):
            self.ledger.wait()  # for the size of the result, or for a list to be copied over
        result = self._shapes.run(func, args, kwargs)
        if inputs and self._known:
            if func._schema.is_mutable:
                self._known.pop(inputs[0].untyped_storage(), None)
            elif func is aten.clone.default and (known := self._value_of(inputs[0])) is not None:
                self._known[result.untyped_storage()] = known
        if self._is_counting:
            for tensor in tensors_in([result]):
                if tensor.device == META and not func._schema.is_mutable:
                    self.ledger.allocate(tensor)
            if scratch := scratch_bytes(func, args, kwargs):
                self.ledger.borrow(scratch)
        return result

    def _value_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        known = self._known.get(tensor.untyped_storage())
        return known if known is not None and known.shape == tensor.shape else None

    def _read(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        known = self._value_of(tensor)
        return self.on_host(tensor.shape, dtype) if known is None else known.to(dtype, copy=True)

    def _copy(self, func: Any, args: Any, kwargs: Any) -> torch.Tensor:
        """Carry out `target.copy_(source)` or `source.to(...)`, which may cross between the devices."""
        is_in_place = func is aten.copy_.default
        source = args[1] if is_in_place else args[0]
        device = args[0].device if is_in_place else kwargs.get("device") or source.device
        if device == source.device:
            if device == META:
                return self._run_on_device(func, args, kwargs, [args[0]])
            return self._run_on_host(func, args, kwargs, tensors_in(args))
        dtype = args[0].dtype if is_in_place else kwargs.get("dtype") or source.dtype
        is_non_blocking = kwargs.get("non_blocking") or (len(args) > 2 and args[2])
        if source.numel() and not is_non_blocking:
            self.ledger.wait()
        # A blocking copy changes the dtype on the host, and any other on the device.
        on_wire = dtype if is_non_blocking == (source.device == META) else source.dtype
        self.ledger.copy(source.numel() * on_wire.itemsize)
        if dtype != source.dtype and is_non_blocking:
            self.ledger.borrow(source.numel() * on_wire.itemsize)
        if is_in_place:
            self._known.pop(args[0].untyped_storage(), None)
            return args[0]
        if device != META:
            return self._read(source, dtype)
        result = self._run_on_device(func, args, kwargs, [])
        if source.numel() < HOLLOW_ELEMENTS:
            self._known[result.untyped_storage()] = source.detach().clone()
        return result

    def _run_on_host(self, func: Any, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Any:
        is_pinned = bool(kwargs.get("pin_memory"))
        if func in _HOST_FACTORIES or func in _NEW_TENSORS:
            dtype = kwargs.get("dtype") or (tensors[0].dtype if tensors else torch.get_default_dtype())
            shape = args[1] if tensors else args[0]
            if (dtype.is_floating_point or is_pinned) and math.prod(shape) >= HOLLOW_ELEMENTS:
                return self.on_host(shape, dtype, is_pinned)
            return func(*args, **kwargs | {"pin_memory": False})
        is_hollow = any(tensor.untyped_storage() in self._hollow for tensor in tensors)
        if not is_hollow or func is aten._local_scalar_dense.default or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs | ({"pin_memory": False} if is_pinned else {}))
        if func._schema.is_mutable:
            return kwargs.get("out", args[0]) if func._schema.returns else None
        shapes = tree_map_only(torch.Tensor, lambda tensor: tensor.to(META), args)
        options = kwargs | {
            name: new for name, new in (("device", META), ("pin_memory", False)) if name in kwargs
        }
        result = self._shapes.run(func, shapes, options)
        return tree_map_only(torch.Tensor, lambda it: self.on_host(it.shape, it.dtype, is_pinned), result)
