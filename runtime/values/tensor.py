"""Tensors, and the values that are built from them."""

from __future__ import annotations

import copy
import math
import operator
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from opstep.runtime.errors import UsageError
from opstep.runtime.values.device import HOST, Array, Device, HostArray, Resident
from opstep.runtime.values.dtypes import dtype_name
from opstep.runtime.values.layouts import PLAIN, Unpacker, pack
from opstep.runtime.values.lod import Lod, checked_lod

_SHAPE_DTYPES = frozenset(map(np.dtype, ("int64", "int32", "bool")))
_SHAPE_SIZE = 64


class Tensor:
    """An array with a dtype, a shape and a place. `numpy.asarray(tensor)` reads it, wherever it lives.

    A tensor in a scope never changes. One that you made can be filled through `mutable_data`.
    """

    __slots__ = ("__weakref__", "_array", "_contents", "_device", "_load", "_lod", "_memory", "dtype", "place", "shape")

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    place: str
    """The device that holds the data, such as "cpu" or "cuda:0"."""
    _array: Array
    _contents: bytes | None
    """What `shape_contents` gives for this tensor, once it has been asked, or b"" for nothing."""
    _device: Device
    _load: Callable[[], HostArray] | None
    _lod: Lod
    """Left unset on a tensor that has none, so that making one costs nothing more."""
    _memory: Array
    """Set only on a tensor that a user made: the flat block that it uses the start of, or None before it has one."""

    def __init__(self, data: object, lod: Sequence[Sequence[int]] | None = None) -> None:
        """Take a copy of `data`: an array, a nested list, a scalar or a torch tensor.

        `lod` cuts the rows into sequences, as in Paddle: [[0, 5, 12]] is one of 5 rows and one of 7.
        """
        array = host_copy(data)
        self.dtype, self.shape, self._array, self._device, self._load = array.dtype, array.shape, array, HOST, None
        self.place, self._contents = HOST.name, b""
        self._lod = lod_of(data) if lod is None else checked_lod(lod, array.shape)
        self._memory = array.reshape(-1)

    @classmethod
    def empty(cls, dtype: Any, shape: Sequence[int | str | None]) -> Tensor:
        """A tensor with no storage yet. A size that is None, a symbol or -1 is left for `mutable_data` to settle."""
        try:
            dtype = np.dtype(object if isinstance(dtype, str) and dtype == "string" else dtype)
        except TypeError:
            raise UsageError(f"{dtype!r} is not a dtype.") from None
        tensor = deferred(dtype, _sizes(shape, open_sizes=True), _unallocated)
        tensor._memory, tensor._contents = None, b""
        return tensor

    def mutable_data(self, place: str = "cpu", shape: Sequence[int] | None = None) -> Array:
        """The storage, to write to: a NumPy array on "cpu", else a torch tensor. With `shape`, that becomes the shape.

        Storage is allocated, as zeros, at first need. A block on the same place that is large enough is used again.
        """
        from opstep.runtime.backends import get_backend

        if not hasattr(self, "_memory"):
            raise UsageError("A tensor in a scope never changes. Copy it with Tensor(tensor), and use Session.set.")
        sizes = _sizes(self.shape if shape is None else shape, open_sizes=shape is None)
        if -1 in sizes:
            raise UsageError(f"The shape {format_shape(sizes)} has sizes that are still open, so pass a shape.")
        device, count = get_backend(place).device, math.prod(sizes)
        if not device.holds(self.dtype):
            raise UsageError(f'The place "{place}" cannot hold {dtype_name(self.dtype)}.')
        if self._memory is None or device.name != self.place or len(self._memory) < count:
            try:
                zeros = np.full(count, "", object) if self.dtype.kind == "O" else np.zeros(count, self.dtype)
            except (MemoryError, ValueError):
                raise UsageError(f"A tensor of the shape {format_shape(sizes)} does not fit in free memory.") from None
            self._memory, self._device, self.place = device.upload(zeros), device, device.name
        if sizes[:1] != self.shape[:1]:
            self._lod = ()
        self.shape, self._array, self._load = sizes, self._memory[:count].reshape(sizes), None
        return self._array

    def reshape(self, *shape: Any) -> Tensor:
        """A tensor of another shape, in which one size may be -1, that shares this one's storage."""
        wanted = _sizes(shape[0] if len(shape) == 1 and np.ndim(shape[0]) else shape, open_sizes=True)
        try:
            sizes = np.broadcast_to(np.False_, self.shape).reshape(wanted).shape
        except ValueError:
            raise UsageError(
                f"The elements of {describe(self)} do not fill the shape {format_shape(wanted)}."
            ) from None
        twin = wrap(array_of(self).reshape(sizes), self._device)
        if hasattr(self, "_memory"):
            twin._memory, twin._contents = self._memory, b""
        return twin

    @property
    def layout(self) -> str:
        """The order of the storage: "NCHW", which for any rank means the logical order, "NHWC" or "NC4HW4"."""
        return self._load.layout if isinstance(self._load, Unpacker) else PLAIN

    def stored(self) -> Tensor:
        """The data in the order of its layout, with any padding."""
        return wrap(self._load.stored) if isinstance(self._load, Unpacker) else self

    @property
    def lod(self) -> list[list[int]]:
        """The offsets of the sequences, outermost level first. Empty for a plain tensor."""
        return [list(level) for level in lod_of(self)]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def numpy(self) -> HostArray:
        """The data as a read-only array on the host."""
        view = self._device.download(array_of(self)).view()
        view.flags.writeable = False
        return view

    def __array__(self, dtype: np.dtype[Any] | None = None, copy: bool | None = None) -> HostArray:
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    def __getitem__(self, index: Any) -> Any:
        """A copy of the indexed part, on the host. Only that part leaves the device."""
        if self._device is HOST:
            return np.array(self.numpy()[index])[()]
        return np.array(self._device.download(self._device.index(self._array, index)))[()]

    def __repr__(self) -> str:
        lod = f", lod={reprlib.repr(self.lod)}" if self.lod else ""
        layout = "" if self.layout == PLAIN else f" as {self.layout}"
        where = "with no storage" if self._load is _unallocated else f"on {self.place}"
        return f"<Tensor {describe(self)}{layout} {where}{lod}>"


