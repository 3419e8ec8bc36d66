"""The TorchDispatchMode, which sees each op after autograd and autocast have had their say."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from opstep.runtime.dialects.aten.allowed import reaches_outside
from opstep.runtime.dialects.aten.overloads import NotRecordable, Overload, overload_named, overload_of
from opstep.runtime.dialects.aten.randomness import generator_state
from opstep.runtime.dialects.aten.recording.draft import Entry, Value, value_like
from opstep.runtime.dialects.aten.recording.tensors import is_plain, require_plain
from opstep.runtime.dialects.aten.recording.trace import Trace
from opstep.runtime.dialects.aten.recording.windows import storage_key, window_of
from opstep.runtime.dialects.aten.settings import LEAVE_BLANK, settings_of

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

_MOVE_WINDOWS = frozenset(
    ["as_strided", "as_strided_", "_reshape_alias", "set_", "resize_", "resize_as_", "_resize_output_", "detach_"]
)
"""What these return depends on memory outside their input's elements. `Memory` works it out when it is read."""

_ADD_NO_OP = _MOVE_WINDOWS | {"detach", "lift_fresh", "_local_scalar_dense"}

_NO_DATA = frozenset(["record_stream", "_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range_for_size"])


class OpRecorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, trace: Trace) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._trace = trace
        self._failure: tuple[BaseException, Entry, int] | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler at the first op. The recorder turns that off anyway.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types and any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # The subclass turns the op into ops on plain tensors, which come back here.
        if isinstance(func, torch._ops.HigherOrderOperator):
            if func.__name__ == "cond":
                condition, if_true, if_false, operands = args
                with self:
                    return (if_true if condition else if_false)(*operands)
            return self._run_unrecorded(func, func.__name__, "it takes a function", args, kwargs)
        overload = overload_of(func)
        if overload.is_composite:  # In inference mode, autograd is not there to break these up.
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        with torch._C.DisableTorchFunction():
            return self._run(overload, args, kwargs)

    def failed_with(self, error: BaseException) -> tuple[Entry, int] | None:
        """The op that raised this error or its cause, if one did, and how many ops came before it."""
        if self._failure is not None and self._failure[0] in (error, error.__cause__):
            return self._failure[1:]
        return None

    def run_recorded(self, overload: Overload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        trace = self._trace
        arguments = overload.by_name(args, kwargs)
        try:
            slots, tensors, attrs = overload.split(arguments)
            for tensor in tensors:
                if tensor is not None:
                    require_plain(tensor)
        except NotRecordable as reason:
            return self._run_unrecorded(overload.function, overload.type, f"it takes {reason}", args, kwargs)
        if reaches_outside(overload):
            return self._run_unrecorded(overload.function, overload.type, "it cannot be repeated", args, kwargs)
        written = overload.written(arguments)
        inputs = [self._input(overload, tensor, slot in written) for slot, tensor in zip(slots, tensors, strict=True)]
        if overload.stem.startswith("masked_fill") and "value" in attrs:
            slots.append("value")  # As a weight, a mask's number can be traced and edited as in any other format.
            inputs.append(trace.add_constant(torch.from_numpy(np.array(attrs.pop("value"))), "fill_value"))
        state = generator_state(arguments) if overload.is_random else None
        attrs.update(settings_of(overload, tensors))
        try:
            result = overload.function(*args, **kwargs)
        except Exception as error:
            self._note_failure(error, overload, slots, inputs, attrs)
            raise

        made = overload.outputs(arguments, result)
        try:
            for _, item in made:
                if isinstance(item, torch.Tensor | torch.ScriptObject):
                    require_plain(item)
        except NotRecordable as reason:
            self._leave_out(
                overload.type, f"it returns {reason}", tensors, [item for slot, item in made if slot in written]
            )
            return result
        if state is not None and not torch.equal(state, generator_state(arguments)):
            slots.append("generator")
            inputs.append(trace.add_constant(state, "random_state"))
        outputs = [(slot, self._output(overload, item, slot in written)) for slot, item in made]
        if isinstance(result, bool) and overload.reads_data:
            outputs = [("result", Value(torch.bool, (), torch.device("cpu")))]
        elif made and all(value is None for _, value in outputs):
            return result  # The op told Python something about shapes or devices, which cannot change.
        trace.origins.link(trace.draft.add(overload.type, slots, inputs, attrs, outputs), tensors)
        self._add_guards(overload, tensors, outputs, result)
        return result

    def _run(self, overload: Overload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        trace, stem = self._trace, overload.stem
        if stem in _ADD_NO_OP and is_plain(args[0]):
            return self._run_without_op(overload, args, kwargs)
        if stem in _NO_DATA or overload.type.startswith("profiler::"):
            return overload.function(*args, **kwargs)
        if overload.changes_view and is_plain(args[0]) and (pure := overload_named(overload.type.replace("_", "", 1))):
            view = self.run_recorded(pure, args, kwargs)
            result = overload.function(*args, **kwargs)
            trace.memory.aliased(view, result)
            return result
        if stem.startswith("_foreach_") and stem.endswith("_") and _items_share_memory(args):
            for item in range(len(args[0])):  # Each item must see what the earlier ones wrote.
                self.run_recorded(overload, [[arg[item]] if isinstance(arg, list) else arg for arg in args], kwargs)
            return None
        return self.run_recorded(overload, args, kwargs)

    def _run_without_op(self, overload: Overload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        trace, tensor = self._trace, args[0]
        result = overload.function(*args, **kwargs)
        if overload.stem == "detach":  # Whatever it does to the gradients shows in the backward ops.
            trace.memory.aliased(tensor, result)
        elif overload.stem == "lift_fresh":  # torch.tensor and torch.from_numpy end with this.
            trace.memory.given(result, trace.add_constant(result))
        elif overload.stem == "_local_scalar_dense":
            trace.add_guard(tensor, result)
        elif not overload.changes_view:
            trace.read(tensor)
            trace.read(result)
        return result

    def _run_unrecorded(self, function: Any, name: str, reason: str, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        written = []
        if isinstance(function, torch._ops.OpOverload):
            overload = overload_of(function)
            arguments = overload.by_name(args, kwargs)
            # Collectives write to their arguments without saying so.
            written = [arguments.get(slot) for slot in (arguments if "c10d" in name else overload.written(arguments))]
        self._leave_out(name, reason, tree_leaves((args, kwargs, result)), tree_leaves(written))
        return result

    def _leave_out(self, name: str, reason: str, involved: Sequence[Any], written: Sequence[Any]) -> None:
        """What such an op returns becomes a weight when it is first read, like any tensor that no op has made."""
        trace = self._trace
        for tensor in filter(is_plain, written):
            trace.written(tensor, trace.add_constant(tensor))
        if any(map(is_plain, involved)):
            trace.note_here(
                f"The op {name}{{where}} is left out, since {reason}. Its results are stored as constants, "
                "which an edit or another feed does not change."
            )

    def _input(self, overload: Overload, tensor: torch.Tensor | None, is_written: bool) -> Value | None:
        if tensor is None:
            return None
        trace = self._trace
        if not is_written and overload.reads_values and trace.memory.is_blank(tensor) and tensor.numel():
            trace.note_here(
                f"The op {overload.type}{{where}} reads memory that no op has filled. Either that is a mistake, or a "
                "kernel that torch does not see has filled it. The numbers are stored as a constant."
            )
            trace.written(tensor, trace.add_constant(tensor))
        return trace.read(tensor)

    def _output(self, overload: Overload, item: Any, is_written: bool) -> Value | None:
        if not isinstance(item, torch.Tensor):
            return None
        value = value_like(item)
        if is_written:
            self._trace.written(item, value)
        else:
            self._trace.memory.returned(item, value, overload.stem in LEAVE_BLANK)
        return value

    def _add_guards(
        self,
        overload: Overload,
        tensors: Sequence[torch.Tensor | None],
        outputs: Sequence[tuple[str, Value | None]],
        result: Any,
    ) -> None:
        draft = self._trace.draft
        if isinstance(result, bool):
            draft.add("guard", ["self"], [outputs[0][1]], {"expected": result})
        elif overload.sizes_by_data:
            by_mask = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in tensors[1:])
            if (by_mask or overload.stem != "index") and (value := outputs[0][1]) is not None:
                draft.add("guard_shape", ["self"], [value], {"expected": tuple(value.shape or ())})

    def _note_failure(
        self, error: Exception, overload: Overload, slots: list[str], inputs: list[Value | None], attrs: dict[str, Any]
    ) -> None:
        """The op joins the program only if the function does not catch the error."""
        draft = self._trace.draft
        outputs = [("result", Value(torch.float32, None, torch.device("cpu")))] if overload.returns else []
        draft.add(overload.type, slots, inputs, {**attrs, "raised": True}, outputs)
        self._failure = error, draft.entries.pop(), len(draft.entries)


def _items_share_memory(args: Sequence[Any]) -> bool:
    """For an op on lists of tensors: whether an item of the first list overlaps another item of any list."""
    by_storage = defaultdict(list)
    for arg in args:
        for item, tensor in enumerate(arg if isinstance(arg, list) else ()):
            if is_plain(tensor):
                by_storage[storage_key(tensor)].append((item, tensor))
    return any(
        item != other_item and window_of(tensor).overlaps(window_of(other))
        for item, tensor in enumerate(args[0])
        if is_plain(tensor)
        for other_item, other in by_storage[storage_key(tensor)]
    )
