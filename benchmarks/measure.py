"""Timing that a busy machine disturbs little: one thread, CPU time, contenders in turn, medians."""

import gc
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


def use_one_thread() -> None:
    """Start this program again, unless it began with the limits that libraries read when they are imported."""
    if any(os.environ.get(name) != "1" for name in THREAD_LIMITS):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | dict.fromkeys(THREAD_LIMITS, "1"))


def seconds(function: Callable[[], object]) -> float:
    """The CPU time of one call. Freeing what it returns is not counted."""
    gc.collect()
    start = time.process_time()
    result = function()
    elapsed = time.process_time() - start
    del result
    return elapsed


def medians(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each contender's median time, over rounds in which all take a turn. A first round warms them up."""
    times = [[seconds(function) for function in contenders.values()] for _ in range(rounds + 1)]
    return dict(zip(contenders, map(statistics.median, zip(*times[1:], strict=True)), strict=True))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print Markdown, a row at a time."""
    print("| " + " | ".join(header) + " |\n|---|" + "--:|" * (len(header) - 1))
    for row in rows:
        print("| " + " | ".join(row) + " |", flush=True)
    print()
