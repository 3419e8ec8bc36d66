"""`check_optimized`: whether ONNX Runtime's optimized run of a whole model agrees with its ops run one by one.

Marking a tensor as an output stops the fusions around it. So the optimized graph is saved instead, and stepped.
"""

import math
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import onnx

from opstep.analysis.checks.optimizers import OPTIMIZERS, WholeRuns
from opstep.analysis.compare.agreement import check_tolerance, default_tolerance
from opstep.analysis.compare.comparison import compare_with, interrupted
from opstep.analysis.compare.distance import distance
from opstep.analysis.compare.recordings import as_values
from opstep.analysis.compare.result import Comparison, number
from opstep.analysis.compare.wording import describe_culprit
from opstep.analysis.findings import Finding
from opstep.analysis.progress import Progress
from opstep.recording.record import is_port
from opstep.runtime.backends import get_backend
from opstep.runtime.dialects.onnx.writer import write_model
from opstep.runtime.errors import Error, OpError, UsageError
from opstep.runtime.extras import require
from opstep.runtime.ir.program import Op, Program
from opstep.runtime.loading import Model, load, model_file
from opstep.runtime.ops.dialect import writable_as_onnx
from opstep.runtime.values.tensor import to_python
from opstep.session import Session, debug, feed_of, recorded_so_far

if TYPE_CHECKING:
    from opstep.runtime.backends.ort_backend import OrtBackend


@dataclass(repr=False)
class OptimizedCheck(Comparison):
    """`error` is that of the untouched run. `rows` compare the ops with the graph that `optimizer` leaves."""

    optimizer: str | None = None
    """The name to put in `disabled_optimizers`. None if no optimizer is to blame."""

    @property
    def ops(self) -> list[Op]:
        """The ops whose results the optimizer changes, in the order of the run."""
        rows = sorted((row for row in self.rows if row.verdict == "differs"), key=lambda row: row.position)
        return list(dict.fromkeys(op for row in rows for op in row.ops)) if self.culprit else []

    def to_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer, "ops": [op.name for op in self.ops], **super().to_dict()}


def check_optimized(
    source: Model,
    feed: Any = None,
    *,
    session_options: Any = None,
    tolerance: float | None = None,
    backend: str = "onnxruntime",
) -> OptimizedCheck:
    """Compare ONNX Runtime's untouched, optimized run with its ops run one by one, and name what makes them differ.

    `session_options` is the `onnxruntime.SessionOptions` that you deploy with. `tolerance` is as for `compare`.
    """
    require("onnxruntime", "check_optimized")
    import onnxruntime

    check_tolerance(tolerance)
    options = onnxruntime.SessionOptions() if session_options is None else session_options
    if not isinstance(options, onnxruntime.SessionOptions):
        raise UsageError(f"session_options must be an onnxruntime.SessionOptions, not a {type(options).__name__}.")
    if not str(backend).startswith("onnxruntime"):
        raise UsageError(f'backend must be "onnxruntime" or "onnxruntime:PROVIDER", not {backend!r}.')
    program = load(source)
    if not all(is_port(op) or writable_as_onnx(op) for op in program.ops):
        raise UsageError("ONNX Runtime runs only ONNX models. Convert this one, and check the conversion.")
    session = debug(program, feed, backend=backend)
    result = OptimizedCheck(**vars(interrupted(session, tolerance)))
    with Progress("Checking") as progress, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        search = _Search(session, _untouched(source, program), options, tolerance, progress, Path(folder))
        result = search.partial()
        result = search.explain()
    return result


def _untouched(source: Model, program: Program) -> Path | onnx.ModelProto:
    if isinstance(source, str | os.PathLike):
        return model_file(Path(source).expanduser())
    return source if isinstance(source, onnx.ModelProto) else write_model(program.block)


