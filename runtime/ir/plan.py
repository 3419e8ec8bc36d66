"""Which op of a block must wait for which, and which ops read and write each name."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import Any
from weakref import WeakSet

from opstep.runtime.collector import collector_paused
from opstep.runtime.ir.program import OWN_DOMAIN, Block, Op
from opstep.runtime.ir.variables import declarations
from opstep.runtime.values.layouts import PLAIN
from opstep.runtime.values.ref import Ref, pinned
from opstep.runtime.values.tensor import Tensor

STORED: WeakSet[Tensor] = WeakSet()
"""Every block's weights. They are known by identity, since a block may get one as an input, under another name."""

STAND_INS: WeakSet[Tensor] = WeakSet()
"""The tensors that take a weight's place: a user's edit of it, or its copy in another precision."""


def is_weight(tensor: Tensor) -> bool:
    return tensor in STORED or tensor in STAND_INS


_EFFECTS = frozenset({"channel", "send", "recv", "close", "select", "go"})
"""The ops on channels and tasks, which keep their order within a block."""


def has_effect(op: Op) -> bool:
    return op.domain == OWN_DOMAIN and op.type in _EFFECTS


def column(holder: str, col: int) -> str:
    """The name under which a scope keeps one column of a feed or fetch holder."""
    return f"{holder}[{col}]"


class Plan:
    """Facts about a block that every run of it shares. Ops are known by their index in the block."""

    @collector_paused()
    def __init__(self, block: Block) -> None:
        self._ops, self._variables = block.ops, block.variables
        self.outputs = dict.fromkeys(block.outputs)
        self.weights: dict[str, Ref] = {name: pinned(name, weight) for name, weight in block.weights.items()}
        STORED.update(block.weights.values())
        declared = declarations(block.variables).items()
        self.layouts = {name: variable.layout for name, variable in declared if variable and variable.layout != PLAIN}

        self.reads = [op.inputs for op in block.ops]
        self.writes = [op.outputs for op in block.ops]
        self.uses = self.reads.copy()
        """What an op reads, itself or through its blocks."""
        self.routes: list[Any] = [None] * len(block.ops)
        """Room for the executor to note how each op runs, the first time that it does."""
        self.effects: list[int] = []
        """The ops that keep their order."""
        self.special = {index: op for index, op in enumerate(block.ops) if op.domain == OWN_DOMAIN or op.blocks}
        """opstep's own ops, and those with blocks. Whoever wants these need not pass over all the others."""
        for index, op in self.special.items():
            self.reads[index], self.writes[index] = reads_of(op), writes_of(op)
            self.uses[index] = _with_captures(op, self.reads[index])
            if has_effect(op) or _holds_effects(op):
                self.effects.append(index)

        self.readers = _by_name(self.uses)
        given = {*block.inputs, *block.weights}
        written = list(filter(None, chain.from_iterable(self.writes)))
        distinct = set(written)
        overwritten = given & distinct
        if len(distinct) < len(written):
            overwritten.update(name for name, count in Counter(written).items() if count > 1)
        self.unread = overwritten | distinct.difference(self.readers)
        """The names whose value may have no reader left as soon as it is written."""

        self.successors = self._successors(overwritten, given)
        self.counts = [0] * len(block.ops)
        for successor in chain.from_iterable(self.successors):
            self.counts[successor] += 1
        self.sources = [index for index, count in enumerate(self.counts) if not count]

    @cached_property
    def indices(self) -> dict[str, int]:
        """By op name."""
        return {op.name: index for index, op in enumerate(self._ops)}

    @cached_property
    @collector_paused()
    def writers(self) -> dict[str, list[int]]:
        return _by_name(self.writes)

    @cached_property
    @collector_paused()
    def predecessors(self) -> list[list[int]]:
        predecessors: list[list[int]] = [[] for _ in self._ops]
        for index, successors in enumerate(self.successors):
            for successor in successors:
                predecessors[successor].append(index)
        return predecessors

    @cached_property
    def captures(self) -> tuple[str, ...]:
        """The names that this block takes from those around it."""
        return tuple(name for name in (*self.readers, *self.outputs) if name not in self._variables)

    def _successors(self, overwritten: set[str], given: set[str]) -> list[Sequence[int]]:
        """An op is followed by the readers of what it writes. Most ops share that list with `readers`."""
        readers = self.readers
        if overwritten:
            readers = {name: indices for name, indices in readers.items() if name not in overwritten}
        successors: list[Sequence[int]] = [
            readers.get(names[0], ()) if len(names) == 1 else sorted({i for n in names for i in readers.get(n, ())})
            for names in self.writes
        ]
        more = defaultdict(set)
        for before, after in chain(pairwise(self.effects), *(self._hazards(n, n in given) for n in overwritten)):
            more[before].add(after)
        for before, others in more.items():
            successors[before] = sorted(others.union(successors[before]))
        return successors

    def _hazards(self, name: str, given: bool) -> Iterator[tuple[int, int]]:
        """For a name with several values in turn: write-after-write, read-after-write and write-after-read."""
        writers = self.writers[name]
        yield from pairwise(writers)
        for reader in self.readers.get(name, ()):
            earlier = bisect_left(writers, reader)
            if not earlier and not given:  # The file is unsorted.
                yield writers[0], reader
                continue
            if earlier:
                yield writers[earlier - 1], reader
            if earlier < len(writers) and writers[earlier] != reader:
                yield reader, writers[earlier]


def _by_name(names_by_op: Sequence[tuple[str, ...]]) -> dict[str, list[int]]:
    """For each name, the ops that list it, once each and in order."""
    found: dict[str, list[int]] = {}
    for index, names in enumerate(names_by_op):
        for name in names:
            if name not in found:
                found[name] = [index]
            elif found[name][-1] != index:
                found[name].append(index)
    found.pop("", None)
    return found


def plan_of(block: Block) -> Plan:
    plan: Plan | None = vars(block).get("plan")
    if plan is None:
        plan = vars(block)["plan"] = Plan(block)
    return plan


def reads_of(op: Op) -> tuple[str, ...]:
    return (column(op.inputs[0], op.attrs["col"]),) if op.type == "feed" and op.domain == OWN_DOMAIN else op.inputs


def writes_of(op: Op) -> tuple[str, ...]:
    return (column(op.outputs[0], op.attrs["col"]),) if op.type == "fetch" and op.domain == OWN_DOMAIN else op.outputs


def _holds_effects(op: Op) -> bool:
    return bool(op.blocks) and any(plan_of(block).effects for block in op.blocks.values())


def _with_captures(op: Op, reads: tuple[str, ...]) -> tuple[str, ...]:
    if not op.blocks:
        return reads
    return tuple(dict.fromkeys([*reads, *(name for block in op.blocks.values() for name in plan_of(block).captures)]))
