import inspect

import numpy as np
import onnx
import onnxruntime
import pytest

import opstep
from opstep.runtime.dialects.onnx.writer import write_model
from tests.backends import BACKENDS

RNG = np.random.default_rng(0)
X = RNG.standard_normal((4, 6)).astype(np.float32)


def started(opset=21):
    b = opstep.Builder(opset)
    return b, b.feed("x", "float32", ["n", 6])


def checked_run(b, feed, backend="numpy"):
    """The outputs, once ONNX Runtime agrees with them and they fit the types that the builder inferred."""
    program = b.build()
    outputs = opstep.run(program, feed, backend=backend)
    model = write_model(program.block)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    for variable, ours, theirs in zip(program.fetches, outputs.values(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6, strict=True)
        if variable.kind == "tensor":
            assert variable.dtype == ours.dtype
            for declared, size in zip(variable.shape or ours.shape, ours.shape, strict=True):
                assert declared == size or not isinstance(declared, int)
    return outputs


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
def test_a_small_network(backend):
    b, x = started()
    w, bias = RNG.standard_normal((6, 3)).astype(np.float32), [0.5, 0, -1]
    with b.name_scope("dense"):
        hidden = b.op("LeakyRelu", x @ b.parameter("w", w) + b.parameter("bias", bias), alpha=0.25, name="hidden")
    assert (hidden.name, hidden.dtype, hidden.shape) == ("dense/hidden", np.float32, ("n", 3))
    b.fetch(b.op("Softmax", hidden, axis=1), "y")
    scores = np.exp(np.maximum(X @ w + bias, (X @ w + bias) / 4))
    np.testing.assert_allclose(checked_run(b, {"x": X}, backend)["y"], scores / scores.sum(1)[:, None], rtol=1e-5)
    program = b.build()
    onnx.checker.check_model(write_model(program.block), full_check=True)
    assert [(op.name, op.module) for op in program.ops] == [
        ("dense/MatMul", ("dense",)),
        ("dense/Add", ("dense",)),
        ("dense/hidden", ("dense",)),
        ("Softmax", ()),
    ]
    assert list(program.block.weights) == ["dense/w", "dense/bias"]


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: 1 - x / 3 + 2 * -x,
        lambda x: 2 / (abs(x) + 1) ** 0.5 - 2**x,
        lambda x: X[0] * x - X,
        lambda x: X.T[:2] @ x @ X.T,
        lambda x: (x > 0) & ~(x >= 1) | (x <= -1) ^ (x < -0.5),
        lambda x: (x == X[0]) | (0 > x) & (x != X[1]),  # noqa: SIM300
    ],
)
def test_operators_mean_what_they_do_in_numpy(formula):
    b, x = started()
    b.fetch(formula(x), "y")
    np.testing.assert_allclose(checked_run(b, {"x": X})["y"], formula(X), rtol=1e-5, atol=1e-6, strict=True)


def test_literals_take_the_dtype_that_the_op_needs():
    b = opstep.Builder()
    half, count = b.feed("half", "float16", [2, 3]), b.feed("count", np.int32, [])
    assert (half * 2).dtype == np.float16
    assert (7 % count).dtype == np.int32
    assert b.op("Reshape", half, [3, -1]).shape == (3, 2)
    assert b.op("Clip", half, None, 1).dtype == np.float16
    assert b.op("Cast", half, to="int8").dtype == np.int8
    assert b.op("ConstantOfShape", [2, 2], value=7).dtype == np.int64
    assert b.op("Constant", value_floats=[1, 2]).dtype == np.float32
    assert [part.shape for part in b.op("TopK", half, [2])] == [(2, 2), (2, 2)]
    assert [part.shape for part in b.op("Split", half, [1, 2], axis=1)] == [(2, 1), (2, 2)]
    assert [part.dtype for part in b.op("Dropout", half, outputs=2)] == [np.float16, np.bool_]
    assert b.op("Binarizer", b.constant([1.0]), domain="ai.onnx.ml").shape == (1,)


