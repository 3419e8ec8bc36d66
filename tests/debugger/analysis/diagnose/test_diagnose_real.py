"""`diagnose` and `keep_float32`, on real models."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.transformers.onnx_model import OnnxModel

import opstep
from tests.real_models import MODELS, model_feed, model_path, static_int8, t5_encoder, tokens
from tests.runtime.dialects.paddle.models import as_tensors, lac_arrays, lac_folder, ocr_folder


def relative_error(value, reference):
    return np.linalg.norm(value.astype(np.float64) - reference) / np.linalg.norm(reference)


@pytest.mark.parametrize("name", MODELS)
def test_no_healthy_model_gets_a_culprit(name):
    program = opstep.load(model_path(name))
    # In float16, the int8 model's sums really do overflow.
    for precision in [None] if name == "minilm-int8" else [None, "float16"]:
        result = opstep.diagnose(program, model_feed(name), precision=precision)
        assert result.culprit is None and result.ok, result
        large_sums = [finding.op.type for finding in result.findings if "sums in float16" in finding.message]
        assert large_sums == (["GlobalAveragePool"] * 2 if name == "ocr-det" else []), result


def test_the_mask_of_padded_float16_minilm_overflows_and_is_absorbed():
    feed = tokens()
    assert not feed["attention_mask"].all()
    result = opstep.diagnose(model_path("minilm"), feed, precision="float16")
    assert {(f.severity, f.op.type, f.path[-1].type) for f in result.findings} == {("note", "Add", "Softmax")}


@pytest.mark.parametrize("name", ["minilm", "silero", "ocr-rec"])
def test_a_planted_nan_is_traced_to_its_op(name):
    program, feed, rng = opstep.load(model_path(name)), model_feed(name), np.random.default_rng(0)
    healthy = opstep.debug(program, feed)
    healthy.cont()
    steps = [step for step in healthy._stepper.history.journal if step.op.type in ("Conv", "MatMul")]
    for step in rng.choice(steps, 2):
        value = np.array(healthy._stepper.recaller.value(step.outputs[0]))
        value[..., 0] = np.nan
        session = opstep.debug(program, feed)
        session.set_op(step.op, function=lambda *inputs, value=value: value)
        assert opstep.diagnose(session).culprit.name == step.op.name


def test_paddle_programs():
    image = model_feed("ocr-cls")["x"]
    assert opstep.diagnose(ocr_folder("ocr-cls"), [image], precision="float16").ok
    result = opstep.diagnose(ocr_folder("ocr-cls"), [image * 3e4], precision="float16")
    assert (result.culprit.type, result.findings[0].kind) == ("conv2d", "overflow")
    words = lac_arrays("lac")
    assert opstep.diagnose(lac_folder("lac"), as_tensors(words), precision="float16").ok
    words["words"][3] = 10**7
    origin = opstep.diagnose(lac_folder("lac"), as_tensors(words)).findings[1]
    assert (origin.variable, origin.index) == ("words", (3, 0))


def test_minilm_with_too_many_tokens():
    result = opstep.diagnose(model_path("minilm"), tokens(600))
    assert result.culprit.type == "Add"
    origin = result.findings[1]
    assert origin.op.type == "Slice" and "up to 600, but clamped to 512" in origin.message


def test_minilm_with_a_token_that_it_does_not_know():
    feed = tokens()
    feed["input_ids"][0, 7] = 30522
    result = opstep.diagnose(model_path("minilm"), feed)
    assert result.culprit.type == "Gather"
    assert (result.findings[1].variable, result.findings[1].index) == ("input_ids", (0, 7))


def test_resnet_with_a_batch_that_it_was_not_exported_for():
    path = model_path("resnet50")
    model = onnx.load(path)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    result = opstep.diagnose(model, np.zeros((2, 3, 224, 224), np.float32))
    assert result.culprit.type == "Reshape" and "batch size 1 baked in" in result.findings[1].message


@pytest.mark.parametrize("backend", ["numpy", "torch:cpu", "onnxruntime"])
def test_t5_in_float16_overflows_in_a_norm_and_returns_zeros(backend):
    result = opstep.diagnose(*t5_encoder(), precision="float16", backend=backend)
    assert result.culprit.type == "Pow" and result.culprit.module[-1] == "layer_norm"
    assert np.isinf(result.session.scope[result.findings[0].variable][result.findings[0].index])
    result.session.cont()
    assert not result.session.outputs["hidden"].any()
    assert result.session.explain("hidden", (0, 3, 5)).origin.type == "Pow"


def test_the_forecast_for_t5_comes_true():
    forecast = opstep.diagnose(*t5_encoder())
    assert forecast.culprit is None
    real = opstep.diagnose(*t5_encoder(), precision="float16")
    assert forecast.findings[0].op.name == real.culprit.name
    assert {f.op.name for f in real.findings if f.kind == "overflow"} <= {f.op.name for f in forecast.findings}


def test_t5_with_a_row_that_is_all_padding():
    path, feed = t5_encoder()
    feed = {name: np.concatenate([value, value]) for name, value in feed.items()}
    feed["attention_mask"][1] = 0
    session = opstep.debug(path, feed)
    for name, value in session.scope.items():
        if value.shape == () and value[()] == np.finfo(np.float32).min:
            session.set(name, -np.inf)
    result = opstep.diagnose(session)
    assert result.culprit.type == "Softmax"
    assert "row [1, 0, 0, :]" in result.findings[0].message and '"attention_mask"' in result.findings[0].message


def test_keep_float32_mends_t5_and_the_converter_takes_its_names():
    path, feed = t5_encoder()
    (reference,) = onnxruntime.InferenceSession(path).run(None, feed)
    kept = opstep.keep_float32(path, feed, margin=1)
    assert kept.ok and len(kept.ops) < 40
    wider = opstep.keep_float32(path, feed)
    assert wider.ok and set(kept.ops) < set(wider.ops)
    assert len(wider.ops) <= 5 * 13  # With the margin, five ops of each of the 13 norms.
    kept.session.cont()
    assert relative_error(kept.session.outputs["hidden"], reference) == pytest.approx(kept.error, rel=0.01)

    def converted(names):
        model = OnnxModel(onnx.load(path))
        model.convert_float_to_float16(use_symbolic_shape_infer=False, node_block_list=names)
        model.topological_sort()
        return model.model

    # Run whole on a CPU, ONNX Runtime computes in float32 and gives the same for both models. Op by op it cannot.
    assert not opstep.run(converted([]), feed, backend="onnxruntime")["hidden"].any()
    mended = converted(kept.ops)
    assert relative_error(opstep.run(mended, feed, backend="onnxruntime")["hidden"], reference) < 1e-2


def test_healthy_static_int8_gets_no_finding():
    path, _, feeds = static_int8("ocr-cls")
    program = opstep.load(path)
    assert [opstep.diagnose(program, feed).findings for feed in feeds[:4]] == [[]] * 4


@pytest.mark.slow
def test_static_int8_minilm_loses_its_attention_to_the_mask():
    path, _, feeds = static_int8("minilm")
    result = opstep.diagnose(path, feeds[0])
    faults = [finding for finding in result.findings if finding.severity == "fault"]
    assert len(faults) == 6 and all("attention/self/Add" in f.op.name and "a mask" in f.message for f in faults)
