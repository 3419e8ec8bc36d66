"""Programs: immutable blocks of ops and variables, in one form for every file format."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import numpy as np

from opstep.runtime.errors import UnknownName, did_you_mean
from opstep.runtime.values.dtypes import dtype_name
from opstep.runtime.values.layouts import PLAIN
from opstep.runtime.values.tensor import Tensor, format_shape

MAX_OPS = 1_000_000
MAX_DEPTH = 64

OWN_DOMAIN = "opstep"
"""The domain of the ops that no file format defines, such as feed and fetch."""

EMPTY: Mapping[str, Any] = MappingProxyType({})


@dataclass(frozen=True, slots=True, repr=False)
class Variable:
    """What a model declares about a name. Whatever it leaves open is None."""

    name: str
    dtype: np.dtype[Any] | None = None
    shape: tuple[int | str | None, ...] | None = None
    """A size is a number, a symbol or None. For a sequence, dtype and shape describe the elements."""
    kind: Literal["tensor", "sequence", "map", "tuple", "channel"] = "tensor"
    optional: bool = False
    lod_level: int = 0
    """How many levels of sequence offsets the tensor has."""
    layout: str = PLAIN
    """The order in which the tensor is stored: "NCHW", "NHWC" or "NC4HW4". Its shape is the logical one."""
    items: tuple[Variable, ...] = ()
    """The types of a tuple's items, or the one type of a channel's elements."""
    capacity: int = 0
    """How many elements a channel buffers."""

    def admits(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        sizes = zip(self.shape, shape, strict=False)
        return len(self.shape) == len(shape) and all(not isinstance(a, int) or a == b for a, b in sizes)

    def __str__(self) -> str:
        if self.kind in ("tuple", "channel"):
            items = ", ".join(map(str, self.items))
            return f"({items})" if self.kind == "tuple" else f"channel({items}, capacity {self.capacity})"
        text = "tensor" if self.dtype is None else dtype_name(self.dtype)
        text += "" if self.shape is None else format_shape(self.shape)
        text += "" if self.layout == PLAIN else f" as {self.layout}"
        text = {"tensor": text, "sequence": f"sequence of {text}", "map": "map"}[self.kind]
        return f"optional {text}" if self.optional else text

    def __repr__(self) -> str:
        return f'<Variable "{self.name}" {self}>'


@dataclass(frozen=True, slots=True)
class Source:
    """The line of Python that made an op, as the exporter recorded it."""

    file: str
    line: int
    code: str = ""


class Slots(NamedTuple):
    """The role of each of an op's inputs and outputs, such as "Filter". Several variables may share one."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True, slots=True, eq=False, repr=False, init=False)
class Op:
    """One op of the user's model. An omitted input or output has the name ""."""

    name: str
    type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: Mapping[str, Any]
    """Numbers, strings, tuples of them, and read-only arrays."""
    domain: str
    version: int
    """The model's opset for the domain."""
    module: tuple[str, ...]
    source: Source | None
    blocks: Mapping[str, Block]
    """Branches and loop bodies, by attribute name. A call to one of the model's functions has "function"."""
    slots: Slots | None
    """None in a format where operands go by position alone."""
    forward: str | None
    """For an op of a backward pass: the name of the forward op whose gradient it helps to compute."""

    def __init__(
        self,
        name: str,
        type: str,
        inputs: tuple[str, ...],
        outputs: tuple[str, ...],
        attrs: Mapping[str, Any] = EMPTY,
        domain: str = "",
        version: int = 1,
        module: tuple[str, ...] = (),
        source: Source | None = None,
        blocks: Mapping[str, Block] = EMPTY,
        slots: Slots | None = None,
        forward: str | None = None,
    ) -> None:
        """A frozen dataclass's own constructor looks each field up by name, which takes a third of a model's load."""
        _set_name(self, name)
        _set_type(self, type)
        _set_inputs(self, inputs)
        _set_outputs(self, outputs)
        _set_attrs(self, attrs)
        _set_domain(self, domain)
        _set_version(self, version)
        _set_module(self, module)
        _set_source(self, source)
        _set_blocks(self, blocks)
        _set_slots(self, slots)
        _set_forward(self, forward)

    def __str__(self) -> str:
        return f'{self.type} "{self.name}"'

    def __repr__(self) -> str:
        return f"<Op {self}>"