class _Search:
    def __init__(
        self,
        session: Session,
        model: Path | onnx.ModelProto,
        options: Any,
        tolerance: float | None,
        progress: Progress,
        folder: Path,
    ) -> None:
        self._session, self._progress, self._folder = session, progress, folder
        stop = session.cont()
        if stop.reason == "paused":
            raise KeyboardInterrupt
        if stop.error:
            raise stop.error
        self._expected = as_values(session.outputs)
        self._feed = {given.variable.name: to_python(given.value) for given in feed_of(session).columns}
        self._runs = WholeRuns(model, self._feed, options, cast("OrtBackend", get_backend(session.backend)).provider)
        dtypes = (ref.dtype for step in recorded_so_far(session).steps for ref in step.outputs)
        self._tolerance = default_tolerance(dtypes) if tolerance is None else tolerance
        self._graphs: dict[int, Comparison | None] = {}
        self._plain: Comparison | None = None
        """The comparison with the run that has no optimizer, if even that differs."""
        self._error, self._failure = self._whole(())

    def partial(self) -> OptimizedCheck:
        result = self._result(None, None, "Interrupted before the cause was found.")
        return replace(result, interrupted=True)

    def explain(self) -> OptimizedCheck:
        if self._error <= self._tolerance:
            return self._result(None, None, "")
        error, failure = self._whole(None)
        if failure:
            raise OpError(f"ONNX Runtime cannot run the model even with no optimizer: {failure}")
        if error > self._tolerance:
            self._plain = self._marked()
            if self._plain is None or self._plain.culprit:
                cause = "It differs with no optimizer too, so the cause is a kernel or an option."
                return self._result(self._plain, None, cause)
        count, every = self._first(0, self._differs), len(OPTIMIZERS)
        if not self._is_faulty(count):  # A sound fusion changes the rounding, which the model may amplify.
            if not self._is_faulty(every):
                return self._result(self._graph(every) or self._plain, None, "No optimizer is to blame.")
            count = self._first(count, self._is_faulty)
        if not count:
            return self._result(self._graph(0), None, "The cause is no optimizer that opstep knows by name.")
        name = OPTIMIZERS[count - 1]
        return self._result(self._graph(count), name, self._blame(name))

    def _blame(self, name: str) -> str:
        error, failure = self._whole([name])
        after = "it still fails" if failure else f"it is off by {number(error)}"
        return f'The optimizer is {name}: with disabled_optimizers=["{name}"] {after}.'

    def _first(self, low: int, test: Callable[[int], bool]) -> int:
        """How few of the optimizers, in their order, pass the test. All of them together do."""
        high = len(OPTIMIZERS)
        while low < high:
            middle = (low + high) // 2
            self._progress.advance(f"the optimizers up to {OPTIMIZERS[max(middle - 1, 0)]}")
            low, high = (low, middle) if test(middle) else (middle + 1, high)
        return low

    def _differs(self, count: int) -> bool:
        return self._whole(OPTIMIZERS[count:])[0] > self._tolerance

    def _is_faulty(self, count: int) -> bool:
        """Whether the first `count` optimizers make a difference that is more than amplified rounding."""
        graph = self._graph(count)
        return self._plain is None and self._differs(count) if graph is None else graph.culprit is not None

    def _whole(self, disabled: Sequence[str] | None) -> tuple[float, str]:
        try:
            outputs = as_values(self._runs.run(disabled))
        except Exception as error:  # ONNX Runtime's exceptions share no other base.
            return math.inf, " ".join(str(error).split())
        return max(distance(outputs[name], value) for name, value in self._expected.items()), ""

    def _graph(self, count: int) -> Comparison | None:
        """The ops against the graph that the first `count` optimizers leave. None if that hides the difference."""
        if count not in self._graphs:
            path = self._folder / f"{count}.onnx"
            try:
                self._runs.run(OPTIMIZERS[count:], save=path)
            except Exception:  # A graph that a provider has compiled, or one of over 2 GB, cannot be saved.
                return None
            self._graphs[count] = self._difference(lambda: debug(path, self._feed, backend=self._session.backend))
        return self._graphs[count]

    def _marked(self) -> Comparison | None:
        """With no optimizer to disturb, every tensor may be an output."""
        names = [name for op in self._session.program.ops if not is_port(op) for name in op.outputs if name]
        try:
            tensors = self._runs.run(None, marked=names)
        except Exception:
            return None
        return self._difference(lambda: tensors)

    def _difference(self, reference: Callable[[], object]) -> Comparison | None:
        try:
            comparison = compare_with(self._session, reference(), self._tolerance, self._progress)
        except Error:  # Some ops of an optimized graph run only as a part of it.
            return None
        if comparison.interrupted:
            raise KeyboardInterrupt
        return None if comparison.ok else comparison

    def _result(self, located: Comparison | None, optimizer: str | None, cause: str) -> OptimizedCheck:
        ok = self._error <= self._tolerance
        summary = (
            f"The optimized run fails: {self._failure.rstrip('.')}."
            if self._failure
            else f"The optimized run {'agrees with' if ok else 'differs from'} the ops run one by one: it is off by "
            f"{number(self._error)} (relative L2, tolerance {self._tolerance:.2g})."
        )
        rows = located.rows if located else []
        findings = list(located.findings) if located else []
        culprit = located.culprit if located else None
        if optimizer and not located:
            message = "The optimized graph cannot be saved and stepped, or then no longer differs, so no op is named."
            findings.append(Finding("fault", "optimizer", None, f"{optimizer} changes the result. {message}"))
        summary = " ".join(filter(None, [summary, cause, describe_culprit(culprit, rows[0]) if culprit else ""]))
        return OptimizedCheck(
            culprit, ok, self._error, self._tolerance, rows, findings, self._session, summary, False, optimizer
        )
