"""PyTorch as a dialect. Every model that is loaded imports this file, so torch is imported only where it is needed."""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opstep.runtime.dialects.aten import sources
from opstep.runtime.errors import ModelError, UsageError
from opstep.runtime.extras import require
from opstep.runtime.ir.program import Op, Program
from opstep.runtime.ops.dialect import Dialect
from opstep.runtime.ops.registry import Kernel


def record(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Program:
    """Call a PyTorch function or module once, for real, and return a Program of the ops that ran.

    The tensors among the arguments are the program's default feed. Its fetches are the function's results and, as
    NAME@GRAD, the gradients that it computed. Parameters and buffers are copied as weights, under their own names.

    If the function raises in an op, there is a warning, and the program ends with that op.
    """
    if not callable(function):
        raise UsageError(
            f"Give the function and its arguments, as in record(model, x), not a {type(function).__name__}."
        )
    require("torch", "Recording")
    from opstep.runtime.dialects.aten.recording.recorder import record_call

    program, raised = record_call(function, args, kwargs)
    if raised:
        warnings.warn(f"{raised} opstep.diagnose explains it.", stacklevel=2)
    return program


class Aten(Dialect):
    circumstances = frozenset(["device", "devices", "alignments", "grad_enabled"])
    bad_weight_advice = (
        "It was so before this call. Record the earlier step that wrote it, or check what was loaded into it."
    )

    def read(self, source: object) -> Program | None:
        if isinstance(source, Path):
            sources.refuse_pickle(source)
        if sources.is_module(source):
            raise UsageError("A torch module needs example inputs, so open it with opstep.debug(module, inputs).")
        return sources.open_exported_program(source, None)[0] if sources.is_exported_program(source) else None

    def read_with_feed(self, source: object, feed: Any) -> tuple[Program, Any] | None:
        if sources.is_exported_program(source):
            return sources.open_exported_program(source, feed)
        return sources.open_module(source, feed) if sources.is_module(source) else None

    def owns(self, op: Op) -> bool:
        # torch's ONNX exporter has a domain of the same name, but its ops have no slots.
        return op.domain == "aten" and op.slots is not None

    def kernel(self, op: Op) -> Kernel | None:
        return _kernel(op.type)

    def check_saved(self, op: Op) -> None:
        require("torch", "A recording")
        from opstep.runtime.dialects.aten.allowed import computes_on_tensors

        if not computes_on_tensors(op.type):
            raise ModelError(
                f"A saved file may name only those of torch's own ops that just compute on tensors, and {op} is not "
                "known to be one."
            )


DIALECT = Aten()


@functools.lru_cache(maxsize=4096)
def _kernel(op_type: str) -> Kernel | None:
    require("torch", "A recording")
    from opstep.runtime.dialects.aten.kernels import kernel_for

    return kernel_for(op_type)
