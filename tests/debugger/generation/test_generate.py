import numpy as np
import onnx
import pytest

import opstep
from tests.debugger.generation.decoders import LAYERS, decoder, fused_decoder, plain_loop
from tests.programs import parse

PROMPT = [3, 1, 4, 1, 5]
MODEL = opstep.load(decoder())


@pytest.mark.parametrize("backend", ["numpy", "onnxruntime"])
def test_the_tokens_are_those_of_a_plain_loop_and_outlast_saving(backend, tmp_path):
    session = opstep.generate(MODEL, PROMPT, 8, backend=backend)
    assert session.tokens == plain_loop(decoder(), PROMPT, 8) and len(set(session.tokens)) > 2
    assert (session.call, session.calls, session.done) == (8, 8, True)
    session.save(tmp_path / "saved")
    restored = opstep.restore(tmp_path / "saved")
    assert restored.tokens == session.tokens
    np.testing.assert_equal(restored.outputs, session.outputs)


def test_forced_tokens_are_followed_and_then_the_likeliest():
    assert opstep.generate(MODEL, np.array([PROMPT]), force=[9, 8, 7]).tokens == [9, 8, 7]
    session = opstep.generate(MODEL, {"input_ids": PROMPT}, 5, force=[9, 8])
    assert session.tokens == [9, 8, *plain_loop(decoder(), [*PROMPT, 9, 8], 3)]


def test_a_failure_ends_it_at_its_call():
    session = opstep.generate(decoder(table=8), PROMPT, 20)
    assert (session.stop.reason, session.stop.op.name, session.call, len(session.tokens)) == ("error", "cosines", 5, 4)
    assert session.stop.message.startswith("Call 5.")


def test_feed_replaces_what_would_be_worked_out():
    session = opstep.generate(MODEL, PROMPT, 3, feed=lambda call: {"position_ids": [[0]]} if call > 1 else {})
    assert session.scope["position_ids"].numpy().tolist() == [[0]]
    assert session.scope["attention_mask"].shape == (1, 7)


MERGED = parse("""
    g (int32[b, q] input_ids, bool[1] use_cache_branch, float[1] bias, float[b, 2, p, 3] past)
        => (float[b, 2, t, 3] present, float[b, q, 4] scores)
        <float[4, 4] next = {0,1,0,0, 0,0,1,0, 0,0,0,1, 1,0,0,0}> {
        rows = Gather(next, input_ids)  scores = Add(rows, bias)  present = Identity(past) }""")


def test_an_unknown_input_is_named_and_can_be_given():
    with pytest.raises(opstep.Error, match='cannot work out the input "bias"'):
        opstep.generate(MERGED, [0])
    session = opstep.generate(MERGED, [0], 5, feed={"bias": [1]})
    assert session.tokens == [1, 2, 3, 0, 1] and session.notes == list(session.program.notes)
    branches = []
    for call in (1, 2):
        session.seek_call(call)
        branches += session.scope["feed"][1].numpy().tolist()
    assert branches == [False, True] and session.scope["feed"][3].shape == (1, 2, 0, 3)


def test_a_head_size_that_the_caches_leave_open_is_taken_from_their_attention():
    model = fused_decoder()
    expected = opstep.generate(model, PROMPT, 4).tokens
    for cache in (*model.graph.input[2:], *model.graph.output[1:]):
        cache.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
    with pytest.raises(opstep.Error, match="cannot tell the shape of an empty"):
        opstep.generate(model, PROMPT, 4)
    for layer in range(LAYERS):
        model.graph.value_info.append(onnx.helper.make_tensor_value_info(f"a{layer}", 1, ["batch", "count", 32]))
    session = opstep.generate(model, PROMPT, 4, backend="onnxruntime")
    assert session.tokens == expected and opstep.check_cache(session).ok


def test_a_model_without_a_cache_gets_the_whole_sequence():
    model = parse("""g (int64[b, q] input_ids) => (float[b, q, 3] logits) <float[3, 3] next = {0,1,0, 0,0,1, 1,0,0}> {
        logits = Gather(next, input_ids) }""")
    session = opstep.generate(model, [2, 0], 3)
    assert session.tokens == [1, 2, 0] and session.calls == 3
    assert session.scope["input_ids"].numpy().tolist() == [[2, 0, 1, 2]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((MODEL, "Once upon"), "not text"),
        ((MODEL, [[1, 2], [3, 4]]), "one sequence"),
        ((MODEL, []), "one sequence"),
        ((MODEL, [1], 0), "from 1 up"),
        ((opstep.examples.newton()[0], [1]), 'has only "x"'),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(opstep.Error, match=message):
        opstep.generate(*arguments)
