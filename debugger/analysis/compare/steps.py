"""What kind of step or value this is, as far as a comparison cares."""

import math
from collections.abc import Iterator

import numpy as np

from opstep.analysis.compare.layouts import Shape, squeezed
from opstep.recording.record import is_port
from opstep.recording.run import RecordedRun
from opstep.runtime.execution.state import Step
from opstep.runtime.ir.program import Op
from opstep.runtime.ops.declarations import Semantics
from opstep.runtime.ops.semantics import semantics_of
from opstep.runtime.values.dtypes import FLOATS, DType
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, Value

SETTING = 8
"""A constant of up to so many elements is a setting, like an attribute, rather than a weight."""
_FEW_INTEGERS = 16
"""So few integers are a shape, an index or a flag. They are often equal by chance, and say nothing of the data."""


def meaning(step: Step) -> Semantics:
    return semantics_of(step.op, step.kernel)


def written(run: RecordedRun) -> Iterator[tuple[Step, Ref]]:
    """Every value that a step wrote. A fetch op that only passes one on is left out."""
    for step in run.steps:
        if not (is_port(step.op, "fetch") and step.inputs[0].key >= 0):
            yield from ((step, ref) for ref in step.outputs if ref.name)


def stored_values(run: RecordedRun) -> set[int]:
    """The keys of the values that are only a stored constant in another form, such as a dequantized weight."""
    stored: set[int] = set()
    for step in run.steps:
        if all(ref.key < 0 or ref.key in stored for ref in step.inputs):
            semantics = meaning(step)
            if semantics.copies or semantics.casts or semantics.fills or semantics.family == "quantize":
                stored.update(ref.key for ref in step.outputs)
    return stored


def quantizes(run: RecordedRun) -> bool:
    return any(meaning(step).quantizes for step in run.steps)


def data_of(step: Step) -> Ref:
    """The operand that a step works on."""
    return step.inputs[meaning(step).operands(step.op).position("data") or 0]


def slot(ref: Ref, step: Step) -> int:
    """Which of its step's outputs a value is."""
    return ref.key - step.outputs[0].key


def is_same_op(a: Op, b: Op | None) -> bool:
    """Whether two ops are the same op of the same model, though attributes and weights may have been changed."""
    return b is not None and (a.name, a.type, a.inputs, a.outputs) == (b.name, b.type, b.inputs, b.outputs)


def are_twins(step: Step, other: Step | None) -> bool:
    return other is not None and is_same_op(step.op, other.op)


def is_data(dtype: DType | None, shape: Shape | None) -> bool:
    return shape is not None and math.prod(shape) > (0 if dtype in FLOATS else _FEW_INTEGERS)


def is_weight(shape: Shape | None) -> bool:
    return shape is not None and math.prod(shape) > SETTING


def is_matrix(shape: Shape | None) -> bool:
    """Whether a constant of this shape makes its op a layer. Converters fold vectors, but keep the count of these."""
    return shape is not None and is_weight(shape) and len(squeezed(shape)) > 1


def is_telling(value: Value) -> bool:
    """Whether being equal to another tensor says that the two are counterparts. All zeros say nothing."""
    if not (isinstance(value, Tensor) and is_data(value.dtype, value.shape)) or value.dtype.kind in "Oc":
        return False
    array = value.numpy()
    if array.size == 1:
        return bool(np.isfinite(array).all() and (array != np.round(array)).all())
    return bool(((array != array.flat[0]) & (array == array)).any())
