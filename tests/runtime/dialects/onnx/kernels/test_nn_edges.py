"""What random small cases miss: fast paths, NaN and Inf, exactness, empty tensors, errors, and ONNX Runtime's gaps."""

import functools
import io
import math

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch.nn import functional

import opstep
from opstep.runtime.primitives.reductions import SHORT_ROW
from tests import stand_in
from tests.backends import BACKENDS, STAND_IN
from tests.runtime.dialects.onnx.kernels.harness import assert_matches, one_op, run_onnxruntime, run_op
from tests.runtime.dialects.onnx.kernels.nn_cases import Draw


@pytest.fixture(params=BACKENDS, ids=str)
def run(request):
    return functools.partial(run_op, backend=request.param)


@pytest.fixture
def d():
    return Draw(0)


def in_torch(function, *arrays, **options):
    """The result of computing in float64 and rounding once."""
    return function(*(torch.from_numpy(a).double() for a in arrays), **options).numpy().astype(arrays[0].dtype)


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


LARGE_CONVOLUTIONS = {
    "blocks of rows": ((2, 16, 70, 61), (16, 16, 3, 3), 1, 1, 1),
    "blocks of groups": ((1, 70, 30, 31), (70, 1, 3, 3), 70, 1, 1),
    "strided depthwise": ((1, 3, 400, 401), (6, 1, 3, 3), 3, 2, 1),
    "depthwise, by rows": ((2, 150, 12, 41), (150, 1, 5, 5), 150, (2, 1), 1),
    "shifted, narrowing": ((1, 64, 50, 47), (4, 32, 3, 3), 2, 1, 2),
    "shifted, in one dimension": ((1, 32, 20001), (2, 32, 7), 1, 1, 3),
    "shifted, in three": ((1, 8, 20, 21, 22), (1, 8, 3, 2, 3), 1, 1, 1),
    "blocks of strided rows": ((1, 16, 141, 120), (16, 16, 3, 3), 1, 2, 1),
    "blocks of narrow groups": ((1, 70, 90, 9), (70, 1, 3, 3), 70, 1, 1),
    "few columns of many weights": ((40, 200, 29), (130, 200, 3), 1, 1, 1),
    "pointwise": ((2, 32, 40, 40), (24, 16, 1, 1), 2, 1, 1),
}


@pytest.mark.parametrize("name", LARGE_CONVOLUTIONS)
def test_large_convolutions_are_right_and_keep_nan_in_its_windows(run, d, name):
    x_shape, w_shape, group, stride, dilation = LARGE_CONVOLUTIONS[name]
    x, w, bias = d.array(*x_shape), d.array(*w_shape) / math.sqrt(math.prod(w_shape[1:])), d.array(w_shape[0])
    x.flat[d.rng.choice(x.size, 30)] = [np.nan, np.inf, -np.inf] * 10
    rank = x.ndim - 2
    strides = np.broadcast_to(stride, rank).tolist()
    convolve = getattr(functional, f"conv{rank}d")
    expected = in_torch(convolve, x, w, bias, stride=strides, padding=1, dilation=dilation, groups=group)
    got = run("Conv", x, w, bias, group=group, strides=strides, pads=[1] * 2 * rank, dilations=[dilation] * rank)
    assert 0.5 < np.isfinite(expected).mean() < 1
    assert_matches(got, expected)


