"""What ATen's ops mean. torch's tags say which are elementwise; the table adds the rest, for the common ops.

A declaration is for all overloads of an op, and for its in-place form.
"""

import functools
from dataclasses import replace
from types import MappingProxyType

import torch

from opstep.runtime.dialects.aten.overloads import Overload
from opstep.runtime.ir.program import Op
from opstep.runtime.ops import declarations as shared
from opstep.runtime.ops.declarations import (
    ACTIVATION,
    CAST,
    COMPARISON,
    COPY,
    ELEMENTWISE,
    GATHER,
    IDENTITY,
    NEUTRAL,
    NORM,
    PRODUCT,
    REARRANGE,
    RESHAPE,
    SOFTMAX,
    Axes,
    InputAxis,
    Semantics,
)
from opstep.runtime.ops.operands import Operands, Roles
from opstep.runtime.values.dtypes import DType

_USUAL_ROLES: Roles = {
    "data": "self",
    "weights": "weight",
    "axis": "dim",
    "axes": "dim",
    "sizes": "size",
    "epsilon": "eps",
    "like": "out",
}


def _first_axis(operands: Operands) -> Axes:
    return (0,)


def _channel_axis(operands: Operands) -> Axes | None:
    shape = operands.shape("data")
    return (min(1, len(shape) - 1),) if shape else None


def _all_but_channels(operands: Operands) -> Axes | None:
    shape = operands.shape("data")
    return None if shape is None else tuple(axis for axis in range(len(shape)) if axis != 1)


def _normalized_axes(operands: Operands) -> Axes | None:
    shape = operands.shape("data")
    return None if shape is None else tuple(range(len(shape)))[-len(operands.attribute("normalized_shape")) :]


def _indexed_axes(operands: Operands) -> Axes | None:
    """For a list of indices, in which an omitted input stands for a whole axis."""
    slots, names = operands.op.slots, operands.op.inputs
    assert slots is not None
    indices = [name for slot, name in zip(slots.inputs, names, strict=True) if slot == "indices"]
    return tuple(axis for axis, name in enumerate(indices) if name)


def _swapped_source(operands: Operands, axis: int) -> InputAxis | None:
    rank = len(operands.shape("data") or ())
    if rank < 2:
        return shared.same_axis(operands, axis)
    first, second = operands.op.attrs.get("dim0", 0) % rank, operands.op.attrs.get("dim1", 1) % rank
    return shared.same_axis(operands, {first: second, second: first}.get(axis, axis))


def _embedded_source(operands: Operands, axis: int) -> InputAxis | None:
    if axis < len(operands.shape("indices") or ()):
        return shared.axis_of(operands, "indices", axis)
    return shared.axis_of(operands, "data", 1)


def _other_axes_source(operands: Operands, axis: int) -> InputAxis | None:
    """The op sets the size of its own axis, and keeps the others."""
    return None if (axis,) == shared.one_axis(operands) else shared.same_axis(operands, axis)


def _sliced_source(operands: Operands, axis: int) -> InputAxis | None:
    shape, end = operands.shape("data") or (), operands.number("ends")
    whole = not operands.number("starts") and operands.number("steps") == 1 and (end is None or end >= shape[axis])
    return shared.same_axis(operands, axis) if whole else _other_axes_source(operands, axis)


def _selected_source(operands: Operands, axis: int) -> InputAxis | None:
    dropped = shared.one_axis(operands)
    if dropped is None:
        return None
    return shared.same_axis(operands, axis + 1 if axis >= dropped[0] else axis)


def _expanded_source(operands: Operands, axis: int) -> InputAxis | None:
    shape = operands.shape("data") or ()
    own = axis - len(operands.numbers("sizes") or ()) + len(shape)
    return shared.same_axis(operands, own) if own >= 0 and shape[own] != 1 else None


def _convolved_source(operands: Operands, axis: int) -> InputAxis | None:
    return None if axis == 1 and operands.attribute("transposed") else shared.convolved_source(operands, axis)


def _dtype_attribute(op: Op) -> DType:
    dtype: DType = op.attrs["dtype"]
    return dtype


def _with_dtype(op: Op, dtype: DType) -> Op:
    return replace(op, attrs=MappingProxyType({**op.attrs, "dtype": dtype}))


_POLE = ELEMENTWISE.but(pole=True)
_QUOTIENT = _POLE.but(divides=True, roles={"divisor": "other"})
_FILL = Semantics(family="data", fills=True, roles={"data": "", "like": "self", "value": ("fill_value", "value", "s")})
_MATRIX_PRODUCT = PRODUCT.but(source_axis=shared.product_source())
_REDUCTION = Semantics(axes=shared.listed_axes)
_SCATTER = Semantics(family="data", indexes=True, axes=shared.one_axis, source_axis=shared.same_axis)
_ATTENTION = Semantics(family="layer", roles={"data": "query", "mask": ("attn_mask", "attn_bias")})
_NORM = NORM.but(roles={"data": "input"})


