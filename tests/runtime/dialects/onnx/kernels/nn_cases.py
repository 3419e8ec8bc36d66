"""Random one-op models for the neural-network kernels. Each generator turns a seeded `Draw` into a `Case`.

They keep to what ONNX Runtime implements, and to where it follows the standard. `test_nn_edges.py` has the rest.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from tests.runtime.dialects.onnx.kernels.harness import OLD_RUNTIME

GENERATORS = {}


@dataclass
class Case:
    opset: int
    inputs: list
    attrs: dict = field(default_factory=dict)
    outputs: int = 1


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def ints(self, count, low, high):
        return [self.int(low, high) for _ in range(count)]

    def of(self, *options):
        return options[self.int(0, len(options) - 1)]

    def maybe(self, value):
        return self.of(value, None)

    def array(self, *shape, dtype="float32"):
        if np.dtype(dtype).kind == "f":
            return np.asarray(self.rng.standard_normal(shape), dtype)
        low, high = max(np.iinfo(dtype).min, -1000), min(np.iinfo(dtype).max, 1000)
        return np.asarray(self.rng.integers(low, high + 1, shape), dtype)

    def uniform(self, low, high, *shape, dtype="float32"):
        return np.asarray(self.rng.uniform(low, high, shape), dtype)

    def image(self, rank, dtype="float32"):
        return self.array(self.int(1, 2), self.int(1, 4), *self.ints(rank, 2, 7), dtype=dtype)


def generates(*op_types):
    def register(generator):
        GENERATORS.update(dict.fromkeys(op_types, generator))
        return generator

    return register


def sliding(d, rank, *, dilated=True, automatic=True):
    """The attributes of a window, and a spatial size that it fits."""
    kernel = d.ints(rank, 1, d.of(1, 3, 5))
    attrs = {"kernel_shape": kernel, "strides": d.maybe(d.ints(rank, 1, 3))}
    if automatic and d.int(0, 3) == 0:
        attrs["auto_pad"] = d.of("VALID", "SAME_UPPER", "SAME_LOWER")
        attrs["strides"] = [d.int(1, k) for k in kernel]  # ONNX Runtime lets longer ones make the padding negative.
    else:
        attrs["pads"] = d.maybe([d.int(0, k - 1) for k in kernel * 2])
        attrs["dilations"] = d.maybe(d.ints(rank, 1, 2)) if dilated else None
    return attrs, [2 * k - 1 + d.int(0, 5) for k in kernel]


def convolution(d, rank, x_type="float32", w_type="float32", **options):
    attrs, size = sliding(d, rank, **options)
    group, channels, maps = d.of(1, 1, 2, 5), d.of(1, 1, 2, 9), d.of(1, 1, 3)
    x = d.array(d.int(1, 2), group * channels, *size, dtype=x_type)
    return x, d.array(group * maps, channels, *attrs["kernel_shape"], dtype=w_type), attrs | {"group": group}


@generates("Conv")
def conv(d, op):
    dtype = d.of("float32", "float32", "float16")
    x, w, attrs = convolution(d, d.int(1, 3), dtype, dtype)
    attrs["kernel_shape"] = d.maybe(attrs["kernel_shape"])
    return Case(d.of(7, 11, 22), [x, w, d.maybe(d.array(len(w), dtype=dtype))], attrs)


@generates("ConvTranspose")
def conv_transpose(d, op):
    rank = d.int(1, 3)
    attrs, size = sliding(d, rank)
    group, channels, maps, strides = d.int(1, 2), d.int(1, 3), d.int(1, 3), attrs["strides"] or [1] * rank
    if "auto_pad" not in attrs:
        attrs["output_padding"] = d.maybe([d.int(0, stride - 1) for stride in strides])
        if d.int(0, 3) == 0:
            sizes = zip(size, strides, attrs["kernel_shape"], strict=True)
            attrs |= {"pads": None, "output_shape": [(n - 1) * s + d.int(1, k) for n, s, k in sizes]}
    x, w = d.array(d.int(1, 2), group * channels, *size), d.array(group * channels, maps, *attrs["kernel_shape"])
    return Case(d.of(11, 22), [x, w, d.maybe(d.array(group * maps))], attrs | {"group": group})


@generates("ConvInteger")
def conv_integer(d, op):
    x, w, attrs = convolution(d, d.int(1, 2), "uint8", "uint8")
    return Case(10, [x, w, d.maybe(d.array(dtype="uint8")), d.maybe(d.array(dtype="uint8"))], attrs)


def quantized(d, data, *shape):
    """With scales that are powers of two, no runtime's order of multiplying can move a result across a tie."""
    return [data, np.asarray(2.0 ** d.rng.integers(-7, -4, shape), "float32"), np.full(shape, d.int(100, 150), "uint8")]


