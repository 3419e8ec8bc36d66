"""Writing a session to a file: each call's feed, and the user's decisions. Restoring runs those again."""

import os
import warnings
from typing import Any

from opstep.control.stepper import Stepper
from opstep.history.call import Call
from opstep.history.calls import Calls
from opstep.history.edits import OpEdit, VariableEdit
from opstep.history.script import Script
from opstep.runtime.archive.container import Writer, writing
from opstep.runtime.archive.programs import write_program
from opstep.runtime.archive.values import write_entries, write_value
from opstep.runtime.ir.wiring import fetch_names
from opstep.runtime.ops.user_kernels import user_kernels
from opstep.session import Session, stepper_of


def save_session(session: Session, path: str | os.PathLike[str], embed_weights: bool) -> None:
    stepper = stepper_of(session)
    stepper.require_open()
    with stepper.gate, writing(path, embed_weights) as writer:
        write_program(writer, stepper.calls.options.program)
        message, stop = writer.manifest.session, stepper.stop
        write_entries(writer, message.options, _arguments(stepper))
        message.call, message.present_call, message.position = stepper.calls.first, stepper.call, stepper.position
        message.stop.reason, message.stop.message = stop.reason, stop.message
        message.stop.op = stop.op.name if stop.op else ""
        left_out = [*_write_calls(writer, stepper.calls), *_write_traps(writer, stepper), *_user_kernels(stepper)]
        message.left_out.extend(left_out)
    if left_out:
        warnings.warn(f"Python functions are not saved, so the file lacks {'; '.join(left_out)}.", stacklevel=3)


def _arguments(stepper: Stepper) -> dict[str, Any]:
    """Those of `opstep.debug` that would open this session."""
    options, precision = stepper.calls.options, stepper.setup.precision
    return {
        "fetch": fetch_names(options.program, options.fetch),
        "backend": stepper.setup.backend.name,
        "precision": precision and precision.dtype.name,
        "float32_ops": precision.float32_ops if precision else (),
        "order": "fifo" if options.fifo else "program",
        "history_bytes": options.budget,
        "seed": options.seed,
    }


def _write_calls(writer: Writer, calls: Calls) -> list[str]:
    """The session's own message describes the first call. Returns what had to be left out."""
    session, left_out = writer.manifest.session, []
    session.feed_guessed = calls[calls.first].guessed
    for number in range(calls.first, calls.last + 1):
        call = calls[number]
        if number == calls.first:
            message, before = session, None
        else:
            message, before = session.later_calls.add(), calls[number - 1]
            write_entries(writer, message.carry, call.carry)
        _write_feed(writer, message.feed, call, before)
        message.feed_notes.extend(call.remarks)
        message.horizon = call.horizon
        if call.token is not None:
            message.token = call.token
        left_out += _write_decisions(writer, message.decisions, call.script)
    return left_out


def _write_feed(writer: Writer, messages: Any, call: Call, before: Call | None) -> None:
    """An input that is carried, or that stays as the call `before` was opened with it, is left out."""
    comparable = before is not None and before.program is call.program and not before.script.edits
    for col, variable in enumerate(call.program.feeds):
        if variable.name in call.carry or (comparable and before and before.values[col] is call.values[col]):
            continue
        given = call.given[variable.name]
        saved = messages.add(name=variable.name, description=given.description, problem=given.problem, note=given.note)
        write_value(writer, saved.value, call.value(col))


def _write_decisions(writer: Writer, decisions: Any, script: Script) -> list[str]:
    setups, left_out = dict(script.setups), []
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


def _write_traps(writer: Writer, stepper: Stepper) -> list[str]:
    message, left_out = writer.manifest.session, []
    for breakpoint in stepper.breakpoints:
        if breakpoint.when is not None:
            left_out.append(f"the breakpoint {breakpoint}")
        else:
            saved = message.breakpoints.add(
                enabled=breakpoint.enabled, earlier_hits=breakpoint.unrecorded_hits, first_call=breakpoint.first_call
            )
            write_entries(writer, saved.arguments, {**breakpoint.globs, "hit": breakpoint.hit})
    for watch in stepper.watches:
        if callable(watch.arguments["condition"]):
            left_out.append(f"the watch {watch}")
        else:
            write_entries(writer, message.watches.add(enabled=watch.enabled).arguments, watch.arguments)
    return left_out


def _user_kernels(stepper: Stepper) -> list[str]:
    calls = (stepper.calls[number] for number in range(stepper.calls.first, stepper.calls.last + 1))
    setups = [stepper.setup, *(setup for call in calls for _, setup in call.script.setups)]
    registered = {key for kernels in (user_kernels(), *(setup.kernels for setup in setups)) for key in kernels}
    types = {op.type for _, op in stepper.program.block.walk() if (op.domain, op.type) in registered}
    return [f'the kernel for "{op_type}"' for op_type in sorted(types)]
