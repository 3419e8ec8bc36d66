"""The paths that are spelled out for speed do what the general ones do."""

import numpy as np
import pytest

import opstep
from opstep.runtime.execution.executor import compute
from opstep.session import stepper_of
from tests.programs import chain, diamond, nested
from tests.real_models import model_feed, model_path


def two_tasks():
    b = opstep.Builder()
    x = b.feed("x", "float32", [3])
    channel = b.channel(("float32", [3]), 0)
    doubled = x + x
    with b.go():
        b.send(channel, doubled * x)
    b.fetch(b.recv(channel)[0] - x, "y")
    return b.build(), {"x": np.arange(3, dtype=np.float32)}


PROGRAMS = {
    "diamond": diamond,
    "nested": nested,
    "chain": lambda: (chain(1500), np.ones(4, np.float32)),
    "silero": lambda: (model_path("silero"), model_feed("silero")),
    "ocr-cls": lambda: (model_path("ocr-cls"), model_feed("ocr-cls")),
    "two_tasks": two_tasks,
}


def snapshot(history, step):
    """All that a step records or changes, but for its time."""
    state = history.state
    record = step.position, step.turn, step.task, step.ticket, step.op.name, step.kernel, step.occurrence, step.note
    refs = [(ref.name, ref.key, str(ref)) for ref in (*step.inputs, *step.outputs, *step.overwritten)]
    frames = [(frame.ready[:], hash(tuple(frame.waiting)), len(frame.refs)) for task in state.tasks for frame in task]
    kept = history.horizon, history.journal_start, history.checkpoints.due, history.nbytes
    return record, refs, frames, state.position, set(state.live), kept, len(history.script.setups)


def generally(session, spare):
    stepper = stepper_of(session)
    history = stepper.history
    while not history.state.done:
        step, values = compute(history.state, history.state.first_choice(), stepper.setup, stepper.recaller.values)
        history.record(step, values, None, spare)
        yield snapshot(history, step)


def quickly(session, spare):
    stepper, seen = stepper_of(session), []
    stepper.command(lambda: stepper.run(lambda step: seen.append(snapshot(stepper.history, step)), spare=spare))
    return seen


@pytest.mark.parametrize(("spare", "budget"), [(False, 1 << 30), (True, 1 << 30), (True, 1 << 19)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_plain_steps_leave_what_the_general_executor_does(name, spare, budget):
    first, second = (opstep.debug(*PROGRAMS[name](), history_bytes=budget) for _ in range(2))
    assert quickly(first, spare) == list(generally(second, spare))
    np.testing.assert_equal(first.outputs, second.outputs)
