"""A session's profile, grouped in each way that the panel offers."""

from collections import defaultdict
from typing import NamedTuple

from opstep.inspection.inspector import Inspector
from opstep.runtime.ir.program import Op
from opstep.session import Session


class Cost(NamedTuple):
    name: str
    steps: int
    seconds: float
    bytes: int
    op: Op | None = None
    """For a row that is one op."""


def costs_of(session: Session) -> dict[str, list[Cost]]:
    """The cost of the steps so far, by "op", by "type" and by "module"."""
    profile = session.profile()
    ops = {step.op.name: step.op for step in Inspector(session).steps.since(0)}
    by_op = [Cost(row.name, row.steps, row.seconds, row.bytes, ops[row.name]) for row in profile.ops]
    types = defaultdict(list)
    for cost in by_op:
        types[ops[cost.name].type].append(cost)
    return {
        "op": by_op,
        "type": [_total(name, costs) for name, costs in types.items()],
        "module": [Cost(row.name, row.steps, row.seconds, row.bytes) for row in profile.modules],
    }


def _total(name: str, costs: list[Cost]) -> Cost:
    return Cost(
        name,
        sum(cost.steps for cost in costs),
        sum(cost.seconds for cost in costs),
        sum(cost.bytes for cost in costs),
    )