def test_open_sizes_are_not_taken_for_equal():
    b, x = started()
    first, second = b.op("NonZero", x), b.op("NonZero", -x)
    assert first.shape == second.shape == (2, None)


def test_each_op_remembers_its_line():
    b, x = started()
    line = inspect.currentframe().f_lineno
    b.fetch(b.op("Tanh", x * 2))
    b.split(x, 2, axis=1)
    sources = [(op.source.file, op.source.line - line, op.source.code) for op in b.build().ops]
    assert sources == [(__file__, 1, 'b.fetch(b.op("Tanh", x * 2))')] * 2 + [(__file__, 2, "b.split(x, 2, axis=1)")]


def leaked(b, x):
    inside = []
    b.cond(True, lambda: inside.append(-x))
    return inside[0]


MISTAKES = [
    (lambda b, x: x @ np.ones((5, 2), np.float32), r'MatMul: Incompatible.* "x" float32\[n,6\], .* float32\[5,2\]'),
    (lambda b, x: x + np.ones(6), r"Add: .*float32\[n,6\], .*float64\[6\]"),
    (lambda b, x: x + [1, 2], "Add: Incompatible dimensions"),  # noqa: RUF005
    (lambda b, x: x + None, "None"),
    (lambda b, x: x + "a", "cannot be float32"),
    (lambda b, x: b.op("Reshape", x, [1.5]), "cannot be int64"),
    (lambda b, x: b.op("Reshape", X, [5, 5]), r"24 elements do not fill the shape \[5, 5\]"),
    (lambda b, x: b.op("Conv", X[None], X[:, :3, None]), "Conv: .*channel"),
    (lambda b, x: b.op("Tan h", x), 'no op "Tan h". Did you mean "Tanh"'),
    (lambda b, x: b.op("Softmax", x, axes=1), 'no attribute "axes". Did you mean "axis"'),
    (lambda b, x: b.op("ReduceSum", x, axes=[1]), "it is an input"),
    (lambda b, x: b.op("Softmax", x, axis=2), "axis"),
    (lambda b, x: b.op("Softmax", x, axis="last"), "Softmax: .*type"),
    (lambda b, x: b.op("Softmax", x, axis=[]), "takes one value"),
    (lambda b, x: b.op("Softmax", x, axis=x), "must be a number"),
    (lambda b, x: b.op("Concat", x, x), "'axis' is missing"),
    (lambda b, x: b.op("Concat", [x, x], axis=0), "a list of them"),
    (lambda b, x: b.op("Tanh", x, x), "input size 2"),
    (lambda b, x: b.op("Tanh", None), "Tanh: "),
    (lambda b, x: b.op("Tanh", x, outputs=2), "output size 2"),
    (lambda b, x: b.op("Not", x), "unsupported type"),
    (lambda b, x: b.op("Tanh", x, name="x"), 'already a variable named "x"'),
    (lambda b, x: b.feed("y", "flaot32"), 'Did you mean "float32"'),
    (lambda b, x: b.feed("y", "float32", 3), "A shape is a list"),
    (lambda b, x: b.feed("", "float32"), "not empty"),
    (lambda b, x: b.parameter("w", [[1], [2, 3]]), "rectangular"),
    (lambda b, x: b.constant(-1, "uint64"), "no sign"),
    (lambda b, x: b.fetch(started()[1]), "another Builder"),
    (lambda b, x: bool(x), "Use cond or while_loop"),
    (lambda b, x: b.cond(x, lambda: x, lambda: x), r"must be a single bool, but \"x\" is float32\[n,6\]"),
    (lambda b, x: b.cond(True, x, lambda: x), "must be a function"),
    (lambda b, x: b.cond(True, lambda: x, lambda: (x, x)), "as many values, got 1 and 2"),
    (lambda b, x: b.cond(True, lambda: x, lambda: x > 0), "same types, got float32.* and bool"),
    (lambda b, x: b.cond(True, lambda: b.fetch(x)), "main block"),
    (lambda b, x: b.cond(True, lambda: leaked(b, x)), "exists only inside"),
    (lambda b, x: b.while_loop(lambda v: True, lambda v: v > 0, [x]), "must keep its type"),
    (lambda b, x: b.while_loop(lambda v: True, lambda v: (v, v), [x]), "must return as many"),
    (lambda b, x: b.split(x, 2, [3, 3], 1), "not both"),
    (lambda b, x: b.split(x), "neither"),
    (lambda b, x: b.split(x, 4, axis=1), 'no 4 equal parts of axis 1 of "x", of size 6'),
    (lambda b, x: b.split(x, 0, axis=1), "at least 1"),
    (lambda b, x: b.split(x, [2, 4], axis=1), "num must be a whole number"),
    (lambda b, x: b.split(x, sections=2, axis=1), "give num"),
    (lambda b, x: b.split(x, sections=[2, 3], axis=1), r"\[2, 3\] add up to 5, .* of size 6"),
    (lambda b, x: b.split(x, sections=[7, -1], axis=1), "add up to 7"),
    (lambda b, x: b.split(x, sections=[-1, -1], axis=1), "one -1"),
    (lambda b, x: b.split(x, 2, axis=-3), "no axis -3"),
]
if onnx.defs.has("Attention"):  # The oldest supported onnx has no op that is newer than the Builder's opset.
    MISTAKES.append((lambda b, x: b.op("Attention", x, x, x), r"Opset 21 has no Attention. Use Builder\(opset=23\)"))


