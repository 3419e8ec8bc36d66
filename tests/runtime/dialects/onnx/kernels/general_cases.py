"""Random one-op models for the general kernels. Each generator takes a `Draw`, and gives inputs and attributes.

They keep to where ONNX Runtime follows the standard. `test_general_edges.py` has the rest.
"""

import math

import numpy as np
from onnx import defs, helper

from tests.runtime.dialects.onnx.kernels import nn_cases
from tests.runtime.dialects.onnx.kernels.harness import OLD_RUNTIME

GENERATORS = {}
NEWEST = 25
DTYPES = ("float32", "float32", "float64", "float16", "int64", "int32", "int16", "int8", "uint8", "uint32", "bool")


class Draw(nn_cases.Draw):
    """Starts by choosing a version of the op, and a dtype that this version takes."""

    def __init__(self, op_type, seed):
        super().__init__([seed, *op_type.encode()])
        self.op_type = op_type
        known = [opset for opset in range(7, 29) if defs.has(op_type, opset)]
        versions = sorted({max(defs.get_schema(op_type, opset).since_version, 7) for opset in known})
        self.opset = self.of(*[version for version in versions if version <= NEWEST])
        self.schema = defs.get_schema(op_type, self.opset)
        self.dtype = self.dtype_for(0)

    def dtype_for(self, position):
        allowed = self.schema.inputs[position].types
        spelled = {"float32": "float", "float64": "double"}
        return self.of(*[name for name in DTYPES if f"tensor({spelled.get(name, name)})" in allowed])

    def shape(self, low=0, high=4, empty=True):
        return [self.of(1, 1, 2, 2, 3, 3, 4, 5, 7, 0 if empty else 6) for _ in range(self.int(low, high))]

    def tensor(self, shape=None, dtype=None, special=False):
        dtype = np.dtype(dtype or self.dtype)
        shape = self.shape() if shape is None else shape
        if dtype.kind != "f":
            return np.asarray(self.rng.integers(-9 * (dtype.kind == "i"), 2 if dtype.kind == "b" else 10, shape), dtype)
        x = np.asarray(self.rng.standard_normal(shape) * 2)
        odd = self.rng.choice([0.0, 0.5, -1.5, 2.5, 1.0] + [np.nan, np.inf, -np.inf] * special, shape)
        return np.where(self.rng.random(shape) < 0.25, odd, x).astype(dtype)

    def part_of(self, shape):
        """A shape that broadcasts to `shape`."""
        return [self.of(n, n, 1) for n in shape[self.of(0, self.int(0, len(shape))) :]]

    def axis(self, rank, index=None):
        axis = self.int(0, rank - 1) if index is None else index
        return axis - rank * self.of(0, self.opset >= 11)

    def axes(self, rank):
        return [self.axis(rank, int(axis)) for axis in self.rng.permutation(rank)[: self.int(1, rank)]]

    def indices(self, length, shape, dtype="int64"):
        return np.asarray(self.rng.integers(-length * (self.opset >= 11), length, shape), dtype)

    def given(self, inputs, **values):
        """Pass each value as an attribute if this version has one of that name, else as an input if it has that."""
        attrs = {name: value for name, value in values.items() if name in self.schema.attributes}
        rest = [values.get(formal.name) for formal in self.schema.inputs[len(inputs) :]]
        return [*inputs, *[np.array(v, np.int64) if isinstance(v, list) else v for v in rest]], attrs


def generates(names):
    def register(generator):
        GENERATORS.update(dict.fromkeys(names.split(), generator))
        return generator

    return register


@generates("Abs Neg Ceil Floor Round Sqrt Reciprocal Exp Log Tanh Not BitwiseNot IsNaN Identity Size NonZero Sign")
@generates("Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Relu Sigmoid Softplus Softsign HardSwish Mish")
def unary(d):
    return [d.tensor(d.shape(low=int(d.op_type == "NonZero")), special=(d.op_type, d.dtype) != ("Sign", "float16"))], {}


@generates("LeakyRelu Elu Selu Celu HardSigmoid ThresholdedRelu Shrink IsInf")
def activation(d):
    numbers = {name: d.maybe(d.of(0.25, 0.5, 2.0)) for name in ("alpha", "beta", "gamma", "bias", "lambd")}
    x = d.tensor(special=d.op_type in ("LeakyRelu", "IsInf"))
    if (d.op_type, d.dtype) == ("Shrink", "float64"):  # ONNX Runtime computes that in float32.
        x = x.round()
    return d.given([abs(x) + 2 if x.dtype.kind == "u" else x], **numbers, detect_negative=d.of(0, 1))


