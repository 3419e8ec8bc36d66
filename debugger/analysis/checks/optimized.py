"""`check_optimized`: whether ONNX Runtime's optimized run of a whole model agrees with its ops run one by one.

Marking a tensor as an output stops the fusions around it. So the optimized graph is saved instead, and stepped.
"""

import json
import math
import os
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import onnx

from opstep.analysis.checks.optimizers import OPTIMIZERS, WholeRuns
from opstep.analysis.compare.agreement import Agreement, agree, check_tolerance, default_tolerance
from opstep.analysis.compare.comparison import compare_with, interrupted
from opstep.analysis.compare.recordings import as_values
from opstep.analysis.compare.result import Comparison, number
from opstep.analysis.compare.wording import describe_culprit, describe_suspects
from opstep.analysis.findings import Finding
from opstep.analysis.progress import Progress
from opstep.recording.record import is_port
from opstep.runtime.backends import get_backend
from opstep.runtime.dialects.onnx.writer import write_model
from opstep.runtime.errors import Error, OpError, UsageError
from opstep.runtime.extras import require
from opstep.runtime.ir.program import Op, Program
from opstep.runtime.loading import Model, load_with_feed, model_file
from opstep.runtime.ops.dialect import writable_as_onnx
from opstep.runtime.ops.user_kernels import op_libraries
from opstep.runtime.values.tensor import Value, to_python
from opstep.session import Session, debug, feed_of, options_of, record_run, recorded_so_far

if TYPE_CHECKING:
    from opstep.runtime.backends.ort_backend import OrtBackend

_FLOAT16_CHAINS = Finding(
    "warning",
    "precision",
    None,
    "A whole run keeps float32 between float16 ops. ONNX Runtime computes an op in float32 where it has no float16 "
    "kernel, and does not round between two such ops, even with no optimizer. Run one by one, each op rounds or "
    "overflows, as it will on a device that computes in float16.",
    advice='To find the op that needs float32, run `opstep.diagnose`, or compare with precision="float32".',
)


@dataclass(repr=False)
class OptimizedCheck(Comparison):
    """`error` is that of the untouched run. `rows` compare the ops with the graph that `optimizer` leaves."""

    optimizer: str | None = None
    """The first of `optimizers`, or None."""
    optimizers: list[str] = field(default_factory=list)
    """All the names to put in `disabled_optimizers`. There are none if no optimizer is to blame."""

    @property
    def ops(self) -> list[Op]:
        """The ops whose results the optimizer changes, in the order of the run."""
        rows = sorted((row for row in self.rows if row.verdict == "differs"), key=lambda row: row.position)
        return list(dict.fromkeys(op for row in rows for op in row.ops)) if self.suspects else []

    def to_dict(self) -> dict[str, Any]:
        names = {"optimizer": self.optimizer, "optimizers": self.optimizers}
        return {**names, "ops": [op.name for op in self.ops], **super().to_dict()}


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
    options = _default_options() if session_options is None else session_options
    if not isinstance(options, onnxruntime.SessionOptions):
        raise UsageError(f"session_options must be an onnxruntime.SessionOptions, not a {type(options).__name__}.")
    if not str(backend).startswith("onnxruntime"):
        raise UsageError(f'backend must be "onnxruntime" or "onnxruntime:PROVIDER", not {backend!r}.')
    program, feed = load_with_feed(source, feed)
    if not all(is_port(op) or writable_as_onnx(op) for op in program.ops):
        raise UsageError("ONNX Runtime runs only ONNX models. Convert this one, and check the conversion.")
    session = debug(program, feed, backend=backend)
    result = OptimizedCheck(**vars(interrupted(session, tolerance)))
    with Progress("Checking") as progress, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        search = _Search(session, _untouched(source, program), options, tolerance, progress, Path(folder))
        result = search.partial()
        result = search.explain()
    return result


def _default_options() -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    for library in op_libraries():
        options.register_custom_ops_library(library)
    return options


def _untouched(source: Model, program: Program) -> Path | onnx.ModelProto:
    if isinstance(source, str | os.PathLike):
        return model_file(Path(source).expanduser())
    return source if isinstance(source, onnx.ModelProto) else write_model(program.block)


class _Outcome(NamedTuple):
    """Of one whole run."""

    outputs: Mapping[str, Value]
    failure: str = ""


