"""Ops that run blocks: branches, loops and function calls.

Such an op gets a turn when it becomes ready, and another each time its block has finished. Like a kernel, a turn is a
pure function of its values, so the executor can repeat it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opstep.runtime.ir.program import Block, Op, Variable
from opstep.runtime.primitives.arrays import choose, namespace
from opstep.runtime.values.device import HOST
from opstep.runtime.values.tensor import Tensor, Value, array_of, describe, device_of, wrap

Entry = tuple[Block, Sequence[Value]]
Rows = Sequence[Sequence[Value]]


@dataclass(frozen=True, slots=True)
class Turn:
    op: Op
    inputs: Sequence[Value]
    iteration: int
    """How many times a block has run."""
    results: Sequence[Value]
    """What it returned the last time."""


class Control(ABC):
    repeats = True

    @abstractmethod
    def enter(self, turn: Turn) -> Entry | None:
        """The block to run now and its inputs, or None when the op is finished."""

    @abstractmethod
    def leave(self, turn: Turn, gathered: Rows) -> Sequence[Value]:
        """The op's outputs. `gathered` has a row for each iteration."""

    def first_gathered(self, op: Op) -> int | None:
        """The block's outputs from this index on are kept from every iteration."""
        return None


class Call(Control):
    repeats = False

    def __init__(self, block: Block) -> None:
        self._block = block

    def enter(self, turn: Turn) -> Entry | None:
        omitted = [None] * (len(self._block.inputs) - len(turn.inputs))
        return None if turn.iteration else (self._block, [*turn.inputs, *omitted])

    def leave(self, turn: Turn, gathered: Rows) -> Sequence[Value]:
        return turn.results[: len(turn.op.outputs)]


class _If(Control):
    repeats = False

    def enter(self, turn: Turn) -> Entry | None:
        if turn.iteration:
            return None
        return _block(turn.op, "then_branch" if _scalar(turn.inputs[0], "the condition") else "else_branch"), []

    def leave(self, turn: Turn, gathered: Rows) -> Sequence[Value]:
        return turn.results


class _Loop(Control):
    def enter(self, turn: Turn) -> Entry | None:
        # Where the op has no condition, the standard says to ignore the body's. ONNX Runtime obeys it, and
        # exporters rely on that to express `break`.
        trips = turn.inputs[0] if turn.inputs else None
        going, *carried = self._state(turn)
        if (trips is not None and turn.iteration >= _scalar(trips, "the trip count")) or not _scalar(
            going, "the condition"
        ):
            return None
        return _block(turn.op, "body"), [wrap(np.array(turn.iteration, np.int64)), going, *carried]

    def leave(self, turn: Turn, gathered: Rows) -> Sequence[Value]:
        declared = _declared_outputs(turn.op)[self.first_gathered(turn.op) :]
        stacks = [_stack([row[i] for row in gathered], 0, variable) for i, variable in enumerate(declared)]
        return [*self._state(turn)[1:], *stacks]

    def first_gathered(self, op: Op) -> int:
        return max(len(op.inputs) - 1, 1)

    def _state(self, turn: Turn) -> Sequence[Value]:
        if turn.iteration:
            return turn.results[: self.first_gathered(turn.op)]
        going = turn.inputs[1] if len(turn.inputs) > 1 else None
        return [wrap(np.array(True)) if going is None else going, *turn.inputs[2:]]


