"""compare, on small models where the answer is known by construction."""

import json
import math

import numpy as np
import onnx
import pytest

import opstep
from opstep.analysis.compare import effects
from opstep.analysis.compare.distance import array_distance
from opstep.analysis.progress import Progress
from opstep.inspection.results import results_of
from opstep.recording import run as trace
from tests.backends import BACKENDS
from tests.programs import counter, diamond, nested, parse

X = {"x": np.random.default_rng(0).standard_normal((4, 8)).astype(np.float32)}


def relative(a, b):
    return np.linalg.norm(np.float64(a) - b) / np.linalg.norm(np.float64(b))


def chain(shift=0.0, gain=2.0, alpha=0.1):
    """Softmax ignores the shift, so `shift` makes a large error that does no harm."""
    return parse(f"""
        chain (float[4, 8] x) => (float[4, 8] y) <float shift = {{{shift}}}, float gain = {{{gain}}}> {{
            [leak] a = LeakyRelu<alpha = {alpha}>(x)
            [scale] b = Mul(a, gain)
            [shift] c = Add(b, shift)
            [softmax] d = Softmax(c)
            [root] y = Sqrt(d)
        }}""")


def renamed(model):
    """A copy in which no op and no computed variable keeps its name."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    names = {"": ""} | {info.name: info.name for info in model.graph.input}
    for index, node in enumerate(model.graph.node):
        node.name = f"n{index}"
        for side in (node.input, node.output):
            side[:] = [names.setdefault(name, f"t{len(names)}") for name in side]
    for entry in (*model.graph.initializer, *model.graph.output, *model.graph.value_info):
        entry.name = names.get(entry.name, entry.name)
    return model


def compared(model, reference, feed=X, **options):
    return opstep.compare(opstep.debug(model, feed, **options), opstep.debug(reference, feed))


def rows_of(result):
    return {row.op.name: row for row in result.rows}


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ([3, 4.5], [3, 4], 0.1),
        ([np.nan, np.inf, 1], [np.nan, np.inf, 2], 0.5),
        ([np.nan, 1], [1, 1], math.inf),
        ([1, 1], [np.inf, 1], math.inf),
        ([-np.inf, 1], [np.inf, 1], math.inf),
        ([-3.4e38, 1], [-3.4e38, 2], 0.5),
        ([-np.inf, 1], [-3.4e38, 2], 0.5),
        ([2e35], [1e35], 1),
        ([2e-30], [1e-30], 1),
        ([1e-9], [0], 1),
        ([1, 1], [[1, 1]], math.inf),
        ([], [], 0),
    ],
)
def test_distance(a, b, expected):
    assert array_distance(np.float32(a), np.float32(b)) == pytest.approx(expected)


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
def test_introduced_error_is_told_from_inherited(backend):
    session = opstep.debug(chain(gain=2.2), X, backend=backend)
    result = opstep.compare(session, opstep.debug(chain(), X))
    rows = rows_of(result)
    ours, theirs = (opstep.run(chain(gain=gain), X, backend="onnxruntime")["y"] for gain in (2.2, 2))
    assert result.culprit is session.program.op("scale") is result.rows[0].op
    assert (rows["scale"].introduced, rows["scale"].inherited) == pytest.approx((0.1, 0), abs=1e-6)
    assert (rows["root"].introduced, rows["root"].inherited) == pytest.approx((0, relative(ours, theirs)), abs=1e-6)
    assert (result.error, rows["scale"].effect) == pytest.approx((relative(ours, theirs),) * 2, abs=1e-6)
    assert 'constant "gain" is 2.2, not 2' in result.findings[0].message


@pytest.mark.parametrize("recorded", [False, True])
def test_the_largest_local_error_need_not_rank_first(recorded):
    reference = opstep.run(chain(), X, fetch=list("abcdy")) if recorded else opstep.debug(chain(), X)
    result = opstep.compare(opstep.debug(chain(shift=9, alpha=0.12), X), reference)
    first, second = result.rows[:2]
    assert (first.op.name, second.op.name, result.culprit.name) == ("leak", "shift", "leak")
    assert second.introduced > 100 * first.introduced and second.effect < 1e-6
    assert [finding.severity for finding in result.findings] == ["fault", "note"]


def test_outputs_within_tolerance_have_no_culprit():
    a, b = opstep.debug(chain(gain=2.01), X), opstep.debug(chain(), X)
    assert opstep.compare(a, b).culprit.name == "scale"
    loose = opstep.compare(a, b, 0.01)
    assert loose.ok and loose.culprit is None and loose.rows[0].op.name == "scale"


def test_another_feed_blames_the_feed_op():
    model, feed = diamond()
    result = opstep.compare(opstep.debug(model, feed), opstep.debug(model, {"x": np.float32([1, 3])}))
    assert result.culprit.type == "feed" and result.findings[0].index == (1,)


@pytest.mark.parametrize("faulty_side", ["session", "reference"])
def test_float64_says_which_side_is_nearer_the_truth(faulty_side):
    sessions = {"session": opstep.debug(chain(), X), "reference": opstep.debug(chain(), X, backend="onnxruntime")}
    sessions[faulty_side].set_op("root", function=lambda x: np.sqrt(x.astype(np.float16)).astype(np.float32))
    result = opstep.compare(*sessions.values())
    assert result.culprit.name == "root"
    assert {result.rows[0].nearer, faulty_side} == {"session", "reference"}
    assert f"the {result.rows[0].nearer} is nearer the truth" in result.findings[0].message


def test_cancellation_between_backends_is_rounding():
    model = parse("mean (float[n] x) => (float y) { [sum] y = ReduceSum<keepdims = 0>(x) }")
    x = np.random.default_rng(0).standard_normal(4096).astype(np.float32)
    result = compared(model, model, {"x": x - x.mean() + np.float32(1e-6)}, backend="onnxruntime")
    assert not result.ok and result.culprit is None
    assert result.rows[0].introduced > 1e-4 and result.rows[0].verdict == "rounding"


@pytest.mark.parametrize("recorded", [False, True])
def test_float16_overflow_is_blamed_where_it_starts(recorded):
    model = parse("""
        norm (float[4, 8] x) => (float[4, 8] y) {
            [square] squares = Mul(x, x)
            [mean] mean = ReduceMean(squares)
            [root] size = Sqrt(mean)
            [divide] y = Div(x, size)
        }""")
    feed = {"x": X["x"] * 300}
    reference = opstep.run(model, feed, fetch=["squares", "mean", "y"]) if recorded else opstep.debug(model, feed)
    result = opstep.compare(opstep.debug(model, feed, precision="float16"), reference)
    assert result.culprit.name == "square" and result.error == 1


def test_float16_rounding_is_blamed_where_one_op_loses_the_digits():
    model = parse("""
        offset (float[4, 8] x) => (float[4, 8] y) <float far = {2000}> {
            [tanh] a = Tanh(x)
            [add] b = Add(a, far)
            [sub] y = Sub(b, far)
        }""")
    result = compared(model, model, precision="float16")
    assert result.culprit.name == "add" and result.rows[0].introduced < 1e-3 and result.rows[0].effect > 0.1


@pytest.mark.parametrize("budget", [2 << 30, 0])
@pytest.mark.parametrize(("op", "function"), [("emit", np.add), ("lift", np.subtract), ("call/gap", np.add)])
def test_a_fault_inside_loops_and_branches(monkeypatch, budget, op, function):
    monkeypatch.setattr(trace, "MIN_BUDGET", 0)
    session, reference = (opstep.debug(*nested(), history_bytes=budget) for _ in range(2))
    session.set_op(op, function=lambda a, b: function(a, b))
    result = opstep.compare(session, reference)
    assert result.culprit.name == op
    assert [row.op.name for row in result.rows if row.verdict == "differs"] == [op]
    session.seek(result.findings[0].position)
    assert result.findings[0].variable in session.scope


def test_a_loop_that_runs_longer():
    assert opstep.compare(opstep.debug(*counter(5)), opstep.debug(*counter(3))).culprit.name == "loop"
    session = opstep.debug(*opstep.examples.newton())
    session.set("tolerance", np.float32(5))
    assert opstep.compare(session, opstep.debug(*opstep.examples.newton())).culprit.name == "test"


def test_a_failing_session_is_traced_to_the_op_that_differs():
    text = """
        g (float[4, 8] x) => (float[4, 8] y) {{
            [turn] a = Transpose<perm = {}>(x)
            [add] y = Add(a, x)
        }}"""
    broken, sound = parse(text.format([1, 0])), parse(text.format([0, 1]))
    result = compared(broken, sound)
    assert result.culprit.name == "turn" and not result.ok
    assert [(finding.kind, finding.op.name) for finding in result.findings] == [
        ("difference", "turn"),
        ("error", "add"),
    ]
    unproven = opstep.compare(opstep.debug(broken, X), opstep.run(sound, X))
    assert unproven.culprit is None and [op.name for op in unproven.suspects] == ["turn", "add"]
    with pytest.raises(opstep.Error, match="reference has no outputs"):
        compared(sound, broken)


@pytest.mark.parametrize(("change", "culprit"), [({"alpha": 0.9}, "leak"), ({"gain": -3}, "scale"), ({}, None)])
def test_renamed_models_pair_by_value_and_structure(change, culprit):
    result = compared(chain(shift=1, **change), renamed(chain(shift=1)))
    assert (result.culprit and result.culprit.name) == culprit
    assert {row.op.name for row in result.rows} == {"feed:x", "leak", "scale", "shift", "softmax", "root"}
    assert rows_of(result)["softmax"].matched_by == "value"
    assert culprit is None or result.rows[0].matched_by == "structure"


def test_a_name_that_means_something_else_does_not_mislead():
    text = "g (float[4, 8] x) => (float[4, 8] y) {{ {0} = Sin(x) {1} = Exp({0}) {2} = Cos({1}) y = Neg({2}) }}"
    result = compared(parse(text.format(*"abc")), parse(text.format(*"bca")))
    assert {row.variable: row.reference for row in result.rows} == dict(zip("xabcy", "xbcay", strict=True))
    assert {row.verdict for row in result.rows} == {"same"}


def test_ops_that_do_not_map_one_to_one():
    def spelled_out(top):
        layers = (
            f"s{i} = Add(x{i}, three) [clip{i}] c{i} = Clip(s{i}, zero, {high}) m{i} = Mul(x{i}, c{i}) "
            f"h{i} = Div(m{i}, six) x{i + 1} = Sinh(h{i})"
            for i, high in enumerate(["six", "top"])
        )
        constants = f"float three = {{3}}, float zero = {{0}}, float six = {{6}}, float top = {{{top}}}"
        return parse(f"g (float[4, 8] x0) => (float[4, 8] x2) <{constants}> {{ {' '.join(layers)} }}")

    fused = parse(
        "g (float[4, 8] x0) => (float[4, 8] y) { a = HardSwish(x0) b = Sinh(a) c = HardSwish(b) y = Sinh(c) }"
    )
    feed = {"x0": X["x"]}
    assert compared(spelled_out(6), fused, feed).ok
    result = compared(spelled_out(3.5), fused, feed)
    assert result.culprit.name == "clip1" and result.rows[0].reference == "c"
    assert [op.type for op in result.rows[0].ops] == ["Add", "Clip", "Mul", "Div"]
    back = compared(fused, spelled_out(3.5), feed)
    assert back.culprit.outputs == ("c",) and "4 ops (Add, Clip, Mul, Div)" in back.findings[0].message


def test_the_worst_of_many_small_errors_is_found_in_groups(monkeypatch):
    monkeypatch.setattr(effects, "ONE_BY_ONE", 16)

    def tower(faulty):
        shifts = "".join(f"a{i + 1} = Add(a{i}, shift) " for i in range(30))
        constants = f"float shift = {{{0.01 + faulty}}}, float gain = {{{1 + faulty / 100}}}"
        body = f"a0 = Neg(x) {shifts} [gain] b = Mul(a30, gain) y = Softmax(b)"
        return parse(f"g (float[4, 8] x) => (float[4, 8] y) <{constants}> {{ {body} }}")

    result = compared(tower(1), tower(0))
    assert result.culprit.name == "gain"
    assert sum(row.effect is not None for row in result.rows) < 15


def test_the_sessions_keep_their_place_edits_and_breakpoints():
    session, reference = opstep.debug(chain(), X), opstep.debug(chain(), X)
    session.break_at("softmax")
    session.run_to("shift")
    session.set("b", np.zeros((4, 8), np.float32))
    result = opstep.compare(session, reference)
    assert result.culprit.name == "shift" and 'input "b" was edited' in result.findings[0].message
    assert (session.position, reference.position, session.cont().op.name) == (3, 0, "softmax")
    assert not np.asarray(session.scope["b"]).any()
    assert result.session is session and results_of(session)["compare"].findings == result.findings


@pytest.mark.parametrize(("during", "rows"), [("step", 0), ("the effect", 6)])
def test_an_interrupt_returns_what_is_known(monkeypatch, during, rows):
    def advance(self, detail):
        if detail.startswith(during):
            raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "advance", advance)
    result = compared(chain(gain=3, alpha=0.5), chain())
    assert result.interrupted and not result.ok and len(result.rows) == rows and "Interrupted" in repr(result)


def test_a_result_is_text_html_and_json():
    model = chain(gain=-1e38)
    model.graph.node[1].name = "<script>\x1b[2J"
    result = compared(model, chain())
    assert "<script>" in repr(result) and "\x1b" not in repr(result)
    assert "&lt;script&gt;" in result._repr_html_() and "<script>" not in result._repr_html_()
    data = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert data["culprit"] == data["rows"][0]["op"] == "<script>\x1b[2J" and data["ok"] is False


@pytest.mark.parametrize(
    ("reference", "tolerance", "message"),
    [
        (3, None, "not a int"),
        ({"other": np.ones(3)}, None, 'No tensor .* "other"'),
        ({"y": [[1], [1, 2]]}, None, "cannot be compared"),
        ({}, -1, "tolerance"),
        ({}, "1e-3", "tolerance"),
        ("missing.npz", None, "cannot be read"),
    ],
)
def test_bad_arguments(reference, tolerance, message):
    with pytest.raises(opstep.Error, match=message):
        opstep.compare(opstep.debug(chain(), X), reference, tolerance)


def test_a_fault_in_another_task():
    def program(op_type):
        b = opstep.Builder()
        x, channel = b.feed("x", "float32", [4, 8]), b.channel("float32", capacity=0)
        with b.go():
            b.send(channel, b.op(op_type, x, name="act"))
        b.fetch(b.recv(channel)[0] * 2, "y")
        return b.build()

    assert compared(program("Tanh"), program("Tanh")).ok
    assert compared(program("Tanh"), program("Sin")).culprit.name == "act"


@pytest.mark.parametrize("fused_first", [True, False])
@pytest.mark.parametrize("gain", [1, 1.3])
def test_a_fused_op_that_keeps_the_name_of_its_first_part(fused_first, gain):
    def model(body, gain):
        proto = parse(f"g (float[4, 8] x) => (float[4, 8] y) {{ {body} }}")
        weights = {"w": np.random.default_rng(1).standard_normal((8, 8)) * gain, "bias": np.arange(8) / 20}
        proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(w), n) for n, w in weights.items())
        return proto

    fused = model("[product] a = Gemm(x, w, bias) c = Sin(a) y = Exp(c)", gain)
    plain = model("[product] a = MatMul(x, w) b = Add(a, bias) c = Sin(b) y = Exp(c)", 1)
    result = compared(fused, plain) if fused_first else compared(plain, fused)
    assert [row.op.name for row in result.rows if row.verdict == "differs"] == ["product"] * (gain != 1)
