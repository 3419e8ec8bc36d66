"""The paths that are spelled out for speed do what the plain ones do."""

import pytest

import opstep
from opstep.history import journal
from opstep.runtime.execution.executor import commit, compute
from opstep.session import stepper_of
from tests.programs import diamond, nested


def plainly(session):
    """Record the whole run with nothing but `State.done`, `commit`, `keep` and `_size`."""
    stepper = stepper_of(session)
    history, size = stepper.history, 0
    while not history.state.done:
        step, values = compute(history.state, history.state.first_choice(), stepper.setup, stepper.recaller.values)
        commit(history.state, step, values)
        history.keep(step, values)
        size += journal._size(step)
        yield step.op.name, set(history.state.live), history.cache.nbytes + size


def quickly(session):
    history = stepper_of(session).history
    while not session.done:
        session.step()
        yield history.journal[-1].op.name, set(history.state.live), history.nbytes


@pytest.mark.parametrize("program", [diamond, nested])
def test_recording_a_step(program):
    assert list(quickly(opstep.debug(*program()))) == list(plainly(opstep.debug(*program())))


@pytest.mark.parametrize("program", [diamond, nested])
def test_continuing_takes_the_plain_loops_steps(program):
    session = opstep.debug(*program())
    session.cont()
    names = [step.op.name for step in stepper_of(session).history.journal]
    assert names == [name for name, *_ in plainly(opstep.debug(*program()))]
