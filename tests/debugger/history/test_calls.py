"""One history over the calls of a stateful model."""

import random
import tracemalloc

import numpy as np
import pytest

import opstep
from opstep.session import stepper_of
from tests.backends import STAND_IN
from tests.programs import parse, picture

RECURRENT = """
    recurrent (float[2] x, float[2] h0, float[n, 2] past) => (float[2] y, float[2] hn, float[m, 2] present)
    <float[2] w = {0.5, -0.25}, int64[1] first = {0}> {
        [noise] jitter = NOISE(x)
        [decay] kept = Mul(h0, w)
        [mix] mixed = Add(kept, jitter)
        [state] hn = LeakyRelu<alpha = 0.5>(mixed)
        [row] row = Unsqueeze(hn, first)
        [grow] present = Concat<axis = 0>(past, row)
        [read] y = ReduceSum<keepdims = 0>(present, first)
    }"""
NOISY, PLAIN = (opstep.load(parse(RECURRENT.replace("NOISE", op))) for op in ("RandomUniformLike", "Sin"))
START = {"x": np.float32([1, 2]), "h0": np.zeros(2, "f"), "past": np.zeros((0, 2), "f")}
LENGTH = 13


def chunk(call):
    return {"x": np.float32([call, 1 - call])}


def called(count, program=NOISY, **options):
    """A session at the end of its last call, and the outputs of each."""
    session, outputs = opstep.debug(program, START, **options), []
    for call in range(1, count + 1):
        if call > 1:
            session.restart(chunk(call), carry=True)
        session.cont()
        outputs.append(session.outputs)
    return session, outputs


@pytest.mark.parametrize("budget", [0, 100, 1 << 30])
def test_every_call_comes_back(budget):
    session, outputs = called(9, history_bytes=budget)
    for call in (4, 1, 9, 8, 2, 7):
        stop = session.seek_call(call)
        assert (session.call, session.calls, session.position, stop.call) == (call, 9, 0, call)
        assert stop.message.startswith(f"Call {call}.")
        assert session.cont().reason == "done" and session.call == call
        np.testing.assert_equal(session.outputs, outputs[call - 1])
    with pytest.raises(opstep.Error, match="calls 1 to 9 are recorded"):
        session.seek_call(10)


def test_each_call_draws_its_own_numbers_and_the_first_those_of_a_plain_run():
    session, outputs = called(3)
    drawn = []
    for call in (1, 2, 3):
        session.seek_call(call)
        session.cont()
        drawn.append(tuple(session.scope["jitter"].numpy()))
    assert len(set(drawn)) == 3
    np.testing.assert_equal(outputs[0], opstep.run(NOISY, START))


def test_back_and_step_cross_from_call_to_call():
    session, outputs = called(3)
    session.seek_call(3)
    session.back()
    assert (session.call, session.position, session.done) == (2, LENGTH, True)
    np.testing.assert_equal(session.outputs, outputs[1])
    session.step()
    assert (session.call, session.position, session.calls) == (3, 0, 3)


def test_breakpoints_are_found_in_earlier_and_later_calls():
    session, _ = called(6)
    session.break_at("noise", when=lambda x: x[0] in (2, 5))
    assert [(session.reverse_cont().reason, session.call) for _ in range(3)] == [
        ("breakpoint", 5),
        ("breakpoint", 2),
        ("start", 1),
    ]
    assert [(session.cont().reason, session.call) for _ in range(3)] == [
        ("breakpoint", 2),
        ("breakpoint", 5),
        ("done", 6),
    ]


def test_hits_are_counted_over_calls_that_were_jumped():
    session, _ = called(6)
    session.break_at("mix", hit=5)
    session.seek_call(1)
    session.seek_call(4)
    assert (session.cont().reason, session.call) == ("breakpoint", 5)


def test_the_shape_watch_knows_the_call_before():
    session, _ = called(4)
    session.watch("shape", on="present")
    session.seek_call(3)
    assert "changed shape from [2,2] to [3,2]" in session.cont().message


def test_an_edit_drops_the_later_calls_and_undo_brings_them_back():
    session, outputs = called(5)
    session.seek_call(2)
    session.run_to("state")
    assert "with its 3 later calls" in session.set("mixed", [9, 9]).message and session.calls == 2
    session.cont()
    session.restart(chunk(3), carry=True)
    session.cont()
    assert session.outputs["present"][1].tolist() == [9, 9]
    session.undo()
    assert (session.call, session.calls) == (2, 5)
    session.seek_call(5)
    session.cont()
    np.testing.assert_equal(session.outputs, outputs[4])


