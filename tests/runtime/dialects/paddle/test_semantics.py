"""What Paddle's ops declare about themselves, held against what they did in the fixtures."""

import functools

import numpy as np
import pytest

import opstep
from opstep.runtime.errors import OpError
from opstep.runtime.ops.failures import IndexOutOfRange, SizeMismatch, WrongDtype
from opstep.runtime.ops.registry import built_in
from opstep.runtime.ops.semantics import semantics_of
from opstep.runtime.values.tensor import Tensor, tensors_in
from tests.runtime.dialects.paddle.models import EXPORTED, FIXTURES, cases


def as_value(value):
    return tuple(map(as_value, value)) if isinstance(value, list) else value


@functools.cache
def steps(name):
    """Each op that a fixture runs, with its semantics, its operands and its first result."""
    session, found = opstep.debug(FIXTURES / name, cases(FIXTURES / name)[0][0]), []
    while not session.done:
        op = session.ready[0]
        if op.blocks or op.slots is None:
            session.step()
            continue
        inputs = [as_value(session.scope.get(variable)) if variable else None for variable in op.inputs]
        assert session.step().reason != "error"
        if isinstance(result := session.scope.get(op.outputs[0]), Tensor):
            found.append((op, semantics_of(op), semantics_of(op).operands(op, inputs), result))
    return found


def declaring(trait):
    found = [step for name in EXPORTED for step in steps(name) if getattr(step[1], trait)]
    assert {op.domain for op, *_ in found} >= {"paddle", "pd_op"}
    return found


def test_a_result_has_the_size_of_the_axis_that_it_is_said_to_come_from():
    for op, semantics, operands, result in declaring("source_axis"):
        for axis, size in enumerate(result.shape):
            if source := semantics.source_axis(operands, axis):
                assert operands.inputs[source[0]].shape[source[1]] == size, (op, axis)


def test_an_elementwise_op_pairs_each_element_with_one_of_each_operand():
    for op, _, operands, result in declaring("elementwise"):
        for position, value in enumerate(operands.inputs):
            if isinstance(value, Tensor) and value.size > 1:
                last = operands.broadcast_index(position, [size - 1 for size in result.shape])
                assert last == tuple(size - 1 for size in value.shape), op


def test_a_copy_holds_only_elements_of_its_data():
    for op, _, operands, result in declaring("copies"):
        given = [t.numpy().ravel() for at in operands.positions("data") for t in tensors_in(operands.inputs[at])]
        padding = [0] if op.attrs.get("padding_idx", -1) != -1 else []
        assert np.isin(result.numpy(), np.concatenate([*given, padding])).all(), op


def test_a_reshape_gives_the_sizes_that_it_asks_for():
    for op, _, operands, result in declaring("reshapes"):
        np.testing.assert_array_equal(result.numpy().ravel(), operands.array("data").ravel())
        if sizes := operands.numbers("sizes"):
            assert all(wanted in (0, -1, size) for wanted, size in zip(sizes, result.shape, strict=True)), op


def test_a_slice_has_its_bounds():
    for op, _, operands, _ in declaring("slices"):
        assert len(operands.numbers("starts")) == len(operands.numbers("ends")) == len(operands.numbers("axes")), op


def test_a_fill_has_its_value():
    for op, _, operands, result in declaring("fills"):
        if (op.domain, op.type) != ("paddle", "assign_value"):  # It has an attribute for each dtype.
            assert np.allclose(result.numpy().ravel(), operands.array("value").ravel()), op


def test_a_sum_accumulates_its_result():
    sums = [step for step in declaring("accumulates") if step[0].type in ("sum", "reduce_sum")]
    assert sums
    for _, semantics, operands, result in sums:
        held = semantics.accumulates(operands, result.numpy())
        np.testing.assert_allclose(held.ravel(), result.numpy().ravel(), atol=1e-5)


def test_every_op_that_holds_sums_can_give_them():
    for op, semantics, operands, result in declaring("accumulates"):
        held = semantics.accumulates(operands, result.numpy())
        assert held.dtype == np.float64, op
        if op.type == "pool2d" and op.attrs["pooling_type"] == "avg":
            counts = held[held != 0] / result.numpy()[held != 0]
            np.testing.assert_allclose(counts, counts.round().clip(1), rtol=1e-3, err_msg=str(op))


def test_a_cast_can_be_given_another_target():
    for op, semantics, _, result in declaring("casts"):
        assert semantics.result_dtype(op) == result.dtype
        assert semantics.result_dtype(semantics.with_result_dtype(op, np.dtype("float16"))) == np.float16


@pytest.mark.parametrize(("name", "op_type"), [("legacy/general", "elementwise_div"), ("pir/general", "divide")])
def test_a_division_has_a_pole_and_a_divisor(name, op_type):
    op, semantics, operands, _ = next(step for step in steps(name) if step[0].type == op_type)
    assert (semantics.pole, semantics.divides, op.inputs[operands.position("divisor")]) == (True, True, "y")


@pytest.mark.parametrize("bad", [-1, 20])
@pytest.mark.parametrize("name", ["legacy/encoder", "pir/encoder"])
def test_a_bad_id_fails_with_its_facts(name, bad):
    feed = {key: value.numpy().copy() for key, value in cases(FIXTURES / name)[0][0].items()}
    feed["ids"][1, 2] = bad
    with pytest.raises(OpError) as caught:
        opstep.run(FIXTURES / name, feed)
    failure = caught.value.__cause__
    assert isinstance(failure, IndexOutOfRange)
    assert (failure.index, failure.bound, failure.element_in((2, 5))) == (bad, 20, (1, 2))


@pytest.mark.parametrize(("value", "kind"), [(np.ones(4), WrongDtype), (np.ones(5, "f"), SizeMismatch)])
@pytest.mark.parametrize(("domain", "op_type"), [("paddle", "elementwise_add"), ("pd_op", "add"), ("pd_op", "add_")])
def test_operands_that_do_not_fit_fail_by_kind(domain, op_type, value, kind):
    with pytest.raises(kind):
        built_in(domain, op_type, 0).function(np.ones((2, 4), "f"), value)
