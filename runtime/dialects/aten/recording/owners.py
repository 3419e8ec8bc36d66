"""The user's own names for modules, and for the tensors that a recorded function finds already made.

The function may reach a model in any way: as `self`, through a closure, or as a global. So when an op reads a tensor
that is not known yet, the variables of the running frames are searched for modules, optimisers and tensors.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from opstep.runtime.dialects.aten.recording.origins import is_users
from opstep.runtime.dialects.aten.recording.tensors import is_plain
from opstep.runtime.dialects.aten.recording.windows import Window, storage_key, window_of

Key: TypeAlias = tuple[int, Window]

_LONGEST_SEARCHED = 1000
"""A longer list or dict is taken for a data set, and is not searched."""

_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict)
"""These are never called, so "layers.0" is one step of a module path, as in torch's ONNX exporter."""


def key_of(tensor: torch.Tensor) -> Key:
    return storage_key(tensor), window_of(tensor)


class _Holder(NamedTuple):
    """What holds a tensor, and under which name."""

    owner: torch.nn.Module | Key
    """A module or, for a gradient or an optimiser's state, the parameter."""
    name: str


class Owners:
    def __init__(self) -> None:
        self.leaves: dict[Key, torch.Tensor] = {}
        """The tensors that may get a gradient."""
        self._holders: dict[Key, _Holder] = {}
        self._storages: list[StorageWeakRef] = []
        self._variables: dict[Key, str] = {}
        self._modules: dict[int, torch.nn.Module] = {}
        """By id, each module that was found, and was not inside one that had been found before."""
        self._labels: dict[int, str] = {}
        self._inside: set[int] = set()
        self._names: dict[int, str] = {}
        self._paths: dict[int, tuple[str, ...]] = {}

    def lasting_key(self, tensor: torch.Tensor) -> Key:
        """The tensor's key, which no tensor of a later storage will get."""
        self._storages.append(StorageWeakRef(tensor.untyped_storage()))  # type: ignore[no-untyped-call]
        return key_of(tensor)

    def identify(self, tensor: torch.Tensor, frames: Iterable[FrameType]) -> None:
        """Look for the owner of a tensor that has become a weight."""
        key = self.lasting_key(tensor)
        if key not in self._holders:
            self._search(key, frames)
        if tensor.requires_grad and tensor.is_leaf:
            self.leaves[key] = tensor

    def add_module(self, module: torch.nn.Module, label: str = "") -> None:
        if label not in ("", "self"):
            self._labels.setdefault(id(module), label)
        if id(module) in self._modules or id(module) in self._inside:
            return
        self._modules[id(module)] = module
        self._inside.update(id(inner) for inner in module.modules() if inner is not module)
        self.add_tensors_of(module)

    def add_tensors_of(self, module: torch.nn.Module) -> None:
        for inner in module.modules():
            for name, tensor in _own_tensors(inner):
                self._hold(tensor, inner, name)

    def settle(self, used: Iterable[Key]) -> None:
        """Name the modules. If two models that hold `used` tensors have a name in common, each gets a prefix."""
        owners = {id(self._holders[key].owner) for key in used if key in self._holders}
        roots = [module for identity, module in self._modules.items() if identity not in self._inside]
        active = [root for root in roots if any(id(inner) in owners for inner in root.modules())]
        first_names = Counter(name for root in active for name, _ in (*root.named_children(), *_own_tensors(root)))
        clash = any(count > 1 for count in first_names.values())
        for root in (*active, *roots):
            label = self._labels.get(id(root), type(root).__name__) if clash and root in active else ""
            self._name_tree(root, label, (label,) if label else (), "")

    def name_of(self, key: Key) -> str:
        """After `settle`: a tensor's name, or "" if it has none."""
        if key not in self._holders:
            return self._variables.get(key, "")
        owner, name = self._holders[key]
        prefix = self._names[id(owner)] if isinstance(owner, torch.nn.Module) else self.name_of(owner)
        return _dotted(prefix, name)

    def successor(self, key: Key) -> torch.Tensor | None:
        """What a module holds now under the name that this tensor had, as after `self.mean = 0.9 * self.mean`."""
        holder = self._holders.get(key)
        if holder is None or not isinstance(holder.owner, torch.nn.Module):
            return None
        return dict(_own_tensors(holder.owner)).get(holder.name)

    def path_of(self, module: torch.nn.Module) -> tuple[str, ...]:
        return self._paths.get(id(module), ())

    def _search(self, key: Key, frames: Iterable[FrameType]) -> None:
        for frame in reversed(list(frames)):
            for name, found in _variables(frame):
                if isinstance(found, torch.nn.Module):
                    self.add_module(found, name if is_users(frame.f_code.co_filename) else "")
                elif isinstance(found, torch.optim.Optimizer):
                    self._add_optimizer(found)
                elif is_users(frame.f_code.co_filename) and is_plain(found) and key_of(found) == key:
                    self._variables.setdefault(key, name)
                    self.leaves.setdefault(key, found)
            if key in self._holders:
                return

    def _name_tree(self, module: torch.nn.Module, name: str, path: tuple[str, ...], pending: str) -> None:
        if id(module) in self._names:
            return
        self._names[id(module)], self._paths[id(module)] = name, path
        for step, child in module.named_children():
            if isinstance(child, _CONTAINERS):
                self._name_tree(child, _dotted(name, step), path, _dotted(pending, step))
            else:
                self._name_tree(child, _dotted(name, step), (*path, _dotted(pending, step)), "")

    def _add_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        for parameter, state in optimizer.state.items():
            if is_plain(parameter):
                for name, tensor in state.items():
                    self._hold(tensor, key_of(parameter), name)

    def _hold(self, tensor: Any, owner: torch.nn.Module | Key, name: str) -> None:
        if not is_plain(tensor) or (key := key_of(tensor)) in self._holders:
            return
        self._holders[self.lasting_key(tensor)] = _Holder(owner, name)
        if tensor.requires_grad and tensor.is_leaf:
            self.leaves[key] = tensor
            self._hold(tensor.grad, key, "grad")


def _own_tensors(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    members = (*module._parameters.items(), *module._buffers.items(), *vars(module).items())
    return [(name, member) for name, member in members if isinstance(member, torch.Tensor)]


def _variables(frame: FrameType) -> Iterator[tuple[str, Any]]:
    """A frame's locals and the globals that it names, and what those hold directly."""
    if not is_users(frame.f_code.co_filename):
        yield "", frame.f_locals.get("self")
        return
    named = {name: frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals}
    for name, value in {**named, **frame.f_locals}.items():
        yield name, value
        if isinstance(value, list | tuple | dict) and len(value) <= _LONGEST_SEARCHED:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}.{key}", item) for key, item in list(items))
        elif not isinstance(value, torch.nn.Module | torch.Tensor | ModuleType | type) and hasattr(value, "__dict__"):
            yield from list(vars(value).items())


def _dotted(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
