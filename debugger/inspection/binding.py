"""What a variable holds at one point of a run."""

from opstep.control.stepper import Stepper
from opstep.runtime.primitives.statistics import Statistics, all_finite, statistics
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, Value, tensors_in


class Binding:
    """Making one reads no data. Two are equal if they stand for the same write. As text, it is the value's type."""

    __slots__ = ("_ref", "_stepper", "dtype", "name", "place", "shape")

    def __init__(self, stepper: Stepper, ref: Ref) -> None:
        self._stepper, self._ref = stepper, ref
        self.name, self.place = ref.name, ref.place
        self.dtype, self.shape = ref.dtype, ref.shape
        """Both are None for a value that is no tensor."""

    @property
    def nbytes(self) -> int:
        return self._ref.nbytes

    @property
    def written_at(self) -> int | None:
        """The position just after the step that wrote it. None for a weight, a feed or an edit."""
        return None if self._ref.position is None else self._ref.position + 1

    @property
    def is_kept(self) -> bool:
        """Whether `read` needs no recomputing."""
        return self._stepper.recaller.is_kept(self._ref)

    def read(self) -> Value:
        return self._stepper.recaller.value(self._ref)

    @property
    def known_statistics(self) -> Statistics | None:
        known: Statistics | None = self._ref.known("statistics")
        return known

    def statistics(self) -> Statistics | None:
        """Computed once for each value. None for a value that is no tensor."""
        if self.known_statistics is None and self.shape is not None and isinstance(tensor := self.read(), Tensor):
            return self.measure(tensor)
        return self.known_statistics

    def measure(self, tensor: Tensor) -> Statistics:
        """The statistics, given what `read` returned. This needs no lock, so any thread may call it."""
        return self.known_statistics or self._ref.remember("statistics", statistics(tensor))

    def is_finite(self) -> bool | None:
        """None for a value that was evicted before anyone looked."""
        known: bool | None = self._ref.known("finite")
        if known is None and self.is_kept:
            return self._ref.remember("finite", all(map(all_finite, tensors_in(self.read()))))
        return known

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Binding) and other._ref is self._ref

    def __hash__(self) -> int:
        return hash(self._ref)

    def __str__(self) -> str:
        return str(self._ref)
