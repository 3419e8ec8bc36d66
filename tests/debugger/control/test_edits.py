import json

import numpy as np
import pytest

import opstep
from opstep.control.carry import guess_carry
from tests.programs import counter, diamond, nested, parse


def result(session):
    assert session.cont().reason == "done"
    return session.outputs["y"].tolist()


@pytest.mark.parametrize(
    ("name", "at", "expected"), [("a", 2, [15, 46]), ("w", 0, [6, 14]), ("x", 0, [55, 126]), ("x", 2, [51, 122])]
)
def test_set_affects_later_steps_and_can_be_undone(name, at, expected):
    model, feed = diamond()
    program, value = opstep.load(model), np.float32([5, 6])
    session = opstep.debug(program, feed)
    session.cont()
    session.seek(at)
    session.set(name, value)
    value[:] = 0
    assert result(session) == expected
    assert opstep.run(program, feed)["y"].tolist() == [11, 42] and feed["x"].tolist() == [1, 2]
    session.undo()
    assert session.position == at and result(session) == [11, 42]
    with pytest.raises(opstep.Error, match="no edit"):
        session.undo()


def test_an_edit_is_checked():
    session = opstep.debug(*diamond())
    session.seek(2)
    for name, value, complaint in [
        ("a", [1, 2, 3], "size 3, not 2"),
        ("a", np.array([1, 2]), "the dtype is int64"),
        ("a", [1e300, 0], "do not fit"),
        ("b", [1, 2], "not been written yet"),
        ("ww", [1, 2], 'Did you mean "w"'),
    ]:
        with pytest.raises(opstep.Error, match=complaint):
            session.set(name, value)
    with pytest.raises(opstep.Error, match="out of bounds"):
        session.set("a", 1, index=7)
    assert result(session) == [11, 42]


def test_fix_retry_and_go_on():
    session = opstep.debug(*diamond())
    session.seek(3)
    session.set("b", [1, 2, 3], check=False)
    stop = session.cont()
    assert stop.reason == "error" and '"b" was edited at step 3' in stop.message
    session.set("b", [100, 200], check=False)
    assert result(session) == [110, 240]


def test_going_back_past_an_edit_restores_the_value_and_keeps_the_edit():
    session = opstep.debug(*diamond())
    session.seek(2)
    session.set("x", 0, index=1)
    session.back()
    assert session.scope["x"][1] == 2
    assert "applies again" in session.step().message and session.scope["x"][1] == 0
    session.back()
    assert "with its 1 edit" in session.step("right").message


def test_a_weight_inside_a_loop_stays_edited():
    model = parse("""
        g (float x) => (float y) <int64 n = {3}, bool yes = {1}> {
            y = Loop<body = b (int64 i, bool go, float v) => (bool go, float next) <float w = {1}> {
                [add] next = Add(v, w)
            }>(n, yes, x)
        }""")
    session = opstep.debug(model, 0)
    session.seek_iteration(1, "Loop_0")
    session.set("w", 10)
    assert result(session) == 21


def test_set_op():
    model = parse("g (float[2] x) => (float[2] y) { [leak] y = LeakyRelu<alpha = 0.5>(x) }")
    session = opstep.debug(model, [-2, 2])
    with pytest.raises(opstep.Error, match='Did you mean "alpha"'):
        session.set_op("leak", {"alfa": 1})
    for options, expected in [
        ({"attrs": {"alpha": 2.0}}, [-4, 2]),
        ({"function": lambda x: x * 3}, [-6, 6]),
        ({"function": lambda x, alpha: x + alpha}, [-1.5, 2.5]),
    ]:
        session.set_op("leak", **options)
        assert result(session) == expected
        session.undo()
    assert result(session) == [-1, 2]


def test_a_function_can_stand_in_for_a_whole_loop():
    session = opstep.debug(*counter())
    session.set_op("loop", function=lambda trips, going, x: x + 7)
    assert result(session) == [7, 7.5]


def test_a_fork_shares_values_and_nothing_else():
    session = opstep.debug(*diamond())
    session.seek(2)
    session.break_at("join")
    fork = session.fork()
    assert fork.scope["a"] is session.scope["a"]
    fork.set("w", [0, 0])
    fork.breakpoints[0].remove()
    assert result(fork) == [1, 2]
    assert session.position == 2 and session.cont().reason == "breakpoint" and result(session) == [11, 42]


@pytest.mark.parametrize(
    ("feed", "fetch", "paired"),
    [
        ("state", "stateN", True),
        ("h0", "hn", True),
        ("past_key_values.0.key", "present.0.key", True),
        ("cache_in", "cache_out", True),
        ("past_key_values.0.key", "present.1.key", False),
        ("input", "output", False),
    ],
)
def test_carry_pairs_by_name(feed, fetch, paired):
    program = opstep.load(parse(f'g (float "{feed}") => (float "{fetch}") {{ "{fetch}" = Neg("{feed}") }}'))
    assert guess_carry(program) == ({fetch: feed} if paired else {})


def test_a_cache_that_grows_is_carried():
    model = parse("g (float[1] token, float[n] past) => (float[m] present) { present = Concat<axis = 0>(past, token) }")
    session = opstep.debug(model, {"token": [0], "past": []})
    with pytest.raises(opstep.Error, match="has not finished"):
        session.restart([1], carry=True)
    for token in (1, 2):
        session.cont()
        session.restart([token], carry=True)
    session.cont()
    assert session.outputs["present"].tolist() == [0, 1, 2]


def test_profile(tmp_path):
    session = opstep.debug(*opstep.examples.shapes())
    session.cont()
    profile = session.profile()
    ops, modules = {row.name: row for row in profile.ops}, {row.name: row for row in profile.modules}
    assert ops["/edges/Conv"].bytes == 4 * 48 * 48 * 4
    assert modules["head"].steps == 5
    assert modules["head"].seconds == pytest.approx(sum(row.seconds for name, row in ops.items() if "/head/" in name))
    assert "/edges/Conv" in repr(profile) and "/edges/Conv" in profile._repr_html_()

    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = {event["name"]: (event["ts"], event["ts"] + event["dur"]) for event in events}
    assert len(events) == session.position + len(modules)
    assert spans["head/norm"] == (spans["/head/norm/ReduceL2"][0], spans["/head/norm/Div"][1])

    looping = opstep.debug(*nested())
    looping.cont()
    assert {row.name: row.steps for row in looping.profile().ops}["emit"] == 9
