"""Detectors as a user meets them. `test_fixtures.py` holds their numbers against Paddle's."""

import numpy as np
import pytest

import opstep
from tests.runtime.dialects.paddle.agreement import finished
from tests.runtime.dialects.paddle.models import DETECTORS, FIXTURES, cases
from tests.runtime.dialects.paddle.writing import legacy_model

IMAGES = np.ones((2, 1, 4, 4), np.float32)
REGIONS = np.array([[0, 0, 2, 2], [1, 1, 3, 3], [0, 1, 2, 3]], np.float32)


def one_op(folder, op_type, feed, outputs="y", **attributes):
    """A session on one op, whose input slots are the names of the feeds."""
    ops = [(op_type, {name: name for name in feed}, outputs, attributes)]
    return opstep.debug(legacy_model(folder, feed, ops), feed)


@pytest.mark.parametrize("name", DETECTORS)
def test_float64_keeps_the_same_boxes(name):
    feed, expected = cases(FIXTURES / name)[0]
    session = finished(FIXTURES / name, feed, precision="float64")
    rows, indices, counts = list(session.outputs.items())[:3]
    assert rows[1].dtype == np.float64
    assert counts[1].min() > 0
    np.testing.assert_array_equal(indices[1], expected[indices[0]])
    np.testing.assert_allclose(rows[1], expected[rows[0]], atol=1e-4)


@pytest.mark.parametrize("name", DETECTORS)
def test_float16_gives_detections_in_float16(name):
    session = finished(FIXTURES / name, cases(FIXTURES / name)[0][0], precision="float16")
    rows, indices, counts = list(session.outputs.values())[:3]
    assert (rows.dtype, indices.dtype, rows.shape) == (np.float16, np.int32, (counts.sum(), 6))


@pytest.mark.parametrize("name", DETECTORS)
def test_a_healthy_detector_has_no_culprit(name):
    assert opstep.diagnose(FIXTURES / name, cases(FIXTURES / name)[0][0]).culprit is None


def test_equal_scores_keep_their_order(tmp_path):
    """Here Paddle's own order depends on the C++ library that it was built with."""
    scores = np.array([[1, 2, 1, 2, 1]], np.float32)
    session = one_op(tmp_path, "top_k_v2", {"X": scores}, {"Out": "values", "Indices": "y"}, k=3)
    session.cont()
    assert session.outputs["y"].tolist() == [[1, 3, 0]]
    boxes = np.arange(20, dtype=np.float32).reshape(1, 5, 4)
    settings = {"score_threshold": 0.0, "nms_top_k": -1, "keep_top_k": 3, "background_label": -1}
    session = one_op(tmp_path, "matrix_nms", {"BBoxes": boxes, "Scores": scores[None]}, {"Index": "y"}, **settings)
    session.cont()
    assert session.outputs["y"].ravel().tolist() == [1, 3, 0]


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"ROIs": REGIONS}, "needs to know the image of each region"),
        ({"ROIs": REGIONS, "RoisNum": np.array([1, 1], np.int32)}, "[1, 1], must add up to the 3 regions"),
        ({"ROIs": opstep.Tensor(REGIONS, [[0, 3]])}, "the regions are of 1 images, but the batch has 2"),
        ({"ROIs": opstep.Tensor(REGIONS * 1e9, [[0, 1, 3]])}, "the limit is the free memory"),
        ({"ROIs": opstep.Tensor(REGIONS * np.nan, [[0, 1, 3]])}, "region 0 is not"),
    ],
)
def test_regions_that_cannot_be_read_stop_the_run(feed, message, tmp_path):
    stop = one_op(tmp_path, "roi_align", {"X": IMAGES, **feed}).cont()
    assert stop.reason == "error"
    assert message in stop.message


@pytest.mark.parametrize(
    ("op_type", "feed", "attributes"),
    [
        ("roi_align", {"ROIs": REGIONS, "RoisNum": np.array([1, 2], np.int32)}, {"sampling_ratio": 2**31 - 1}),
        ("pool2d", {}, {"pooling_type": "avg", "ksize": [2, 2], "paddings": [2**31 - 1] * 2}),
        ("pool2d", {}, {"pooling_type": "max", "ksize": [3, 3], "strides": [2**31 - 1] * 2, "ceil_mode": True}),
    ],
)
def test_a_damaged_size_is_refused_before_anything_is_allocated(op_type, feed, attributes, tmp_path):
    stop = one_op(tmp_path, op_type, {"X": IMAGES, **feed}, **attributes).cont()
    assert stop.reason == "error" and "the limit is the free memory" in stop.message


def test_no_regions_give_no_rows(tmp_path):
    session = one_op(tmp_path, "roi_align", {"X": IMAGES, "ROIs": REGIONS[:0], "RoisNum": np.zeros(2, np.int32)})
    session.cont()
    assert session.outputs["y"].shape == (0, 1, 1, 1)


@pytest.mark.parametrize(
    ("boxes", "message"),
    [((1, 3, 8), "suppressing polygons is not implemented"), ((1, 4, 4), "got [1,4,4] and [1,2,3]")],
)
def test_boxes_that_do_not_fit_their_scores_stop_the_run(boxes, message, tmp_path):
    feed = {"BBoxes": np.ones(boxes, np.float32), "Scores": np.ones((1, 2, 3), np.float32)}
    stop = one_op(tmp_path, "multiclass_nms3", feed, score_threshold=0.0, nms_top_k=-1, keep_top_k=-1).cont()
    assert stop.reason == "error"
    assert message in stop.message
