"""Where ONNX Runtime is no guide: answers worked out from the standard, and the wording of errors."""

import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import opstep
from tests.backends import BACKENDS, STAND_IN, STAND_IN_MPS, Recording
from tests.runtime.dialects.onnx.kernels.harness import assert_matches, one_op, run_onnxruntime, run_op
from tests.stand_in import transfers

NAN, INF, HUGE = np.nan, np.inf, 2**20
on_every_backend = pytest.mark.parametrize("backend", BACKENDS, ids=str)


def f32(*values):
    return np.array(values, np.float32)


def i64(*values):
    return np.array(values, np.int64)


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def fnuz(*values):
    return np.array(values, ml_dtypes.float8_e4m3fnuz)


ANSWERS = [
    ("Div", [i64(-11, 11, -12, 7), i64(3, -3, 3, 2)], {}, i64(-3, -3, -4, 3)),
    ("Pow", [i64(3, 2, -1), i64(39, -1, -3)], {}, i64(3**39, 0, -1)),
    ("Pow", [f32(3), ones(1, 1) * 2], {}, f32([9])),
    ("Pow", [f32(2, 3).astype("f2"), f32(10.001)], {}, (np.array([2, 3]) ** 10.001).astype("f2")),
    ("Sign", [f32(NAN, -2).astype("f2")], {}, f32(NAN, -1).astype("f2")),
    ("Sigmoid", [f32(-200, 200, NAN)], {}, f32(0, 1, NAN)),
    ("Softplus", [f32(-200, 200, INF)], {}, f32(0, 200, INF)),
    ("Relu", [f32(NAN, -INF, INF)], {}, f32(NAN, 0, INF)),
    ("Clip", [f32(0, 5), np.float32(3), np.float32(1)], {}, f32(1, 1)),
    ("ReduceMax", [f32(1, NAN, 2)], {}, f32(NAN)),
    ("ReduceMin", [ones(0, 2, dtype="int32"), i64(0)], {"keepdims": 0}, np.full(2, 2**31 - 1, "int32")),
    ("ReduceMean", [ones(0)], {}, f32(NAN)),
    ("ReduceMean", [np.full(4, 2**31 - 1, "int32")], {}, np.array([2**31 - 1], "int32")),
    ("ReduceLogSumExp", [f32([-INF, -INF], [1000, 1000]), i64(1)], {"keepdims": 0}, f32(-INF, 1000 + np.log(2))),
    ("ReduceLogSumExp", [i64(8, 5)], {"noop_with_empty_axes": 1}, i64(8, 5)),
    ("ReduceSum", [ones(4096, dtype="bfloat16")], {}, f32(4096).astype("bfloat16")),
    ("CumSum", [ones(4096, dtype="f2"), np.int64(0)], {}, np.arange(1, 4097).astype("f2")),
    ("Slice", [f32(0, 1, 2), i64(-9), i64(-99), i64(0), i64(-1)], {}, f32(0)),
    ("Slice", [f32(0, 1, 2), i64(-1), i64(2**63 - 1), i64(0), i64(-1)], {}, f32()),
    ("Concat", [ones(0, 5), ones(2, 3)], {"axis": 0}, ones(2, 3)),
    ("NonZero", [np.float32(1)], {}, np.zeros((0, 1), np.int64)),
    ("Pad", [f32(0, 1, 2), i64(5, 1)], {"mode": "reflect"}, f32(1, 0, 1, 2, 1, 0, 1, 2, 1)),
    ("Pad", [f32(1, 2), i64(3, -4)], {}, f32(0)),
    ("OneHot", [i64(-1), np.int64(2), f32(0, 1)], {"opset": 9}, f32([0, 0])),
    ("OneHot", [i64(-1), np.int64(2), f32(0, 1)], {"opset": 11}, f32([0, 1])),
    ("Dropout", [f32(3)], {"opset": 7, "ratio": 0.9, "outputs": 2}, [f32(3), f32(1)]),
    ("Dropout", [f32(3)], {"opset": 10, "ratio": 0.9, "outputs": 2}, [f32(3), np.array([True])]),
    ("Cast", [f32(INF, 1e6)], {"to": 18, "opset": 23}, fnuz(NAN, 240)),
    ("Cast", [f32(INF, 1e6)], {"to": 18, "opset": 24}, fnuz(240, 240)),
    ("Cast", [i64(200, -9)], {"to": 22}, np.array([-8, 7], ml_dtypes.int4)),
    ("Cast", [f32(0.1, 3, -INF, NAN)], {"to": 8}, np.array(["0.1", "3", "-INF", "NaN"], object)),
    ("Cast", [np.array([str(-(2**62) - 1), "100.5"])], {"to": 7}, i64(-(2**62) - 1, 100)),
    ("Gather", [np.array(["a", "b"]), np.int64(-1)], {}, np.array("b", object)),
    ("DynamicQuantizeLinear", [f32(0, 0)], {"outputs": 3}, [np.zeros(2, "u1"), np.array(1, "f4"), np.array(0, "u1")]),
    ("SplitToSequence", [f32(1, 2, 3), np.int64(2)], {}, [f32(1, 2), f32(3)]),
    ("RegexFullMatch", [np.array(["a" * 60 + "!", "aa"])], {"pattern": r"(\pL+)+"}, np.array([False, True])),
]

