"""The one judge of whether outputs agree with a reference's. It needs no session, only the values.

agreement = agree(outputs, reference_outputs, tolerance)
if not agreement.ok:
    print(agreement.worst.message)
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal

import numpy as np

from opstep.analysis.compare.distance import array_distance, coarsest, distance, gaps, largest_at, shared_mask, wide
from opstep.runtime.errors import UsageError
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import FLOATS, NARROW_FLOATS, DType
from opstep.runtime.values.tensor import Handle, Tensor, Value, describe, format_shape, host_copy, lod_of, wrap

PART_FACTOR = 10
"""A row or a channel may be off by so many tolerances, since the error of a healthy run is not spread evenly."""
RUINED = 0.9
"""A part that is off by this much holds nothing of the reference's. A part of zeros is off by 1."""
STANDS_OUT = 4
"""An error that is not so many times the largest of the sound parts may be their noise, in a part that is near 0."""
NEGLIGIBLE = 0.01
"""Such noise is excused only up to this size, so that large neighbours do not hide the loss of ordinary numbers."""
FEW = 8
"""A part with fewer elements that are not 0 is often near 0 by chance, so its noise is excused whatever its size."""
ELEMENT_FACTOR, ELEMENT_LEAST = 50, 0.5
"""One element may be off by so many tolerances, and always by this much, of its own size plus a typical one's."""

Kind = Literal["agrees", "missing", "shape", "nonfinite", "exact", "whole", "part"]
"""With "exact", integers, booleans or strings are unequal. With "part", only a row, a channel or an element is off."""


@dataclass(frozen=True)
class Difference:
    """How one output stands to the reference's."""

    name: str
    kind: Kind
    error: float
    """Relative L2, of the part if only that is off. For exact types, the root of the share of unequal elements."""
    message: str
    """A clause with no full stop, such as '"y" is off by 0.2'."""
    index: tuple[int, ...] | None = None
    """The element that shows it best."""
    part: tuple[int | slice, ...] | None = None
    """For the kind "part": an index that picks it."""

    @property
    def ok(self) -> bool:
        return self.kind == "agrees"

    def measure(self, value: Value, reference: Value) -> float:
        """The `error` of another value of this output, taken in the same way: of the same part, or by count."""
        if not (isinstance(value, Tensor) and isinstance(reference, Tensor) and value.shape == reference.shape):
            return distance(value, reference)
        a, b = value.numpy(), reference.numpy()
        if _is_exact(a, b):
            return _unequal(a, b)
        if self.part is not None:
            return array_distance(np.asarray(a[self.part]), np.asarray(b[self.part]))
        return distance(value, reference)


@dataclass(frozen=True)
class Agreement:
    differences: list[Difference]
    """One for each output of the reference, the worst first."""
    tolerance: float

    @property
    def ok(self) -> bool:
        return all(difference.ok for difference in self.differences)

    @property
    def worst(self) -> Difference:
        return self.differences[0]

    @property
    def error(self) -> float:
        """That of the worst output. Unequal integers never agree, even where this is below the tolerance."""
        return self.worst.error

    def describe(self, subject: str = "The outputs") -> str:
        """One sentence, such as 'The outputs differ: "y" is off by 0.2 (relative L2, tolerance 0.01).'"""
        measured = self.worst.kind in ("agrees", "whole", "part")
        scale = f" (relative L2, tolerance {self.tolerance:.2g})" if measured else ""
        return f"{subject} {'agree' if self.ok else 'differ'}: {self.worst.message}{scale}."

    @classmethod
    def of(cls, differences: Iterable[Difference], tolerance: float) -> Agreement:
        return cls(sorted(differences, key=lambda difference: (difference.ok, -difference.error)), tolerance)


def agree(outputs: Mapping[str, Any], reference: Mapping[str, Any], tolerance: float) -> Agreement:
    """Hold `outputs` against every entry of `reference`. Values are arrays, tensors, or sequences or maps of them."""
    if not reference:
        raise UsageError("The reference has no outputs to compare with.")
    differences = (
        judge(name, outputs[name], expected, tolerance) if name in outputs else missing(name)
        for name, expected in reference.items()
    )
    return Agreement.of(differences, tolerance)


