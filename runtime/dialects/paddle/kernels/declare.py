"""Declaring a Paddle kernel, and reading the operands that steer one."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

import opstep.runtime.dialects.onnx.kernels  # noqa: F401 (It registers what `onnx_kernel` finds.)
from opstep.runtime.dialects.paddle.element_types import element_type
from opstep.runtime.dialects.paddle.slots import LodRule, Parameter, Signature, first_lod
from opstep.runtime.ops.declarations import Semantics
from opstep.runtime.ops.registry import F, built_in, kernel
from opstep.runtime.primitives.arrays import ints, scalar
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import DType

_SPELLING = re.compile(r"(\w+)\.([\w|]+)\((.*)\)(?: -> (.*))?")
_PARAMETER = re.compile(r"(\w+)(\*?)(\??)(\.lod)?")


def op(
    *spellings: str,
    means: Semantics,
    lod: LodRule | None = first_lod,
    lod_outputs: int = 1,
    makes_lod: bool = False,
    moves: bool = False,
    **traits: Any,
) -> Callable[[F], F]:
    """Register a function under spellings such as "paddle.concat(X*, AxisTensor?) -> Out".

    The domain is "paddle" for a ProgramDesc's ops, and the dialect for those of PIR. The slots are the function's
    positional parameters: `*` marks a list, `?` one that may be empty or unset, and `.lod` asks for a tensor's offsets.
    The output is Out, or PIR's out, unless the spelling names others. `a|b` declares two op types at once.

    `means` names each role's slots and attributes for all the spellings together, and "data" is the first slot unless
    it says otherwise.
    """

    def register(function: F) -> F:
        for spelling in spellings:
            match = _SPELLING.fullmatch(spelling)
            assert match is not None, spelling
            domain, op_types, inputs, outputs = match.groups()
            parameters = tuple(Parameter(slot, *map(bool, marks)) for slot, *marks in _PARAMETER.findall(inputs))
            results = tuple((outputs or ("Out" if domain == "paddle" else "out")).split(", "))
            signature = Signature(parameters, results, lod, lod_outputs, makes_lod, moves)
            first = tuple(parameter.slot for parameter in parameters[:1])
            semantics = means.but(roles={"data": means.roles.get("data", first)})
            for op_type in op_types.split("|"):
                for suffix in ("", "_") if domain == "pd_op" else ("",):  # An in-place op computes the same.
                    kernel(op_type + suffix, semantics, domain=domain, since=0, signature=signature, **traits)(function)
        return function

    return register


def onnx_kernel(op_type: str) -> Callable[..., Any]:
    """The function of an ONNX op, for those that are built by a factory and so have no name to import."""
    found = built_in("", op_type, 21)
    assert found is not None, op_type
    return found.function


def numbers(*choices: Any) -> list[int]:
    """The first that is given of a tensor, a list of one-element tensors and an attribute, as a list."""
    given = next((choice for choice in choices if choice is not None), ())
    if isinstance(given, list):
        return [int(scalar(item, "each tensor of the list")) for item in given]
    return [given] if isinstance(given, int) else ints(given)


def number(tensor: Any, attribute: Any) -> Any:
    """An attribute that a tensor replaces, if there is one."""
    return attribute if tensor is None else scalar(tensor, "a scalar operand").item()


def offsets_of(counts: Any, offsets: Any, rows: int) -> HostArray:
    """Where each image's rows start, and where the last one's end, from a tensor of counts or else from a LoD."""
    if counts is None:
        if offsets is None:
            raise ValueError("needs to know the image of each region, from a tensor of counts or from sequence offsets")
        return np.asarray(offsets)
    lengths = ints(counts)
    if min(lengths, default=0) < 0 or sum(lengths) != rows:
        raise ValueError(f"the counts of regions for each image, {lengths}, must add up to the {rows} regions")
    return np.cumsum([0, *lengths])


def named_dtype(dtype: int | str, default: Any = None) -> DType:
    """The element type that an attribute names. Paddle has several ways to name none, which give `default`."""
    if default is not None and dtype in (-1, "Undefined(ALL_DTYPE)"):
        fallback: DType = np.dtype(default)
        return fallback
    return element_type(dtype)
