"""Running a function once, and writing down each ATen op that it runs.

Two of torch's modes watch the call: `dispatch.OpRecorder` sees the ops, and `calls.CallWatcher` what is no op. Both
fill in a `trace.Trace`, of which `assembly` makes the Program.
"""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from opstep.runtime.dialects.aten.recording.assembly import assemble
from opstep.runtime.dialects.aten.recording.calls import CallWatcher
from opstep.runtime.dialects.aten.recording.dispatch import OpRecorder
from opstep.runtime.dialects.aten.recording.origins import Origins
from opstep.runtime.dialects.aten.recording.tensors import is_plain
from opstep.runtime.dialects.aten.recording.trace import Trace
from opstep.runtime.dialects.aten.structure import named_arguments
from opstep.runtime.errors import UsageError
from opstep.runtime.ir.program import Program


def record_call(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], *, undo: bool = False
) -> tuple[Program, str]:
    """The program and, if the function raised in an op, a sentence on that.

    With `undo`, the feeds and weights that the call changed get their old numbers back.
    """
    trace = Trace(Origins(sys._getframe()))
    ops, calls = OpRecorder(trace), CallWatcher(trace)
    try:
        raised = _trace_call(trace, ops, calls, function, args, kwargs)
        if not trace.draft.entries and not trace.results:
            raise UsageError(f"{_name_of(function)} ran no torch op on dense tensors, so there is nothing to record.")
        return assemble(trace, _name_of(function)), raised
    finally:
        if undo:
            trace.undo_changes()
        # These refer to each other. Left to the cycle collector, they would hold on to the user's GPU memory.
        for part in (trace.origins, trace, ops, calls):
            vars(part).clear()


def _trace_call(
    trace: Trace,
    ops: OpRecorder,
    calls: CallWatcher,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> str:
    for name, argument in named_arguments(function, args, kwargs):
        if is_plain(argument):
            trace.add_feed(name, argument)
    try:
        with _eager_on_this_thread(), trace.origins.following_modules(), calls, ops:
            result = function(*args, **kwargs)
    except Exception as error:
        failed = ops.failed_with(error) or calls.failed_with(error, ops)
        if failed is None:
            raise
        trace.end_with(*failed)
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raised = f"The call raised {type(error).__name__}: {reason}. The recording ends with the op that raised."
        trace.notes[raised] = None
        return raised
    trace.add_results(result, calls.numbers)
    return ""


@contextlib.contextmanager
def _eager_on_this_thread() -> Iterator[None]:
    """Autograd numbers its nodes by thread, and would give each GPU its own. Compiled code has no ops to see."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.autograd.set_multithreading_enabled(False))
        if "torch._dynamo" in sys.modules:  # Otherwise nothing is compiled, and importing it takes seconds.
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*when there are global hooks on modules")  # They are the recorder's.
        yield


def _name_of(function: Callable[..., Any]) -> str:
    name: str = getattr(function, "__name__", type(function).__name__)
    return "lambda" if name == "<lambda>" else name
