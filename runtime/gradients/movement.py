"""Gradients of the ops that move elements."""

from typing import Any

import numpy as np

from opstep.runtime.building.inference import fixed
from opstep.runtime.building.symbol import Symbol
from opstep.runtime.gradients.rule import Backward, rule, value_of


@rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(g: Backward, dy: Symbol, x: Symbol, *steering: Any, **attrs: Any) -> Symbol:
    return g.reshape(dy, x)


@rule("Transpose")
def transpose(g: Backward, dy: Symbol, x: Symbol, *, perm: Any = None) -> Symbol:
    return g.op("Transpose", dy, perm=np.argsort(perm) if perm else None)


@rule("Expand")
def expand(g: Backward, dy: Symbol, x: Symbol, shape: Symbol) -> Symbol:
    return g.unbroadcast(dy, x)


@rule("Split")
def split(g: Backward, dy: Symbol | None, x: Symbol, *sizes: Any, axis: int = 0, **attrs: Any) -> Symbol:
    parts = []
    for output, gradient in zip(g.outputs, g.gradients, strict=True):
        if output is None:
            raise NotImplementedError("one of its outputs has no name")
        parts.append(g.full(output, 0) if gradient is None else gradient)
    return g.op("Concat", *parts, axis=axis)


@rule("Concat")
def concat(g: Backward, dy: Symbol, *parts: Symbol, axis: int) -> list[Symbol]:
    lengths = [g.sizes(part, axis, axis + 1 or None) for part in parts]
    known = [value_of(length) for length in lengths]
    sizes = g.op("Concat", *lengths, axis=0) if any(n is None for n in known) else np.concatenate(known)
    return g.add("Split", [dy, sizes], {"axis": axis}, len(parts))


def scatter(g: Backward, dy: Symbol, x: Symbol, places: Symbol) -> Symbol:
    """Zeros like `x`, with each element of `dy` added at the flat index that `places` has for it."""
    zeros, places, dy = (g.op("Reshape", v, [-1]) for v in (g.full(x, 0), places, dy))
    return g.reshape(g.op("ScatterElements", zeros, places, dy, reduction="add"), x)


@rule("Tile", "GatherND", "Compress", "DepthToSpace", "SpaceToDepth", "ReverseSequence")
def selection(g: Backward, dy: Symbol, x: Symbol, *steering: Any, **attrs: Any) -> Symbol:
    """For any op that only picks elements: run on the elements' own indices, it says where each came from."""
    return scatter(g, dy, x, g.again(g.reshape(g.op("Range", 0, g.op("Size", x), 1), x), *steering)[0])


@rule("Resize", "Upsample")
def resize(g: Backward, dy: Symbol, x: Symbol, *steering: Any, mode: str = "nearest", **attrs: Any) -> Symbol:
    if mode != "nearest" or attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise NotImplementedError('only the mode "nearest", without cropping, is covered')
    return selection(g, dy, x, *steering)


@rule("Slice")
def slice_(g: Backward, dy: Symbol, x: Symbol, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Symbol:
    firsts, lasts, strides = value_of(starts), value_of(ends), value_of(1 if steps is None else steps)
    chosen = value_of(range(np.size(firsts)) if axes is None else axes)
    if x.shape and all(v is not None for v in (firsts, lasts, chosen, strides)) and (strides == 1).all():
        lengths = fixed(tuple(x.shape[axis] for axis in chosen))
        if lengths is not None:
            kept = [range(n)[first:last] for n, first, last in zip(lengths, firsts, lasts, strict=True)]
            after = [n - part.start - len(part) for n, part in zip(lengths, kept, strict=True)]
            return g.op("Pad", dy, g.ints([part.start for part in kept] + after), None, g.ints(chosen))
    return selection(g, dy, x, *g.inputs[1:])


@rule("Pad")
def pad(
    g: Backward,
    dy: Symbol,
    x: Symbol,
    pads: Any,
    fill: Any = None,
    axes: Any = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> Symbol:
    if mode == "constant":
        return g.op("Pad", dy, -g.ints(pads), None, axes)
    return selection(g, dy, x, *([pads, None, axes] if axes is not None else g.inputs[1:2]))


@rule("Trilu")
def triangle(g: Backward, dy: Symbol, x: Symbol, *diagonal: Any, upper: int = 1) -> Symbol:
    return g.again(dy, *diagonal)[0]


@rule("Gather")
def gather(g: Backward, dy: Symbol, x: Symbol, indices: Symbol, *, axis: int = 0) -> Symbol:
    if axis:
        return selection(g, dy, x, indices)
    rows = g.op("Unsqueeze", indices if indices.dtype == np.int64 else g.op("Cast", indices, to="int64"), [-1])
    return g.op("ScatterND", g.full(x, 0), rows, dy, reduction="add")


@rule("GatherElements")
def gather_elements(g: Backward, dy: Symbol, x: Symbol, indices: Symbol, *, axis: int = 0) -> Symbol:
    return g.op("ScatterElements", g.full(x, 0), indices, dy, axis=axis, reduction="add")


@rule("TopK")
def top_k(g: Backward, dy: Symbol, x: Symbol, *k: Any, axis: int = -1, **attrs: Any) -> Symbol:
    if g.outputs[1] is None:
        raise NotImplementedError("its indices have no name")
    return gather_elements(g, dy, x, g.outputs[1], axis=axis)
