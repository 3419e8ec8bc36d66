"""The commands that edit a run."""

from collections.abc import Callable, Mapping
from typing import Any

from opstep.control.lookup import find_ref, require_ref
from opstep.control.navigation import locate
from opstep.control.stepper import Stepper
from opstep.control.stop import Stop
from opstep.history.edits import Edit, OpEdit, VariableEdit, WeightEdit, override, replacement, type_of, with_part
from opstep.runtime.errors import FeedError, UsageError
from opstep.runtime.execution.state import DONE
from opstep.runtime.feeds.checking import Given, fit, is_plain, mismatch
from opstep.runtime.ir.program import Op, Variable
from opstep.runtime.values.ref import Ref, pinned
from opstep.runtime.values.tensor import Tensor, describe, laid_out, lod_of, with_fitting_lod


def set_value(stepper: Stepper, name: str, data: Any, index: Any, check: bool) -> Stop:
    state, frames, program = stepper.state, stepper.frames, stepper.program
    col = next((col for col, variable in enumerate(program.feeds) if variable.name == name), None)
    if name in program.block.inputs:
        col = program.block.inputs.index(name)
        name = program.feeds[col].name
    if col is not None and find_ref(state, frames, name) is None:
        return _set_feed(stepper, col, data, index, check)

    frame = next((frame for frame in frames[::-1] if name in frame.refs or name in frame.block.variables), frames[0])
    before = require_ref(state, frames, name)
    if index is not None:
        data = with_part(name, stepper.recaller.value(before), index, data)
    like = program.feeds[col] if col is not None and frame is frames[0] else _type_of(stepper, before, name)
    try:
        value = replacement(data, like if check else _loosened(like, data)).value
    except FeedError as error:
        raise UsageError(f"{error} To change the type on purpose, pass check=False." if check else str(error)) from None
    if any(lod_of(given.value) for given in stepper.feed.columns):
        value = with_fitting_lod(value, lod_of(stepper.recaller.value(before)))
    layout = frame.plan.layouts.get(name)
    if layout and isinstance(value, Tensor) and len(value.shape) == 4:
        after = pinned(name, laid_out(value, layout))
    else:
        after = pinned(name, stepper.setup.backend.place(value))
    edit: Edit
    if name in frame.refs:
        task = 0 if frame is frames[0] else stepper.task
        edit = VariableEdit(state.position, name, (task, state.tasks[task].index(frame)), before, after)
    else:
        edit = WeightEdit(state.position, name, state.weights, frame.plan.weights[name], after)
    readers = frame.plan.readers.get(name, ())
    comes_again = name not in frame.refs and any(outer.opener and outer.opener.control.repeats for outer in frames)
    if name not in frame.block.outputs and not comes_again and all(frame.waiting[i] == DONE for i in readers):
        stepper.remarks.append("Every op that reads it has already run, so go back first for the edit to matter.")
    return _commit(stepper, edit, f'Set "{name}" to {describe(value)}.')


def set_op(stepper: Stepper, op: Op, attrs: Mapping[str, Any], function: Callable[..., Any] | None) -> Stop:
    if not isinstance(attrs, Mapping) or (not attrs and function is None):
        raise UsageError("Give attrs, a mapping of the attributes to change, or a function to run in the op's place.")
    state = stepper.state
    edit = OpEdit(state.position, op.name, state.overrides, override(op, state.overrides.get(op.name), attrs, function))
    if (place := locate(stepper, op)) and place[0].waiting[place[1]] == DONE:
        stepper.remarks.append("It has already run, so the edit matters only if it runs again.")
    return _commit(stepper, edit, f"Edited {op}.")


def _set_feed(stepper: Stepper, col: int, data: Any, index: Any, check: bool) -> Stop:
    """The feed op has yet to run, so the edit is to its holder."""
    old = stepper.feed.columns[col]
    variable, slot = old.variable, stepper.program.block.inputs[col]
    if index is not None:
        data = with_part(variable.name, old.value, index, data)
    given = fit(data, variable if check else _loosened(variable, data))
    if given.problem:
        raise FeedError(f"Cannot set {mismatch(given)}")
    value = with_fitting_lod(given.value, lod_of(old.value))
    given = Given(variable, value, given.description, note=given.note)
    before = stepper.frames[0].refs.get(slot)
    edit = VariableEdit(stepper.state.position, variable.name, (0, 0), before, pinned(slot, given.value), (col, given))
    return _commit(stepper, edit, f'Set the feed "{variable.name}" to {describe(given.value)}. {given.note}'.strip())


def _loosened(variable: Variable, data: Any) -> Variable:
    """Any shape will do, and any dtype that the data brings. Python's own numbers keep the variable's."""
    return Variable(variable.name, variable.dtype if is_plain(data) else None, kind=variable.kind, optional=True)


def _type_of(stepper: Stepper, ref: Ref, name: str) -> Variable:
    return type_of(name, stepper.recaller.value(ref)) if ref.shape is None else Variable(name, ref.dtype, ref.shape)


def _commit(stepper: Stepper, edit: Edit, message: str) -> Stop:
    stepper.drop_future(edit)
    stepper.history.add_edit(edit)
    return stepper.feed_stop() or stepper.here("edit", message)