def missing(name: str) -> Difference:
    return Difference(name, "missing", math.inf, f'nothing stands for the reference\'s "{name}"')


def judge(name: str, value: Any, reference: Any, tolerance: float) -> Difference:
    """Hold one output against the reference's."""
    value, reference = _as_value(value), _as_value(reference)
    if isinstance(value, tuple) and isinstance(reference, tuple) and len(value) == len(reference) > 0:
        items = (judge(f"{name}[{n}]", *sides, tolerance) for n, sides in enumerate(zip(value, reference, strict=True)))
        return replace(Agreement.of(items, tolerance).worst, name=name, index=None, part=None)
    if isinstance(value, Tensor) and isinstance(reference, Tensor) and value.shape == reference.shape:
        if lod_of(value) and lod_of(reference) and lod_of(value) != lod_of(reference):
            return Difference(name, "shape", math.inf, f'"{name}" has other sequence offsets than the reference\'s')
        return _judge_arrays(name, value.numpy(), reference.numpy(), tolerance)
    error = distance(value, reference)
    if error == math.inf:
        return Difference(name, "shape", error, f'"{name}" is {describe(value)}, not {describe(reference)}')
    return Difference(name, "agrees" if error <= tolerance else "whole", error, f'"{name}" is off by {error:.2g}')


def is_near_tie(scores: Any, reference_scores: Any, tolerance: float) -> bool:
    """Whether an op that decides, such as an argmax, may choose otherwise from these operands by noise alone.

    That is so if no score is off by more than the tolerance, as a share of the largest that is no mask.
    """
    a, b = np.asarray(scores), np.asarray(reference_scores)
    if a.shape != b.shape or a.dtype not in FLOATS or b.dtype not in FLOATS:
        return False
    largest = np.abs(wide(b)[~shared_mask(wide(a), wide(b))]).max(initial=0)
    return bool(math.isfinite(largest) and gaps(a, b).max(initial=0) <= tolerance * largest)


def default_tolerance(dtypes: Iterable[DType | None]) -> float:
    """For runs that compute in these types: about ten times what healthy real models show in the coarsest."""
    dtype = coarsest(dtypes)
    if dtype not in NARROW_FLOATS:
        return 1e-4
    return 1e-2 if dtype == np.float16 else 1e-1


def check_tolerance(tolerance: object) -> None:
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= float(tolerance) < math.inf):
        raise UsageError(f"tolerance is a relative L2 error, a number from 0 up, not {tolerance!r}.")


def _judge_arrays(name: str, a: HostArray, b: HostArray, tolerance: float) -> Difference:
    if _is_exact(a, b):
        unequal = np.asarray(a != b)
        if not unequal.any():
            return Difference(name, "agrees", 0.0, f'"{name}" is equal')
        index = largest_at(unequal)
        count = f", and {unequal.sum():,} of its {a.size:,} elements differ" if a.size > 1 else ""
        return Difference(name, "exact", _unequal(a, b), _element(name, a, b, index) + count, index)
    error = array_distance(a, b)
    if not error:
        return Difference(name, "agrees", 0.0, f'"{name}" is off by 0')
    off = gaps(a, b)
    index = largest_at(off)
    if error == math.inf:
        return Difference(name, "nonfinite", error, _element(name, a, b, index), index)
    if error > tolerance:
        return Difference(name, "whole", error, f'"{name}" is off by {error:.2g}', index)
    if (part := _ruined_part(off, _sizes(a, b), tolerance)) is None:
        return Difference(name, "agrees", error, f'"{name}" is off by {error:.2g}', index)
    inside = np.zeros(off.shape)
    inside[part] = off[part]
    there = array_distance(np.asarray(a[part]), np.asarray(b[part]))
    spelled = ", ".join(":" if isinstance(entry, slice) else str(entry) for entry in part)
    message = f'"{name}"[{spelled}] is off by {there:.2g}, though all of {format_shape(a.shape)} is off by {error:.2g}'
    return Difference(name, "part", there, message, largest_at(inside), part)


