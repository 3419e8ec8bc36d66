"""Running feed and fetch ops."""

from time import perf_counter

import numpy as np

from opstep.runtime.backends.base import Backend
from opstep.runtime.ir.program import Op
from opstep.runtime.ops.calling import Result
from opstep.runtime.values.device import HOST
from opstep.runtime.values.tensor import Tensor, Value, loader_of, lod_of, with_lod, wrap


def transfer(op: Op, value: Value, backend: Backend) -> Result:
    """Run a feed op, which moves a value to the backend's device, or a fetch op, which brings one to the host."""
    start = perf_counter()
    return [backend.place(value) if op.type == "feed" else _to_host(value)], "", perf_counter() - start


def _to_host(value: Value) -> Value:
    if isinstance(value, tuple):
        return tuple(map(_to_host, value))
    if not isinstance(value, Tensor):
        return value
    # A result must outlast the model's file. A tensor with a loader may be mapped from it, and so may one of torch's.
    if value.place != HOST.name or loader_of(value) is not None:
        return with_lod(wrap(np.array(value.numpy())), lod_of(value))
    return value
