"""A whole program as one unoptimised ONNX Runtime session, where that is sure to give the bits that its steps give."""

from collections.abc import Iterator, Sequence

import numpy as np

from opstep.runtime.backends.base import WholeRun
from opstep.runtime.dialects.onnx.ort_providers import CPU, new_session
from opstep.runtime.dialects.onnx.writer import write_model
from opstep.runtime.ir.program import EMPTY, OWN_DOMAIN, Block, Op, Program, Variable
from opstep.runtime.ops.dialect import kernel_of, writable_as_onnx
from opstep.runtime.ops.semantics import semantics_of
from opstep.runtime.values.dtypes import NARROW_FLOATS, DType
from opstep.runtime.values.tensor import Tensor, Value, wrap

_FLOAT_TYPES = ("tensor(float)", "tensor(double)")


def whole_run(program: Program) -> WholeRun | None:
    """None for a program that has to be stepped."""
    block = program.block
    ops = [op for op in block.ops if not (op.domain == OWN_DOMAIN and op.type in ("feed", "fetch"))]
    if not all(map(_runs_alike, ops)) or not NARROW_FLOATS.isdisjoint(_dtypes_set(program, ops)):
        return None
    inputs, outputs = ([variable.name for variable in side] for side in (program.feeds, program.fetches))
    divisors = list(_unchecked_divisors(block, ops))
    declared = {variable.name: Variable(variable.name, variable.dtype) for variable in program.feeds}
    graph = Block(block.name, tuple(ops), tuple(inputs), tuple(dict.fromkeys([*outputs, *divisors])), declared, EMPTY)
    try:
        weights = {name: weight.numpy() for name, weight in block.weights.items()}
        session = new_session(write_model(graph), CPU, weights=weights)
    except Exception:  # ONNX Runtime's exceptions share no other base. Stepping will run the op or say why it cannot.
        return None
    types = {output.name: output.type for output in session.get_outputs()}
    if any(types[name] not in _FLOAT_TYPES for name in divisors):
        return None

    def run(values: Sequence[Tensor]) -> list[Value] | None:
        try:
            results = session.run(outputs, {name: value.numpy() for name, value in zip(inputs, values, strict=True)})
        except Exception:  # Stepping finds the op that fails.
            return None
        return [wrap(result) for result in results] if all(type(result) is np.ndarray for result in results) else None

    return run


def _runs_alike(op: Op) -> bool:
    """A random op draws opstep's own numbers when it is stepped."""
    kernel = kernel_of(op)
    return writable_as_onnx(op) and not (kernel is not None and "rng" in (kernel.keywords or ()))


def _dtypes_set(program: Program, ops: Sequence[Op]) -> Iterator[DType | None]:
    """Those that the feeds, the weights and the ops' attributes bring in.

    In a whole run, the CPU provider keeps a chain of float16 ops in float32, where steps round after each op.
    """
    yield from (variable.dtype for variable in program.feeds)
    yield from (weight.dtype for weight in program.block.weights.values())
    for op in ops:
        yield from (value.dtype for value in op.attrs.values() if isinstance(value, np.ndarray))
        if result_dtype := semantics_of(op).result_dtype:
            yield result_dtype(op)


def _unchecked_divisors(block: Block, ops: Sequence[Op]) -> Iterator[str]:
    """Those that are not positive constants. An integer division by 0 or -1 can end the process."""
    for op in ops:
        semantics = semantics_of(op)
        if semantics.divides and (position := semantics.operands(op).position("divisor")) is not None:
            weight = block.weights.get(op.inputs[position])
            if weight is None or (weight.dtype.kind in "iu" and not (weight.numpy() > 0).all()):
                yield op.inputs[position]
