import numpy as np
import pytest

import opstep
from tests.oracle import check_op_by_op, check_outputs
from tests.real_models import MODELS, model_feed, model_path, tokens, vowel


# Dynamic quantization amplifies rounding, so that ONNX Runtime does not even match itself on the int8 model.
@pytest.mark.parametrize("name", [name for name in MODELS if name != "minilm-int8"])
def test_outputs_match_onnx_runtime(name):
    check_outputs(model_path(name), model_feed(name))


@pytest.mark.parametrize("name", MODELS)
def test_every_op_matches_onnx_runtime(name):
    program = opstep.load(model_path(name))
    plain = sum(not op.blocks and not op.type.startswith("Random") for op in program.ops)
    checked = check_op_by_op(model_path(name), model_feed(name))
    assert checked > 30 if name == "silero" else checked == plain


@pytest.mark.parametrize("name", [name for name in MODELS if name != "ocr-rec"])
def test_example_inputs_run(name):
    with pytest.warns(UserWarning, match="example inputs"):
        session = opstep.debug(model_path(name))
    assert session.cont().reason == "done"
    assert all(np.isfinite(output).all() for output in session.outputs.values())


def test_failure_on_example_inputs_says_that_sizes_were_guessed():
    with pytest.warns(UserWarning, match="example inputs"):
        session = opstep.debug(model_path("ocr-rec"))  # It needs a height of 48, which the file does not declare.
    stop = session.cont()
    assert stop.reason == "error"
    assert "guessed" in stop.message


def test_fetching_attention_weights_runs_only_what_they_need():
    name = "/encoder/layer.0/attention/self/Softmax_output_0"
    session = opstep.debug(model_path("minilm"), tokens(16), fetch=name)
    session.cont()
    assert session.position < 100
    assert session.outputs[name].shape == (1, 12, 16, 16)
    np.testing.assert_allclose(session.outputs[name].sum(-1), 1, rtol=1e-5)


def test_bad_token_is_named_and_can_be_mended():
    feed = tokens(16)
    good = feed["input_ids"].copy()
    feed["input_ids"][0, 5] = 99999
    session = opstep.debug(model_path("minilm"), feed)
    stop = session.cont()
    assert (stop.reason, stop.op.type) == ("error", "Gather")
    assert "99999" in stop.message.replace(",", "") and "[0, 5]" in stop.message and "[30522,384]" in stop.message
    session.set("input_ids", good[0, 5], index=(0, 5))
    assert session.cont().reason == "done"
    want = opstep.run(model_path("minilm"), {**feed, "input_ids": good})
    np.testing.assert_array_equal(session.outputs["last_hidden_state"], want["last_hidden_state"])


def test_torch_export_keeps_modules_and_source_lines():
    relu = opstep.load(model_path("resnet50")).ops[1]
    assert relu.module[:2] == ("resnet", "embedder")
    assert relu.source.file.endswith("modeling_resnet.py") and "self.activation(" in relu.source.code


def test_tokenizers_output_is_a_feed():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
    plain = Tokenizer.from_file(file)
    plain.no_padding()
    program, fetch = opstep.load(model_path("minilm")), "/embeddings/Add_1_output_0"
    want = opstep.run(program, plain.encode("hello there"), fetch=fetch)[fetch]
    assert want.shape == (1, 4, 384)
    wrapped = PreTrainedTokenizerFast(tokenizer_file=file)
    batch = wrapped("hello there", return_token_type_ids=True, return_tensors="pt")
    np.testing.assert_array_equal(opstep.run(program, batch, fetch=fetch)[fetch], want)
    with pytest.warns(UserWarning, match="no batch axis"):
        flat = opstep.run(program, wrapped("hello there", return_token_type_ids=True), fetch=fetch)
    np.testing.assert_array_equal(flat[fetch], want)


def test_silero_carries_its_state_to_a_fault_in_the_40th_call():
    from tests.oracle import ort_session

    feed, oracle = vowel(), ort_session(model_path("silero"))
    chunks = [feed["input"] * np.float32(np.cos(call)) for call in range(45)]
    chunks[39][0, 100] = np.nan
    session = opstep.debug(model_path("silero"), {**feed, "input": chunks[0]})
    session.watch("nan")
    state, call = feed["state"], 0
    while (stop := session.cont()).reason == "done":
        speech, state = oracle.run(None, {**feed, "input": chunks[call], "state": state})
        np.testing.assert_allclose(session.outputs["output"], speech, atol=1e-5)
        call += 1
        session.restart({"input": chunks[call]}, carry=True)
    assert (call, stop.reason, stop.op.outputs) == (39, "watch", ("input",))
    np.testing.assert_allclose(np.asarray(session.scope["feed"][1]), state, atol=1e-3)