class _Scan(Control):
    def enter(self, turn: Turn) -> Entry | None:
        states = self.first_gathered(turn.op)
        scanned = [_tensor(value) for value in turn.inputs[states:]]
        axes = _per_value(turn.op, "scan_input_axes", len(scanned))
        lengths = {x.shape[axis] for x, axis in zip(scanned, axes, strict=True)}
        if len(lengths) != 1:
            raise ValueError(f"the scanned inputs must be equally long, got {sorted(lengths)}")
        if turn.iteration in lengths:
            return None
        backwards = _per_value(turn.op, "scan_input_directions", len(scanned))
        slices = [
            _slice(x, axis, -1 - turn.iteration if reverse else turn.iteration)
            for x, axis, reverse in zip(scanned, axes, backwards, strict=True)
        ]
        return _block(turn.op, "body"), [*(turn.results or turn.inputs)[:states], *slices]

    def leave(self, turn: Turn, gathered: Rows) -> Sequence[Value]:
        states = self.first_gathered(turn.op)
        declared = _declared_outputs(turn.op)[states:]
        axes = _per_value(turn.op, "scan_output_axes", len(declared))
        backwards = _per_value(turn.op, "scan_output_directions", len(declared))
        stacks = [
            _stack([row[i] for row in gathered][:: -1 if backwards[i] else 1], axes[i], variable)
            for i, variable in enumerate(declared)
        ]
        return [*(turn.results or turn.inputs)[:states], *stacks]

    def first_gathered(self, op: Op) -> int:
        return len(op.inputs) - int(op.attrs["num_scan_inputs"])


class _BatchedScan(Control):
    """Scan at opset 8: a batch of sequences, each of its own length, one after another."""

    def enter(self, turn: Turn) -> Entry | None:
        states, lengths = self._layout(turn)
        item = int(np.searchsorted(np.cumsum(lengths), turn.iteration, side="right"))
        if item == len(lengths):
            return None
        time = turn.iteration - sum(lengths[:item])
        rows = [_slice(_tensor(value), 0, item) for value in turn.inputs[1:]]
        backwards = _per_value(turn.op, "directions", len(rows) - states)
        slices = [
            _slice(row, 0, lengths[item] - 1 - time if reverse else time)
            for row, reverse in zip(rows[states:], backwards, strict=True)
        ]
        return _block(turn.op, "body"), [*(turn.results if time else rows)[:states], *slices]

    def leave(self, turn: Turn, gathered: Rows) -> Sequence[Value]:
        states, lengths = self._layout(turn)
        rows = [[_tensor(value).numpy() for value in row] for row in gathered]
        size = _tensor(turn.inputs[-1]).shape[:2]
        outputs = [np.array(value) for value in turn.inputs[1 : 1 + states]]
        outputs += [np.zeros(size + first.shape, first.dtype) for first in rows[0][states:]]
        steps = ((item, time) for item, length in enumerate(lengths) for time in range(length))
        for (item, time), row in zip(steps, rows, strict=True):
            for i, value in enumerate(row):
                outputs[i][item if i < states else (item, time)] = value
        return [wrap(output) for output in outputs]

    def first_gathered(self, op: Op) -> int:
        return 0

    def _layout(self, turn: Turn) -> tuple[int, list[int]]:
        batch, longest = _tensor(turn.inputs[-1]).shape[:2]
        lengths = [longest] * batch if turn.inputs[0] is None else _tensor(turn.inputs[0]).numpy().tolist()
        return len(turn.inputs) - 1 - turn.op.attrs["num_scan_inputs"], lengths


class _SequenceMap(Control):
    def enter(self, turn: Turn) -> Entry | None:
        lengths = {len(value) for value in turn.inputs if isinstance(value, tuple)}
        if len(lengths) != 1:
            raise ValueError(f"the sequences must be equally long, got {sorted(lengths)}")
        if turn.iteration in lengths:
            return None
        return _block(turn.op, "body"), [v[turn.iteration] if isinstance(v, tuple) else v for v in turn.inputs]

    def leave(self, turn: Turn, gathered: Rows) -> Sequence[Value]:
        return [tuple(row[i] for row in gathered) for i in range(len(turn.op.outputs))]

    def first_gathered(self, op: Op) -> int:
        return 0


class _Branch(Control):
    """The op's last inputs are the variables that its blocks overwrite. Where no block runs, they stay as they were."""

    repeats = False

    def __init__(self, then: str, otherwise: str | None = None) -> None:
        self._then, self._otherwise = then, otherwise

    def enter(self, turn: Turn) -> Entry | None:
        if turn.iteration:
            return None
        choose("is_scalar_condition", turn.op.attrs.get("is_scalar_condition", True), (True,))
        role = self._then if _scalar(turn.inputs[0], "the condition") else self._otherwise
        return None if role is None else (_block(turn.op, role), _carried(turn, role))

    def leave(self, turn: Turn, gathered: Rows) -> Sequence[Value]:
        return turn.results if turn.iteration else _carried(turn, self._then)


