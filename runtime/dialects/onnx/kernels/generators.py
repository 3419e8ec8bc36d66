"""Ops that make a tensor from a description, at random or not. Random numbers are always drawn on the host."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

from opstep.runtime.ops.declarations import Semantics, same_axis
from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.arrays import (
    astype,
    beside,
    check_fits,
    choose,
    counts,
    dtype_of,
    full,
    namespace,
    scalar,
)
from opstep.runtime.values.device import Array, HostArray
from opstep.runtime.values.dtypes import FLOATS, INTS, NARROW_FLOATS, DType, dtype_name, onnx_dtype

_SHAPED_LIKE = Semantics(roles={"data": (), "like": 0}, source_axis=lambda operands, axis: (0, axis))


@kernel(
    "ConstantOfShape",
    Semantics(family="shape", fills=True, roles={"data": (), "sizes": 0}),
    raw=True,
    host_inputs=("shape",),
)
def constant_of_shape(shape: Any, *, value: Any = None) -> Array:
    fill = np.zeros((), np.float32) if value is None else scalar(np.asarray(value), "value")
    return full(fill, counts(shape, "sizes"), fill)


@kernel(
    "Range",
    Semantics(family="shape", roles={"data": (), "starts": 0, "ends": 1, "steps": 2}),
    host_inputs=("start", "limit", "delta"),
)
def range_(start: Any, limit: Any, delta: Any, *, stash_type: int = 1) -> Array:
    choose("stash_type", stash_type, (1,))
    dtype = start.dtype
    start, limit, delta = scalar(start, "start").item(), scalar(limit, "limit").item(), scalar(delta, "delta").item()
    if delta == 0 or not math.isfinite((limit - start) / delta):
        raise ValueError(f"there is no finite range from {start} to {limit} in steps of {delta}")
    count = max(-((start - limit) // delta) if dtype in INTS else math.ceil((limit - start) / delta), 0)
    check_fits(None, (count,), np.int64)
    y = np.arange(count, dtype=np.int64 if dtype in INTS else np.float64)
    y *= delta
    y += start
    return astype(y, dtype)


def _dtype(code: int | None, like: Array) -> DType:
    return dtype_of(like) if code is None else onnx_dtype(code)


@kernel("EyeLike", _SHAPED_LIKE, raw=True)
def eye_like(x: Array, *, dtype: int | None = None, k: int = 0) -> Array:
    if x.ndim != 2:
        raise ValueError(f"needs rank 2, got rank {x.ndim}")
    return np.eye(x.shape[0], x.shape[1], k, _dtype(dtype, x))


def _seeded(rng: Generator, seed: float | None) -> Generator:
    """The generator for this run of the op. A seed in the model changes the stream, and loops still get new numbers."""
    if seed is None:
        return rng
    return np.random.default_rng([int(rng.integers(2**63)), int(np.float64(seed).view(np.uint64))])


def _draw(sample: Callable[[list[int]], HostArray], shape: Sequence[int], dtype: DType) -> HostArray:
    if dtype not in FLOATS:
        raise ValueError(f"the result must be of a float type, got {dtype_name(dtype)}")
    check_fits(None, shape, np.float64)
    return sample(counts(shape, "sizes")).astype(dtype, copy=False)


@kernel("RandomNormalLike", _SHAPED_LIKE, raw=True)
@kernel("RandomNormal", raw=True)
def random_normal(
    like: Array = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    rng: Generator,
) -> Array:
    return _draw(lambda n: np.asarray(_seeded(rng, seed).normal(mean, scale, n)), *_form(like, shape, dtype))


@kernel("RandomUniformLike", _SHAPED_LIKE, raw=True)
@kernel("RandomUniform", raw=True)
def random_uniform(
    like: Array = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    rng: Generator,
) -> Array:
    y = _draw(lambda n: np.asarray(low + (high - low) * _seeded(rng, seed).random(n)), *_form(like, shape, dtype))
    # Rounding to the dtype must not reach `high`, which the range leaves out.
    bottom, top = np.asarray(low, y.dtype), np.asarray(high, y.dtype)
    return np.where(y == top, np.nextafter(top, bottom), y)


def _form(like: Array, shape: Sequence[int], dtype: int | None) -> tuple[Sequence[int], DType]:
    return (shape, onnx_dtype(dtype or 1)) if like is None else (like.shape, _dtype(dtype, like))


def _uniform_beside(x: Array, shape: Sequence[int], rng: Generator) -> Array:
    check_fits(None, shape, np.float32)
    return beside(x, rng.random(tuple(shape), np.float32))


@kernel("Bernoulli", Semantics(decides=True, source_axis=same_axis), raw=True)
def bernoulli(p: Array, *, dtype: int | None = None, seed: float | None = None, rng: Generator) -> Array:
    return astype(_uniform_beside(p, p.shape, _seeded(rng, seed)) < astype(p, np.float32), _dtype(dtype, p))


@kernel("Multinomial", Semantics(decides=True), host_only=True)
def multinomial(
    logits: Array, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None, rng: Generator
) -> Array:
    if logits.ndim != 2 or not logits.shape[1] or not np.isfinite(logits.max(axis=1)).all():
        raise ValueError("needs a matrix of log probabilities, with a finite largest one in each row")
    totals = np.exp(logits - logits.max(axis=1, keepdims=True), dtype=np.float64).cumsum(axis=1)
    draws = _uniform_beside(logits, (len(logits), sample_size), _seeded(rng, seed)) * totals[:, -1:]
    classes = [row.searchsorted(drawn, side="right") for row, drawn in zip(totals, draws, strict=True)]
    return np.array(classes, onnx_dtype(dtype)).reshape(draws.shape)


@kernel("Dropout", Semantics(source_axis=same_axis), since=7, raw=True)
def dropout_with_float_mask(x: Array, *, ratio: float = 0.5, n_outputs: int) -> tuple[Array, Array]:
    return x, full(x, x.shape, 1) if n_outputs > 1 else None


@kernel("Dropout", Semantics(source_axis=same_axis), since=10, raw=True, host_inputs=("ratio", "training_mode"))
def dropout(
    x: Array, ratio: Any = None, training_mode: Any = None, *, seed: int | None = None, n_outputs: int, rng: Generator
) -> tuple[Array, Array]:
    if training_mode is None or not scalar(training_mode, "training_mode"):
        return x, full(x, x.shape, True, bool) if n_outputs > 1 else None
    share = 0.5 if ratio is None else float(scalar(ratio, "ratio"))
    if not 0 <= share < 1:
        raise ValueError(f"the ratio must be at least 0 and below 1, got {share}")
    kept, dtype = _uniform_beside(x, x.shape, _seeded(rng, seed)) >= share, dtype_of(x)
    wide = astype(x, np.float32) if dtype in NARROW_FLOATS else x
    return astype(namespace(x).multiply(wide / (1 - share), astype(kept, dtype_of(wide))), dtype), kept
