"""Small models that Paddle exported, against all that Paddle computed with them."""

import random

import numpy as np
import pytest

import opstep
from opstep.runtime.ops.registry import KERNELS
from tests.backends import BACKENDS, Recording
from tests.runtime.dialects.paddle.agreement import assert_matches, finished
from tests.runtime.dialects.paddle.models import EXPORTED, FIXTURES, cases

CONTROL = ["legacy/control", "pir/control"]
ON_THE_HOST = {
    *("crf_decoding", "multiclass_nms", "multiclass_nms2", "multiclass_nms3", "matrix_nms"),
    *("generate_proposals", "generate_proposals_v2", "distribute_fpn_proposals"),
}


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
@pytest.mark.parametrize("name", EXPORTED)
def test_every_variable_matches_paddle(name, backend):
    recording = Recording(backend)
    for feed, expected in cases(FIXTURES / name):
        session = finished(FIXTURES / name, feed, backend=recording)
        assert assert_matches(session, expected)[0] > len(session.outputs)
        assert session.notes == []
    assert {op.type for op, _ in recording.fallbacks} <= ON_THE_HOST


def test_onnxruntime_leaves_paddle_ops_to_numpy_and_says_so():
    feed, expected = cases(FIXTURES / "legacy/sequences")[0]
    recording = Recording("onnxruntime")
    assert_matches(finished(FIXTURES / "legacy/sequences", feed, backend=recording), expected)
    assert {note for _, note in recording.fallbacks} == {"ran on NumPy: ONNX Runtime runs only ONNX ops"}


def test_every_kernel_is_held_against_paddle():
    ops = [op for name in EXPORTED for _, op in opstep.load(FIXTURES / name).block.walk()]
    run = {KERNELS[op.domain, op.type][0].function for op in ops if (op.domain, op.type) in KERNELS}
    unchecked = {key for key, (kernel, *_) in KERNELS.items() if kernel.signature and kernel.function not in run}
    assert unchecked == set()


@pytest.mark.parametrize("name", [*CONTROL, "legacy/general", "pir/general"])
def test_any_order_that_the_queue_allows_gives_the_same(name):
    feed, expected = cases(FIXTURES / name)[0]
    for seed in range(5):
        session, rng = opstep.debug(FIXTURES / name, feed), random.Random(seed)
        while not session.done:
            assert session.step(rng.choice(session.ready)).reason != "error"
        assert_matches(session, expected)


def snapshot(session):
    def plain(value):
        if isinstance(value, list):
            return list(map(plain, value))
        return None if value is None else (value.numpy().tolist(), value.lod)

    return [op.name for op in session.ready], {name: plain(value) for name, value in session.scope.items()}


@pytest.mark.parametrize("history_bytes", [0, 1 << 30])
@pytest.mark.parametrize("name", [*CONTROL, "legacy/sequences", "legacy/first_generation"])
def test_stepping_back_shows_what_stepping_forwards_did(name, history_bytes):
    feed, expected = cases(FIXTURES / name)[0]
    session, seen = opstep.debug(FIXTURES / name, feed, history_bytes=history_bytes), []
    while not session.done:
        seen.append(snapshot(session))
        assert session.step().reason != "error"
    while seen:
        session.back()
        assert snapshot(session) == seen.pop()
    session.cont()
    assert_matches(session, expected)


@pytest.mark.parametrize("name", CONTROL)
def test_a_breakpoint_in_a_loop_stops_in_each_iteration(name):
    feed, expected = cases(FIXTURES / name)[0]
    session = opstep.debug(FIXTURES / name, feed)
    session.break_at(type="tanh")
    assert [session.cont().reason for _ in range(4)] == ["breakpoint"] * 3 + ["done"]
    assert len(session.writes(next(op for _, op in session.program.block.walk() if op.type == "tanh").outputs[0])) == 3
    assert_matches(session, expected)


def test_the_branch_not_taken_leaves_its_variable_unset():
    for (feed, _), taken in zip(cases(FIXTURES / "legacy/control"), [1, 0], strict=False):
        session = opstep.debug(FIXTURES / "legacy/control", feed)
        session.break_at(type="select_input")
        choices = session.cont().op.inputs
        assert session.scope[choices[taken]].shape == (2, 4)
        assert session.scope[choices[1 - taken]] is None


@pytest.mark.parametrize("name", CONTROL)
def test_fetching_from_inside_the_model_runs_only_what_is_needed(name):
    feed, expected = cases(FIXTURES / name)[0]
    program = opstep.load(FIXTURES / name)
    total = next(op for op in program.ops if op.type.endswith("sum")).outputs[0]
    assert opstep.run(program, {"x": feed["x"]}, fetch=total)[total] == pytest.approx(expected[total])
    last = program.fetches[-1].name
    np.testing.assert_allclose(opstep.run(program, feed, fetch=last)[last], expected[last], atol=1e-6)


@pytest.mark.parametrize("name", ["legacy/sequences", "legacy/images", "pir/images", *CONTROL])
def test_another_precision_stays_near(name):
    feed, expected = cases(FIXTURES / name)[0]
    for precision, tolerance in [("float16", 2e-2), ("float64", 1e-5)]:
        session = finished(FIXTURES / name, feed, precision=precision)
        for output, got in session.outputs.items():
            assert got.dtype == (precision if expected[output].dtype.kind == "f" else expected[output].dtype)
            np.testing.assert_allclose(got, expected[output], atol=tolerance * np.abs(expected[output]).max())


@pytest.mark.parametrize("name", ["legacy/sequences", "legacy/first_generation", "pir/two_stages", *CONTROL])
def test_a_saved_session_goes_on(name, tmp_path):
    feed, expected = cases(FIXTURES / name)[0]
    session = opstep.debug(FIXTURES / name, feed)
    for _ in range(25):
        session.step()
    session.save(tmp_path / "saved")
    restored = opstep.restore(tmp_path / "saved")
    assert snapshot(restored) == snapshot(session)
    restored.cont()
    assert_matches(restored, expected)


@pytest.mark.filterwarnings("ignore:No feed was given")
@pytest.mark.parametrize("name", ["legacy/encoder", "pir/encoder", *CONTROL])
def test_a_model_runs_on_example_inputs(name):
    program = opstep.load(FIXTURES / name)
    assert list(opstep.run(program)) == [variable.name for variable in program.fetches]
