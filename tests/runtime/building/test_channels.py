import copy
import itertools
import random
from collections import Counter

import numpy as np
import pytest

import opstep
from tests.backends import BACKENDS
from tests.runtime.building.go_model import PANIC, Model, Statement


class RandomProgram:
    """The same program twice: as statements for the model, and written with a Builder."""

    def __init__(self, rng):
        self.rng, self.b, self.numbers = rng, opstep.Builder(), itertools.count(1)
        self.capacities = [rng.choice([0, 0, 1, 2]) for _ in range(rng.randint(1, 3))]
        self.channels = [self.b.channel(("int64", []), n, name=f"c{i}") for i, n in enumerate(self.capacities)]
        self.results, self.statements = {}, {}
        main = [self.statement("go", 0) for _ in range(rng.randint(1, 3))] + self.block(rng.randint(2, 5), 0)
        self.b.fetch(self.b.constant(1) + 1, "two")
        self.model = Model(self.capacities, {"main": main})

    def block(self, length, depth):
        kinds = ["send"] * 6 + ["recv"] * 6 + ["select"] * 5 + ["close"] + ["go", "cond", "loop"] * (depth < 2)
        statements = []
        for kind in self.rng.choices(kinds, k=length):
            inner = []
            if kind == "cond":
                self.b.cond(True, lambda inner=inner: inner.extend(self.block(2, depth + 1)))
            elif kind == "loop":
                self.b.while_loop(
                    lambda: True, lambda inner=inner: inner.extend(self.block(1, 2) * 2), max_iterations=2
                )
            else:
                inner.append(self.statement(kind, depth))
            statements += inner
        return statements

    def statement(self, kind, depth):
        b, rng, name = self.b, self.rng, f"{kind}{next(self.numbers)}"
        ends = [(channel, sends) for channel in range(len(self.channels)) for sends in (False, True)]
        ends = rng.sample(ends, rng.randint(1, min(3, len(ends))) if kind == "select" else 1)
        ends = ends if kind == "select" else [(ends[0][0], kind == "send")]
        cases = tuple((channel, next(self.numbers) if sends else None) for channel, sends in ends)
        channel, index, received, default, body = self.channels[cases[0][0]], None, [None], False, ()
        if kind == "go":
            with b.go(name=name):
                cases, body = (), tuple(self.block(rng.randint(1, 4), depth + 1))
        elif kind == "select":
            written = [("recv", self.channels[c]) if v is None else ("send", self.channels[c], v) for c, v in cases]
            index, received = b.select(written, default=(default := rng.random() < 0.3), name=name)
        elif kind == "recv":
            received = [b.recv(channel, name=name)]
        elif kind == "send":
            b.send(channel, cases[0][1], name=name)
        else:
            b.close(channel, name=name)
        self.results[name] = index, [*received, None]
        self.statements[name] = Statement(name, kind, cases, default, body)
        return self.statements[name]

    def observed(self, s, name):
        """What the op has just written, in the form of the model's outcomes."""
        index, received = self.results[name]
        case = 0 if index is None else int(s.writes(index.name)[s.position])
        if received[case] is None:
            return case, None, None
        return case, *(s.writes(symbol.name)[s.position].item() for symbol in received[case])


def check_ready(s, written, model):
    ready = [op.name for op in s.ready]
    ours = [name for name in ready if name in written.statements]
    if s.done:
        assert not model.tasks["main"]
        assert not ready
    elif ours == ready:
        assert sorted(ours) == sorted(model.runnable())
    else:  # Some task has yet to enter or leave a block.
        assert set(ours) <= set(model.runnable())


def take_step(s, written, model, op, seen):
    """Step both, and return the model's next state, or None if the op panics."""
    position, model = s.position, copy.deepcopy(model)
    stop = s.step(op)
    if op.name in written.statements:
        task = model.runnable()[op.name]
        allowed = model.outcomes(task)
        if stop.reason == "error":
            assert PANIC in allowed
            assert (s.position, stop.op.name) == (position, op.name)
            assert "closed" in stop.message
            seen["panic, woken" if task in model.settled else "panic"] += 1
            return None
        if allowed:
            outcome = written.observed(s, op.name)
            assert outcome in allowed
            seen["woken" if task in model.settled else "choice" if len(allowed) > 1 else "at once"] += 1
            seen["drained"] += outcome[2] is False
            model.finish(task, outcome[0])
        else:
            model.waiting.append(task)
    assert s.position == position + 1
    assert stop.reason == ("done" if s.done else "step" if s.ready else "deadlock")
    if stop.reason != "step":
        seen[stop.reason + (", some waiting" if model.waiting else "")] += 1
        for statement in (model.tasks[task][0] for task in model.waiting):
            assert f'"{statement.name}"' in stop.message
            assert all(f'"c{channel}"' in stop.message for channel, _ in statement.cases)
    return model


