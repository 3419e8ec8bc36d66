"""A kernel's failure says which element, size or dtype is at fault, on every backend."""

import numpy as np
import pytest

import opstep
from opstep.runtime.errors import OpError
from opstep.runtime.ops.failures import CountMismatch, DivisionByZero, IndexOutOfRange, Size, SizeMismatch, WrongDtype
from tests.backends import BACKENDS
from tests.runtime.dialects.onnx.kernels.harness import one_op


def zeros(*shape):
    return np.zeros(shape, "f4")


def failure(kind, op_type, inputs, backend="numpy", **attrs):
    with pytest.raises(OpError) as raised:
        opstep.run(*one_op(op_type, inputs, **attrs), backend=backend)
    assert isinstance(raised.value.__cause__, kind)
    assert str(raised.value.__cause__) in str(raised.value)
    return raised.value.__cause__


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("op_type", "inputs", "attrs", "facts"),
    [
        ("Gather", [zeros(3, 5), [[0, 1], [7, 2]]], {"axis": 1}, (7, 5, 1, (1, 0))),
        ("Gather", [zeros(3, 5), -4], {}, (-4, 3, 0, ())),
        ("GatherND", [zeros(9, 5), [[6, 0], [6, 6]]], {}, (6, 5, 1, (1, 1))),
        ("ScatterElements", [zeros(4), [1, 4], zeros(2)], {}, (4, 4, 0, (1,))),
    ],
)
def test_an_index_out_of_range(op_type, inputs, attrs, facts, backend):
    found = failure(IndexOutOfRange, op_type, inputs, backend, **attrs)
    assert isinstance(found, IndexError)
    assert (found.index, found.bound, found.axis, found.element_in(np.shape(inputs[1]))) == facts


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_integer_division_by_zero(backend):
    found = failure(DivisionByZero, "Div", [[[1, 2, 3]], [1, 1, 0]], backend)
    assert isinstance(found, ValueError)
    assert (found.element_in((3,)), found.element_in((1, 3, 1)), found.element_in((4,))) == ((2,), (0, 2, 0), None)


@pytest.mark.parametrize(
    ("op_type", "shapes", "attrs", "axes"),
    [
        ("Add", [(4,), (2, 4, 3)], {}, {(0, 0), (1, 2)}),
        ("MatMul", [(3, 4), (3, 4)], {}, {(0, 1), (1, 0)}),
        ("MatMul", [(2, 3, 4), (5, 4, 6)], {}, {(0, 0), (1, 0)}),
        ("Gemm", [(3, 4), (3, 4)], {"transA": 1, "transB": 1}, {(0, 0), (1, 1)}),
        ("Concat", [(2, 3), (5, 3), (2, 4)], {"axis": 0}, {(0, 1), (2, 1)}),
        ("Conv", [(1, 4, 4, 4), (3, 3, 3, 3)], {}, {(0, 1), (1, 1)}),
        ("Conv", [(1, 2, 8, 2), (2, 2, 3, 3)], {}, {(0, 3)}),
        ("ConvTranspose", [(1, 4, 4, 4), (3, 3, 3, 3)], {}, {(0, 1), (1, 0)}),
        ("LayerNormalization", [(2, 6), (4,)], {}, {(0, 1), (1, 0)}),
        ("InstanceNormalization", [(2, 3, 4), (3,), (2,)], {}, {(0, 1), (2, 0)}),
        ("Split", [(2, 5)], {"axis": 1, "outputs": 2, "opset": 13}, {(0, 1)}),
    ],
)
def test_sizes_that_clash(op_type, shapes, attrs, axes):
    found = failure(SizeMismatch, op_type, [zeros(*shape) for shape in shapes], **attrs)
    assert set(found.axes_in(shapes)) == axes


def test_a_size_is_found_in_an_input_that_the_kernel_reshaped_and_is_never_guessed():
    assert SizeMismatch("", [Size((3, 1, 1), 0)]).axes_in([(2, 4, 3, 3), (3,)]) == [(1, 0)]
    assert SizeMismatch("", [Size((9, 3), 1)]).axes_in([(3, 3, 3), None]) == []


def test_a_reshape_that_does_not_fit():
    found = failure(CountMismatch, "Reshape", [zeros(2, 6), [0, 5, -1]])
    assert (found.count, found.target) == (12, (2, 5, -1))


def test_a_wrong_dtype():
    assert failure(WrongDtype, "Add", [zeros(2), [1, 2]]).dtypes == [np.float32, np.int64]
    assert failure(WrongDtype, "Gather", [zeros(2), zeros(1)]).dtypes == [np.float32]
