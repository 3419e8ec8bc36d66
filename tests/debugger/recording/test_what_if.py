"""A rerun with changes gives what a session gives when the user makes the same change by hand."""

import random

import numpy as np
import pytest

import opstep
from opstep.runtime.errors import OpError
from opstep.runtime.execution.precision import PRECISIONS, Precision
from opstep.runtime.values.tensor import wrap
from opstep.session import record_run
from tests.programs import counter, nested, parse

BRANCHES = """g (float[3] x) => (float[3] y, float[3] z) {
    [left] a = Neg(x)  [clamp] b = Relu(a)  [after] y = Exp(b)  [right] c = Sin(x)  [last] z = Cos(c) }"""


def written(run, name):
    return next(ref for step in run.steps for ref in step.outputs if ref.name == name)


def to(*numbers, dtype=np.float32):
    return lambda value: wrap(np.array(numbers, dtype).reshape(value.shape))


@pytest.mark.parametrize(
    ("value", "computed"),
    [([1, 2, 3], ["left", "clamp", "after", "fetch:y"]), ([-7, -8, -9], ["left", "clamp"])],
    ids=["reaches an output", "fades"],
)
def test_only_what_a_change_reaches_is_computed(value, computed):
    run = record_run(opstep.debug(parse(BRANCHES), [1, 2, 3]))
    changes = {written(run, "a"): to(*value)}
    assert [step.op.name for step, _ in run.rerun(changes)] == computed
    y, z = run.what_if(changes)
    np.testing.assert_allclose(y, np.exp(np.maximum(value, 0)), rtol=1e-6)
    np.testing.assert_allclose(z, np.cos(np.sin([1, 2, 3])), rtol=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_it_agrees_with_an_edit_made_by_hand(seed, monkeypatch):
    monkeypatch.setattr("opstep.recording.run.MIN_BUDGET", 0)
    monkeypatch.setattr("opstep.history.journal.MIN_JOURNAL", 3)
    monkeypatch.setattr("opstep.history.checkpoints.MIN_SPACING", 5)
    rng = random.Random(seed)
    session = opstep.debug(*nested(noise=True), history_bytes=rng.choice([0, 30_000, 1 << 30]))
    run = record_run(session)
    steps = [step for step in run.steps if step.op.domain != "opstep" and not step.opener]
    step = rng.choice([step for step in steps if step.outputs[0].dtype in (np.float32, np.bool_)])
    ref, old = step.outputs[0], run.value(step.outputs[0]).numpy()
    new = np.asarray(~old if old.dtype == bool else old * -3 + 1)
    outputs = run.what_if({ref: lambda value: wrap(new)})

    session.seek(step.position + 1)
    session.set(ref.name, new)
    assert session.cont().reason == "done"
    for got, expected in zip(outputs, session.outputs.values(), strict=True):
        np.testing.assert_array_equal(got, expected)


def test_the_users_edits_hold_in_a_rerun_in_any_precision():
    session = opstep.debug(parse(BRANCHES), [1, 2, 3])
    session.run_to("last")
    session.set("c", [0, 0, 0])
    run = record_run(session)
    assert run.what_if({written(run, "x"): to(4, 5, 6)})[1].numpy().tolist() == [1, 1, 1]
    wide = run.what_if({}, precision=Precision(PRECISIONS["float64"]))[1]
    assert wide.dtype == np.float64 and wide.numpy().tolist() == [1, 1, 1]


def test_an_op_that_fails_on_the_change_is_raised():
    model = parse("g (int64[1] i) => (float[1] y) <float[2] w = {1, 2}> { j = Identity(i)  y = Gather(w, j) }")
    run = record_run(opstep.debug(model, [1]))
    with pytest.raises(OpError, match="Gather"):
        run.what_if({written(run, "j"): to(5, dtype=np.int64)})


def test_a_recorded_run_stays_as_it_is_when_the_session_goes_on():
    session = opstep.debug(*counter(3))
    run = record_run(session, in_place=True)
    session.seek(0)
    session.set("x", [50, 60])
    session.cont()
    assert session.outputs["y"].tolist() == [53, 63]
    assert run.value(run.outputs["y"]).numpy().tolist() == [3, 3.5]


def test_the_state_at_a_position_is_the_one_that_a_session_has_there():
    session = opstep.debug(*nested())
    run = record_run(session)
    for position in range(len(run) + 1):
        session.seek(position)
        state = run.state_at(position)
        assert [state.op_of(choice) for choice in state.choices()] == session.ready