ERRORS = [
    ("Add", [f32(1), np.ones(1)], {}, "operands must have the same dtype, got float32 and float64"),
    ("Add", [ones(1, dtype="f2"), f32(1)], {}, "operands must have the same dtype, got float16 and float32"),
    ("Concat", [f32(1), f32(1), i64(1)], {"axis": 0}, "operands must have the same dtype, got float32 and int64"),
    ("Sqrt", [i64(4)], {}, 'the input "X" must hold floats, got int64'),
    ("Gather", [f32(1), f32(0)], {}, 'the input "indices" must hold integers, got float32'),
    ("SequenceAt", [f32(1), np.int64(0)], {}, 'the input "input_sequence" must not be a tensor'),
    ("Add", [f32(1)], {}, "the number of inputs must be at least 2, got 1"),
    ("Relu", [f32(1)], {"slope": 2}, 'the attribute "slope" is not implemented'),
    ("Pad", [f32(1), i64(1, 1)], {"mode": "mirror"}, "mode='mirror' is not implemented"),
    ("Mul", [ones(2, 3), ones(4)], {}, "shapes must broadcast, but axis -1 has sizes 3 and 4"),
    ("Div", [ones(99, dtype="i8"), np.arange(99) - 7], {}, "the divisor is 0 at [7]"),
    (
        "Gather",
        [ones(2, 5), i64([0, 1], [5, 9])],
        {"axis": 1},
        "index 5 at [1, 0] of the indices is out of range for axis 1, of size 5",
    ),
    ("Gather", [ones(2), np.int64(-3)], {}, "index -3 is out of range for axis 0, of size 2"),
    ("Gather", [ones(2), i64(0, -(2**63))], {}, "at [1] of the indices is out of range"),
    ("GatherElements", [ones(2), i64(0, 2)], {}, "index 2 at [1] of the indices"),
    ("GatherND", [ones(2, 3), i64([0, 1], [1, 3])], {}, "index 3 at [1, 1] of the indices is out of range for axis 1"),
    ("ScatterND", [ones(2), i64([-3]), f32(1)], {}, "index -3 at [0, 0] of the indices"),
    ("ScatterND", [ones(2, 2), i64([0]), f32(1)], {}, "the updates must have shape [1,2], got [1]"),
    ("ScatterElements", [ones(2), i64(2), f32(1)], {}, "index 2 at [0] of the indices"),
    ("Compress", [ones(1), np.array([True, True])], {}, "past the 1 of axis 0"),
    ("ReverseSequence", [ones(2, 1), i64(3)], {}, "needs 1 lengths between 0 and 2"),
    ("TopK", [ones(2), i64(3)], {"outputs": 2}, "k must be between 0 and 2"),
    ("Reshape", [ones(2, 3), i64(4, -1)], {}, "6 elements do not fill the shape [4, -1]"),
    ("Reshape", [ones(2, 3), i64(-2, 3)], {}, "may have one -1"),
    ("Reshape", [ones(2), i64(2, 0)], {}, "copies the size of an axis that rank 1 does not have"),
    ("Slice", [ones(2), i64(0), i64(1, 1)], {}, "must be as long, got [0], [1, 1], [0], [1]"),
    ("Slice", [ones(2), i64(0), i64(1), i64(0), i64(0)], {}, "steps must not be 0, got [0]"),
    ("Squeeze", [ones(2), i64(0)], {}, "axis 0 must have size 1"),
    ("Transpose", [ones(2, 2)], {"perm": [0, 0]}, "perm must name each of the 2 axes once"),
    ("Concat", [ones(1, 2), ones(1, 3)], {"axis": 0}, "shapes must agree on every axis but 0"),
    ("Split", [ones(3), i64(1, 1)], {"outputs": 2}, "the sizes must add up to 3"),
    ("ReduceSum", [ones(3), i64(1)], {}, "axis 1 is out of range for rank 1"),
    ("Range", [np.int64(0), np.int64(1), np.int64(0)], {}, "there is no finite range"),
    ("Cast", [np.array(["ten"])], {"to": 1}, "'ten' is not a number"),
    ("Cast", [f32(1)], {"to": 99}, "99 is not the number of an element type"),
    ("RegexFullMatch", [np.array(["a"])], {"pattern": "(?=a)"}, "is not valid RE2"),
    ("DequantizeLinear", [ones(2, 3, dtype="i1"), ones(2)], {}, "must have shape [3], got [2]"),
    (
        "DequantizePacked",
        [ones(17, dtype="u1")],
        {"opset": 29, "format": "gguf:q4_0", "shape": [32]},
        "needs uint8[18]",
    ),
    *[
        (op_type, inputs, attrs, "the limit is the free memory")
        for op_type, inputs, attrs in [
            ("Expand", [ones(1), i64(HUGE, HUGE)], {}),
            ("Tile", [ones(1, 1), i64(HUGE, HUGE)], {}),
            ("ConstantOfShape", [i64(HUGE, HUGE)], {}),
            ("Range", [np.int64(0), np.int64(HUGE**2), np.int64(1)], {}),
            ("Add", [ones(HUGE, 1), ones(HUGE)], {}),
            ("Where", [ones(HUGE, 1, dtype=bool), ones(HUGE), ones()], {}),
            ("Pad", [ones(1, 1), i64(0, 0, HUGE, HUGE)], {}),
            ("Gather", [ones(1, HUGE), np.zeros(HUGE, "i4")], {}),
            ("OneHot", [i64(0), np.int64(HUGE**2), f32(0, 1)], {}),
            ("RandomNormal", [], {"shape": [HUGE, HUGE]}),
        ]
    ],
]