@pytest.mark.parametrize(("mistake", "message"), MISTAKES, ids=[message[:30] for _, message in MISTAKES])
def test_a_mistake_raises_at_once_and_leaves_nothing(mistake, message):
    b, x = started()
    with pytest.raises(opstep.Error, match=message):
        mistake(b, x)
    b.fetch(b.op("Tanh", x + 1))
    program = b.build()
    assert [op.name for op in program.ops] == ["Add", "Tanh"]
    assert list(program.block.variables) == ["x", "constant", "Add:0", "Tanh:0"]


def test_what_a_failed_call_made_is_not_taken_for_its_successor():
    b, x = started()
    made = []
    with pytest.raises(opstep.Error, match="as many values"):
        b.cond(True, lambda: made.append(b.parameter("w", 1.0)), lambda: x)
    b.parameter("w", 2.0)
    with pytest.raises(opstep.Error, match="a call that failed"):
        b.fetch(x * made[0])


def test_fetching_renames_only_what_has_no_name_yet():
    b, x = started()
    doubled = (x * 2).named("doubled")
    total = doubled + x
    for value, name in [(total, "total"), (total, "again"), (doubled, None), (x, "copy"), (x, None)]:
        b.fetch(value, name)
    with pytest.raises(opstep.Error, match="fetched already"):
        b.fetch(x)
    assert [op.type for op in b.build().ops] == ["Mul", "Add", "Identity", "Identity"]
    outputs = checked_run(b, {"x": X})
    assert list(outputs) == ["total", "again", "doubled", "copy", "x"]
    np.testing.assert_array_equal(outputs["again"], X * 2 + X)


def test_a_built_program_does_not_change():
    b, x = started()
    weight = np.ones(6, np.float32)
    y = x * b.parameter("w", weight)
    first = b.build()
    weight[:] = 5
    b.fetch(y, "y")
    assert (first.ops[0].outputs, first.fetches) == (("Mul:0",), ())
    np.testing.assert_array_equal(opstep.run(b.build(), {"x": X})["y"], X)