class _While(Control):
    """The op takes the condition first and the loop's variables last. Its block returns the next of each."""

    def __init__(self, body: str) -> None:
        self._body = body

    def enter(self, turn: Turn) -> Entry | None:
        going = _scalar((turn.results if turn.iteration else turn.inputs)[0], "the condition")
        return (_block(turn.op, self._body), self.leave(turn, ())) if going else None

    def leave(self, turn: Turn, gathered: Rows) -> Sequence[Value]:
        return turn.results[1:] if turn.iteration else _carried(turn, self._body)


def _carried(turn: Turn, role: str) -> Sequence[Value]:
    return turn.inputs[max(len(turn.inputs) - len(_block(turn.op, role).inputs), 1) :]


_CONTROLS: dict[tuple[str, str], Control] = {
    ("", "If"): _If(),
    ("", "Loop"): _Loop(),
    ("", "Scan"): _Scan(),
    ("", "SequenceMap"): _SequenceMap(),
    ("paddle", "conditional_block"): _Branch("sub_block"),
    ("paddle", "conditional_block_infer"): _Branch("sub_block"),
    ("paddle", "while"): _While("sub_block"),
    ("pd_op", "if"): _Branch("true_block", "false_block"),
    ("pd_op", "while"): _While("body"),
}


def control_of(op: Op) -> Control | None:
    if "function" in op.blocks:
        return Call(op.blocks["function"])
    key = op.domain, op.type
    return _BatchedScan() if key == ("", "Scan") and op.version < 9 else _CONTROLS.get(key)


def _block(op: Op, role: str) -> Block:
    if role not in op.blocks:
        raise ValueError(f'the attribute "{role}" is missing')
    return op.blocks[role]


def _declared_outputs(op: Op) -> list[Variable]:
    body = _block(op, "body")
    return [body.variables.get(name) or Variable(name) for name in body.outputs]


def _per_value(op: Op, attribute: str, count: int) -> Sequence[int]:
    values: Sequence[int] = op.attrs.get(attribute, [0] * count)
    if len(values) != count:
        raise ValueError(f'"{attribute}" must have {count} entries, got {len(values)}')
    return values


def _tensor(value: Value) -> Tensor:
    if not isinstance(value, Tensor):
        raise ValueError(f"a tensor is needed, got {describe(value)}")
    return value


def _scalar(value: Value, what: str) -> Any:
    if not isinstance(value, Tensor) or value.size != 1:
        raise ValueError(f"{what} must have exactly one element, got {describe(value)}")
    return value.numpy().item()


def _slice(x: Tensor, axis: int, index: int) -> Tensor:
    return wrap(array_of(x)[(*[slice(None)] * (axis % len(x.shape)), index, ...)], device_of(x))


def _stack(values: Sequence[Value], axis: int, declared: Variable) -> Tensor:
    if not values:
        shape = [size if isinstance(size, int) else 0 for size in declared.shape or ()]
        shape.insert(axis % (len(shape) + 1), 0)
        return wrap(np.empty(shape, declared.dtype or np.float32))
    tensors = [_tensor(value) for value in values]
    if len(kinds := {(x.dtype, x.shape): x for x in tensors}) > 1:
        first, second = map(describe, list(kinds.values())[:2])
        raise ValueError(f'"{declared.name}" must have the same type in every iteration, got {first} and {second}')
    device = device_of(tensors[0])
    if device is HOST or any(device_of(x) is not device for x in tensors):
        return wrap(np.stack([x.numpy() for x in tensors], axis))
    arrays = [array_of(x) for x in tensors]
    return wrap(namespace(arrays[0]).stack(arrays, axis=axis), device)
