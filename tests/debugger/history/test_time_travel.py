import gc
import random
import tracemalloc

import numpy as np
import pytest

import opstep
from opstep.history import checkpoints
from opstep.history import journal as history
from tests.backends import STAND_IN
from tests.programs import chain, counter, diamond, nested, picture
from tests.real_models import model_path, tokens

NOISY, FEED = nested(noise=True)
NOISY = opstep.load(NOISY)


@pytest.fixture
def short_memory(monkeypatch):
    """Let a run of a hundred steps outgrow its journal and its checkpoints."""
    monkeypatch.setattr(history, "MIN_JOURNAL", 3)
    monkeypatch.setattr(checkpoints, "MIN_SPACING", 5)


class Timeline:
    """What the session should have recorded: the ops in order, and the edits between them."""

    def __init__(self, options):
        self.options, self.ops, self.edits, self.position = options, [], [], 0
        self.dropped = []

    def fresh_run(self):
        session = opstep.debug(NOISY, FEED, **self.options)
        for position in range(self.position + 1):
            for at, edit in self.edits:
                if at == position:
                    edit(session)
            if position < self.position:
                if position == len(self.ops):
                    self.ops.append(session.ready[0].name)
                assert session.step(self.ops[position]).reason != "error"
        return session

    def branch(self, edit=None):
        """The run goes another way from here. What it drops can come back."""
        ops, edits = self.ops, self.edits
        self.cut()
        if len(ops) > self.position:
            self.dropped.append((self.position, ops, edits, self.edits[-1:], edit))

    def cut(self):
        self.ops = self.ops[: self.position]
        self.edits = [(at, edit) for at, edit in self.edits if at <= self.position]

    def undo(self):
        while self.dropped and self.dropped[-1][3:] == (self.edits[-1:], None):
            count = len(self.edits)
            self.position, self.ops, self.edits, *_ = self.dropped.pop()
            if len(self.edits) > count or not count:
                return
        self.position, edit = self.edits.pop()
        self.cut()
        if self.dropped and self.dropped[-1][4] is edit:
            _, self.ops, self.edits, *_ = self.dropped.pop()


def random_edit(session, rng):
    if rng.random() < 0.25:
        alpha = rng.random()
        return lambda s: s.set_op("call/bend", {"alpha": alpha})
    name = rng.choice(sorted(name for name, value in session.scope.items() if value.dtype == np.float32))
    value = np.random.default_rng(rng.randrange(99)).normal(size=session.scope[name].shape).astype(np.float32)
    return lambda s: s.set(name, value)


@pytest.mark.parametrize("seed", range(30))
def test_any_sequence_of_commands_agrees_with_a_fresh_run(seed, short_memory):
    rng = random.Random(seed)
    backend = ["numpy", "numpy", "numpy", STAND_IN, "onnxruntime"][seed % 5]
    options = {"order": rng.choice(["program", "fifo"]), "backend": backend}
    session = opstep.debug(NOISY, FEED, history_bytes=rng.choice([0, 3000, 30_000, 100_000, 1 << 30]), **options)
    timeline = Timeline(options)
    for _ in range(40):
        command = rng.choice(["step", "other", "other", "back", "back", "seek", "seek", "seek", "set", "undo", "fork"])
        if command in ("step", "other") and not session.done:
            op = session.ready[0] if command == "step" else rng.choice(session.ready)
            if timeline.ops[timeline.position :][:1] != [op.name]:
                timeline.branch()
                timeline.ops.append(op.name)
            session.step(None if command == "step" else op)
            timeline.position += 1
        elif command == "back":
            session.back()
            timeline.position = max(timeline.position - 1, 0)
        elif command == "seek":
            target = rng.randrange(110)
            session.seek(target)
            assert session.position == target or (session.done and session.position < target)
            timeline.position = session.position
        elif command == "set":
            edit = random_edit(session, rng)
            edit(session)
            timeline.branch(edit)
            timeline.edits.append((timeline.position, edit))
        elif command == "undo" and (timeline.edits or timeline.dropped):
            session.undo()
            timeline.undo()
        elif command == "fork":
            abandoned, session = session, session.fork()
            abandoned.seek(rng.randrange(50))
            abandoned.set("start", [9, 9])
            abandoned.cont()
        fresh = timeline.fresh_run()
        recorded_next = [op for op in fresh.ready if [op.name] == timeline.ops[timeline.position :][:1]]
        ready = recorded_next + [op for op in fresh.ready if op not in recorded_next]
        assert (session.position, session.ready) == (fresh.position, ready)
        if rng.random() < 0.5:  # Looking at every value refills the cache, which would hide faults if done each time.
            position, done, _, scopes = picture(fresh)
            assert picture(session) == (position, done, [op.name for op in ready], scopes)