@generates("Add Sub Mul Div Mod Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor")
@generates("BitwiseAnd BitwiseOr BitwiseXor BitShift")
def binary(d):
    shape = d.shape()
    a, b = (d.tensor(d.part_of(shape), special=True) for _ in range(2))
    if d.op_type in ("Div", "Mod") and b.dtype.kind != "f":
        b[b == 0] = 3
    return d.given([a, b], fmod=d.of(1, int(a.dtype.kind == "f")), direction=d.of("LEFT", "RIGHT"))


@generates("Max Min Sum Mean")
def variadic(d):
    shape = d.shape()
    return [d.tensor(d.part_of(shape) if d.opset >= 8 else shape, special=True) for _ in range(d.int(1, 4))], {}


@generates("Pow")
def power(d):
    x = d.tensor()
    y = d.tensor(d.part_of(x.shape), d.dtype_for(1) if d.opset >= 12 else d.dtype)
    if x.dtype.kind != "f":
        return [x, np.asarray(abs(y).round().clip(0, 5))], {}
    return [x, d.of(y, np.array(d.of(2, 3), y.dtype))], {}


@generates("PRelu")
def prelu(d):
    x = d.tensor()
    return [x, d.tensor(d.part_of(x.shape))], {}


@generates("Where")
def where(d):
    shape, dtype = d.shape(), d.dtype_for(1)
    return [d.tensor(d.part_of(shape), kind) for kind in ("bool", dtype, dtype)], {}


@generates("Clip")
def clip(d):
    low, high = (d.maybe(d.tensor([]) if d.opset >= 11 else float(limit)) for limit in (-1, 2))
    return d.given([d.tensor()], min=low, max=high)


@generates("Cast")
def cast(d):
    target = np.dtype(d.of(*DTYPES))
    x = d.tensor(special=target.kind in "fb")
    return [abs(x) if target.kind == "u" and x.dtype.kind == "f" else x], {
        "to": helper.np_dtype_to_tensor_dtype(target)
    }


@generates("ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare")
@generates("ReduceLogSum ReduceLogSumExp")
def reduce(d):
    x = d.tensor(d.shape(empty=False))
    if (
        d.op_type.startswith("ReduceLog") and x.dtype.kind != "f"
    ):  # Opset 28 drops integers, which had no clear meaning.
        x = x.astype("float32")
    if d.op_type == "ReduceLogSum":
        x = abs(x) + 1
    if d.op_type == "ReduceProd":
        x = x.clip(-1, 1)
    axes = d.maybe(d.axes(x.ndim)) if x.ndim else None
    keepdims, noop = d.of(None, 0, 1), d.of(None, 0, 1)
    if OLD_RUNTIME and not np.size(() if axes is None else axes):
        noop = None  # It cannot reduce over no axes.
    return d.given([x], axes=axes, keepdims=keepdims, noop_with_empty_axes=noop)


@generates("ArgMax ArgMin")
def position(d):
    x = d.tensor(d.shape(1, empty=False))
    return d.given([x], axis=d.maybe(d.axis(x.ndim)), keepdims=d.of(None, 0), select_last_index=d.of(0, 1))


@generates("CumSum")
def running(d):
    x = d.tensor(d.shape(1))
    return [x, np.array(d.axis(x.ndim), d.of("int32", "int64"))], {"exclusive": d.of(0, 1), "reverse": d.of(0, 1)}


@generates("TopK")
def top(d):
    x = d.tensor(d.shape(1, empty=False))
    axis = d.axis(x.ndim)
    k = d.int(1, x.shape[axis])
    inputs, attrs = d.given([x], k=k, K=[k], axis=axis, largest=d.of(0, 1))
    return inputs, {**attrs, "outputs": 2}


@generates("Shape")
def shape_of(d):
    return d.given([d.tensor()], start=d.maybe(d.int(-5, 5)), end=d.maybe(d.int(-5, 5)))


@generates("Reshape")
def reshape(d):
    x = d.tensor()
    sizes = [int(n) for n in d.rng.permutation([*x.shape[2:], math.prod(x.shape[:2]), *[1] * d.int(0, 1)])]
    if x.size:
        sizes = [d.of(n, 0) if x.shape[i : i + 1] == (n,) else n for i, n in enumerate(sizes)]
        sizes[-1] = d.of(sizes[-1], -1)
    elif d.opset < 14:
        sizes = list(x.shape)
    return d.given([x], shape=sizes, allowzero=int(not x.size))


