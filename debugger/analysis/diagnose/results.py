"""The values that count as a run's results, and what they would have been after a change."""

from collections.abc import Mapping
from typing import NamedTuple

from opstep.recording.rerun import Change, site
from opstep.recording.run import RecordedRun
from opstep.runtime.errors import OpError
from opstep.runtime.execution.precision import Precision
from opstep.runtime.execution.state import Step
from opstep.runtime.ir.program import default_feed_of, updates_of
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Value


class Result(NamedTuple):
    name: str
    ref: Ref
    noun: str = "output"

    def __str__(self) -> str:
        return f'{self.noun} "{self.name}"'


def results_of(run: RecordedRun) -> list[Result]:
    """The outputs and, for a recorded call, what it left in its weights and what Python read along the way."""
    results = [Result(name, ref) for name, ref in run.fetched]
    updates = set(updates_of(run.program))
    if run.failure is None and (updates or default_feed_of(run.program)):
        for step in run.steps:
            results += [Result(ref.name, ref, "updated value") for ref in step.outputs if ref.name in updates]
            if _is_sink(step):
                read = (ref for ref in step.inputs if ref.position is not None)
                results += [Result(ref.name, ref, "value") for ref in read]
    return results


def results_if(
    run: RecordedRun, results: list[Result], changes: Mapping[Ref, Change], precision: Precision
) -> list[Value]:
    """Each result, had these values been changed. It is None if the run then stops short of it.

    A recording stops where Python would have read another value than it did. Any other failure raises OpError.
    """
    rerun = run.rerun(changes, precision=precision)
    found: dict[object, Value] = dict.fromkeys(rerun.place_of(result.ref) for result in results)
    try:
        for step, values in rerun:
            for ref, value in zip(step.outputs, values, strict=False):
                if (place := (site(step), ref.name)) in found:
                    found[place] = value
    except OpError as error:
        if error.op is None or error.op.outputs:
            raise
    return [found[rerun.place_of(result.ref)] for result in results]


def _is_sink(step: Step) -> bool:
    return not step.op.outputs and step.opener is None and step.effect is None
