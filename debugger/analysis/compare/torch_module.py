"""A torch module as the reference: every tensor that it computes from the session's feed, named after its submodule."""

import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from opstep.analysis.compare.layouts import layouts
from opstep.analysis.compare.reference import Constant, Hint, Item, Reference, hint_feeds, match_ends, recorded
from opstep.analysis.compare.steps import written
from opstep.recording.record import is_port
from opstep.recording.run import RecordedRun
from opstep.runtime.errors import UsageError, listed
from opstep.runtime.ir.program import Op
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.tensor import Tensor, Value, host_copy, wrap


def from_module(
    run: RecordedRun,
    module: Any,
    replaced: Mapping[str, Value] | None = None,
    call: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None,
) -> Reference:
    """The module gets `replaced` in place of those feeds. `call` calls it on the feed, and returns further outputs."""
    import torch

    recorder = _Recorder(module)

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            recorder.called(getattr(func, "__name__", "call"), [args, kwargs], result)
            return result

    values = {given.variable.name: given.value for given in run.feed.columns} | dict(replaced or {})
    feed = {name: _to_torch(value, module) for name, value in values.items()}
    feeds = {name: recorder.item_of(value, name) for name, value in feed.items() if isinstance(value, torch.Tensor)}
    training = [submodule for submodule in module.modules() if submodule.training]
    hooks = []
    try:
        for path, submodule in module.named_modules():
            hooks.append(submodule.register_forward_pre_hook(partial(recorder.entered, path), with_kwargs=True))
            hooks.append(submodule.register_forward_hook(partial(recorder.left, path)))
        for submodule in training:
            submodule.training = False
        with torch.no_grad(), Watching():
            if call is not None:
                recorder.outputs |= {name: recorder.item_of(tensor, name) for name, tensor in call(feed).items()}
            elif feed.keys() <= inspect.signature(module.forward).parameters.keys():
                module(**feed)
            else:
                module(*feed.values())
    except Exception as error:
        raise UsageError(f"The torch module fails on the session's feed, {listed(feed)}: {error}") from error
    finally:
        for hook in hooks:
            hook.remove()
        for submodule in training:
            submodule.training = True

    reference = Reference(recorder.items, True, _by_module(run, recorder.returned))
    hint_feeds(reference, run, feeds)
    reference.ends = match_ends(run, run.outputs, recorder.outputs)
    if training:
        reference.notes.append("The module is in training mode. It was run in eval mode, as exporters do.")
    return reference


