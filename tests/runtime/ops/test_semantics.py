"""What ops declare must be true of what their kernels do."""

import numpy as np
import pytest

import opstep
from opstep.runtime.ir.program import Op, Slots
from opstep.runtime.ops import user_kernels
from opstep.runtime.ops.declarations import ELEMENTWISE, NEUTRAL, Semantics
from opstep.runtime.ops.semantics import semantics_of
from opstep.runtime.values.tensor import wrap
from tests.runtime.dialects.onnx.kernels import general_cases, nn_cases
from tests.runtime.dialects.onnx.kernels.harness import assert_matches, one_op, run_op


def observed(model, feed):
    """The semantics and operands of a model's one op, and its result."""
    program = opstep.load(model)
    op = program.op("op")
    semantics = semantics_of(op)
    operands = semantics.operands(op, [wrap(feed[name]) if name else None for name in op.inputs])
    return semantics, operands, next(iter(opstep.run(program, feed).values()))


def random_models(op_type):
    for seed in range(6):
        if op_type in general_cases.GENERATORS:
            draw = general_cases.Draw(op_type, seed)
            inputs, attrs = general_cases.GENERATORS[op_type](draw)
            yield one_op(op_type, inputs, opset=draw.opset, **attrs)
        else:
            case = nn_cases.GENERATORS[op_type](nn_cases.Draw(seed), op_type)
            yield one_op(op_type, case.inputs, opset=case.opset, outputs=case.outputs, **case.attrs)


