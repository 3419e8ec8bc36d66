"""ONNX Runtime's WebGPU provider: a real GPU provider, whose tensors stay on its device."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import opstep
from opstep.runtime.backends import available_backends, get_backend, ort_backend
from opstep.runtime.backends.ort_device import OrtDevice
from opstep.runtime.primitives import statistics
from opstep.session import stepper_of
from tests.backends import webgpu_or_skip
from tests.programs import nested
from tests.runtime.backends.models import model, normal, run_noting, run_whole, two_layers


@pytest.fixture
def webgpu():
    return webgpu_or_skip()


@pytest.fixture
def copies(monkeypatch):
    """The bytes of each tensor that opstep moves. A weight that is a session's constant is moved by that session."""
    moved = SimpleNamespace(up=[], down=[])
    upload, download = OrtDevice.upload, OrtDevice.download
    monkeypatch.setattr(OrtDevice, "upload", lambda self, array: moved.up.append(array.nbytes) or upload(self, array))
    monkeypatch.setattr(
        OrtDevice, "download", lambda self, data: moved.down.append(data.nbytes) or download(self, data)
    )
    return moved


def test_the_plug_in_is_found_and_listed(webgpu):
    assert webgpu in available_backends()


@pytest.mark.parametrize(
    ("plug_ins", "message"),
    [({}, r"opstep\[webgpu\]"), ({"webgpu": ""}, "finds no device"), ({"webgpu": "too old"}, "loaded: too old")],
)
def test_without_a_device_the_error_says_what_is_missing(monkeypatch, plug_ins, message):
    monkeypatch.setattr(ort_backend, "available_providers", lambda: ["CPUExecutionProvider"])
    monkeypatch.setattr(ort_backend, "plug_ins", lambda: plug_ins)
    with pytest.raises(opstep.Error, match=message):
        get_backend("onnxruntime:webgpu")


def test_a_tensor_stays_on_the_device_until_someone_looks(webgpu, copies):
    proto, feed = two_layers()
    s = opstep.debug(proto, feed, backend=webgpu)
    s.run_to("join")
    assert [s.scope[name].place for name in ("x", "a", "b", "c")] == ["webgpu"] * 4
    assert "on webgpu" in repr(s.scope["b"])
    assert (copies.up, copies.down) == ([feed["x"].nbytes], [])

    b = s.scope["b"]
    known, histogram, row = statistics.statistics(b), statistics.histogram(b), statistics.take(b, (1, slice(3)))
    expected = np.tanh(feed["x"] @ np.asarray(s.scope["w1"]))
    assert known.mean == pytest.approx(expected.mean(), abs=1e-4) and histogram.counts.sum() == b.size
    np.testing.assert_allclose(row, expected[1, :3], atol=1e-4)
    assert b[2, 5] == pytest.approx(expected[2, 5], abs=1e-4)
    assert copies.down == [b.nbytes]

    s.cont()
    np.testing.assert_allclose(s.outputs["y"], run_whole(proto, feed)[0], atol=1e-4)


def test_history_counts_tensors_on_the_device_and_computes_them_again(webgpu):
    graph = "g (float[N] x) => (float[N] y) { a = Neg(x) b = Abs(a) c = Neg(b) d = Abs(c) e = Neg(d) y = Abs(e) }"
    x = normal(1 << 16)
    kept = []
    for budget in (1 << 30, 2 * x.nbytes):
        s = opstep.debug(model(graph), {"x": x}, backend=webgpu, history_bytes=budget)
        s.cont()
        kept.append(stepper_of(s).history.cache.nbytes)
        s.seek(2)
        assert s.scope["a"].place == "webgpu"
        np.testing.assert_array_equal(s.scope["a"], -x)
    assert kept[0] > 7 * x.nbytes and kept[1] <= 2 * x.nbytes


def test_shape_arithmetic_stays_on_the_host_without_a_remark(webgpu, copies):
    graph = """g (float[N,6] x) => (float[] y) <int64[1] first = {0}, int64[1] two = {2}, int64[1] rest = {-1}> {
        shape = Shape(x)
        rows = Gather(shape, first)
        twice = Mul(rows, two)
        sizes = Concat <axis = 0> (twice, rest)
        y = Reshape(x, sizes)
    }"""
    x = normal(4, 6)
    (y,), notes = run_noting(model(graph), {"x": x}, webgpu)
    np.testing.assert_array_equal(y, x.reshape(8, 3))
    assert not notes and copies.up == copies.down == [x.nbytes]


def test_an_op_that_it_lacks_runs_on_the_cpu_with_a_note(webgpu):
    graph = "g (float[2,2] x) => (float y) { n = Neg(x) d = Det(n) y = Abs(d) }"
    (y,), notes = run_noting(model(graph), {"x": np.float32([[1, 2], [3, 4]])}, webgpu)
    assert y == pytest.approx(2) and list(notes) == ["Det"] and "CPU provider" in notes["Det"]


def test_an_empty_axis_does_not_end_the_process(webgpu):
    graph = """g (float[2,0] x, float[0,3] w, float[2,3] z) => (float[2,3] y) {
        p = Softmax(x)
        zeros = MatMul(p, w)
        longer = Concat <axis = 1> (x, z)
        y = Add(zeros, longer)
    }"""
    (y,), notes = run_noting(model(graph), {"x": normal(2, 0), "w": normal(0, 3), "z": normal(2, 3)}, webgpu)
    np.testing.assert_array_equal(y, normal(2, 3))
    assert notes.keys() == {"Softmax", "MatMul"} and "could crash" in notes["MatMul"]


def test_loops_branches_and_another_precision(webgpu):
    for precision, tolerance in ((None, 1e-4), ("float16", 2e-2)):
        sessions = [opstep.debug(*nested(), backend=name, precision=precision) for name in (webgpu, "numpy")]
        assert [s.cont().reason for s in sessions] == ["done", "done"]
        got, want = (s.outputs for s in sessions)
        for name in want:
            np.testing.assert_allclose(got[name], want[name], rtol=tolerance, atol=tolerance)


def test_threads_take_turns_on_the_device(webgpu):
    """Without a lock, the provider loses commands, and some of these values are wrong."""
    program = opstep.load(model("g (float[N] x) => (float[N] y) { y = Neg(x) }"))

    def is_right(number):
        y = opstep.run(program, {"x": np.full(1000, number, np.float32)}, backend=webgpu)["y"]
        return (y == -number).all()

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(is_right, range(300)))
