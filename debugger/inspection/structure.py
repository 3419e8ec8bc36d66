"""How the ops of one block are wired, whatever the run does. An op is known by its index in the block."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

from opstep.inspection.links import Links
from opstep.runtime.ir.plan import plan_of
from opstep.runtime.ir.program import OWN_DOMAIN, Block, Op


class Structure:
    def __init__(self, block: Block) -> None:
        plan = plan_of(block)
        self._block, self._plan = block, plan
        self.indices: Mapping[str, int] = plan.indices
        """By op name."""
        self.reads: Sequence[tuple[str, ...]] = plan.reads
        self.writes: Sequence[tuple[str, ...]] = plan.writes
        self.uses: Sequence[tuple[str, ...]] = plan.uses
        """What each op reads, itself or through its blocks."""
        self.channel_ops: Sequence[int] = plan.effects
        """The ops that keep their order, because they or their blocks use channels."""
        self.own_ops = [index for index, op in plan.special.items() if op.domain == OWN_DOMAIN]
        """Those that no file format defines, such as feeds and fetches."""

    def writers(self, name: str) -> Sequence[int]:
        return self._plan.writers.get(name, ())

    def readers(self, name: str) -> Sequence[int]:
        return self._plan.readers.get(name, ())

    def layout(self, name: str) -> str | None:
        """How a variable is stored, if not in the logical order."""
        return self._plan.layouts.get(name)

    @property
    def captures(self) -> Sequence[str]:
        """The names that the block takes from those around it."""
        return self._plan.captures

    @cached_property
    def links(self) -> Links:
        return Links(self._block)

    def partners(self, op: Op) -> Sequence[int]:
        """A gradient op's forward op, or a forward op's gradient ops."""
        if op.forward is None:
            return self._gradient_ops.get(op.name, ())
        return [self.indices[op.forward]] if op.forward in self.indices else []

    @cached_property
    def _gradient_ops(self) -> Mapping[str, list[int]]:
        found = defaultdict(list)
        for index, op in enumerate(self._block.ops):
            if op.forward is not None:
                found[op.forward].append(index)
        return found


def structure_of(block: Block) -> Structure:
    structure: Structure | None = vars(block).get("structure")
    if structure is None:
        structure = vars(block)["structure"] = Structure(block)
    return structure
