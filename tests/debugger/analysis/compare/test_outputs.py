"""Which outputs count, near ties, what is said of two feeds, and the reference's side for the panels."""

import gc
import weakref

import numpy as np
import pytest

import opstep
from opstep.analysis.compare.comparison import _compare
from opstep.analysis.compare.feeds import relation
from opstep.analysis.compare.reference import from_run
from opstep.analysis.compare.result import counterparts_of
from opstep.analysis.progress import Progress
from opstep.session import record_run
from tests.debugger.analysis.compare.small import answer, compare, model, noise, said
from tests.debugger.analysis.compare.test_compare import renamed
from tests.debugger.analysis.compare.test_proof import IMAGE, channels_last
from tests.programs import counter

X = noise(6, 10)


def heads(outputs="a, b", second="Cos"):
    return model(f"(float[6, 10] x) => ({outputs})", f"h = Tanh(x)  a = Sin(h)  b = {second}(h)")


def test_outputs_picks_those_that_count():
    assert answer(compare(heads(second="Exp"), heads(), X)) == "b"
    assert compare(heads(second="Exp"), heads(), X, outputs="a").ok
    assert compare(heads(second="Exp"), heads(), X, outputs=["h", "a"]).ok
    assert answer(compare(heads(second="Exp"), renamed(heads()), X, outputs=["b"])) == "b"


@pytest.mark.parametrize(("outputs", "message"), [("c", 'names "c".* "a", "b"'), ([], "one or more"), (3, "not 3")])
def test_bad_outputs(outputs, message):
    with pytest.raises(opstep.Error, match=message):
        compare(heads(), heads(), X, outputs=outputs)


def test_an_output_of_the_reference_that_the_session_lacks():
    lacking = model("(float[6, 10] x) => (a)", "h = Tanh(x)  a = Sin(h)")
    for reference in (opstep.debug(heads(), X), opstep.run(heads(), X)):
        result = opstep.compare(opstep.debug(lacking, X), reference)
        assert (result.ok, result.suspects, result.findings[0].kind) == (False, [], "missing")
        assert "outputs=['a']" in result.findings[0].advice
        assert opstep.compare(opstep.debug(lacking, X), reference, outputs=["a"]).ok


def test_a_session_that_fetches_other_values_has_lost_no_output():
    assert opstep.compare(opstep.debug(heads(), X, fetch="h"), opstep.debug(heads(), X)).ok


def test_a_lost_last_op_is_not_blamed_on_the_one_before():
    whole = model("(float[6, 10] x) => (y)", "h = Tanh(x)  y = Sigmoid(h)")
    result = compare(model("(float[6, 10] x) => (y)", "y = Tanh(x)"), whole, X)
    assert answer(result) == ["y"] and "does more after" in result.summary and "Sigmoid" in said(result)


def test_an_output_in_another_layout_differs_and_blames_no_arithmetic():
    turned = model("(float[10, 6] x) => (y)", "y = Exp(x)")
    result = compare(turned, renamed(model("(float[6, 10] x) => (y)", "y = Exp(x)")), X.T, X)
    assert not result.ok and result.culprit is None and "in another layout" in said(result)


def test_a_ruined_channel_names_its_op_and_not_the_larger_error():
    def graph(gain, act):
        body = f"large = Mul(x, gain)  small = {act}(x)  y = Concat<axis = 0>(large, small)"
        return model("(float[6, 10] x) => (y)", body, gain=gain)

    result = compare(graph(10010.0, "Sigmoid"), graph(10000.0, "Tanh"), X, tolerance=0.01)
    assert answer(result) == "small" and "though all of [12,10] is off by 0.001" in result.summary


def picker(op="Identity"):
    return model(
        "(float[2, 40] x) => (y)", f"h = {op}(x)  top = ArgMax<axis = 1>(h)  y = Gather(table, top)", table=noise(40, 3)
    )


