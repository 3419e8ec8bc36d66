"""Running a program in one piece, on a backend that can, when nothing will look at its steps.

Making the piece costs more than one stepped run, so a program is stepped the first time, unless `expect_many_runs` has
been called for it. Only a program with no blocks runs whole, since its number of steps must be known.
"""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from opstep.runtime.backends.base import WholeRun
from opstep.runtime.execution.state import Setup
from opstep.runtime.feeds.checking import Feed
from opstep.runtime.ir.plan import plan_of
from opstep.runtime.ir.program import Program
from opstep.runtime.values.tensor import Tensor, Value


@dataclass
class _Known:
    """What has been worked out about one program."""

    op_kinds: set[tuple[str, str]]
    wanted_on: set[str] = field(default_factory=set)
    runs: dict[str, WholeRun | None] = field(default_factory=dict)
    """Both by the backend's name."""


_known: WeakKeyDictionary[Program, _Known] = WeakKeyDictionary()


def expect_many_runs(program: Program, setup: Setup) -> None:
    _known_about(program).wanted_on.add(setup.backend.name)


def run_whole(program: Program, feed: Feed, setup: Setup) -> list[Value] | None:
    """The outputs, as stepping would give them. None means that the program has to be stepped, as it is if it fails."""
    backend = setup.backend
    if not backend.has_whole_runs or setup.precision is not None or feed.problems:
        return None
    known, inputs = _known_about(program), [given.value for given in feed.columns if isinstance(given.value, Tensor)]
    if len(inputs) < len(feed.columns) or not known.op_kinds.isdisjoint(setup.kernels):
        return None
    if backend.name not in known.wanted_on:
        known.wanted_on.add(backend.name)
        return None
    if backend.name not in known.runs:
        known.runs[backend.name] = backend.whole_run(program) if _is_straight(program) else None
    run = known.runs[backend.name]
    return None if run is None else run(inputs)


def _known_about(program: Program) -> _Known:
    if program not in _known:
        _known[program] = _Known({(op.domain, op.type) for op in program.ops})
    return _known[program]


def _is_straight(program: Program) -> bool:
    """Whether each op takes one step, and writes variables of its own in the logical layout."""
    plan = plan_of(program.block)
    overwrites = any(len(writers) > 1 or name in program.block.weights for name, writers in plan.writers.items())
    return not (overwrites or plan.layouts or plan.effects or any(op.blocks for op in program.ops))