@generates("Flatten")
def flatten(d):
    x = d.tensor(d.shape(1))
    return [x], {"axis": d.of(d.axis(x.ndim), x.ndim, None)}


@generates("Squeeze")
def squeeze(d):
    x = d.tensor()
    return d.given([x], axes=[d.axis(x.ndim, i) for i, n in enumerate(x.shape) if n == 1 and d.of(0, 1)] or None)


@generates("Unsqueeze")
def unsqueeze(d):
    rank = d.int(1, 5)
    axes = d.axes(rank)
    return d.given([d.tensor(d.shape(rank - len(axes), rank - len(axes)))], axes=axes)


@generates("Transpose")
def transpose(d):
    x = d.tensor()
    return [x], {"perm": d.maybe(d.rng.permutation(x.ndim).tolist() or None)}


@generates("Expand")
def expand(d):
    shape = d.shape()
    return d.given([d.tensor(d.part_of(shape))], shape=d.part_of(shape))


@generates("Tile")
def tile(d):
    x = d.tensor(d.shape(1))
    return d.given([x], repeats=d.ints(x.ndim, 0, 3))


@generates("Concat")
def concat(d):
    shape = d.shape(1)
    axis = d.int(0, len(shape) - 1)
    parts = [d.tensor([*shape[:axis], d.int(0, 3), *shape[axis + 1 :]]) for _ in range(d.int(1, 3))]
    return parts, {"axis": d.axis(len(shape), axis)}


@generates("Split")
def split(d):
    shape, count = d.shape(1), d.int(1, 3)
    axis, sizes = d.axis(len(shape)), d.maybe(d.ints(count, 0, 3))
    shape[axis] = sum(sizes) if sizes else 3 * count - (d.opset >= 18) * d.of(0, 1)
    inputs, attrs = d.given([d.tensor(shape)], split=sizes, axis=axis, num_outputs=None if sizes else count)
    return inputs, {**attrs, "outputs": count}


@generates("Slice")
def slice_(d):
    x = d.tensor(d.shape(1))
    axes = d.maybe(d.axes(x.ndim))
    count = len(axes) if axes else d.int(1, x.ndim)
    starts, ends = ([d.of(d.int(-8, 8), d.int(-2, 2), 2**62, -(2**63)) for _ in range(count)] for _ in range(2))
    steps = d.maybe([d.of(1, 2, 3, -1, -1, -2, 100) for _ in range(count)])
    return d.given([x], starts=starts, ends=ends, axes=axes, steps=steps)


@generates("Pad")
def pad(d):
    mode = d.of("constant", "constant", "edge", "reflect", "wrap" if d.opset >= 19 else "edge")
    x = d.tensor([n + 3 for n in d.shape(1, 3)])
    axes = d.maybe(d.axes(x.ndim)) if d.opset >= 18 else None
    pads = d.ints(2 * len(axes or x.shape), -1 if mode in ("constant", "edge") else 0, 2)
    return d.given([x], pads=pads, mode=mode, value=d.maybe(1.5), constant_value=d.maybe(d.tensor([])), axes=axes)


@generates("Trilu")
def triangle(d):
    return [d.tensor(d.shape(2)), d.maybe(np.array(d.int(-4, 4)))], {"upper": d.of(None, 0, 1)}


@generates("DepthToSpace SpaceToDepth")
def blocks(d):
    b, (n, c, h, w) = d.int(1, 3), d.ints(4, 1, 3)
    shape = [n, c * b * b, h, w] if d.op_type == "DepthToSpace" else [n, c, h * b, w * b]
    return d.given([d.tensor(shape)], blocksize=b, mode=d.of("DCR", "CRD"))


@generates("Gather")
def gather(d):
    x = d.tensor(d.shape(1, empty=False))
    axis = d.axis(x.ndim)
    return [x, d.indices(x.shape[axis], d.shape(0, 2), d.dtype_for(1))], {"axis": axis}


@generates("GatherElements")
def gather_elements(d):
    x = d.tensor(d.shape(1, empty=False))
    axis, shape = d.axis(x.ndim), [d.int(1, n) for n in x.shape]
    shape[axis] = d.int(0, 8)
    return [x, d.indices(x.shape[axis], shape, d.dtype_for(1))], {"axis": axis}


