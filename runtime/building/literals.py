"""From what people write in Python to dtypes, shapes, constants and attributes."""

import operator
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from opstep.runtime.errors import UsageError, did_you_mean, listed
from opstep.runtime.ir.program import Variable
from opstep.runtime.values.dtypes import DTYPES_BY_NAME, FLOATS, DType, dtype_name, onnx_code
from opstep.runtime.values.tensor import Tensor, host_copy, wrap

_DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "stash_type")


def as_dtype(dtype: Any) -> DType:
    """A dtype by its name, or in any form that NumPy knows. Python's `float` and `int` are float32 and int64."""
    if dtype is float or dtype is str:
        dtype = "float32" if dtype is float else "string"
    try:
        name = dtype if isinstance(dtype, str) or dtype is None else dtype_name(np.dtype(dtype))
    except (TypeError, ValueError):
        name = None
    if name not in DTYPES_BY_NAME:
        raise UsageError(
            f'{dtype!r} is not a dtype, such as "float32" or "int64".{did_you_mean(name or "", DTYPES_BY_NAME)}'
        )
    return DTYPES_BY_NAME[name]


def as_shape(shape: Any) -> tuple[int | str | None, ...] | None:
    if shape is None:
        return None
    if isinstance(shape, list | tuple) and all(
        size is None or isinstance(size, str) or (isinstance(size, Integral) and int(size) >= -1) for size in shape
    ):
        return tuple(None if n in (None, -1, "", "?") else n if isinstance(n, str) else int(n) for n in shape)
    raise UsageError(f'A shape is a list of sizes, names and None, such as ["batch", 3], not {shape!r}.')


def as_int(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise UsageError(f"{what} must be a whole number, not {value!r}.") from None


def is_literal(value: Any) -> bool:
    """Whether a value has no dtype of its own, and so takes that of the operands beside it."""
    if isinstance(value, list | tuple | range):
        return not any(isinstance(item, np.ndarray) for item in value)
    return isinstance(value, int | float | str)


def as_tensor(value: Any, dtype: DType | None = None) -> Tensor:
    """A copy of `value`. A conversion may round a float, but may not change an integer or make one of a fraction."""
    array = host_copy(value)
    if dtype is None:
        return wrap(array.astype(np.float32) if is_literal(value) and array.dtype.kind == "f" else array)
    if array.size and (array.dtype.kind == "O") != (dtype.kind == "O"):
        raise UsageError(f"{_shown(value)} cannot be {dtype_name(dtype)}.")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if dtype not in FLOATS and dtype.kind != "c" and not (converted.astype(array.dtype) == array).all():
            raise UsageError(f"{_shown(value)} cannot be {dtype_name(dtype)} and keep its value.")
        if dtype.kind == "u" and (array < 0).any():
            raise UsageError(f"{_shown(value)} cannot be {dtype_name(dtype)}, which has no sign.")
    return wrap(converted)


def _shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 40 else f"The {type(value).__name__}"


def literal_dtype(schema: Any, position: int, dtypes: Sequence[DType | None]) -> DType | None:
    """The dtype that an op needs for a literal at `position`, given those of its other inputs, if that settles it."""
    if schema is None or not schema.inputs:
        return None
    formals = [schema.inputs[min(index, len(schema.inputs) - 1)] for index in range(len(dtypes))]
    wanted = formals[position]
    if wanted.is_homogeneous:
        for formal, dtype in zip(formals, dtypes, strict=True):
            if dtype is not None and formal.type_str == wanted.type_str:
                return dtype
    if schema.name == "Pow" and (floats := [dtype for dtype in dtypes if dtype in FLOATS]):
        return floats[0]
    if len(wanted.types) > 1:
        return None
    (only,) = wanted.types
    name = only.removeprefix("tensor(").removesuffix(")")
    return DTYPES_BY_NAME.get({"float": "float32", "double": "float64"}.get(name, name))


def as_attribute(schema: Any, name: str, value: Any) -> Any:
    """An attribute in the form that `Op.attrs` holds."""
    declared = ""
    if schema is not None:
        if name not in schema.attributes:
            known = sorted(schema.attributes)
            hint = did_you_mean(name, known) or (f" It has {listed(known, 12)}." if known else "")
            if any(formal.name == name for formal in schema.inputs):
                hint = f" At this opset it is an input: {', '.join(formal.name for formal in schema.inputs)}."
            raise UsageError(f'{schema.name} has no attribute "{name}".{hint}')
        declared = schema.attributes[name].type.name
    if name in _DTYPE_ATTRIBUTES and declared == "INT" and not isinstance(value, Integral):
        return onnx_code(as_dtype(value))
    if declared == "TENSOR" or (not declared and isinstance(value, np.ndarray | Tensor)):
        array = as_tensor(value).numpy()
        return array.reshape(-1) if schema is not None and schema.name == "ConstantOfShape" else array
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(value, list | tuple | range):
        if declared and not declared.endswith("S"):
            raise UsageError(f'The attribute "{name}" of {schema.name} takes one value, not {value!r}.')
        return tuple(_item(name, item, declared) for item in value)
    return _item(name, value, declared)


def _item(name: str, value: Any, declared: str) -> Any:
    if isinstance(value, Integral | np.bool_):
        return float(value) if declared.startswith("FLOAT") else int(value)
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, str | Variable):
        return value
    raise UsageError(f'The attribute "{name}" must be a number, a string, a list of them or an array, not {value!r}.')
