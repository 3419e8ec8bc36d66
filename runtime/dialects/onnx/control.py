"""ONNX's branches and loops."""

from collections.abc import Sequence

import numpy as np

from opstep.runtime.ir.program import Op, Variable
from opstep.runtime.ops.control import Control, Entry, Rows, Turn, block_of, scalar_of
from opstep.runtime.primitives.arrays import namespace
from opstep.runtime.values.device import HOST
from opstep.runtime.values.tensor import Tensor, Value, array_of, describe, device_of, wrap


class _If(Control):
    repeats = False

    def enter(self, turn: Turn) -> Entry | None:
        if turn.iteration:
            return None
        return block_of(turn.op, "then_branch" if scalar_of(turn.inputs[0], "the condition") else "else_branch"), []

    def leave(self, turn: Turn, gathered: Rows) -> Sequence[Value]:
        return turn.results


class _Loop(Control):
    def enter(self, turn: Turn) -> Entry | None:
        # Where the op has no condition, the standard says to ignore the body's. ONNX Runtime obeys it, and
        # exporters rely on that to express `break`.
        trips = turn.inputs[0] if turn.inputs else None
        going, *carried = self._state(turn)
        if trips is not None and turn.iteration >= scalar_of(trips, "the trip count"):
            return None
        if not scalar_of(going, "the condition"):
            return None
        return block_of(turn.op, "body"), [wrap(np.array(turn.iteration, np.int64)), going, *carried]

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
        return block_of(turn.op, "body"), [*(turn.results or turn.inputs)[:states], *slices]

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
        return block_of(turn.op, "body"), [*(turn.results if time else rows)[:states], *slices]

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
        return block_of(turn.op, "body"), [v[turn.iteration] if isinstance(v, tuple) else v for v in turn.inputs]

    def leave(self, turn: Turn, gathered: Rows) -> Sequence[Value]:
        return [tuple(row[i] for row in gathered) for i in range(len(turn.op.outputs))]

    def first_gathered(self, op: Op) -> int:
        return 0


_CONTROLS: dict[str, Control] = {"If": _If(), "Loop": _Loop(), "Scan": _Scan(), "SequenceMap": _SequenceMap()}


def control_for(op: Op) -> Control | None:
    if op.domain:
        return None
    if op.type == "Scan" and op.version < 9:
        return _BatchedScan()
    return _CONTROLS.get(op.type)


def _declared_outputs(op: Op) -> list[Variable]:
    body = block_of(op, "body")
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
