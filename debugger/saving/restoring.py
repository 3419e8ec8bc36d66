"""Opening a saved session, by running its calls again with the decisions that the user made."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opstep.control import restarting
from opstep.control.stepper import Stepper
from opstep.control.stop import Stop
from opstep.control.traps import Trap
from opstep.history.calls import Calls, Options
from opstep.runtime.archive.container import Archive, is_archive
from opstep.runtime.archive.programs import read_program
from opstep.runtime.archive.values import read_entries, read_value, text
from opstep.runtime.backends import get_backend
from opstep.runtime.backends.base import Backend
from opstep.runtime.errors import ModelError, UnknownName, UsageError
from opstep.runtime.execution.precision import choose_precision
from opstep.runtime.execution.state import Setup
from opstep.runtime.feeds.checking import Feed, Given
from opstep.runtime.ir.program import Op, Program
from opstep.runtime.ir.wiring import wired
from opstep.runtime.ops.user_kernels import user_kernels
from opstep.runtime.values.tensor import to_python
from opstep.session import Session, stepper_of


def restore(path: str | os.PathLike[str], *, backend: str | None = None) -> Session:
    """Open a saved session at the step where it was saved, by running it there again.

    `backend` takes the place of all those that it used, for a machine that lacks them.
    """
    archive, program = _open(path)
    message = archive.manifest.session
    with archive.decoding():
        saved = read_entries(archive, message.options)
        decisions = (decision for call in (message, *message.later_calls) for decision in call.decisions)
        names = {saved["backend"], *(decision.backend for decision in decisions if decision.HasField("backend"))}
    try:
        backends = {name: get_backend(backend or name) for name in names}
    except UsageError as error:
        raise UsageError(f"{error}{'' if backend else ' To use another, pass backend= to restore.'}") from error

    with archive.decoding():
        session = _at_start(archive, program, saved, backends[saved["backend"]])
        stepper = stepper_of(session)
        notes = [f"The saved file lacks {text(function)}." for function in message.left_out]
        notes += _replay_calls(archive, session, backends)
        stepper.setup = stepper.setup._replace(backend=backends[saved["backend"]])
        notes += _return_to_stop(message, session)
        notes += _read_traps(archive, session)
    stepper.warnings += notes
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return session


def _open(path: str | os.PathLike[str]) -> tuple[Archive, Program]:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"A file is named by a path, not a {type(path).__name__}.")
    path = Path(path).expanduser()
    try:
        if not is_archive(path):
            raise ModelError(f'"{path}" was not saved by opstep. A model is opened with opstep.debug.')
        archive = Archive(path)
        program = read_program(archive)
    except OSError as error:
        raise ModelError(f'"{error.filename or path}" cannot be read: {error.strerror}.') from error
    if not archive.manifest.HasField("session"):
        raise ModelError(f'"{path}" holds a program but no session, so open it with opstep.debug.')
    return archive, program


def _at_start(archive: Archive, program: Program, saved: Mapping[str, Any], backend: Backend) -> Session:
    message, budget, seed = archive.manifest.session, saved["history_bytes"], saved["seed"]
    if not all(isinstance(number, int) and number >= 0 for number in (budget, seed, message.position)):
        raise ValueError("an option is not a whole number")
    options = Options(program, saved["fetch"], saved["order"] == "fifo", budget, seed)
    copy = wired(program, options.fetch, [given.name for given in message.feed])
    feed = _read_feed(archive, message, copy, message.feed_guessed)
    if [given.variable for given in feed.columns] != list(copy.feeds):
        raise ValueError("the feed is not that of the program")
    setup = Setup(backend, user_kernels(), choose_precision(copy, saved["precision"], saved["float32_ops"]))
    return Session(Stepper(Calls(options, copy, feed, max(message.call, 1)), setup))


def _read_feed(archive: Archive, call: Any, program: Program, guessed: bool = False) -> Feed:
    variables = {variable.name: variable for variable in program.feeds}
    columns = []
    for saved in call.feed:
        value, description = read_value(archive, saved.value, saved.name), text(saved.description)
        columns.append(Given(variables[saved.name], value, description, text(saved.problem), text(saved.note)))
    return Feed(tuple(columns), tuple(map(text, call.feed_notes)), guessed)


def _replay_calls(archive: Archive, session: Session, backends: Mapping[str, Backend]) -> list[str]:
    """Record every call again, as far as it had been. Returns a note if the run does not get there."""
    message, stepper = archive.manifest.session, stepper_of(session)
    for call in (message, *message.later_calls):
        if call is not message:
            program = restarting.program_with(stepper, {given.name: None for given in call.feed})
            fresh = _read_feed(archive, call, program)
            restarting.begin_next_call(stepper, program, fresh, read_entries(archive, call.carry))
        stop = _replay_decisions(archive, session, call.decisions, backends) or _run_to(session, call.horizon)
        if session.position != call.horizon:
            reached = f"step {session.position:,} of the {call.horizon:,}"
            return [f"The run got to {reached} that were saved. {stop.message}"]
        if call.HasField("token"):
            stepper.calls.set_token(call.token)
    return []


def _run_to(session: Session, position: int) -> Stop:
    stepper = stepper_of(session)
    if position == len(stepper.program.ops):
        stepper.run_whole()
    return session.seek(position)


def _replay_decisions(
    archive: Archive, session: Session, decisions: Sequence[Any], backends: Mapping[str, Backend]
) -> Stop | None:
    """Returns the stop at which the run was held up, if it was."""
    stepper = stepper_of(session)
    for decision in decisions:
        stop = session.seek(decision.position)
        if session.position != decision.position:
            return stop
        if decision.HasField("backend"):
            stepper.setup = stepper.setup._replace(backend=backends[decision.backend])
        elif decision.HasField("variable"):
            value = read_value(archive, decision.variable.value, decision.variable.name)
            session.set(decision.variable.name, to_python(value, lambda tensor: tensor), check=False)
        elif decision.HasField("op"):
            attrs = read_value(archive, decision.op.value, decision.op.name)
            before = stepper.state.overrides.get(decision.op.name)
            op = before.op if before else stepper.find_op(decision.op.name)
            session.set_op(op, {**dict.fromkeys(op.attrs), **attrs})
        else:
            chosen = {choice: op for op, choice in stepper.ready()}.get(tuple(decision.choice))
            if chosen is None or (stop := session.step(chosen)).reason == "error":
                return stop
    return None


def _return_to_stop(message: Any, session: Session) -> list[str]:
    """Go to where the session was saved, and stop there for the same reason. An op that failed is run again."""
    stepper, saved = stepper_of(session), message.stop
    call = message.present_call or stepper.calls.first
    if call > session.calls or (call == session.calls and message.position > stepper.calls[call].horizon):
        return []
    if call != session.call:
        session.seek_call(call)
    if message.position != session.position:
        session.seek(message.position)
    if saved.reason == "error" and session.stop.reason != "error":
        failing = next((op for op in session.ready if op.name == saved.op), None)
        if failing is None or session.step(failing).reason != "error":
            session.seek(message.position)
            return [f"The session was saved at a failure that does not happen now: {text(saved.message)}"]
    elif saved.reason in ("breakpoint", "watch", "paused", "edit"):
        stepper.stop = Stop(saved.reason, _op_named(stepper, text(saved.op)), text(saved.message), None, call)
        stepper.unannounced = saved.reason == "watch"
    return []


def _op_named(stepper: Stepper, name: str) -> Op | None:
    try:
        return stepper.find_op(name)
    except UnknownName:  # It is in the definition of a standard op, which has been left.
        return stepper.next_op()


def _read_traps(archive: Archive, session: Session) -> list[str]:
    message, stepper, notes = archive.manifest.session, stepper_of(session), []
    for index, saved in enumerate((*message.breakpoints, *message.watches)):
        is_breakpoint = index < len(message.breakpoints)
        arguments = read_entries(archive, saved.arguments)
        try:
            trap: Trap = session.break_at(**arguments) if is_breakpoint else session.watch(**arguments)
        except UnknownName as error:  # It was set inside the definition of a standard op, which is not open now.
            notes.append(f"A breakpoint or watch was not restored: {error}")
            continue
        trap.enabled = saved.enabled
        if is_breakpoint:
            stepper.breakpoints[-1].unrecorded_hits = saved.earlier_hits
            stepper.breakpoints[-1].jump_to_call(max(saved.first_call, stepper.calls.first), stepper.steps)
    return notes
