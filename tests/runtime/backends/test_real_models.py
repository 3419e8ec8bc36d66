"""The real models on the other backends, against ONNX Runtime running each whole."""

import numpy as np
import pytest
from onnxruntime.transformers.optimizer import optimize_model

import opstep
from tests.backends import STAND_IN, Recording
from tests.oracle import check_op_by_op, check_outputs
from tests.real_models import MODELS, model_feed, model_path
from tests.runtime.backends.models import run_noting, run_whole
from tests.stand_in import transfers

OTHERS = ["torch:cpu", STAND_IN, "onnxruntime"]


# test_deployed_kernels.py holds "onnxruntime" to the very bits.
@pytest.mark.parametrize("backend", ["torch:cpu", STAND_IN], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_a_real_model_matches(name, backend):
    recording = Recording(backend)
    if name.endswith("int8"):  # Dynamic quantization amplifies rounding, so only single ops can be compared.
        assert check_op_by_op(model_path(name), model_feed(name), recording) > 600
    else:
        check_outputs(model_path(name), model_feed(name), recording)
    assert [(op, note) for op, note in recording.fallbacks if not op.type.startswith("Random")] == []


def test_resnet_moves_nothing_between_feed_and_fetch_but_its_weights():
    program, feed = opstep.load(model_path("resnet50")), model_feed("resnet50")
    weights = [weight.nbytes for weight in program.block.weights.values() if weight.dtype == np.float32]
    transfers.clear()
    (logits,), notes = run_noting(program, feed, STAND_IN)
    assert not notes
    assert sorted(transfers.uploads) == sorted([feed["pixel_values"].nbytes, *weights])
    assert transfers.downloads == [logits.nbytes]


@pytest.fixture(scope="module")
def fused():
    return optimize_model(str(model_path("minilm")), "bert", num_heads=12, hidden_size=384, opt_level=0).model


@pytest.mark.parametrize("backend", ["numpy", *OTHERS], ids=str)
def test_a_model_from_the_transformer_optimizer_steps_to_the_end(fused, backend):
    feed, recording = model_feed("minilm"), Recording(backend)
    s = opstep.debug(fused, feed, backend=recording)
    contrib = {op.type for op in s.program.ops if op.domain == "com.microsoft"}
    assert {"Attention", "BiasGelu", "SkipLayerNormalization"} <= contrib
    while not s.done:
        stop = s.step()
        assert stop.reason in ("step", "done"), stop.message
    np.testing.assert_allclose(s.outputs["last_hidden_state"], run_whole(fused, feed)[0], atol=1e-4)
    marked = {op.type for op, note in recording.fallbacks if note.startswith("ran on ONNX Runtime")}
    assert not marked if backend == "onnxruntime" else "Attention" in marked and "BiasGelu" not in marked
