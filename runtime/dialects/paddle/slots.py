"""Running an op whose operands go by slot name, as Paddle's do, and passing its sequence offsets on."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opstep.runtime.errors import listed
from opstep.runtime.ir.program import Op
from opstep.runtime.ops.calling import Occurrence, Result, call_kernel
from opstep.runtime.ops.registry import Kernel
from opstep.runtime.values.lod import Lod
from opstep.runtime.values.tensor import Value, lod_of, tensors_in, with_fitting_lod, wrap

LodRule: TypeAlias = Callable[..., Lod]
"""Takes the op's attributes, then the kernel's arguments as values, and gives the offsets of the result."""


class Parameter(NamedTuple):
    """One positional parameter of a kernel."""

    slot: str
    many: bool = False
    """The slot's variables arrive together, as a sequence."""
    optional: bool = False
    offsets: bool = False
    """In place of the slot's tensor, the last level of its LoD arrives."""


@dataclass(frozen=True, eq=False)
class Signature:
    parameters: tuple[Parameter, ...]
    outputs: tuple[str, ...]
    """The slots of the kernel's results, in order."""
    lod: LodRule | None
    lod_outputs: int
    """How many of the output slots get the offsets, if they have the rows for them."""
    makes_lod: bool
    """The offsets depend on the data. Before its results, the kernel gives a list with those of the first few."""
    moves: bool
    """The kernel only hands values on. It gets them as they are, on whatever device and with their offsets."""


def run_by_slots(
    run: Callable[..., Result], op: Op, kernel: Kernel, inputs: Sequence[Value], seed: Occurrence
) -> Result:
    """`run` is a backend's, or stands in for it."""
    assert op.slots is not None
    signature = kernel.signature
    if signature is None:  # A user's kernel takes the inputs by position, and is taken to keep the first one's rows.
        outputs, note, seconds = run(op, kernel, inputs, seed)
        return [with_fitting_lod(value, lod_of(inputs[0]) if inputs else ()) for value in outputs], note, seconds
    places = _places(signature, op.slots.inputs, tuple(map(bool, op.inputs)))
    arguments = [_argument(op, inputs, *pair) for pair in zip(signature.parameters, places, strict=True)]
    if signature.moves:
        start = perf_counter()
        return call_kernel(op, kernel, arguments, seed), "", perf_counter() - start
    if signature.makes_lod:
        (made, *outputs), note, seconds = run(replace(op, outputs=("offsets", *op.outputs)), kernel, arguments, seed)
        for position, offsets in enumerate(tensors_in(made)):
            outputs[position] = with_fitting_lod(outputs[position], (tuple(offsets.numpy().tolist()),))
        return outputs, note, seconds
    outputs, note, seconds = run(op, kernel, arguments, seed)
    if signature.lod is not None and (lod := signature.lod(op.attrs, *arguments)):
        chosen = signature.outputs[: signature.lod_outputs]
        outputs = [
            with_fitting_lod(v, lod) if slot in chosen else v for v, slot in zip(outputs, op.slots.outputs, strict=True)
        ]
    return outputs, note, seconds


def first_lod(attrs: Mapping[str, Any], first: Value = None, *others: Value) -> Lod:
    """The rule for an op that works on each row of its first input."""
    return lod_of(first[0] if isinstance(first, tuple) and first else first)


@functools.lru_cache(maxsize=4096)
def _places(signature: Signature, slots: tuple[str, ...], named: tuple[bool, ...]) -> list[list[int]]:
    """For each parameter, the positions of its slot's variables among the op's inputs."""
    given: dict[str, list[int]] = {}
    for position, slot in enumerate(slots):
        if named[position]:
            given.setdefault(slot, []).append(position)
    if unknown := given.keys() - {parameter.slot for parameter in signature.parameters}:
        raise NotImplementedError(f"the input slot {listed(sorted(unknown))} is not implemented")
    for slot, many, optional, _ in signature.parameters:
        if slot not in given and not optional:
            raise ValueError(f'the input slot "{slot}" is empty')
        if not many and len(given.get(slot, ())) > 1:
            raise ValueError(f'the input slot "{slot}" takes one variable, got {len(given[slot])}')
    return [given.get(parameter.slot, []) for parameter in signature.parameters]


def _argument(op: Op, inputs: Sequence[Value], parameter: Parameter, places: list[int]) -> Value:
    if not places:
        return None
    if not parameter.optional:
        for place in places:
            if inputs[place] is None:
                raise ValueError(f'"{op.inputs[place]}" has no value, since the block that writes it did not run')
    if parameter.many:
        return tuple([inputs[place] for place in places])
    if not parameter.offsets:
        return inputs[places[0]]
    if not (lod := lod_of(inputs[places[0]])):
        if parameter.optional:
            return None
        raise ValueError(
            f'"{op.inputs[places[0]]}" has no sequence offsets. Feed them as in opstep.Tensor(data, lod=[[0, 5, 12]])'
        )
    return wrap(np.array(lod[-1], np.int64))
