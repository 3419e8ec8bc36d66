import numpy as np
import pytest

import opstep
from opstep.analysis.calls import screening
from tests.debugger.analysis.calls import faults
from tests.debugger.generation.decoders import decoder
from tests.programs import parse


def streamed(model, inputs, state, **options):
    session = opstep.debug(model, {"x": inputs[0], "state": state}, **options)
    for x in inputs[1:]:
        if session.cont().reason != "done":
            return session
        session.restart({"x": x}, carry=True)
    session.cont()
    return session


def rows(count, **odd):
    return [np.float32([odd.get(f"call{n}", 1)]) for n in range(1, count + 1)]


GROWING = parse("""g (float[1] x, float[n] state) => (float y, float[m] stateN) {
    [root] root = Sqrt(x)  [keep] stateN = Concat<axis = 0>(state, root)
    [sum] y = ReduceSum<keepdims = 0>(stateN) }""")


@pytest.mark.parametrize("backend", ["numpy", "onnxruntime"])
def test_a_nan_is_blamed_on_the_call_that_made_it(backend):
    session = streamed(GROWING, rows(40, call7=-1), np.float32([0]), backend=backend)
    result = opstep.diagnose(session)
    assert (result.call, result.culprit.name, session.call) == (7, "root", 40)
    assert result.summary.endswith("in call 7.") and result.findings[0].message.startswith("Call 7: Sqrt")


def test_explain_goes_to_that_call_without_stepping_those_between():
    result = streamed(GROWING, rows(40, call7=-1), np.float32([0])).explain("y")
    assert (result.call, result.origin.name, result.findings[0].call) == (7, "root", 7)
    assert "call 7, step" in repr(result) and "call 40, step" in repr(result)


def test_explain_follows_a_copied_number_through_a_small_history():
    shift = parse("""g (float[1] x, float[3] state) => (float[3] stateN) <int64[1] a = {1}, int64[1] b = {3}> {
        rest = Slice(state, a, b)  stateN = Concat<axis = 0>(rest, x) }""")
    session = streamed(shift, rows(9, call7=5), np.zeros(3, "f"), history_bytes=100)
    result = session.explain("stateN", 0)
    assert result.call == 7 and 'the feed "x"' in result.summary


HIDING = parse("""g (float[1] x, float[1] state) => (float[1] y, float[1] stateN) {
    [square] square = Mul(x, x)  size = Sqrt(square)  y = Div(x, size)  stateN = Add(state, y) }""")


def test_an_overflow_that_no_output_shows_is_found_in_an_earlier_call():
    result = opstep.diagnose(streamed(HIDING, rows(12, call5=300), np.float32([0]), precision="float16"))
    assert (result.call, result.culprit.name) == (5, "square")


def test_calls_that_were_only_screened_are_named(monkeypatch):
    monkeypatch.setattr(screening, "STEPS_SCANNED", 10)
    result = opstep.diagnose(faults.generate(decoder(), 6))
    assert result.ok and "calls 1 to 5" in next(each.message for each in result.findings if each.kind == "screened")


def test_an_infinity_that_is_harmless_at_first():
    model = parse("""g (float[1] x, float[1] state) => (float[1] y, float[1] stateN) <float big = {300}> {
        stateN = Add(state, x)  wide = Mul(x, big)  [square] square = Mul(wide, wide)
        small = Div(stateN, square)  y = Add(small, x) }""")
    inputs = rows(30)
    session = streamed(model, inputs[:18], np.float32([0]), precision="float16")
    assert opstep.diagnose(session).ok
    session.restart({"x": inputs[0], "state": np.float32([30000])}, carry=True)
    for x in inputs[19:]:
        session.cont()
        session.restart({"x": x}, carry=True)
    result = opstep.diagnose(session)
    assert (result.call, result.culprit.name) == (19, "square")


def test_a_carried_counter_is_traced_to_the_op_that_wrote_it():
    model = parse(
        """g (float[1] x, int64 state) => (float y, int64 stateN) <int64 one = {1}> {
        table = Tile(x, twenty)  [look] y = Gather(table, state)  [count] stateN = Add(state, one) }""".replace(
            "<int64 one", "<int64[1] twenty = {20}, int64 one"
        )
    )
    session = streamed(model, rows(30), np.int64(0))
    result = opstep.diagnose(session)
    assert (result.call, result.culprit.name) == (21, "look")
    assert [(each.op.name, each.call) for each in result.findings if "carried" in each.message] == [("count", 20)]
    assert "not followed" in session.explain("state", ()).summary


def test_a_feed_that_does_not_fit_a_later_call():
    session = streamed(GROWING, rows(3), np.float32([0]))
    with pytest.warns(UserWarning, match="does not fit"):
        session.restart({"x": np.float32([1, 2])}, carry=True)
    session.seek_call(1)
    result = opstep.diagnose(session)
    assert (result.call, result.findings[0].kind, result.findings[0].call) == (4, "feed", 4)


@pytest.mark.parametrize("plant", [faults.short_table, faults.fused_short_table])
@pytest.mark.parametrize("at", [12, pytest.param(1024, marks=pytest.mark.slow)])
def test_a_short_table_is_found_from_any_call(plant, at):
    fault = plant(at)
    session = fault.session()
    session.seek_call(2)
    result = opstep.diagnose(session)
    assert (result.call, result.culprit.name) == (fault.call, fault.culprit)
    assert result.findings[0].message.count("Call") == 1
