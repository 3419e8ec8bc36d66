"""What there is to say about opstep's own ops, which no file format defines."""

from typing import Literal, NamedTuple

from opstep.runtime.ir.program import OWN_DOMAIN, Op


class Port(NamedTuple):
    """A feed op or a fetch op."""

    side: Literal["feed", "fetch"]
    col: int
    variable: str
    """The model's input that it writes, or the output that it reads."""
    holder: str


def is_own(op: Op) -> bool:
    return op.domain == OWN_DOMAIN


def port_of(op: Op) -> Port | None:
    if is_own(op) and op.type == "feed":
        return Port("feed", op.attrs["col"], op.outputs[0], op.inputs[0])
    if is_own(op) and op.type == "fetch":
        return Port("fetch", op.attrs["col"], op.inputs[0], op.outputs[0])
    return None


def capacity_of(op: Op) -> int | None:
    """For an op that makes a channel: how many values that buffers."""
    return op.attrs.get("capacity", 0) if is_own(op) and op.type == "channel" else None
