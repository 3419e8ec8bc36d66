import numpy as np
import pytest

import opstep
from tests.programs import counter, diamond, nested, parse


def all_stops(session):
    names = []
    while (stop := session.cont()).reason != "done":
        assert stop.reason in ("breakpoint", "watch"), stop
        names.append(stop.op.name)
    return names


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"name": "/edges/A*"}, ["/edges/Abs", "/edges/AveragePool"]),
        ({"type": "Softmax"}, ["/attention/Softmax", "/head/Softmax"]),
        ({"type": "feed"}, ["feed:image"]),
        ({"module": "head.norm"}, ["/head/norm/ReduceL2", "/head/norm/Div"]),
        (
            {"module": "attention", "type": "M*"},
            ["/attention/scores/MatMul", "/attention/scores/Mul", "/attention/MatMul", "/attention/Mul"],
        ),
        ({"type": "MatMul", "hit": 2}, ["/attention/MatMul"]),
        ({"type": "Softmax", "when": lambda x: x.ndim == 2}, ["/head/Softmax"]),
    ],
)
def test_what_a_breakpoint_selects(options, expected):
    session = opstep.debug(*opstep.examples.shapes())
    session.break_at(**options)
    assert all_stops(session) == expected
    session.restart()
    assert all_stops(session) == expected


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"name": "jion"}, 'Did you mean "join"'),
        ({"type": "neg"}, 'Did you mean "Neg"'),
        ({"name": "left", "type": "Add"}, "No op matches all"),
        ({}, "needs a name"),
        ({"name": "left", "hit": 0}, "from 1 up"),
        ({"when": "x > 0"}, "must be a function"),
    ],
)
def test_bad_breakpoints(options, complaint):
    session = opstep.debug(*diamond())
    with pytest.raises(opstep.Error, match=complaint):
        session.break_at(**options)
    assert not session.breakpoints


def test_hit_counts_belong_to_the_run_and_not_to_the_path_taken():
    session = opstep.debug(*counter(10))
    session.seek(12)
    session.break_at("add", hit=7)
    for start in (12, 0):
        session.seek(start)
        session.cont()
        assert session.scope["value"][0] == 6
        assert session.cont().reason == "done"


def test_hit_counts_go_on_through_the_calls_of_a_stateful_model():
    session = opstep.debug(*counter(2))
    session.break_at("loop", hit=40)
    while session.cont().reason == "done":
        session.restart(carry={"y": "x"})
    assert session.scope["x"][0] == 78
    session.restart()
    assert session.cont().reason == "breakpoint"


def test_a_breakpoint_on_a_loop_stops_once():
    session = opstep.debug(*nested())
    session.break_at(type="Loop")
    assert all_stops(session) == ["loop"]


def test_disable_and_remove():
    session = opstep.debug(*diamond())
    left, right, _ = (session.break_at(name) for name in ("left", "right", "join"))
    left.enabled = False
    right.remove()
    assert len(session.breakpoints) == 2 and all_stops(session) == ["join"]
    assert opstep.debug(*diamond()).breakpoints == []


def test_a_predicate_that_raises_stops_there():
    session = opstep.debug(*diamond())
    session.break_at("deep", when=lambda a: a[5] > 0)
    session.watch(lambda array: session.step(), on="c")
    stop = session.cont()
    assert (stop.reason, stop.op.name, type(stop.error)) == ("breakpoint", "deep", IndexError)
    assert "IndexError" in stop.message
    stop = session.cont()
    assert (stop.reason, stop.op.name) == ("watch", "right") and "cannot move" in stop.message


WATCHED = parse("""
    g (float[4] x) => (float[4] y, float[4] z) <float big = {70000}> {
        [relu] r = Relu(x)
        [log] l = Log(r)
        [neg] n = Neg(l)
        [sum] s = Add(l, n)
        [tanh] y = Tanh(s)
        [grow] g = Mul(x, big)
        [same] h = Identity(g)
        [cancel] d = Sub(g, h)
        [abs] z = Abs(d)
    }""")


@pytest.mark.parametrize("budget", [0, 1 << 30])
@pytest.mark.parametrize(
    ("condition", "options", "expected"),
    [
        ("nan", {}, ["sum"]),
        ("nan", {"on": "y"}, ["tanh"]),
        ("inf", {}, ["log"]),
        ("fp16_overflow", {}, ["log", "grow"]),
        ("zeros", {}, ["cancel"]),
        ("zeros", {"share": 0.5, "on": ["r", "z"]}, ["relu", "abs"]),
        ("range", {"high": 10}, ["neg", "grow"]),
        (lambda array: (array == 70000).any(), {}, ["grow"]),
        ("shape", {}, []),
    ],
)
def test_watches_stop_where_a_condition_is_born(condition, options, expected, budget):
    session = opstep.debug(WATCHED, [1, -2, 3, -4], history_bytes=budget)
    session.watch(condition, **options)
    for _ in range(2):
        assert all_stops(session) == expected
        session.seek(0)


def test_a_watch_set_late_does_not_blame_an_heir_but_sees_a_bad_weight():
    session = opstep.debug(WATCHED, [1, -2, 3, -4])
    session.run_to("tanh")
    session.watch("nan")
    session.set("big", np.nan)
    assert all_stops(session) == ["grow"]


def test_a_breakpoint_right_after_a_watch_is_not_skipped():
    session = opstep.debug(WATCHED, [1, -2, 3, -4])
    session.watch("nan")
    session.break_at("tanh")
    assert all_stops(session) == ["sum", "tanh"]


def test_shape_watch():
    model = parse("""
        g (float[a] x) => (float[b] y) <int64 n = {3}, bool yes = {1}, int64[1] zero = {0}, int64[1] four = {4}> {
            y = Loop<body = b (int64 i, bool go, float[c] v) => (bool go, float[d] cut) {
                twice = Concat<axis = 0>(v, v)
                [cut] cut = Slice(twice, zero, four)
            }>(n, yes, x)
        }""")
    session = opstep.debug(model, [1])
    session.run_to("cut")
    session.step()
    session.watch("shape", on="cut")
    assert "from [2] to [4]" in session.cont().message
    assert session.cont().reason == "done"


@pytest.mark.parametrize(
    ("condition", "options"),
    [
        ("nans", {}),
        ("nan", {"on": "nothing"}),
        ("range", {}),
        ("nan", {"share": 0.5}),
        ("range", {"low": 2, "high": 1}),
    ],
)
def test_bad_watches(condition, options):
    with pytest.raises(opstep.Error):
        opstep.debug(*diamond()).watch(condition, **options)
