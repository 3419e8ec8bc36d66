"""Checking a feed against a model's inputs before any op runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from opstep.runtime.errors import Error, FeedError, listed, nearest
from opstep.runtime.feeds.files import is_file_name, read_input
from opstep.runtime.ir.program import Variable
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import FLOATS, INTS, DType, dtype_name
from opstep.runtime.values.tensor import Tensor, Value, describe, host_copy, lod_of, with_lod, wrap

_TWINS = [{np.dtype(np.int32), np.dtype(np.int64)}, {np.dtype(np.float32), np.dtype(np.float64)}]


@dataclass(frozen=True)
class Given:
    """What was given for a variable, and how it fits."""

    variable: Variable
    value: Value = None
    description: str = "nothing"
    problem: str = ""
    note: str = ""
    near: "tuple[str, Given] | None" = None
    """For a missing input: the nearest name that was given, and how its value would fit."""


@dataclass(frozen=True)
class Feed:
    """A checked feed. Its values are copies, so the user's arrays may change without changing the run."""

    columns: tuple[Given, ...]
    remarks: tuple[str, ...] = ()
    guessed: bool = False

    @property
    def notes(self) -> list[str]:
        unsplit = [
            f'"{variable.name}" is declared with lod_level={variable.lod_level}, so give its sequence offsets: '
            "opstep.Tensor(data, lod=...)."
            for given in self.columns
            if not given.problem and len(lod_of(given.value)) < (variable := given.variable).lod_level
        ]
        return [*self.remarks, *(given.note for given in self.columns if given.note), *unsplit, *self._clashes()]

    @property
    def problems(self) -> str:
        """One message with every mismatch, or nothing."""
        lines = [f"\n- {mismatch(given)}" for given in self.columns if given.problem]
        return "The feed does not fit the model:" + "".join(lines) if lines else ""

    def replacing(self, col: int, given: Given) -> "Feed":
        return replace(self, columns=(*self.columns[:col], given, *self.columns[col + 1 :]))

    def _clashes(self) -> list[str]:
        sizes: dict[str, dict[int, str]] = {}
        for given in self.columns:
            if isinstance(given.value, Tensor) and not given.problem:
                for symbol, size in zip(given.variable.shape or (), given.value.shape, strict=False):
                    if isinstance(symbol, str):
                        sizes.setdefault(symbol, {}).setdefault(size, given.variable.name)
        return [
            f'The size "{symbol}" is ' + " but ".join(f'{size} in "{name}"' for size, name in seen.items()) + "."
            for symbol, seen in sizes.items()
            if len(seen) > 1
        ]


def check_feed(named: Mapping[str, Any], variables: Sequence[Variable], unneeded: Sequence[Variable] = ()) -> Feed:
    """`unneeded` are inputs of the model that this run does not use; giving them earns no note."""
    known = {variable.name for variable in (*variables, *unneeded)}
    extra = [name for name in named if name not in known]
    columns = [fit(named[v.name], v) if v.name in named else _missing(v, extra, named) for v in variables]
    if surplus := [name for name in extra if name.startswith("#")]:
        raise FeedError(f"The model takes {len(known)} inputs, but {len(known) + len(surplus)} were given.")
    ignored = f"The model has no input {listed(extra)}, so that was ignored. A production runtime would refuse it."
    return Feed(tuple(columns), (ignored,) if extra else ())


def fit(data: Any, variable: Variable) -> Given:
    """A copy of `data` as a value of the variable's type, or the reason why it is none."""
    try:
        if is_file_name(data, variable):
            data = read_input(Path(data), variable)
        if data is None:
            return Given(variable, None, "None", "" if variable.optional else "the input is not optional")
        if variable.kind == "map" and isinstance(data, Mapping):
            return Given(variable, dict(data), describe(data))
        if variable.kind == "sequence":
            return _fit_sequence(data, variable)
        return _fit_tensor(data, variable)
    except MemoryError:
        return Given(variable, None, f"a {type(data).__name__}", "a copy of it does not fit in free memory")
    except Error as error:
        return Given(variable, None, f"a {type(data).__name__}", str(error)[0].lower() + str(error)[1:].rstrip("."))


def mismatch(given: Given) -> str:
    return f'"{given.variable.name}": expected {given.variable}, given {given.description} ({given.problem}).'


def _missing(variable: Variable, extra: Sequence[str], named: Mapping[str, Any]) -> Given:
    if variable.optional:
        return Given(variable)
    similar = nearest(variable.name, extra) or (extra[0] if len(extra) == 1 else None)
    if similar is None:
        return Given(variable, problem="it is missing")
    problem = f'it is missing; the nearest name given is "{similar}"'
    return Given(variable, problem=problem, near=(similar, fit(named[similar], variable)))


def _fit_sequence(data: Any, variable: Variable) -> Given:
    if not isinstance(data, list | tuple):
        return Given(variable, None, f"a {type(data).__name__}", "a sequence is given as a list")
    element = replace(variable, kind="tensor", optional=False)
    items = [_fit_tensor(item, element) for item in data]
    value = tuple(item.value for item in items)
    problem = next(
        (f"item {i} is {item.description}: {item.problem}" for i, item in enumerate(items) if item.problem), ""
    )
    return Given(variable, value, describe(value), problem, next((item.note for item in items if item.note), ""))


def _fit_tensor(data: Any, variable: Variable) -> Given:
    array = host_copy(data)
    description, problems, note = describe(wrap(array)), _shape_problems(array.shape, variable), ""
    if variable.dtype is not None and array.dtype != variable.dtype:
        given, wanted = dtype_name(array.dtype), dtype_name(variable.dtype)
        plain = is_plain(data)
        if not ({array.dtype, variable.dtype} in _TWINS or (plain and _may_become(array, variable.dtype))):
            problems.append(f"the dtype is {given}, not {wanted}")
        elif (converted := converted_to(array, variable.dtype)) is None:
            problems.append(f"its values do not fit in {wanted}")
        else:
            array = converted
            if not plain:
                note = (
                    f'"{variable.name}" was converted from {given} to {wanted}. A production runtime would refuse it.'
                )
    return Given(variable, with_lod(wrap(array), lod_of(data)), description, "; ".join(problems), note)


def _shape_problems(shape: tuple[int, ...], variable: Variable) -> list[str]:
    if variable.shape is None:
        return []
    if len(shape) != len(variable.shape):
        return [f"the rank is {len(shape)}, not {len(variable.shape)}"]
    return [
        f"axis {axis} has size {size}, not {wanted}"
        for axis, (size, wanted) in enumerate(zip(shape, variable.shape, strict=True))
        if isinstance(wanted, int) and size != wanted
    ]


def is_plain(data: Any) -> bool:
    """Python's own numbers have no dtype to get wrong."""
    while isinstance(data, list | tuple | range) and len(data):
        data = data[0]
    return not hasattr(data, "dtype")


def _may_become(array: HostArray, dtype: DType) -> bool:
    numeric = dtype in FLOATS or dtype in INTS or dtype.kind in "bc"
    return not array.size or (array.dtype.kind in "biuf" and numeric)


def converted_to(array: HostArray, dtype: DType) -> HostArray | None:
    """Floats may round but not overflow. Anything else must keep its value."""
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    if not array.size:
        return converted
    if dtype in FLOATS or dtype.kind == "c":
        return converted if np.array_equal(np.isfinite(converted), np.isfinite(array)) else None
    wrapped = dtype.kind == "u" and array.min() < 0
    return converted if not wrapped and np.array_equal(converted.astype(array.dtype), array) else None