@generates("GatherND")
def gather_nd(d):
    x = d.tensor(d.shape(1, empty=False))
    batch = d.int(0, x.ndim - 1) if d.opset >= 12 else 0
    shape = [*x.shape[:batch], *d.shape(0, 2)]
    indices = np.stack([d.indices(n, shape) for n in x.shape[batch : d.int(batch + 1, x.ndim)]], -1)
    return d.given([x, indices], batch_dims=batch)


def _reduction(d):
    if d.opset < 16 or d.dtype in ("bool", "float16"):
        return "none"
    return d.of("none", "add", "mul", *["max", "min"] * (d.opset >= 18))


@generates("ScatterElements")
def scatter_elements(d):
    x, reduction = d.tensor(d.shape(1, empty=False)), _reduction(d)
    axis, shape = d.axis(x.ndim), [d.int(1, n) for n in x.shape]
    distinct = d.rng.random(shape).argsort(axis) - d.of(0, x.shape[axis])
    indices = distinct if reduction == "none" else d.indices(x.shape[axis], shape)
    return d.given([x, indices.astype(d.dtype_for(1)), d.tensor(shape)], axis=axis, reduction=reduction)


@generates("ScatterND")
def scatter_nd(d):
    x, reduction = d.tensor(d.shape(1, empty=False)), _reduction(d)
    outer = x.shape[: d.int(1, x.ndim)]
    rows = d.rng.choice(math.prod(outer), d.int(0, math.prod(outer)), replace=reduction != "none")
    indices = np.stack(np.unravel_index(rows, outer), -1) - d.of(0, np.array(outer))
    return d.given([x, indices, d.tensor([len(rows), *x.shape[len(outer) :]])], reduction=reduction)


@generates("Compress")
def compress(d):
    x = d.tensor(d.shape(1))
    axis = d.maybe(d.axis(x.ndim))
    return [x, d.tensor([d.int(0, x.size if axis is None else x.shape[axis])], "bool")], {"axis": axis}


@generates("OneHot")
def one_hot(d):
    indices = d.indices(6, d.shape(1, 3, empty=not OLD_RUNTIME))  # Given no indices, it divides by zero.
    return [indices, np.array(4), d.tensor([2], d.of("float32", "int64"))], {"axis": d.maybe(d.axis(indices.ndim + 1))}


@generates("ReverseSequence")
def reverse_sequence(d):
    x, batch = d.tensor(d.shape(2, empty=False)), d.of(0, 1)
    return [x, np.array(d.ints(x.shape[batch], 1, x.shape[1 - batch]))], {"batch_axis": batch, "time_axis": 1 - batch}


@generates("Unique")
def unique(d):
    x = d.tensor(d.shape(1, 3, empty=False), "bool").astype(d.of("float32", "int64", "int8"))
    return [x], {"axis": d.maybe(d.axis(x.ndim)), "sorted": d.of(0, 1), "outputs": 4}


@generates("Range")
def range_(d):
    return [d.tensor([]), d.tensor([]), np.array(d.of(1, 2, -1, -3.5, 1.25)).astype(d.dtype)], {}


@generates("ConstantOfShape")
def constant_of_shape(d):
    return [np.array(d.shape(), np.int64)], {"value": d.maybe(d.tensor([1], d.of(*DTYPES)))}


@generates("EyeLike")
def eye_like(d):
    return [d.tensor(d.shape(2, 2))], {"k": d.int(-3, 3), "dtype": d.of(None, 1, 7)}


@generates("QuantizeLinear DequantizeLinear")
def quantize(d):
    shape, dtype = d.shape(2, empty=False), d.of("uint8", "int8", "int16" if d.opset >= 21 else "int8")
    axis, block = d.axis(len(shape)), d.of(0, 2) if d.opset >= 21 else 0
    grid = d.of([], [shape[axis]]) if d.opset >= 13 else []
    if block:
        shape[axis] += 2
        grid = list(shape)
        grid[axis] = -(-shape[axis] // block)
    x = d.tensor(shape, "float32") if d.op_type == "QuantizeLinear" else d.array(*shape, dtype=dtype)
    scale = d.of(d.uniform(0.01, 0.2, *grid), np.ones(grid, np.float32))
    return d.given([x, scale, d.maybe(d.tensor(grid, dtype))], axis=axis, block_size=block)


@generates("DynamicQuantizeLinear")
def quantize_dynamically(d):
    return [d.tensor(d.shape(empty=False)) + np.float32(d.of(0, 9, -9))], {"outputs": 3}
