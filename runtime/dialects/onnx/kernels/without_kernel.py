"""What the ops mean that have no kernel here: they run as the standard's definition, or on ONNX Runtime."""

from opstep.runtime.ops.declarations import (
    ELEMENTWISE,
    NORM,
    PRODUCT,
    Semantics,
    listed_axes,
    same_axis,
    squared_deviations,
    sums_of,
)
from opstep.runtime.ops.registry import declare

_LAYER = Semantics(family="layer")

declare("Attention", _LAYER.but(roles={"mask": 3}))
declare("LinearAttention", _LAYER)
declare("CausalConvWithState", _LAYER)
declare("FlexAttention", _LAYER, domain="ai.onnx.preview")
declare("GroupedMatMul", PRODUCT)
declare("GeGLU", Semantics(family="activation"))
declare("SwiGLU", Semantics(family="activation"))
declare("RotaryEmbedding", Semantics(roles={"indices": 3}, source_axis=same_axis))
declare("CenterCropPad", Semantics(family="data", roles={"amounts": 1}))
declare("AffineGrid", Semantics(roles={"amounts": 1}))
declare(
    "MeanVarianceNormalization",
    NORM.but(defaults={"axes": (0, 2, 3)}, axes=listed_axes, accumulates=sums_of(squared_deviations, listed_axes)),
)
declare("Binarizer", ELEMENTWISE.but(decides=True), domain="ai.onnx.ml")

for _op_type in (
    *("Attention", "QAttention", "PackedAttention", "PackedMultiHeadAttention", "LongformerAttention"),
    *("MultiHeadAttention", "GroupQueryAttention", "DecoderAttention", "DecoderMaskedMultiHeadAttention"),
    *("DecoderMaskedSelfAttention", "SparseAttention", "PagedAttention", "MoE", "QMoE"),
    *("FusedConv", "NhwcConv", "NhwcFusedConv", "QLinearConv", "ConvTransposeWithDynamicPads"),
    *("FusedGemm", "QGemm", "GemmFastGelu", "GemmFloat8", "TransposeMatMul", "FusedMatMulActivation"),
    *("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulInteger16", "MatMulBnb4", "MatMulFpQ4"),
    *("DynamicQuantizeLSTM", "AttnLSTM"),
):
    declare(_op_type, _LAYER, domain="com.microsoft")

declare("Conv", _LAYER, domain="com.microsoft.nchwc")

# ONNX Runtime's quantizer writes these two for 4 and 16 bits, where the model's opset lacks such types.
_LINEAR = Semantics(family="quantize", roles={"scale": 1, "zero_point": 2}, defaults={"axis": 1}, source_axis=same_axis)
declare("QuantizeLinear", _LINEAR.but(quantizes=True), domain="com.microsoft")
declare("DequantizeLinear", _LINEAR.but(dequantizes=True), domain="com.microsoft")

for _op_type, _scale in {
    "QLinearAdd": 6,
    "QLinearMul": 6,
    "QLinearSigmoid": 3,
    "QLinearLeakyRelu": 3,
    "QLinearSoftmax": 3,
    "QLinearAveragePool": 3,
    "QLinearGlobalAveragePool": 3,
}.items():
    declare(
        _op_type, Semantics(quantizes=True, roles={"scale": _scale, "zero_point": _scale + 1}), domain="com.microsoft"
    )

for _op_type in ("EmbedLayerNormalization", "GroupNorm", "SkipGroupNorm"):
    declare(_op_type, Semantics(family="norm"), domain="com.microsoft")
