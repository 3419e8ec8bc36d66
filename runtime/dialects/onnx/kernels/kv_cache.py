"""Writing to the key and value cache of attention. Attention itself runs as the function that the standard gives."""

from opstep.runtime.ops.declarations import Semantics, same_axis
from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.arrays import along, choose, namespace, normal_axis
from opstep.runtime.values.device import Array, HostArray


@kernel(
    "TensorScatter",
    Semantics(family="data", roles={"updates": 1, "starts": 2}, source_axis=same_axis),
    since=24,
    raw=True,
    host_inputs=("write_indices",),
)
def tensor_scatter(
    cache: Array, update: Array, write_indices: HostArray | None = None, *, axis: int = -2, mode: str = "linear"
) -> Array:
    circular = choose("mode", mode, {"linear": False, "circular": True})
    axis = normal_axis(axis, cache.ndim)
    if not axis:
        raise ValueError("the axis must not be the batch axis")
    others = [(v.ndim, *v.shape[:axis], *v.shape[axis + 1 :]) for v in (cache, update)]
    if others[0] != others[1] or update.shape[axis] > cache.shape[axis]:
        raise ValueError(f"the update must have the cache's shape, or be shorter on axis {axis}")
    batch, room, length = cache.shape[0], cache.shape[axis], update.shape[axis]
    if write_indices is not None and write_indices.shape != (batch,):
        raise ValueError(f"write_indices must have the shape [{batch}]")
    result = namespace(cache).asarray(cache, copy=True)
    for sample, start in enumerate([0] * batch if write_indices is None else write_indices.tolist()):
        if circular:
            start %= max(room, 1)
        elif not 0 <= start <= room - length:
            raise ValueError(f"{length} entries from write index {start} do not fit in a cache of {room}")
        fits = min(length, room - start)
        target, source = result[sample], update[sample]
        target[along(axis - 1, slice(start, start + fits))] = source[along(axis - 1, slice(fits))]
        target[along(axis - 1, slice(length - fits))] = source[along(axis - 1, slice(fits, None))]
    return result
