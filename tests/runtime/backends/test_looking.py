"""What a user does with a tensor that is on a device: statistics, slices, edits, Save, and a switch of backend."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opstep
from opstep.runtime.primitives.statistics import histogram, statistics
from opstep.widgets.tensor import export
from opstep.widgets.tensor.picture import heatmap
from opstep.widgets.tensor.slicing import Slicing, page
from tests.backends import DEVICE_BACKENDS, ORT_DEVICE_BACKENDS, webgpu_or_skip
from tests.runtime.backends.models import model, normal


@pytest.fixture(params=[*DEVICE_BACKENDS, *ORT_DEVICE_BACKENDS], ids=str)
def backend(request):
    return webgpu_or_skip() if request.param == "onnxruntime:webgpu" else request.param


def stopped(backend):
    """Both sessions stand after a transpose, which torch leaves as a view. Its numbers are exact on any device."""
    graph = """g (float[3,40,50] x) => (float[3,50,50] y) {
        a = Neg(x)
        turned = Transpose <perm = [0, 2, 1]> (a)
        [product] b = MatMul(turned, w)
        [bend] y = Tanh(b)
    }"""
    proto, x = model(graph, w=normal(40, 50, seed=1) / 8), normal(3, 40, 50)
    x[0, 0, :5] = 0
    sessions = [opstep.debug(proto, {"x": x}, backend=name) for name in (backend, "numpy")]
    for s in sessions:
        s.run_to("product")
    assert sessions[0].scope["turned"].place != "cpu"
    return sessions


def test_statistics(backend):
    got, want = (s.scope["turned"] for s in stopped(backend))
    ours, theirs = statistics(got), statistics(want)
    assert (ours.min, ours.max, ours.zeros, ours.nans) == (theirs.min, theirs.max, 5, 0)
    assert (ours.mean, ours.std) == pytest.approx((theirs.mean, theirs.std), abs=1e-5)
    assert np.abs(histogram(got).counts - histogram(want).counts).sum() <= 2  # One element may lie on an edge.


def test_statistics_from_another_thread_while_the_session_runs(backend):
    s, reference = stopped(backend)
    tensor = s.scope["turned"]
    with ThreadPoolExecutor(1) as pool:
        measured = [pool.submit(statistics, tensor) for _ in range(10)]
        for _ in range(10):
            s.restart()
            s.cont()
    reference.cont()
    assert {future.result().max for future in measured} == {statistics(reference.scope["turned"]).max}
    np.testing.assert_allclose(s.outputs["y"], reference.outputs["y"], atol=1e-4)


def test_slices(backend):
    got, want = (s.scope["turned"] for s in stopped(backend))
    slicing = Slicing.of(want.shape)
    assert heatmap([got], slicing) == heatmap([want], slicing) and page(got, slicing) == page(want, slicing)
    np.testing.assert_array_equal(got[2, ::-3, [1, 7]], want[2, ::-3, [1, 7]])


def test_edits_and_a_switch_of_backend(backend):
    sessions = stopped(backend)
    for s in sessions:
        s.set("turned", 5.0, index=(1, 2, 3))
        s.set("w", normal(40, 50, seed=2) / 8)
        s.step()
        s.backend = "onnxruntime"
        assert s.cont().reason == "done"
    np.testing.assert_allclose(*(s.outputs["y"] for s in sessions), atol=1e-4)


def test_saving_a_tensor_and_the_session(backend, tmp_path, monkeypatch):
    s, reference = stopped(backend)
    monkeypatch.chdir(tmp_path)
    export.save(s.scope["turned"], "turned")
    np.testing.assert_array_equal(np.load("turned.npy"), reference.scope["turned"])
    s.save("run.opstep")
    restored = opstep.restore("run.opstep", backend=backend)
    assert restored.scope["turned"].place == s.scope["turned"].place
    np.testing.assert_array_equal(restored.scope["turned"], reference.scope["turned"])
