"""The inspector's plot of a variable across the calls of a stateful model."""

from opstep.inspection.calls import Series
from opstep.runtime.values.tensor import to_python
from opstep.widgets.text import shortened
from opstep.widgets.views.base import Data, View
from opstep.widgets.views.loop_plot import Summary, lines_of, summary_of


class CallsPlotView(View):
    """Each call has to run again for it, so it is made on request, and stays until it is closed or the run changes."""

    name = "calls_plot"
    _series: Series[Summary] | None = None
    _plotted = ""
    _run_mark: object = None

    def render(self) -> Data:
        seen = self.seen
        if self._run_mark != seen.run_mark:
            self.on_close()
        offered = self._offered() if len(seen.calls.numbers) > 1 and not seen.running else None
        return {"offered": offered and shortened(offered, 200), "call": seen.call, "plot": self._plot()}

    def awaits_work(self) -> bool:
        return self._series is not None and self._series.busy

    def on_plot(self) -> None:
        self.on_close()
        with self.seen.reading():
            if name := self._offered():
                self._plotted, self._run_mark = name, self.seen.run_mark
                self._series = self.seen.calls.series(name, lambda value: summary_of(to_python(value)), self.draw_soon)

    def on_close(self) -> None:
        if self._series is not None:
            self._series.cancel()
        self._series, self._plotted = None, ""

    def on_same_step(self, call: int) -> None:
        """Go to the present step of another call, so that the variable on show has its value there."""
        with self.seen.reading():
            position = self.seen.position
        self.on_seek_call(call, position)

    def _offered(self) -> str | None:
        variable = self.workspace.subject(self.seen).variable
        if variable is None or variable.name == self._plotted or variable.name in variable.block.weights:
            return None
        return variable.name

    def _plot(self) -> Data | None:
        if (series := self._series) is None:
            return None
        summaries, numbers = series.summaries.copy(), series.numbers
        width, lines, remark = lines_of(summaries) if summaries else (1, [], "")
        if series.busy:
            remark = f"running call {numbers.start + len(summaries):,} of {numbers[-1]:,} again…"
        return {
            "name": shortened(self._plotted, 200),
            "calls": list(numbers[: len(summaries) : width]),
            "last": numbers.start + len(summaries) - 1,
            "lines": lines,
            "remark": series.failure or remark,
        }
