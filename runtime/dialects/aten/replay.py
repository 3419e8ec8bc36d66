"""Running one recorded op again, with torch's own kernel. Neither its inputs nor torch's state change."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opstep.runtime.dialects.aten.added_ops import ADDED_OPS
from opstep.runtime.dialects.aten.failures import check_before_running, explained
from opstep.runtime.dialects.aten.overloads import overload_named
from opstep.runtime.dialects.aten.placement import device_named, unwrapped, wrapped
from opstep.runtime.dialects.aten.randomness import seed
from opstep.runtime.dialects.aten.settings import LEAVE_BLANK, SETTINGS, aligned, put_in_force
from opstep.runtime.dialects.aten.strides import alignment_of, strided_copy
from opstep.runtime.ir.program import Op
from opstep.runtime.ops.calling import Occurrence, Result
from opstep.runtime.ops.registry import Kernel
from opstep.runtime.primitives.on_torch.settings import Undo, own_settings
from opstep.runtime.values.tensor import Value


def replay(op: Op, kernel: Kernel | None, inputs: Sequence[Value], occurrence: Occurrence) -> Result:
    attrs = dict(op.attrs)
    settings = {name: attrs.pop(name) for name in SETTINGS if name in attrs}
    devices = settings.get("devices", ("cpu",) * len(inputs))
    device = device_named(attrs.get("device") or next((name for name in devices if name != "cpu"), "cpu"))
    with device.lock:
        undo = own_settings(device.where.type, tf32=settings.get("tf32", False)) or Undo()
        try:
            put_in_force(settings, undo)
            tensors = [
                None if value is None else unwrapped(value, name) for value, name in zip(inputs, devices, strict=True)
            ]
            stop_clock = device.start_clock()
            results = _call(op, tensors, attrs, settings, undo)
            seconds = stop_clock()
            outputs = [wrapped(result) if isinstance(result, torch.Tensor) else None for result in results]
        except (RuntimeError, ValueError) as error:
            device.raise_if_out_of_memory(error)
            raise
        finally:
            undo.close()
    if any(op.outputs[len(outputs) :]):
        raise ValueError(f"the op has {len(op.outputs)} outputs, but torch gave {len(outputs)}")
    return (outputs + [None] * len(op.outputs))[: len(op.outputs)], "", seconds


def _call(
    op: Op, tensors: Sequence[torch.Tensor | None], attrs: Mapping[str, Any], settings: Mapping[str, Any], undo: Undo
) -> list[Any]:
    if op.type in ADDED_OPS:
        return [ADDED_OPS[op.type](*tensors, **attrs)]
    assert op.slots is not None
    overload = overload_named(op.type)
    assert overload is not None
    if overload.uses_blas:
        tensors = aligned(tensors, settings)
    arguments = overload.join(op.slots.inputs, tensors, attrs)
    for name in overload.written(arguments):
        if name in overload.lists:
            arguments[name] = [strided_copy(tensor) for tensor in arguments[name]]
        elif arguments.get(name) is not None:
            arguments[name] = strided_copy(arguments[name], alignment_of(arguments[name]))
    if overload.type in ("view_as_complex", "view.dtype") and "raised" not in settings:
        arguments["self"] = strided_copy(arguments["self"])  # These refuse a tensor that starts at an odd offset.
    check_before_running(overload, arguments)
    try:
        if overload.is_random:
            seed(overload, arguments, undo)
        if overload.type in ("view", "_unsafe_view") and "raised" not in settings:
            result = _view(**arguments)
        else:
            result = overload.call(**arguments)
    except (RuntimeError, IndexError, ValueError) as error:
        if (failure := explained(overload, arguments, error)) is None:
            raise
        raise failure from error
    if overload.stem in LEAVE_BLANK:
        result.zero_()
    return [
        torch.tensor(value) if isinstance(value, bool) else value for value in overload.outputs(arguments, result)[1]
    ]


def _view(self: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    """An edit may have changed the strides. Since nothing writes to a value, a copy serves as well as a view."""
    return self.reshape(size)
