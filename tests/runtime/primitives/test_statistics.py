"""Summaries agree with exact arithmetic, on every device."""

import math
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest

from opstep.runtime.backends import get_backend
from opstep.runtime.errors import UsageError
from opstep.runtime.primitives.statistics import (
    Statistics,
    all_finite,
    count_zeros,
    has_inf,
    has_nan,
    histogram,
    statistics,
    take,
    value_range,
)
from opstep.runtime.values.dtypes import FLOATS, INTS
from opstep.runtime.values.tensor import device_of, wrap
from tests.backends import BACKENDS, STAND_IN, STAND_IN_MPS
from tests.stand_in import transfers

NAN, INF = math.nan, math.inf
RANDOM = np.random.default_rng(0)

CASES = {
    "normal": RANDOM.normal(size=(5, 7, 9)).astype(np.float32),
    "transposed": RANDOM.normal(size=(5, 7, 9)).astype(np.float32).transpose(2, 0, 1),
    "reversed": RANDOM.normal(size=(9, 40))[::-1, ::3],
    "broadcast": np.broadcast_to(np.float32([1, NAN, 0]), (70, 3)),
    "far from zero": (1e6 + RANDOM.normal(size=300)).astype(np.float32),
    "late nan": np.float32([[0] * 50, [1] * 48 + [-INF, NAN]]),
    "late nan, transposed": np.float32([[0] * 49 + [NAN], [1] * 48 + [INF, 2]]).T,
    "opposite infinities": np.float32([INF, 1, -INF, -0.0]),
    "nothing finite": np.float32([NAN, INF]),
    "only nan": np.float32([NAN, NAN]),
    "float32 extremes": np.float32([-3.4e38, 3.4e38, 3.4e38, 1e38]),
    "float64 extremes": np.float64([-1.7e308, 1.7e308, 1.7e308]),
    "tiny": np.float64([1e-300, 3e-300, 0]),
    "float16 whose sum overflows": np.full(100, 60000, np.float16),
    "constant": np.full((4, 4), 0.1, np.float32),
    "one step apart": np.float32([1, np.nextafter(np.float32(1), 2)]),
    "int64 extremes": np.int64([-(2**63), 2**63 - 1, 2**62]),
    "int64 neighbours": np.int64([2**62, 2**62 + 1, 2**62 + 3]),
    "uint64": np.uint64([2**64 - 1, 2**64 - 2]),
    "int8": np.arange(-128, 128).astype(np.int8),
    "bool": np.array([True, False, True]),
    "0-d": np.array(2.5, np.float32),
    "0-d nan": np.array(NAN, np.float32),
    "empty": np.zeros((3, 0), np.float32),
    **{dtype.name: np.float32([1, 1, 0.5, 1]).astype(dtype) for dtype in sorted(FLOATS | INTS, key=str)},
    **{f"{name} nan": np.float32([1, NAN, INF]).astype(name) for name in ("float16", "bfloat16", "float8_e5m2")},
}


@pytest.fixture(params=dict.fromkeys([*BACKENDS, STAND_IN_MPS]), ids=str)
def place(request, monkeypatch):
    backend = get_backend(request.param)
    monkeypatch.setattr(backend.device, "piece_size", 32)
    return lambda array: backend.place(wrap(array))


def numbers(array):
    return (array.astype(np.float64) if array.dtype in FLOATS else array).ravel().tolist()


@pytest.mark.parametrize("case", CASES)
def test_statistics_agree_with_exact_arithmetic(place, case):
    tensor, values = place(CASES[case]), numbers(CASES[case])
    finite = [value for value in values if math.isfinite(value)]
    bad = [index for index, value in zip(np.ndindex(tensor.shape), values, strict=True) if not math.isfinite(value)]
    found = statistics(tensor)
    assert (found.size, found.min, found.max) == (len(values), min(finite, default=None), max(finite, default=None))
    assert found.nans == sum(map(math.isnan, values))
    assert (found.pos_infs, found.neg_infs, found.zeros) == (values.count(INF), values.count(-INF), values.count(0))
    assert found.first_non_finite == (bad[0] if bad else None)
    if not finite:
        assert found.mean is found.std is None
        return
    tolerance = 1e-12 if device_of(tensor).holds(np.dtype(np.float64)) else 1e-6
    mean = sum(map(Fraction, finite)) / len(finite)
    variance = sum((Fraction(value) - mean) ** 2 for value in finite) / len(finite)
    assert abs(Fraction(found.std) ** 2 - variance) <= variance * Fraction(tolerance)
    assert found.mean == pytest.approx(float(mean), rel=1e-15, abs=found.std * tolerance)


