"""`Session.export`: the ONNX model with a session's edits to weights and attributes."""

import functools
import os
from collections.abc import Collection, Iterator

from opstep.analysis.compare.agreement import agree, default_tolerance
from opstep.analysis.findings import Finding
from opstep.analysis.repair.feed_store import Arrays
from opstep.analysis.repair.saving import SavedModel, Verdict, save_model
from opstep.history.edits import VariableEdit
from opstep.runtime.dialects.onnx.rewriting.deployed import Run
from opstep.runtime.dialects.onnx.rewriting.editing import declare_outputs, edited
from opstep.runtime.execution.state import State
from opstep.runtime.values.tensor import Tensor, to_python
from opstep.session import Session, options_of, record_run, stepper_of


def export(session: Session, path: str | os.PathLike[str]) -> SavedModel:
    run = record_run(session)
    state = run.state_at(len(run))
    pairs = [(old.pinned, new.pinned) for old, new in state.weights.items()]
    weights = {old: new for old, new in pairs if isinstance(old, Tensor) and isinstance(new, Tensor)}
    ops = {name: override.op for name, override in state.overrides.items() if override.kernel is None}
    draft, written = edited(options_of(session).program, weights, ops)
    findings = [Finding("warning", "unwritten", None, text) for text in _left_out(session, state, written)]

    feed = {given.variable.name: to_python(given.value) for given in run.feed.columns}
    expected = {name: to_python(run.value(ref)) for name, ref in run.fetched}
    if not findings:
        declare_outputs(draft, expected)
    tolerance = default_tolerance(ref.dtype for step in run.steps for ref in step.outputs)
    return save_model(draft, path, functools.partial(_judge, feed, expected, tolerance), findings=findings)


def _left_out(session: Session, state: State, written: Collection[object]) -> Iterator[str]:
    stepper = stepper_of(session)
    with stepper.gate:
        edits = [edit for at_one_step in stepper.history.script.edits.values() for edit in at_one_step]
    for name in dict.fromkeys(edit.name for edit in edits if isinstance(edit, VariableEdit) and not edit.feed):
        yield f'The edit to "{name}" is not in the file: that is a value of this run, and no weight.'
    for old in state.weights:
        if old.pinned not in written:
            yield f'The edit to "{old.name}" is not in the file: it is inside a function, which other calls share.'
    for name, override in state.overrides.items():
        if name not in written:
            reason = "a Python function runs in its place" if override.kernel else "it is inside a function"
            yield f"The edit to {override.op} is not in the file: {reason}."
    if (precision := stepper.setup.precision) is not None:
        yield f'precision="{precision.dtype.name}" is not in the file: opstep.keep_float32(...).save writes that.'


def _judge(feed: Arrays, expected: Arrays, tolerance: float, run: Run) -> Verdict:
    outputs = run(feed)
    if not (shared := {name: value for name, value in expected.items() if name in outputs}):
        return False, None, "ONNX Runtime runs it, but the session computes none of its outputs to check them by."
    agreement = agree(outputs, shared, tolerance)
    text = agreement.describe("In ONNX Runtime, its outputs and the session's")
    if not agreement.ok:
        text += " In the file every edit holds from the first op, and in the session from where it was made."
    return agreement.ok, agreement.error, text
