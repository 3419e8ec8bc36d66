"""Each path that is written out by hand for speed gives what the plain one does."""

import numpy as np
import pytest

import opstep
from opstep.runtime.backends import get_backend
from opstep.runtime.execution import executor
from opstep.runtime.execution.launch import first_state, prepare
from opstep.runtime.execution.state import RESUME, Setup
from opstep.runtime.values.layouts import LAYOUTS
from opstep.runtime.values.ref import Ref, pinned
from opstep.runtime.values.tensor import Tensor, deferred, describe, host_operands, laid_out, to_python, wrap
from tests.programs import counter, diamond, nested

ARRAY = np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4)
VALUES = [
    wrap(ARRAY),
    wrap(np.array(7)),
    Tensor(["a", "b"]),
    deferred(ARRAY.dtype, ARRAY.shape, lambda: ARRAY),
    *(laid_out(wrap(ARRAY), layout) for layout in LAYOUTS),
    (wrap(ARRAY), wrap(ARRAY[0])),
    {"key": 1.0},
    None,
]


def _no_recall(refs):
    raise AssertionError("every value that a step reads is still live")


def _facts(ref):
    return ref.name, ref.key, ref.dtype, ref.shape, ref.place


@pytest.mark.parametrize("fifo", [False, True])
@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.parametrize("example", [diamond, nested, lambda: counter(3)])
def test_a_step_chooses_reads_and_records_as_the_plain_functions_do(example, edited, fifo):
    model, feed = example()
    program, checked = prepare(opstep.load(model), feed, None, 0)
    state, setup = first_state(program, checked, fifo, 0), Setup(get_backend("numpy"), {})
    if edited:
        state.weights = {ref: pinned(name, ref.pinned) for name, ref in state.tasks[0][0].plan.weights.items()}
    compared = 0
    while not state.done:
        choice, frames = state.first_choice(), state.tasks[0]
        assert choice == next(state.choices())
        step, values = executor.compute(state, choice, setup, _no_recall)
        if choice[1] != RESUME and step.opener is None:
            refs = [state.find(frames, name) for name in frames[-1].plan.reads[choice[1]]]
            assert list(step.inputs) == refs
            again = executor.repeat(step, executor._read(state, refs, _no_recall))
            np.testing.assert_equal(to_python(tuple(again)), to_python(tuple(values)))
            quick = list(map(_facts, step.outputs))
            executor._record_outputs(step, frames[-1], values)
            assert (quick, step.overwritten) == (list(map(_facts, step.outputs)), ())
            compared += 1
        executor.commit(state, step, values)
    assert compared >= 6


def test_host_operands_are_what_to_python_gives():
    arguments, dtypes = host_operands(VALUES)
    np.testing.assert_equal(arguments, [to_python(value) for value in VALUES])
    assert dtypes == tuple(getattr(value, "dtype", None) for value in VALUES)


@pytest.mark.parametrize("value", VALUES, ids=describe)
def test_a_ref_describes_its_value(value):
    ref = Ref("x", 0, value)
    tensors = value if isinstance(value, tuple) else [value]
    assert (str(ref), ref.nbytes) == (describe(value), sum(getattr(tensor, "nbytes", 0) for tensor in tensors))


@pytest.mark.parametrize("backend", ["numpy", "onnxruntime"])
def test_one_result_is_wrapped_as_several_are(backend):
    builder = opstep.Builder(18)
    x = builder.feed("x", "float32", [3])
    builder.fetch(builder.op("Dropout", x), "alone")
    builder.fetch(builder.op("Dropout", x, outputs=2)[0], "first")
    outputs = opstep.run(builder.build(), [1, 2, 3], backend=backend)
    np.testing.assert_array_equal(outputs["alone"], outputs["first"], strict=True)
