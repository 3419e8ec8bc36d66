"""The TorchDispatchMode, which sees each op after autograd and autocast have had their say."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from opstep.runtime.dialects.aten.allowed import reaches_outside
from opstep.runtime.dialects.aten.failures import check_before_running
from opstep.runtime.dialects.aten.overloads import NotRecordable, Overload, overload_named, overload_of
from opstep.runtime.dialects.aten.randomness import generator_state
from opstep.runtime.dialects.aten.recording.draft import Entry, Value, slots_of, value_like
from opstep.runtime.dialects.aten.recording.tensors import is_plain, require_plain
from opstep.runtime.dialects.aten.recording.trace import Trace
from opstep.runtime.dialects.aten.recording.windows import storage_key, window_of
from opstep.runtime.dialects.aten.settings import LEAVE_BLANK, add_settings

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

_MOVE_WINDOWS = frozenset(
    ["as_strided", "as_strided_", "_reshape_alias", "set_", "resize_", "resize_as_", "_resize_output_", "detach_"]
)
"""What these return depends on memory outside their input's elements. `Memory` works it out when it is read."""

_ADD_NO_OP = _MOVE_WINDOWS | {"detach", "lift_fresh", "_local_scalar_dense"}

_NO_DATA = frozenset(
    [
        "record_stream",
        "_assert_tensor_metadata",
        "_assert_scalar",
        "sym_constrain_range_for_size",
        "_nested_tensor_from_mask_left_aligned",
    ]
)


Handler: TypeAlias = Callable[[Overload, Sequence[Any], Mapping[str, Any]], Any]


class OpRecorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, trace: Trace) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._trace = trace
        self._failure: tuple[BaseException, Entry, int] | None = None
        self._known: dict[int, tuple[Overload, Handler]] = {}
        """By the id of torch's function."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler at the first op. The recorder turns that off anyway.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for kind in types:
            if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                return NotImplemented  # The subclass turns the op into ops on plain tensors, which come back here.
        known = self._known.get(id(func))
        if known is None:
            if isinstance(func, torch._ops.HigherOrderOperator):
                return self._run_higher_order(func, args, kwargs or {})
            known = self._known[id(func)] = overload_of(func), self._handler(overload_of(func))
        overload, handler = known
        with torch._C.DisableTorchFunction():
            return handler(overload, args, kwargs or {})

    def failed_with(self, error: BaseException) -> tuple[Entry, int] | None:
        """The op that raised this error or its cause, if one did, and how many ops came before it."""
        if self._failure is not None and self._failure[0] in (error, error.__cause__):
            return self._failure[1:]
        return None

    def run_recorded(self, overload: Overload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run an op, and add it to the draft."""
        trace = self._trace
        arguments = overload.by_name(args, kwargs)
        try:
            slots, tensors, attrs = overload.split(arguments)
            inputs = trace.read_all(tensors)
        except NotRecordable as reason:
            return self._run_unrecorded(overload, args, kwargs, f"it takes {reason}")
        written = overload.written(arguments)
        if trace.memory.blanks and overload.reads_values:
            for place, tensor in enumerate(tensors):
                if tensor is not None and slots[place] not in written and trace.memory.is_blank(tensor):
                    self._store_blank(overload, tensor)
                    inputs = trace.read_all(tensors)
        if "mask" in slots and "value" in attrs:
            slots.append("value")  # As a weight, a mask's number can be traced and edited as in any other format.
            inputs.append(trace.add_constant(torch.from_numpy(np.array(attrs.pop("value"))), "fill_value"))
        state = generator_state(arguments) if overload.is_random else None
        add_settings(attrs, overload, tensors)
        try:
            check_before_running(overload, arguments)
            result = overload.call(*args, **kwargs)
        except Exception as error:
            self._note_failure(error, overload, slots, inputs, attrs)
            raise

        outputs: list[Value | None]
        if not written and is_plain(result):  # As for most ops.
            output_slots, outputs = overload.result_slots, [trace.memory.returned(result, overload.stem in LEAVE_BLANK)]
        else:
            output_slots, made = overload.outputs(arguments, result)
            try:
                require_plain(made)
            except NotRecordable as reason:
                if not (isinstance(result, torch.Tensor) and result.is_meta):  # That has no numbers to store.
                    self._leave_out(overload.type, f"it returns {reason}", tensors, list(map(arguments.get, written)))
                return result
            outputs = [
                self._output(overload, item, slot in written) for slot, item in zip(output_slots, made, strict=True)
            ]
            if made and not any(outputs):
                return result  # The op told Python something about shapes or devices, which cannot change.
        if state is not None and not torch.equal(state, generator_state(arguments)):
            slots.append("generator")
            inputs.append(trace.add_constant(state, "random_state"))
        entry = trace.draft.add(overload.type, slots_of(tuple(slots), output_slots), inputs, attrs, outputs)
        trace.origins.link(entry, tensors)
        if overload.reads_data or overload.sizes_by_data:
            self._add_guard(overload, tensors, outputs[0], result)
        return result

    def _handler(self, overload: Overload) -> Handler:
        if overload.is_composite:
            return self._run_parts
        if overload.stem in _ADD_NO_OP:
            return self._run_without_op
        if overload.stem in _NO_DATA or overload.type.startswith("profiler::"):
            return lambda overload, args, kwargs: overload.call(*args, **kwargs)
        if reaches_outside(overload):
            return self._run_unrecorded
        if overload.changes_view:
            return self._run_as_view
        if overload.stem.startswith("_foreach_") and overload.stem.endswith("_"):
            return self._run_on_lists
        return self.run_recorded

    def _run_parts(self, overload: Overload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """In inference mode, autograd is not there to break up an op that only calls others."""
        return self._watching(overload.function._op_dk, _COMPOSITE, *args, **kwargs)

    def _watching(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function with this mode on again. An interrupt inside `with self` could leave it on for good."""
        try:
            torch._C._push_on_torch_dispatch_stack(self)
            return function(*args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def _run_as_view(self, overload: Overload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """An op such as `t_` is recorded as `t`."""
        pure = overload_named(overload.type.replace("_", "", 1))
        if pure is None or not is_plain(args[0]):
            return overload.call(*args, **kwargs)
        view = self.run_recorded(pure, args, kwargs)
        result = overload.call(*args, **kwargs)
        self._trace.memory.aliased(view, result)
        return result

    def _run_on_lists(self, overload: Overload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if not _items_share_memory(args):
            self.run_recorded(overload, args, kwargs)
            return
        for item in range(len(args[0])):  # Each item must see what the earlier ones wrote.
            self.run_recorded(overload, [[arg[item]] if isinstance(arg, list) else arg for arg in args], kwargs)

    def _run_higher_order(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if function.__name__ == "cond":
            condition, if_true, if_false, operands = args
            return self._watching(lambda: (if_true if condition else if_false)(*operands))
        result = function(*args, **kwargs)
        self._leave_out(function.__name__, "it takes a function", (args, kwargs, result), ())
        return result

    def _run_without_op(self, overload: Overload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        trace, tensor = self._trace, args[0]
        result = overload.call(*args, **kwargs)
        if not is_plain(tensor):
            return result
        if overload.stem == "detach":  # Whatever it does to the gradients shows in the backward ops.
            trace.memory.aliased(tensor, result)
        elif overload.stem == "lift_fresh":  # torch.tensor and torch.from_numpy end with this.
            trace.memory.given(result, trace.add_constant(result))
            if not result.untyped_storage().resizable():  # The memory is an array's.
                trace.lend(result)
        elif overload.stem == "_local_scalar_dense":
            trace.add_guard(tensor, result)
        elif not overload.changes_view:
            trace.read(tensor)
            trace.read(result)
        return result

    def _run_unrecorded(
        self, overload: Overload, args: Sequence[Any], kwargs: Mapping[str, Any], reason: str = "it is not replayed"
    ) -> Any:
        result = overload.call(*args, **kwargs)
        arguments = overload.by_name(args, kwargs)
        # Collectives write to their arguments without saying so.
        written = arguments if overload.type.startswith("c10d") else overload.written(arguments)
        self._leave_out(overload.type, reason, (arguments, result), [arguments.get(name) for name in written])
        return result

    def _leave_out(self, name: str, reason: str, involved: Any, written: Any) -> None:
        """What such an op returns becomes a weight when it is first read, like any tensor that no op has made."""
        trace = self._trace
        for tensor in filter(is_plain, tree_leaves(written)):
            trace.written(tensor, trace.add_constant(tensor))
        if any(map(is_plain, tree_leaves(involved))):
            trace.note_here(
                f"The op {name}{{where}} is left out, since {reason}. Its results are stored as constants, "
                "which an edit or another feed does not change."
            )

    def _store_blank(self, overload: Overload, tensor: torch.Tensor) -> None:
        self._trace.note_here(
            f"The op {overload.type}{{where}} reads memory that no op has filled. Either that is a mistake, "
            "or a kernel that torch does not see has filled it. The numbers are stored as a constant."
        )
        self._trace.written(tensor, self._trace.add_constant(tensor))

    def _output(self, overload: Overload, item: Any, is_written: bool) -> Value | None:
        if not isinstance(item, torch.Tensor):
            return Value(torch.bool, (), "cpu") if overload.reads_data else None
        if not is_written:
            return self._trace.memory.returned(item, overload.stem in LEAVE_BLANK)
        value = value_like(item)
        self._trace.written(item, value)
        return value

    def _add_guard(
        self, overload: Overload, tensors: Sequence[torch.Tensor | None], output: Value | None, result: Any
    ) -> None:
        by_mask = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in tensors[1:])
        if output is not None and isinstance(result, bool):
            self._trace.draft.check("guard", output, result)
        elif output is not None and overload.sizes_by_data and (by_mask or overload.stem != "index"):
            self._trace.draft.check("guard_shape", output, tuple(output.shape or ()))

    def _note_failure(
        self, error: Exception, overload: Overload, slots: list[str], inputs: list[Value | None], attrs: dict[str, Any]
    ) -> None:
        """The op joins the program only if the function does not catch the error."""
        draft = self._trace.draft
        outputs = [Value(torch.float32, None, "cpu")] if overload.returns else []
        both = slots_of(tuple(slots), ("result",) * len(outputs))
        draft.add(overload.type, both, inputs, {**attrs, "raised": True}, outputs)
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