_TABLE: dict[str, Semantics] = {
    # Arithmetic.
    "add sub rsub": ELEMENTWISE.but(adds=True),
    "div floor_divide remainder fmod": _QUOTIENT,
    "addcdiv": _POLE.but(roles={"divisor": "tensor2"}),
    "reciprocal rsqrt log log2 log10 log1p pow atanh logit logit_backward xlogy lgamma digamma erfinv": _POLE,
    "eq ne lt le gt ge logical_and logical_or logical_not logical_xor sign signbit": COMPARISON,
    "isnan isinf isposinf isneginf": COMPARISON.but(tests_finite=True),
    "nan_to_num": ELEMENTWISE.but(tests_finite=True),
    "where": ELEMENTWISE.but(selects=True, roles={"if_true": "self", "if_false": "other"}),
    "masked_fill": ELEMENTWISE.but(selects=True, roles={"condition": "mask", "if_true": "value", "if_false": "self"}),
    "relu gelu silu mish elu celu leaky_relu sigmoid tanh softplus threshold": ACTIVATION,
    "hardtanh hardsigmoid hardswish hardshrink softshrink _prelu_kernel": ACTIVATION,
    "threshold_backward gelu_backward silu_backward mish_backward elu_backward leaky_relu_backward": ACTIVATION,
    "sigmoid_backward tanh_backward softplus_backward hardtanh_backward hardswish_backward": ACTIVATION,
    # Combining many elements.
    "mm bmm matmul": _MATRIX_PRODUCT.but(roles={"weights": ("mat2", "other")}),
    "addmm _addmm_activation": _MATRIX_PRODUCT.but(roles={"data": "mat1", "weights": "mat2", "bias": "self"}),
    "baddbmm": _MATRIX_PRODUCT.but(roles={"data": "batch1", "weights": "batch2", "bias": "self"}),
    "mv dot": PRODUCT.but(roles={"weights": ("vec", "tensor")}),
    "addmv": PRODUCT.but(roles={"data": "mat", "weights": "vec", "bias": "self"}),
    "linear": PRODUCT.but(roles={"data": "input"}),
    "convolution _convolution": PRODUCT.but(roles={"data": "input"}, source_axis=_convolved_source),
    "convolution_backward mkldnn_rnn_layer mkldnn_rnn_layer_backward _cudnn_rnn": Semantics(family="layer"),
    "_native_multi_head_attention _transformer_encoder_layer_fwd": Semantics(family="layer"),
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention": _ATTENTION,
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention": _ATTENTION,
    "_scaled_dot_product_flash_attention_for_cpu_backward _scaled_dot_product_flash_attention_backward": _ATTENTION,
    "_softmax _log_softmax": SOFTMAX,
    "_safe_softmax": SOFTMAX.but(softmax=False),  # It gives zeros for a row that is all -inf.
    "_softmax_backward_data _log_softmax_backward_data": Semantics(family="activation", roles={"data": "grad_output"}),
    "native_layer_norm": _NORM.but(
        axes=_normalized_axes, accumulates=shared.sums_of(shared.squared_deviations, _normalized_axes)
    ),
    "_fused_rms_norm": _NORM.but(axes=_normalized_axes, accumulates=shared.sums_of(shared.squares, _normalized_axes)),
    "native_group_norm": _NORM,
    "native_batch_norm cudnn_batch_norm miopen_batch_norm": _NORM.but(normalizes=False, axes=_all_but_channels),
    "native_layer_norm_backward native_group_norm_backward native_batch_norm_backward": Semantics(family="norm"),
    "max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d": Semantics(family="pool"),
    "_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d": Semantics(family="pool"),
    "max_pool2d_with_indices_backward avg_pool2d_backward _adaptive_avg_pool2d_backward": Semantics(family="pool"),
    "sum mean": _REDUCTION.but(accumulates=shared.sums_of(shared.plain_values, shared.listed_axes)),
    "var std": _REDUCTION.but(accumulates=shared.sums_of(shared.squared_deviations, shared.listed_axes)),
    "amax amin max min prod logsumexp linalg_vector_norm cumsum cumprod": _REDUCTION,
    "argmax argmin any all": _REDUCTION.but(decides=True),
    "topk sort": Semantics(decides=True, axes=shared.one_axis, roles={"amounts": "k"}),
    "nonzero equal allclose multinomial": Semantics(decides=True),
    "nll_loss_forward nll_loss2d_forward": Semantics(indexes=True, axes=_channel_axis, roles={"indices": "target"}),
    # Moving elements.
    "clone alias as_recorded _pin_memory": IDENTITY,
    "view _unsafe_view": RESHAPE,
    "reshape": RESHAPE.but(roles={"sizes": "shape"}),
    "squeeze unsqueeze": RESHAPE,
    "t transpose": REARRANGE.but(source_axis=_swapped_source),
    "permute": REARRANGE.but(source_axis=shared.permuted_source, roles={"axes": "dims"}),
    "flip roll pixel_shuffle pixel_unshuffle": REARRANGE,
    "expand": COPY.but(family="shape", elementwise=True, source_axis=_expanded_source),
    "slice": COPY.but(
        slices=True, source_axis=_sliced_source, roles={"starts": "start", "ends": "end", "steps": "step"}
    ),
    "select unbind": COPY.but(source_axis=_selected_source),
    "split split_with_sizes unsafe_split": COPY.but(source_axis=_other_axes_source),
    "cat": COPY.but(roles={"data": "tensors"}, source_axis=_other_axes_source),
    "stack": COPY.but(roles={"data": "tensors"}),
    "repeat diagonal unfold masked_select": COPY,
    "read_view": COPY.but(roles={"data": "base"}),
    "write_view": Semantics(family="data", roles={"data": "base", "updates": "view"}, source_axis=shared.same_axis),
    "constant_pad_nd tril triu slice_backward select_backward embedding_dense_backward": Semantics(family="data"),
    "embedding": GATHER.but(roles={"data": "weight", "weights": ""}, axes=_first_axis, source_axis=_embedded_source),
    "_embedding_bag _embedding_bag_forward_only": Semantics(indexes=True, axes=_first_axis, roles={"data": "weight"}),
    "index_select": GATHER.but(roles={"indices": "index"}),
    "gather": GATHER.but(roles={"indices": "index"}, source_axis=None),
    "index _unsafe_index": GATHER.but(axes=_indexed_axes, source_axis=None),
    "index_put _index_put_impl": _SCATTER.but(axes=_indexed_axes, roles={"updates": "values"}),
    "scatter scatter_add scatter_reduce": _SCATTER.but(roles={"indices": "index", "updates": "src"}),
    "index_add index_copy index_fill": _SCATTER.but(roles={"indices": "index", "updates": "source"}),
    # Constants and dtypes.
    "full full_like new_full scalar_tensor fill": _FILL,
    "zero zeros zeros_like new_zeros": _FILL.but(defaults={"value": 0}),
    "empty empty_like empty_strided new_empty new_empty_strided": _FILL.but(defaults={"value": 0}),
    "ones ones_like new_ones": _FILL.but(defaults={"value": 1}),
    "arange linspace eye rand randn randint randperm": Semantics(family="data"),
    "rand_like randn_like uniform normal": Semantics(family="data"),
    "_to_copy": CAST.but(result_dtype=_dtype_attribute, with_result_dtype=_with_dtype),
    "copy": CAST.but(roles={"data": "src", "like": "self"}),
    "guard": Semantics(family="shape"),
    "guard_shape": Semantics(family="shape", measures="sizes"),
}

