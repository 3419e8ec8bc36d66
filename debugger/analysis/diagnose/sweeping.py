"""`sweep`: diagnosing a model on many feeds, here or on the workers of an executor."""

from __future__ import annotations

import functools
import os
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sized
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx

from opstep.analysis.diagnose.diagnosis import examine
from opstep.analysis.diagnose.feed_sets import feeds_in
from opstep.analysis.findings import Finding
from opstep.analysis.progress import Progress
from opstep.analysis.report import Report, counted, finding_to_dict
from opstep.runtime.errors import FeedError, UnknownName, UsageError
from opstep.runtime.ir.program import Op, Program
from opstep.runtime.loading import Model, load
from opstep.session import Session, debug

_IN_FLIGHT = 256
"""So many feeds wait on an executor at most, so that a generator of them need not fit in memory."""

Portable = Program | bytes | tuple[str, int]
"""A model as a worker gets it: loaded, serialised, or a path with the time of its last change."""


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
    if executor is not None and not hasattr(executor, "submit"):
        raise UsageError(f"executor must be one of concurrent.futures, not a {type(executor).__name__}.")
    program = load(source)
    if isinstance(feeds, str | os.PathLike) and (files := feeds_in(Path(feeds))):
        feeds = files
    if isinstance(feeds, str | os.PathLike) or not isinstance(feeds, Iterable) or _is_one_feed(feeds, program):
        raise UsageError(
            "feeds must be a list of feeds, a mapping from labels to feeds, or a folder of .npz files. "
            "For one, use diagnose."
        )
    if not isinstance(kept := debug_options.get("float32_ops", ()), str | Op):
        debug_options["float32_ops"] = [op.name if isinstance(op, Op) else op for op in kept]
    labelled = feeds.items() if isinstance(feeds, Mapping) else enumerate(feeds)
    failures: dict[Hashable, Finding] = {}
    examples: dict[tuple[str, str | None], tuple[Hashable, Any]] = {}
    with Progress("Sweeping, feed", len(feeds) if isinstance(feeds, Sized) else None) as progress:
        for key, feed, fault in _faults(_portable(source, program, executor), labelled, executor, debug_options):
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


def _is_one_feed(feeds: Iterable[Any], program: Program) -> bool:
    return isinstance(feeds, Mapping) and any(
        variable.name in feeds and hasattr(feeds[variable.name], "dtype") for variable in program.feeds
    )


def _portable(source: Model, program: Program, executor: Executor | None) -> Portable:
    if executor is None or isinstance(executor, ThreadPoolExecutor):
        return program
    if isinstance(source, Program):
        raise UsageError("A loaded Program cannot be sent to other processes. Give its path or its onnx.ModelProto.")
    if isinstance(source, onnx.ModelProto):
        return source.SerializeToString()
    path = Path(source).expanduser().absolute()
    return str(path), max(file.stat().st_mtime_ns for file in (path, *path.glob("*")))


def _faults(
    model: Portable, feeds: Iterable[tuple[Hashable, Any]], executor: Executor | None, options: Mapping[str, Any]
) -> Iterator[tuple[Hashable, Any, dict[str, Any] | None]]:
    if executor is None:
        yield from ((key, feed, _first_fault(model, feed, options)) for key, feed in feeds)
        return
    pending: deque[tuple[Hashable, Any, Future[dict[str, Any] | None]]] = deque()
    try:
        for key, feed in feeds:
            pending.append((key, feed, executor.submit(_first_fault, model, feed, options)))
            while pending and (len(pending) >= _IN_FLIGHT or pending[0][2].done()):
                yield *pending[0][:2], pending.popleft()[2].result()
        while pending:
            yield *pending[0][:2], pending.popleft()[2].result()
    finally:
        for _, _, future in pending:
            future.cancel()


def _first_fault(model: Portable, feed: Any, options: Mapping[str, Any]) -> dict[str, Any] | None:
    """What a worker runs. It answers in plain data, since an op belongs to the process that loaded it."""
    try:
        session = debug(model if isinstance(model, Program) else _loaded(model), feed, **options)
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


@functools.lru_cache(maxsize=1)
def _loaded(model: bytes | tuple[str, int]) -> Program:
    return load(onnx.ModelProto.FromString(model) if isinstance(model, bytes) else model[0])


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
