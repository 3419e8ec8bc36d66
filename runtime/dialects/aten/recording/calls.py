"""The TorchFunctionMode, which sees what never reaches the dispatcher as an op.

That is: Python reading a tensor's memory, the end of a backward pass, and a function such as `reshape` that refuses its
arguments before it runs any op.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import one_hot
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from opstep.runtime.dialects.aten.overloads import overload_of
from opstep.runtime.dialects.aten.recording.dispatch import OpRecorder
from opstep.runtime.dialects.aten.recording.draft import Entry, Origin, Value
from opstep.runtime.dialects.aten.recording.hidden_reads import READERS
from opstep.runtime.dialects.aten.recording.owners import key_of
from opstep.runtime.dialects.aten.recording.tensors import is_plain, snapshot
from opstep.runtime.dialects.aten.recording.trace import Trace

_BACKWARD_PASSES = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_TO_A_NUMBER = (torch.Tensor.item, torch.Tensor.__float__, torch.Tensor.__index__)
_MODES = torch._C.DispatchKey.Python


class _Refusal(NamedTuple):
    error: Exception
    call: Callable[[], Any]
    origin: Origin


class CallWatcher(TorchFunctionMode):
    """torch takes a mode off its stack for each call, in Python. An interrupt there leaves it off, and may put it back
    much later, when the traceback is dropped.
    """

    _is_on = False

    def __init__(self, trace: Trace) -> None:
        self.numbers: dict[int, tuple[float, Value]] = {}
        """By id, each float that `.item()` gave, with the value that it was read from."""
        self._trace = trace
        self._refusal: _Refusal | None = None
        self._handlers: dict[Any, Callable[[Sequence[Any], Any], None]] = {
            **dict.fromkeys(_TO_A_NUMBER, self._after_item),
            torch.Tensor.tolist: self._after_copy,
            torch.Tensor.apply_: self._after_apply,
            torch.Tensor.numpy: self._after_loan,
            torch.Tensor.__array__: self._after_loan,
            torch.Tensor.__dlpack__: self._after_loan,
            torch.Tensor.backward: self._after_backward,
            torch.autograd.backward: self._after_backward,
            torch.autograd.grad: self._after_grad,
        }

    def __enter__(self) -> None:
        self._is_on = True
        super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: object) -> None:
        self._is_on = False
        if torch.overrides._get_current_function_mode() is self:  # type: ignore[no-untyped-call]
            super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._is_on:
            return func(*args, **(kwargs or {}))
        if func is one_hot:
            return self._one_hot(*args, **(kwargs or {}))
        if func in READERS:
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                for tensor in READERS[func](args, kwargs or {}):
                    self._guard(tensor)
        try:
            result = func(*args, **kwargs) if kwargs else func(*args)
        except (RuntimeError, IndexError, ValueError) as error:
            if func not in _BACKWARD_PASSES:
                self._refusal = _Refusal(error, lambda: func(*args, **(kwargs or {})), self._trace.origins.here())
            raise
        if func in self._handlers:
            # A constructor such as torch.LongTensor reads the tensors in its list with dispatch modes turned off.
            is_unseen = func in _TO_A_NUMBER and torch._C._dispatch_tls_is_dispatch_key_excluded(_MODES)
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                if is_unseen:
                    self._guard(args[0])
                self._handlers[func](args, result)
        return result

    def failed_with(self, error: Exception, ops: OpRecorder) -> tuple[Entry, int] | None:
        """If a torch function raised this error before it ran an op: that function as one op, and its position."""
        if self._refusal is None or self._refusal.error not in (error, error.__cause__):
            return None
        first = _FirstOp()  # type: ignore[no-untyped-call]
        with contextlib.suppress(Exception), torch.inference_mode(), first:
            self._refusal.call()
        if first.found is None:
            return None
        function, args, kwargs = first.found
        overload = overload_of(function)
        if not overload.is_composite or function._schema.is_mutable:
            return None
        try:
            with torch.no_grad():
                ops.run_recorded(overload, args, kwargs)
        except Exception as again:
            if str(again) == str(self._refusal.error) and (failed := ops.failed_with(again)):
                failed[0].origin = self._refusal.origin
                return failed
        return None

    def _one_hot(self, input: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
        """torch reads the least and the greatest label only to check them, and guards on those would fit no others."""
        entries = self._trace.draft.entries
        start, result = len(entries), one_hot(input, num_classes)
        if num_classes >= 0:
            entries[start:] = [entry for entry in entries[start:] if entry.type != "guard"]
        return result

    def _guard(self, tensor: torch.Tensor) -> None:
        if is_plain(tensor):
            self._trace.add_guard(tensor, snapshot(tensor).numpy())

    def _after_item(self, args: Sequence[Any], result: Any) -> None:
        if isinstance(result, float) and is_plain(args[0]):
            self.numbers[id(result)] = result, self._trace.read(args[0])

    def _after_copy(self, args: Sequence[Any], result: Any) -> None:
        self._guard(args[0])

    def _after_apply(self, args: Sequence[Any], result: Any) -> None:
        if is_plain(result):
            self._trace.written(result, self._trace.add_constant(result))

    def _after_loan(self, args: Sequence[Any], result: Any) -> None:
        if is_plain(args[0]):
            self._guard(args[0])
            self._trace.lend(args[0])

    def _after_backward(self, args: Sequence[Any], result: Any) -> None:
        self._trace.collect_gradients()

    def _after_grad(self, args: Sequence[Any], result: Any) -> None:
        trace = self._trace
        for wanted, gradient in zip(args[1], result.values() if isinstance(result, dict) else result, strict=True):
            if is_plain(wanted) and is_plain(gradient) and key_of(wanted) in trace.owners.leaves:
                trace.gradients[key_of(wanted)] = trace.read(gradient)


class _FirstOp(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Finds the first op that a call dispatches, and ends the call before that op runs."""

    found: tuple[Any, Any, Any] | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.found = self.found or (func, args, kwargs or {})
        raise InterruptedError
