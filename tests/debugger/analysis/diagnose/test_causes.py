"""`diagnose` says why: what a NaN decided, where a zero came from, and which dtype contradicts the model."""

import json

import numpy as np
import pytest

import opstep
from opstep.analysis.diagnose import severity
from tests.debugger.analysis.diagnose.test_diagnose import BAKED, CASES, FAILURES, model_of, verdict
from tests.programs import parse

F16, F32 = np.float16, np.float32

DECIDED = {
    "argmin of a row that is all NaN": ("int64", "m = ReduceMean(r) c = Sub(r, m) y = ArgMin<axis = 1>(c)"),
    "argmax over the first axis": ("int64", "m = ReduceSum(r) c = Div(r, m) y = ArgMax<axis = 0>(c)"),
    "indices of a top-k": ("int64", "v, y = TopK(r, two)"),
    "indices of a top-k of nothing but NaN": ("int64", "p = Softmax(r) v, y = TopK(p, two)"),
    "codes of a dynamic quantizer": ("uint8", "y, s, z = DynamicQuantizeLinear(r)"),
    "codes of a static quantizer": ("uint8", "y = QuantizeLinear(r, odd)"),
    "equality": ("bool", "y = Equal(r, odd)"),
    "a threshold that is very high": ("bool", "y = Greater(r, big)"),
    "a cast to bool": ("bool", "y = Cast<to = 9>(r)"),
    "a cast to an integer": ("int32", "y = Cast<to = 6>(r)"),
    "a count": ("int64", "n = NonZero(r) y = Shape(n)"),
    "a one-hot choice": ("bool", "p = Softmax(r) h = Hardmax(p) y = Cast<to = 9>(h)"),
}


@pytest.mark.parametrize("case", DECIDED)
def test_a_nan_that_decides_an_exact_output_is_a_fault(case):
    dtype, tail = DECIDED[case]
    constants = "int64[1] two = {2}, float odd = {3.7}, float big = {1e30}"
    model = model_of(f"[log] r = Log(x) {tail}", f"(float[2, 5] x) => ({dtype}[] y)", constants)
    x = np.arange(2, 12, dtype=F32).reshape(2, 5)
    assert opstep.diagnose(model, [x]).findings == []
    x[1, 3] = -1
    assert verdict(opstep.diagnose(model, [x])) == ("log", "fault", "nan")


@pytest.mark.parametrize("tail", ["y = IsNaN(r)", "y = Equal(r, r)", "f = Gather(r, last) y = Greater(f, one)"])
def test_a_nan_that_is_only_asked_about_or_left_out_decides_nothing(tail):
    model = model_of(f"r = Sqrt(x) {tail}", "(float[n] x) => (bool[] y)")
    assert verdict(opstep.diagnose(model, [F32([-1, 4])])) == (None, "note", "harmless")


HALF = "(float16[n] x) => (float16[n] y)"
RMS = "[square] s = Mul(x, x) m = ReduceMean(s) {} r = Sqrt(e) [divide] y = Div(x, r)"
ZEROS = {
    "an epsilon stored as 0": (
        RMS.format("[lift] e = Add(m, lost)"),
        [0, 0],
        ['constant "lost" is 0 in float16', "lift"],
    ),
    "an epsilon that a cast loses": (
        RMS.format("[narrow] c = Cast<to = 10>(tiny) e = Add(m, c)"),
        [0, 0],
        ['Cast "narrow" underflows float16', '"tiny" = 1e-12'],
    ),
    "a floor of 0": (RMS.format("e = Clip(m, lost)"), [0, 0], ['constant "lost"']),
    "squares that underflow": (RMS.format("e = Identity(m)"), [1e-4, 1e-4], ['Mul "square" underflows float16']),
    "both": (RMS.format("e = Max(m, lost)"), [1e-4, 1e-4], ['"square" underflows', 'constant "lost"']),
    "a constant divisor": ("[divide] y = Div(x, lost)", [1, 2], ['the stored constant "lost"']),
    "a fed zero": (RMS.format("e = Identity(m)"), [0, 0], ['the feed "x"']),
    "a difference": ("[gap] d = Sub(x, x) [divide] y = Div(x, d)", [1, 2], ['written by Sub "gap"']),
    "a logarithm": ("[decay] e = Exp(x) [divide] y = Log(e)", [-30, 1], ['Exp "decay" underflows float16']),
}


@pytest.mark.parametrize("case", ZEROS)
def test_a_zero_at_a_pole_is_traced(case):
    body, x, words = ZEROS[case]
    result = opstep.diagnose(model_of(body, HALF, "float16 lost = {0}, float tiny = {1e-12}"), [F16(x)])
    assert result.culprit.name == "divide"
    assert all(word in result.findings[0].message for word in words), result
    assert ("underflows" in result.findings[0].message) == any("underflows" in word for word in words)


def test_an_underflow_is_traced_in_float32_and_under_a_precision():
    model = model_of(RMS.format("e = Identity(m)"))
    assert 'Mul "square" underflows float32' in opstep.diagnose(model, [F32([1e-30])]).findings[0].message
    (finding,) = opstep.diagnose(model, [F32([1e-5])], precision="float16").findings
    assert 'Mul "square" underflows float16' in finding.message and '"square" in float32' in finding.advice


def test_a_norm_without_an_epsilon():
    model = model_of("[norm] y = LayerNormalization<epsilon = 0.0>(x, gain)", constants="float[2] gain = {1, 1}")
    assert "Its epsilon is 0" in opstep.diagnose(model, [F32([3, 3])]).findings[0].message


