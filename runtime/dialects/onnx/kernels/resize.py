"""Resize and Upsample. Each axis is resampled in turn, from small tables that are worked out on the host."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opstep.runtime.ops.attributes import forwards_to
from opstep.runtime.ops.declarations import Semantics
from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.arrays import along, beside, check_fits, choose, dtype_of, full, namespace, normal_axes
from opstep.runtime.primitives.buffers import blank
from opstep.runtime.values.device import Array, HostArray

TRANSFORMATIONS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("asymmetric", "align_corners", "tf_crop_and_resize"),
)
ROUNDINGS: dict[str, Callable[[HostArray], HostArray]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class Stretch:
    """What happens to one axis."""

    axis: int
    size: int
    output: int
    scale: float | None
    """None where the sizes alone give the scale, which is then exact."""
    start: float = 0.0
    end: float = 1.0

    @property
    def ratio(self) -> float:
        return self.output / self.size if self.scale is None else self.scale

    def divide(self, places: HostArray) -> Array:
        if self.scale is None:
            return places * self.size / self.output
        # A scale such as 0.6 is stored a little off. Dividing in its own precision gives 3 / 0.6 = 5 again.
        quotient = places / self.scale
        rounded = (2 * quotient).round() / 2
        return np.where(quotient.astype(np.float32) == rounded, rounded, quotient)


@dataclass(frozen=True, kw_only=True)
class Method:
    """The attributes that say how to sample."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str | None = "round_prefer_floor"
    """None before opset 11, which rounds up when shrinking and down when growing."""
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    antialias: int = 0
    extrapolation_value: float = 0.0

    def __post_init__(self) -> None:
        choose("mode", self.mode, ("nearest", "linear", "cubic"))
        choose("coordinate_transformation_mode", self.coordinate_transformation_mode, TRANSFORMATIONS)
        if self.nearest_mode is not None:
            choose("nearest_mode", self.nearest_mode, ROUNDINGS)


def _sources(stretch: Stretch, transformation: str) -> Array:
    """Where in the input each output element lies."""
    places, last = np.arange(stretch.output, dtype=np.float64), stretch.size - 1
    length = stretch.output
    match transformation:
        case "half_pixel":
            return stretch.divide(places + 0.5) - 0.5
        case "half_pixel_symmetric":
            return last / 2 + stretch.divide(places - (length - 1) / 2)
        case "pytorch_half_pixel":
            return stretch.divide(places + 0.5) - 0.5 if length > 1 else places
        case "tf_half_pixel_for_nn":
            return stretch.divide(places + 0.5)
        case "asymmetric":
            return stretch.divide(places)
        case "align_corners":
            return places * last / (length - 1) if length > 1 else places
    fractions = places / (length - 1) if length > 1 else places + 0.5
    cropped = (stretch.start + fractions * (stretch.end - stretch.start)) * last
    return cropped.astype(np.float32).astype(np.float64)


def cubic_weight(distance: Array, a: float) -> Array:
    """Keys' cubic filter, at distances that are not negative."""
    xp = namespace(distance)
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return xp.where(distance <= 1, near, xp.where(distance >= 2, xp.zeros_like(far), far))


@functools.lru_cache(maxsize=256)
def _table(stretch: Stretch, method: Method) -> tuple[HostArray, HostArray | None, HostArray]:
    """The indices to read, as [taps, output]; their weights, if they have any; and which outputs fall outside."""
    sources, last = _sources(stretch, method.coordinate_transformation_mode), stretch.size - 1
    outside = ((sources < 0) | (sources > last)) & (method.coordinate_transformation_mode == "tf_crop_and_resize")
    if method.mode == "nearest":
        rounding = ROUNDINGS[method.nearest_mode or ("ceil" if stretch.ratio < 1 else "floor")]
        return rounding(sources).clip(0, last).astype(np.int64)[None], None, outside
    squeeze = min(stretch.ratio, 1) if method.antialias else 1
    radius = math.ceil((1 if method.mode == "linear" else 2) / squeeze)
    indices = np.floor(sources) + np.arange(1 - radius, radius + 1)[:, None]
    distance = np.abs(indices - sources) * squeeze
    weights = np.maximum(1 - distance, 0) if method.mode == "linear" else cubic_weight(distance, method.cubic_coeff_a)
    if method.exclude_outside:
        weights = weights * ((indices >= 0) & (indices <= last))
    # A tap without weight reads what the heaviest one reads, so that it brings in no NaN from a neighbour.
    indices = np.where(weights == 0, np.take_along_axis(indices, weights.argmax(axis=0)[None], 0), indices)
    return indices.clip(0, last).astype(np.int64), weights / weights.sum(axis=0), outside


@functools.lru_cache(maxsize=256)
def _repeats(stretches: tuple[Stretch, ...], method: Method) -> dict[int, int] | None:
    """By axis, how often each element is repeated, if that is all that happens."""
    factors = {}
    for stretch in stretches:
        indices, weights, outside = _table(stretch, method)
        factors[stretch.axis] = factor = stretch.output // stretch.size
        if (
            weights is not None
            or outside.any()
            or not np.array_equal(indices[0], np.arange(stretch.size).repeat(factor))
        ):
            return None
    return factors


def _repeat_axis(x: Array, axis: int, factor: int) -> Array:
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    y = blank(x, (*before, length, factor, *after))
    if after or factor > 8:
        y[...] = x[along(axis + 1, None)]
    else:  # Broadcasting would copy a few elements at a time.
        for place in range(factor):
            y[..., place] = x
    return y.reshape(*before, length * factor, *after)


