"""For a run that stops at an op: what the op refused, and where that came from.

The kernel's typed failure says which operand is at fault. An op that raises anything else gets no guess.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from opstep.analysis.diagnose.baked_sizes import baked_size
from opstep.analysis.diagnose.refused import dtype_origin, element_origin
from opstep.analysis.diagnose.sizes import size_origin
from opstep.analysis.elements import Element, arrays, first_element, non_finite
from opstep.analysis.findings import Finding
from opstep.recording.run import RecordedRun
from opstep.runtime.ir.program import Op
from opstep.runtime.ops.failures import (
    BadElement,
    CountMismatch,
    DivisionByZero,
    IndexOutOfRange,
    KernelFailure,
    SizeMismatch,
    WrongDtype,
)
from opstep.runtime.ops.operands import Role
from opstep.runtime.ops.semantics import semantics_of
from opstep.runtime.values.ref import Ref

_LEADS: dict[type[KernelFailure], str] = {
    IndexOutOfRange: "An index is out of range.",
    DivisionByZero: "An integer is divided by zero.",
    SizeMismatch: "Sizes do not fit together.",
    CountMismatch: "A tensor does not fit the shape that it is given.",
    WrongDtype: "An operand has the wrong dtype.",
}


def failure_findings(run: RecordedRun) -> list[Finding]:
    """The failure first, then the origins of what the op refused. Nothing, if the run came to its end."""
    if (stop := run.failure) is None:
        return []
    failure = _typed_failure(stop.error)
    failed = run.failed_op() if stop.error is not None else None
    origins = list(_Failed(run, *failed).origins(failure)) if failed else []
    lead = next((lead for kind, lead in _LEADS.items() if isinstance(failure, kind)), "The run cannot go on.")
    advice = next(
        (origin.advice for origin in origins if origin.severity == "fault"),
        "Look at the op's inputs in the session, where `set` can try others.",
    )
    path = (stop.op,) if stop.op else ()
    message = f"{lead} {stop.message}"
    return [Finding("fault", stop.reason, stop.op, message, len(run), path=path, advice=advice), *origins]


def _typed_failure(error: BaseException | None) -> KernelFailure | None:
    while error is not None and not isinstance(error, KernelFailure):
        error = error.__cause__
    return error


class _Failed:
    """An op that failed, with its operands."""

    def __init__(self, run: RecordedRun, op: Op, refs: Sequence[Ref]) -> None:
        self._run, self._op, self._refs = run, op, refs
        self._operands = semantics_of(op).operands(op, refs)

    def origins(self, failure: KernelFailure | None) -> Iterator[Finding]:
        run, op, refs = self._run, self._op, self._refs
        if isinstance(failure, IndexOutOfRange) and (element := self._element(failure, "indices", failure.item)):
            indexed = self._operands.input("data") or "its range"
            advice = f"Keep the index within the {failure.bound:,} entries that there are."
            yield element_origin(run, op, element, f"The index {failure.index}, which is outside {indexed},", advice)
        elif isinstance(failure, DivisionByZero) and (element := self._element(failure, "divisor")):
            yield element_origin(run, op, element, "The divisor 0", "Keep the divisor from 0, as by a maximum with 1.")
        elif element := self._non_finite_bound():
            yield element_origin(run, op, element, f"The operand {element}", "Keep it finite.")
        elif isinstance(failure, CountMismatch):
            yield from self._count_origins()
        elif isinstance(failure, WrongDtype):
            typed = [ref for ref in refs if ref.dtype is not None]
            # Under a precision, the kernel saw other dtypes than those that were written.
            refused = [ref for ref in typed if ref.dtype in failure.dtypes] or typed
            yield from (dtype_origin(run, op, ref) for ref in refused)
        elif isinstance(failure, SizeMismatch):
            for position, axis in failure.axes_in([ref.shape for ref in refs]):
                yield size_origin(run, op, refs[position], axis)

    def _element(self, failure: BadElement, role: Role, item: int = 0) -> Element | None:
        positions = self._operands.positions(role)
        ref: Any = self._refs[positions[item]] if item < len(positions) else None
        index = None if ref is None or ref.shape is None else failure.element_in(ref.shape)
        return None if index is None else Element(ref, index)

    def _non_finite_bound(self) -> Element | None:
        """A NaN or an infinity in an operand that serves as a size, an axis or a bound."""
        for position in sorted(self._operands.steering()):
            ref = self._refs[position]
            if element := first_element(ref, [non_finite(array) for array in arrays(self._run.value(ref))]):
                return element
        return None

    def _count_origins(self) -> Iterator[Finding]:
        data = self._operands.input("data")
        if baked := baked_size(self._run, self._op, self._refs, len(self._run)):
            yield baked
        elif data is not None:
            axes = [axis for axis, size in enumerate(data.shape or ()) if size != 1]
            yield from (size_origin(self._run, self._op, data, axis) for axis in axes)
