"""Made-up inputs, for when a user only wants to look at a model."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from opstep.runtime.errors import FeedError
from opstep.runtime.ir.plan import plan_of
from opstep.runtime.ir.program import Block, Program, Variable
from opstep.runtime.ops.semantics import semantics_of
from opstep.runtime.primitives.arrays import check_fits
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.tensor import Tensor, format_shape

_LENGTH = 16
_IMAGE_SIDE = 224
_SAMPLES = 512
_WORKING_DTYPE = np.dtype(np.complex128)
"""An element takes at most this much while it is drawn as float64, converted and then copied into the feed."""


def example_feed(program: Program, seed: int) -> dict[str, Any]:
    """Seeded data for each input, with sizes and ranges guessed from its name and from the ops that read it."""
    rng = np.random.default_rng(seed)
    symbols: dict[str, int] = {}
    feed: dict[str, Any] = {}
    for variable in program.feeds:
        shape = _shape(variable, symbols)
        try:
            check_fits(None, shape, _WORKING_DTYPE)
            array = _values(variable, shape, program.block, rng)
        except MemoryError as error:
            raise FeedError(
                f'No feed was given, and an example for "{variable.name}" of the shape {format_shape(shape)} does not '
                "fit in free memory. Pass a feed, or look at the program alone with opstep.load."
            ) from error
        feed[variable.name] = {"tensor": array, "sequence": [array], "map": {}}[variable.kind]
        if variable.lod_level and array.ndim:
            feed[variable.name] = Tensor(array, [[0, 1]] * (variable.lod_level - 1) + [[0, len(array)]])
    return feed


def _shape(variable: Variable, symbols: dict[str, int]) -> tuple[int, ...]:
    shape = []
    for axis, size in enumerate((1,) if variable.shape is None else variable.shape):
        if not isinstance(size, int):
            guess = _size(variable, axis, (size or "").lower())
            size = symbols.setdefault(size, guess) if size else guess
        shape.append(size)
    return tuple(shape)


def _size(variable: Variable, axis: int, symbol: str) -> int:
    rank, is_float = len(variable.shape or ()), variable.dtype in FLOATS
    if variable.lod_level and axis == 0:
        return _LENGTH
    if "past" in symbol and "+" not in symbol:
        return 0
    if "batch" in symbol or axis == 0 or (axis == 1 and re.search("state|hidden", variable.name) and not symbol):
        return 1
    if rank == 4 and is_float and not re.search("seq|len|time", symbol):
        return 3 if axis == 1 and not isinstance((variable.shape or ())[3], int) else _IMAGE_SIDE
    return _SAMPLES if rank == 2 and is_float else _LENGTH


def _values(variable: Variable, shape: tuple[int, ...], block: Block, rng: np.random.Generator) -> HostArray:
    name, dtype = variable.name.lower(), variable.dtype or np.dtype(np.float32)
    values: Any
    if dtype.kind == "O":
        values = rng.choice(["one", "op", "at", "a", "time"], shape)
    elif "mask" in name:
        values = np.ones(shape)
    elif dtype.kind == "b":
        values = np.zeros(shape)
    elif dtype in FLOATS or dtype.kind == "c":
        values = rng.uniform(0.5, 1, shape) if "scale" in name else rng.standard_normal(shape)
    elif name == "sr" or "rate" in name:
        values = np.full(shape, 16000)
    elif re.search(r"len(gth)?s?$", name):
        values = np.full(shape, _LENGTH)
    else:
        limit = min(_table_sizes(variable.name, block), default=256 if dtype == np.uint8 else 0)
        values = rng.integers(0, limit, shape) if limit else np.ones(shape)
    return np.asarray(values).astype(dtype)


def _table_sizes(name: str, block: Block) -> Iterator[int]:
    """The sizes of the tables that a variable's values index."""
    plan = plan_of(block)
    names = [name]
    for current in names:
        for op in (block.ops[index] for index in plan.readers.get(current, ())):
            semantics = semantics_of(op)
            operands = semantics.operands(op, [block.variables.get(operand) for operand in op.inputs])
            places = {position for position, operand in enumerate(op.inputs) if operand == current}
            if semantics.indexes and semantics.axes is not None and operands.position("indices") in places:
                shape = operands.shape("data") or ()
                yield from (shape[axis] for axis in semantics.axes(operands) or () if isinstance(shape[axis], int))
            elif (semantics.copies or semantics.casts) and operands.position("data") in places:
                names += [output for output in op.outputs if output not in names]
