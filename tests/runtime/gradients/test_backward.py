from dataclasses import replace

import numpy as np
import pytest
import torch

import opstep
from tests.backends import BACKENDS
from tests.programs import parse_model

X = np.float32([[1, -2, 3, 0.5], [0, 4, -1, 2]])


def started(dtype="float32"):
    b = opstep.Builder()
    return b, b.feed("x", dtype, [2, 4])


def gradient(b, y, feed=X, **options):
    s = opstep.debug(opstep.append_backward(b.build(), y, "x"), {"x": feed}, **options)
    assert s.cont().reason == "done"
    return s.outputs["x@GRAD"]


def parsed(graph):
    return parse_model(f'<ir_version: 8, opset_import: ["": 13, "my": 1]> {graph}')


def test_split_gives_a_concat_with_zeros_and_concat_a_split():
    b, x = started()
    left, _, right = b.split(x, sections=[1, -1, 1], axis=1, name="cut")
    with b.name_scope("head"):
        b.fetch(b.op("Concat", right, left, axis=0, name="join") * np.float32([[1], [2], [3], [4]]), "loss")
    forward = b.build()
    program = opstep.append_backward(forward, loss="loss", wrt=["x"])
    assert program.ops[:3] == forward.ops
    assert [(op.type, op.forward, op.outputs[0], op.attrs.get("axis"), op.module) for op in program.ops[3:]] == [
        ("Expand", "head/Mul", "loss@GRAD", None, ("backward", "head")),
        ("Mul", "head/Mul", "head/join@GRAD", None, ("backward", "head")),
        ("Split", "head/join", "cut:2@GRAD", 0, ("backward", "head")),
        ("Expand", "cut", "cut@GRAD/Expand:0", None, ("backward", "cut@GRAD")),
        ("Concat", "cut", "x@GRAD", 1, ("backward", "cut@GRAD")),
    ]
    assert all(op.source == program.op(op.forward).source for op in program.ops[3:])
    assert [f"{v.name} {v}" for v in program.fetches] == ["loss float32[4,1]", "x@GRAD float32[2,4]"]
    assert opstep.run(program, {"x": X})["x@GRAD"].tolist() == [[3, 0, 0, 1], [4, 0, 0, 2]]


def test_a_nan_is_watched_for_and_mended_like_any_other():
    b, x = started()
    b.fetch(b.op("Sqrt", x * x, name="root"), "loss")
    s = opstep.debug(opstep.append_backward(b.build(), "loss", "x"), {"x": X})
    s.watch("inf")
    stop = s.cont()
    assert (stop.reason, stop.op.forward, stop.op.outputs) == ("watch", "root", ("Mul:0@GRAD",))
    s.set("Mul:0@GRAD", 0, index=(1, 0))
    s.cont()
    np.testing.assert_allclose(s.outputs["x@GRAD"], np.sign(X), rtol=1e-6)


def test_by_weights_and_by_values_on_the_way():
    b, x = started()
    w = b.parameter("w", X[0])
    hidden = (x * w).named("hidden")
    b.op("Det", x @ X.T)  # It has no rule, but is not on the way.
    loss = hidden * hidden + hidden
    outputs = opstep.run(opstep.append_backward(b.build(), loss, [w, hidden, "w", loss]), {"x": X})
    assert list(outputs) == ["w@GRAD", "hidden@GRAD", "Add:0@GRAD"]
    np.testing.assert_array_equal(outputs["hidden@GRAD"], 2 * X * X[0] + 1)
    np.testing.assert_array_equal(outputs["w@GRAD"], (X * (2 * X * X[0] + 1)).sum(0))


def test_by_both_sides_of_a_step_function():
    b, x = started()
    rounded = b.op("Round", x, name="rounded")
    loss = x * rounded
    outputs = opstep.run(opstep.append_backward(b.build(), loss, [x, rounded]), {"x": X})
    np.testing.assert_array_equal(list(outputs.values()), [X.round(), X])


@pytest.mark.parametrize("flat", [lambda b, x: b.op("Round", x), lambda b, x: b.op("CastLike", X, -x)])
def test_no_flow_gives_zeros_and_a_note(flat):
    b, x = started()
    b.fetch(flat(b, x), "loss")
    program = opstep.append_backward(b.build(), "loss", "x")
    assert program.notes == ('No gradient flows from "loss" to "x", which gets zeros.',)
    np.testing.assert_array_equal(opstep.run(program, {"x": X})["x@GRAD"], 0 * X, strict=True)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda b, x: b.op("Relu", x), torch.relu),
        (lambda b, x: abs(x), abs),
        (lambda b, x: b.op("LeakyRelu", x), torch.nn.functional.leaky_relu),
        (lambda b, x: b.op("Clip", x, 0, 1), lambda x: x.clamp(0, 1)),
        (lambda b, x: b.op("Max", x, 1), lambda x: x.maximum(torch.ones(()))),
        (lambda b, x: b.op("ReduceMax", x, [1]), lambda x: x.amax(1)),
        (lambda b, x: b.op("ReduceProd", x, [1]), lambda x: x.prod(1)),
        (lambda b, x: b.op("ReduceL2", x, [0]), lambda x: x.norm(dim=0)),
        (lambda b, x: x**0, lambda x: x**0),
        (lambda b, x: x**x, lambda x: x**x),
        (lambda b, x: b.op("Sqrt", x), torch.sqrt),
    ],
)
def test_zeros_and_ties_as_torch_has_them(ours, theirs):
    data = np.float32([[0, 0, 1, 1], [0, 2, 1, 3]])
    b, x = started()
    leaf = torch.tensor(data, requires_grad=True)
    theirs(leaf).sum().backward()
    np.testing.assert_allclose(gradient(b, ours(b, x), data), leaf.grad, rtol=1e-6)


