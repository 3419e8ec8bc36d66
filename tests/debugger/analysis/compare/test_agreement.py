"""The judge of whether outputs agree, on plain values."""

import math

import ml_dtypes
import numpy as np
import pytest

import opstep
from opstep.analysis.compare.agreement import agree, default_tolerance, is_near_tie, judge
from opstep.analysis.compare.distance import array_distance


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("value", "reference", "said"),
    [
        (np.arange(10**6), changed(np.arange(10**6), 7, 8), '"y"[7] is 7 where the reference has 8'),
        (np.int64(2**60), np.int64(2**60 + 1), f"is {2**60} where"),
        (np.array([True, False]), np.array([True, True]), "is False where the reference has True"),
        (np.array(["a", "b"], object), np.array(["a", "c"], object), "is 'b' where the reference has 'c'"),
        (np.ones((2, 1), "f"), np.ones((1, 2), "f"), "is float32[2,1], not float32[1,2]"),
        (np.float32([1, np.nan]), np.float32([1, 2]), '"y"[1] is NaN'),
        ([np.ones(2), np.arange(2)], [np.ones(2), np.arange(1, 3)], '"y[1]"[0] is 0'),
        ([np.ones(2)], [np.ones(2), np.ones(2)], "not"),
        (opstep.Tensor(np.ones(3), [[0, 1, 3]]), opstep.Tensor(np.ones(3), [[0, 2, 3]]), "sequence offsets"),
    ],
)
def test_what_must_be_equal_whatever_the_tolerance(value, reference, said):
    difference = judge("y", value, reference, 0.4)
    assert not difference.ok and said in difference.message
    assert judge("y", value, value, 0).ok


def test_every_output_of_the_reference_counts():
    agreement = agree({"a": np.ones(2), "extra": np.ones(1)}, {"a": np.ones(2), "b": np.ones(2)}, 1e-4)
    assert (agreement.ok, agreement.worst.kind, agreement.error) == (False, "missing", math.inf)
    assert agreement.describe() == 'The outputs differ: nothing stands for the reference\'s "b".'


@pytest.mark.parametrize("tolerance", [1e-4, 1e-2, 0.1])
@pytest.mark.parametrize("part", [np.s_[:, 3], np.s_[2], np.s_[..., 5], np.s_[1, 2]], ids=str)
def test_a_ruined_part_differs_however_large_its_neighbours(part, tolerance):
    reference = noise(4, 6, 16) * 1e6
    reference[part] /= 1e6
    noisy = reference * (1 + noise(4, 6, 16, seed=1) * tolerance / 10)
    assert judge("y", noisy, reference, tolerance).ok
    difference = judge("y", changed(noisy, part, 0), reference, tolerance)
    assert (difference.kind, difference.error) == ("part", pytest.approx(1))
    assert reference[difference.part].size == reference[part].size and abs(reference[difference.index]) < 10


def test_one_wild_element_among_a_million():
    reference = noise(1000, 1000)
    difference = judge("y", changed(reference, (3, 4), reference[3, 4] + 2.5), reference, 1e-2)
    assert (difference.kind, difference.index) == ("part", (3, 4))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("shape", [(1, 1000), (16, 1000), (2, 3), (1, 64, 7, 7)])
def test_healthy_float16_agrees_in_its_tails_and_near_zero(shape, seed):
    logits = noise(*shape, seed=seed) * 6
    rough = (logits + noise(*shape, seed=9) * 0.005).astype(np.float16)

    def softmax(x):
        powers = np.exp(x - x.max(1, keepdims=True))
        return powers / powers.sum(1, keepdims=True)

    assert judge("y", rough, logits, 1e-2).ok
    assert judge("y", softmax(rough), softmax(logits), 1e-2).ok
    assert judge("y", np.maximum(rough - 12, 0), np.maximum(logits - 12, 0), 1e-2).ok


def test_what_cancellation_leaves_of_a_zero_is_no_difference():
    assert judge("y", np.float32([[50, 1e-6]] * 20), np.float32([[50, 0]] * 20), 1e-4).ok


@pytest.mark.parametrize("mask", [-100, -1e4, -65504, -1e9, 1e9, -3e38, -np.inf])
@pytest.mark.parametrize("covered", [2, 60])
def test_a_shared_mask_hides_nothing(mask, covered):
    reference = changed(noise(64), np.s_[:covered], mask)
    value = changed(reference * np.float32(1.1), np.s_[:covered], mask)
    assert array_distance(value, reference) == pytest.approx(0.1, rel=1e-4)


def test_masks_that_are_added_rounded_or_clamped_are_still_shared():
    scores, mask = noise(8, 8), np.triu(np.ones((8, 8), "f"), 1)
    assert array_distance(scores * 1.1 - 1e4 * mask, scores - 1e4 * mask) == pytest.approx(0.1, rel=1e-3)
    assert judge("y", (scores - 1e4 * mask).astype(ml_dtypes.bfloat16), scores - 1e4 * mask, 0.1).ok
    assert judge("y", np.where(mask, -65504, scores).astype("f2"), np.where(mask, -3e38, scores), 1e-2).ok
    assert not judge("y", np.where(mask.T, -1e9, scores), np.where(mask, -1e9, scores), 0.5).ok


def test_large_numbers_are_not_taken_for_masks():
    assert array_distance(np.float32([-1005, 1]), np.float32([-1000, 1])) == pytest.approx(0.005)
    assert array_distance(np.float32([-1.005e6, -2.01e6]), np.float32([-1e6, -2e6])) == pytest.approx(0.005)
    assert array_distance(np.float32([-1.005e6, 1]), np.float32([-1e6, 1])) == pytest.approx(0.005)


@pytest.mark.parametrize("sign", [1, -1])
def test_an_overflow_on_one_side_is_no_mask(sign):
    finite, overflowed = sign * np.float16([300, 2, 500, 1]), sign * np.float16([np.inf, 2, np.inf, 1])
    assert judge("y", finite, overflowed, 1e-2).kind == judge("y", overflowed, finite, 1e-2).kind == "nonfinite"


def test_a_near_tie():
    scores = changed(changed(noise(100), 3, 5.0), 0, -np.inf)
    assert is_near_tie(changed(scores, 3, 5.01), scores, 1e-2)
    assert not is_near_tie(changed(scores, 3, 5.2), scores, 1e-2)
    assert not is_near_tie(np.arange(3), np.arange(3), 1e-2)


def test_the_default_tolerance_follows_the_coarsest_type():
    types = [np.dtype(name) for name in ("int8", "float64", "float16", "bfloat16")]
    assert [default_tolerance(types[:count]) for count in (1, 2, 3, 4)] == [1e-4, 1e-4, 1e-2, 1e-1]
