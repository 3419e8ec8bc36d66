"""Summaries of a tensor, computed piece by piece on the device that holds it.

Complex numbers are summarised by their magnitude and booleans as 0 and 1. Strings have only a size.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np

from opstep.runtime.errors import UsageError
from opstep.runtime.primitives.arrays import namespace
from opstep.runtime.values.device import HOST, Array, HostArray, flat_pieces
from opstep.runtime.values.dtypes import FLOATS, NARROW_FLOATS, NARROW_INTS
from opstep.runtime.values.tensor import Tensor, array_of, describe, device_of, wrap

P = ParamSpec("P")
T = TypeVar("T")

_BLAS_TYPES = frozenset([np.dtype(np.float32), np.dtype(np.float64)])
_INEXACT = FLOATS | {np.dtype(np.complex64), np.dtype(np.complex128)}


@dataclass(frozen=True)
class Statistics:
    """`min`, `max`, `mean` and `std` are over the finite elements, and None when there are none."""

    size: int
    min: float | None = None
    """An exact `int` for a tensor of integers or booleans, as is `max`."""
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    nans: int = 0
    pos_infs: int = 0
    neg_infs: int = 0
    zeros: int = 0
    first_non_finite: tuple[int, ...] | None = None
    """The index of the first NaN or infinity, in row-major order."""


@dataclass(frozen=True, eq=False)
class Histogram:
    """`counts[i]` finite elements lie from `edges[i]` up to `edges[i + 1]`. Both are empty when none is finite."""

    edges: HostArray
    counts: HostArray


def _where_it_lives(summary: Callable[Concatenate[Tensor, P], T]) -> Callable[Concatenate[Tensor, P], T]:
    """Compute on the tensor's device, under its lock. If the device is too full for that, take a copy to the host."""

    @functools.wraps(summary)
    def summarise(tensor: Tensor, /, *arguments: P.args, **options: P.kwargs) -> T:
        device = device_of(tensor)
        if device is HOST:
            return summary(tensor, *arguments, **options)
        try:
            with device.lock:
                return summary(tensor, *arguments, **options)
        except RuntimeError as error:
            if not device.is_out_of_memory(error):
                raise
        return summary(wrap(tensor.numpy()), *arguments, **options)

    return summarise


@_where_it_lives
def statistics(tensor: Tensor) -> Statistics:
    nans = pos_infs = neg_infs = seen = 0
    first = None
    if not all_finite(tensor):
        for piece in _pieces(tensor):
            xp = namespace(piece)
            bad = ~xp.isfinite(piece)
            if _read(tensor, xp.any(bad)):
                nans += _count(tensor, xp.isnan(piece))
                pos_infs += _count(tensor, piece == math.inf)
                neg_infs += _count(tensor, piece == -math.inf)
                if first is None:
                    offset = seen + int(_read(tensor, xp.argmax(xp.astype(bad, xp.uint8))))
                    first = tuple(int(i) for i in np.unravel_index(offset, tensor.shape))
            seen += piece.shape[0]
    low = high = mean = std = None
    if bounds := _bounds(tensor, finite=True):
        low, high = bounds
        mean, std = _moments(tensor, low, high, masked=first is not None)
    return Statistics(tensor.size, low, high, mean, std, nans, pos_infs, neg_infs, count_zeros(tensor), first)


