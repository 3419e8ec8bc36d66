"""The analyses as users call them: each also hands its result to the panels of that result's session."""

import functools
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from opstep.analysis.checks import batch, cache, optimized, runtime
from opstep.analysis.compare import comparison
from opstep.analysis.diagnose import diagnosis, explanation, sweeping
from opstep.analysis.repair import mixed_precision, requantizing
from opstep.analysis.report import Report, show_with
from opstep.inspection.results import store
from opstep.runtime.errors import OutOfMemory

P = ParamSpec("P")
R = TypeVar("R", bound=Report)


def _shown(analysis: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(analysis)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            result = analysis(*args, **kwargs)
        except MemoryError as error:
            # The traceback's frames hold the analysis's tensors, and a notebook keeps the last traceback.
            traceback.clear_frames(error.__traceback__)
            raise OutOfMemory(
                f"{analysis.__name__} ran out of memory. Try a smaller feed or a smaller history_bytes, "
                "or close the sessions that you no longer need."
            ) from error
        show_with(result, lambda session, report: store(session, analysis.__name__, report))
        return result

    call.__module__ = __name__  # A process pool finds a function by its module and name.
    return call


check_batch = _shown(batch.check_batch)
check_cache = _shown(cache.check_cache)
check_optimized = _shown(optimized.check_optimized)
check_runtime = _shown(runtime.check_runtime)
compare = _shown(comparison.compare)
diagnose = _shown(diagnosis.diagnose)
explain = _shown(explanation.explain)
keep_float32 = _shown(mixed_precision.keep_float32)
repair_quantized = _shown(requantizing.repair_quantized)
sweep = _shown(sweeping.sweep)