@pytest.mark.parametrize("opset", [11, 13, 21])
@pytest.mark.parametrize("shape", [[4, 6], ["n", "m"], None], ids=str)
@pytest.mark.parametrize(
    ("how", "edges"),
    [
        ({"num": 2}, 2),
        ({"num": 6, "axis": -1}, 6),
        ({"num": 1}, 1),
        ({"sections": [1, 0, 3]}, [1, 1]),
        ({"sections": [2, -1, 1], "axis": 1}, [2, 5]),
        ({"sections": [-1, 4], "axis": -2}, [0]),
    ],
    ids=str,
)
def test_split(opset, shape, how, edges):
    b = opstep.Builder(opset)
    x = b.feed("x", "float32", shape)
    if opset < 13 and shape != [4, 6] and -1 in how.get("sections", ()):
        with pytest.raises(opstep.Error, match="needs opset 13"):
            b.split(x, **how)
        return
    for part in b.split(x, **how):
        b.fetch(part)
    for ours, expected in zip(checked_run(b, {"x": X}).values(), np.split(X, edges, how.get("axis", 0)), strict=True):
        np.testing.assert_array_equal(ours, expected, strict=True)


@pytest.mark.parametrize(("how", "message"), [({"num": 3}, "add up to 4"), ({"sections": [5, -1]}, "negative")])
def test_a_split_that_fails_only_at_run_time(how, message):
    b, x = started()
    b.fetch(b.split(x, **how)[0])
    with pytest.raises(opstep.Error, match=f"Split.*{message}"):
        opstep.run(b.build(), {"x": X})


@pytest.mark.parametrize("sign", [1, -1])
def test_cond(sign):
    b, x = started()
    y, count = b.cond(b.op("ReduceMin", x, keepdims=0) > 0, lambda: (x, 1), lambda: (b.op("Concat", x, -x, axis=1), 2))
    assert (y.shape, count.shape) == (("n", None), ())
    b.fetch(y, "y")
    b.fetch(count, "count")
    data = sign * abs(X)
    np.testing.assert_array_equal(checked_run(b, {"x": data})["y"], data if sign > 0 else np.hstack([data, -data]))


@pytest.mark.parametrize(("start", "limit", "steps"), [(27, None, 111), (1, None, 0), (27, 5, 5)])
def test_a_loop_with_a_branch_inside(start, limit, steps):
    b = opstep.Builder()

    def collatz(n, count):
        return b.cond(n % 2 == 0, lambda: n / 2, lambda: 3 * n + 1), count + 1

    initial = [b.feed("n", "int64", []), 0]
    b.fetch(b.while_loop(lambda n, count: n != 1, collatz, initial, max_iterations=limit)[1], "steps")
    assert checked_run(b, {"n": np.array(start)})["steps"] == steps


def test_a_loop_whose_value_grows():
    b, x = started()

    def grow(v):
        return b.op("Concat", v, v * b.parameter("scale", 2.0), axis=1, name="grown")

    y = b.while_loop(lambda v: b.op("Size", v, name="size") < 90, grow, x)
    assert y.shape == ("n", None)
    b.fetch(y, "y")
    np.testing.assert_array_equal(checked_run(b, {"x": X})["y"], np.hstack([X, 2 * X, 2 * X, 4 * X]))


def test_other_ops_with_blocks():
    b, x = started()
    zero = np.zeros(6, np.float32)
    _, sums = b.op("Scan", zero, x, num_scan_inputs=1, body=lambda total, row: (total + row,) * 2)
    assert sums.shape == ("n", 6)
    b.fetch(sums, "sums")
    b.fetch(b.op("Loop", 3, None, body=lambda i, going: (going, i * i)), "squares")
    b.fetch(b.op("SequenceMap", b.op("SequenceConstruct", x, -x), body=abs), "both")
    outputs = checked_run(b, {"x": X})
    np.testing.assert_allclose(outputs["sums"], X.cumsum(0), rtol=1e-6)
    assert outputs["squares"].tolist() == [0, 1, 4]
    np.testing.assert_array_equal(outputs["both"], [abs(X)] * 2)


def test_an_op_of_ones_own():
    opstep.kernel("Shift", domain="test.builder")(lambda x, *, by: x + by[0])
    b, x = started()
    b.fetch(b.op("Neg", b.op("Shift", x, by=[2, 0], domain="test.builder")), "y")
    np.testing.assert_array_equal(opstep.run(b.build(), {"x": X})["y"], -(X + 2))
