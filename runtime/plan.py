"""Which op of a block must wait for which, and when a value has been read for the last time."""

from functools import cached_property
from weakref import WeakSet

from opstep.runtime.channels import has_effect
from opstep.runtime.collector import collector_paused
from opstep.runtime.layouts import PLAIN
from opstep.runtime.program import OWN_DOMAIN, Block, Op
from opstep.runtime.ref import Ref, pinned
from opstep.runtime.tensor import Tensor

STORED: WeakSet[Tensor] = WeakSet()
"""Every block's weights. They are known by identity, since a block may get one as an input, under another name."""


def column(holder: str, col: int) -> str:
    """The name under which a scope keeps one column of a feed or fetch holder."""
    return f"{holder}[{col}]"


class Plan:
    """Facts about a block that every run of it shares. Ops are known by their index in the block."""

    @collector_paused()
    def __init__(self, block: Block) -> None:
        self._ops = block.ops
        self.reads = list(map(reads_of, block.ops))
        self.writes = list(map(writes_of, block.ops))
        self.uses = [_with_captures(op, reads) for op, reads in zip(block.ops, self.reads, strict=True)]
        """What an op reads, itself or through its blocks."""
        self.weights: dict[str, Ref] = {name: pinned(name, weight) for name, weight in block.weights.items()}
        STORED.update(block.weights.values())

        self.writers: dict[str, list[int]] = {}
        for index, names in enumerate(self.writes):
            for name in names:
                self.writers.setdefault(name, []).append(index)
        self.readers: dict[str, list[int]] = {}
        for index, names in enumerate(self.uses):
            for name in names:
                self.readers.setdefault(name, []).append(index)
        self.writers.pop("", None)
        self.readers.pop("", None)
        self.captures = tuple(name for name in (*self.readers, *block.outputs) if name not in block.variables)
        """The names that this block takes from those around it."""

        self.effects = [index for index, op in enumerate(block.ops) if has_effect(op) or _holds_effects(op)]
        """The ops that keep their order."""
        self.layouts = {name: variable.layout for name, variable in block.variables.items() if variable.layout != PLAIN}

        self.predecessors = self._predecessors({*block.inputs, *block.weights})
        self.successors: list[list[int]] = [[] for _ in block.ops]
        for index, before in enumerate(self.predecessors):
            for predecessor in before:
                self.successors[predecessor].append(index)
        self.counts = [len(before) for before in self.predecessors]
        self.sources = [index for index, count in enumerate(self.counts) if not count]

        self.releases: list[list[tuple[str, list[int]]]] = [[] for _ in block.ops]
        """The names that may be freed after an op, if their readers are done. The likeliest to lag is listed first."""
        for name in {*block.inputs, *self.writers}.difference(block.outputs):
            readers, writers = self.readers.get(name, []), self.writers.get(name, ())
            release = name, readers[::-1]
            for index in readers if readers and len(writers) < 2 else (*readers, *writers):
                self.releases[index].append(release)

    @cached_property
    def indices(self) -> dict[str, int]:
        """By op name."""
        return {op.name: index for index, op in enumerate(self._ops)}

    def _predecessors(self, given: set[str]) -> list[tuple[int, ...]]:
        """Read-after-write and, where a name is written more than once, write-after-read and write-after-write."""
        predecessors = []
        last_writer: dict[str, int] = {}
        read_since: dict[str, list[int]] = {
            name: [] for name, writers in self.writers.items() if len(writers) > 1 or name in given
        }
        previous_effect = dict(zip(self.effects[1:], self.effects, strict=False))
        for index, uses in enumerate(self.uses):
            before = [previous_effect[index]] if index in previous_effect else []
            for name in uses:
                if name not in last_writer and name not in given and name in self.writers:
                    before.append(self.writers[name][0])  # The file is unsorted.
                    continue
                if name in last_writer:
                    before.append(last_writer[name])
                if name in read_since:
                    read_since[name].append(index)
            for name in self.writes[index]:
                if name in read_since:
                    before += [other for other in (*read_since[name], last_writer.get(name, index)) if other != index]
                    read_since[name] = []
                if name:
                    last_writer[name] = index
            predecessors.append(tuple(dict.fromkeys(before) if len(before) > 1 else before))
        return predecessors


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
