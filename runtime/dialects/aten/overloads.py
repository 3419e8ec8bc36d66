"""An ATen op's schema, and how its arguments map to an Op's inputs and attributes.

Each tensor is an input, whose slot is the argument's name; the tensors of a list share a slot. Every other argument is
an attribute. The outputs are the new tensors that the op returns, then the new values of the arguments that it writes.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from opstep.runtime.values.dtypes import DTYPES_BY_NAME, DType

DOMAIN = "aten"

NUMPY_DTYPES: dict[torch.dtype, DType] = {
    getattr(torch, name): dtype
    for name, dtype in DTYPES_BY_NAME.items()
    if hasattr(torch, name) and not name.endswith(("int2", "int4"))
}
TORCH_DTYPES = {dtype: native for native, dtype in NUMPY_DTYPES.items()}

_MEMORY_FORMATS = {
    name: getattr(torch, name) for name in ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d")
}

_RUNNING_STATISTICS = ("running_mean", "running_var")
_UNDECLARED_WRITES = {
    "batch_norm": _RUNNING_STATISTICS,
    "instance_norm": _RUNNING_STATISTICS,
    "native_batch_norm": _RUNNING_STATISTICS,
    "cudnn_batch_norm": _RUNNING_STATISTICS,
    "miopen_batch_norm": _RUNNING_STATISTICS,
    "batch_norm_update_stats": _RUNNING_STATISTICS,
    "batch_norm_gather_stats": _RUNNING_STATISTICS,
    "batch_norm_gather_stats_with_counts": _RUNNING_STATISTICS,
    "mkldnn_rnn_layer_backward": ("workspace",),
    "_cudnn_rnn": ("dropout_state",),
    "_cudnn_rnn_backward": ("reserve",),
    "miopen_rnn_backward": ("reserve",),
}
"""These ops write to arguments that their schemas do not mark."""

_BLAS = re.compile("mm_?$|mv_?$|dot$|convolution|linalg|cholesky|fft|attention|rnn|transformer|trilinear|dist")
"""In the name of an op that calls BLAS, LAPACK or the like."""

_ABOUT_TRANSFERS = ("pin_memory", "non_blocking")
"""These change no number. A replay leaves them out, since its results may be read at once."""

_PLAIN_DATA = frozenset([bool, int, float, complex, str])
_TENSOR_LISTS = ("List[Tensor]", "List[Optional[Tensor]]")


class NotRecordable(Exception):
    """An op takes or returns something that a Program cannot hold. The message names it."""


class Overload:
    """One overload of an op, such as `add.Tensor`."""

    def __init__(self, function: Any) -> None:
        schema = function._schema
        self.function = function
        self.call = function._op
        """The function, without the Python around it."""
        self.type: str = function.name().removeprefix("aten::")
        """As ATen spells it. An op from another library keeps its prefix, as in "torchvision::nms"."""
        self.stem = self.type.partition(".")[0]
        self.parameters = {argument.name: argument for argument in schema.arguments}
        self.kinds = {name: str(argument.real_type) for name, argument in self.parameters.items()}
        self.lists = frozenset(name for name, kind in self.kinds.items() if kind in _TENSOR_LISTS)
        self.is_random = torch.Tag.nondeterministic_seeded in function.tags
        self.reads_data = torch.Tag.data_dependent_output in function.tags
        """The op tells Python something about the numbers in a tensor."""
        self.sizes_by_data = torch.Tag.dynamic_output_shape in function.tags
        self.reads_values = not (function.is_view or self.stem.endswith("_like") or self.stem.startswith("new_"))
        """False if the op only makes a view of its input, or a tensor of its type."""
        self.is_composite = _has_kernel(function, "CompositeImplicitAutograd") and not _has_kernel(function, "CPU")
        """The op only calls other ops."""
        self.uses_blas = _BLAS.search(self.stem) is not None
        self.changes_view = torch.Tag.inplace_view in function.tags
        """The op changes the sizes or strides of its first argument in place, and none of the data."""
        self.returns = [(result.name or "result", _is_written(result)) for result in schema.returns]
        """For each result: its name, and whether it is only an argument that the op wrote."""
        self.result_slots = tuple(name for name, _ in self.returns)
        self._written = tuple(name for name, argument in self.parameters.items() if _is_written(argument))
        self._required = [name for name, argument in self.parameters.items() if not argument.has_default_value()]

    def written(self, arguments: Mapping[str, Any]) -> tuple[str, ...]:
        """The names of the arguments that the op writes to."""
        if self.stem in _UNDECLARED_WRITES and arguments.get("training", True):
            return (*self._written, *_UNDECLARED_WRITES[self.stem])
        return self._written

    def by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        arguments = dict(zip(self.parameters, args))  # noqa: B905  A keyword makes this call several times as slow.
        arguments.update(kwargs)
        return arguments

    def split(self, arguments: Mapping[str, Any]) -> tuple[list[str], list[torch.Tensor | None], dict[str, Any]]:
        """The slots, the tensor in each, and the attributes."""
        slots: list[str] = []
        tensors: list[torch.Tensor | None] = []
        attrs: dict[str, Any] = {}
        for name, value in arguments.items():
            if type(value) in _PLAIN_DATA:
                if name not in _ABOUT_TRANSFERS:
                    attrs[name] = value
            elif type(value) is list and name not in self.lists:
                attrs[name] = _attribute(value)
            elif isinstance(value, torch.Tensor):
                slots.append(name)
                tensors.append(value)
            elif name in self.lists:
                slots += [name] * len(value)
                tensors += value
            elif value is None:
                if self.parameters[name].default_value is not None:
                    attrs[name] = None
            elif name != "generator" and value is not torch.strided:
                attrs[name] = _attribute(value)
        return slots, tensors, attrs

    def join(self, slots: Sequence[str], tensors: Sequence[Any], attrs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments by name. This undoes `split`."""
        arguments: dict[str, Any] = dict.fromkeys(self._required)
        for name in self.lists:
            arguments[name] = []
        for name, value in attrs.items():
            arguments[name] = _argument(value, self.kinds.get(name, ""))
        for name, tensor in zip(slots, tensors, strict=True):
            if name in self.lists:
                arguments[name].append(tensor)
            elif self.kinds.get(name) == "number":
                arguments[name] = tensor.item()
            else:
                arguments[name] = tensor
        return arguments

    def outputs(self, arguments: Mapping[str, Any], result: Any) -> tuple[tuple[str, ...], list[Any]]:
        """The slot and the value of each output, after the op has run on these arguments."""
        written = self.written(arguments)
        if not written and isinstance(result, torch.Tensor):  # As for most ops.
            return self.result_slots, [result]
        results = (result,) if len(self.returns) == 1 else result or ()
        named = [(name, value) for (name, is_old), value in zip(self.returns, results, strict=True) if not is_old]
        named += [(name, arguments[name]) for name in written if arguments.get(name) is not None]
        slots: list[str] = []
        values: list[Any] = []
        for name, value in named:
            items = value if isinstance(value, list | tuple) else [value]
            slots += [name] * len(items)
            values += items
        return tuple(slots), values