def check_elementwise(model, operands, result):
    index = tuple(size // 2 for size in result.shape)
    lone = {
        name: np.asarray(value.numpy()[operands.broadcast_index(position, index)])
        for position, (name, value) in enumerate(zip(operands.op.inputs, operands.inputs, strict=True))
        if name
    }
    for given in model.graph.input:
        given.type.tensor_type.ClearField("shape")
    assert_matches(opstep.run(model, lone)["y0"], np.asarray(result[index]))


@pytest.mark.parametrize("op_type", sorted({*general_cases.GENERATORS, *nn_cases.GENERATORS}))
def test_declarations_hold_on_random_models(op_type):
    for model, feed in random_models(op_type):
        semantics, operands, result = observed(model, feed)
        if not isinstance(result, np.ndarray) or not result.size:
            continue
        data = operands.array("data")
        if semantics.elementwise:
            check_elementwise(model, operands, result)
        if semantics.rearranges:
            np.testing.assert_array_equal(np.sort(result, None), np.sort(data, None))
        if semantics.reshapes:
            np.testing.assert_array_equal(result.ravel(), data.ravel())
        if semantics.copies and data.size:
            assert np.isin(result[result == result], data).all()
        if semantics.softmax:
            shares = result.astype("f8") if op_type == "Softmax" else np.exp(result.astype("f8"))
            np.testing.assert_allclose(shares.sum(semantics.axes(operands)), 1, rtol=1e-2)
        if semantics.accumulates:
            with np.errstate(all="ignore"):
                assert semantics.accumulates(operands, result).dtype == np.float64
        for axis, size in enumerate(result.shape if semantics.source_axis else ()):
            if source := semantics.source_axis(operands, axis):
                assert operands.inputs[source[0]].shape[source[1]] == size


NINES = np.full((1, 2, 4, 6), 9, "f4")
SIGNS = np.resize(np.array([103, 97], "f4"), (1, 2, 4, 6))


@pytest.mark.parametrize(
    ("op_type", "inputs", "attrs", "largest"),
    [
        ("GlobalAveragePool", [NINES], {}, 9 * 24),
        ("AveragePool", [NINES], {"kernel_shape": [2, 3], "count_include_pad": 1}, 9 * 6),
        ("ReduceMean", [NINES, np.array([-1, 1])], {}, 9 * 12),
        ("ReduceMean", [NINES], {"opset": 13, "axes": [2]}, 9 * 4),
        ("ReduceMean", [NINES], {"noop_with_empty_axes": 1}, 9),
        ("ReduceL2", [NINES], {}, 81 * 48),
        ("LayerNormalization", [SIGNS, np.ones(6, "f4")], {}, 9 * 6),
        ("RMSNormalization", [NINES, np.ones(6, "f4")], {"opset": 23, "axis": 2}, 81 * 24),
        ("InstanceNormalization", [SIGNS, np.ones(2, "f4"), np.ones(2, "f4")], {}, 9 * 24),
        ("GroupNormalization", [SIGNS, np.ones(2, "f4"), np.ones(2, "f4")], {"num_groups": 1}, 9 * 48),
        ("MatMul", [NINES, np.ones((6, 2), "f4")], {}, 9 * 6),
    ],
)
def test_the_sum_that_a_kernel_holds(op_type, inputs, attrs, largest):
    semantics, operands, result = observed(*one_op(op_type, inputs, **attrs))
    assert semantics.accumulates(operands, result).max() == largest


def test_a_role_is_found_in_an_input_an_attribute_or_a_default():
    x = np.zeros((4, 5), "f4")
    for model in (one_op("Slice", [x, [1], [9], [1]]), one_op("Slice", [x], opset=9, starts=[1], ends=[9], axes=[1])):
        semantics, operands, _ = observed(*model)
        assert semantics.slices
        assert (operands.numbers("ends"), operands.number("axes"), operands.numbers("steps")) == ([9], 1, None)
    assert observed(*one_op("Slice", [x, [1], [9]]))[1].steering() == {1, 2}
    for opset, axes in [(11, (1, 2)), (13, (2,))]:
        semantics, operands, _ = observed(*one_op("Softmax", [x[None]], opset=opset))
        assert semantics.axes(operands) == axes


def test_a_role_is_found_in_the_first_slot_that_is_filled():
    semantics = Semantics(roles={"data": "X", "sizes": ("Whole", "Each", "shape")})
    slots = Slots(("Each", "Each", "Whole", "X"), ("Out",))
    op = Op("op", "reshape", ("a", "b", "", "x"), ("y",), {"shape": (7,)}, slots=slots)
    operands = semantics.operands(op, [wrap(np.array([2])), wrap(np.array(3)), None, wrap(np.zeros(6))])
    assert (operands.numbers("sizes"), operands.position("data"), operands.steering()) == ([2, 3], 3, {0, 1})
    assert semantics.operands(op).numbers("sizes") is None  # The attribute does not count, and the tensors are unknown.


def test_an_operand_may_line_up_from_an_axis():
    op = Op("op", "add", ("x", "y"), ("z",), {"axis": 1})
    inputs = [wrap(np.zeros((2, 3, 4))), wrap(np.zeros((3, 1, 1)))]
    operands = ELEMENTWISE.but(roles={"broadcast_axis": "axis"}).operands(op, inputs)
    assert operands.broadcast_index(0, (1, 2, 3)) == (1, 2, 3)
    inputs[1] = wrap(np.zeros(3))
    assert operands.broadcast_index(1, (1, 2, 3)) == (2,)


def test_an_op_without_a_kernel_can_declare_too():
    assert semantics_of(Op("op", "MeanVarianceNormalization", ("x",), ("y",), version=13)).normalizes
    assert semantics_of(Op("op", "Mystery", ("x",), ("y",), domain="acme")) is NEUTRAL


def test_a_users_kernel_makes_an_op_neutral(monkeypatch):
    op = Op("op", "Log", ("x",), ("y",), version=13)
    assert semantics_of(op).pole
    assert semantics_of(op, user_kernels.from_user(np.sqrt)) is NEUTRAL
    monkeypatch.setattr(user_kernels, "_current", {})
    opstep.kernel("Log")(lambda x: x)
    assert semantics_of(op) is NEUTRAL
    assert run_op("Log", np.zeros(1, "f4")) == 0
