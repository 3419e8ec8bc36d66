"""Paddle's branches and loops, in both of its formats."""

from collections.abc import Sequence

from opstep.runtime.ops.control import Control, Entry, Rows, Turn, block_of, scalar_of
from opstep.runtime.primitives.arrays import choose
from opstep.runtime.values.tensor import Value


class _Branch(Control):
    """The op's last inputs are the variables that its blocks overwrite. Where no block runs, they stay as they were."""

    repeats = False

    def __init__(self, then: str, otherwise: str | None = None) -> None:
        self._then, self._otherwise = then, otherwise

    def enter(self, turn: Turn) -> Entry | None:
        if turn.iteration:
            return None
        choose("is_scalar_condition", turn.op.attrs.get("is_scalar_condition", True), (True,))
        role = self._then if scalar_of(turn.inputs[0], "the condition") else self._otherwise
        return None if role is None else (block_of(turn.op, role), _carried(turn, role))

    def leave(self, turn: Turn, gathered: Rows) -> Sequence[Value]:
        return turn.results if turn.iteration else _carried(turn, self._then)


class _While(Control):
    """The op takes the condition first and the loop's variables last. Its block returns the next of each."""

    def __init__(self, body: str) -> None:
        self._body = body

    def enter(self, turn: Turn) -> Entry | None:
        going = scalar_of((turn.results if turn.iteration else turn.inputs)[0], "the condition")
        return (block_of(turn.op, self._body), self.leave(turn, ())) if going else None

    def leave(self, turn: Turn, gathered: Rows) -> Sequence[Value]:
        return turn.results[1:] if turn.iteration else _carried(turn, self._body)


def _carried(turn: Turn, role: str) -> Sequence[Value]:
    return turn.inputs[max(len(turn.inputs) - len(block_of(turn.op, role).inputs), 1) :]


CONTROLS: dict[tuple[str, str], Control] = {
    ("paddle", "conditional_block"): _Branch("sub_block"),
    ("paddle", "conditional_block_infer"): _Branch("sub_block"),
    ("paddle", "while"): _While("sub_block"),
    ("pd_op", "if"): _Branch("true_block", "false_block"),
    ("pd_op", "while"): _While("body"),
}