@on_every_backend
@pytest.mark.parametrize(("op_type", "inputs", "options", "expected"), ANSWERS, ids=[row[0] for row in ANSWERS])
def test_answer(op_type, inputs, options, expected, backend):
    assert_matches(run_op(op_type, *inputs, backend=backend, **options), expected)


@on_every_backend
@pytest.mark.parametrize(("op_type", "inputs", "options", "words"), ERRORS, ids=[row[0] for row in ERRORS])
def test_error(op_type, inputs, options, words, backend):
    with pytest.raises(opstep.Error) as caught:
        run_op(op_type, *inputs, backend=backend, **options)
    assert words in str(caught.value)


@on_every_backend
@pytest.mark.parametrize(
    ("op_type", "reference"), [("Sigmoid", torch.sigmoid), ("Exp", torch.exp), ("Mish", torch.nn.functional.mish)]
)
def test_bfloat16_is_rounded_once(op_type, reference, backend):
    x = np.linspace(-6, 6, 97).astype("bfloat16")
    expected = reference(torch.from_numpy(x.astype("f8"))).numpy().astype("bfloat16")
    assert_matches(run_op(op_type, x, opset=22, backend=backend), expected, tolerance=0)


@on_every_backend
def test_outputs_that_have_their_own_type_are_not_rounded(backend):
    x = f32([1, 2, 4]).astype("f2")
    y, mean, _ = run_op("LayerNormalization", x, ones(3, dtype="f2"), outputs=3, backend=backend)
    assert y.dtype == np.float16
    assert_matches(mean, f32([7 / 3]))


def test_checking_indices_reads_one_byte_from_the_device():
    transfers.clear()
    y = run_op("Gather", ones(9, 4), np.zeros(500, np.int64), backend=STAND_IN)
    assert transfers.downloads == [1, y.nbytes]


def test_an_op_that_needs_float64_says_where_it_ran():
    recording = Recording(STAND_IN_MPS)
    assert_matches(run_op("Cast", f32(0.5), to=11, backend=recording), np.array([0.5]))
    ((_, note),) = recording.fallbacks
    assert note.startswith("ran on the host") and "float64" in note


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "re2", None)
    with pytest.raises(opstep.Error, match=r"needs re2.*opstep\[ops\]"):
        run_op("RegexFullMatch", np.array(["a"]), pattern="a")


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
@pytest.mark.parametrize("exponent", [np.float32(0.5), np.float64([0.5]), np.float32([[0.5], [-0.5], [1], [-1]])])
def test_a_power_of_a_half_is_not_a_square_root(exponent, backend):
    x = np.float32([-np.inf, -0.0, -1, 4, np.inf, np.nan])
    inputs = [x, np.broadcast_arrays(exponent, x)[0].copy()]
    (expected,) = run_onnxruntime(*one_op("Pow", inputs))
    got = run_op("Pow", x, exponent, backend=backend)
    assert_matches(got, expected)
    assert got.flat[0] == np.inf and not np.signbit(got.flat[1])
