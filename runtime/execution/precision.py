"""Running a model in another float type than the one it is stored in."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from opstep.runtime.errors import UsageError, did_you_mean, listed
from opstep.runtime.ir.plan import STAND_INS, STORED
from opstep.runtime.ir.program import Block, Op, Program
from opstep.runtime.ops.calling import Occurrence, Result
from opstep.runtime.ops.dialect import Runner, dialect_of
from opstep.runtime.ops.registry import Kernel
from opstep.runtime.ops.semantics import semantics_of
from opstep.runtime.primitives.arrays import astype
from opstep.runtime.values.device import HOST, HostArray
from opstep.runtime.values.dtypes import DType, limits
from opstep.runtime.values.tensor import Tensor, Value, array_of, device_of, lod_of, with_lod, wrap

PRECISIONS: dict[str, DType] = {name: np.dtype(name) for name in ("float16", "bfloat16", "float32", "float64")}
_FOLLOWING = frozenset(PRECISIONS.values())
"""Floats of 8 bits or fewer are quantized data, and stay as they are."""
_FLOAT32 = PRECISIONS["float32"]

_FEW = 4096
"""A constant up to this size is looked at for the notes before any op has read it."""

_COPIES: WeakKeyDictionary[Tensor, dict[DType, tuple[Tensor, bool, bool]]] = WeakKeyDictionary()
"""For each stored constant and dtype: the copy that all sessions share, and whether it was too large or too small."""


class Precision:
    """Converts each op's operands as it reads them. What it writes keeps the op's dtype until the next op reads it."""

    def __init__(self, dtype: DType, float32_ops: Iterable[str] = ()) -> None:
        self.dtype = dtype
        self.float32_ops = tuple(float32_ops)
        self._kept = set(self.float32_ops)
        self._converted: tuple[object, list[tuple[str, Tensor]]] = None, []
        """The constants that `notes` looks at, with what they were found for: panels ask after every step."""

    def dtype_for(self, op: Op) -> DType:
        return _FLOAT32 if op.name in self._kept else self.dtype

    def enter(self, op: Op, block: Block) -> None:
        """What is inside a float32 op is float32 too."""
        if op.name in self._kept:
            self._kept.update(inner.name for inner in block.ops)

    def operands(self, op: Op, inputs: Sequence[Value]) -> list[Value]:
        """The inputs as the op sees them."""
        dtype = self.dtype_for(op)
        semantics = semantics_of(op)
        if semantics.reinterprets and semantics.result_dtype is not None:
            width = semantics.result_dtype(op).itemsize
            dtype = dtype if dtype.itemsize == width else PRECISIONS.get(f"float{8 * width}", dtype)
        fixed = dialect_of(op).float32_inputs(op)
        return [converted(value, _FLOAT32 if i in fixed else dtype) for i, value in enumerate(inputs)]

    def run(
        self, runner: Runner, op: Op, kernel: Kernel | None, inputs: Sequence[Value], occurrence: Occurrence
    ) -> Result:
        dtype, operands = self.dtype_for(op), self.operands(op, inputs)
        if kernel is None:  # ONNX Runtime has its rarer ops in float32 alone.
            operands = [converted(value, _FLOAT32) for value in operands]
        outputs, note, seconds = runner(cast_to(op, dtype), kernel, operands, occurrence)
        if kernel is None and dtype.itemsize > 4:
            note = f"{note or 'ran on ONNX Runtime'}; computed in float32"
        if semantics_of(op, kernel).fills:
            outputs = [_clamped(v, dtype)[0] if isinstance(v, Tensor) and _changes(v, dtype) else v for v in outputs]
        return [converted(value, dtype) for value in outputs], note, seconds

    def notes(self, program: Program) -> list[str]:
        """Which constants are clamped. A large one is named once an op has read it."""
        large: dict[str, None] = {}
        small: dict[str, None] = {}
        if self._converted[0] != (key := (program.block, len(self._kept))):
            constants = (item for item in self._constants(program) if _changes(item[1], self.dtype))
            self._converted = key, sorted(constants, key=lambda item: item[1].size)
        for name, tensor in self._converted[1]:
            if tensor.size <= _FEW or self.dtype in _COPIES.get(tensor, ()):
                for names, clamped in zip((large, small), _copy(tensor, self.dtype)[1:], strict=True):
                    if clamped:
                        names[name] = None
        ends = limits(self.dtype)
        return [
            f"Constants too {size} for {self.dtype.name} were clamped to ±{float(limit):.5g}: {listed(names, 3)}."
            for names, size, limit in [(large, "large", ends.max), (small, "small", ends.smallest_subnormal)]
            if names
        ]

    def _constants(self, program: Program) -> Iterable[tuple[str, Tensor]]:
        blocks = [program.block, *(block for _, op in program.block.walk() for block in op.blocks.values())]
        ops = [op for _, op in program.block.walk() if op.name not in self._kept]
        read = {name for op in ops for name in op.inputs}
        yield from (item for block in blocks for item in block.weights.items() if item[0] in read)
        for op in ops:
            semantics = semantics_of(op)
            if semantics.fills and op.outputs and (fill := semantics.operands(op).array("value")) is not None:
                yield op.outputs[0], wrap(fill)


def choose_precision(program: Program, precision: Any, float32_ops: Iterable[Op | str]) -> Precision | None:
    """From the options of `opstep.debug`."""
    given = [float32_ops] if isinstance(float32_ops, str | Op) else float32_ops
    if not isinstance(given, Iterable):
        raise UsageError(f"float32_ops must be a list of ops or of their names, not {float32_ops!r}.")
    names = [program.op(op.name if isinstance(op, Op) else str(op)).name for op in given]
    if precision is None:
        if names:
            raise UsageError('float32_ops are exceptions to a precision, so give one too, such as precision="float16".')
        return None
    if not isinstance(precision, str) or precision not in PRECISIONS:
        hint = did_you_mean(str(precision).replace("fp", "float").replace("bf1", "bfloat1"), PRECISIONS)
        raise UsageError(f"precision must be None or one of {listed(PRECISIONS)}, not {precision!r}.{hint}")
    inner = [op.name for name in names for block in program.op(name).blocks.values() for _, op in block.walk()]
    return Precision(PRECISIONS[precision], dict.fromkeys([*names, *inner]))


def converted(value: Value, dtype: DType) -> Value:
    """A value with its floats in `dtype`. A stored constant is clamped into range, and anything else overflows."""
    if isinstance(value, tuple):
        return tuple(converted(item, dtype) for item in value)
    if not isinstance(value, Tensor) or not _changes(value, dtype):
        return value
    if value in STORED:
        return _copy(value, dtype)[0]
    device = device_of(value)
    with np.errstate(all="ignore"):
        if device is not HOST and device.holds(dtype):
            with device.lock:
                return with_lod(wrap(astype(array_of(value), dtype), device), lod_of(value))
        return with_lod(wrap(value.numpy().astype(dtype)), lod_of(value))


def stored_as(tensor: Tensor, dtype: DType) -> Tensor:
    """A stored constant as an op in `dtype` reads it."""
    return _copy(tensor, dtype)[0]


def _changes(tensor: Tensor, dtype: DType) -> bool:
    return tensor.dtype != dtype and tensor.dtype in _FOLLOWING


def _copy(tensor: Tensor, dtype: DType) -> tuple[Tensor, bool, bool]:
    copies = _COPIES.setdefault(tensor, {})
    if dtype not in copies:
        copies[dtype] = _clamped(tensor, dtype)
        STAND_INS.add(copies[dtype][0])
    return copies[dtype]


@np.errstate(all="ignore")
def _clamped(tensor: Tensor, dtype: DType) -> tuple[Tensor, bool, bool]:
    """No finite number becomes infinite, and no other number becomes zero."""
    source = tensor.numpy()
    result: HostArray = source.astype(dtype)
    if dtype.itemsize > source.itemsize:
        return wrap(result), False, False
    # In the bits of a float, the greatest finite number is one below infinity, and the least is one above zero.
    bits = result.view(f"u{dtype.itemsize}")
    magnitude = bits & ((1 << 8 * dtype.itemsize - 1) - 1)
    large = (magnitude == np.array(np.inf, dtype).view(bits.dtype)) & np.isfinite(source)
    small = (magnitude == 0) & (source != 0)
    bits -= large
    bits += small
    return wrap(result), bool(large.any()), bool(small.any())


@functools.lru_cache(maxsize=1 << 12)
def cast_to(op: Op, dtype: DType) -> Op:
    """A cast to a float that follows the precision, as a cast to `dtype`. Any other op stays as it is."""
    semantics = semantics_of(op)
    if not semantics.casts or semantics.result_dtype is None or semantics.with_result_dtype is None:
        return op
    if semantics.operands(op).array("dtype") is None or semantics.result_dtype(op) not in _FOLLOWING:
        return op
    return semantics.with_result_dtype(op, dtype)
