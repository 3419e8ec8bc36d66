"""Which value each of torch's tensors holds at present.

In torch, views share memory and ops write in place. In a Program, a value never changes. So each storage has a log of
the values that were written to it, and through which windows. When an op reads a tensor that a later write overlaps,
`read_view` and `write_view` ops first make a new value of it. A tensor that is not read again costs nothing.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from opstep.runtime.dialects.aten.overloads import NUMPY_DTYPES
from opstep.runtime.dialects.aten.recording.draft import Draft, Value, device_name
from opstep.runtime.dialects.aten.recording.windows import Window, window_of


@dataclass(slots=True, eq=False)
class _Storage:
    reference: weakref.ref[torch.UntypedStorage]
    """Holding the storage would keep every activation alive. When it is freed, its log is dropped."""
    writes: list["_Binding"]


@dataclass(slots=True, eq=False)
class _Binding:
    """What a window held once the storage had had so many writes."""

    storage: weakref.ref[torch.UntypedStorage]
    window: Window
    value: Value
    seen: int
    changes: bool = False
    """Whether an op wrote the value. The memory held a feed or a weight already, so no tensor goes out of date."""


class Memory:
    def __init__(self, draft: Draft, capture: Callable[[torch.Tensor], Value]) -> None:
        """`capture` makes a weight of a tensor that no recorded op has made."""
        self.blanks: set[_Storage] = set()
        """The storages that nothing has filled yet."""
        self._draft, self._capture = draft, capture
        self._storages: dict[int, _Storage] = {}
        self._bindings: dict[int, _Binding] = {}
        """By the tensor's address. A later tensor may get the same one, so the storage and the window must fit too."""

    def unchanged(self, tensor: torch.Tensor | None) -> Value | None:
        """The value of a tensor that was seen before, if its storage has had no write since. It need not be plain."""
        if tensor is None or (binding := self._bindings.get(tensor._cdata)) is None:
            return None
        try:
            untyped, window = tensor.untyped_storage(), window_of(tensor)
        except RuntimeError:  # A sparse or nested tensor has been given the address of a dense one.
            return None
        fits = binding.storage() is untyped and binding.window == window
        return binding.value if fits and binding.seen == len(self._storages[untyped._cdata].writes) else None

    def read(self, tensor: torch.Tensor) -> Value:
        storage, window = self._storage(tensor), window_of(tensor)
        binding = self._bindings.get(tensor._cdata)
        if binding is not None and binding.storage is storage.reference and binding.window == window:
            if binding.seen == len(storage.writes):
                return binding.value
            unseen = [write for write in storage.writes[binding.seen :] if write.changes]
            value = self._updated(window, binding.value, unseen)
        elif any(write.window.covers(window) for write in storage.writes):
            value = self._updated(window, None, storage.writes)
        else:
            return self.given(tensor, self._updated(window, self._capture(tensor), storage.writes))
        self._bindings[tensor._cdata] = _Binding(storage.reference, window, value, len(storage.writes))
        return value

    def given(self, tensor: torch.Tensor, value: Value) -> Value:
        """The tensor holds a feed or a weight."""
        self._log(self._storage(tensor), tensor, value, changes=False)
        return value

    def returned(self, tensor: torch.Tensor, blank: bool) -> Value:
        """An op has returned a new tensor, or a view. A `blank` one has memory that nothing has filled."""
        storage, window = self._storage(tensor), window_of(tensor)
        value, writes = Value(window.dtype, window.shape, device_name(tensor)), storage.writes
        binding = _Binding(storage.reference, window, value, len(writes) or 1, not writes)
        self._bindings[tensor._cdata] = binding
        if not writes:
            writes.append(binding)
            if blank and tensor.numel():
                self.blanks.add(storage)
        return value

    def written(self, tensor: torch.Tensor, value: Value) -> None:
        """An op has written to the tensor."""
        self._log(self._storage(tensor), tensor, value, changes=True)

    def aliased(self, tensor: torch.Tensor, twin: torch.Tensor) -> None:
        """`twin` is the same as `tensor` to all but autograd."""
        if tensor._cdata in self._bindings:
            self._bindings[twin._cdata] = self._bindings[tensor._cdata]

    def is_blank(self, tensor: torch.Tensor) -> bool:
        return self._storage(tensor) in self.blanks and tensor.numel() > 0

    def has_changed(self, tensor: torch.Tensor) -> bool:
        """Whether a recorded op has written any of the tensor's elements."""
        window = window_of(tensor)
        return any(write.changes and write.window.overlaps(window) for write in self._storage(tensor).writes)

    def _storage(self, tensor: torch.Tensor) -> _Storage:
        untyped = tensor.untyped_storage()
        key = untyped._cdata
        storage = self._storages.get(key)
        if storage is None:
            # torch keeps this Python object for as long as any tensor uses the storage.
            reference = weakref.ref(untyped, functools.partial(self._storages.pop, key))
            storage = self._storages[key] = _Storage(reference, [])
        return storage

    def _log(self, storage: _Storage, tensor: torch.Tensor, value: Value, changes: bool) -> None:
        binding = _Binding(storage.reference, window_of(tensor), value, len(storage.writes) + 1, changes)
        self._bindings[tensor._cdata] = binding
        storage.writes.append(binding)
        self.blanks.discard(storage)

    def _updated(self, window: Window, value: Value | None, writes: list[_Binding]) -> Value:
        """What a window holds after these writes, if it held `value` before. Without one, a write must cover it."""
        partial = []
        for write in reversed(writes):
            if write.window.covers(window):
                value = write.value if write.window == window else self._read_view(write, window)
                break
            if write.window.overlaps(window):
                partial.append(write)
        assert value is not None
        for write in reversed(partial):
            value = self._write_view(window, value, write)
        return value

    def _read_view(self, write: _Binding, window: Window) -> Value:
        inputs = {"base": self._flipped(write.value, write.window)}
        attrs = {"size": tuple(window.shape), **_placement(write.window, window)}
        result = Value(window.dtype, window.shape, write.value.device)
        return self._flipped(self._draft.derive("read_view", inputs, attrs, result), window)

    def _write_view(self, window: Window, value: Value, write: _Binding) -> Value:
        inputs = {"base": self._flipped(value, window), "view": self._flipped(write.value, write.window)}
        result = self._draft.derive("write_view", inputs, _placement(window, write.window), value.another())
        return self._flipped(result, window)

    def _flipped(self, value: Value, window: Window) -> Value:
        """From the numbers that a window shows to those in its memory, or back. They differ after a lazy `conj`."""
        if window.conjugated:
            value = self._draft.derive("_conj", {"self": value}, {}, value.another())
        if window.negated:
            value = self._draft.derive("_neg_view", {"self": value}, {}, value.another())
        return value


def _placement(base: Window, view: Window) -> dict[str, Any]:
    attrs: dict[str, Any] = {"stride": view.stride, "offset": view.offset - base.offset, "base_stride": base.stride}
    if base.dtype != view.dtype:
        attrs["offset"] = view.extent()[0] - base.extent()[0]
        attrs["dtypes"] = NUMPY_DTYPES[base.dtype], NUMPY_DTYPES[view.dtype]
    return attrs
