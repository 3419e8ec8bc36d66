"""The networks that Paddle exports for the tests. This file runs in Paddle's environments, never in opstep's."""

import detectors
import numpy as np
import paddle
import paddle.nn.functional as F
from fluid import Fluid
from paddle import nn
from paddle.static import InputSpec
from paddle.vision import models

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


class Encoder(nn.Layer):
    def __init__(self, width=8, heads=2, hidden=16, layers=1, **options):
        super().__init__()
        self.embedding = nn.Embedding(20, width, padding_idx=0)
        layer = nn.TransformerEncoderLayer(width, heads, hidden, **options)
        self.encoder = nn.TransformerEncoder(layer, layers)

    def forward(self, ids, mask):
        return self.encoder(self.embedding(ids), mask)


def encoder(**options):
    ids = np.array([[3, 19, 7, 1, 12], [5, 5, 2, 0, 0]])
    specs = [InputSpec([None, None], "int64", "ids"), InputSpec([None, 1, 1, None], "bool", "mask")]
    return Encoder(**options), specs, [{"ids": ids, "mask": (ids > 0)[:, None, None]}]


class Control(nn.Layer):
    """A branch, then a loop with a branch inside it that fills a tensor array."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, n):
        if x.sum() > 0:  # noqa: SIM108
            y = self.linear(x)
        else:
            y = x * 2 - 1
        i = paddle.zeros([1], "int64")
        rows = paddle.tensor.create_array("float32")
        while i < n:
            y = paddle.tanh(self.linear(y))
            if i % 2 == 0:
                y = y - 0.5
            paddle.tensor.array_write(y, i, rows)
            i = paddle.increment(i)
        paddle.tensor.array_write(x, i, rows)
        first = paddle.tensor.array_read(rows, i * 0)
        return y, first, paddle.tensor.array_length(rows), paddle.concat(rows, 0), paddle.stack(rows, 1)


def control():
    x = np.abs(normal(2, 4))
    feeds = [{"x": sign * x, "n": np.array([n])} for sign, n in [(1, 3), (-1, 2), (1, 0)]]
    return Control(), [InputSpec([None, 4], "float32", "x"), InputSpec([1], "int64", "n")], feeds


class Images(nn.Layer):
    """What the vision and OCR models use, and the other settings of the same ops."""

    def __init__(self):
        super().__init__()
        self.layers = nn.LayerList(
            [
                nn.Conv2D(4, 2, 3, stride=2, padding=1),
                nn.Conv2D(4, 4, 3, padding=[0, 1, 2, 0], groups=4, bias_attr=False),
                nn.Conv2D(4, 2, 2, stride=2, padding="SAME", bias_attr=False),
                nn.Conv2D(4, 2, 2, dilation=2, groups=2, padding="VALID", bias_attr=False),
                nn.Conv2D(7, 2, 2, data_format="NHWC", bias_attr=False),
                nn.Conv2DTranspose(4, 1, 3, stride=2, padding=1, output_padding=1, bias_attr=False),
                nn.BatchNorm2D(4),
                nn.BatchNorm2D(7, data_format="NHWC"),
                nn.LayerNorm([6, 7]),
                nn.PReLU(4),
                nn.MaxPool2D(3, 2, 1),
                nn.MaxPool2D(2, 2, ceil_mode=True),
                nn.AvgPool2D(3, 2, 1),
                nn.AvgPool2D(3, 2, 1, exclusive=False),
                nn.AvgPool2D(2, 2, ceil_mode=True),
                nn.AvgPool2D(3, 2, 1, ceil_mode=True, exclusive=False),
                nn.AvgPool2D(3, 2, "SAME", data_format="NHWC"),
                nn.AdaptiveAvgPool2D(1),
                nn.AdaptiveAvgPool2D((3, 4)),
                nn.Dropout(0.25, mode="downscale_in_infer"),
            ]
        )

    def forward(self, x):
        one = x[:, :1]
        resized = [
            F.interpolate(one, scale_factor=2),
            F.interpolate(one, scale_factor=1.5),
            F.interpolate(one, size=[4, 10]),
            F.interpolate(one, size=paddle.shape(x)[1:3]),
            F.interpolate(one, size=[9, 5], mode="bilinear"),
            F.interpolate(one, scale_factor=1.5, mode="bilinear"),
            F.interpolate(one, size=[9, 5], mode="bilinear", align_mode=1),
            F.interpolate(one, size=[9, 5], mode="bilinear", align_corners=True),
        ]
        wider = F.conv2d_transpose(x, self.layers[5].weight, stride=2, output_size=[14, 15])
        return [*(layer(x) for layer in self.layers), *resized, wider]


def images():
    return Images(), [InputSpec([None, 4, 6, 7], "float32", "x")], [{"x": normal(1, 4, 6, 7)}]


class General(nn.Layer):
    def forward(self, x, y, k):
        positive, rows = x.abs() + 0.5, paddle.shape(x)[0]
        unary = [paddle.ceil, paddle.floor, paddle.exp, paddle.sin, paddle.cos, paddle.erf, paddle.square, F.relu]
        unary += [F.relu6, F.sigmoid, F.silu, F.swish, F.hardswish, F.hardsigmoid, F.gelu, F.leaky_relu, F.softmax]
        binary = [paddle.subtract, paddle.divide, paddle.maximum, paddle.minimum, paddle.remainder, paddle.equal]
        binary += [paddle.not_equal, paddle.less_equal, paddle.greater_equal]
        return [
            *[f(x) for f in unary],
            *[f(positive) for f in (paddle.sqrt, paddle.rsqrt, paddle.log, paddle.reciprocal)],
            *[f(x, y) for f in binary],
            *[f(x, axis=1) for f in (paddle.sum, paddle.mean, paddle.max, paddle.min, paddle.prod, paddle.argmax)],
            *[paddle.sum(x > 0), paddle.mean(x, [0, -1], keepdim=True), paddle.argmin(x, dtype="int32")],
            *[
                F.gelu(x, approximate=True),
                F.log_softmax(x, 1),
                x.clip(-1, 2),
                k.clip(min=0),
                paddle.pow(x, 3),
                positive**y,
            ],
            *[paddle.scale(x, 2, 3, bias_after_scale=False), k * 3 + 1, k // (k * 0 + 2), k % (k * 0 + 2)],
            *[paddle.logical_or(paddle.logical_and(x > 0, x < 2), paddle.logical_not(y > 0)), x.astype("int32")],
            *[paddle.where(x > 0, x, positive), paddle.add_n([x, x, positive])],
            *[paddle.matmul(x, x, transpose_x=True), paddle.matmul(x, y), paddle.bmm(x, x.transpose([0, 2, 1]))],
            *[x.reshape([0, -1]), x.reshape([rows, 2, -1]), x.flatten(1), x.unsqueeze([0, -1]).squeeze([0, 2])],
            *[*paddle.split(x, [1, -1], axis=-1), *paddle.split(x, 3, axis=1), paddle.concat([x, positive], -1)],
            *[paddle.stack([x, positive], 1), x[:, -1], x[1:, :, 1:-1], x[rows - 1], paddle.gather(x, k.abs(), 2)],
            *[y.expand([rows, -1]), y.tile([2, 2]), paddle.full([rows, 2], 1.5), paddle.full_like(k, 7)],
            *[paddle.full([1], 2**40 + 1, "int64"), paddle.arange(1, rows * 3, 2), paddle.assign(np.eye(2, dtype="f"))],
        ]


def general():
    specs = [InputSpec([None, 3, 4], "float32", "x"), InputSpec([4], "float32", "y"), InputSpec([3], "int64", "k")]
    return General(), specs, [{"x": 3 * normal(2, 3, 4), "y": normal(4), "k": np.array([3, -3, 1])}]


def vision(name):
    net = getattr(models, name)(num_classes=10)
    # With its first statistics, batch norm lets the activations of a deep network die away or explode.
    norms = [layer for layer in net.sublayers() if "BatchNorm" in type(layer).__name__]
    for norm in norms:
        norm._momentum = 0.0
    # Untrained, a deep ResNet magnifies rounding a thousandfold. Small residual branches, as after training, do not.
    for block in (layer for layer in net.sublayers() if type(layer).__name__ == "BottleneckBlock"):
        block.bn3.weight.set_value(block.bn3.weight * 0.2)
    with paddle.no_grad():
        net(paddle.to_tensor(normal(4, 3, 64, 64)))
    return net, [InputSpec([None, 3, 64, 64], "float32", "x")], [{"x": normal(2, 3, 64, 64)}]


def sequences():
    """A static program of Fluid's sequence ops, most of which have lost their Python API. Gives it with its feeds."""
    fluid = Fluid()
    block, op = fluid.block, fluid.op

    def weight(name, *shape):
        return fluid.weight(name, normal(*shape) / 2)

    def fc(name, x, width):
        product = op("mul", f"{name}.mul", {"X": x, "Y": weight(f"{name}.w", x.shape[1], width)})
        return op("elementwise_add", name, {"X": product, "Y": weight(f"{name}.b", width)}, axis=1)

    words, start = fluid.data("words", [-1, 1], "int64", lod_level=1), fluid.data("start", [-1, 3])
    vectors = op("lookup_table", "vectors", {"Ids": words, "W": weight("table", 12, 4)}, padding_idx=2)
    three, four, states = fc("three", vectors, 9), fc("four", vectors, 12), []
    for name, more, attrs in [
        ("gru", {}, {}),
        ("gru_back", {"H0": start}, {"is_reverse": True, "origin_mode": True, "activation": "relu"}),
    ]:
        inputs = {"Input": three, "Weight": weight(f"{name}.w", 3, 9), "Bias": weight(f"{name}.b", 1, 9), **more}
        states.append(op("gru", name, inputs, "Hidden BatchGate BatchResetHiddenPrev BatchHidden", **attrs))
    for name, biases, more, attrs in [
        ("lstm", 21, {}, {}),
        ("lstm_back", 12, {"H0": start, "C0": start}, {"is_reverse": True, "use_peepholes": False}),
    ]:
        inputs = {"Input": four, "Weight": weight(f"{name}.w", 3, 12), "Bias": weight(f"{name}.b", 1, biases), **more}
        states.append(op("lstm", name, inputs, "Hidden Cell BatchGate BatchCellPreAct", **attrs))
    scores = fc("scores", op("concat", "states", {"X": states}, axis=1), 5)
    tags = op("crf_decoding", "tags", {"Emission": scores, "Transition": weight("crfw", 7, 5)}, "ViterbiPath")
    best = op("arg_max", "best", {"X": op("softmax", "odds", {"X": scores})}, axis=1)
    op("lod_reset", "best.reset", {"X": best, "Y": scores})
    op("lod_reset", "halves", {"X": scores}, target_lod=[0, 6, 12])
    op("concat", "twice", {"X": [scores, scores]}, axis=0)
    op("reduce_sum", "totals", {"X": scores}, dim=[1])
    op("matmul", "gram", {"X": scores, "Y": scores}, transpose_Y=True, alpha=0.5)
    op("transpose2", "flipped", {"X": block.var("gram")}, "Out XShape", axis=[1, 0])
    op("elementwise_mul", "weighted", {"X": scores, "Y": block.var("totals")}, axis=0)
    for kind in ("AVERAGE", "SUM", "SQRT", "MAX", "FIRST", "LAST"):
        op("sequence_pool", kind.lower(), {"X": scores}, "Out MaxIndex", pooltype=kind, is_test=True)
    feed = {"words": RNG.integers(0, 12, (12, 1)), "words@lod": np.array([[0, 4, 11, 12]]), "start": normal(3, 3)}
    return fluid, [tags, scores], [feed]


FLUID = {"sequences": sequences, "first_generation": detectors.first_generation}


def build(name):
    """The network, its inputs' specs, and feeds."""
    paddle.seed(0)
    if name == "transformer":
        return encoder(width=64, heads=4, hidden=128, layers=3, normalize_before=True)
    small = {"encoder": lambda: encoder(activation="gelu"), "control": control, "images": images, **detectors.NETWORKS}
    if name not in small:
        return general() if name == "general" else vision(name)
    net, specs, feeds = small[name]()
    for parameter in net.parameters():  # Ones and zeros would hide a swapped operand.
        values = normal(*parameter.shape)
        parameter.set_value(np.abs(values) if "norm" in parameter.name else values / 2)
    return net, specs, feeds
