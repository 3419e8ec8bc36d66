import random
import weakref

import numpy as np
import pytest

import opstep
from opstep.runtime.dialects.onnx.dialect import DIALECT
from tests.oracle import check_op_by_op, check_outputs
from tests.programs import chain, counter, diamond, nested, parse, picture
from tests.real_models import model_path, tokens


def stops(session, commands):
    return [(stop := getattr(session, command)()).op and stop.op.name for command in commands.split()]


def order_of(session):
    names = []
    while not session.done:
        names.append(session.ready[0].name)
        session.step()
    return names


def test_step_back_and_continue():
    session = opstep.debug(*diamond())
    session.break_at("join")
    assert stops(session, "step step back cont cont") == ["left", "deep", "left", "join", None]
    assert session.stop.message == "Finished."
    np.testing.assert_array_equal(session.outputs["y"], [11, 42])
    assert session.step().reason == "done"


@pytest.mark.parametrize(("order", "expected"), [("program", "left deep right join"), ("fifo", "left right deep join")])
def test_orders(order, expected):
    assert order_of(opstep.debug(*diamond(), order=order)) == ["feed:x", *expected.split(), "fetch:y"]


def test_out_of_turn():
    session = opstep.debug(*diamond())
    session.step()
    with pytest.raises(opstep.Error, match='waits for "deep", "right"'):
        session.step("join")
    session.step(session.ready[1])
    assert [op.name for op in session.ready] == ["left"]
    with pytest.raises(opstep.Error, match="already run"):
        session.step("right")
    with pytest.raises(opstep.Error, match='Did you mean "left"'):
        session.step("lefty")


@pytest.mark.parametrize("seed", range(12))
def test_any_legal_order_gives_the_same_bits(seed):
    model, feed = nested(noise=True) if seed % 4 else (model_path("minilm"), tokens(8))
    program, choose = opstep.load(model), random.Random(seed).choice
    want = opstep.run(program, feed)
    session = opstep.debug(program, feed, order=choose(["program", "fifo"]))
    out_of_turn = 0
    while not session.done:
        op = choose(session.ready)
        out_of_turn += op is not session.ready[0]
        assert session.step(op).reason in ("step", "done")
    assert out_of_turn > 3
    assert {k: v.tobytes() for k, v in session.outputs.items()} == {k: v.tobytes() for k, v in want.items()}


def test_nested_control_flow_matches_onnx_runtime():
    check_outputs(*nested())
    assert check_op_by_op(*nested()) > 40


def test_step_enters_and_step_out_leaves_each_kind_of_block():
    session = opstep.debug(*nested())
    session.run_to("call/bend")
    assert session.scope["gap"].shape == (2,)
    assert stops(session, "step_out step_out step_out step_out step_out") == ["if", "emit", "loop", "last", None]


def test_back_leaves_each_kind_of_block():
    session = opstep.debug(*nested())
    pictures = []
    while not session.done:
        pictures.append(picture(session))
        session.step()
    assert max(len(scopes) for *_, scopes in pictures) == 6
    for earlier in reversed(pictures):
        session.back()
        assert picture(session) == earlier
    assert session.back().op.name == "feed:x"


def test_step_over_stays_in_its_block_but_obeys_breakpoints():
    session = opstep.debug(*nested())
    session.run_to("loop")
    assert stops(session, "step_over") == ["last"]
    session.restart()
    session.run_to("loop")
    session.break_at("lift")
    assert session.step_over().reason == "breakpoint"


def test_run_to_goes_round_a_loop_and_refuses_the_past():
    session = opstep.debug(*counter(3))
    for value in range(3):
        session.run_to("add")
        assert session.scope["value"][0] == value
    assert "did not reach" in session.run_to("add").message
    with pytest.raises(opstep.Error, match="already run"):
        session.run_to("loop")


@pytest.mark.parametrize("trips", [0, 1])
def test_short_loops(trips):
    model, feed = nested()
    check_outputs(model, {**feed, "trips": np.array(trips)})


def test_loop_without_a_condition_obeys_its_body_as_onnx_runtime_does():
    model = parse("""
        g (int64 n) => (int64[k] y) <int64 two = {2}> {
            y = Loop<body = b (int64 i, bool go) => (bool more, int64 out) {
                more = Less(i, two)
                out = Identity(i)
            }>(n, "")
        }""")
    check_outputs(model, {"n": np.array(9)})


def test_random_ops_differ_by_iteration_and_by_seed():
    session = opstep.debug(*nested(noise=True))
    session.cont()
    assert len({value.tobytes() for value in session.writes("wobble").values()}) == 9
    other = opstep.debug(*nested(noise=True), seed=1)
    other.cont()
    assert not np.array_equal(session.outputs["trail"], other.outputs["trail"])


def test_failing_op_keeps_its_inputs():
    model = parse("g (float[a, b] x, float[c, d] w) => (float[a, d] y) { h = Relu(x) [proj] y = MatMul(h, w) }")
    feed = {"x": np.ones((8, 64), np.float32), "w": np.ones((32, 10), np.float32)}
    session = opstep.debug(model, feed)
    stop = session.cont()
    assert (stop.reason, stop.op.name, session.ready[0].name) == ("error", "proj", "proj")
    assert all(part in stop.message for part in ['MatMul "proj"', "float32[8,64]", "float32[32,10]"])
    assert session.scope["h"].shape == (8, 64)
    with pytest.raises(opstep.Error, match="has not finished"):
        _ = session.outputs
    with pytest.raises(opstep.Error, match='MatMul "proj"'):
        opstep.run(model, feed)


def test_scope_chain_and_read_only_values():
    session = opstep.debug(*diamond())
    session.step()
    assert set(session.scope) == {"feed[0]", "x", "w"}
    assert set(session.scope.parent) == {"w"} and session.scope.parent.parent is None
    with pytest.raises(KeyError, match='not been written yet: Neg "left"'):
        session.scope["a"]
    for name in ("x", "w"):
        with pytest.raises(ValueError, match="read-only"):
            np.asarray(session.scope[name])[0] = 5
    session.cont()
    session.outputs["y"][:] = 0
    assert session.outputs["y"][0] == 11


def test_run_frees_each_value_after_its_last_use(monkeypatch):
    from opstep.runtime.execution import replay

    alive, most = weakref.WeakSet(), 0
    commit = replay.commit

    def counting(state, step, values):
        nonlocal most
        alive.update(values)
        most = max(most, len(alive))
        commit(state, step, values)

    monkeypatch.setattr(replay, "commit", counting)
    opstep.run(chain(50), np.float32([1]))
    assert most <= 3
    opstep.run(*counter(50))
    assert most <= 10


def test_a_standard_function_is_one_op_that_can_be_entered(monkeypatch):
    built_in = DIALECT.kernel
    monkeypatch.setattr(DIALECT, "kernel", lambda op: None if op.type == "Softsign" else built_in(op))
    session = opstep.debug(parse("g (float[2] x) => (float[2] y) { [soft] y = Softsign(x) }"), [1, -3])
    assert [op.type for op in session.program.ops] == ["feed", "Softsign", "fetch"]
    assert stops(session, "step step")[1].startswith("soft/")
    assert stops(session, "step_out cont") == ["fetch:y", None]
    np.testing.assert_array_equal(session.outputs["y"], [0.5, -0.75])


@pytest.mark.parametrize(
    "options",
    [{"order": "lifo"}, {"history_bytes": -1}, {"seed": "a"}, {"backend": "tpu"}, {"fetch": []}, {"fetch": 3}],
)
def test_bad_options(options):
    with pytest.raises(opstep.Error):
        opstep.debug(*diamond(), **options)