@functools.cache
def overload_of(function: Any) -> Overload:
    return Overload(function)


@functools.lru_cache(maxsize=4096)
def overload_named(op_type: str) -> Overload | None:
    """The overload that an Op's type names, if torch's dispatcher has it."""
    qualified = op_type if "::" in op_type else f"aten::{op_type}"
    name, _, variant = qualified.partition(".")
    try:
        # Unlike torch.ops, the dispatcher does not know TorchScript's built-in functions, such as aten::save.
        torch._C._dispatch_find_schema_or_throw(name, variant)
    except (RuntimeError, TypeError):
        return None
    library, _, stem = name.partition("::")
    return overload_of(getattr(getattr(getattr(torch.ops, library), stem), variant or "default"))


def _has_kernel(function: Any, key: str) -> bool:
    return torch._C._dispatch_has_kernel(function.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(
        function.name(), key
    )


def _is_written(argument: Any) -> bool:
    return argument.alias_info is not None and bool(argument.alias_info.is_write)


def _attribute(value: Any) -> Any:
    """An argument as plain data."""
    if isinstance(value, list) and _PLAIN_DATA.issuperset(map(type, value)):
        return tuple(value)
    if isinstance(value, torch.dtype) and value in NUMPY_DTYPES:
        return NUMPY_DTYPES[value]
    if isinstance(value, torch.memory_format | torch.device):
        return str(value).removeprefix("torch.")
    raise NotRecordable(f"a {value}" if isinstance(value, torch.dtype | torch.layout) else f"a {type(value).__name__}")


def _argument(value: Any, kind: str) -> Any:
    if value is None:
        return None
    if "ScalarType" in kind:
        return TORCH_DTYPES[np.dtype(value)]
    if "MemoryFormat" in kind:
        return _MEMORY_FORMATS[value]
    if "Device" in kind:
        return torch.device(value)
    return value
