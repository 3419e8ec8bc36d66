"""Activations, slicing, indexing and sorting."""

import torch

from opstep.runtime.primitives import activations, indexing, reductions
from opstep.runtime.primitives.arrays import is_host, readable
from opstep.runtime.primitives.buffers import room
from opstep.runtime.primitives.on_torch.arrays import packed
from opstep.runtime.values.device import Array

activations.logistic.register(torch.Tensor, lambda x: torch.sigmoid(x, out=room(x)))
activations.clamp_in_place.register(torch.Tensor, lambda x, low, high: x.clamp_(low, high))
indexing.take.register(torch.Tensor, lambda x, indices, axis: x.index_select(axis, indices))
indexing.take_along.register(torch.Tensor, lambda x, indices, axis: x.gather(axis, indices))
indexing.true_positions.register(torch.Tensor, lambda mask: mask.nonzero().T)
reductions.add_up.register(torch.Tensor, lambda x, axes: x.sum(axes, keepdim=True, dtype=x.dtype))
reductions.running_total.register(torch.Tensor, lambda x, axis: x.cumsum(axis, dtype=x.dtype))


@indexing.sorting_order.register
def _sorting_order(x: torch.Tensor, axis: int, descending: bool) -> torch.Tensor:
    return packed(x).argsort(dim=axis, descending=descending, stable=True)


@activations.clamp.register
def _clamp(x: torch.Tensor, low: Array, high: Array) -> torch.Tensor:
    # Numbers as bounds are several times quicker than tensors.
    low, high = (bound.item() if is_host(bound) else bound for bound in map(readable, (low, high)))
    return torch.clamp(x, low, high, out=room(x))


@activations.leak.register
def _leak(x: torch.Tensor, alpha: float) -> Array:
    out = room(x)
    return torch.nn.functional.leaky_relu(x, alpha) if out is None else torch.ops.aten.leaky_relu.out(x, alpha, out=out)


@indexing.strided.register
def _strided(x: torch.Tensor, slices: tuple[slice, ...]) -> torch.Tensor:
    if all(part.step in (None, 1) for part in slices):
        return x[slices]
    spans = [range(n)[part] for n, part in zip(x.shape, slices, strict=True)]
    backward = [axis for axis, span in enumerate(spans) if span.step < 0 and len(span) > 1]
    forward = [span[::-1] if span.step < 0 else span for span in spans]
    y = x[tuple(slice(s[0], s[-1] + 1, s.step if len(s) > 1 else 1) if s else slice(0) for s in forward)]
    return y.flip(backward) if backward else y


@indexing.put_rows.register
def _put_rows(rows: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, reduction: str) -> torch.Tensor:
    if reduction == "none":
        return rows.index_copy(0, indices, updates)
    name = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}[reduction]
    targets = indices if rows.ndim == 1 else indices[:, None].expand(updates.shape)
    return rows.scatter_reduce(0, targets, updates, name)
