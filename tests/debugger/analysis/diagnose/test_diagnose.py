"""`diagnose` and `explain`, on small models."""

import json
import re

import numpy as np
import pytest

import opstep
from opstep.cli import main
from opstep.inspection import Inspector
from tests.backends import BACKENDS
from tests.programs import nested, parse

F32 = np.float32
CONSTANTS = """float zero = {0}, float one = {1}, float big = {1e38}, float ninf = {-inf}, float low = {-3.4e38},
    float[2] broken = {1, nan}, float[2] causal = {0, -inf}, int64[1] last = {-1}"""


def model_of(body, signature="(float[n] x) => (float[n] y)", constants=CONSTANTS, opset=21):
    return parse(f"g {signature} <{constants}> {{ {body} }}", opset)


def verdict(result):
    first = result.findings[0] if result.findings else None
    return result.culprit and result.culprit.name, first and first.severity, first and first.kind


HARMLESS = None, "note", "harmless"
NORM = "[square] s = Mul(x, x) [mean] m = ReduceMean(s) [root] r = Sqrt(m) [divide] y = Div(x, r)"
SIGMOID = "n = Neg(x) [exp] e = Exp(n) d = Add(e, one) y = Div(one, d)"
CASES = {
    "healthy": (NORM, [1, 2], "float16", (None, None, None)),
    "quiet zero": (NORM, [300, 2], "float16", ("square", "fault", "overflow")),
    "quiet zero in float32": (NORM, [3e20, 2], None, ("square", "fault", "overflow")),
    "quiet zero inside one op": ("[norm] y = LpNormalization(x)", [3e20, 2], None, ("norm", "fault", "overflow")),
    "forecast": (NORM, [300, 2], None, (None, "warning", "forecast")),
    "zero by zero": (NORM, [0, 0], None, ("divide", "fault", "nan")),
    "fed NaN": (NORM, [1, np.nan], None, ("feed:x", "fault", "feed")),
    "feed too large": ("y = Neg(x)", [1, 1e5], "float16", ("feed:x", "fault", "overflow")),
    "saturated sigmoid": (SIGMOID, [-12, 1], "float16", HARMLESS),
    "saturated tanh": ("s = Mul(x, x) c = Mul(s, x) y = Tanh(c)", [-50, 1], "float16", HARMLESS),
    "clipped overflow": ("s = Mul(x, x) y = Clip(s, zero, one)", [300, 1], "float16", HARMLESS),
    "overflow, then NaN": (
        "[exp] e = Exp(x) t = ReduceSum(e) y = Div(e, t)",
        [100, 1],
        None,
        ("exp", "fault", "overflow"),
    ),
    "overflow of both logits": (
        "[square] s = Mul(x, x) y = Softmax(s)",
        [300, 1],
        "float16",
        ("square", "fault", "overflow"),
    ),
    "overflow decides a tie": (
        "[square] s = Mul(x, x) i = ArgMax(s) y = Gather(x, i)",
        [300, 400],
        "float16",
        ("square", "fault", "overflow"),
    ),
    "hidden overflow, then discarded": (
        "s = Mul(x, x) r = Sqrt(s) q = Div(x, r) c = Less(x, one) y = Where(c, q, x)",
        [300, 0.5],
        "float16",
        HARMLESS,
    ),
    "pole": ("[log] y = Log(x)", [0, 1], None, ("log", "fault", "inf")),
    "pole that becomes zeros": (
        "[pole] r = Reciprocal(x) t = ReduceSum(r) y = Div(x, t)",
        [0, 1],
        None,
        ("pole", "fault", "inf"),
    ),
    "pole that becomes a limit": ("r = Reciprocal(x) y = Reciprocal(r)", [0, 1], None, (None, "warning", "inf")),
    "pole as a mask": ("m = Log(x) y = Softmax(m)", [0, 1], None, HARMLESS),
    "stored mask": ("m = Add(x, causal) y = Softmax(m)", [1, 2], None, HARMLESS),
    "mask by overflow": ("m = Mul(x, low) y = Softmax(m)", [0, 2], "float16", HARMLESS),
    "mask in the output": ("y = Add(x, causal)", [1, 2], None, (None, "warning", "mask")),
    "zero times a mask": ("[scale] m = Mul(x, ninf) y = Softmax(m)", [0, 1], None, ("scale", "fault", "nan")),
    "clamped mask is no forecast": ("m = Mul(x, low) y = Softmax(m)", [0, 1], None, (None, None, None)),
    "NaN that Where discards": ("r = Sqrt(x) c = Greater(x, zero) y = Where(c, r, zero)", [-1, 4], None, HARMLESS),
    "NaN that Where picks": (
        "[root] r = Sqrt(x) c = Less(x, one) y = Where(c, r, zero)",
        [-1, 4],
        None,
        ("root", "fault", "nan"),
    ),
    "NaN that IsNaN guards": ("r = Sqrt(x) c = IsNaN(r) y = Where(c, zero, r)", [-1, 4], None, HARMLESS),
    "NaN that guards itself": ("r = Sqrt(x) c = Greater(r, zero) y = Where(c, r, zero)", [-1, 4], None, HARMLESS),
    "NaN that is sliced off": ("r = Sqrt(x) y = Gather(r, last)", [-1, 4], None, HARMLESS),
    "NaN that decides": (
        "[root] r = Sqrt(x) c = Greater(r, one) y = Where(c, one, zero)",
        [-1, 4],
        None,
        ("root", "fault", "nan"),
    ),
    "NaN that decides, then discarded": (
        "r = Sqrt(x) i = Less(r, big) f = Cast<to = 1>(i) c = Greater(x, zero) y = Where(c, f, zero)",
        [-1, 4],
        None,
        HARMLESS,
    ),
    "many saturated sigmoids, then a quiet zero": (
        "n = Neg(x) "
        + " ".join(f"e{i} = Exp(n) d{i} = Add(e{i}, one) p{i} = Reciprocal(d{i})" for i in range(3))
        + " [square] s = Mul(x, x) r = Sqrt(s) q = Div(x, r) y = Sum(p0, p1, p2, q)",
        [-12, 300],
        "float16",
        ("square", "fault", "overflow"),
    ),
    "many saturated sigmoids": (
        "n = Neg(x) "
        + " ".join(f"e{i} = Exp(n) d{i} = Add(e{i}, one) p{i} = Reciprocal(d{i})" for i in range(4))
        + " y = Sum(p0, p1, p2, p3)",
        [-12, 1],
        "float16",
        HARMLESS,
    ),
    "the second NaN is the one that counts": (
        "r = Sqrt(x) n = Neg(x) [log] l = Log(n) s = Add(r, l) y = Gather(s, last)",
        [-1, 4],
        None,
        ("log", "fault", "nan"),
    ),
    "NaN in a weight": ("[scale] y = Mul(x, broken)", [1, 2], None, ("scale", "fault", "weight")),
    "NaN through a sequence": (
        "[root] r = Sqrt(x) q = SequenceConstruct(x, r) y = ConcatFromSequence<axis = 0>(q)",
        [4, -1],
        None,
        ("root", "fault", "nan"),
    ),
}