STALE = """g (float16[2] x, bool go) => (float16[2] y) <float16[2] c, float16[2] n> {
    [stale] c = Cast<to = 1>(x) n = Neg(c) y = Cast<to = 10>(n) }"""


def test_a_contradiction_is_named_where_it_starts():
    (finding,) = opstep.diagnose(parse(STALE), [F16([1, 2]), True]).findings
    assert (finding.kind, finding.op.name, finding.variable) == ("dtype", "stale", "c")
    assert "float32" in finding.message and "declares float16" in finding.message


def test_a_precision_contradicts_nothing():
    assert opstep.diagnose(parse(STALE), [F16([1, 2]), True], precision="float64").findings == []


def test_a_contradiction_in_an_output_and_in_a_branch():
    model = parse("""g (float[2] x, bool go) => (int32[1] best, float[2] y) { [pick] best = ArgMax(x)
        y = If<then_branch = t () => (float[2] a) <int32[2] whole> {
                   [inner] whole = Cast<to = 7>(x) a = Cast<to = 1>(whole) },
               else_branch = e () => (float[2] b) { b = Neg(x) }>(go) }""")
    assert [finding.op.name for finding in opstep.diagnose(model, [F32([1, 2]), True]).findings] == ["pick", "inner"]


def forecast(body, x):
    dtype = "float16" if x.dtype == F16 else "float"
    model = model_of(body, f"({dtype}[n] x) => (float[] y)", "float16 stored = {16384}")  # The bits of 2.
    return [finding.op.name for finding in opstep.diagnose(model, [x]).findings if finding.kind == "forecast"]


def test_a_mixed_model_gets_no_forecast_for_what_it_keeps_in_float32():
    first = "[square] s = Mul(x, x) r = Sqrt(s) h = Cast<to = 10>(r) n = Neg(h) y = Cast<to = 1>(n)"
    assert forecast(first, F32([400])) == []
    assert forecast("w = Cast<to = 1>(x) [mean] y = ReduceMean(w)", F16([4e4, 4e4])) == []


def test_narrow_weights_do_not_make_a_model_mixed():
    assert forecast("w = Cast<to = 1>(stored) [scale] y = Mul(x, w)", F32([4e4])) == ["scale"]


def every_result():
    for body, x, precision, _ in CASES.values():
        yield opstep.diagnose(model_of(body), [F32(x)], precision=precision)
    for body, *_ in FAILURES.values():
        model = model_of(body, "(float[batch, 2, 3] x, int64[2] ids) => (float[] y)", BAKED)
        yield opstep.diagnose(model, [np.ones((4, 2, 3), F32), [0, 2]])


def test_every_finding_has_advice_and_a_short_first_sentence():
    for result in every_result():
        assert result.suspects == ([result.culprit] if result.culprit else []) and result.call == 1
        for finding in result.findings:
            assert finding.advice and len(finding.message.partition(". ")[0]) <= 100, finding


def test_advice_is_shown_as_text_html_and_json():
    session = opstep.debug(model_of('["<square>"] y = Mul(x, x)'), [F32([300])], precision="float16")
    session.cont()
    swept = opstep.sweep(session.program, [[F32([300])]], precision="float16")
    for result in (opstep.diagnose(session), session.explain("y"), swept):
        assert 'advice: Keep Mul "<square>" in float32' in repr(result)
        assert "Keep Mul &quot;&lt;square&gt;&quot; in float32" in result._repr_html_()
        plain = json.loads(json.dumps(result.to_dict()))
        assert plain["findings"][0]["advice"].startswith("Keep") and (plain["suspects"], plain["call"]) == (
            ["<square>"],
            1,
        )


@pytest.mark.parametrize("link", ["h{n} = Neg(h{m})", "r{n} = Sqrt(x) h{n} = Add(h{m}, r{n})"])
def test_the_tracing_of_many_nan_outputs_does_not_grow_with_their_number(link, monkeypatch):
    traced = []
    lineage = severity.lineage
    monkeypatch.setattr(severity, "lineage", lambda run, element: traced.append(element) or lineage(run, element))
    body = " ".join(link.format(n=n + 1, m=n) for n in range(200))
    outputs = ", ".join(f"float[9] h{n + 1}" for n in range(200))
    result = opstep.diagnose(
        model_of(f"[root] h0 = Sqrt(x) {body}", f"(float[9] x) => ({outputs})"), [-np.ones(9, F32)]
    )
    assert result.culprit.name == "root" and len(traced) < 100


def test_an_analysis_that_is_short_of_memory_says_so(monkeypatch):
    monkeypatch.setattr(severity, "lineage", lambda run, element: np.empty(1 << 60, np.uint8))
    with pytest.raises(opstep.Error, match="diagnose ran out of memory"):
        opstep.diagnose(model_of("y = Sqrt(x)"), [F32([-1])])


def test_many_guarded_nans_are_cleared_together_and_hide_no_fault():
    guarded = " ".join(f"r{n} = Sqrt(x) c{n} = Less(r{n}, big) h{n} = Where(c{n}, x, x)" for n in range(5))
    total = "Sum(h0, h1, h2, h3, h4"
    assert {f.kind for f in opstep.diagnose(model_of(f"{guarded} y = {total})"), [F32([-1])]).findings} == {"harmless"}
    deciding = "[root] r = Sqrt(x) c = Less(r, big) h = Where(c, one, zero)"
    result = opstep.diagnose(model_of(f"{guarded} {deciding} y = {total}, h)"), [F32([-1])])
    assert [finding.kind for finding in result.findings] == ["nan"] + ["harmless"] * 5 and result.culprit.name == "root"
