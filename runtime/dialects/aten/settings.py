"""What an op's result depends on besides its arguments. A recording keeps it in attributes, where it is unusual."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opstep.runtime.dialects.aten.overloads import NUMPY_DTYPES, TORCH_DTYPES, Overload
from opstep.runtime.dialects.aten.strides import alignment_of, strided_copy
from opstep.runtime.primitives.on_torch.settings import Undo, use_default_dtype

SETTINGS = ("devices", "alignments", "tf32", "default_dtype", "grad_enabled", "raised")
"""The attributes that are no arguments of the op. The first two have an entry for each input.

"raised" marks the op in which the recorded call failed, which a replay must not help to succeed.
"""

LEAVE_BLANK = frozenset(["empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"])
"""These return whatever the memory held. A replay gives zeros, so that it can be repeated and holds no stray NaN."""


def add_settings(attrs: dict[str, Any], overload: Overload, tensors: Sequence[torch.Tensor | None]) -> None:
    """Add those in force to the attributes of an op that is about to run on these tensors."""
    default = torch.get_default_dtype()
    if default is not torch.float32 and not any(each is not None and each.is_floating_point() for each in tensors):
        attrs["default_dtype"] = NUMPY_DTYPES[default]
    if not overload.uses_blas:
        return
    alignments = [0 if tensor is None else alignment_of(tensor) for tensor in tensors]
    if any(alignments):
        attrs["alignments"] = tuple(alignments)
    if overload.stem == "mkldnn_rnn_layer":  # It fills a workspace for the backward pass only if one may follow.
        attrs["grad_enabled"] = torch.is_grad_enabled()
    if tensors and tensors[0] is not None and tensors[0].is_cuda and tensors[0].dtype is torch.float32:
        switch = next((switch for switch in ("conv", "rnn") if switch in overload.stem), "matmul")
        if torch._C._get_fp32_precision_getter("cuda", switch) == "tf32":
            attrs["tf32"] = True


def aligned(tensors: Sequence[torch.Tensor | None], settings: Mapping[str, Any]) -> list[torch.Tensor | None]:
    """The inputs, each at the recorded distance from an aligned address. BLAS adds in an order that depends on it."""
    alignments = settings.get("alignments", ())
    return [
        tensor if tensor is None or alignment_of(tensor) == alignment else strided_copy(tensor, alignment)
        for tensor, alignment in zip(tensors, (*alignments, *[0] * len(tensors)), strict=False)
    ]


def put_in_force(settings: Mapping[str, Any], undo: Undo) -> None:
    """Use the recorded settings in place of opstep's own."""
    if "default_dtype" in settings:
        use_default_dtype(TORCH_DTYPES[settings["default_dtype"]], undo)
    if "grad_enabled" in settings:
        undo.add(torch._C._set_grad_enabled, torch.is_grad_enabled())
        torch._C._set_grad_enabled(settings["grad_enabled"])