@pytest.mark.parametrize("backend", [*BACKENDS, "onnxruntime"], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_a_bad_number_is_judged_by_what_comes_of_it(case, backend):
    body, x, precision, expected = CASES[case]
    result = opstep.diagnose(model_of(body), {"x": F32(x)}, precision=precision, backend=backend, history_bytes=0)
    assert verdict(result) == expected, result
    assert result.ok == (expected[0] is None)


def test_an_overflow_as_a_narrow_op_reads_a_wide_value():
    result = opstep.diagnose(model_of(NORM), {"x": F32([400, 2])}, precision="float16", float32_ops=["square", "mean"])
    assert verdict(result) == ("root", "fault", "overflow")
    result = opstep.diagnose(
        model_of("[square] s = Mul(x, x) [divide] y = Div(x, s)"),
        [F32([400, 2e3])],
        precision="float16",
        float32_ops="square",
    )
    assert verdict(result) == ("divide", "fault", "overflow")
    assert 'reads "s"[0] = 160000, which overflows float16' in result.findings[0].message


def test_a_quiet_zero_in_float64():
    model = model_of(NORM, "(double[n] x) => (double[n] y)")
    assert verdict(opstep.diagnose(model, {"x": np.array([1e200, 2])})) == ("square", "fault", "overflow")


def test_a_model_that_is_stored_in_float16():
    model = model_of(NORM, "(float16[n] x) => (float16[n] y)")
    assert verdict(opstep.diagnose(model, {"x": np.float16([300, 2])})) == ("square", "fault", "overflow")


@pytest.mark.parametrize(
    ("masking", "precision", "mask"),
    [
        ("bias = Where(shown, zero, ninf) masked = Add(x, bias)", None, "bias"),
        ("masked = Where(shown, x, ninf)", None, "shown"),
        ("bias = Where(shown, zero, low) masked = Add(x, bias)", "float16", "bias"),
    ],
)
@pytest.mark.parametrize("opset", [11, 21])
def test_a_fully_masked_row(masking, precision, mask, opset):
    body = f"shown = Cast<to = 9>(keep) {masking} [softmax] p = Softmax<axis = -1>(masked) y = Neg(p)"
    model = model_of(body, "(float[3, 2] x, int64[3, 2] keep) => (float[3, 2] y)", opset=opset)
    x = np.full((3, 2), -20, F32)
    assert verdict(opstep.diagnose(model, [x, [[1, 0], [0, 1], [1, 1]]], precision=precision)) == HARMLESS
    result = opstep.diagnose(model, [x, [[1, 0], [0, 0], [1, 1]]], precision=precision)
    assert verdict(result) == ("softmax", "fault", "masked_row")
    assert "row [1, :]" in result.findings[0].message
    assert f'The mask "{mask}", made from the feed "keep"' in result.findings[0].message
    assert len(result.findings) == 1


def looping(body):
    loop = (
        f"""y = Loop<body = b (int64 i, bool go, float[n] v) => (bool go, float[n] next) {{ {body} }}>(trips, yes, x)"""
    )
    return model_of(loop, "(float[n] x, int64 trips) => (float[n] y)", CONSTANTS + ", bool yes = {1}")


@pytest.mark.parametrize("history_bytes", [0, 1 << 30])
def test_the_iteration_in_which_a_nan_is_born(history_bytes):
    model = looping("next0 = Sub(v, one) [root] r = Sqrt(next0) z = Mul(r, zero) next = Add(next0, z)")
    result = opstep.diagnose(model, [F32([500, 20]), 150], history_bytes=history_bytes)
    assert verdict(result) == ("root", "fault", "nan")
    assert result.session.scope["i"][()] == 20
    assert np.isnan(result.session.scope["r"][result.findings[0].index])


def test_a_hidden_overflow_in_a_late_iteration():
    model = looping("w = Add(v, v) [square] s = Mul(w, w) r = Sqrt(s) q = Div(w, r) next = Mul(w, q)")
    assert opstep.diagnose(model, [F32([1]), 7], precision="float16").findings == []
    assert verdict(opstep.diagnose(model, [F32([1]), 8], precision="float16")) == ("square", "fault", "overflow")


def test_a_nan_through_scans_branches_and_calls():
    model, feed = nested()
    feed["x"][2, 1] = np.inf
    result = opstep.diagnose(model, feed)
    assert (result.culprit.name, result.findings[0].index) == ("feed:x", (2, 1))


def test_a_session_keeps_its_position_edits_and_breakpoints():
    session = opstep.debug(model_of(NORM), {"x": F32([1, 2])})
    session.run_to("root")
    session.set("m", F32([-1]))
    session.break_at("divide")
    session.watch("nan")
    session.seek(1)
    result = opstep.diagnose(session)
    assert verdict(result) == ("root", "fault", "nan")
    assert result.session is session and Inspector(session).results["diagnose"].findings == result.findings
    assert (session.position, len(session.breakpoints), len(session.watches)) == (1, 1, 1)
    session.seek(result.findings[0].position)
    assert np.isnan(session.scope["r"][0])
    session.cont()
    assert opstep.diagnose(session).culprit.name == "root"
    with pytest.raises(opstep.Error, match="pass it alone"):
        opstep.diagnose(session, precision="float16")


def test_an_interrupt_gives_what_is_known_so_far():
    def interrupt(x):
        raise KeyboardInterrupt

    session = opstep.debug(model_of(NORM), {"x": F32([300, 2])})
    session.set_op("root", function=interrupt)
    result = opstep.diagnose(session)
    assert result.interrupted and not result.ok and "Interrupted" in repr(result)
    assert [finding.kind for finding in result.findings] == ["forecast"]


BAKED = """int64[2] fixed = {1, 6}, int64[2] open = {1, -1}, int64[1] first = {1}, int64[1] two = {2},
    float[6] w = {1, 2, 3, 4, 5, 6}"""
FAILURES = {
    "baked batch": ("[flat] y = Reshape(x, fixed)", "flat", "flat", 'batch size 1 baked in.*"x" has 4 on axis 0'),
    "baked batch in a Concat": (
        "[join] target = Concat<axis = 0>(first, two, two) h = Gather<axis = 2>(x, ids) [flat] y = Reshape(h, target)",
        "flat",
        "flat",
        r'batch size 1 baked in.*"first"\[0\]',
    ),
    "baked batch that fails later": (
        "[flat] f = Reshape(x, open) r = Relu(f) [project] y = MatMul(r, w)",
        "project",
        "flat",
        "batch size 1 baked in",
    ),
    "index with an offset": (
        "n = Add(ids, two) u = Unsqueeze(n, first) t = Transpose(u) [pick] y = Gather<axis = 2>(x, t)",
        "pick",
        "feed:ids",
        r'index 4.*the feed "ids"\[1\] = 2',
    ),
    "zero divisor": (
        "[divide] q = Div(two, ids) y = Cast<to = 1>(q)",
        "divide",
        "feed:ids",
        r'the feed "ids"\[0\] = 0',
    ),
    "size through a shape": (
        "s = Shape<end = 1>(x) c = ConstantOfShape(s) [add] y = Add(c, w)",
        "add",
        "feed:x",
        'size 4 .* axis 0 of the feed "x"',
    ),
    "dtype": ("[cast] h = Cast<to = 10>(x) n = Neg(h) [add] y = Add(n, x)", "add", "cast", "float16"),
}


@pytest.mark.parametrize("backend", ["numpy", "torch:cpu", "onnxruntime"])
@pytest.mark.parametrize("case", FAILURES)
def test_a_failing_op_is_the_culprit_and_its_operand_has_an_origin(case, backend):
    body, culprit, origin, pattern = FAILURES[case]
    model = model_of(body, "(float[batch, 2, 3] x, int64[2] ids) => (float[] y)", BAKED)
    result = opstep.diagnose(model, [np.ones((4, 2, 3), F32), [0, 2]], backend=backend)
    assert verdict(result) == (culprit, "fault", "error")
    assert result.session.stop.reason == "error"
    found = result.findings[1]
    assert (found.kind, found.op.name, found.path[-1].name) == ("origin", origin, culprit), result
    assert re.search(pattern, found.message), result


def test_a_feed_that_does_not_fit():
    with pytest.warns(UserWarning, match="does not fit"):
        result = opstep.diagnose(model_of(NORM), {"x": np.ones((2, 2), F32)})
    assert verdict(result) == ("feed:x", "fault", "feed")


def two_nans():
    body = """[root] r = Sqrt(x) [log] l = Log(z) [join] j = Concat<axis = 0>(r, l) [turn] t = Transpose(j)
        [mix] m = MatMul(j, t) [pool] y = ReduceSum(j, last)"""
    model = model_of(body, "(float[2, 3] x, float[2, 3] z) => (float[4, 1] y)")
    session = opstep.debug(model, [F32([[1, 1, 1], [1, 1, -1]]), F32([[1, -2, 1], [1, 1, 1]])])
    session.cont()
    return session


@pytest.mark.parametrize(
    ("name", "index", "path", "born"),
    [
        ("y", (1, 0), ["root", "join", "pool"], (1, 2)),
        ("y", (-2, 0), ["log", "join", "pool"], (0, 1)),
        ("y", None, ["root", "join", "pool"], (1, 2)),
        ("m", (0, 2), ["log", "join", "turn", "mix"], (0, 1)),
        ("m", (1, 3), ["root", "join", "mix"], (1, 2)),
    ],
)
def test_explain_follows_one_element(name, index, path, born):
    session = two_nans()
    result = session.explain(name, index)
    assert [op.name for op in result.path] == path
    assert (result.origin.name, result.findings[0].index) == (path[0], born)
    assert session.done and Inspector(session).results["explain"].findings[0].path == result.path


def test_diagnose_finds_both_sources_of_one_output():
    faults = [f.op.name for f in opstep.diagnose(two_nans()).findings if f.severity == "fault"]
    assert faults == ["root", "log"]


def test_explain_a_quiet_zero_and_a_plain_number():
    session = opstep.debug(model_of(NORM), {"x": F32([2, 300])}, precision="float16")
    session.cont()
    result = session.explain("y", 0)
    assert [op.name for op in result.path] == ["square", "mean", "root", "divide"]
    assert result.findings[0].index == (1,)
    assert 'Mul "square" computes it, from "x"[0] = 2' in repr(session.explain("s", 0))


@pytest.mark.parametrize(
    ("name", "index", "message"),
    [
        ("y", (9, 0), "no element"),
        ("y", 0, "no element"),
        ("y", "a", "whole number"),
        ("x", None, "no NaN"),
        ("yy", 0, "no variable"),
    ],
)
def test_explain_refuses(name, index, message):
    with pytest.raises(opstep.Error, match=message):
        two_nans().explain(name, index)


def test_names_stay_text():
    result = opstep.diagnose(model_of('["<b>\x1b[2J"] y = Log(x)'), [F32([-1])])
    assert "&lt;b&gt;" in result._repr_html_() and "<b>\x1b" not in result._repr_html_()
    assert "\x1b" not in repr(result)


def test_the_command(tmp_path, capsys):
    (tmp_path / "m.onnx").write_bytes(model_of(NORM).SerializeToString())
    np.savez(tmp_path / "feed.npz", x=F32([300, 2]))
    command = ["diagnose", str(tmp_path / "m.onnx"), "--feed", str(tmp_path / "feed.npz")]
    assert main(command) == 0
    assert "will overflow in float16" in capsys.readouterr().out
    assert main([*command, "--precision", "float16", "--json"]) == 1
    printed = json.loads(capsys.readouterr().out)
    assert (printed["ok"], printed["culprit"], printed["findings"][0]["index"]) == (False, "square", [0])
    assert main([*command, "--precision", "float16", "--float32-op", "square", "--float32-op", "mean"]) == 0
    assert main(["diagnose", str(tmp_path / "none.onnx")]) == 2


def test_an_op_that_declares_nothing_gets_neutral_wording():
    model = model_of("[grow] y = Exp(x)", "(double[n] x) => (double[n] y)")
    session = opstep.debug(model, [np.array([1e3])])
    assert "overflows, even in float64" in opstep.diagnose(session).findings[0].message
    session.set_op("grow", function=lambda x: x / 0)
    (finding,) = opstep.diagnose(session).findings
    assert finding.kind == "inf" and "overflow" not in finding.message


def test_an_untyped_failure_gets_no_guess():
    def refuse(x):
        raise ValueError("the dtype must hold 2 zero")

    session = opstep.debug(model_of(NORM), {"x": F32([1, 2])})
    session.set_op("root", function=refuse)
    assert [finding.kind for finding in opstep.diagnose(session).findings] == ["error"]


@pytest.mark.parametrize(
    "passing",
    [
        "h = Unsqueeze(x, first) t = Flatten<axis = 1>(h)",
        "t = Concat<axis = 2>(x, x)",
        "t = Pad(x, pads)",
        "t = Einsum<equation = 'abc->ac'>(x)".replace("'", '"'),
    ],
)
def test_a_size_is_followed_through_ops_with_no_rule_for_it(passing):
    body = f"{passing} u = Transpose(t) [add] y = Add(u, w)"
    model = model_of(body, "(float[batch, 2, 3] x) => (float[] y)", BAKED + ", int64[6] pads = {0, 0, 0, 0, 0, 1}")
    origin = opstep.diagnose(model, [np.ones((4, 2, 3), F32)]).findings[1]
    assert 'axis 0 of the feed "x"' in origin.message


def test_a_finding_in_a_sequence_names_its_item():
    model = model_of("[split] q = SplitToSequence(x) y = SequenceAt(q, last)", constants="int64 last = {-1}")
    session = opstep.debug(model, [F32([1, 2])])
    session.set_op("split", function=lambda x: [x[:1], x[1:] * np.nan])
    (finding,) = opstep.diagnose(session).findings
    assert (finding.variable, finding.item, finding.index) == ("q", 1, (0,))
