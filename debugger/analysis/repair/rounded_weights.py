"""The large weights that a mixed-precision file stores narrow, even for an op that computes in float32.

An op mostly needs float32 for its sums and its results. Its weights then need not take twice the room.
"""

from collections.abc import Collection
from dataclasses import replace
from types import MappingProxyType
from weakref import WeakKeyDictionary

import numpy as np

from opstep.analysis.diagnose.health import peak_of
from opstep.runtime.dialects.onnx.rewriting.narrowing import CAST_BYTES
from opstep.runtime.execution.precision import stored_as
from opstep.runtime.ir.program import Program, ops_by_name
from opstep.runtime.values.dtypes import DType, limits

_PROGRAMS: WeakKeyDictionary[Program, dict[tuple[DType, frozenset[str]], Program]] = WeakKeyDictionary()
"""A backend keeps what it has compiled for as long as the program lives, so all runs of a search share one."""


def roundable(program: Program, dtype: DType, fed: Collection[str]) -> frozenset[str]:
    """The main block's large float32 weights that `dtype` has the range for, and that are no input or output."""
    ports = {*fed, *(variable.name for variable in program.fetches)}
    return frozenset(
        name
        for name, weight in program.block.weights.items()
        if weight.dtype == np.float32
        and weight.size * weight.dtype.itemsize > CAST_BYTES
        and name not in ports
        and peak_of(weight) <= float(limits(dtype).max)
    )


def read_by(program: Program, ops: Collection[str], weights: frozenset[str]) -> frozenset[str]:
    """Those of the weights that these ops read, themselves or inside their blocks."""
    outer = [op for name, op in ops_by_name(program).items() if name in ops]
    inner = [each for op in outer for block in op.blocks.values() for _, each in block.walk()]
    return weights.intersection(name for op in (*outer, *inner) for name in op.inputs)


def with_rounded(program: Program, dtype: DType, weights: frozenset[str]) -> Program:
    """The program with these weights in `dtype`. It runs only under `precision=`, which converts what each op reads."""
    programs = _PROGRAMS.setdefault(program, {})
    if (dtype, weights) not in programs:
        stored = {name: stored_as(w, dtype) if name in weights else w for name, w in program.block.weights.items()}
        programs[dtype, weights] = replace(program, block=replace(program.block, weights=MappingProxyType(stored)))
    return programs[dtype, weights]