@pytest.mark.parametrize("budget", [0, 20_000, 1 << 30])
def test_navigation(budget, short_memory):
    session = opstep.debug(*counter(40), history_bytes=budget)
    for iteration in [7, 30, 2, 2, 39, 0]:
        session.seek_iteration(iteration, "loop")
        assert (session.scope["i"][()], session.scope["value"][0], session.ready[0].name) == (
            iteration,
            iteration,
            "keep",
        )
    with pytest.raises(opstep.Error, match="has 40 iterations"):
        session.seek_iteration(40)
    assert session.scope["i"][()] == 0
    assert list(session.writes("next", np.max).values()) == [n + 1.5 for n in range(40)]

    session.cont()
    session.break_at("add", when=lambda value, one: value[0] % 15 == 5)
    for iteration in [35, 20, 5]:
        assert session.reverse_cont().reason == "breakpoint"
        assert session.scope["value"][0] == iteration
    assert session.seek_writer("x").op.name == "feed:x" and session.position == 1
    assert session.reverse_cont().reason == "start" and session.position == 0
    with pytest.raises(opstep.Error, match="No step wrote"):
        session.seek_writer("one")
    with pytest.raises(opstep.Error, match="whole number"):
        session.seek(-1)


def test_moving_through_kept_history_computes_nothing():
    session, calls = opstep.debug(*diamond()), []
    session.set_op("left", function=lambda x: calls.append(x) or -x)
    session.cont()
    session.seek(0)
    session.cont()
    assert len(calls) == 1 and session.outputs["y"][1] == 42


def test_a_real_model_many_times_its_budget_can_be_inspected_anywhere():
    program, feed = opstep.load(model_path("minilm")), tokens(32)
    roomy, tight = opstep.debug(program, feed), opstep.debug(program, feed, history_bytes=1 << 20)
    roomy.seek(1000)  # Unlike Continue, this keeps every result.
    tight.cont()
    assert roomy._stepper.history.nbytes > 15 << 20
    for op in random.Random(0).sample(program.ops, 15):
        assert np.asarray(tight.scope[op.outputs[0]]).tobytes() == np.asarray(roomy.scope[op.outputs[0]]).tobytes()
        assert tight._stepper.history.nbytes <= 1 << 20


def test_recomputing_starts_from_the_nearest_kept_value():
    session, calls = opstep.debug(chain(30), np.ones(25_000, np.float32), history_bytes=500_000), []
    for op in session.program.ops[1:-1]:
        session.set_op(op, function=lambda x, name=op.name: calls.append(name) or -x)
    session.cont()
    _ = session.scope["v10"]
    calls.clear()
    assert session.scope["v12"][0] == 1
    assert calls == ["op10", "op11"]


def test_an_op_that_cannot_repeat_itself_is_reported():
    session = opstep.debug(*diamond(), history_bytes=0)
    draws = iter(range(9))
    session.set_op("left", function=lambda x: x + np.float32(next(draws)))
    session.cont()
    with pytest.warns(RuntimeWarning, match='"a" was evicted'):
        _ = session.scope["a"]
    assert "other bits" in session.notes[-1]


def test_an_endless_loop_keeps_to_its_budget():
    budget = 1 << 20
    session = opstep.debug(*counter(), history_bytes=budget)
    session.seek(50)
    gc.collect()
    tracemalloc.start()
    try:
        session.seek(20_000)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * budget
    session.seek_iteration(1234)
    assert session.scope["value"][0] == 1234
