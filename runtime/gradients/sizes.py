"""What is sure about the types of a program's variables, whatever it is fed.

A wrong size here would be a wrong gradient, so the sizes that a file declares for its intermediate values are not
used, and two inputs are not taken to be equally long just because their sizes have the same name.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from opstep.runtime.building.inference import infer
from opstep.runtime.ir.plan import plan_of
from opstep.runtime.ir.program import Op, Program, Variable, overridable_of
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.tensor import Tensor


def constants_of(program: Program) -> dict[str, Tensor]:
    """The weights that neither a feed nor an op can replace."""
    changing = {*plan_of(program.block).writers, *(variable.name for variable in overridable_of(program))}
    return {name: weight for name, weight in program.block.weights.items() if name not in changing}


def sure_types(program: Program, ops: Sequence[Op]) -> dict[str, Variable]:
    """Every open size gets a symbol of its own, so sizes with the same symbol are equal. `ops` must be sorted."""
    symbols = (f"#{number}" for number in itertools.count())
    declared, constants = program.block.variables, constants_of(program)
    types = {name: Variable(name, weight.dtype, weight.shape) for name, weight in program.block.weights.items()}
    for variable in (*program.feeds, *overridable_of(program)):
        types[variable.name] = _with_symbols(with_open_sizes(variable), symbols)
    for op in ops:
        inputs = [types.get(name) for name in op.inputs]
        try:
            outputs = infer(op, inputs, [constants.get(name) for name in op.inputs])
        except ValueError:
            outputs = [Variable("")] * len(op.outputs)
        for name, variable in zip(op.outputs, outputs, strict=True):
            if op.attrs.get("ceil_mode") and variable.shape:  # The rule of older opsets can be one too large.
                variable = replace(variable, shape=variable.shape[:2] + (None,) * len(variable.shape[2:]))
            if name:
                types[name] = _with_symbols(_completed(variable, declared[name], inputs), symbols)
    return types


def with_open_sizes(variable: Variable) -> Variable:
    """The variable without its symbols."""
    return replace(variable, shape=variable.shape and tuple(n if isinstance(n, int) else None for n in variable.shape))


def _with_symbols(variable: Variable, symbols: Iterator[str]) -> Variable:
    return replace(variable, shape=variable.shape and tuple(next(symbols) if n is None else n for n in variable.shape))


def _completed(inferred: Variable, declared: Variable, inputs: Sequence[Variable | None]) -> Variable:
    """Where inference is silent, the file gives the dtype and the rank. A dtype that stays open counts as float."""
    known = declared if inferred.dtype is None else inferred
    floats = (variable.dtype for variable in inputs if variable and variable.dtype in FLOATS)
    dtype = next(floats, np.dtype(np.float32)) if known.dtype is None else known.dtype
    shape = inferred.shape
    if shape is None and declared.shape is not None:
        shape = (None,) * len(declared.shape)
    return Variable(declared.name, dtype, shape, known.kind, known.optional)
