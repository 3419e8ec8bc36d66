"""Running an analysis on many feeds, here or on the workers of an executor."""

import functools
import os
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import onnx

from opstep.analysis.diagnose.feed_sets import feeds_in
from opstep.runtime.errors import UsageError
from opstep.runtime.ir.program import Program
from opstep.runtime.loading import Model, load

K = TypeVar("K")
T = TypeVar("T")
R = TypeVar("R")

Portable = Program | bytes | tuple[str, int]
"""A model as a worker gets it: loaded, serialised, or a path with the time of its last change."""


def check_executor(executor: object) -> None:
    if executor is not None and not hasattr(executor, "submit"):
        raise UsageError(f"executor must be one of concurrent.futures, not a {type(executor).__name__}.")


def labelled(feeds: Any, program: Program, for_one: str) -> Iterable[tuple[Hashable, Any]]:
    """Each feed with its key, its file's name or its number. It has a length if `feeds` has one."""
    if isinstance(feeds, str | os.PathLike) and (files := feeds_in(Path(feeds))):
        feeds = files
    if isinstance(feeds, str | os.PathLike) or not isinstance(feeds, Iterable) or _is_one_feed(feeds, program):
        raise UsageError(
            f"feeds must be a list of feeds, a mapping from labels to feeds, or a folder of .npz files. {for_one}"
        )
    if isinstance(feeds, Mapping):
        return feeds.items()
    return list(enumerate(feeds)) if isinstance(feeds, list | tuple) else enumerate(feeds)


def _is_one_feed(feeds: Iterable[Any], program: Program) -> bool:
    return isinstance(feeds, Mapping) and any(
        variable.name in feeds and hasattr(feeds[variable.name], "dtype") for variable in program.feeds
    )


def portable(source: Model, program: Program, executor: Executor | None) -> Portable:
    if executor is None or isinstance(executor, ThreadPoolExecutor):
        return program
    if isinstance(source, onnx.ModelProto):
        return source.SerializeToString()
    if not isinstance(source, str | os.PathLike):
        raise UsageError("A loaded Program cannot be sent to other processes. Give its path or its onnx.ModelProto.")
    path = Path(source).expanduser().absolute()
    return str(path), max(file.stat().st_mtime_ns for file in (path, *path.glob("*")))


def program_of(model: Portable) -> Program:
    """On a worker, which loads each model once."""
    return model if isinstance(model, Program) else _loaded(model)


@functools.lru_cache(maxsize=2)
def _loaded(model: bytes | tuple[str, int]) -> Program:
    return load(onnx.ModelProto.FromString(model) if isinstance(model, bytes) else model[0])


def mapped_on(
    executor: Executor | None, work: Callable[[T], R], cases: Iterable[tuple[K, T]], in_flight: int
) -> Iterator[tuple[K, T, R]]:
    """Each key and case with its result, in order. Only `in_flight` cases wait, so they need not all fit in memory."""
    if executor is None:
        yield from ((key, case, work(case)) for key, case in cases)
        return
    pending: deque[tuple[K, T, Future[R]]] = deque()
    try:
        for key, case in cases:
            pending.append((key, case, executor.submit(work, case)))
            while pending and (len(pending) >= in_flight or pending[0][2].done()):
                yield *pending[0][:2], pending.popleft()[2].result()
        while pending:
            yield *pending[0][:2], pending.popleft()[2].result()
    finally:
        for _, _, future in pending:
            future.cancel()
