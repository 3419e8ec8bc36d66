"""Remembering the results of shape arithmetic.

An exported model works out the same few sizes again in every layer, and half of a decoder's ops do nothing else. A
backend runs such an op once for each set of operands, and the other ops of its kind take that result.
"""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

from opstep.runtime.ir.program import Op
from opstep.runtime.ops.attributes import frozen
from opstep.runtime.ops.registry import Kernel
from opstep.runtime.values.tensor import Tensor, Value, shape_contents

_MOST_RESULTS = 4096


class Kind(NamedTuple):
    """Stands for all the ops that have one kernel, opset and set of attributes."""

    identity: object
    measures: bool
    """The kernel reads only its operand's shape."""


def kind_of(op: Op, kernel: Kernel | None, inputs: Sequence[Value]) -> Kind | None:
    """None if the op, given such inputs, is no shape arithmetic or depends on more than its kind and its operands."""
    if kernel is None or kernel.runner or kernel.is_random or op.blocks or op.slots or len(op.outputs) != 1:
        return None
    measures = bool(kernel.semantics.measures) and len(inputs) == 1
    if not measures and shape_contents(inputs) is None:
        return None
    return _kind(kernel, op.version, frozen(op.attrs), measures)


@lru_cache(maxsize=1024)
def _kind(kernel: Kernel, version: int, attributes: Hashable, measures: bool) -> Kind:
    return Kind(object(), measures)


def key_of(kind: Kind, inputs: Sequence[Value]) -> Hashable | None:
    """What the result depends on, or None if these operands are not shapes."""
    if kind.measures:
        value = inputs[0]
        return (kind.identity, value.dtype, value.shape) if type(value) is Tensor else None
    contents = shape_contents(inputs)
    return None if contents is None else (kind.identity, contents)


def remember(results: dict[Hashable, Value], key: Hashable, value: Value) -> None:
    if shape_contents([value]):
        if len(results) >= _MOST_RESULTS:
            results.clear()
        results[key] = value
