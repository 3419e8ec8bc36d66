"""Every op that adds up many numbers, against float64, on views and on data far from zero.

Noise around zero hides a running sum's loss of digits, because its errors cancel and its sums stay small.
"""

import numpy as np
import pytest
from onnx import helper

import opstep
from tests.backends import BACKENDS
from tests.runtime.dialects.onnx.kernels.harness import one_op, run_op

SHAPE = (2, 3, 160, 192)
GAIN, SHIFT, ROW = np.ones(3), np.zeros(3), np.ones(SHAPE[2:])

CASES = [
    *(
        (op_type, [np.array(axes)], {})
        for op_type in ("ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSumExp")
        for axes in ([2, 3], [0, 2, 3], [2])
    ),
    ("ReduceLogSum", [np.array([0, 2, 3])], {}),
    ("GlobalAveragePool", [], {}),
    ("GlobalLpPool", [], {}),
    ("AveragePool", [], {"kernel_shape": SHAPE[2:]}),
    ("LpPool", [], {"kernel_shape": [150, 190], "p": 1}),
    ("InstanceNormalization", [GAIN, SHIFT], {}),
    ("GroupNormalization", [GAIN, SHIFT], {"num_groups": 3}),
    ("BatchNormalization", [GAIN, SHIFT, SHIFT, GAIN], {"training_mode": 1, "outputs": 3}),
    ("LayerNormalization", [ROW], {"axis": 2}),
    ("RMSNormalization", [ROW], {"axis": 2, "opset": 23}),
    ("MeanVarianceNormalization", [], {}),
    ("Softmax", [], {"axis": 2, "opset": 11}),
    ("LogSoftmax", [], {"axis": 2, "opset": 11}),
    ("Einsum", [], {"equation": "nchw->c"}),
    ("Einsum", [], {"equation": "...hw->w"}),
    ("Einsum", [GAIN], {"equation": "nchw,c->nc"}),
]
ON_A_LONG_AXIS = [
    ("Softmax", [], {"axis": 0}),
    ("LogSoftmax", [], {"axis": 0}),
    ("LpNormalization", [], {"axis": 0}),
    ("CumSum", [np.array(0)], {}),
    ("CumSum", [np.array(0)], {"reverse": 1, "exclusive": 1}),
]


def page(shape):
    """A scan: white, with a little ink."""
    return np.where(np.random.default_rng(0).random(shape) < 0.05, 20, 245).astype("f4") / 255


def through_a_view(op_type, x, others, attrs, order, backend):
    """Feed `x` stored in another order of axes, so that the op reads a transposed view."""
    model, feed = one_op(op_type, [x, *(v.astype(x.dtype) if v.dtype.kind == "f" else v for v in others)], **attrs)
    model.graph.node.insert(0, helper.make_node("Transpose", ["stored"], ["x0"], perm=np.argsort(order).tolist()))
    model.graph.input[0].name = "stored"
    model.graph.input[0].type.tensor_type.ClearField("shape")
    feed["stored"] = np.ascontiguousarray(feed.pop("x0").transpose(order))
    return opstep.run(model, feed, backend=backend)["y0"]


def check(op_type, x, others, attrs, orders, backend):
    exact = through_a_view(op_type, x.astype("f8"), others, attrs, orders[0], "numpy")
    for order in orders:
        got = through_a_view(op_type, x, others, attrs, order, backend)
        assert got.dtype == np.float32
        assert np.abs(got - exact).max() < 2e-6 * np.abs(exact).max(), order


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
@pytest.mark.parametrize(("op_type", "others", "attrs"), CASES)
def test_sums_over_an_image(op_type, others, attrs, backend):
    for x in (page(SHAPE), page((1, *SHAPE[1:]))):
        check(op_type, x, others, attrs, [(0, 1, 2, 3), (0, 2, 3, 1)], backend)


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
@pytest.mark.parametrize(("op_type", "others", "attrs"), ON_A_LONG_AXIS)
def test_sums_along_one_long_axis(op_type, others, attrs, backend):
    check(op_type, page((40_000, 3)), others, attrs, [(0, 1), (1, 0)], backend)


def test_an_einsum_of_three_operands():
    # On torch this is a matrix product, with the rounding of its BLAS.
    check("Einsum", page(SHAPE), [ROW, GAIN], {"equation": "nchw,hw,c->nc"}, [(0, 1, 2, 3), (0, 2, 3, 1)], "numpy")


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
@pytest.mark.parametrize("columns", [(), (1,), (4,)])
def test_a_product_with_a_long_inner_dimension(columns, backend):
    check("MatMul", page((3, 40_000)), [np.ones((40_000, *columns))], {}, [(0, 1), (1, 0)], backend)


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
@pytest.mark.parametrize("op_type", ["InstanceNormalization", "MeanVarianceNormalization"])
def test_a_small_variance_survives_a_large_mean(op_type, backend):
    signs = np.resize(np.float32([1, -1]), (1, 3, 8, 8))
    others = [np.ones(3, "f4"), np.zeros(3, "f4")] if op_type == "InstanceNormalization" else []
    np.testing.assert_allclose(run_op(op_type, signs + 20_000, *others, backend=backend), signs, rtol=1e-4)
