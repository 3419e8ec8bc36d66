"""What an op's result depends on besides its arguments. A recording keeps it in attributes, where it is unusual."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from opstep.runtime.dialects.aten.overloads import NUMPY_DTYPES, TORCH_DTYPES, Overload
from opstep.runtime.dialects.aten.strides import alignment_of, strided_copy
from opstep.runtime.primitives.on_torch.settings import own_settings

SETTINGS = ("devices", "alignments", "tf32", "default_dtype", "grad_enabled", "raised")
"""The attributes that are no arguments of the op. The first two have an entry for each input."""

LEAVE_BLANK = frozenset(["empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"])
"""These return whatever the memory held. A replay gives zeros, so that it can be repeated and holds no stray NaN."""

_TF32_SWITCHES = {"convolution": "conv", "rnn": "rnn", "mm": "matmul", "attention": "matmul"}
"""By a part of an op's name, the switch that lets it use TF32 on a GPU."""


def settings_of(overload: Overload, tensors: Sequence[torch.Tensor | None]) -> dict[str, Any]:
    """Those in force, for an op that is about to run on these tensors."""
    settings: dict[str, Any] = {}
    default = torch.get_default_dtype()
    if default is not torch.float32 and not any(each is not None and each.is_floating_point() for each in tensors):
        settings["default_dtype"] = NUMPY_DTYPES[default]
    if overload.uses_blas:
        alignments = tuple(0 if tensor is None else alignment_of(tensor) for tensor in tensors)
        if any(alignments):
            settings["alignments"] = alignments
    if overload.stem == "mkldnn_rnn_layer":  # It fills a workspace for the backward pass only if one may follow.
        settings["grad_enabled"] = torch.is_grad_enabled()
    if tensors and tensors[0] is not None and tensors[0].is_cuda and tensors[0].dtype is torch.float32:
        switches = [switch for part, switch in _TF32_SWITCHES.items() if part in overload.stem]
        if switches and torch._C._get_fp32_precision_getter("cuda", switches[0]) == "tf32":
            settings["tf32"] = True
    return settings


def aligned(tensors: Sequence[torch.Tensor | None], settings: Mapping[str, Any]) -> list[torch.Tensor | None]:
    """The inputs, each at the recorded distance from an aligned address. BLAS adds in an order that depends on it."""
    alignments = settings.get("alignments", ())
    return [
        tensor if tensor is None or alignment_of(tensor) == alignment else strided_copy(tensor, alignment)
        for tensor, alignment in zip(tensors, (*alignments, *[0] * len(tensors)), strict=False)
    ]


@contextlib.contextmanager
def in_force(settings: Mapping[str, Any], device_type: str) -> Iterator[None]:
    """Use the recorded settings in place of the user's present ones."""
    with own_settings(device_type, tf32=settings.get("tf32", False)) or contextlib.ExitStack() as undo:
        if "default_dtype" in settings:
            undo.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(TORCH_DTYPES[settings["default_dtype"]])
        if "grad_enabled" in settings:
            undo.enter_context(torch.set_grad_enabled(settings["grad_enabled"]))
        yield