class Handle:
    """A value that stands for something else, such as a channel. Its `repr` describes it."""


Value: TypeAlias = "Tensor | tuple[Value, ...] | Mapping[Any, Any] | Handle | None"
"""A tensor, a sequence or tuple, a map, a channel or an empty optional."""


def wrap(array: Array, device: Device = HOST) -> Tensor:
    """A tensor that shares the storage of `array`, to which nobody may write from now on."""
    tensor = object.__new__(Tensor)
    if device is HOST:
        tensor.dtype, tensor.shape = array.dtype, array.shape
    else:
        tensor.dtype, tensor.shape = device.dtype_of(array), tuple(array.shape)
    tensor._array, tensor._device, tensor._load = array, device, None
    tensor.place, tensor._contents = device.name, None
    return tensor


def deferred(dtype: np.dtype[Any], shape: tuple[int, ...], load: Callable[[], HostArray]) -> Tensor:
    """A host tensor whose storage is asked of `load` at every use, and never before the first."""
    tensor = object.__new__(Tensor)
    tensor.dtype, tensor.shape, tensor._array, tensor._device, tensor._load = dtype, shape, None, HOST, load
    tensor.place, tensor._contents = HOST.name, None
    return tensor


def resident(dtype: np.dtype[Any], shape: tuple[int, ...], data: Resident) -> Tensor:
    """A tensor on another runtime's device, which is copied to the host whenever its storage is asked for."""
    tensor = deferred(dtype, shape, data)
    tensor._array, tensor.place = data, data.place
    return tensor


def laid_out(tensor: Tensor, layout: str) -> Tensor:
    """The same values, stored on the host in this layout."""
    if layout == tensor.layout:
        return tensor
    if layout == PLAIN:
        return with_lod(wrap(array_of(tensor)), lod_of(tensor))
    stored = pack(tensor.numpy(), layout)
    twin = deferred(tensor.dtype, tensor.shape, Unpacker(stored, layout, tensor.shape[1]))
    twin._array = stored
    return with_lod(twin, lod_of(tensor))


def _unallocated() -> HostArray:
    raise UsageError("The tensor has no storage yet: call mutable_data and fill it first.")


def _sizes(shape: Any, open_sizes: bool) -> tuple[int, ...]:
    try:
        sizes = tuple(-1 if size is None or isinstance(size, str) else operator.index(size) for size in shape)
        least = -1 if open_sizes else 0
        if min(sizes, default=0) >= least:
            return sizes
    except TypeError:
        pass
    raise UsageError(f"{shape!r} is not a shape.")


def array_of(tensor: Tensor) -> Array:
    """The storage itself, on the tensor's device. It must not be written to, nor reach a user's code."""
    return tensor._array if tensor._load is None else tensor._load()


def held_array(tensor: Tensor) -> Array:
    """The storage that the tensor itself keeps alive, in the order of its layout. None for a weight in a file."""
    return tensor._array


