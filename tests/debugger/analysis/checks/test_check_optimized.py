import json

import numpy as np
import onnx
import onnxruntime
import pytest

import opstep
from opstep.analysis.checks import optimized
from opstep.analysis.progress import Progress
from opstep.inspection import Inspector
from tests.programs import nested, parse

X = {"x": np.linspace(-4, 0, 32, dtype=np.float32).reshape(4, 8)}


def gelu():
    return parse("""
        g (float[4, 8] x) => (float[4, 8] y) <float root = {1.4142135}, float one = {1}, float half = {0.5}> {
            [before] a = Softsign(x)
            [stretch] b = Add(a, x)
            [div] c = Div(b, root)
            [erf] d = Erf(c)
            [add] e = Add(d, one)
            [mul] f = Mul(b, e)
            [half] g = Mul(f, half)
            [after] y = Tanh(g)
        }""", opset=17)  # fmt: skip


def approximating():
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
    return options


@pytest.mark.parametrize("form", ["proto", "program", "file", "external data"])
def test_the_optimizer_and_its_ops_are_named(tmp_path, form):
    source = gelu()
    if form == "program":
        source = opstep.load(source)
    elif form != "proto":
        for weight in source.graph.initializer:
            weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight), weight.name))
        onnx.save(source, tmp_path / "m.onnx", save_as_external_data=form != "file", size_threshold=0)
        source = tmp_path / "m.onnx"
    assert opstep.check_optimized(source, X).ok
    result = opstep.check_optimized(source, X, session_options=approximating())
    assert (result.ok, result.optimizer, result.culprit.name) == (False, "GeluApproximation", "erf")
    assert [op.name for op in result.ops] == ["div", "erf", "add", "mul", "half"]
    assert Inspector(result.session).results["check_optimized"].findings == result.findings
    assert json.loads(json.dumps(result.to_dict()))["optimizer"] in repr(result)


def test_marking_every_tensor_would_have_hidden_it():
    model = gelu()
    expected = opstep.run(model, X)["y"]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in "abcdefg")
    marked = onnxruntime.InferenceSession(model.SerializeToString(), approximating()).run(["y"], X)[0]
    np.testing.assert_allclose(marked, expected, atol=1e-6)


def test_the_users_options_are_left_as_they_were(tmp_path):
    options = approximating()
    options.optimized_model_filepath = str(tmp_path / "mine.onnx")
    opstep.check_optimized(gelu(), X, session_options=options)
    assert options.optimized_model_filepath == str(tmp_path / "mine.onnx") and not any(tmp_path.iterdir())
    assert options.graph_optimization_level == onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    assert opstep.check_optimized(gelu(), X, session_options=options).optimizer == "GeluApproximation"


def test_a_level_without_the_fusion_agrees():
    options = approximating()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    assert opstep.check_optimized(gelu(), X, session_options=options).ok


def test_an_optimizer_of_unknown_name_still_gets_its_ops(monkeypatch):
    monkeypatch.setattr(optimized, "OPTIMIZERS", ["ConstantFolding", "ReshapeFusion"])
    result = opstep.check_optimized(gelu(), X, session_options=approximating())
    assert (result.optimizer, result.culprit.name) == (
        None,
        "erf",
    ) and "no optimizer that opstep knows" in result.summary


def test_a_difference_that_no_optimizer_makes():
    model = parse("g (float[4, 8] x) => (float[4, 8] y) { a = Neg(x) [noise] b = RandomNormalLike(a) y = Add(a, b) }")
    result = opstep.check_optimized(model, X)
    assert (result.optimizer, result.culprit.name) == (None, "noise") and "with no optimizer too" in result.summary


def test_control_flow_and_functions():
    assert opstep.check_optimized(*nested()).ok


def test_an_interrupt_keeps_the_verdict(monkeypatch):
    def advance(self, detail):
        raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "advance", advance)
    result = opstep.check_optimized(gelu(), X, session_options=approximating())
    assert result.interrupted and 1e-4 < result.error < 0.1 and result.culprit is None


@pytest.mark.parametrize(
    ("options", "message"),
    [({"session_options": {}}, "SessionOptions"), ({"backend": "numpy"}, "backend"), ({"tolerance": -1}, "tolerance")],
)
def test_bad_arguments(options, message):
    with pytest.raises(opstep.Error, match=message):
        opstep.check_optimized(gelu(), X, **options)


CAST_THEN_SCALE = "m = Cast<to = 1>(x) r = Div(one, two) s = Mul(m, r)"
SCALING = "g (float[4, 8] x) => (float[4, 8] {}) <float one = {{1}}, float two = {{2}}> {{ {} }}"


def loads_without(model, names, options=None):
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, disabled_optimizers=set(names))
    return session.run(None, X)[0]


def test_the_rule_is_named_and_not_the_pass_that_holds_it():
    model = parse(SCALING.format("s", CAST_THEN_SCALE), 17)
    result = opstep.check_optimized(model, X)
    assert result.optimizers == [result.optimizer] == ["DivMulFusion"] and "DivMulFusion" in result.findings[0].advice
    np.testing.assert_allclose(loads_without(model, result.optimizers), X["x"] / 2)


def test_all_the_optimizers_that_must_be_disabled_are_named():
    model = gelu()
    scaling = parse(SCALING.format("s", CAST_THEN_SCALE.replace("one", "unit")).replace("one", "unit"), 17).graph
    model.graph.node.extend(scaling.node)
    model.graph.initializer.extend(scaling.initializer)
    model.graph.output.extend(scaling.output)
    result = opstep.check_optimized(model, X, session_options=approximating())
    assert result.to_dict()["optimizers"] == ["DivMulFusion", "GeluApproximation"]
    expected = opstep.run(model, X)["y"]
    np.testing.assert_allclose(loads_without(model, result.optimizers, approximating()), expected, atol=1e-6)


def test_unequal_integers_never_agree():
    model = gelu()
    ids = parse("g (float[4, 8] y) => (int64[4, 8] ids) <float big = {1e7}, float grain = {1e4}> {"
                " w = Mul(y, grain) v = Add(w, big) ids = Cast<to = 7>(v) }", 17).graph  # fmt: skip
    model.graph.node.extend(ids.node)
    model.graph.initializer.extend(ids.initializer)
    model.graph.output[0].CopyFrom(ids.output[0])
    assert not opstep.check_optimized(model, X, session_options=approximating()).ok


@pytest.mark.parametrize(
    ("body", "x"),
    [
        ("s = Mul(x, x) r = Sqrt(s) y = Div(x, r)", [300, 400]),
        ("t = Tanh(x) a = Add(t, x) y = Sub(a, x)", [3000, 4000]),
        ("s = Mul(x, x) r = Sqrt(s) e = Exp(x) i = IsInf(e) y = Where(i, r, x)", [300, 400]),
    ],
    ids=["an overflow", "a rounding", "only some ops are widened"],
)
def test_a_chain_of_float16_ops_is_explained_and_no_op_is_blamed(body, x):
    result = opstep.check_optimized(parse(f"g (float16[2] x) => (float16[2] y) {{ {body} }}"), [np.float16(x)])
    assert (result.ok, result.suspects, result.optimizers) == (False, [], [])
    assert [finding.severity for finding in result.findings] == ["warning"]
    assert "keeps float32 between float16 ops" in result.findings[0].message
