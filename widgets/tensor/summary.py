"""A tensor's statistics and histogram, as the inspector shows them. Those of a large one come from a thread."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from opstep.inspection.binding import Binding
from opstep.runtime.primitives.statistics import histogram, statistics
from opstep.runtime.values.tensor import Tensor
from opstep.widgets.text import number

_MEASURED_AT_ONCE = 1 << 22
_LABELS = ("min", "max", "mean", "std", "NaN", "Inf", "zeros")
_queue = ThreadPoolExecutor(1, "opstep-statistics")


class Summary:
    """`binding` is the tensor's own, if it has one, and keeps the statistics. `ready` is called if they come late."""

    def __init__(self, tensor: Tensor, binding: Binding | None, ready: Callable[[], None]) -> None:
        self._size = tensor.size
        self._future: Future[dict[str, Any] | None] = Future()
        if tensor.size <= _MEASURED_AT_ONCE:
            self._future.set_result(_measure(tensor, binding))
        else:
            self._future = _queue.submit(_measure, tensor, binding)
            self._future.add_done_callback(lambda future: None if future.cancelled() else ready())

    @property
    def measuring(self) -> bool:
        return not self._future.done()

    def data(self) -> dict[str, Any] | None:
        if self._future.done():
            return self._future.result()
        figures = [*([label, "…", False] for label in _LABELS), ["size", f"{self._size:,}", False]]
        return {"figures": figures, "bins": None, "searches": [], "measuring": True}

    def abandon(self) -> None:
        self._future.cancel()


def _measure(tensor: Tensor, binding: Binding | None) -> dict[str, Any] | None:
    measured = statistics(tensor) if binding is None else binding.measure(tensor)
    if tensor.size == 1 or tensor.dtype == object:
        return None
    infinities = measured.pos_infs + measured.neg_infs
    figures = [(number(value, 4), False) for value in (measured.min, measured.max, measured.mean, measured.std)]
    figures += [(f"{count:,}", count > 0) for count in (measured.nans, infinities)] + [(f"{measured.zeros:,}", False)]
    bins = histogram(tensor, 40, measured)
    ends = [number(measured.min, 3), number(measured.max, 3)]
    spread = measured.min != measured.max
    searches = {"nan": measured.nans, "inf": infinities, "greatest": spread, "least": spread}
    return {
        "figures": [
            *([label, *figure] for label, figure in zip(_LABELS, figures, strict=True)),
            ["size", f"{measured.size:,}", False],
        ],
        "bins": {"edges": bins.edges.tolist(), "counts": bins.counts.tolist(), "ends": ends}
        if len(bins.counts) > 1
        else None,
        "searches": [name for name, present in searches.items() if present],
    }
