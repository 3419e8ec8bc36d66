"""Running the ops that a loop uses on a sequence in a time that does not grow with the sequence.

A kernel takes a sequence as a list of arrays, and making that list costs time for each item. These ops need one item
at most, so their kernels get a sequence of just that one. Anything unusual, such as a mistake, takes the plain path.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from opstep.runtime.ir.program import Op
from opstep.runtime.ops.calling import Occurrence, Result
from opstep.runtime.ops.dialect import Runner
from opstep.runtime.ops.registry import Kernel
from opstep.runtime.values.sequences import appended
from opstep.runtime.values.tensor import Tensor, Value, wrap

Items: TypeAlias = tuple[Value, ...]
Run: TypeAlias = Callable[[Sequence[Value]], Result]
"""Runs the op on other inputs."""


def _insert(run: Run, sequence: Items, others: Sequence[Value]) -> Result | None:
    if not 1 <= len(others) <= 2:
        return None
    item, position = [*others, None][:2]
    if position is not None and _integer(position) != len(sequence):
        return None
    (pair,), note, seconds = run([sequence[-1:], item, None][: 1 + len(others)])
    assert isinstance(pair, tuple)
    last, added = sequence[-1], pair[-1]
    # A session's precision may have converted the item, and then it has to convert all the others too.
    if not (isinstance(last, Tensor) and isinstance(added, Tensor) and last.dtype == added.dtype):
        return None
    return (appended(sequence, added),), note, seconds


def _at(run: Run, sequence: Items, others: Sequence[Value]) -> Result | None:
    position = _integer(others[0]) if len(others) == 1 else None
    if position is None or not -len(sequence) <= position < len(sequence):
        return None
    return run([(sequence[position],), wrap(np.array(0, np.int64))])


def _length(run: Run, sequence: Items, others: Sequence[Value]) -> Result | None:
    _, note, seconds = run([sequence[:1], *others])
    return (wrap(np.array(len(sequence), np.int64)),), note, seconds


def _identity(run: Run, sequence: Items, others: Sequence[Value]) -> Result | None:
    (short,), note, seconds = run([sequence[-1:], *others])
    assert isinstance(short, tuple)
    if getattr(short[0], "dtype", None) != getattr(sequence[-1], "dtype", None):
        return None
    return (sequence,), note, seconds


def _integer(value: Value) -> int | None:
    if isinstance(value, Tensor) and not value.shape and value.dtype in (np.int32, np.int64):
        return int(value.numpy())
    return None


SHORTCUTS = {"SequenceInsert": _insert, "SequenceAt": _at, "SequenceLength": _length, "Identity": _identity}
"""Each takes a sequence that is not empty and the op's other inputs. It gives None where it does not apply."""


def run_shortcut(
    runner: Runner, op: Op, kernel: Kernel | None, inputs: Sequence[Value], occurrence: Occurrence
) -> Result | None:
    """For an op whose type is in `SHORTCUTS`. None means that it takes the plain path."""
    if not inputs or not isinstance(inputs[0], tuple) or not inputs[0]:
        return None
    if kernel is None or kernel.user or op.domain or len(op.outputs) != 1:
        return None
    return SHORTCUTS[op.type](lambda few: runner(op, kernel, few, occurrence), inputs[0], inputs[1:])