@pytest.mark.parametrize("keeps_width", [False, True])
def test_convolutions_of_wide_images_with_any_padding(run, d, keeps_width):
    """Few channels go row by row, and rows that keep their width are not padded."""
    for _ in range(60):
        group, channels, maps, kernel = d.int(1, 3), d.int(1, 6), d.int(1, 6), [d.int(1, 4), d.int(1, 4)]
        strides = [1, 1] if keeps_width else [d.int(1, 2), d.int(1, 3)]
        dilations, pads = [d.of(1, 1, 2), d.int(1, 9)], [d.int(0, 4), d.int(0, 30), d.int(0, 4), d.int(0, 30)]
        width = d.of(2, 30) if keeps_width else d.int(50, 60)
        if keeps_width:
            pads[1] = d.int(0, span := (kernel[1] - 1) * dilations[1])
            pads[3] = span - pads[1]
        x, w = d.array(2, group * channels, d.int(7, 9), width), d.array(group * maps, channels, *kernel) / 8
        padded = np.pad(x, [(0, 0), (0, 0), pads[::2], pads[1::2]])
        expected = in_torch(torch.conv2d, padded, w, stride=strides, dilation=dilations, groups=group)
        assert_matches(run("Conv", x, w, group=group, strides=strides, pads=pads, dilations=dilations), expected)


@pytest.mark.parametrize("op_type, function", [("Conv", torch.conv3d), ("ConvTranspose", torch.conv_transpose3d)])
def test_convolutions_in_four_dimensions(run, d, op_type, function):
    x, w = d.array(1, 2, 3, 4, 5), d.array(2, 2, 2, 3, 2)
    assert_matches(run(op_type, x[..., None], w[..., None])[..., 0], in_torch(function, x, w))


def test_same_padding_is_never_negative(run):
    x = np.arange(6, dtype="float32").reshape(1, 1, 6)
    assert run("Conv", x, ones(1, 1, 1), strides=[4], auto_pad="SAME_UPPER").tolist() == [[[0, 4]]]


def test_conv_transpose_fills_an_output_larger_than_its_windows_with_the_bias(run):
    y = run("ConvTranspose", ones(1, 1, 2), ones(1, 1, 1), ones(1), strides=[2], output_shape=[4])
    assert y.tolist() == [[[2, 1, 2, 1]]]


def test_dilated_col2im_in_three_dimensions(run, d):
    x, taps = d.array(1, 8, 3, 2, 2), np.eye(8, dtype="float32").reshape(8, 1, 2, 2, 2)
    expected = in_torch(torch.conv_transpose3d, x, taps, stride=2, dilation=(3, 1, 2))
    sizes = np.array(expected.shape[2:]), np.array([2, 2, 2])
    assert_matches(run("Col2Im", x.reshape(1, 8, 12), *sizes, strides=[2] * 3, dilations=[3, 1, 2]), expected)


@pytest.mark.parametrize("depth", [255, 256, 257, 259, 3001])
def test_quantized_products_are_exact_at_the_largest_values(run, d, depth):
    a, b = np.full((3, depth), 255, "uint8"), d.rng.choice([-128, -127], (depth, 30)).astype("int8")
    expected = (a.astype("int64") @ (b.astype("int64") - 127)).astype("int32")
    assert_matches(run("MatMulInteger", a, b, None, np.int8(127)), expected)
    assert_matches(run("ConvInteger", a[..., None], b.T[..., None], None, np.int8(127))[..., 0], expected)


@pytest.mark.parametrize("depth", [514, 515, 1024, 1025, 3001])
@pytest.mark.parametrize("dtype, value", [("uint8", 255), ("int8", -128), ("int8", 127), ("uint8", 3)])
def test_quantized_products_are_exact_without_zero_points(run, d, depth, dtype, value):
    a, b = np.full((3, depth), value, dtype), d.rng.choice([-128, -127], (depth, 30), p=[0.99, 0.01]).astype("int8")
    a[:, 0] = 127
    for x, y in (a, b), (b.T, a.T):
        assert_matches(run("MatMulInteger", x, y, None, y.dtype.type(0)), x.astype("int32") @ y.astype("int32"))


def test_short_rows_are_summed_as_exactly_as_long_ones(run, d):
    x = d.rng.random((200, SHORT_ROW + 1), "float32")
    for rows in x, x[:, 1:]:
        exact = rows.sum(axis=1, dtype="float64")
        assert (np.abs(run("ReduceSum", rows, [1], keepdims=0) - exact) <= 3 * np.spacing(np.float32(512))).all()