class _Recorder:
    """Makes an item of each tensor that a torch function returns. The submodules' hooks give them their names."""

    def __init__(self, module: Any) -> None:
        self.items: list[Item] = []
        self.returned: dict[str, list[Item]] = {}
        """By a submodule's path, what its calls returned."""
        self.outputs: dict[str, Item] = {}
        self._latest: dict[int, tuple[Any, Item]] = {}
        """By a tensor's id, a weak reference to it and the item for what it holds now."""
        self._weights = {id(w): (name, w) for name, w in (*module.named_parameters(), *module.named_buffers())}
        self._constants: dict[int, Constant] = {}
        self._paths: list[str] = []
        self._unnamed: set[Item] = set()
        self._busy = False
        """The hooks call torch functions too, which are not the module's."""

    def called(self, function: str, arguments: Any, result: Any) -> None:
        given = [tensor for _, tensor in _tensors(arguments)]
        results = given[:1] if function == "__setitem__" else [tensor for _, tensor in _tensors(result)]
        if self._busy or not results:
            return
        sources = [item for tensor in given if (item := self._known(tensor))]
        constants = [self._constant(tensor) for tensor in given if id(tensor) in self._weights]
        for tensor in results:
            if id(tensor) in self._weights or tensor.is_sparse or tensor.is_nested or tensor.is_quantized:
                continue
            kind = function.strip("_")
            item = self._add(tensor, f"{self._paths[-1] if self._paths else ''}/{kind}".lstrip("/"))
            item.kind, item.constants = kind, constants
            item.rearranged = bool(given) and _is_view(tensor, given[0])
            item.stored = item.rearranged and all(source.stored for source in sources)
            item.comes_from(sources)
            self._unnamed.add(item)

    def entered(self, path: str, submodule: Any, args: Any, kwargs: Any) -> None:
        self._paths.append(path)
        for suffix, tensor in _tensors(args[0] if len(args) == 1 and not kwargs else dict(enumerate(args)) | kwargs):
            if path and id(tensor) not in self._weights:
                self._name(tensor, f"{path}.input{suffix}")

    def left(self, path: str, submodule: Any, args: Any, result: Any) -> None:
        self._paths.pop()
        for suffix, tensor in _tensors(result):
            item = self._name(tensor, path + suffix)
            item.minor = False
            self.returned.setdefault(path, []).append(item)
            if not path:
                item.name = "output" + suffix
                self.outputs[item.name.removeprefix("output.")] = item

    def item_of(self, tensor: Any, name: str) -> Item:
        self._busy = True
        try:
            return self._known(tensor) or self._add(tensor, name)
        finally:
            self._busy = False

    def _name(self, tensor: Any, name: str) -> Item:
        """A tensor keeps the first name that a submodule gives it."""
        item = self.item_of(tensor, name)
        if item in self._unnamed:
            self._unnamed.remove(item)
            item.name = name
        return item

    def _add(self, tensor: Any, name: str) -> Item:
        item = recorded(name, wrap(host_copy(tensor)), len(self.items))  # A later op may write to it in place.
        item.minor = True
        self.items.append(item)
        self._latest[id(tensor)] = weakref.ref(tensor), item
        return item

    def _known(self, tensor: Any) -> Item | None:
        alive, item = self._latest.get(id(tensor), (None, None))
        return item if alive is not None and alive() is tensor else None

    def _constant(self, tensor: Any) -> Constant:
        if id(tensor) not in self._constants:
            self._constants[id(tensor)] = Constant(self._weights[id(tensor)][0], wrap(host_copy(tensor)))
        return self._constants[id(tensor)]


def _is_view(tensor: Any, source: Any) -> bool:
    if tensor is source or tensor.numel() != source.numel() or source.is_sparse:
        return False
    return bool(tensor.data_ptr() == source.data_ptr())


def _to_torch(value: Any, module: Any) -> Any:
    import torch

    if not isinstance(value, Tensor):
        return None if value is None else [_to_torch(item, module) for item in value]
    like = next((weight for weight in module.parameters() if weight.is_floating_point()), None)
    if like is not None and value.dtype in FLOATS:
        return torch.from_numpy(np.array(value, np.float64)).to(like)
    return torch.from_numpy(np.array(value)).to("cpu" if like is None else like.device)


def _tensors(result: Any) -> Iterator[tuple[str, Any]]:
    if hasattr(result, "detach"):
        yield "", result
    elif isinstance(result, Mapping):
        for key, part in result.items():
            yield from ((f".{key}{suffix}", tensor) for suffix, tensor in _tensors(part))
    elif isinstance(result, list | tuple):
        for index, part in enumerate(result):
            yield from ((f"[{index}]{suffix}", tensor) for suffix, tensor in _tensors(part))


def _by_module(run: RecordedRun, returned: Mapping[str, list[Item]]) -> dict[int, Hint]:
    """A value that leaves a submodule may be what that returned. Only the values can tell, as exporters fuse ops."""
    hints = {}
    for step, ref in written(run):
        readers = [_paths(reader.op) for reader in run.readers.get(ref.key, ())]
        for path in () if is_port(step.op) else _paths(step.op):
            fitting = [item for item in returned.get(path, ()) if layouts(item.shape, ref.shape)]
            if len(fitting) == 1 and any(path not in paths for paths in readers):
                hints[ref.key] = Hint(fitting[0], "name")
    return hints


def _paths(op: Op) -> list[str]:
    """The dotted names of the submodules around an op, outermost first."""
    paths = [""]
    for outer, part in zip(("", *op.module), op.module, strict=False):
        # The TorchScript exporter repeats a Sequential's name in its children: "layer1/layer1.0".
        paths.append(f"{paths[-1]}.{part.removeprefix(outer + '.')}".lstrip("."))
    return paths[1:]
