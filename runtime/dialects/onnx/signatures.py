"""What the standard says about the dtypes of an op's inputs and outputs."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

from opstep.runtime.dialects.onnx.schemas import schema_of
from opstep.runtime.ops.failures import WrongDtype
from opstep.runtime.values.dtypes import FLOATS, INTS, NARROW_FLOATS, DType, dtype_name

Roundings: TypeAlias = tuple[DType | None, ...]
"""For each output, the narrow float that a float32 result is rounded to, if any. The last one repeats."""

_KINDS = {
    "floats": ("float", "bfloat", "double"),
    "integers": ("int", "uint"),
    "bool": ("bool",),
    "strings": ("string",),
    "complex numbers": ("complex",),
}


@functools.lru_cache(maxsize=4096)
def check_dtypes(domain: str, op_type: str, version: int, dtypes: tuple[DType | None, ...]) -> Roundings | None:
    """Refuse inputs that NumPy would promote in silence. Gives None unless one of them is a narrow float.

    Only the kind of a dtype has to be one that the op takes, since a session may run any model in bfloat16.
    """
    schema = schema_of(domain, op_type, version)
    bound = {} if schema is None else _bind(schema, schema_of(domain, op_type), dtypes)
    if NARROW_FLOATS.isdisjoint(dtypes):
        return None
    first = next(dtype for dtype in dtypes if dtype in FLOATS)
    if schema is None:
        targets: list[DType | None] = [first]
    else:  # A type that no input has is set by an attribute, as with LayerNormalization's mean.
        targets = [bound.get(output.type_str) for output in schema.outputs]
    return tuple(dtype if dtype in NARROW_FLOATS else None for dtype in targets)


def _bind(schema: Any, newest: Any, dtypes: Sequence[DType | None]) -> dict[str, DType]:
    """The dtype that the inputs give to each of the schema's type parameters."""
    formals = list(schema.inputs)
    if formals and formals[-1].option.name == "Variadic":
        formals += formals[-1:] * (len(dtypes) - len(formals))
    if not schema.min_input <= len(dtypes) <= schema.max_input:
        needed = f"at least {schema.min_input}" if len(dtypes) < schema.min_input else f"at most {schema.max_input}"
        raise ValueError(f"the number of inputs must be {needed}, got {len(dtypes)}")
    later = {formal.name: formal.types for formal in newest.inputs}
    bound: dict[str, DType] = {}
    for formal, dtype in zip(formals, dtypes, strict=False):
        if dtype is None:
            continue
        types = {*formal.types, *later.get(formal.name, ())}
        allowed = [name.removeprefix("optional(").removeprefix("tensor(") for name in types]
        kinds = [kind for kind, starts in _KINDS.items() if any(name.startswith(starts) for name in allowed)]
        if not kinds:
            raise ValueError(f'the input "{formal.name}" must not be a tensor')
        if _kind(dtype) not in kinds:
            message = f'the input "{formal.name}" must hold {" or ".join(kinds)}, got {dtype_name(dtype)}'
            raise WrongDtype(message, [dtype])
        shared = "(" not in formal.type_str and formal.is_homogeneous
        if shared and (other := bound.setdefault(formal.type_str, dtype)) != dtype:
            message = f"operands must have the same dtype, got {dtype_name(other)} and {dtype_name(dtype)}"
            raise WrongDtype(message, [other, dtype])
    return bound


def _kind(dtype: DType) -> str | None:
    others = {"b": "bool", "O": "strings", "c": "complex numbers"}
    return "floats" if dtype in FLOATS else "integers" if dtype in INTS else others.get(dtype.kind)