def _resample_axis(x: Array, axis: int, indices: HostArray, weights: HostArray | None) -> Array:
    xp = namespace(x)
    places = beside(x, indices)
    if weights is None:
        return xp.take(x, places[0], axis=axis)
    shape = (len(weights), -1, *[1] * (x.ndim - 1 - axis))
    factors = beside(x, weights.reshape(shape).astype(dtype_of(x)))
    total = None
    for tap in range(len(weights)):
        term = xp.take(x, places[tap], axis=axis)
        if not weights[tap].all():
            term = xp.where(factors[tap] == 0, xp.zeros_like(factors[tap]), term)  # Else 0 * Inf would be NaN.
        term *= factors[tap]
        total = term if total is None else total + term
    return total


def resample(x: Array, stretches: Sequence[Stretch], method: Method) -> Array:
    if factors := _repeats(tuple(stretches), method):
        for axis in sorted(factors, reverse=True):
            x = _repeat_axis(x, axis, factors[axis])
        return x
    xp = namespace(x)
    # Axes that shrink go first, and inner axes before outer ones, whose rows are cheap to copy.
    for stretch in sorted(stretches, key=lambda s: (s.output > s.size, -s.axis)):
        indices, weights, _ = _table(stretch, method)
        x = _resample_axis(x, stretch.axis, indices, weights)
    for stretch in stretches:
        if (outside := _table(stretch, method)[2]).any():
            mask = beside(x, outside.reshape(-1, *[1] * (x.ndim - 1 - stretch.axis)))
            x = xp.where(mask, full(x, (), method.extrapolation_value), x)
    return x


def _resized(x: Array, stretches: Sequence[Stretch], method: Method) -> Array:
    xp = namespace(x)
    outputs = {stretch.axis: stretch.output for stretch in stretches}
    shape = tuple(outputs.get(axis, size) for axis, size in enumerate(x.shape))
    check_fits(x, shape)
    if 0 in shape:
        return full(x, shape, 0)
    if 0 in x.shape:
        raise ValueError(f"an empty tensor cannot be resized to {list(shape)}")
    if shape == tuple(x.shape) and method.coordinate_transformation_mode != "tf_crop_and_resize":
        return x  # Even where a scale of 1.25 leaves 3 elements 3, as in torch and ONNX Runtime.
    stretches = [s for s in stretches if (s.output, s.ratio, s.start, s.end) != (s.size, 1, 0, 1)]
    if method.mode == "nearest" or xp.isdtype(x.dtype, "real floating"):
        return resample(x, stretches, method)
    limits = xp.iinfo(x.dtype)
    y = resample(xp.astype(x, xp.float32 if limits.bits <= 16 else xp.float64), stretches, method)
    return xp.astype(xp.clip(xp.round(y), limits.min, limits.max), x.dtype)


def _listed(name: str, values: HostArray | None, count: int) -> list[Any]:
    if values is None or not values.size:
        return []
    if values.shape != (count,):
        raise ValueError(f"{name} must have {count} values, not {values.size}")
    return list(values.tolist())


@kernel(
    "Resize",
    Semantics(family="pool", roles={"steps": 1, "amounts": 2, "sizes": 3}),
    since=11,
    host_inputs=("roi", "scales", "sizes"),
)
@forwards_to(Method)
def resize(
    x: Array,
    roi: HostArray | None = None,
    scales: HostArray | None = None,
    sizes: HostArray | None = None,
    *,
    axes: tuple[int, ...] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    **attributes: Any,
) -> Array:
    method = Method(**attributes)
    policies = {"stretch": None, "not_larger": min, "not_smaller": max}
    pick = choose("keep_aspect_ratio_policy", keep_aspect_ratio_policy, policies)
    axes = normal_axes(axes or range(x.ndim), x.ndim)
    count, given = len(axes), [x.shape[axis] for axis in axes]
    factors, outputs = _listed("scales", scales, count), _listed("sizes", sizes, count)
    cropping = method.coordinate_transformation_mode == "tf_crop_and_resize"
    box = _listed("roi", roi if cropping else None, 2 * count) or [0.0] * count + [1.0] * count
    if bool(factors) == bool(outputs):
        raise ValueError("exactly one of scales and sizes must be given")
    if factors:
        if not all(0 < factor < math.inf for factor in factors):
            raise ValueError(f"scales must be positive, not {factors}")
        outputs = [int(np.float32(n * factor)) for n, factor in zip(given, factors, strict=True)]
    elif min(outputs) < 0:
        raise ValueError(f"sizes must not be negative, but are {outputs}")
    elif pick is None or 0 in given:
        factors = [None] * count
    else:
        factors = [pick(wanted / n for wanted, n in zip(outputs, given, strict=True))] * count
        outputs = [int(factors[0] * n + 0.5) for n in given]
    columns = zip(axes, given, outputs, factors, box[:count], box[count:], strict=True)
    return _resized(x, [Stretch(*column) for column in columns], method)


_BY_SCALES = Semantics(family="pool", roles={"amounts": (1, "scales")})


@kernel("Resize", _BY_SCALES, since=10, host_inputs=("scales",))
@kernel("Upsample", _BY_SCALES, since=9, host_inputs=("scales",))
def resize_asymmetric(x: Array, scales: HostArray, *, mode: str = "nearest") -> Array:
    # The standard of the time names no coordinates. These are the ones that its runtimes used.
    return resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=None)


@kernel("Upsample", _BY_SCALES, since=7)
def upsample(x: Array, *, scales: tuple[float, ...], mode: str = "nearest") -> Array:
    return resize_asymmetric(x, np.array(scales, np.float32), mode=mode)