def loader_of(tensor: Tensor) -> Callable[[], HostArray] | None:
    """What a `deferred` tensor asks for its storage. None for any other tensor."""
    return tensor._load


def host_operands(values: Sequence[Value]) -> tuple[list[Any], tuple[np.dtype[Any] | None, ...]]:
    """The values as a NumPy kernel takes them, and the dtype of each one that is a tensor.

    This runs at every step, so for a tensor on the host it does by hand what `to_python(value, array_of)` does.
    """
    arguments: list[Any] = []
    dtypes: tuple[np.dtype[Any] | None, ...] = ()
    for value in values:
        if type(value) is Tensor and value._device is HOST:
            arguments.append(value._array if value._load is None else value._load())
            dtypes += (value.dtype,)
        else:
            arguments.append(to_python(value))
            dtypes += (value.dtype if type(value) is Tensor else None,)
    return arguments, dtypes


def is_about_shapes(value: Value) -> bool:
    """A tensor on the host is taken to be about shapes if it has few elements, and they are integers or truths."""
    return (
        type(value) is Tensor
        and value.dtype in _SHAPE_DTYPES
        and value.place == HOST.name
        and math.prod(value.shape) <= _SHAPE_SIZE
    )


def shape_contents(values: Sequence[Value]) -> tuple[bytes, ...] | None:
    """If every value is about shapes: a key that is equal only for the same dtypes, shapes and elements."""
    found: tuple[bytes, ...] = ()
    for value in values:
        if type(value) is not Tensor:
            return None
        contents = value._contents
        if contents is None:
            contents = b""
            if is_about_shapes(value):
                contents = f"{value.dtype.char}{value.shape}".encode() + array_of(value).tobytes()
            value._contents = contents
        if not contents:
            return None
        found += (contents,)
    return found


def device_of(tensor: Tensor) -> Device:
    return tensor._device


def lod_of(value: object) -> Lod:
    return getattr(value, "_lod", ())


def with_lod(tensor: Tensor, lod: Lod) -> Tensor:
    """A tensor with the same storage and these offsets, which must fit it."""
    if lod == lod_of(tensor):
        return tensor
    twin = copy.copy(tensor)
    twin._lod, twin._contents = lod, b""
    return twin


def with_fitting_lod(value: Value, lod: Lod) -> Value:
    """`value` with these offsets, if it is a tensor that has none of its own and has the rows for them."""
    if lod and isinstance(value, Tensor) and not lod_of(value) and value.shape[:1] == lod[-1][-1:]:
        return with_lod(value, lod)
    return value


def host_copy(data: object) -> HostArray:
    """What a user passed, as a new array in native byte order. Strings become an object array of `str`."""
    if hasattr(data, "detach") and hasattr(data, "cpu"):
        data = _from_torch(data)
    try:
        array = np.asarray(data)
    except UsageError:
        raise
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"The {type(data).__name__} is not a rectangular array.") from error
    if array.dtype.kind in "OSUT":
        if not all(isinstance(item, str | bytes) for item in array.flat):
            raise UsageError(f"The {type(data).__name__} is not an array of numbers or strings.")
        text = [item.decode(errors="surrogateescape") if isinstance(item, bytes) else str(item) for item in array.flat]
        return np.array(text, dtype=object).reshape(array.shape)
    return np.array(array, dtype=array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="), order="C")


def _from_torch(data: Any) -> HostArray:
    host = data.detach().cpu()
    try:
        return np.asarray(host.numpy())
    except TypeError:  # bfloat16 and float8, which ml_dtypes knows by the same names.
        return np.asarray(host.float().numpy(), str(host.dtype).removeprefix("torch."))


def tensors_in(value: Value) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from tensors_in(item)


def to_python(value: Value, convert: Callable[[Tensor], Any] = Tensor.numpy) -> Any:
    """A value with each tensor converted, by default to a read-only array, and each sequence as a list."""
    if isinstance(value, Tensor):
        return convert(value)
    if isinstance(value, tuple):
        return [to_python(item, convert) for item in value]
    return dict(value) if isinstance(value, Mapping) else value


def format_shape(shape: Sequence[int | str | None]) -> str:
    return "[" + ",".join("?" if size is None else str(size) for size in shape) + "]"


def describe(value: Value) -> str:
    """A value's type in a few characters, such as "float32[8,64]"."""
    if isinstance(value, Tensor):
        return dtype_name(value.dtype) + format_shape(value.shape)
    if isinstance(value, tuple):
        return f"sequence of {len(value)}"
    if isinstance(value, Handle):
        return repr(value)
    return "none" if value is None else f"map of {len(value)}"
