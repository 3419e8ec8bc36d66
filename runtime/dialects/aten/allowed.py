"""The ops that a saved file may name: those of ATen that do nothing but compute on dense tensors.

A file is untrusted, and torch's dispatcher also has ops that read files, print, hand out raw memory or change the
process. Its public ops are allowed but for a few. Its private ones are refused but for those that real models run.
"""

import functools
import re

from opstep.runtime.dialects.aten.added_ops import ADDED_OPS
from opstep.runtime.dialects.aten.overloads import Overload, overload_named

_REFUSED_PUBLIC = re.compile(
    r"""from_file                                   # It maps a file, and may create it.
    | set | set_ | set_data | resize.*              # They expose memory that is not the tensor's.
    | record_stream                                 # It reaches the device's allocator.
    | requires_grad_ | retain_grad | rename_        # They change a tensor that they do not mark as written.
    | .*sparse.* | .*nested.* | .*quantized.* | quantize_.* | fbgemm_.* | to_mkldnn.* | mkldnn_reorder_.*
    """,
    re.VERBOSE,
)

_ALLOWED_PRIVATE = re.compile(
    r"""_(
      foreach_.* | fused_(adam|adamw|adagrad|sgd)_? | amp_.*                               # Optimisers.
    | (log_|safe_|masked_)?softmax.* | logcumsumexp | ctc_loss.* | cudnn_ctc_loss
    | to_copy | pin_memory | unsafe_view | conj | conj_physical | neg_view | efficientzerotensor
    | new_zeros_with_same_feature_meta
    | index_put_impl_? | unsafe_index | unsafe_index_put | embedding_bag.* | unique2? | stack | chunk_cat
    | convolution | slow_conv2d_.* | conv_depthwise2d | adaptive_avg_pool.* | upsample_.* | grid_sampler_.*
    | native_batch_norm_legit.* | batch_norm_.* | fused_rms_norm.* | weight_norm_interface.*
    | scaled_dot_product_.* | (flash|efficient|cudnn)_attention_.* | native_multi_head_attention
    | transformer_encoder_layer_fwd | transform_bias_rescale_qkv
    | cudnn_rnn | cudnn_rnn_backward | thnn_fused_.* | lstm_mps | pack_padded_sequence
    | addmm_activation | add_relu_? | prelu_kernel.* | trilinear | int_mm | scaled_mm | grouped_mm
    | fused_dropout | masked_scale | standard_gamma.* | sample_dirichlet | dirichlet_grad
    | linalg_.* | cholesky_solve_helper | fft_.* | [cp]dist_.* | euclidean_dist | aminmax | segment_reduce_backward
    | histogramdd_.* | fake_quantize_.*
    | fused_moving_avg_obs_fq_helper | is_(all|any)_true | assert_async | _i?([lr]shift|and|or|xor)__
    )""",
    re.VERBOSE,
)

_NOT_PLAIN_DATA = re.compile(r"Storage|Stream|__torch__|Any")
"""In the type of an argument."""


def computes_on_tensors(op_type: str) -> bool:
    if op_type in ADDED_OPS:
        return True
    overload = overload_named(op_type) if "::" not in op_type else None
    return overload is not None and is_allowed(overload)


def is_allowed(overload: Overload) -> bool:
    if any(map(_NOT_PLAIN_DATA.search, overload.kinds.values())):
        return False
    if overload.stem.startswith("_"):
        return bool(_ALLOWED_PRIVATE.fullmatch(overload.stem))
    return not reaches_outside(overload)


@functools.cache
def reaches_outside(overload: Overload) -> bool:
    """Whether a replay must not run the op even in the process that recorded it."""
    return (
        bool(_REFUSED_PUBLIC.fullmatch(overload.stem)) or overload.stem == "_print" or overload.stem.startswith("c10d")
    )