def test_zero_points_by_row_and_by_column(run, d):
    a, b, rows, columns = (d.array(*shape, dtype="uint8") for shape in [(9, 9), (9, 9), (9,), (9,)])
    expected = (a.astype("int32") - rows[:, None]) @ (b.astype("int32") - columns)
    assert_matches(run("MatMulInteger", a, b, rows, columns), expected)


@pytest.mark.parametrize("dtype, largest", [("int64", 2**24), ("int64", 2**29), ("int32", 2**20), ("uint64", 2**40)])
def test_integer_products_are_exact_and_wrap_around(run, d, dtype, largest):
    a, b = d.rng.integers(largest // 2, largest, (2, 12, 12)).astype(dtype)
    assert_matches(run("MatMul", a, b), (a[:, :, None] * b).sum(axis=1, dtype=dtype))


def test_erf_is_within_two_units_in_the_last_place(run):
    x = np.arange(0, np.float32(5).view("int32"), 2003, dtype="int32").view("float32")
    x = np.concatenate([x, -x])
    x = x[np.abs(x) > 1e-30]
    exact = torch.erf(torch.from_numpy(x).double()).numpy()
    assert (np.abs(run("Erf", x) - exact) <= 2 * np.spacing(np.abs(exact).astype("float32"))).all()
    special = run("Erf", np.array([-0.0, np.inf, -np.inf, np.nan, 1e30], "float32"))
    assert_matches(special, np.array([0, 1, -1, np.nan, 1], "float32"), 0)
    assert np.signbit(special[0])


@pytest.mark.parametrize("op_type, function", [("Softmax", torch.softmax), ("LogSoftmax", torch.log_softmax)])
def test_softmax_of_nan_and_inf(run, op_type, function):
    x = np.array([[0, -np.inf, 1], [-np.inf] * 3, [np.inf, 0, 1], [np.nan, 0, 1], [3e38, 3e38, 0]], "float32")
    assert_matches(run(op_type, x), in_torch(function, x, dim=-1))


def test_max_pool_finds_nan_and_never_picks_padding(run):
    x = np.array([[[[-np.inf, -np.inf, 1, np.nan, 5, 2, 2]]]], "float32")
    y, indices = run("MaxPool", x, kernel_shape=[1, 2], strides=[1, 2], pads=[0, 1, 0, 0], outputs=2)
    assert_matches(y.ravel(), np.array([-np.inf, 1, np.nan, 2], "float32"))
    assert indices.ravel().tolist() == [0, 2, 3, 5]


def test_average_pool_in_ceil_mode_counts_as_torch_does(run, d):
    x = d.array(1, 2, 6, 8)
    got = run("AveragePool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1, count_include_pad=1)
    assert_matches(got, in_torch(functional.avg_pool2d, x, kernel_size=3, stride=2, padding=1, ceil_mode=True))


def test_resize_spreads_inf_only_where_it_has_weight(run):
    x = np.array([1, np.inf, 3, 5], "float32")
    y = run("Resize", x, None, None, np.array([7]), mode="linear", coordinate_transformation_mode="align_corners")
    assert y.tolist() == [1, np.inf, np.inf, np.inf, 3, 4, 5]


def test_resize_rounds_and_saturates_integers(run):
    x = np.tile(np.array([0, 0, 255, 255], "uint8"), 20)
    options = {"mode": "cubic", "opset": 19}
    real = run("Resize", x.astype("float32"), None, None, np.array([200]), **options)
    assert real.min() < -1 and real.max() > 256
    assert_matches(run("Resize", x, None, None, np.array([200]), **options), real.round().clip(0, 255).astype("uint8"))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample_at_a_nan_place_is_nan(run, d, mode, padding):
    grid = np.array([[[[np.nan, 0], [0.3, 0.3], [1e30, 0]]]], "float32")
    y = run("GridSample", d.array(1, 1, 4, 4), grid, mode=mode, padding_mode=padding)
    assert np.isnan(y).ravel().tolist() == [True, False, False]


def test_normalisation_survives_a_large_mean(run, d):
    x = (d.array(3, 64) * 8).round() + 4096
    assert_matches(
        run("LayerNormalization", x, ones(64)), in_torch(functional.layer_norm, x, normalized_shape=[64]), 1e-4
    )


def test_batch_norm_before_opset_14_trains_when_it_has_more_outputs(run, d):
    x, scale, bias, mean, var = d.array(4, 3, 5), d.array(3), d.array(3), d.array(3), ones(3)
    y = in_torch(lambda x, w, b: functional.batch_norm(x, None, None, w, b, training=True), x, scale, bias)
    seen = [x.mean(axis=(0, 2)), x.var(axis=(0, 2))]
    expected = [y, 0.75 * mean + 0.25 * seen[0], 0.75 * var + 0.25 * seen[1], *seen]
    assert_matches(run("BatchNormalization", x, scale, bias, mean, var, momentum=0.75, opset=9, outputs=5), expected)


def test_group_norm_at_opset_18_scales_by_group(run, d):
    x, scale, bias = d.array(2, 6, 5), d.array(2), d.array(2)
    expected = in_torch(lambda x, w, b: functional.group_norm(x, 2, w, b), x, scale.repeat(3), bias.repeat(3))
    assert_matches(run("GroupNormalization", x, scale, bias, num_groups=2, opset=18), expected)


def test_rms_norm_overflows_only_when_it_stashes_in_float16(run):
    x, scale = ones(1, 4, dtype="float16") * 300, ones(4, dtype="float16")
    assert run("RMSNormalization", x, scale, opset=23).tolist() == [[1] * 4]
    assert run("RMSNormalization", x, scale, opset=23, stash_type=10).tolist() == [[0] * 4]


def test_lrn_of_even_size_reaches_further_forward(run):
    x = np.array([1, 2, 3], "float32").reshape(1, 3, 1)
    y = run("LRN", x, size=2, alpha=2.0, beta=1.0, bias=0.0)
    assert_matches(y.ravel(), np.array([1 / 5, 2 / 13, 3 / 9], "float32"))


def test_lstm_with_the_batch_first(run, d):
    x, w, r, h, c = d.array(4, 3, 5), d.array(2, 8, 5), d.array(2, 8, 2), d.array(2, 3, 2), d.array(2, 3, 2)
    options = {"direction": "bidirectional", "hidden_size": 2, "outputs": 3}
    y, *states = run("LSTM", x, w, r, None, None, h, c, **options)
    got = run("LSTM", x.swapaxes(0, 1), w, r, None, None, h.swapaxes(0, 1), c.swapaxes(0, 1), layout=1, **options)
    assert_matches(got, [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)])


def test_a_recurrence_over_many_features(run, d):
    x, w, r = d.array(5, 2, 300), d.array(1, 7, 300) / 64, d.array(1, 7, 7) / 8
    h = np.zeros((2, 7))
    for step in x.astype("float64"):
        h = np.tanh(step @ w[0].T + h @ r[0].T)
    assert_matches(run("RNN", x, w, r, hidden_size=7)[-1, 0], h.astype("float32"))


def test_only_an_activation_that_takes_an_alpha_uses_one_up(run):
    options = {"activations": ["Tanh", "LeakyRelu"], "activation_alpha": [0.5], "direction": "bidirectional"}
    y = run("RNN", -ones(1, 1, 1), ones(2, 1, 1), ones(2, 1, 1), hidden_size=1, **options)
    assert_matches(y.ravel(), np.array([math.tanh(-1), -0.5], "float32"))


def test_einsum_sums_over_an_ellipsis_that_the_output_omits(run, d):
    x = d.array(2, 3, 4)
    assert_matches(run("Einsum", x, equation="...i->i"), x.sum(axis=(0, 1)))


def test_image_decoder_gives_an_empty_image_for_what_the_standard_does_not_list():
    gif = io.BytesIO()
    Image.new("RGB", (2, 2)).save(gif, "GIF")
    for stream in gif.getvalue(), b"no image":
        assert run_op("ImageDecoder", np.frombuffer(stream, "uint8")).shape == (0, 0, 3)


@pytest.mark.parametrize(
    "op_type, inputs, attrs, shape",
    [
        ("Conv", [ones(0, 2, 5), ones(3, 2, 2)], {}, (0, 3, 4)),
        ("ConvTranspose", [ones(0, 2, 5), ones(2, 3, 2)], {}, (0, 3, 6)),
        ("MaxPool", [ones(0, 2, 4, 4)], {"kernel_shape": [2, 2]}, (0, 2, 3, 3)),
        ("AveragePool", [ones(0, 2, 4, 4)], {"kernel_shape": [2, 2], "pads": [1] * 4}, (0, 2, 5, 5)),
        ("MatMul", [ones(2, 3, 0), ones(0, 4)], {}, (2, 3, 4)),
        ("MatMulInteger", [ones(90, 0, dtype="uint8"), ones(0, 4, dtype="uint8")], {}, (90, 4)),
        ("Softmax", [ones(2, 0)], {}, (2, 0)),
        ("LayerNormalization", [ones(0, 4), ones(4)], {}, (0, 4)),
        ("BatchNormalization", [ones(0, 2, 3), *[ones(2)] * 4], {}, (0, 2, 3)),
        ("InstanceNormalization", [ones(0, 2, 3), ones(2), ones(2)], {}, (0, 2, 3)),
        ("Resize", [ones(0, 1, 2), None, np.array([1, 1, 2], "float32")], {}, (0, 1, 4)),
        ("RoiAlign", [ones(1, 2, 3, 3), ones(0, 4), ones(0, dtype="int64")], {}, (0, 2, 1, 1)),
        ("GRU", [ones(0, 2, 3), ones(1, 3, 3), ones(1, 3, 1)], {"hidden_size": 1}, (0, 1, 2, 1)),
    ],
)
def test_empty_tensors(run, op_type, inputs, attrs, shape):
    assert_matches(run(op_type, *inputs, **attrs), np.zeros(shape, "int32" if "Integer" in op_type else "float32"))


@pytest.mark.parametrize(
    "op_type, inputs, attrs, message",
    [
        ("MatMul", [ones(2, 3), ones(4, 2)], {}, "inner dimensions must agree"),
        ("MatMul", [ones(2, 1, 1), ones(3, 1, 1)], {}, "must broadcast"),
        ("Gemm", [ones(1, 2), ones(2, 2), ones(3, 2)], {}, r"broadcast to the product's shape, \[1, 2\]"),
        ("Gemm", [ones(1, 1, 2), ones(2, 2)], {}, "must be a matrix before opset 29"),
        ("Conv", [ones(1, 3, 4), ones(2, 2, 1)], {}, "need 2 input channels, but the input has 3"),
        ("Conv", [ones(1, 1, 2), ones(1, 1, 3)], {}, "spans 3 does not fit in a padded size of 2"),
        ("Conv", [ones(1, 1, 2), ones(2, 1, 1), ones(1)], {}, "one value for each of 2 output channels"),
        ("Conv", [ones(1, 1, 2), ones(1, 1, 1)], {"strides": [0]}, "strides must be"),
        ("Conv", [ones(1, 1, 2), ones(1, 1, 1)], {"auto_pad": "SAME"}, "auto_pad='SAME' is not implemented"),
        ("Conv", [ones(1, 1, 2), ones(1, 1, 1)], {"activation": "Relu"}, '"activation" is not implemented'),
        ("Conv", [ones(1, 1, 2), ones(1, 1, 1)], {"pads": [2**45, 0]}, "the limit is the free memory"),
        ("MaxUnpool", [ones(1, 1, 1), np.array([[[2]]])], {"kernel_shape": [2]}, "index 2 is out of range"),
        ("Resize", [ones(2), None, ones(1)], {"mode": "area"}, "mode='area' is not implemented"),
        ("Resize", [ones(2), None, ones(1)], {"nearest_mode": "even"}, "nearest_mode='even' is not implemented"),
        ("Resize", [ones(2), None, ones(2)], {}, "scales must have 1 values"),
        ("Resize", [ones(2)], {}, "exactly one of scales and sizes"),
        ("RoiAlign", [ones(1, 1, 2, 2), ones(1, 4), np.array([1])], {}, "region 0 has the batch index 1"),
        ("LayerNormalization", [ones(2, 3), ones(2)], {}, "scale must broadcast"),
        ("BatchNormalization", [ones(1, 2, 3), *[ones(1)] * 4], {}, "scale must have 2 values"),
        ("Softmax", [ones(2)], {"axis": 1}, "axis 1 is out of range"),
        ("RNN", [ones(1, 1, 2), ones(1, 1, 1), ones(1, 1, 1)], {}, r"W must have the shape \[1, 1, 2\]"),
        ("RNN", [ones(1, 1, 1)] * 3, {"activations": ["Mish"]}, "activations='mish' is not implemented"),
        ("TensorScatter", [ones(1, 3, 1), ones(1, 2, 1), np.array([2])], {"opset": 24}, "do not fit in a cache of 3"),
    ],
)
def test_errors(run, op_type, inputs, attrs, message):
    with pytest.raises(opstep.Error, match=message):
        run(op_type, *inputs, **attrs)


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_mean_variance_normalization_takes_every_float_type(dtype, backend):
    x = (300 * Draw(0).array(2, 3, 4, 5)).astype(dtype)
    exact = x.astype("f8")
    exact = (exact - exact.mean((1, 3), keepdims=True)) / (exact.std((1, 3), keepdims=True) + 1e-9)
    assert_matches(run_op("MeanVarianceNormalization", x, axes=[1, 3], backend=backend), exact.astype(dtype))


@pytest.mark.parametrize(("op_type", "opset"), [("LayerNormalization", 17), ("RMSNormalization", 23)])
def test_a_stash_type_of_zero_means_float32(op_type, opset):
    inputs = (300 * Draw(0).array(2, 8)).astype("f2"), np.ones(8, "f2")
    (expected,) = run_onnxruntime(*one_op(op_type, inputs, opset=opset, stash_type=0))
    assert_matches(run_op(op_type, *inputs, opset=opset, stash_type=0), expected)


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose", "TopK"])
def test_a_gpu_gets_no_strided_view_to_convolve_or_sort(op_type, monkeypatch):
    """MPS gives wrong values for those."""
    seen, dispatch = [], stand_in.dispatch

    def watched(func, args, kwargs):
        if func.overloadpacket.__name__ in ("convolution", "sort"):
            seen.extend(x.is_contiguous() for x in args[:2] if hasattr(x, "is_contiguous"))
        return dispatch(func, args, kwargs)

    monkeypatch.setattr(stand_in, "dispatch", watched)
    x, w = Draw(0).array(1, 2, 5, 5), Draw(1).array(2, 2, 3, 3)
    other, outputs = ("k", "y, order") if op_type == "TopK" else ("v", "y")
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 18]>
        g (float[1,2,5,5] x, float[2,2,3,3] w) => (float[?,?,?,?] y) <int64[1] k = {{2}}> {{
            t = Transpose<perm = [0,1,3,2]>(x)  v = Transpose<perm = [0,1,3,2]>(w)
            {outputs} = {op_type}(t, {other}) }}""")
    assert_matches(opstep.run(model, [x, w], backend=STAND_IN)["y"], run_onnxruntime(model, {"x": x, "w": w})[0])
    assert seen and all(seen)


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="the attribute came with opset 29")
def test_mean_variance_normalization_takes_an_epsilon():
    y = run_op("MeanVarianceNormalization", np.float32([1, 3]), axes=[0], epsilon=3.0, opset=29)
    assert y.tolist() == [-0.25, 0.25]