@pytest.mark.parametrize("case", CASES)
def test_watch_conditions(place, case):
    tensor, values = place(CASES[case]), numbers(CASES[case])
    ordered = sorted(value for value in values if not math.isnan(value))
    assert has_nan(tensor) is any(map(math.isnan, values))
    assert has_inf(tensor) is any(map(math.isinf, values))
    assert all_finite(tensor) is all(map(math.isfinite, values))
    assert count_zeros(tensor) == values.count(0)
    assert value_range(tensor) == ((ordered[0], ordered[-1]) if ordered else None)


@pytest.mark.parametrize("case", CASES)
def test_histogram_holds_every_finite_element(place, case):
    finite = [value for value in numbers(CASES[case]) if math.isfinite(value)]
    tensor = place(CASES[case])
    found, quicker = histogram(tensor, 7), histogram(tensor, 7, statistics(tensor))
    assert (quicker.edges.tolist(), quicker.counts.tolist()) == (found.edges.tolist(), found.counts.tolist())
    assert found.counts.sum() == len(finite)
    if finite:
        assert len(found.counts) + 1 == len(found.edges) <= 8
        assert np.isfinite(found.edges).all() and (found.edges[1:] >= found.edges[:-1]).all()
        assert found.edges[0] <= min(finite) and max(finite) <= found.edges[-1]


@pytest.mark.parametrize("case", ["normal", "reversed", "far from zero", "float32 extremes", "int8", "bool"])
def test_histogram_counts_agree_with_numpy(place, case):
    found = histogram(place(CASES[case]), 11)
    assert found.counts.tolist() == np.histogram(CASES[case].astype(np.float64), found.edges)[0].tolist()


def test_a_few_integers_get_a_bin_each(place):
    found = histogram(place(np.int64([3, 5, 5])))
    assert (found.edges.tolist(), found.counts.tolist()) == ([2.5, 3.5, 4.5, 5.5], [1, 0, 2])


def test_complex_numbers_count_by_magnitude(place):
    found = statistics(place(np.complex64([3 + 4j, 0, complex(INF, NAN), complex(0, -INF)])))
    assert found == Statistics(4, 0, 5, 2.5, 2.5, nans=1, pos_infs=1, zeros=1, first_non_finite=(2,))


def test_strings_have_only_a_size(place):
    tensor = place(np.array(["a", ""], object))
    assert statistics(tensor) == Statistics(2)
    assert histogram(tensor).counts.size == 0 and value_range(tensor) is None
    assert take(tensor, (0,)).dtype == object


@pytest.mark.parametrize("index", [(), (1,), (-1, 2, 3), (slice(1, None, 2), 0), (0, slice(5, 99)), (slice(3, 1),)])
def test_take(place, index):
    array = CASES["normal"].astype("bfloat16")
    np.testing.assert_array_equal(take(place(array), index), np.asarray(array[index]), strict=True)


@pytest.mark.parametrize(
    ("index", "message"), [((5,), "out of range"), ((0, 0, 0, 0), "too many"), ((slice(0, 2, -1),), "positive")]
)
def test_take_refuses_a_bad_index(place, index, message):
    with pytest.raises(UsageError, match=message):
        take(place(CASES["normal"]), index)


def look_at(tensor):
    return statistics(tensor), histogram(tensor), take(tensor, (slice(16), slice(16)))


def test_looking_at_a_large_tensor_copies_kilobytes():
    array = np.ones((4096, 4096), np.float32)
    array[4000, 7] = NAN
    tensor = STAND_IN.place(wrap(array))
    transfers.clear()
    assert look_at(tensor)[0].first_non_finite == (4000, 7)
    assert sum(transfers.downloads) < 2000 and not transfers.uploads


def test_looking_makes_no_large_temporaries():
    tensor = wrap(np.ones((2048, 4096), np.float16).T)
    tracemalloc.start()
    try:
        assert look_at(tensor)[0].mean == 1
        assert tracemalloc.get_traced_memory()[1] < tensor.nbytes / 4
    finally:
        tracemalloc.stop()