class _Search:
    """A set of optimizers is tried by the names that it disables."""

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
        self._stepped = _outputs_of(session)
        self._feed = {given.variable.name: to_python(given.value) for given in feed_of(session).columns}
        self._runs = WholeRuns(model, self._feed, options, cast("OrtBackend", get_backend(session.backend)).provider)
        self._dtypes = {ref.dtype for step in recorded_so_far(session).steps for ref in step.outputs}
        self._tolerance = default_tolerance(self._dtypes) if tolerance is None else tolerance
        self._baseline = self._stepped
        """What the optimizers must not change."""
        self._widened: Session | None = None
        """The session in float32, if whole runs keep float16 values in float32 from op to op."""
        self._plain: Comparison | None = None
        """The comparison with the run that has no optimizer, if that differs by rounding."""
        self._differing: dict[frozenset[str], bool] = {}
        self._graphs: dict[frozenset[str], Comparison | None] = {}
        self._untouched = self._whole(())

    def partial(self) -> OptimizedCheck:
        return replace(self._result(None, "Interrupted before the cause was found."), interrupted=True)

    def explain(self) -> OptimizedCheck:
        if self._agrees(self._untouched, self._stepped):
            return self._result(None, "")
        plain = self._whole(None)
        if plain.failure:
            raise OpError(f"ONNX Runtime cannot run the model even with no optimizer: {plain.failure}")
        if not self._agrees(plain, self._stepped):
            if self._keeps_float32(plain):
                self._baseline = plain.outputs
            else:
                self._plain = self._marked()
                if self._plain is None or self._plain.suspects:
                    cause = "It differs with no optimizer too, so the cause is a kernel or an option."
                    return self._result(self._plain, cause)
        return self._blame_optimizers()

    def _blame_optimizers(self) -> OptimizedCheck:
        guilty: list[str] = []
        located: Comparison | None = None
        while (count := self._first_faulty(guilty)) is not None:
            if not guilty:
                located = self._graph(OPTIMIZERS[count:])
            if count == 0:
                break
            guilty.append(OPTIMIZERS[count - 1])
        if guilty:
            needed = self._needed(guilty)
            if needed[0] != guilty[0]:
                located = self._graph(needed[1:])
            return self._result(located, self._remedy(needed), needed)
        if count == 0:
            return self._result(located, "The cause is no optimizer that opstep knows by name.")
        if self._widened is not None:
            return self._result(None, "No op and no optimizer is to blame.")
        return self._result(self._graph(()) or self._plain, "No optimizer is to blame.")

    def _first_faulty(self, disabled: Sequence[str]) -> int | None:
        """How few of the optimizers, in their order and without `disabled`, make a fault. None if all make none."""
        if not self._differs(disabled):
            return None
        count = self._bisect(0, disabled, self._differs)
        if self._is_faulty([*disabled, *OPTIMIZERS[count:]]):
            return count
        # That one only changes the rounding, which the model amplifies. A later one may still be at fault.
        return self._bisect(count, disabled, self._is_faulty) if self._is_faulty(disabled) else None

    def _bisect(self, low: int, disabled: Sequence[str], test: Callable[[Collection[str]], bool]) -> int:
        high = len(OPTIMIZERS)
        while low < high:
            middle = (low + high) // 2
            self._progress.advance(f"the optimizers up to {OPTIMIZERS[max(middle - 1, 0)]}")
            low, high = (low, middle) if test([*disabled, *OPTIMIZERS[middle:]]) else (middle + 1, high)
        return low

    def _needed(self, guilty: Sequence[str]) -> list[str]:
        """Without those whose fault goes away once the others are disabled."""
        needed = list(guilty)
        for name in guilty[:-1]:
            others = [other for other in needed if other != name]
            if not self._differs(others):
                needed = others
        return needed

    def _remedy(self, names: Sequence[str]) -> str:
        outcome = self._whole(names)
        after = "it still fails"
        if not outcome.failure:
            after = f"it is off by {number(self._agreement(outcome, self._baseline).error)}"
        subject = f"The optimizer is {names[0]}" if len(names) == 1 else f"The optimizers are {' and '.join(names)}"
        return f"{subject}: with disabled_optimizers={json.dumps(names)} {after}."

    def _keeps_float32(self, plain: _Outcome) -> bool:
        """Whether the run with no optimizer differs only because it does not round to float16 after each op.

        A provider that lacks a float16 kernel puts casts around the op, and drops those between two such ops.
        """
        if np.dtype(np.float16) not in self._dtypes:
            return False
        widened = self._open(options_of(self._session).program, "float32")
        with suppress(Error):
            # Where only some ops are widened, the graph that ONNX Runtime made must give the same when it is stepped.
            if self._agrees(plain, _outputs_of(widened)) or self._is_as_stepped(plain):
                self._widened = widened
        return self._widened is not None

    def _is_as_stepped(self, plain: _Outcome) -> bool:
        path = self._saved(None)
        return path is not None and self._agrees(plain, _outputs_of(self._open(path)))

    def _open(self, model: Model, precision: str | None = None) -> Session:
        return debug(model, self._feed, backend=self._session.backend, precision=precision)

    def _differs(self, disabled: Collection[str]) -> bool:
        if (key := frozenset(disabled)) not in self._differing:
            self._differing[key] = not self._agrees(self._whole(disabled), self._baseline)
        return self._differing[key]

    def _is_faulty(self, disabled: Collection[str]) -> bool:
        """Whether the other optimizers make a difference that is more than amplified rounding."""
        if not self._differs(disabled):
            return False
        if (graph := self._graph(disabled)) is not None:
            return bool(graph.suspects)
        # No op can be named. If the ops differ from a run with no optimizer too, that may be all there is to it.
        return self._plain is None or bool(self._whole(disabled).failure)

    def _whole(self, disabled: Collection[str] | None) -> _Outcome:
        try:
            return _Outcome(as_values(self._runs.run(disabled)))
        except MemoryError:
            raise
        except Exception as error:  # ONNX Runtime's exceptions share no other base.
            return _Outcome({}, " ".join(str(error).split()))

    def _agreement(self, outcome: _Outcome, expected: Mapping[str, Value]) -> Agreement:
        return agree(outcome.outputs, expected, self._tolerance)

    def _agrees(self, outcome: _Outcome, expected: Mapping[str, Value]) -> bool:
        return not outcome.failure and self._agreement(outcome, expected).ok

    def _saved(self, disabled: Collection[str] | None) -> Path | None:
        path = self._folder / f"{len(list(self._folder.iterdir()))}.onnx"
        try:
            self._runs.run(disabled, save=path)
        except Exception:  # A graph that a provider has compiled, or one of over 2 GB, cannot be saved.
            return None
        return path

    def _graph(self, disabled: Collection[str]) -> Comparison | None:
        """The ops against the graph that the other optimizers leave. None if stepping that hides the difference."""
        if (key := frozenset(disabled)) not in self._graphs:
            path, precision = self._saved(disabled), None if self._widened is None else "float32"
            self._graphs[key] = None if path is None else self._difference(lambda: self._open(path, precision))
        return self._graphs[key]

    def _marked(self) -> Comparison | None:
        """With no optimizer to disturb, every tensor may be an output."""
        names = [name for op in self._session.program.ops if not is_port(op) for name in op.outputs if name]
        try:
            tensors = self._runs.run(None, marked=names)
        except Exception:  # ONNX Runtime's exceptions share no other base.
            return None
        return self._difference(lambda: tensors)

    def _difference(self, reference: Callable[[], object]) -> Comparison | None:
        try:
            comparison = compare_with(self._widened or self._session, reference(), self._tolerance, self._progress)
        except Error:  # Some ops of an optimized graph run only as a part of it.
            return None
        if comparison.interrupted:
            raise KeyboardInterrupt
        return None if comparison.ok else comparison

    def _result(self, located: Comparison | None, cause: str, optimizers: Sequence[str] = ()) -> OptimizedCheck:
        if failure := self._untouched.failure:
            ok, error, verdict = False, math.inf, f"The optimized run fails: {failure.rstrip('.')}."
        else:
            agreement = self._agreement(self._untouched, self._stepped)
            ok, error = agreement.ok, agreement.error
            verdict = agreement.describe("The optimized run and the ops run one by one")
        located = located or interrupted(self._session, self._tolerance)
        findings = list(located.findings)
        if optimizers:
            findings = _with_remedy(findings, optimizers)
        if self._widened is not None:
            findings.append(_FLOAT16_CHAINS)
        blame = ""
        if located.suspects:
            blame = describe_culprit(located.culprit) if located.culprit else describe_suspects(located.suspects, False)
        summary = " ".join(filter(None, [verdict, cause, blame]))
        return OptimizedCheck(
            **vars(replace(located, ok=ok, error=error, findings=findings, _summary=summary, interrupted=False)),
            optimizer=next(iter(optimizers), None),
            optimizers=list(optimizers),
        )


def _outputs_of(session: Session) -> Mapping[str, Value]:
    """Recording steps every op, where `cont` may hand the whole model to ONNX Runtime."""
    if (failure := record_run(session, in_place=True).failure) is not None:
        raise failure.error or OpError(failure.message)
    return as_values(session.outputs)


def _with_remedy(findings: Sequence[Finding], optimizers: Sequence[str]) -> list[Finding]:
    """The findings, of which the first fault says what to disable."""
    advice = f"Pass disabled_optimizers={json.dumps(optimizers)} to onnxruntime.InferenceSession."
    if findings and findings[0].severity == "fault":
        return [replace(findings[0], advice=advice), *findings[1:]]
    text = f"{optimizers[0]} changes the result. No op is named, since the optimized graph cannot be saved "
    text += "and stepped, or then no longer differs."
    return [Finding("fault", "optimizer", None, text, advice=advice), *findings]
