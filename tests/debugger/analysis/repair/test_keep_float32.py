"""`keep_float32`, on small models."""

import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

import opstep
from opstep.analysis.progress import Progress
from opstep.analysis.repair import feed_store
from tests.programs import parse

NORM = "[square] s = Mul(x, x) [mean] m = ReduceMean(s) [root] r = Sqrt(m) [divide] y = Div(x, r)"


def model_of(body, rest=""):
    return parse(f"g (float[n] x) => (float[n] y) <float shift = {{4000}}> {{ {body} }} {rest}")


def test_nothing_is_kept_where_float16_will_do():
    kept = opstep.keep_float32(model_of(NORM), [np.float32([1, 2])])
    assert kept.ops == [] and kept.ok and 0 < kept.error < 1e-3


@pytest.mark.parametrize(("count", "sentence"), [(2, "No feed was kept out"), (3, "On the 1 kept out")])
def test_the_summary_says_whether_an_unseen_feed_was_tried(count, sentence):
    assert sentence in opstep.keep_float32(model_of(NORM), feeds=[[np.float32([1, 2])]] * count).summary


@pytest.mark.parametrize(
    ("body", "x", "options", "ops"),
    [
        (NORM, [300, 2], {"margin": 1}, ["square", "mean"]),
        (NORM, [300, 2], {}, ["square", "mean", "root"]),
        (NORM, [150, 2], {}, ["square", "mean"]),
        (NORM, [400, 500], {}, ["square", "mean", "root"]),
        (NORM, [1e5, 2], {}, ["feed:x", "square", "mean", "root", "divide"]),
        (NORM, [1.1, 2.37], {"tolerance": 0}, ["feed:x", "square", "mean", "root", "divide"]),
        ("[a] t = Tanh(x) [up] u = Add(t, shift) [down] d = Sub(u, shift) [b] y = Neg(d)", [1, 2], {}, ["up", "down"]),
        (
            "[a] t = Tanh(x) [up] u = Add(t, shift) [down] d = Sub(u, shift) [b] y = Neg(d)",
            [1, 2],
            {"precision": "bfloat16", "backend": "torch:cpu"},
            ["up", "down"],
        ),
    ],
)
def test_it_finds_the_ops_that_overflow_or_lose_digits(body, x, options, ops):
    kept = opstep.keep_float32(model_of(body), [np.float32(x)], **options)
    assert kept.ops == ops and kept.ok
    assert [finding.op.name for finding in kept.findings] == ops
    assert json.loads(json.dumps(kept.to_dict()))["ops"] == ops


def test_an_op_inside_a_function_is_named_by_its_call():
    function = f'<domain: "local", opset_import: ["": 21]> Norm (x) => (y) {{ {NORM} }}'
    kept = opstep.keep_float32(model_of("[flip] n = Neg(x) [norm] y = local.Norm(n)", function), [np.float32([300, 2])])
    assert kept.ops == ["norm"] and kept.ok


def test_it_says_when_the_file_lacks_the_names():
    kept = opstep.keep_float32(model_of("s = Mul(x, x) y = Sqrt(s)"), [np.float32([300, 2])])
    assert kept.ok and "name the nodes" in kept.findings[0].message


def test_an_interrupt_gives_the_best_set_so_far(monkeypatch):
    def advance(self, detail="", count=1):
        if "kept so far" in detail:
            raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "advance", advance)
    body = "[a] t = Tanh(x) [up] u = Add(t, shift) [down] d = Sub(u, shift) [b] y = Neg(d)"
    kept = opstep.keep_float32(model_of(body), [np.float32([1, 2])])
    assert kept.interrupted and kept.ok and {"up", "down"} < set(kept.ops)
    assert repr(kept).startswith("Interrupted")


def test_bad_arguments():
    for options, message in [({"tolerance": -1}, "from 0 up"), ({"precision": "float64"}, "bfloat16")]:
        with pytest.raises(opstep.Error, match=message):
            opstep.keep_float32(model_of(NORM), [np.float32([1])], **options)
    with pytest.raises(opstep.Error, match="even in float32"):
        opstep.keep_float32(model_of("y = Transpose<perm = [1, 0]>(x)"), [np.float32([1])])