@np.errstate(all="ignore")
def _ruined_part(off: HostArray, sizes: HostArray, tolerance: float) -> tuple[int | slice, ...] | None:
    """The worst row, channel or element that is too far off, given each element's error and size."""
    if not (scale := sizes.max()):
        return None
    limit = max(min(PART_FACTOR * tolerance, RUINED), 2 * RUINED * tolerance)
    off_squared, sizes_squared = (off / scale) ** 2, (sizes / scale) ** 2
    noise = _rounding_noise(sizes_squared, scale, tolerance)
    worst, found = limit, None
    for others in _groupings(off.shape):
        errors = np.sqrt(off_squared.sum(others, keepdims=True) / sizes_squared.sum(others, keepdims=True))
        peaks = off.max(others, keepdims=True)
        excused = max(STANDS_OUT * peaks[errors <= limit].max(initial=0), noise)
        many = np.count_nonzero(sizes, others, keepdims=True) >= FEW
        errors = np.where(peaks > np.where(many, min(excused, NEGLIGIBLE), excused), errors, 0)
        if errors.max() > worst:
            worst = errors.max()
            found = tuple(slice(None) if axis in others else i for axis, i in enumerate(largest_at(errors)))
    if found is not None:
        return found
    shares = off / (sizes + scale * math.sqrt(sizes_squared.mean()))
    return largest_at(shares) if shares.max() > max(ELEMENT_FACTOR * tolerance, ELEMENT_LEAST) else None


def _rounding_noise(sizes_squared: HostArray, scale: float, tolerance: float) -> float:
    """What cancellation may leave where the reference has 0, even if every other element came out exactly."""
    return float(tolerance * scale * math.sqrt(sizes_squared.mean()) / PART_FACTOR)


def _groupings(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The axes that are summed over, for each way to cut a tensor: across one axis, into rows, and into maps."""
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    single = tuple(axis for axis, size in enumerate(shape) if size == 1)
    groupings = [tuple(other for other in axes if other != axis) for axis in axes]
    groupings += [tuple(axes[-count:]) for count in (1, 2) if len(axes) > count + 1]
    return [(*single, *grouping) for grouping in groupings]


def _sizes(a: HostArray, b: HostArray) -> HostArray:
    """The magnitudes of the reference's elements, with 0 for a shared mask."""
    maskable = a.dtype in FLOATS and b.dtype in FLOATS
    return np.where(shared_mask(wide(a), wide(b)), 0, np.abs(wide(b))) if maskable else np.abs(wide(b))


def _is_exact(a: HostArray, b: HostArray) -> bool:
    """Floats that are held against a list of whole numbers are still floats."""
    return (a.dtype not in FLOATS and a.dtype.kind != "c") or b.dtype.kind in "OU"


def _unequal(a: HostArray, b: HostArray) -> float:
    return math.sqrt(np.mean(a != b)) if a.size else 0.0


def _element(name: str, a: HostArray, b: HostArray, index: tuple[int, ...]) -> str:
    place = f'"{name}"' + (str(list(index)) if index else "")
    return f"{place} is {spelled(a[index])} where the reference has {spelled(b[index])}"


def spelled(element: Any) -> str:
    if getattr(element, "dtype", None) in FLOATS:
        return f"{float(element):.6g}".replace("nan", "NaN")
    return repr(element.item() if isinstance(element, np.generic) else element)


def _as_value(data: Any) -> Value:
    if data is None or isinstance(data, Tensor | Mapping | Handle):
        return data
    if isinstance(data, tuple) or (isinstance(data, list) and not any(map(np.isscalar, data))):
        return tuple(map(_as_value, data))
    return wrap(host_copy(data))
