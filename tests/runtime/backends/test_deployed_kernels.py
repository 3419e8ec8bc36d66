"""An op on ONNX Runtime runs the kernel that it runs in the whole model: weights are constants, shapes are declared."""

import gc
import weakref
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import onnx
import psutil
import pytest

import opstep
from opstep.runtime.dialects.onnx import ort_providers, ort_session
from tests.oracle import ort_session as whole_session
from tests.real_models import MODELS, model_feed, model_path, static_int8
from tests.runtime.backends.models import model, normal, run_noting


def four_bits(columns=192):
    """With a constant weight, `accuracy_level=4` quantizes the activations too, which outliers make plain."""
    graph = f"""g (float[3,256] x) => (float[3,{columns}] y) {{
        [dense] y = com.microsoft.MatMulNBits <K=256, N={columns}, bits=4, block_size=64, accuracy_level=4> (x, w, s)
    }}"""
    weights = np.random.default_rng(1).integers(0, 256, (columns, 4, 32), np.uint8)
    x = normal(3, 256)
    x[:, 5::64] *= 40
    return model(graph, w=weights, s=np.abs(normal(columns * 4))), {"x": x}


def assert_same_bits(source, feed):
    outputs, notes = run_noting(source, feed, "onnxruntime")
    assert all(op_type.startswith("Random") for op_type in notes)
    for got, want in zip(outputs, whole_session(source).run(None, feed), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """As the oracle has. A product's last bits depend on how it is shared out."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.mark.parametrize("columns", [8, 192], ids=["written into the model", "borrowed"])
def test_a_packed_weight_gives_the_bits_of_the_whole_run(columns):
    assert_same_bits(*four_bits(columns))


@pytest.mark.parametrize("name", MODELS)
def test_a_real_model_gives_the_bits_of_the_whole_run(name):
    assert_same_bits(model_path(name), model_feed(name))


@pytest.mark.parametrize("name", ["ocr-cls", "minilm"])
def test_a_statically_quantized_model_gives_the_bits_of_the_whole_run(name):
    path, _, feeds = static_int8(name)
    assert_same_bits(path, feeds[0])


@pytest.mark.parametrize("backend", ["numpy", "onnxruntime"])
def test_an_op_that_refuses_to_run_without_constants(backend):
    graph = """g (uint8[2,5] x) => (uint8[2,5] y) <float step = {0.1}, float fine = {0.004}, uint8 zero = {0}> {
        y = com.microsoft.QLinearSoftmax <axis = -1, opset = 13> (x, step, zero, fine, zero)
    }"""
    proto, feed = model(graph), {"x": np.arange(10, dtype=np.uint8).reshape(2, 5) * 7}
    (y,), _ = run_noting(proto, feed, backend)
    np.testing.assert_array_equal(y, whole_session(proto).run(None, feed)[0])


@pytest.mark.parametrize("name", ["w", "s"])
def test_an_edited_weight_takes_effect_with_the_same_kernel(name):
    proto, feed = four_bits()
    s = opstep.debug(proto, feed, backend="onnxruntime")
    s.cont()
    before = np.array(s.outputs["y"])
    s.seek(0)
    edited = np.array(s.scope[name])[::-1].copy()
    s.set(name, edited)
    s.cont()
    next(w for w in proto.graph.initializer if w.name == name).CopyFrom(onnx.numpy_helper.from_array(edited, name))
    np.testing.assert_array_equal(s.outputs["y"], whole_session(proto).run(None, feed)[0])
    np.testing.assert_array_equal(opstep.run(s.program, feed, backend="onnxruntime")["y"], before)
    assert not np.array_equal(s.outputs["y"], before)


def test_a_session_with_weights_is_made_once_and_dies_with_its_program():
    proto, feed = four_bits()
    program = opstep.load(proto)
    seen = []
    for _ in range(2):
        opstep.run(program, feed, backend="onnxruntime")
        (session,) = ort_session._BY_WEIGHT[program.block.weights["w"]].values()
        seen.append(weakref.ref(session))
    assert seen[0]() is session
    del program, session
    gc.collect()
    assert seen[0]() is None


def memory_of_a_session_over_its_weight():
    weight = np.ones(64 << 18, np.float32)
    before = psutil.Process().memory_info().rss
    proto = model("g (int64[1] i) => (float[1] y) { y = Gather(w, i) }")
    session = ort_providers.new_session(proto, ort_providers.CPU, weights={"w": weight})
    assert session.run(None, {"i": np.int64([5])})[0] == 1
    return (psutil.Process().memory_info().rss - before) / weight.nbytes


def test_a_weight_that_no_kernel_packs_is_not_copied():
    """ONNX Runtime makes a copy and frees it. A heap that other tests have used may keep that memory resident."""
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        assert fresh.submit(memory_of_a_session_over_its_weight).result() < 1 / 2


def test_a_provider_that_compiles_gets_shapes_and_constants(monkeypatch):
    """Azure's provider is in every build, and opstep knows as little of it as of TensorRT's."""
    offered = []

    def recording(proto, provider, *args, **kwargs):
        if provider != ort_providers.CPU:
            offered.append(proto)
        return ort_providers.new_session(proto, provider, *args, **kwargs)

    monkeypatch.setattr(ort_session, "new_session", recording)
    program = opstep.load(model("g (float[N,3] x) => (float[N,3] y) { y = Add(x, bias) }", bias=normal(3)))
    for rows in (2, 5, 2):
        opstep.run(program, {"x": normal(rows, 3)}, backend="onnxruntime:azure")
    declared = [[[size.dim_value for size in x.type.tensor_type.shape.dim] for x in p.graph.input] for p in offered]
    assert declared == [[[2, 3]], [[5, 3]]]
    assert all(len(proto.graph.initializer) == 1 for proto in offered)
