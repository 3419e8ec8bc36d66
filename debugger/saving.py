"""A session in a file. What is saved is the feed and the user's decisions; restoring runs them again."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opstep.control.breakpoints import Breakpoint
from opstep.control.stepper import Stepper
from opstep.control.traps import Trap
from opstep.history.edits import OpEdit, VariableEdit
from opstep.runtime.archive.container import Archive, Writer, is_archive, writing
from opstep.runtime.archive.programs import read_program, write_program
from opstep.runtime.archive.values import read_entries, read_value, text, write_entries, write_value
from opstep.runtime.backends import get_backend
from opstep.runtime.errors import ModelError, UnknownName, UsageError
from opstep.runtime.execution.precision import choose_precision
from opstep.runtime.feeds.checking import Feed, Given
from opstep.runtime.ir.wiring import fetch_names, wired
from opstep.runtime.ops.user_kernels import user_kernels
from opstep.runtime.values.tensor import to_python
from opstep.session import Options, Session, options_of, stepper_of


def save_session(session: Session, path: str | os.PathLike[str], embed_weights: bool) -> None:
    stepper, options = stepper_of(session), options_of(session)
    stepper.require_open()
    with stepper.gate, writing(path, embed_weights) as writer:
        write_program(writer, options.program)
        message, feed, precision = writer.manifest.session, stepper.first_feed, stepper.setup.precision
        arguments = {
            "fetch": fetch_names(options.program, options.fetch),
            "backend": session.backend,
            "precision": precision and precision.dtype.name,
            "float32_ops": precision.float32_ops if precision else (),
            "order": "fifo" if options.fifo else "program",
            "history_bytes": options.budget,
            "seed": options.seed,
        }
        write_entries(writer, message.options, arguments)
        for given in feed.columns:
            saved = message.feed.add(
                name=given.variable.name, description=given.description, problem=given.problem, note=given.note
            )
            write_value(writer, saved.value, given.value)
        message.feed_notes.extend(feed.remarks)
        message.feed_guessed, message.call = feed.guessed, stepper.call
        message.position, message.horizon = stepper.state.position, stepper.history.horizon
        left_out = [*_write_decisions(writer, stepper), *_write_traps(writer, stepper), *_user_kernels(stepper)]
        message.left_out.extend(left_out)
    if left_out:
        warnings.warn(f"Python functions are not saved, so the file lacks {'; '.join(left_out)}.", stacklevel=3)


def restore(path: str | os.PathLike[str], *, backend: str | None = None) -> Session:
    """Open a saved session at the step where it was saved, by running it there again.

    `backend` takes the place of all those that it used, for a machine that lacks them.
    """
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"A file is named by a path, not a {type(path).__name__}.")
    path = Path(path).expanduser()
    try:
        if not is_archive(path):
            raise ModelError(f'"{path}" was not saved by opstep. A model is opened with opstep.debug.')
        archive = Archive(path)
        message, program = archive.manifest.session, read_program(archive)
    except OSError as error:
        raise ModelError(f'"{error.filename or path}" cannot be read: {error.strerror}.') from error
    if not archive.manifest.HasField("session"):
        raise ModelError(f'"{path}" holds a program but no session, so open it with opstep.debug.')
    with archive.decoding():
        saved = read_entries(archive, message.options)
        names = {saved["backend"], *(step.backend for step in message.decisions if step.HasField("backend"))}
    try:
        backends = {name: get_backend(backend or name) for name in names}
    except UsageError as error:
        raise UsageError(f"{error}{'' if backend else ' To use another, pass backend= to restore.'}") from error

    with archive.decoding():
        budget, seed = saved["history_bytes"], saved["seed"]
        if not all(isinstance(number, int) and number >= 0 for number in (budget, seed, message.position)):
            raise ValueError("an option is not a whole number")
        options = Options(program, saved["fetch"], saved["order"] == "fifo", budget, seed)
        copy = wired(program, options.fetch, [given.name for given in message.feed])
        columns = (
            Given(variable, read_value(archive, g.value, g.name), text(g.description), text(g.problem), text(g.note))
            for variable, g in zip(copy.feeds, message.feed, strict=True)
        )
        feed = Feed(tuple(columns), tuple(map(text, message.feed_notes)), message.feed_guessed)
        stepper = Stepper(copy, feed, options.history(copy, feed), backends[saved["backend"]])
        stepper.setup = stepper.setup._replace(
            precision=choose_precision(copy, saved["precision"], saved["float32_ops"])
        )
        stepper.call = message.call
        session = Session(stepper, options)
        notes = [f"The saved file lacks {text(function)}." for function in message.left_out]
        notes += _replay(archive, session, backends)
        stepper.setup = stepper.setup._replace(backend=backends[saved["backend"]])
        notes += _read_traps(archive, session)
    stepper.warnings += notes
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return session


def _write_decisions(writer: Writer, stepper: Stepper) -> list[str]:
    script, decisions, left_out = stepper.history.script, writer.manifest.session.decisions, []
    setups = dict(script.setups)
    for position in sorted({*script.edits, *setups, *script.choices}):
        for edit in script.edits.get(position, ()):
            if not isinstance(edit, OpEdit):
                entry = decisions.add(position=position).variable
                entry.name = edit.after.name if isinstance(edit, VariableEdit) else edit.name
                write_value(writer, entry.value, edit.after.pinned)
            elif edit.after.kernel is not None:
                left_out.append(f'the function that stands in for "{edit.name}"')
            else:
                entry = decisions.add(position=position).op
                entry.name = edit.name
                write_value(writer, entry.value, edit.after.op.attrs)
        if position in setups:
            decisions.add(position=position, backend=setups[position].backend.name)
        if position in script.choices:
            decisions.add(position=position, choice=script.choices[position])
    return left_out


def _replay(archive: Archive, session: Session, backends: dict[str, Any]) -> list[str]:
    message, stepper = archive.manifest.session, stepper_of(session)
    end = max(message.horizon, message.position)
    for decision in message.decisions:
        stop = session.seek(decision.position)
        if session.position != decision.position:
            break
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
                break
    else:
        stop = session.seek(end)
    reached = session.position
    if reached > message.position:
        session.seek(message.position)
    return [] if reached == end else [f"The run got to step {reached:,} of the {end:,} that were saved. {stop.message}"]


def _write_traps(writer: Writer, stepper: Stepper) -> list[str]:
    message, left_out = writer.manifest.session, []
    for breakpoint in stepper.breakpoints:
        if breakpoint.when is not None:
            left_out.append(f"the breakpoint {breakpoint}")
        else:
            saved = message.breakpoints.add(enabled=breakpoint.enabled, earlier_hits=breakpoint.hits.count(-1))
            write_entries(writer, saved.arguments, {**breakpoint.globs, "hit": breakpoint.hit})
    for watch in stepper.watches:
        if callable(watch.arguments["condition"]):
            left_out.append(f"the watch {watch}")
        else:
            write_entries(writer, message.watches.add(enabled=watch.enabled).arguments, watch.arguments)
    return left_out


def _read_traps(archive: Archive, session: Session) -> list[str]:
    message, notes = archive.manifest.session, []
    kinds: list[tuple[Any, Callable[..., Trap]]] = [
        (message.breakpoints, session.break_at),
        (message.watches, session.watch),
    ]
    for saved, add in ((saved, add) for messages, add in kinds for saved in messages):
        try:
            trap = add(**read_entries(archive, saved.arguments))
        except UnknownName as error:  # It was set inside the definition of a standard op, which is not open now.
            notes.append(f"A breakpoint or watch was not restored: {error}")
            continue
        trap.enabled = saved.enabled
        if isinstance(trap, Breakpoint):
            stepper_of(session).breakpoints[-1].hits = [-1] * min(saved.earlier_hits, 1 << 24)
    return notes


def _user_kernels(stepper: Stepper) -> list[str]:
    setups = [stepper.setup, *(setup for _, setup in stepper.history.script.setups)]
    registered = {key for kernels in (user_kernels(), *(setup.kernels for setup in setups)) for key in kernels}
    types = {op.type for _, op in stepper.program.block.walk() if (op.domain, op.type) in registered}
    return [f'the kernel for "{op_type}"' for op_type in sorted(types)]
