"""A session's profile, grouped in each way that the panel offers. The rows of each way add up to the whole."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from opstep.inspection.inspector import Inspector
from opstep.runtime.ir.program import Op
from opstep.session import Session


class Cost(NamedTuple):
    name: str
    steps: int
    seconds: float
    bytes: int
    backends: frozenset[str]
    """Where the steps ran."""


class Costs:
    """Those of the steps up to the session's position."""

    def __init__(self, session: Session) -> None:
        seen = Inspector(session)
        self.ops: dict[str, Op] = {}
        backends = defaultdict(set)
        for step in seen.steps.since(0):
            if step.position >= seen.position:
                break
            self.ops[step.op.name] = step.op
            backends[step.op.name].add(step.ran_on)
        rows = session.profile().ops
        self.by_op = [Cost(row.name, row.steps, row.seconds, row.bytes, frozenset(backends[row.name])) for row in rows]
        self.whole = _total("", self.by_op)

    def by_type(self) -> list[Cost]:
        return self._grouped(self.by_op, lambda op: op.type)

    def by_backend(self) -> list[Cost]:
        """An op that ran on several, as in a loop, counts for them together."""
        groups = defaultdict(list)
        for cost in self.by_op:
            groups[" + ".join(sorted(cost.backends))].append(cost)
        return [_total(name, costs) for name, costs in groups.items()]

    def by_module(self, parent: tuple[str, ...]) -> list[Cost]:
        """The modules directly inside one. The row named "" has the ops that are in none of them."""
        depth = len(parent)
        inside = [cost for cost in self.by_op if self.ops[cost.name].module[:depth] == parent]
        return self._grouped(inside, lambda op: op.module[depth] if len(op.module) > depth else "")

    def _grouped(self, costs: Iterable[Cost], group_of: Callable[[Op], str]) -> list[Cost]:
        groups = defaultdict(list)
        for cost in costs:
            groups[group_of(self.ops[cost.name])].append(cost)
        return [_total(name, members) for name, members in groups.items()]


def _total(name: str, costs: list[Cost]) -> Cost:
    return Cost(
        name,
        sum(cost.steps for cost in costs),
        sum(cost.seconds for cost in costs),
        sum(cost.bytes for cost in costs),
        frozenset(backend for cost in costs for backend in cost.backends),
    )