_OP_SETTERS = [vars(Op)[member.name].__set__ for member in fields(Op)]
_set_name, _set_type, _set_inputs, _set_outputs, _set_attrs, _set_domain = _OP_SETTERS[:6]
_set_version, _set_module, _set_source, _set_blocks, _set_slots, _set_forward = _OP_SETTERS[6:]


@dataclass(frozen=True, eq=False, repr=False)
class Block:
    """Ops in file order, with the variables and weights that they share."""

    name: str
    ops: tuple[Op, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    variables: Mapping[str, Variable]
    """Every name that belongs to this block. Any other name is looked up in the blocks around it."""
    weights: Mapping[str, Tensor]

    def walk(self) -> Iterator[tuple[Block, Op]]:
        """Every op of this block and of those inside it, each with its own block."""
        for op in self.ops:
            yield self, op
            if op.blocks:
                for block in op.blocks.values():
                    yield from block.walk()

    def __repr__(self) -> str:
        return f'<Block "{self.name}": {len(self.ops):,} ops>'


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A loaded model. Any number of sessions can share one, and its weights."""

    name: str
    block: Block
    feeds: tuple[Variable, ...]
    fetches: tuple[Variable, ...]
    notes: tuple[str, ...] = ()
    """What is odd about the file, though it loads."""
    _overridable: tuple[Variable, ...] = ()
    """Weights that the model lets a feed replace."""
    _default_feed: Mapping[str, Tensor] = field(default_factory=lambda: EMPTY)
    _updates: tuple[str, ...] = ()
    _gradient_note: str = ""
    _source: Any = None

    @property
    def ops(self) -> tuple[Op, ...]:
        """The ops of the main block, in file order."""
        return self.block.ops

    def input_templates(self) -> dict[str, Tensor]:
        """For each tensor that the program is fed, one with its dtype and shape but no storage, to fill and feed."""
        tensors = [variable for variable in self.feeds if variable.kind == "tensor"]
        return {v.name: Tensor.empty(v.dtype or "float32", (None,) if v.shape is None else v.shape) for v in tensors}

    def save(self, path: str | os.PathLike[str], *, embed_weights: bool = True) -> None:
        """Write a file that `opstep.load` reads. Without `embed_weights`, it refers to weights in files beside it."""
        from opstep.runtime.archive.container import writing
        from opstep.runtime.archive.programs import write_program

        with writing(path, embed_weights) as writer:
            write_program(writer, self)

    def op(self, name: str) -> Op:
        """The op with this name, in any block."""
        if name not in self._ops_by_name:
            raise UnknownName(f'No op is named "{name}".{did_you_mean(name, self._ops_by_name)}')
        return self._ops_by_name[name]

    @cached_property
    def _ops_by_name(self) -> dict[str, Op]:
        return {op.name: op for _, op in self.block.walk()}

    def __repr__(self) -> str:
        feeds, fetches = (", ".join(f"{v.name}: {v}" for v in side) for side in (self.feeds, self.fetches))
        return f'<Program "{self.name}": {len(self.ops):,} ops, ({feeds}) -> ({fetches})>'


def overridable_of(program: Program) -> tuple[Variable, ...]:
    """The weights that the model lets a feed replace."""
    return program._overridable


def default_feed_of(program: Program) -> Mapping[str, Tensor]:
    """What the program is fed where the user gives nothing. A recording has the inputs that it was made with."""
    return program._default_feed


def updates_of(program: Program) -> tuple[str, ...]:
    """The variables that hold what a recorded call left in its weights and inputs. They are results, but no fetches."""
    return program._updates


def gradient_note_of(program: Program) -> str:
    """Why a gradient of this program may differ from that of the code that it was made from, or ""."""
    return program._gradient_note


def source_of(program: Program) -> Any:
    """What the reader kept in order to write a changed copy: for ONNX, the proto and its path. Otherwise None."""
    return program._source


def ops_by_name(program: Program) -> Mapping[str, Op]:
    """The ops of every block."""
    return program._ops_by_name


class Names:
    """Hands out names that are not taken yet."""

    def __init__(self, taken: Sequence[str] = ()) -> None:
        self._taken = set(taken)
        self._suffixes: dict[str, int] = {}

    def reserve(self, names: Iterable[str]) -> None:
        self._taken.update(names)

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._suffixes[wanted] = self._suffixes.get(wanted, 0) + 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._taken.add(name)
        return name