def test_a_ruined_row_and_a_wrong_integer_are_not_averaged_away():
    rows = parse("""g (float[n, 4] x) => (float[n, 4] y) <int64[1] last = {1}> {
        s = Mul(x, x) m = ReduceMean(s, last) r = Sqrt(m) y = Div(x, r) }""")
    x = np.ones((20000, 4), np.float32)
    x[7] = 300
    kept = opstep.keep_float32(rows, x, margin=1)
    assert kept.ok and opstep.diagnose(rows, x, precision="float16", float32_ops=kept.ops).ok
    count = parse("g (int64[1] n) => (int64[1] y) { f = Cast<to = 1>(n) a = Abs(f) y = Cast<to = 7>(a) }")
    session = opstep.keep_float32(count, np.array([4099])).session
    session.cont()
    assert session.outputs["y"] == 4099


def test_a_sum_that_a_gpu_would_overflow_is_kept():
    model = parse("g (float[1, 1, 112, 112] x) => (float[1, 1, 1, 1] y) { [pool] y = GlobalAveragePool(x) }")
    kept = opstep.keep_float32(model, np.full((1, 1, 112, 112), 9, np.float32))
    assert kept.ops == ["pool"] and "running sum" in kept.findings[0].message


def test_a_mask_is_no_reason_to_keep_an_op():
    model = parse("g (float[2] x) => (float[2] y) <float[2] mask = {0, -3e38}> { s = Add(x, mask) y = Softmax(s) }")
    assert opstep.keep_float32(model, np.float32([1, 2])).ops == []


def test_an_infinity_that_float32_has_too_is_no_reason_to_keep_an_op():
    model = model_of("[log] l = Log(x) [scale] s = Mul(l, shift) [squash] y = Sigmoid(s)")
    assert opstep.keep_float32(model, np.float32([0, 2])).ops == []
    assert opstep.keep_float32(model, np.float32([0, 1000])).ops == ["scale", "squash"]


def test_every_feed_counts_and_a_held_out_one_that_fails_is_named(monkeypatch):
    monkeypatch.setattr(feed_store, "MEMORY_BYTES", 8)
    feeds = {name: np.float32([size, 2]) for name, size in [("a", 1), ("loud", 900), ("c", 3), ("d", 4)]}
    kept = opstep.keep_float32(model_of(NORM), feeds=feeds)
    assert kept.ok and kept.ops == ["square", "mean", "root"] and kept.error < 1e-3 < kept.held_out_error
    assert kept.findings[0].kind == "held-out" and "loud" in kept.findings[0].message
    assert "<svg" in kept._repr_html_()


def test_workers_find_the_same_set():
    feeds = [np.float32([size, 2]) for size in (400, 1, 3)]
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        kept = opstep.keep_float32(model_of(NORM), feeds=iter(feeds), executor=pool)
    assert kept.ok and kept.ops == ["square", "mean", "root"] and kept.held_out_error < 1e-3


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_integers_that_pass_through_floats_hold_beyond_the_feeds(precision):
    model = parse("""g (int64[1] n, float[1] x) => (int64[1] half, float[1] y) <float k = {0.5}> {
        [in] f = Cast<to = 1>(n) [halve] h = Mul(f, k) [out] half = Cast<to = 7>(h)
        [scale] s = Mul(x, f) [index] i = Cast<to = 7>(s) [back] y = Cast<to = 1>(i) }""")
    kept = opstep.keep_float32(model, [np.array([8]), np.float32([1])], precision=precision)
    assert kept.ops == ["in", "halve", "out"]
    session = opstep.debug(model, [np.array([8198]), np.float32([1])], precision=precision, float32_ops=kept.ops)
    session.cont()
    assert session.outputs["half"] == 4099


def test_a_branch_that_no_feed_takes_is_called_unchecked():
    model = parse("""g (float[2] x, bool flag) => (float[2] y) { y = If(flag) <
        then_branch = a () => (float[2] u) { [taken] u = Neg(x) },
        else_branch = b () => (float[2] v) { [idle] v = Exp(x) }> }""")
    feeds = [[np.float32([1, 2]), np.array(flag)] for flag in (True, False)]
    (finding,) = opstep.keep_float32(model, feeds[0]).findings
    assert finding.kind == "unchecked" and finding.op.name == "idle"
    assert not opstep.keep_float32(model, feeds=feeds).findings