_BY_STEM = {stem: semantics for stems, semantics in _TABLE.items() for stem in stems.split()}

_BY_TYPE = {
    "view.dtype": Semantics(family="shape", reinterprets=True, result_dtype=_dtype_attribute),
    "fill_.Tensor": CAST.but(roles={"data": "value", "like": "self"}),
    "max.other": ELEMENTWISE,
    "min.other": ELEMENTWISE,
}
"""The overloads that do not mean what the op's others do."""


def declared(op_type: str, otherwise: Semantics = NEUTRAL) -> Semantics:
    """What the table says, with ATen's usual names for the roles that it leaves out."""
    found = _BY_TYPE.get(op_type) or _BY_STEM.get(op_type.partition(".")[0].removesuffix("_"), otherwise)
    return found if found is NEUTRAL else replace(found, roles={**_USUAL_ROLES, **found.roles})


@functools.cache
def semantics_for(overload: Overload) -> Semantics:
    found = declared(overload.type, ELEMENTWISE if torch.Tag.pointwise in overload.function.tags else NEUTRAL)
    if found is NEUTRAL:
        return found
    given = {name: parameter.default_value for name, parameter in overload.parameters.items()}
    return found.but(defaults={name: value for name, value in given.items() if value is not None} | {**found.defaults})
