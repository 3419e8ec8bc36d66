"""`sweep`: diagnosing a model on many feeds, here or on the workers of an executor."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sized
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

from opstep.analysis.diagnose.diagnosis import examine
from opstep.analysis.findings import Finding
from opstep.analysis.progress import Progress
from opstep.analysis.report import Report, counted, finding_to_dict
from opstep.analysis.workers import Portable, check_executor, labelled, mapped_on, portable, program_of
from opstep.runtime.errors import FeedError, UnknownName
from opstep.runtime.ir.program import Op, Program
from opstep.runtime.loading import Model, load
from opstep.session import Session, debug

_IN_FLIGHT = 256
"""So many feeds wait on an executor at most, so that a generator of them need not fit in memory."""


@dataclass(repr=False, eq=False)
class Sweep(Report):
    """Made by `opstep.sweep`."""

    failures: dict[Hashable, Finding]
    """For each feed that fails, by its number or key, the fault. Its `op` is the culprit."""
    count: int
    """How many feeds were run."""
    findings: list[Finding]
    """The faults, one for each culprit and kind, the commonest first."""
    _reopen: functools.partial[Session] | None
    interrupted: bool = False

    @property
    def suspects(self) -> list[Op]:
        """The culprits, the commonest first."""
        return list({finding.op.name: finding.op for finding in self.findings if finding.op}.values())

    @property
    def call(self) -> int:
        """That of the first finding."""
        return self.findings[0].call if self.findings else 1

    @property
    def ok(self) -> bool:
        return not self.failures and not self.interrupted

    @functools.cached_property
    def session(self) -> Session | None:
        """On the feed of the first finding, at its culprit. None if no feed fails. It is run when first asked for."""
        if self._reopen is None:
            return None
        diagnosis = examine(self._reopen(), own=True)
        if self._show is not None:
            self._show(diagnosis.session, diagnosis)
        return diagnosis.session

    def _show_now(self) -> None:
        """There is no session to show anything in until someone asks for it."""

    @property
    def summary(self) -> str:
        lead = "Interrupted. " if self.interrupted else ""
        return f"{lead}{len(self.failures):,} of {counted(self.count, 'feed')} failed."

    def to_dict(self) -> dict[str, Any]:
        failures = {str(key): finding_to_dict(finding) for key, finding in self.failures.items()}
        blame = {"suspects": [op.name for op in self.suspects], "call": self.call}
        return {"ok": self.ok, "count": self.count, **blame, "failures": failures, **super().to_dict()}


def sweep(
    source: Model, feeds: Iterable[Any] | Mapping[Any, Any], *, executor: Executor | None = None, **debug_options: Any
) -> Sweep:
    """Diagnose a model on each feed, and list those that have a fault.

    `feeds` is an iterable of feeds, a mapping from labels to feeds, or a folder of .npz files. `executor` is any of
    `concurrent.futures`, such as a process pool or Dask's `client.get_executor()`. Its workers need opstep, and the
    model's path if it has one. The other options are those of `opstep.debug`.
    """
    check_executor(executor)
    program = load(source)
    cases = labelled(feeds, program, "For one, use diagnose.")
    if not isinstance(kept := debug_options.get("float32_ops", ()), str | Op):
        debug_options["float32_ops"] = [op.name if isinstance(op, Op) else op for op in kept]
    work = functools.partial(_first_fault, portable(source, program, executor), options=debug_options)
    failures: dict[Hashable, Finding] = {}
    examples: dict[tuple[str, str | None], tuple[Hashable, Any]] = {}
    with Progress("Sweeping, feed", len(cases) if isinstance(cases, Sized) else None) as progress:
        for key, feed, fault in mapped_on(executor, work, cases, _IN_FLIGHT):
            if fault is not None:
                failures[key] = _finding(fault, program)
                examples.setdefault((fault["kind"], fault["op"]), (key, feed))
            progress.advance(f"{len(failures):,} failed")
    counts = Counter((finding.kind, finding.op.name if finding.op else None) for finding in failures.values())
    findings: list[Finding] = []
    reopen = None
    for cause, count in counts.most_common():
        key, feed = examples[cause]
        others = f" and {count - 1:,} more" if count > 1 else ""
        position = None if findings else failures[key].position
        findings.append(
            replace(failures[key], message=f"Feed {key!r}{others}: {failures[key].message}", position=position)
        )
        reopen = reopen or functools.partial(debug, program, feed, **debug_options)
    return Sweep(failures, progress.done, findings, reopen, progress.interrupted)


def _first_fault(model: Portable, feed: Any, options: Mapping[str, Any]) -> dict[str, Any] | None:
    """What a worker runs. It answers in plain data, since an op belongs to the process that loaded it."""
    try:
        session = debug(program_of(model), feed, **options)
    except FeedError as error:
        return finding_to_dict(Finding("fault", "feed", None, str(error), advice="Mend that feed, or leave it out."))
    diagnosis = examine(session, own=True, quiet=True)
    if diagnosis.interrupted:
        raise KeyboardInterrupt
    if diagnosis.ok:
        return None
    fault, *others = (finding for finding in diagnosis.findings if finding.severity == "fault")
    message = " ".join([fault.message, *(other.message for other in others if other.kind == "origin")])
    return finding_to_dict(replace(fault, message=message)) | {"type": fault.op and fault.op.type}


def _finding(fault: dict[str, Any], program: Program) -> Finding:
    def find(name: str) -> Op | None:
        try:
            return program.op(name)
        except UnknownName:  # A feed or fetch op, or one of the standard's definition of another.
            return None

    fields = {name: value for name, value in fault.items() if name != "type"}
    op = fault["op"] and (find(fault["op"]) or Op(fault["op"], fault["type"], (), ()))
    index = None if fault["index"] is None else tuple(fault["index"])
    return Finding(**{**fields, "op": op, "index": index, "path": tuple(filter(None, map(find, fault["path"])))})
