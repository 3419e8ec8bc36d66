"""Setting up a run, and running one to its end with nothing kept."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opstep.runtime.backends import get_backend
from opstep.runtime.collector import collector_paused
from opstep.runtime.errors import FeedError, OpError
from opstep.runtime.execution.replay import read_live, replay
from opstep.runtime.execution.state import Setup, State
from opstep.runtime.execution.whole import run_whole
from opstep.runtime.feeds.checking import Feed, check_feed
from opstep.runtime.feeds.examples import example_feed
from opstep.runtime.feeds.sources import named_feed
from opstep.runtime.ir.program import Program, default_feed_of, overridable_of
from opstep.runtime.ir.wiring import Fetch, wired
from opstep.runtime.loading import Model, load_with_feed
from opstep.runtime.ops.user_kernels import user_kernels
from opstep.runtime.primitives.buffers import POOL
from opstep.runtime.values.ref import pinned
from opstep.runtime.values.tensor import Value, describe, to_python

GUESSED = "No feed was given and the inputs' sizes were guessed, which may be the cause: pass a real feed."


@collector_paused()
def prepare(program: Program, feed: Any, fetch: Fetch, seed: int) -> tuple[Program, Feed]:
    """The program with its feed and fetch ops, and the feed, checked against it."""
    copy = wired(program, fetch)
    defaults = default_feed_of(program)
    if feed is None and not defaults:
        checked = check_feed(example_feed(copy, seed), copy.feeds)
        made = ", ".join(f'"{given.variable.name}" {describe(given.value)}' for given in checked.columns)
        remarks = (f"No feed was given, so these are random example inputs (seed {seed}): {made}.",) if made else ()
        return copy, replace(checked, remarks=remarks, guessed=bool(made))
    named, notes = named_feed({} if feed is None else feed, program.feeds)
    named = {**defaults, **named}
    copy = wired(program, fetch, named)
    checked = check_feed(named, copy.feeds, (*program.feeds, *overridable_of(program)))
    return copy, replace(checked, remarks=(*notes, *checked.remarks))


def first_state(program: Program, feed: Feed, fifo: bool, seed: int) -> State:
    columns = zip(program.block.inputs, feed.columns, strict=True)
    refs = {name: pinned(name, given.value) for name, given in columns if not given.problem}
    return State.start(program.block, refs, fifo, seed)


def fetched(program: Program, values: Sequence[Value]) -> dict[str, Any]:
    """The outputs by name, as arrays that are the caller's own."""
    return {v.name: to_python(value, np.array) for v, value in zip(program.fetches, values, strict=True)}


def run(source: Model, feed: Any = None, *, fetch: Fetch = None, backend: str = "numpy") -> dict[str, Any]:
    """Run a model to its end, freeing each value after its last use. Returns NumPy arrays by name, in fetch order."""
    setup = Setup(get_backend(backend), user_kernels())
    program, checked = prepare(*load_with_feed(source, feed), fetch, seed=0)
    if checked.problems:
        raise FeedError(checked.problems)
    for note in checked.notes:
        warnings.warn(note, stacklevel=2)
    if (outputs := run_whole(program, checked, setup)) is not None:
        return fetched(program, outputs)
    state = first_state(program, checked, fifo=False, seed=0)
    _lease = POOL.lease()
    try:
        for _ in replay(state, lambda state: (state.first_choice(), setup)):
            pass
    except OpError as error:
        if checked.guessed:
            raise OpError(f"{error} {GUESSED}", error.op) from error.__cause__
        raise
    if left := state.unfinished():
        warnings.warn(f"The main task finished first: {left}.", stacklevel=2)
    return fetched(program, read_live(state, [state.tasks[0][0].refs[name] for name in program.block.outputs]))