def test_a_near_tie_differs_and_blames_nothing():
    scores = noise(2, 40)
    scores[1, 5], scores[1, 30] = 7, 7.001
    result = opstep.compare(opstep.debug(picker(), scores, precision="float16"), opstep.debug(picker(), scores))
    assert (result.ok, result.suspects, result.findings[0].kind) == (False, [], "tie")
    assert 'ArgMax "top"' in result.findings[0].message


def test_a_choice_that_a_fault_flips_is_no_tie():
    assert answer(compare(picker("Neg"), picker(), noise(2, 40))) == "h"


PICTURE = np.random.default_rng(0).integers(0, 256, (1, 3, 5, 7)).astype(np.float32)
MEANS, SIZES = np.float32([120, 115, 100]).reshape(3, 1, 1), np.float32([50, 40, 25]).reshape(3, 1, 1)


@pytest.mark.parametrize(
    ("ours", "words"),
    [
        (PICTURE[:, ::-1], "with axis 1 reversed"),
        (PICTURE[:, [1, 2, 0]], "with the channels of axis 1 in the order [1, 2, 0]"),
        (PICTURE / 255, "divided by 255"),
        (PICTURE - 128, "minus 128"),
        (PICTURE / 127.5 - 1, "divided by 127.5 minus 1"),
        ((PICTURE - MEANS) / SIZES, "each channel of axis 1: times [0.02, 0.025, 0.04] plus [-2.4, -2.875, -4]"),
        (PICTURE[:, ::-1] * 2, "with axis 1 reversed, and times 2"),
        (PICTURE.transpose(0, 2, 3, 1), "in another layout, transposed by [0, 2, 3, 1]"),
        (
            PICTURE.transpose(0, 2, 3, 1).reshape(PICTURE.shape),
            "transpose was meant: its numbers are in the order of [1,5,7,3]",
        ),
    ],
)
def test_the_relation_between_two_feeds(ours, words):
    assert words in relation(ours, PICTURE).message
    open_sizes = model("(float[n, c, h, w] x) => (y)", "y = Softmax<axis = 1>(x)")
    result = compare(open_sizes, open_sizes, ours, PICTURE) if "minus 128" not in words else None
    assert result is None or (answer(result) == "feed:x" and words in result.findings[0].message)


def test_unrelated_feeds_get_no_relation():
    assert relation(noise(1, 3, 5, 7), PICTURE) is None
    assert relation(np.float32([1, 5]), np.float32([2, 3])) is None


def test_an_inherited_feed_is_not_guilty():
    def graph(op):
        return model("(float[6, 10] x, float[6, 10] state) => (y)", f"h = {op}(x)  y = Add(h, state)")

    def compared(op, inherited=()):
        session = opstep.debug(graph(op), {"x": X, "state": X * 50})
        other = record_run(opstep.debug(graph("Tanh"), {"x": X, "state": X}))
        run = record_run(session)
        return _compare(session, run, from_run(run, other), None, Progress("", quiet=True), None, inherited)

    assert answer(compared("Sin")) == "feed:state"
    assert answer(compared("Exp", inherited={"state"})) == "h"
    assert compared("Tanh", inherited={"state"}).findings[0].kind == "inherited"


def test_a_counterpart_comes_in_the_sessions_layout():
    result = channels_last(act="Elu")
    row = next(row for row in result.rows if row.variable == "r")
    result.session.seek(row.position)
    expected = np.maximum(np.asarray(result.session.scope["last"]), 0)
    np.testing.assert_allclose(counterparts_of(result).at(row.position - 1, "r").value(), expected, atol=1e-6)
    assert expected.shape[1:3] == IMAGE.shape[2:] and not counterparts_of(result).unpaired


def test_each_iteration_has_its_counterpart_and_the_session_is_not_held():
    result = opstep.compare(opstep.debug(*counter(4)), opstep.debug(*counter(4)))
    run, counterparts = record_run(result.session), counterparts_of(result)
    written = [(step.position, ref) for step in run.steps if step.occurrence[1:] for ref in step.outputs]
    assert len(written) > 4
    for position, ref in written:
        assert np.array_equal(counterparts.at(position, ref.name).value(), run.value(ref))
    session = weakref.ref(result.session)
    del result, run
    gc.collect()
    assert session() is None
