"""What every kernel needs in order to work on the arrays of any backend.

Functions under `singledispatch` have NumPy as their default. `on_torch` registers torch's version of each.
"""

import importlib
import math
from collections.abc import Iterable, Sequence
from functools import lru_cache, singledispatch
from typing import Any, TypeAlias

import numpy as np

from opstep.runtime.ops.failures import Size, SizeMismatch
from opstep.runtime.primitives.memory import available_bytes
from opstep.runtime.values.device import Array, HostArray
from opstep.runtime.values.dtypes import DType, dtype_name
from opstep.runtime.values.tensor import format_shape

Shape: TypeAlias = tuple[int, ...]

_NUMPY = (np.ndarray, np.generic)
_LARGE = 1 << 24
"""Below this many elements, a result is not worth asking the system how much memory is free."""

NUMPY_DTYPES: dict[Any, DType] = {}
"""By the dtypes of other libraries. `on_torch` enters torch's."""


class NeedsHost(NotImplementedError):
    """The device lacks a dtype or a function that the op needs. The backend runs the op on the host, and says so."""


def is_host(x: Array) -> bool:
    return isinstance(x, _NUMPY)


def namespace(x: Array) -> Any:
    """The array API of the library that owns `x`. NumPy 2 speaks it without a wrapper."""
    return np if isinstance(x, _NUMPY) else device_namespace(x)


def library(x: Array) -> Any:
    """NumPy or torch itself, for the functions that they share. These take `out`, and skip the array API's wrappers."""
    return np if isinstance(x, _NUMPY) else device_library(x)


@singledispatch
def device_library(x: Array) -> Any:
    return device_namespace(x)


@singledispatch
def device_namespace(x: Array) -> Any:
    raise TypeError(f"needs a tensor, got {'none' if x is None else 'a sequence' if type(x) is list else type(x)}")


def dtype_of(x: Array) -> DType:
    """The NumPy dtype of an array of any backend."""
    dtype = x.dtype
    return dtype if isinstance(dtype, np.dtype) else NUMPY_DTYPES[dtype]


@singledispatch
def native_dtype(like: Array, dtype: Any) -> Any:
    """A NumPy dtype as the library that owns `like` spells it. Raises NeedsHost if the device lacks it."""
    return np.dtype(dtype)


@singledispatch
def beside(like: Array, host: Any) -> Array:
    """A NumPy array or scalar, on the device of `like` and with its own dtype. What is there already stays."""
    return np.asarray(host)


@singledispatch
def to_host(x: Array) -> HostArray:
    """Read an array's values. On a device this waits and copies, so reduce first and read little."""
    return np.asarray(x)


def readable(x: Array) -> Array:
    """`x` as a NumPy array if that takes no transfer, and else as it is. For indices, bounds and the like."""
    return x if isinstance(x, _NUMPY) else host_view(x)


@singledispatch
def host_view(x: Array) -> Array:
    return x


@singledispatch
def free_bytes(like: Array) -> int:
    """How much memory a new array beside `like` can have."""
    return available_bytes()


def astype(x: Array, dtype: Any) -> Array:
    """`x` as a NumPy dtype, without a copy if it has that one already."""
    return x.astype(dtype, copy=False) if isinstance(x, _NUMPY) else x.to(native_dtype(x, dtype))


def full(like: Array, shape: Sequence[int], value: Any, dtype: Any = None) -> Array:
    """A new array on the device of `like`, by default with its dtype."""
    native = like.dtype if dtype is None else native_dtype(like, dtype)
    check_fits(like, shape, dtype)
    if not isinstance(like, _NUMPY):
        return namespace(like).full(tuple(shape), value, dtype=native, device=like.device)
    y = np.empty(shape, native)
    np.copyto(y, value, "unsafe")
    return y


def zero_of(x: Array) -> Any:
    """What fills a gap in `x`, unless the op says otherwise."""
    return "" if x.dtype == np.dtype(object) else 0


