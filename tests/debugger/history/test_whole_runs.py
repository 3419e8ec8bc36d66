"""A call that nothing observes runs in one piece on ONNX Runtime, and users see no difference but speed."""

import numpy as np
import pytest

import opstep
from opstep.runtime.backends.ort_backend import OrtBackend
from opstep.runtime.ops import user_kernels
from opstep.runtime.values.tensor import wrap
from tests.debugger.history.test_calls import PLAIN, START, called
from tests.programs import counter, diamond, parse, picture
from tests.real_models import model_feed, model_path


@pytest.fixture
def stepped(monkeypatch):
    """The names of the ops that ONNX Runtime is given one at a time."""
    names, run = [], OrtBackend.run
    monkeypatch.setattr(OrtBackend, "run", lambda self, op, *rest: names.append(op.name) or run(self, op, *rest))
    return names


def second_session(model, feed, stepped, **options):
    """A program is stepped the first time that it runs."""
    program = opstep.load(model)
    first = opstep.debug(program, feed, backend="onnxruntime", **options)
    first.cont()
    stepped.clear()
    return first, opstep.debug(program, feed, backend="onnxruntime", **options)


def test_a_call_is_stepped_only_when_somebody_looks(stepped, tmp_path):
    first, session = second_session(*diamond(), stepped)
    assert (session.cont().message, session.position, session.done) == (first.stop.message, first.position, True)
    np.testing.assert_equal(session.fork().outputs, first.outputs)
    session.save(tmp_path / "saved")
    assert not stepped
    assert picture(session) == picture(first) and stepped == ["left", "deep", "right", "join"]
    assert session.back().op.name == "fetch:y"


def test_many_calls_and_run_take_the_same_path(stepped):
    called(1, PLAIN, backend="onnxruntime")
    stepped.clear()
    session, outputs = called(5, PLAIN, backend="onnxruntime")
    np.testing.assert_equal(opstep.run(PLAIN, START, backend="onnxruntime"), outputs[0])
    assert not stepped
    session.seek_call(3)
    session.seek(99)
    np.testing.assert_equal(session.outputs, outputs[2])
    assert len(stepped) == 7 and not session.notes


@pytest.mark.parametrize(
    "concern",
    [
        lambda session: session.break_at("join", when=lambda *inputs: False),
        lambda session: session.watch("nan"),
        lambda session: session.set("w", [1, 1]),
        lambda session: session.set_op("deep", function=np.square),
        lambda session: opstep.kernel("Abs")(np.square),
    ],
)
def test_a_call_that_something_concerns_is_stepped(concern, stepped, monkeypatch):
    monkeypatch.setattr(user_kernels, "_current", {})
    _, session = second_session(*diamond(), stepped)
    concern(session)
    session.cont()
    assert "join" in stepped


@pytest.mark.parametrize(
    ("model", "feed"),
    [
        (parse("g (float[2] x) => (float[2] y) { y = RandomUniformLike(x) }"), [1, 2]),
        (
            parse("g (float[2] x) => (float[2] y) { h = Cast<to = 10>(x)  s = Mul(h, h)  y = Cast<to = 1>(s) }"),
            [1, 300],
        ),
        (parse("g (int64[2] x) => (int64[2] y) { y = Div(x, x) }"), [1, 2]),
        counter(2),
    ],
    ids=["random", "float16", "integer division", "a loop"],
)
def test_a_program_whose_whole_run_could_differ_is_stepped(model, feed, stepped):
    _, session = second_session(model, feed, stepped)
    session.cont()
    assert stepped


def test_a_failure_is_found_by_stepping(stepped):
    model = parse("g (int64[1] i) => (float[1] y) <float[2] w = {1, 2}> { j = Abs(i)  [look] y = Gather(w, j) }")
    _, session = second_session(model, [1], stepped)
    session.restart([7])
    assert (session.cont().reason, session.stop.op.name, session.position) == ("error", "look", 2)


def test_steps_that_give_other_outputs_than_the_whole_run_are_reported(stepped, monkeypatch):
    monkeypatch.setattr(OrtBackend, "whole_run", lambda self, program: lambda inputs: [wrap(np.float32([0, 0]))])
    _, session = second_session(*diamond(), stepped)
    session.cont()
    with pytest.warns(RuntimeWarning, match='gave other bits for "y"'):
        assert "a" in session.scope


@pytest.mark.parametrize("name", ["minilm-int8", "ocr-cls"])
def test_a_real_model_gives_the_same_bits(name, stepped):
    first, session = second_session(model_path(name), model_feed(name), stepped)
    session.cont()
    np.testing.assert_equal(session.outputs, first.outputs)
    assert not stepped and session.position == first.position
