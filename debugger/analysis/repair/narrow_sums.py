"""The ops of a narrow run in which the backend loses digits, because it keeps their running sums narrow too."""

from collections.abc import Sequence

from opstep.analysis.compare.distance import distance
from opstep.analysis.diagnose.health import Health
from opstep.analysis.diagnose.meaning import meaning
from opstep.recording.record import Record
from opstep.runtime.execution.precision import Precision
from opstep.runtime.values.dtypes import DType, limits


class NarrowSums:
    """Is shown each step in turn, and repeats each sum on the host, which adds in float32."""

    def __init__(self, dtype: DType) -> None:
        self.reasons: dict[str, str] = {}
        """By an op's name, why it needs float32."""
        self._dtype = dtype

    def visit(self, record: Record, healths: Sequence[Health | None]) -> None:
        step = record.step
        if meaning(step).accumulates is None or step.outputs[0].dtype != self._dtype or any(healths):
            return
        exact = record.again(record.inputs, Precision(self._dtype))
        # Two results that were each rounded once are less than one step of the type apart.
        if exact and (error := distance(record.outputs[0], exact[0])) > float(limits(self._dtype).eps):
            self.reasons[step.op.name] = f"this backend's {self._dtype} sums put its result off by {error:.2g}"