def arange(like: Array, stop: int) -> Array:
    """The int64 indices below `stop`, on the device of `like`."""
    xp = namespace(like)
    return xp.arange(stop, dtype=xp.int64, device=like.device)


def size(x: Array) -> int:
    return math.prod(x.shape)


def ints(values: Any) -> list[int]:
    """An attribute, or an input that is named in `host_inputs`, as a list."""
    result: list[int] = values.ravel().tolist() if isinstance(values, _NUMPY) else list(values)
    return result


def counts(values: Any, name: str) -> list[int]:
    """An input of sizes or counts, as a list."""
    numbers = ints(values)
    if numbers and min(numbers) < 0:
        raise ValueError(f"{name} must not be negative, got {numbers}")
    return numbers


def scalar(value: Array, name: str) -> Array:
    """An input that must have one element, as a 0-d array."""
    if size(value) != 1:
        raise ValueError(f"{name} must have one element, got shape {format_shape(value.shape)}")
    return value.reshape(())


def choose(name: str, value: Any, options: Any) -> Any:
    """What a table of `options` holds for an attribute's value. Any other value is refused by name."""
    if value not in options:
        raise NotImplementedError(f"{name}={value!r} is not implemented, only {', '.join(map(repr, options))}")
    return options[value] if isinstance(options, dict) else value


def normal_axis(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis + rank if axis < 0 else axis


def normal_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    normal = tuple([normal_axis(axis, rank) for axis in axes])
    if len(set(normal)) != len(normal):
        raise ValueError(f"axes must not repeat, got {list(axes)} for rank {rank}")
    return normal


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """The subscript that applies `index` to one axis, counted from the front."""
    return (*[slice(None)] * axis, index, ...)


def on_axis(vector: Array, axis: int, rank: int) -> Array:
    """A vector reshaped so that it broadcasts along one axis, counted from the front."""
    return vector.reshape((size(vector), *[1] * (rank - axis - 1)))


@lru_cache(maxsize=4096)
def broadcast_shape(first: Shape, second: Shape) -> Shape:
    if len(first) < len(second):
        first, second = second, first
    result = list(first)
    for axis, other in enumerate(second, len(first) - len(second)):
        if result[axis] == 1:
            result[axis] = other
        elif other != 1 and other != result[axis]:
            back = axis - len(first)
            message = f"shapes must broadcast, but axis {back} has sizes {first[axis]} and {other}"
            raise SizeMismatch(message, [Size(first, axis), Size(second, len(second) + back)])
    return tuple(result)


def check_broadcast(a: Array, b: Array) -> Shape:
    """The shape of the result. Refuses operands that do not broadcast, or whose result would not fit in memory."""
    first: Shape = a.shape
    second: Shape = b.shape
    if first == second or not second:
        return first
    shape = broadcast_shape(first, second)
    check_fits(a, shape)
    return shape


def check_fits(like: Array, shape: Sequence[int], dtype: Any = None) -> None:
    """Refuse a result beside `like` (None for the host) that is larger than free memory, before anything swaps."""
    count = math.prod(shape)
    if count >= _LARGE:
        dtype = dtype_of(like) if dtype is None else np.dtype(dtype)
        needed, free = count * dtype.itemsize, free_bytes(like)
        if needed > free:
            raise MemoryError(
                f"the result, {dtype_name(dtype)}{format_shape(shape)}, needs {needed / 2**30:,.1f} GiB, "
                f"and the limit is the free memory, {free / 2**30:,.1f} GiB"
            )


def any_true(mask: Array) -> bool:
    """Whether a mask holds a True. One byte leaves the device."""
    return bool(to_host(mask.any()))


def first_true(mask: Array) -> list[int]:
    """Where the first True of a mask sits, for an error message."""
    host = to_host(mask)
    return [int(index) for index in np.unravel_index(host.argmax(), host.shape)]


def optional_module(name: str) -> Any:
    """A library that few ops need, and that the extra "ops" installs."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise NotImplementedError(f'this op needs {name}. Install it with `pip install "opstep[ops]"`') from error