def test_dropout_in_training_uses_its_own_mask():
    b, x = started()
    y, _ = b.op("Dropout", x + 10, 0.75, True, outputs=2)
    b.fetch(y, "y")
    outputs = opstep.run(opstep.append_backward(b.build(), "y", "x"), {"x": X})
    assert set(outputs["x@GRAD"].flat) == {0, 4}
    np.testing.assert_allclose(outputs["x@GRAD"], outputs["y"] / (X + 10))


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
@pytest.mark.parametrize("shape", [[300, 400], [None, None]], ids=str)
def test_float16_does_not_overflow_on_the_way(shape, backend):
    b = opstep.Builder()
    x, ramp = b.feed("x", "float16", shape), np.linspace(-1, 1, 400)
    y = b.op("ReduceMean", x) * 60000 + b.op("ReduceSum", b.op("LayerNormalization", x * 1000, ramp.astype("float16")))
    data = np.random.default_rng(0).standard_normal((300, 400)).astype(np.float16)
    leaf = torch.tensor(data, dtype=torch.float64, requires_grad=True)
    (leaf.mean() * 60000 + torch.layer_norm(leaf * 1000, [400], torch.tensor(ramp)).sum()).backward()
    np.testing.assert_allclose(gradient(b, y, data, backend=backend), leaf.grad, atol=0.01)


def test_what_a_file_declares_is_not_believed():
    model = parsed("""g (float[n, 4] x, float[n, 4] z) => (float[n, 4] y) <float[2, 4] t> {
        y = Mul(t, z)
        t = Neg(x)
    }""")
    with pytest.warns(UserWarning, match='"n"'):
        outputs = opstep.run(opstep.append_backward(model, "y", ["x", "z"]), {"x": X[:1], "z": X})
    np.testing.assert_array_equal(outputs["x@GRAD"], -X.sum(0, keepdims=True), strict=True)
    np.testing.assert_array_equal(outputs["z@GRAD"], -X[[0, 0]], strict=True)


def test_a_sessions_program_has_feed_and_fetch_ops_already():
    b, x = started()
    b.fetch(x * x, "y")
    program = opstep.append_backward(opstep.debug(b.build(), {"x": X}).program, "y", "x")
    np.testing.assert_array_equal(opstep.run(program, {"x": X})["x@GRAD"], 2 * X)


def through_a_channel(b, x):
    channel = b.channel(("float32", "bool"))
    with b.go():
        b.send(channel, (x, True))
    return x + b.recv(channel, name="take")[0][0]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda b, x: b.op("Det", b.op("LpNormalization", x) @ X.T), 'LpNormalization "LpNormalization"; Det "Det"'),
        (lambda b, x: x + b.cond(True, lambda: -x, lambda: X), 'If "If"'),
        (
            lambda b, x: x + b.op("DequantizeLinear", b.op("Flatten", b.op("QuantizeLinear", x, 0.1)), 0.1),
            "; Dequantize",
        ),
        (lambda b, x: b.op("Resize", x, None, [1, 2], mode="linear"), 'only the mode "nearest"'),
        (lambda b, x: b.op("LayerNormalization", x, X[0], outputs=2)[1], "only its first output"),
        (lambda b, x: b.op("Pad", X, [1] * 4, b.op("ReduceSum", x, keepdims=0)), 'its input "ReduceSum:0"'),
        (lambda b, x: b.op("Dropout", x, 0.5, True), "its mask"),
        (lambda b, x: b.op("Tanh", x, domain="my"), "my.Tanh"),
        (through_a_channel, 'recv "take"'),
        (lambda b, x: x > 0, r'floats have gradients, and "Greater:0" is bool\[2,4\]'),
        (lambda b, x: x, "result of an op"),
    ],
)
def test_what_cannot_be_differentiated_is_named(build, message):
    b, x = started()
    loss = build(b, x)
    with pytest.raises(opstep.Error, match=message):
        opstep.append_backward(b.build(), loss, "x")


def test_bad_arguments_and_odd_programs():
    b, x = started()
    b.fetch(-b.op("Tanh", x), "loss")
    program = b.build()
    tanh, negate = program.ops

    def with_ops(*ops):
        return replace(program, block=replace(program.block, ops=ops))

    for source, loss, wrt, message in [
        (program, "los", "x", 'Did you mean "loss"'),
        (program, "loss", [], "at least one"),
        (program, "loss", None, "names of variables"),
        (opstep.append_backward(program, "loss", "x"), "loss", "x", 'already has a variable "loss@GRAD"'),
        (with_ops(tanh, replace(tanh, name="twin"), negate), "loss", "x", "written more than once"),
        (with_ops(replace(tanh, attrs={"odd": 1}), negate), "loss", "x", "Tanh.*odd"),
    ]:
        with pytest.raises(opstep.Error, match=message):
            opstep.append_backward(source, loss, wrt)


def test_a_saved_backward_pass_keeps_its_pairs(tmp_path):
    b, x = started()
    b.fetch(b.split(x, 2, axis=1)[0] ** 2, "loss")
    program = opstep.append_backward(b.build(), "loss", "x")
    program.save(tmp_path / "backward.opstep")
    loaded = opstep.load(tmp_path / "backward.opstep")
    assert [(op.forward, op.module, op.source) for op in loaded.ops] == [
        (op.forward, op.module, op.source) for op in program.ops
    ]
    np.testing.assert_array_equal(opstep.run(loaded, {"x": X})["x@GRAD"], 2 * X * [1, 1, 0, 0])
