"""ONNX Runtime as a backend, and as the fallback of every other."""

import numpy as np
import onnx
import onnxruntime
import pytest

import opstep
from opstep.runtime.dialects.onnx import ort_session
from opstep.runtime.ops import user_kernels
from tests.backends import BACKENDS
from tests.runtime.backends.models import model, normal, run_noting, run_whole

everywhere = pytest.mark.parametrize("backend", [*BACKENDS, "onnxruntime"], ids=str)


@pytest.fixture(autouse=True)
def forget_user_kernels(monkeypatch):
    monkeypatch.setattr(user_kernels, "_current", {})
    monkeypatch.setattr(user_kernels, "_libraries", ())


@pytest.fixture
def sessions(monkeypatch):
    """The inference sessions that are made for ops."""
    made, new_session = [], ort_session.new_session

    def recording(*args, **kwargs):
        made.append(new_session(*args, **kwargs))
        return made[-1]

    ort_session._newest_opset()
    ort_session._session.cache_clear()
    ort_session._BY_WEIGHT.clear()
    monkeypatch.setattr(ort_session, "new_session", recording)
    return made


def test_ops_share_a_session_only_when_their_signature_is_the_same(sessions):
    graph = """g (float[N] x, int64[1] n) => (float[] y, int64[1] m, float[] ones, float[] twos) {
        a = LeakyRelu <alpha = 0.5> (x)
        b = Concat <axis = 0> (a, a)
        c = LeakyRelu <alpha = 0.5> (b)
        y = LeakyRelu <alpha = 0.25> (c)
        m = Concat <axis = 0> (n, n)
        ones = ConstantOfShape <value = float[1] {1}> (n)
        twos = ConstantOfShape <value = float[1] {2}> (n)
    }"""
    for _ in range(2):
        outputs, notes = run_noting(model(graph), {"x": np.float32([-16]), "n": np.int64([1])}, "onnxruntime")
        assert [output.tolist() for output in outputs] == [[-1, -1], [1, 1], [1], [2]]
        assert len(sessions) == 6 and not notes


