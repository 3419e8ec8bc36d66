"""Running feed and fetch ops."""

from time import perf_counter

from opstep.runtime.backends.base import Backend
from opstep.runtime.ir.program import Op
from opstep.runtime.ops.calling import Result
from opstep.runtime.values.device import HOST
from opstep.runtime.values.layouts import PLAIN
from opstep.runtime.values.tensor import Tensor, Value, lod_of, with_lod, wrap


def transfer(op: Op, value: Value, backend: Backend) -> Result:
    """Run a feed op, which moves a value to the backend's device, or a fetch op, which brings one to the host."""
    start = perf_counter()
    return [backend.place(value) if op.type == "feed" else _to_host(value)], "", perf_counter() - start


def _to_host(value: Value) -> Value:
    if isinstance(value, tuple):
        return tuple(map(_to_host, value))
    if isinstance(value, Tensor) and (value.place != HOST.name or value.layout != PLAIN):
        return with_lod(wrap(value.numpy()), lod_of(value))
    return value