def test_edits_to_weights_and_ops_hold_in_the_calls_that_follow():
    session, _ = called(2, PLAIN)
    session.set("w", [0, 0])
    session.set_op("state", {"alpha": 0.0})
    for call in (3, 4):
        session.restart(chunk(call), carry=True)
        session.cont()
    np.testing.assert_allclose(session.outputs["hn"], np.maximum(np.sin(chunk(4)["x"]), 0), rtol=1e-6)
    session.seek_call(2)
    assert session.scope["w"].numpy().tolist() == [0.5, -0.25]


def test_a_carried_value_stays_on_its_device():
    session, _ = called(1, PLAIN, backend=STAND_IN)
    computed = session.scope["present"]
    session.restart(chunk(2), carry=True)
    assert session.scope["feed"][2] is computed and computed.place != "cpu"


def test_a_carried_value_that_does_not_fit_is_named_and_can_be_set():
    session, _ = called(1)
    with pytest.warns(UserWarning, match='"h0": expected float32\\[2\\], given float32\\[1,2\\]'):
        assert session.restart(carry={"present": "h0"}).reason == "error"
    session.set("h0", [1, 1])
    assert session.cont().reason == "done"


def test_a_cache_that_only_grows_is_kept_once():
    model = parse("""g (float[1, 4096] row, float[n, 4096] past) => (float[m, 4096] present) {
        present = Concat<axis = 0>(past, row) }""")
    row, count = np.ones((1, 4096), "f"), 100
    session = opstep.debug(model, {"row": row, "past": row[:0]})
    tracemalloc.start()
    for call in range(count):
        session.cont()
        session.restart({"row": row * call}, carry=True)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    # The cache, each call's row, and two caches that the pool may hold idle. Every call's own would be 50 caches.
    assert held < 5 * count * row.nbytes
    session.seek_call(40)
    assert session.scope["feed"][1].numpy()[:, 0].tolist() == [1, *range(38)]


def test_carried_values_stay_within_their_share_of_the_budget():
    session, _ = called(40, history_bytes=400)
    calls = stepper_of(session).calls
    assert 0 < sum(calls[number].carried_bytes for number in range(1, 41)) <= 100


@pytest.mark.parametrize("seed", range(16))
def test_any_sequence_of_commands_agrees_with_calls_made_afresh(seed, tmp_path):
    """The fresh session is kept from whole runs by a breakpoint that never stops."""
    rng = random.Random(seed)
    program, backend = [(NOISY, "numpy"), (PLAIN, "onnxruntime")][seed % 2]
    session = opstep.debug(program, START, backend=backend, history_bytes=rng.choice([0, 200, 1 << 30]))
    edits, call, position, calls, undone = [], 1, 0, 1, []
    for _ in range(30):
        command = rng.choice(["next", "next", "next", "call", "seek", "back", "cont", "set", "undo", "fork", "save"])
        if command == "next" and call == calls:
            session.seek(LENGTH) if rng.random() < 0.3 or position else session.cont()
            session.restart(chunk(call + 1), carry=True)
            call, position, calls = call + 1, 0, call + 1
        elif command == "call":
            call, position = rng.randint(1, calls), 0
            session.seek_call(call)
        elif command == "seek":
            session.seek(position := rng.randint(0, LENGTH))
        elif command == "back":
            session.back()
            call, position = (call - 1, LENGTH) if call > 1 and not position else (call, max(position - 1, 0))
        elif command == "cont" and position < LENGTH:
            session.cont()
            position = LENGTH
        elif command == "set":
            name, value = "w" if position < 2 else rng.choice(["w", "h0"]), [rng.random(), rng.random()]
            session.set(name, value)
            undone.append((call, position, edits, calls))
            edits, calls = (
                [*(edit for edit in edits if edit[:2] <= (call, position)), (call, position, name, value)],
                call,
            )
        elif command == "undo" and undone:
            session.undo()
            call, position, edits, calls = undone.pop()
        elif command == "fork":
            session = session.fork()
        elif command == "save":
            session.save(tmp_path / "saved")
            session, undone = opstep.restore(tmp_path / "saved"), []
        assert (session.call, session.position, session.calls) == (call, position, calls)
        if rng.random() < 0.5:
            assert picture(session) == picture(afresh(program, backend, edits, call, position))


def afresh(program, backend, edits, last_call, last_position):
    session = opstep.debug(program, START, backend=backend)
    session.break_at("read", when=lambda *inputs: False)
    for call in range(1, last_call + 1):
        if call > 1:
            session.restart(chunk(call), carry=True)
        for position in range(1 + (last_position if call == last_call else LENGTH)):
            if position:
                session.step()
            for *_, name, value in (edit for edit in edits if edit[:2] == (call, position)):
                session.set(name, value)
    return session