@_where_it_lives
def histogram(tensor: Tensor, bins: int = 48, known: Statistics | None = None) -> Histogram:
    """At most `bins` bins of one width: a constant gets one, and integers get as many whole numbers in each.

    The tensor's statistics, if they are `known`, save some passes over it.
    """
    if bins < 1:
        raise UsageError(f"A histogram needs at least one bin, not {bins}.")
    if known is None or known.min is None or known.max is None:
        bounds = _bounds(tensor, finite=True)
    else:
        bounds = known.min, known.max
    if bounds is None:
        return Histogram(np.empty(0), np.empty(0, np.int64))
    low, high = bounds
    origin, exponent = _frame(low, high)
    start, stop = math.ldexp(low - origin, -exponent), math.ldexp(high - origin, -exponent)
    if tensor.dtype not in _INEXACT:
        width = -int((low - high - 1) // bins)
        bins = int(high - low) // width + 1
        start -= math.ldexp(0.5, -exponent)
        stop = start + math.ldexp(width * bins, -exponent)
    elif low == high:
        bins = 1
    counts = 0
    with np.errstate(all="ignore"):
        for piece in _pieces(tensor):
            xp = namespace(piece)
            position = _scaled(tensor, piece, origin, exponent)
            position -= start
            position *= bins
            position /= stop - start or 1.0
            clipped = position.clip(0, bins - 1)
            if known is None or known.first_non_finite is not None:  # One bin more collects what is not finite.
                clipped = xp.where(xp.isfinite(position), clipped, bins)
            counts = counts + xp.bincount(xp.astype(clipped, xp.int64), minlength=bins + 1)
        edges = np.ldexp(np.linspace(start, stop, bins + 1), exponent) + float(origin)
    if tensor.dtype in _INEXACT:
        edges[0], edges[-1] = low, high
    return Histogram(edges, device_of(tensor).download(counts)[:bins])


@_where_it_lives
def take(tensor: Tensor, index: tuple[int | slice, ...]) -> HostArray:
    """A copy of `tensor[index]` on the host, always as an array. Only that part leaves the device."""
    if len(index) > len(tensor.shape):
        raise UsageError(f"{len(index)} indices are too many for {describe(tensor)}.")
    for axis, (part, size) in enumerate(zip(index, tensor.shape, strict=False)):
        if isinstance(part, slice):
            if part.step is not None and part.step < 1:
                raise UsageError(f"The step of a slice must be positive, not {part.step}.")
        elif not -size <= part < size:
            raise UsageError(f"Index {part} is out of range for axis {axis} of {describe(tensor)}.")
    return np.array(device_of(tensor).download(array_of(tensor)[(*index, ...)]))


@_where_it_lives
def has_nan(tensor: Tensor) -> bool:
    return _suspect(tensor) and any(_read(tensor, namespace(p).isnan(p).any()) for p in _pieces(tensor))


@_where_it_lives
def has_inf(tensor: Tensor) -> bool:
    return _suspect(tensor) and any(_read(tensor, namespace(p).isinf(p).any()) for p in _pieces(tensor))


@_where_it_lives
def all_finite(tensor: Tensor) -> bool:
    return not _suspect(tensor) or all(_read(tensor, namespace(p).isfinite(p).all()) for p in _pieces(tensor))


@_where_it_lives
def value_range(tensor: Tensor) -> tuple[float, float] | None:
    """The least and the greatest element, infinities included and NaN left out, if there is any."""
    return _bounds(tensor, finite=False)


@_where_it_lives
def largest_magnitude(tensor: Tensor) -> float:
    """Of floats, of which there must be some. It is NaN if any is, and takes a device one round trip."""
    return _read(tensor, abs(array_of(tensor)).max())


@_where_it_lives
def count_zeros(tensor: Tensor) -> int:
    return sum(_count(tensor, piece == 0) for piece in _pieces(tensor, in_order=False))


def _suspect(tensor: Tensor) -> bool:
    """False when every element is sure to be finite. A sum shows that in one pass, but may overflow by itself."""
    if tensor.dtype not in _INEXACT:
        return False
    array = array_of(tensor)
    if device_of(tensor) is not HOST:
        return not math.isfinite(_read(tensor, array.sum()))
    if tensor.dtype in _BLAS_TYPES and array.flags.c_contiguous:
        return not math.isfinite(np.vdot(array, array))
    return not all(math.isfinite(np.vdot(piece, piece)) for piece in _pieces(tensor, in_order=False))


def _bounds(tensor: Tensor, *, finite: bool) -> tuple[float, float] | None:
    low, high = math.inf, -math.inf
    for piece in _pieces(tensor, in_order=False):
        least, greatest = _read(tensor, piece.min()), _read(tensor, piece.max())
        if not (math.isfinite(least) and math.isfinite(greatest)):
            xp = namespace(piece)
            wanted = xp.isfinite(piece) if finite else ~xp.isnan(piece)
            least = _read(tensor, xp.where(wanted, piece, math.inf).min())
            greatest = _read(tensor, xp.where(wanted, piece, -math.inf).max())
        low, high = min(low, least), max(high, greatest)
    return (low, high) if low <= high else None


def _moments(tensor: Tensor, low: float, high: float, *, masked: bool) -> tuple[float, float]:
    """The mean and the standard deviation. `masked` says that some elements are not finite."""
    origin, exponent = _frame(low, high)
    parts = []
    with np.errstate(all="ignore"):
        for piece in _pieces(tensor, in_order=False):
            xp = namespace(piece)
            values = _scaled(tensor, piece, origin, exponent)
            if masked:
                values = values[xp.isfinite(values)]
            if count := values.shape[0]:
                total = _read(tensor, values.sum())
                values -= total / count
                values *= values
                parts.append((count, total, _read(tensor, values.sum())))
    size = sum(count for count, _, _ in parts)
    mean = math.fsum(total for _, total, _ in parts) / size
    squares = math.fsum(within + count * (total / count - mean) ** 2 for count, total, within in parts)
    return origin + math.ldexp(mean, exponent), math.ldexp(math.sqrt(squares / size), exponent)


def _frame(low: float, high: float) -> tuple[float, int]:
    """An origin and a power of two that bring the range near [-1, 1], where squares neither overflow nor vanish.

    The origin is the point of the range that is nearest to zero, so subtracting it cannot overflow.
    """
    origin = min(max(low, 0), high)
    return origin, math.frexp(max(origin - low, high - origin))[1]


def _scaled(tensor: Tensor, piece: Array, origin: float, exponent: int) -> Array:
    """`(piece - origin) / 2**exponent`, as a new array of the widest float that the device has."""
    xp = namespace(piece)
    wide = xp.float64 if device_of(tensor).holds(np.dtype(np.float64)) else xp.float32
    # Integers are subtracted first, since a float may not tell them apart.
    values = xp.astype(piece, wide) - origin if tensor.dtype in _INEXACT else xp.astype(piece - origin, wide)
    half = exponent // 2  # The whole factor may itself be out of range.
    values *= 2.0**-half
    values *= 2.0 ** (half - exponent)
    return values


def _pieces(tensor: Tensor, *, in_order: bool = True) -> Iterator[Array]:
    """The elements, as flat arrays of bounded size and of a real type that has arithmetic."""
    if tensor.size == 0 or tensor.dtype == object:
        return
    array = array_of(tensor)
    xp = namespace(array)
    device = device_of(tensor)
    if device is HOST and not in_order and not array.flags.c_contiguous:
        array = array.transpose(np.argsort(array.strides)[::-1])
    for piece in flat_pieces(array, device.piece_size):
        if tensor.dtype in NARROW_FLOATS:
            with np.errstate(invalid="ignore"):
                piece = xp.astype(piece, xp.float32)
        elif tensor.dtype.kind == "c":
            piece = xp.where(xp.isnan(piece), math.nan, xp.abs(xp.astype(piece, xp.complex128)))
        elif tensor.dtype.kind == "b" or tensor.dtype in NARROW_INTS:
            piece = xp.astype(piece, xp.int8)
        yield piece


def _read(tensor: Tensor, scalar: Array) -> float:
    number: float = device_of(tensor).download(scalar).item()
    return number


def _count(tensor: Tensor, mask: Array) -> int:
    return int(np.count_nonzero(mask) if device_of(tensor) is HOST else _read(tensor, mask.sum()))