@generates("QLinearConv")
def qlinear_conv(d, op):
    x, w, attrs = convolution(d, d.int(1, 2), "uint8", "uint8")
    inputs = [
        *quantized(d, x),
        *quantized(d, w, *d.of([], [len(w)])),
        np.array(0.25, "float32"),
        np.array(128, "uint8"),
    ]
    return Case(10, [*inputs, d.maybe(d.array(len(w), dtype="int32"))], attrs)


@generates("DeformConv")
def deform_conv(d, op):
    x, w, attrs = convolution(d, 2, automatic=False)
    pads, strides, dilations = attrs["pads"] or [0] * 4, attrs["strides"] or [1, 1], attrs["dilations"] or [1, 1]
    room = [x.shape[i + 2] + pads[i] + pads[i + 2] - (w.shape[i + 2] - 1) * dilations[i] - 1 for i in range(2)]
    size, groups = [n // stride + 1 for n, stride in zip(room, strides, strict=True)], d.of(1, x.shape[1])
    taps = groups * math.prod(w.shape[2:])
    inputs = [x, w, d.array(len(x), 2 * taps, *size), d.maybe(d.array(len(w))), d.maybe(d.array(len(x), taps, *size))]
    return Case(d.of(19, 22), inputs, attrs | {"offset_group": groups})


@generates("Col2Im")
def col2im(d, op):
    rank = 2 if OLD_RUNTIME else d.int(1, 3)  # In other ranks, it leaves the gaps between blocks unwritten.
    block, strides, dilations, counts = (np.array(d.ints(rank, 1, 3)) for _ in range(4))
    if rank != 2:
        dilations[:] = 1  # ONNX Runtime dilates correctly in two dimensions only.
    pads = [d.int(0, (k - 1) // 2) for k in [*block] * 2]
    size = (counts - 1) * strides + (block - 1) * dilations + 1 - pads[:rank] - pads[rank:]
    attrs = {"pads": pads, "strides": strides.tolist(), "dilations": dilations.tolist()}
    return Case(18, [d.array(2, 2 * block.prod(), counts.prod()), size, block], attrs)


@generates("MaxPool", "AveragePool", "LpPool")
def pool(d, op):
    opset, rank = d.of(7, 8, 10, 11, 12, 18, 19, 22), d.int(1, 3)
    attrs, size = sliding(d, rank, dilated=opset >= {"MaxPool": 10, "AveragePool": 19, "LpPool": 18}[op])
    if opset >= (18 if op == "LpPool" else 10) and "auto_pad" not in attrs:
        attrs["ceil_mode"] = d.int(0, 1)
    dtype, outputs = "float32", 1
    if op == "MaxPool" and opset >= 8:
        dtype, outputs = d.of("float32", "float64", *["int8", "uint8"] * (opset >= 12)), d.int(1, 2)
        attrs["storage_order"] = d.int(0, 1)
    elif op == "AveragePool" and not (attrs.get("ceil_mode") and (attrs.get("dilations") or OLD_RUNTIME)):
        attrs["count_include_pad"] = d.int(0, 1)
    elif op == "LpPool":
        attrs["p"] = d.int(1, 3)
    x = d.array(2, d.int(1, 3), *size, dtype=dtype)
    # ONNX Runtime gives no index for a window that holds only the type's lowest value.
    return Case(opset, [x if x.dtype.kind == "f" else x | 1], attrs, outputs)


@generates("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(d, op):
    return Case(d.of(7, 21), [d.image(d.int(1, 3))], {"p": d.int(1, 3)} if op == "GlobalLpPool" else {})


@generates("MaxUnpool")
def max_unpool(d, op):
    x = d.image(d.int(1, 3))
    kernel = d.ints(x.ndim - 2, 1, 3)
    indices = d.rng.permutation(x.size * math.prod(kernel))[: x.size].reshape(x.shape)
    return Case(d.of(9, 11, 22), [x, indices], {"kernel_shape": kernel, "strides": kernel})


def boxes(d, count, low, high):
    return np.sort(d.uniform(low, high, count, 2, 2), axis=1).reshape(count, 4)


@generates("RoiAlign")
def roi_align(d, op):
    x, count, opset = d.image(2), d.int(1, 3), d.of(10, 16)
    attrs = {"output_height": d.int(1, 3), "output_width": d.int(1, 3), "sampling_ratio": d.int(0, 2)}
    attrs |= {"mode": d.of("avg", "max"), "spatial_scale": d.of(0.5, 1.0)}
    if opset >= 16:
        attrs["coordinate_transformation_mode"] = d.of(None, "half_pixel", "output_half_pixel")
    return Case(opset, [x, boxes(d, count, -2, 9), np.array(d.ints(count, 0, len(x) - 1))], attrs)


@generates("MaxRoiPool")
def max_roi_pool(d, op):
    x = d.image(2)
    rois = np.column_stack([d.ints(3, 0, len(x) - 1), boxes(d, 3, -2, 9)]).astype("float32")
    return Case(7, [x, rois], {"pooled_shape": d.ints(2, 1, 4), "spatial_scale": d.of(0.5, 1.0)})


@generates("Upsample")
def upsample(d, op):
    x, scales, mode = d.image(2), [1.0, 1.0, d.of(1.0, 1.5, 2.0), d.of(1.25, 2.0, 3.0)], d.of("nearest", "linear")
    if d.int(0, 1):
        return Case(7, [x], {"mode": mode, "scales": scales})
    return Case(9, [x, np.array(scales, "float32")], {"mode": mode})


@generates("Resize")
def resize(d, op):
    opset, x = d.of(10, 11, 13, 18, 19), d.image(2)
    scales = np.array([1, 1, *(d.of(0.5, 0.6, 0.75, 1.25, 1.7, 2, 3) for _ in range(2))], "float32")
    if opset == 10:
        return Case(opset, [x, scales], {"mode": d.of("nearest", "linear")})
    mode, sizes, empty = d.of("nearest", "linear", "cubic"), None, np.zeros(0, "float32") if opset == 11 else None
    transformation = d.of(
        *("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners", "tf_crop_and_resize"),
        *["half_pixel_symmetric"] * (opset >= 19 and mode != "nearest"),  # Its rounding errors decide the ties.
        *["tf_half_pixel_for_nn"] * (opset == 11 and mode == "nearest"),
    )
    attrs, roi = {"mode": mode, "coordinate_transformation_mode": transformation}, empty
    if mode == "nearest":
        attrs["nearest_mode"] = d.of("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
        x = d.array(*x.shape, dtype=d.of("float32", "int32", "uint8"))
    elif mode == "cubic":
        attrs |= {"cubic_coeff_a": d.of(-0.5, -0.75), "exclude_outside": d.int(0, 1)}
    if transformation == "tf_crop_and_resize":
        roi = np.array([0, 0, *d.uniform(-0.2, 0.4, 2), 1, 1, *d.uniform(0.6, 1.2, 2)], "float32")
        attrs["extrapolation_value"] = 7.0
    if d.int(0, 1):
        scales, sizes = empty, np.array([*x.shape[:2], *(d.of(1, 2, 4, 8, 16) for _ in range(2))])
    outputs = (x.shape * scales).astype(int) if sizes is None else sizes
    if (outputs[2:] == x.shape[2:]).any():
        # ONNX Runtime neither crops nor filters an axis that keeps its size.
        return resize(d, op) if transformation == "tf_crop_and_resize" else Case(opset, [x, roi, scales, sizes], attrs)
    if opset >= 18 and mode != "nearest" and roi is None:
        attrs["antialias"] = d.int(0, 1)
        if sizes is not None and d.int(0, 1):
            attrs["axes"], sizes = [3, 2], sizes[2:]
    return Case(opset, [x, roi, scales, sizes], attrs)


@generates("GridSample")
def grid_sample(d, op):
    opset = d.of(16, 20, 22)
    rank = 2 if opset == 16 else d.int(2, 3)
    mode = d.of("nearest", "linear", *["cubic"] * (rank == 2))
    attrs = {"mode": "bi" + mode if opset == 16 and mode != "nearest" else mode, "align_corners": d.int(0, 1)}
    x = d.image(rank)
    grid = d.uniform(-2, 2, len(x), *d.ints(rank, 1, 4), rank)
    return Case(opset, [x, grid], attrs | {"padding_mode": d.of("zeros", "border", "reflection")})


def factor_shapes(d):
    m, k, n = d.ints(3, 1, 6)
    return d.of([k], [m, k], [2, m, k], [3, 1, m, k]), d.of([k], [k, n], [2, k, n], [1, 2, k, n])


@generates("MatMul")
def matmul(d, op):
    dtype = d.of("float32", "float64", "float16", "int32", "int64", "uint32")
    return Case(d.of(9, 13), [d.array(*shape, dtype=dtype) for shape in factor_shapes(d)])


@generates("MatMulInteger")
def matmul_integer(d, op):
    a, b = (d.array(*shape, dtype="uint8") for shape in factor_shapes(d))
    columns = d.of([], b.shape[-1:]) if b.ndim == 2 else []
    return Case(10, [a, b, d.maybe(d.array(dtype="uint8")), d.maybe(d.array(*columns, dtype="uint8"))])


@generates("QLinearMatMul")
def qlinear_matmul(d, op):
    a, b = d.array(*d.of([], [2]), 3, 20, dtype="uint8"), d.array(20, 4, dtype="uint8")
    output = [np.array(0.25, "float32"), d.array(dtype="uint8")]
    return Case(d.of(10, 21), [*quantized(d, a), *quantized(d, b, *d.of([], [4])), *output])


@generates("Gemm")
def gemm(d, op):
    opset, (m, k, n), dtype = d.of(7, 9, 11, 13), d.ints(3, 1, 6), d.of("float32", "float64", "float16")
    attrs = {"transA": d.int(0, 1), "transB": d.int(0, 1), "alpha": d.of(None, 0.5), "beta": d.of(None, 0.0, -2.0)}
    shapes = [[k, m] if attrs["transA"] else [m, k], [n, k] if attrs["transB"] else [k, n]]
    if opset < 11 or d.int(0, 2):
        shapes.append(d.of([], [n], [1, n], [m, 1], [m, n]))
    return Case(opset, [d.array(*shape, dtype=dtype) for shape in shapes], attrs)


@generates("Einsum")
def einsum(d, op):
    equation = d.of("ij,jk", "ij,jk,kl->li", "...ij, ...kj -> ...ik", "ii->i", "iij->", "i,j", "ji", "...i,i->...")
    sizes, dtype = {letter: d.int(1, 4) for letter in "ijkl."}, d.of("float32", "float64", "int64")
    terms = equation.partition("->")[0].replace("...", ".").replace(" ", "").split(",")
    return Case(12, [d.array(*map(sizes.get, term), dtype=dtype) for term in terms], {"equation": equation})


@generates("Det")
def det(d, op):
    n = d.int(1, 4)
    return Case(d.of(11, 22), [d.array(*d.ints(d.int(0, 2), 1, 3), n, n)])


@generates("Softmax", "LogSoftmax", "Hardmax")
def softmax(d, op):
    opset, dtype = d.of(7, 11, 13), "float32" if op == "Hardmax" else d.of("float32", "float64", "float16")
    x = d.array(*d.ints(d.int(2, 4), 1, 5), dtype=dtype) * d.of(1, 30)
    return Case(opset, [x], {"axis": d.maybe(d.int(-x.ndim * (opset >= 11), x.ndim - 1))})


@generates("Erf", "Gelu")
def gaussian(d, op):
    x = np.asarray(d.array(*d.ints(d.int(0, 3), 0, 6), dtype=d.of("float32", "float32", "float16")) * 3)
    return Case(d.of(9, 13), [x]) if op == "Erf" else Case(20, [x], {"approximate": d.of(None, "none", "tanh")})


@generates("BatchNormalization")
def batch_norm(d, op):
    opset, dtype = d.of(7, 9, 14, 15), d.of("float32", "float64")
    x = d.array(3, d.int(1, 4), *d.ints(d.int(0, 3), 2, 4), dtype=dtype)
    attrs, shape = {"epsilon": d.of(None, 0.01)}, x.shape[1:2]
    if opset == 7 and d.int(0, 1):
        attrs["spatial"], shape = 0, x.shape[1:]
    if opset >= 14:
        attrs |= {"training_mode": d.int(0, 1), "momentum": d.of(None, 0.5)}
    vectors = [*(d.array(*shape, dtype=dtype) for _ in range(3)), d.uniform(0.1, 2, *shape, dtype=dtype)]
    return Case(opset, [x, *vectors], attrs, 3 if attrs.get("training_mode") else 1)


@generates("InstanceNormalization")
def instance_norm(d, op):
    x = d.image(d.int(1, 3))
    return Case(d.of(7, 22), [x, d.array(x.shape[1]), d.array(x.shape[1])], {"epsilon": d.of(None, 0.01)})


@generates("GroupNormalization")
def group_norm(d, op):
    groups = d.int(1, 3)
    x = d.array(2, groups * d.int(1, 3), *d.ints(d.int(1, 2), 3, 5))
    return Case(21, [x, d.array(x.shape[1]), d.array(x.shape[1])], {"num_groups": groups})


@generates("LayerNormalization", "RMSNormalization")
def layer_norm(d, op):
    dtype = d.of("float32", "float16")
    x = d.array(*d.ints(d.int(1, 4), 3, 5), dtype=dtype)
    attrs = {"axis": d.int(-x.ndim, x.ndim - 1), "epsilon": d.of(None, 0.01)}
    scale, bias = (d.array(*x.shape[attrs["axis"] :], dtype=dtype) for _ in range(2))
    if op == "RMSNormalization":
        return Case(23, [x, scale], attrs)
    return Case(17, [x, scale, d.maybe(bias)], attrs, d.of(1, 3))


@generates("LpNormalization")
def lp_norm(d, op):
    x = d.image(1, d.of("float32", "float64"))
    return Case(7, [x * (x > 0)], {"p": d.int(1, 2), "axis": d.int(-3, 2)})


@generates("LRN")
def lrn(d, op):
    attrs = {"size": d.of(1, 3, 5), "alpha": d.of(0.001, 0.5), "beta": d.of(0.75, 0.5), "bias": d.of(1.0, 2.0)}
    return Case(d.of(7, 13), [d.image(2)], attrs)


@generates("RNN", "GRU", "LSTM")
def recurrent(d, op):
    direction, (steps, batch, width, n) = d.of("forward", "reverse", "bidirectional"), d.ints(4, 1, 4)
    ways, gates = 1 + (direction == "bidirectional"), {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    attrs = {"direction": direction, "hidden_size": n, "clip": d.maybe(0.7)}
    if d.int(0, 1):
        names = [d.of("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus") for _ in range(ways * min(gates, 3))]
        attrs["activations"] = names[: 2 * ways] if op == "GRU" else names
    inputs = [d.array(steps, batch, width), d.array(ways, gates * n, width) / 3, d.array(ways, gates * n, n) / 3]
    inputs += [d.maybe(d.array(ways, 2 * gates * n) / 3), d.maybe(np.array(d.ints(batch, 1, steps), "int32"))]
    inputs.append(d.maybe(d.array(ways, batch, n)))
    if op == "GRU":
        attrs["linear_before_reset"] = d.int(0, 1)
    if op == "LSTM":
        inputs += [d.maybe(d.array(ways, batch, n)), d.maybe(d.array(ways, 3 * n) / 3)]
        attrs["input_forget"] = d.int(0, 1)
    return Case(d.of(7, 14, 22), inputs, attrs, 3 if op == "LSTM" else 2)


@generates("DFT")
def dft(d, op):
    parts, axis = d.int(1, 2), d.int(1, 2)
    x, length = d.array(2, *d.ints(2, 2, 8), parts), d.maybe(np.array(d.int(2, 9)))
    attrs = {"onesided": d.int(0, 1)} if parts == 1 else {"inverse": d.int(0, 1)}
    return (
        Case(17, [x, length], attrs | {"axis": axis}) if d.int(0, 1) else Case(20, [x, length, np.array(axis)], attrs)
    )


@generates("STFT")
def stft(d, op):
    length = d.int(2, 8)
    inputs = [d.array(2, d.int(8, 20), 1), np.array(d.int(1, 4)), d.maybe(d.array(length)), np.array(length)]
    return Case(17, inputs, {"onesided": d.int(0, 1)})


@generates("MelWeightMatrix")
def mel_weight_matrix(d, op):
    counts = map(np.array, [d.int(2, 40), d.of(16, 400, 512), 16000])
    return Case(17, [*counts, d.uniform(0, 300), d.uniform(3000, 7900)])


@generates("NonMaxSuppression")
def non_max_suppression(d, op):
    limits = [np.array([d.int(0, 12)]), d.uniform(0, 0.6, 1), d.maybe(d.uniform(0, 0.6, 1))]
    inputs = [d.uniform(0, 4, 2, 12, 4), d.uniform(0, 1, 2, 3, 12), *limits]
    return Case(d.of(10, 11), inputs, {"center_point_box": d.int(0, 1)})


@generates("TensorScatter")
def tensor_scatter(d, op):
    mode, length = d.of("linear", "circular"), d.int(1, 5)
    starts = np.array(d.ints(2, 0, 5 - length if mode == "linear" else 12))
    return Case(24, [d.array(2, 3, 5, 4), d.array(2, 3, length, 4), d.maybe(starts)], {"mode": mode})
