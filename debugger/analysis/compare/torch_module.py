"""A torch module as the reference: what each of its submodules returns for the session's feed."""

import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from opstep.analysis.compare.reference import Hint, Item, Reference, hint_ends, is_like, recorded, written
from opstep.recording.record import is_port
from opstep.recording.run import RecordedRun
from opstep.runtime.errors import UsageError, listed
from opstep.runtime.ir.program import Op
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.tensor import Tensor, host_copy, wrap


def from_module(trace: RecordedRun, module: Any) -> Reference:
    import torch

    items: list[Item] = []
    calls: dict[str, list[Item]] = {}

    def record(path: str, submodule: Any, inputs: Any, result: Any) -> None:
        for suffix, tensor in _tensors(result):  # Copied now, since a later op may write to it in place.
            items.append(recorded((path or "output") + suffix, wrap(host_copy(tensor)), len(items)))
            calls.setdefault(path, []).append(items[-1])

    feed = {given.variable.name: given.value for given in trace.feed.columns}
    training = [submodule for submodule in module.modules() if submodule.training]
    hooks = [submodule.register_forward_hook(partial(record, path)) for path, submodule in module.named_modules()]
    try:
        for submodule in training:
            submodule.training = False
        with torch.no_grad():
            _call(module, feed)
    except Exception as error:
        raise UsageError(f"The torch module fails on the session's feed, {listed(feed)}: {error}") from error
    finally:
        for hook in hooks:
            hook.remove()
        for submodule in training:
            submodule.training = True

    weights = [wrap(host_copy(weight)) for weight in (*module.parameters(), *module.buffers())]
    reference = Reference(items, _by_module(trace, calls), None, True, weights)
    if training:
        reference.notes.append("The module is in training mode. It was run in eval mode, as exporters do.")
    hint_ends(reference, trace, trace.outputs, {item.name.removeprefix("output."): item for item in calls.get("", ())})
    return reference


def _call(module: Any, feed: Mapping[str, Any]) -> None:
    import torch

    like = next((weight for weight in module.parameters() if weight.is_floating_point()), None)

    def convert(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None if value is None else [convert(item) for item in value]
        if like is not None and value.dtype in FLOATS:
            return torch.from_numpy(np.array(value, np.float64)).to(like)
        return torch.from_numpy(np.array(value)).to("cpu" if like is None else like.device)

    if feed.keys() <= inspect.signature(module.forward).parameters.keys():
        module(**{name: convert(value) for name, value in feed.items()})
    else:
        module(*map(convert, feed.values()))


def _tensors(result: Any) -> Iterator[tuple[str, Any]]:
    if hasattr(result, "detach"):
        yield "", result
    elif isinstance(result, Mapping | list | tuple):
        named = isinstance(result, Mapping)
        for key, part in result.items() if isinstance(result, Mapping) else enumerate(result):
            yield from (((f".{key}" if named else f"[{key}]") + suffix, t) for suffix, t in _tensors(part))


def _by_module(trace: RecordedRun, calls: Mapping[str, list[Item]]) -> dict[int, Hint]:
    """A value that leaves a submodule may be what that returned. Only the values can tell, as exporters fuse ops."""
    hints = {}
    for step, ref in written(trace):
        readers = [_paths(reader.op) for reader in trace.readers.get(ref.key, ())]
        for path in () if is_port(step.op) else _paths(step.op):
            fitting = [item for item in calls.get(path, ()) if is_like(ref, item)]
            if len(fitting) == 1 and any(path not in paths for paths in readers):
                hints[ref.key] = Hint(fitting[0], "module")
    return hints


def _paths(op: Op) -> list[str]:
    """The dotted names of the submodules around an op, outermost first."""
    paths = [""]
    for outer, part in zip(("", *op.module), op.module, strict=False):
        # The TorchScript exporter repeats a Sequential's name in its children: "layer1/layer1.0".
        paths.append(f"{paths[-1]}.{part.removeprefix(outer + '.')}".lstrip("."))
    return paths[1:]