def explore(seed, seen):
    rng = random.Random(seed)
    written = RandomProgram(rng)
    options = {"order": rng.choice(["program", "fifo"]), "history_bytes": rng.choice([0, 4000, 1 << 30])}
    s = opstep.debug(written.b.build(), {}, **options)
    models = [written.model]
    for _ in range(70):
        move = rng.random() if s.ready else rng.uniform(0, 0.12)
        if move < 0.06:
            s.back()
        elif move < 0.12:
            target = rng.randrange(len(models))
            s.seek(target)
            assert s.position == target
        else:
            position = s.position
            if (after := take_step(s, written, models[position], rng.choice(s.ready), seen)) is not None:
                models[position + 1 :] = [after]
        check_ready(s, written, models[s.position])


def test_random_programs_and_schedules_follow_gos_rules():
    seen = Counter()
    for seed in range(200):
        try:
            explore(seed, seen)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    kinds = "at once", "choice", "woken", "drained", "panic", "panic, woken", "done", "done, some waiting"
    assert min(seen[kind] for kind in (*kinds, "deadlock, some waiting")) >= 5, seen


@pytest.mark.parametrize("backend", [*BACKENDS, "onnxruntime"], ids=str)
@pytest.mark.parametrize("capacity", [0, 2])
def test_a_producer_and_a_consumer(backend, capacity):
    b = opstep.Builder()
    x = b.feed("x", "float32", [None, 3])
    jobs = b.channel((("int64", []), ("float32", [3])), capacity)
    with b.go():
        rows = b.op("Gather", b.op("Shape", x), 0)
        b.while_loop(lambda i: i < rows, lambda i: b.send(jobs, (i, b.op("Gather", x, i))) or i + 1, 0)
        b.close(jobs)

    def consume(total, going):
        (i, row), ok = b.recv(jobs)
        return total + row * b.op("CastLike", i, row), ok

    b.fetch(b.while_loop(lambda total, ok: ok, consume, [np.zeros(3, np.float32), True])[0], "total")
    data = np.arange(15, dtype=np.float32).reshape(5, 3)
    np.testing.assert_array_equal(opstep.run(b.build(), {"x": data}, backend=backend)["total"], np.arange(5) @ data)


def test_a_request_carries_the_channel_for_its_reply():
    b = opstep.Builder()
    x = b.feed("x", "float32", [2])
    reply, other = b.channel("float32"), b.channel("float32")
    requests = b.channel(("float32", reply))
    with b.go():
        (value, sender), _ = b.recv(requests)
        b.send(sender, value * 2)
    chosen = b.cond(True, lambda: reply, lambda: other)
    b.send(requests, (x, b.while_loop(lambda c: True, lambda c: c, chosen, max_iterations=2)))
    b.fetch(b.recv(reply)[0], "y")
    assert opstep.run(b.build(), {"x": np.float32([1, 2])})["y"].tolist() == [2, 4]


def test_a_size_that_was_open_is_checked_when_the_send_runs():
    b = opstep.Builder()
    b.send(b.channel(("float32", [3]), 1), b.feed("x", "float32", [None]), name="put")
    assert opstep.run(b.build(), {"x": np.zeros(3, np.float32)}) == {}
    with pytest.raises(opstep.Error, match=r'"put".*float32\[3\].*float32\[2\]'):
        opstep.run(b.build(), {"x": np.zeros(2, np.float32)})


def use_after_go(b, x, c):
    with b.go():
        y = -x
    return y + 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b, x, c: b.send(c, x > 0), r'"c" carries float32\[\?,3\], but "Greater:0" is bool\[2,3\]'),
        (lambda b, x, c: b.send(c, b.op("Transpose", x)), r"is float32\[3,2\]"),
        (lambda b, x, c: b.send(c, 1.0), r"is float32\[\]"),
        (lambda b, x, c: b.send(c, c), "is channel"),
        (lambda b, x, c: b.send(c, (x, x)), "a list of them"),
        (lambda b, x, c: b.send(b.channel(("float32", "bool")), x), "not a tuple of 2"),
        (lambda b, x, c: b.send(b.channel(("float32", ("bool", "bool"))), (x, (True, x))), '"x" is float32'),
        (lambda b, x, c: b.send(b.channel(c), b.channel(("float32", [None, 3]), 1)), "capacity 0.*capacity 1"),
        (lambda b, x, c: b.select([("send", c, x > 0)]), "carries"),
        (lambda b, x, c: b.select([c]), "A case is"),
        (lambda b, x, c: b.select(c), "a list of cases"),
        (lambda b, x, c: b.recv(x), "A channel is needed"),
        (lambda b, x, c: b.close(3), "A channel is needed"),
        (lambda b, x, c: b.channel("float33"), "not a dtype"),
        (lambda b, x, c: b.channel(()), "at least one item"),
        (lambda b, x, c: b.channel("int64", -1), "negative"),
        (lambda b, x, c: c + 1, "receive from it first"),
        (lambda b, x, c: b.cond(c, lambda: x, lambda: x), "single bool"),
        (lambda b, x, c: b.cond(True, lambda: c, lambda: x), "same types"),
        (lambda b, x, c: b.fetch(c), "cannot be fetched"),
        (use_after_go, "exists only inside"),
    ],
)
def test_a_mistake_raises_on_its_line(mistake, message):
    b = opstep.Builder()
    with pytest.raises(opstep.Error, match=message):
        mistake(b, b.feed("x", "float32", [2, 3]), b.channel(("float32", [None, 3]), name="c"))