def test_only_heavy_ops_get_threads_and_they_do_not_spin(sessions, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    graph = "g (float[2,2] x) => (float[2,2] y) { z = MatMul(x, x) y = Relu(z) }"
    opstep.run(model(graph), {"x": normal(2, 2)}, backend="onnxruntime")
    options = [session.get_session_options() for session in sessions]
    assert [option.intra_op_num_threads for option in options] == [2, 1]
    assert options[0].get_session_config_entry("session.intra_op.allow_spinning") == "0"


@pytest.mark.parametrize("code", [16, 17], ids=["bfloat16", "float8"])
def test_narrow_floats_reach_its_kernels(code):
    graph = f"""g (float[2,3] x) => (float[3,2] y) {{
        narrow = Cast <to = {code}> (x)
        turned = Transpose(narrow)
        y = Cast <to = 1> (turned)
    }}"""
    proto, feed = model(graph), {"x": normal(2, 3)}
    (y,), notes = run_noting(proto, feed, "onnxruntime")
    np.testing.assert_array_equal(y, run_whole(proto, feed)[0])
    assert not notes


def test_packed_integers_reach_its_kernels():
    graph = """g (float[5] x) => (float[5] y) <float scale = {0.5}> {
        q = QuantizeLinear(x, scale, zero)
        y = DequantizeLinear(q, scale, zero)
    }"""
    proto = model(graph)
    proto.graph.initializer.append(onnx.helper.make_tensor("zero", onnx.TensorProto.INT4, [], [1]))
    (y,), notes = run_noting(proto, {"x": np.float32([-9, -1, 0.4, 2, 9])}, "onnxruntime")
    assert y.tolist() == [-4.5, -1, 0.5, 2, 3] and not notes


def test_a_dtype_that_it_lacks_runs_on_our_kernel_with_a_note():
    graph = "g (bfloat16[2] x) => (bfloat16[2] y) { y = Sqrt(x) }"
    (y,), notes = run_noting(model(graph), {"x": np.array([4, 9], "bfloat16")}, "onnxruntime")
    assert y.tolist() == [2, 3]
    assert notes == {"Sqrt": "ran on NumPy: onnxruntime cannot run it: it has no Sqrt for bfloat16"}


def test_an_op_that_a_provider_lacks_is_marked():
    """Azure's provider is in every build and has no kernels, so the op must fall to the CPU."""
    graph = "g (float[2] x) => (float[2] y) { y = Neg(x) }"
    (y,), notes = run_noting(model(graph), {"x": np.float32([1, 2])}, "onnxruntime:azure")
    assert y.tolist() == [-1, -2] and notes["Neg"].startswith("ran on ONNX Runtime's CPU provider")


def test_an_opset_newer_than_it_knows(monkeypatch, sessions):
    monkeypatch.setattr(ort_session, "_newest_opset", lambda: 17)
    graph = "g (float[2] x) => (float[2] y) { y = Neg(x) }"
    (y,), notes = run_noting(model(graph, opset=99), {"x": np.float32([1, 2])}, "onnxruntime")
    assert y.tolist() == [-1, -2] and not notes


def test_sequences_and_optionals():
    graph = """g (int64[2] x) => (int64[] y, bool has) {
        none = SequenceEmpty <dtype = 7> ()
        one = SequenceInsert(none, x)
        two = SequenceInsert(one, x)
        y = ConcatFromSequence <axis = 0> (two)
        nothing = Optional <type = int64[2]> ()
        has = OptionalHasElement(nothing)
    }"""
    (y, has), _ = run_noting(model(graph), {"x": np.int64([1, 2])}, "onnxruntime")
    assert y.tolist() == [1, 2, 1, 2] and not has


def test_errors_are_as_clear_as_ours():
    proto = model("g (int64[2] ids) => (float[2] y) { y = Gather(table, ids) }", table=normal(5))
    stops = [opstep.debug(proto, {"ids": np.int64([1, 8])}, backend=name).cont() for name in ("numpy", "onnxruntime")]
    assert stops[0].reason == "error" and stops[0].message == stops[1].message


def test_an_error_in_a_fallback_has_no_cpp_in_it():
    graph = "g (float[2,3] x) => (float[] y) { [invert] y = com.microsoft.Trilu(x, k) }"
    stop = opstep.debug(model(graph, k=np.int64([1, 2])), {"x": normal(2, 3)}).cont()
    assert stop.op.name == "invert" and "k should be" in stop.message
    assert "::" not in stop.message and ".cc" not in stop.message and "ONNXRuntimeError" not in stop.message


def test_the_least_integer_divided_by_minus_one_does_not_end_the_process():
    graph = "g (int32[1] x, int32[1] d) => (int32[1] y) { y = Div(x, d) }"
    _, notes = run_noting(model(graph), {"x": np.int32([-(2**31)]), "d": np.int32([-1])}, "onnxruntime")
    assert "could crash" in notes["Div"]


@everywhere
def test_random_ops_draw_the_same_numbers(backend):
    graph = """g (float[50] x) => (float[50] a, float[50] b) {
        a = RandomUniformLike(x)
        b = RandomNormal <shape = [50]> ()
    }"""
    feed = {"x": normal(50)}
    np.testing.assert_equal(opstep.run(model(graph), feed, backend=backend), opstep.run(model(graph), feed))


@everywhere
def test_a_users_kernel_wins(backend):
    @opstep.kernel("Relu")
    def doubled(x):
        assert type(x) is np.ndarray and not x.flags.writeable
        return x * 2

    @opstep.kernel("Shift", domain="my")
    def shift(x, *, by):
        return x + by

    graph = "g (float[2] x) => (float[2] y) { z = Relu(x) y = my.Shift <by = 1.0> (z) }"
    (y,), notes = run_noting(model(graph), {"x": np.float32([-1, 2])}, backend)
    assert y.tolist() == [-1, 5]
    assert backend == "numpy" or "user's kernel" in notes["Relu"]


def test_a_users_kernel_cannot_change_what_it_returned():
    buffer = np.zeros(1, np.float32)

    @opstep.kernel("Reuse", domain="my")
    def reuse(x):
        buffer[:] = x + 1
        return buffer

    graph = "g (float[1] x) => (float[1] y) { a = my.Reuse(x) b = my.Reuse(a) y = Sub(b, a) }"
    assert opstep.run(model(graph), {"x": np.float32([0])})["y"] == 1


@pytest.mark.parametrize(("result", "message"), [(None, "returned None"), (object(), "not an array")])
def test_a_users_kernel_that_returns_no_array(result, message):
    opstep.kernel("Neg")(lambda x: result)
    with pytest.raises(opstep.Error, match=message):
        opstep.run(model("g (float[1] x) => (float[1] y) { y = Neg(x) }"), {"x": normal(1)})


@everywhere
def test_a_classifier_of_the_ml_domain(backend):
    graph = """g (float[2,2] x) => (string[2] label, seq(map(string, float)) scores) {
        scaled = ai.onnx.ml.Scaler <offset = [0.5], scale = [2.0]> (x)
        label, p = ai.onnx.ml.LinearClassifier <
            classlabels_strings = ["cat", "dog"], coefficients = [1.0, -1.0, -1.0, 1.0], intercepts = [0.0, 0.1]
        > (scaled)
        scores = ai.onnx.ml.ZipMap <classlabels_strings = ["cat", "dog"]> (p)
    }"""
    proto, feed = model(graph), {"x": np.float32([[1, 0], [0, 1]])}
    (label, scores), notes = run_noting(proto, feed, backend)
    assert label.tolist() == ["cat", "dog"] and scores == run_whole(proto, feed)[1]
    assert not notes if backend == "onnxruntime" else notes["ZipMap"].startswith("ran on ONNX Runtime")


def test_a_map_as_input():
    graph = """g (map(string, float) x) => (float[1,2] y) {
        y = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]> (x)
    }"""
    assert opstep.run(model(graph), {"x": {"b": 2.0}})["y"].tolist() == [[0, 2]]


@everywhere
def test_an_op_that_nobody_has_says_what_to_do(backend):
    graph = "g (float[2] x) => (float[2] y) { y = my.Secret(x) }"
    stop = opstep.debug(model(graph), {"x": normal(2)}, backend=backend).cont()
    assert stop.reason == "error"
    assert '@opstep.kernel("Secret", domain="my")' in stop.message and "load_op_library" in stop.message


@everywhere
def test_a_library_of_custom_ops(backend):
    extensions = pytest.importorskip("onnxruntime_extensions")
    graph = "g (string[2] x) => (string[2] y) { y = ai.onnx.contrib.StringUpper(x) }"
    s = opstep.debug(model(graph), {"x": np.array(["step", "back"], object)}, backend=backend)
    assert s.cont().reason == "error"
    opstep.load_op_library(extensions.get_library_path())
    assert s.cont().reason == "done"
    assert s.outputs["y"].tolist() == ["STEP", "BACK"]


def test_a_file_that_is_no_library(tmp_path):
    with pytest.raises(opstep.Error, match="There is no file"):
        opstep.load_op_library(tmp_path / "ops.so")
    (tmp_path / "ops.so").write_text("text")
    with pytest.raises(opstep.Error, match="cannot load custom ops"):
        opstep.load_op_library(tmp_path / "ops.so")


def test_a_provider_that_does_not_start_is_refused(monkeypatch):
    """onnxruntime-gpu lists CUDA even where its libraries are missing, and then makes CPU sessions."""

    class CpuSession:
        def __init__(self, *args, **kwargs):
            pass

        def get_providers(self):
            return ["CPUExecutionProvider"]

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", CpuSession)
    with pytest.raises(opstep.Error, match="could not start CUDAExecutionProvider"):
        opstep.run(model("g (float x) => (float y) { y = Neg(x) }"), {"x": 1.0}, backend="onnxruntime:cuda")
