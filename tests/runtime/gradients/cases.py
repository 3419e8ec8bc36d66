"""One or more small programs for each gradient rule, each with the same function in torch."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

import opstep


@dataclass
class Case:
    label: str
    build: object
    """Takes the builder and a symbol for each shape."""
    oracle: object
    shapes: tuple
    opset: int = 21
    span: tuple = (-2, 2)

    def __str__(self):
        return self.label

    def feed(self, dtype):
        rng = np.random.default_rng(len(self.label))
        return {f"x{i}": rng.uniform(*self.span, shape).astype(dtype) for i, shape in enumerate(self.shapes)}

    def program(self, dtype, declare=tuple):
        """Its loss is the sum of "y" times the feed "weights", so that every element counts differently."""
        b = opstep.Builder(self.opset)
        y = self.build(b, *(b.feed(f"x{i}", dtype, declare(shape)) for i, shape in enumerate(self.shapes)))
        b.fetch(b.fetch(y, "y") * b.feed("weights", dtype), "loss")
        return b.build()


def case(op_type, oracle, *shapes, extra=(), opset=21, span=(-2, 2), **attrs):
    label = "-".join(map(str, [op_type, opset, *shapes, *extra, *attrs.items()])).replace(" ", "")
    shapes = shapes or [(3, 4)]
    return Case(label, lambda b, *xs: b.op(op_type, *xs, *extra, **attrs), oracle, shapes, opset, span)


BROADCASTS = [[(2, 3), (2, 3)], [(2, 1, 3), (4, 1)], [(), (2, 3)], [(3,), (1, 1)], [(), ()]]
CUBE, IMAGE = (2, 3, 4), (2, 4, 7, 6)
ROWS = np.array([[2, 0], [2, -1]])


def unary():
    for name in ["Neg", "Abs", "Exp", "Sin", "Cos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Erf", "Sigmoid", "Relu"]:
        yield case(name, getattr(torch, name.lower()))
    for name in ["Tan", "Asin", "Acos", "Atanh"]:
        yield case(name, getattr(torch, name.lower()), span=(-0.9, 0.9))
    for name in ["Sqrt", "Reciprocal", "Log", "Acosh"]:
        yield case(name, getattr(torch, name.lower()), span=(1.1, 3))
    for name in ["Softplus", "Softsign", "HardSwish", "Mish", "Gelu"]:
        yield case(name, getattr(F, name.lower()), span=(-5, 5))
    yield case("Identity", lambda x: x)
    yield case("Dropout", lambda x: x)
    yield case("Gelu", lambda x: F.gelu(x, approximate="tanh"), approximate="tanh")
    yield case("Swish", lambda x: x * torch.sigmoid(1.5 * x), alpha=1.5, opset=24)
    yield case("LeakyRelu", lambda x: F.leaky_relu(x, 0.25), alpha=0.25)
    yield case("ThresholdedRelu", lambda x: F.threshold(x, 0.5, 0), alpha=0.5)
    yield case("Elu", lambda x: F.elu(x, 0.5), alpha=0.5)
    yield case("Celu", lambda x: F.celu(x, 0.5), alpha=0.5, opset=28)
    yield case("Selu", lambda x: 2 * F.elu(x, 1.5), alpha=1.5, gamma=2)
    yield case("HardSigmoid", lambda x: (x / 2 + 0.25).clamp(0, 1), alpha=0.5, beta=0.25)
    yield case("Clip", lambda x: x.clamp(-1, 0.5), min=-1, max=0.5, opset=10)
    yield case("Clip", lambda x: x.clamp(None, 0.5), extra=[None, 0.5])
    yield Case("Clip-limits", lambda b, x, v: b.op("Clip", x, -v, v), lambda x, v: x.clamp(-v, v), [(9,), ()])
    yield Case("Cast", lambda b, x: b.op("CastLike", b.op("Cast", x, to="float64"), x), lambda x: x, [(3,)])
    yield Case("Floor", lambda b, x: x * b.op("Floor", x), lambda x: x * x.floor(), [(5,)])


def binary():
    for shapes in BROADCASTS:
        for name in ("Add", "Sub", "Mul"):
            yield case(name, getattr(torch, name.lower()), *shapes)
        yield case("Div", torch.div, *shapes, span=(0.5, 2))
        yield case("Pow", torch.pow, *shapes, span=(0.5, 2))
    yield case("Pow", lambda x: x**3, extra=[np.array(3)])
    yield case("Sum", lambda a, b, c: a + b + c, (2, 3), (3,), (2, 3))
    yield case("Mean", lambda a, b, c: (a + b + c) / 3, (2, 3), (3,), (2, 1))
    yield case("Max", lambda a, b, c: a.maximum(b).maximum(c), (4, 3), (3,), (4, 1))
    yield case("Min", torch.minimum, (4, 3), (3,))
    yield case("PRelu", F.prelu, (5, 3), (3,))
    yield Case("Where", lambda b, x, y: b.op("Where", x > y, x, y), torch.maximum, [(4, 3), (3,)])
    yield Case("twice", lambda b, x: (x + x) * x - x / (x * x + 1), lambda x: 2 * x * x - x / (x * x + 1), [(3,)])


def reductions():
    oracles = {
        "Sum": torch.sum,
        "Mean": torch.mean,
        "Max": torch.amax,
        "Min": torch.amin,
        "Prod": lambda x, axes, keep: x.log().sum(axes, keep).exp(),
        "L1": lambda x, axes, keep: x.abs().sum(axes, keep),
        "L2": lambda x, axes, keep: torch.linalg.vector_norm(x, 2, axes, keep),
        "SumSquare": lambda x, axes, keep: (x * x).sum(axes, keep),
        "LogSum": lambda x, axes, keep: x.sum(axes, keep).log(),
        "LogSumExp": torch.logsumexp,
    }
    for name, f in oracles.items():
        options = {"span": (0.5, 2) if name in ("Prod", "LogSum") else (-2, 2)}
        yield case(f"Reduce{name}", lambda x, f=f: f(x, (0, 2), False), CUBE, extra=[[-1, 0]], keepdims=0, **options)
        yield case(f"Reduce{name}", lambda x, f=f: f(x, (1,), True), CUBE, axes=[1], opset=11, **options)
        yield case(f"Reduce{name}", lambda x, f=f: f(x, (0, 1), False), keepdims=0, **options)
    yield case("ReduceMean", lambda x: x, noop_with_empty_axes=1, keepdims=0)
    yield case("GlobalAveragePool", lambda x: x.mean((2, 3), True), IMAGE)
    yield case("GlobalMaxPool", lambda x: x.amax(2, True), CUBE)
    yield case("CumSum", lambda x: x.cumsum(1) - x, extra=[1], exclusive=1)
    for name, f in {"Softmax": F.softmax, "LogSoftmax": F.log_softmax}.items():
        yield case(name, lambda x, f=f: f(x, 1), CUBE, axis=1)
        yield case(name, lambda x, f=f: f(x, 2), CUBE, axis=2, opset=11)
        yield case(name, lambda x, f=f: f(x.flatten(1), 1).reshape(CUBE), CUBE, opset=11)


def normalizations():
    def batch_norm(x, scale, bias, mean, variance):
        return ((x.mT - mean) / (variance + 0.25).sqrt() * scale + bias).mT

    def training(b, x, scale, bias):
        return b.op("BatchNormalization", x, scale, bias, bias, scale, training_mode=1, epsilon=0.25, outputs=3)[0]

    vectors = [(3,)] * 4
    yield case("LayerNormalization", lambda x, *p: F.layer_norm(x, (4,), *p, 0.25), CUBE, (4,), (4,), epsilon=0.25)
    yield case("LayerNormalization", lambda x, w: F.layer_norm(x, (3, 4), eps=0.5) * w, CUBE, (4,), axis=1, epsilon=0.5)
    yield case("RMSNormalization", lambda x, w: F.rms_norm(x, (4,), w, 0.25), CUBE, (4,), epsilon=0.25, opset=23)
    yield case(
        "InstanceNormalization",
        lambda x, w, c: F.instance_norm(x, None, None, w, c, eps=1),
        CUBE,
        (3,),
        (3,),
        epsilon=1,
    )
    yield case("BatchNormalization", batch_norm, CUBE, *vectors, epsilon=0.25, span=(0.5, 2), opset=11)
    yield Case("training", training, lambda x, *p: F.batch_norm(x, None, None, *p, True, eps=0.25), [CUBE, (3,), (3,)])


def movements():
    def split(b, x):
        first, _, last = b.split(x, sections=[1, -1, 1], axis=-1)
        return first * last

    yield Case("Split", split, lambda x: x[:, :1] * x[:, 3:], [(3, 4)])
    yield Case("Split-second", lambda b, x: b.split(x, 2, axis=1)[1], lambda x: x[:, 2:], [(3, 4)], opset=11)
    for axis in (1, -1):
        yield case("Concat", lambda *xs: torch.cat(xs, 1), (2, 1), (2, 3), (2, 2), axis=axis)
    yield Case("Concat-twice", lambda b, x: b.op("Concat", x, x, axis=0), lambda x: torch.cat([x, x]), [(2, 3)])
    yield case("Reshape", lambda x: x.reshape(2, -1), CUBE, extra=[[0, -1]])
    yield case("Flatten", lambda x: x.reshape(6, 4), CUBE, axis=2)
    yield case("Squeeze", torch.squeeze, (1, 3, 1))
    yield case("Unsqueeze", lambda x: x[:, None], axes=[1], opset=11)
    yield case("Transpose", lambda x: x.permute(1, 2, 0), CUBE, perm=[1, 2, 0])
    yield case("Transpose", lambda x: x.T)
    yield case("Expand", lambda x: x.expand(CUBE), (3, 1), extra=[[2, 1, 4]])
    yield case("Tile", lambda x: x.tile(2, 3), extra=[[2, 3]])
    yield case("Slice", lambda x: x[1:, :, -3:-1], CUBE, extra=[[-3, 1], [-1, 2**63 - 1], [-1, 0]])
    yield case("Slice", lambda x: x[:, [3, 1]], extra=[[-1], [-9], [1], [-2]])
    yield case("Slice", lambda x: x[1:2], starts=[1], ends=[2], opset=9)
    yield case("Pad", lambda x: F.pad(x, (-1, 2, 1, 0), value=3), extra=[[1, -1, 0, 2], 3])
    yield case("Pad", lambda x: F.pad(x, (1, 2)), pads=[0, 1, 0, 2], opset=10)
    yield case("Pad", lambda x: F.pad(x, (2, 1), "reflect"), extra=[[2, 1], None, [1]], mode="reflect")
    yield case("Pad", lambda x: F.pad(x, (2, 1), "replicate"), extra=[[0, 2, 0, 1]], mode="edge", opset=11)
    yield case("Trilu", lambda x: x.tril(1), extra=[1], upper=0)
    yield case("Gather", lambda x: x[ROWS], extra=[ROWS.astype(np.int32)])
    yield case("Gather", lambda x: x[1], extra=[1])
    yield case("Gather", lambda x: x[:, ROWS], CUBE, extra=[ROWS], axis=-2)
    yield case("GatherElements", lambda x: x.gather(1, torch.tensor(ROWS % 4)), extra=[ROWS], axis=1)
    yield case("GatherND", lambda x: x[[2, 2], [0, -1]], extra=[ROWS])
    yield case("Compress", lambda x: x[::2], extra=[[True, False, True]], axis=0)
    yield case("DepthToSpace", lambda x: F.pixel_shuffle(x, 2), (1, 8, 2, 1), blocksize=2, mode="CRD")
    yield case("SpaceToDepth", lambda x: F.pixel_unshuffle(x, 2), (2, 1, 2, 4), blocksize=2)
    yield case("ReverseSequence", lambda x: x.flip(0), extra=[[3] * 4])
    yield case("Resize", lambda x: x.repeat_interleave(2, 2), CUBE, extra=[None, [1, 1, 2]])
    yield case("Upsample", lambda x: x.repeat_interleave(2, 2), CUBE, extra=[[1, 1, 2]], opset=9)
    yield Case("TopK", lambda b, x: b.op("TopK", x, [2])[0], lambda x: x.topk(2).values, [(3, 4)])


def products():
    for shapes in [
        *([left, (4, 2)] for left in [(4,), (3, 4), CUBE]),
        *([left, (4,)] for left in [(4,), CUBE]),
        *([left, (2, 4, 2)] for left in [(4,), (3, 4), CUBE, (3, 1, 1, 4)]),
    ]:
        yield case("MatMul", torch.matmul, *shapes)
    yield case("Gemm", lambda a, b, c: a @ b + c, (3, 4), (4, 2), (2,))
    yield case("Gemm", lambda a, b, c: 2 * a.T @ b + c / 2, (4, 3), (4, 2), (3, 1), transA=1, alpha=2, beta=0.5)
    yield case("Gemm", lambda a, b: a @ b.T, (3, 4), (2, 4), transB=1)
    yield case("Gemm", lambda a, b: a.T @ b.T, (4, 3), (2, 4), transA=1, transB=1)


def windows():
    def conv(w, pads, stride=(1, 1), dilation=(1, 1), **attrs):
        def oracle(x, w, bias):
            padded = F.pad(x, (pads[1], pads[3], pads[0], pads[2]))
            return F.conv2d(padded, w, bias, stride, 0, dilation, attrs.get("group", 1))

        attrs |= {} if "auto_pad" in attrs else {"pads": pads}
        return case("Conv", oracle, IMAGE, w, w[:1], kernel_shape=w[2:], strides=stride, dilations=dilation, **attrs)

    yield conv((3, 4, 3, 3), [1, 1, 1, 1])
    yield conv((3, 4, 1, 1), [0, 0, 0, 0], (2, 2))
    yield conv((3, 4, 3, 2), [2, 0, 1, 1], (3, 2), (1, 2))
    yield conv((6, 2, 2, 3), [0, 1, 2, 0], (2, 1), (2, 1), group=2)
    yield conv((4, 1, 3, 3), [1, 1, 1, 1], (2, 2), group=4, opset=11)
    yield conv((2, 4, 2, 3), [0, 0, 1, 1], (2, 2), auto_pad="SAME_UPPER")
    yield conv((2, 2, 2, 4), [1, 2, 0, 1], auto_pad="SAME_LOWER", group=2)
    yield conv((2, 4, 1, 1), [0, 0, 0, 0], (4, 4), auto_pad="SAME_LOWER")
    yield conv((2, 4, 3, 3), [0, 0, 0, 0], (3, 2), auto_pad="VALID")
    yield case("Conv", lambda x, w: F.conv1d(x, w, None, 2), (2, 3, 8), (2, 3, 3), strides=[2], kernel_shape=[3])
    yield case("Conv", F.conv3d, (1, 2, 3, 4, 3), (2, 2, 2, 2, 2), kernel_shape=[2, 2, 2])
    for stride, dilation in [(2, 1), (1, 2)]:
        yield case(
            "ConvTranspose",
            lambda *xs, s=stride, d=dilation: F.conv_transpose2d(*xs, s, 1, (1, 0), 2, d),
            *[(2, 4, 3, 4), (4, 3, 3, 2), (6,)],
            kernel_shape=[3, 2],
            pads=[1] * 4,
            output_padding=[1, 0],
            group=2,
            strides=[stride] * 2,
            dilations=[dilation] * 2,
        )
    for stride, pad, ceil in [(2, 0, 0), (1, 1, 0), (2, 1, 1), (3, 0, 1)]:
        geometry = {"kernel_shape": [3, 3], "strides": [stride] * 2, "pads": [pad] * 4, "ceil_mode": ceil}
        common = 3, stride, pad
        yield case("MaxPool", lambda x, a=common, c=ceil: F.max_pool2d(x, *a, ceil_mode=bool(c)), IMAGE, **geometry)
        for padding in (0, 1):
            oracle = lambda x, a=(*common, bool(ceil), bool(padding)): F.avg_pool2d(x, *a)  # noqa: E731
            yield case("AveragePool", oracle, IMAGE, count_include_pad=padding, **geometry)


FAMILIES = unary, binary, reductions, normalizations, movements, products, windows
CASES = [case for family in FAMILIES for case in family()]
