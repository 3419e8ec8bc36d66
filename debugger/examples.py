"""Small models to try the debugger on, with no download. Each function returns a model and a feed for it."""

import re
from typing import Any

import numpy as np
import onnx
import onnx.parser

from opstep.runtime.errors import UsageError, listed

__all__ = ["newton", "shapes"]

_SHAPES = """
<ir_version: 10, opset_import: ["": 21]>
shapes (float[batch, 1, 48, 48] image) => (float[batch, 3] scores) {
    ["/edges/Conv"] gradients = Conv<pads = [1, 1, 1, 1]>(image, edge_filters)
    ["/edges/Abs"] edges = Abs(gradients)
    ["/edges/AveragePool"] patches = AveragePool<kernel_shape = [6, 6], strides = [6, 6]>(edges)
    ["/tokens/Reshape"] columns = Reshape(patches, token_shape)
    ["/tokens/Transpose"] tokens = Transpose<perm = [0, 2, 1]>(columns)
    ["/attention/scores/MatMul"] likeness = MatMul(tokens, columns)
    ["/attention/scores/Mul"] sharpened = Mul(likeness, sharpness)
    ["/attention/Softmax"] attention = Softmax<axis = -1>(sharpened)
    ["/attention/MatMul"] context = MatMul(attention, tokens)
    ["/attention/ReduceSum"] strength = ReduceSum(tokens, last_axis)
    ["/attention/Mul"] weighted = Mul(context, strength)
    ["/head/ReduceSum"] pooled = ReduceSum<keepdims = 0>(weighted, token_axis)
    ["/head/norm/ReduceL2"] length = ReduceL2(pooled, last_axis)
    ["/head/norm/Div"] direction = Div(pooled, length)
    ["/head/Gemm"] logits = Gemm<transB = 1>(direction, prototypes, offsets)
    ["/head/Softmax"] scores = Softmax<axis = -1>(logits)
}
"""

_NEWTON = """
<ir_version: 10, opset_import: ["": 21]>
newton (float[n] x) => (float[n] root, float[iterations] errors)
<int64 limit = {50}, bool start = {1}, float half = {0.5}, float tolerance = {0.0001}> {
    ["first_guess"] first = Mul(x, half)
    ["refine"] root, errors = Loop<body = body (int64 i, bool going, float[n] guess)
            => (bool again, float[n] better, float error) {
        ["divide"] quotient = Div(x, guess)
        ["add"] total = Add(guess, quotient)
        ["halve"] better = Mul(total, half)
        ["change"] change = Sub(better, guess)
        ["size"] size = Abs(change)
        ["worst"] error = ReduceMax<keepdims = 0>(size)
        ["test"] again = Greater(error, tolerance)
    }>(limit, start, first)
}
"""


def shapes(shape: str = "circle") -> tuple[onnx.ModelProto, dict[str, Any]]:
    """A network that scores a picture as a circle, a square or a diamond, from its edges and one attention layer.

    `shape` is what to draw: one of those three, or "nothing", which makes the network divide by zero.
    """
    y, x = np.abs(np.mgrid[-23.5:24, -23.5:24])
    distances = {"circle": np.hypot(x, y), "square": np.maximum(x, y), "diamond": (x + y) * 0.8, "nothing": x + 99}
    if shape not in distances:
        raise UsageError(f"shape must be one of {listed(distances)}, not {shape!r}.")
    image = np.clip((16 - distances[shape]) / 2, 0, 1)

    across, slanted = np.array([[1, 2, 1], [0, 0, 0], [-1, -2, -1]]), np.array([[2, 1, 0], [1, 0, -1], [0, -1, -2]])
    filters = np.array([across, across.T, slanted, slanted[::-1]])[:, None] / 4
    # Each class is a stretch of one scale: what the level and upright filters find, less what the slanted ones do.
    upright = np.array([1, 1, -1, -1])
    weights = {
        "edge_filters": np.float32(filters),
        "token_shape": np.array([0, 4, 64]),
        "sharpness": np.float32(40),
        "last_axis": np.array([-1]),
        "token_axis": np.array([1]),
        "prototypes": np.float32(np.outer([0, -100, 20], upright)),
        "offsets": np.array([0, -28, 0], np.float32),
    }
    model = _parsed(_SHAPES)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items())
    return model, {"image": image[None, None].astype(np.float32)}


def newton() -> tuple[onnx.ModelProto, dict[str, Any]]:
    """Square roots by Newton's method, in a Loop that runs until they settle. An input of 0 gives NaN."""
    return _parsed(_NEWTON), {"x": np.array([2, 9, 100, 12345], np.float32)}


def _parsed(text: str) -> onnx.ModelProto:
    """The oldest supported onnx cannot parse an op's name, so each is set afterwards, by the op's first output."""
    label = re.compile(r'\["(.+?)"\] (\w+)')
    names = {output: name for name, output in label.findall(text)}
    model = onnx.parser.parse_model(label.sub(r"\2", text))
    nodes = list(model.graph.node)
    for node in nodes:
        node.name = names[node.output[0]]
        nodes += [inner for attribute in node.attribute for inner in attribute.g.node]
    return model
