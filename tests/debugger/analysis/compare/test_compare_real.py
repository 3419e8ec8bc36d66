"""compare and check_optimized, on the real models."""

import numpy as np
import onnx
import onnxruntime
import pytest

import opstep
from tests.debugger.analysis.compare.planting import is_found, trials
from tests.debugger.analysis.compare.test_compare import relative, renamed
from tests.real_models import MODELS, model_feed, model_path, t5_encoder


def session_of(model, **options):
    return opstep.debug(model_path(model), model_feed(model), **options)


@pytest.mark.parametrize("backend", ["onnxruntime", pytest.param("torch:cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("model", MODELS)
def test_no_healthy_model_gets_a_culprit_between_backends(model, backend):
    result = opstep.compare(session_of(model), session_of(model, backend=backend))
    assert result.culprit is None and not any(row.verdict == "differs" for row in result.rows)
    assert len(result.rows) > 100
    if model == "minilm-int8" and not result.ok:
        assert result.findings[0].kind == "amplified" and "DynamicQuantizeLinear" in result.findings[0].message
    else:
        assert result.ok


def test_padded_minilm_in_float16_has_no_culprit():
    assert not model_feed("minilm")["attention_mask"].all()
    result = opstep.compare(session_of("minilm", precision="float16"), session_of("minilm"))
    assert result.ok and result.culprit is None


@pytest.mark.slow
def test_amplified_rounding_is_not_blamed_against_float64_or_bare_outputs():
    outputs = opstep.run(model_path("minilm-int8"), model_feed("minilm"), backend="onnxruntime")
    for reference in (session_of("minilm-int8", precision="float64"), outputs):
        result = opstep.compare(session_of("minilm-int8"), reference)
        assert result.culprit is None and (result.ok or result.findings[0].kind == "amplified")


@pytest.mark.slow
def test_t5_overflows_in_float16():
    path, feed = t5_encoder()
    result = opstep.compare(opstep.debug(path, feed, precision="float16"), opstep.debug(path, feed))
    assert result.culprit.type == "Pow" and result.rows[0].nearer == "reference"


def test_minilm_int8_against_float():
    result = opstep.compare(session_of("minilm-int8"), session_of("minilm"))
    top = result.rows[0]
    assert result.culprit is top.op and top.op.type == "MatMulInteger" and "/output/dense/" in top.op.name
    assert max(result.rows, key=lambda row: row.introduced or 0) is not top

    # ONNX Runtime checks the effect: the float model, with those quantized ops in the place of one MatMul.
    model, quantized = onnx.load(model_path("minilm")), onnx.load(model_path("minilm-int8"))
    grafts = [node for node in quantized.graph.node if node.name in {op.name for op in top.ops}]
    needed = {name for node in grafts for name in node.input}
    model.graph.initializer.extend(weight for weight in quantized.graph.initializer if weight.name in needed)
    model.graph.node.remove(next(node for node in model.graph.node if top.variable in node.output))
    model.graph.node.extend(grafts)
    hybrid, plain = (
        onnxruntime.InferenceSession(source).run(None, model_feed("minilm"))[0]
        for source in (model.SerializeToString(), model_path("minilm"))
    )
    assert top.effect == pytest.approx(relative(hybrid, plain), rel=0.02)


def test_a_change_is_found_against_a_fused_and_renamed_model(tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(model_path("minilm"), options)
    fused = opstep.debug(renamed(onnx.load(tmp_path / "fused.onnx")), model_feed("minilm"))
    session, mean = session_of("minilm"), "/encoder/layer.2/attention/output/LayerNorm/ReduceMean"
    session.set_op(mean, {"axes": [-2]})
    result = opstep.compare(session, fused)
    assert result.culprit.name == mean and len(result.rows[0].ops) > 5
    assert sum(row.verdict == "differs" for row in result.rows) == 1


@pytest.mark.slow
def test_resnet_against_its_torch_module():
    from transformers import ResNetForImageClassification

    module = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    session = session_of("resnet50")
    result = opstep.compare(session, module)
    assert result.ok and len(result.rows) > 100
    path = "resnet.encoder.stages.2.layers.1.layer.1"
    norm = module.get_submodule(path).normalization
    norm.running_mean += norm.running_var.sqrt() / 2
    result = opstep.compare(session, module)
    assert result.culprit.type == "Conv" and result.rows[0].reference.startswith(path)


def test_a_sample_of_planted_faults():
    found = [
        is_found(*trial) for trial in trials(seed=3, count=8, models=("ocr-cls", "ocr-rec", "silero", "minilm-int8"))
    ]
    assert found == [True] * 8


@pytest.mark.slow
def test_a_hundred_planted_faults():
    assert sum(is_found(*trial) for trial in trials(seed=0, count=100)) >= 95


def test_gelu_approximation_in_minilm():
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
    result = opstep.check_optimized(model_path("minilm"), model_feed("minilm"), session_options=options)
    assert (result.optimizer, result.culprit.type) == ("GeluApproximation", "Erf")
    assert sum(op.type == "Erf" for op in result.ops) == 6 and all("/intermediate/" in op.name for op in result.ops)
    approximate = onnxruntime.InferenceSession(model_path("minilm"), options).run(None, model_feed("minilm"))[0]
    assert result.error == pytest.approx(relative(approximate, result.session.outputs["last_hidden_state"]), rel=1e-3)


@pytest.mark.parametrize(
    "model", [pytest.param(m, marks=[pytest.mark.slow] * (m in ("piper", "resnet50"))) for m in MODELS]
)
def test_no_healthy_model_gets_a_culprit_when_optimized(model):
    result = opstep.check_optimized(model_path(model), model_feed(model))
    assert result.culprit is None and result.optimizer is None and np.isfinite(result.error)
    assert result.ok or (model == "minilm-int8" and result.findings[0].kind == "amplified")
