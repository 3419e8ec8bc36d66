import pytest

import opstep
from tests.real_decoders import plain_generation, smollm, smollm_4bit, smollm_module, smollm_tokenizer, unoptimised

pytestmark = pytest.mark.slow
TOKENS = 6


@pytest.fixture(scope="module")
def prompt():
    return smollm_tokenizer().encode("Once upon a time").ids


@pytest.fixture(scope="module", params=[smollm, smollm_4bit])
def generated(request, prompt):
    path = request.param()
    return path, opstep.generate(path, prompt, TOKENS, backend="onnxruntime")


def test_the_tokens_are_onnx_runtimes(generated, prompt):
    assert generated[1].tokens == plain_generation(unoptimised(generated[0]), prompt, TOKENS)


def test_the_cache_is_right(generated):
    result = opstep.check_cache(generated[1])
    assert result.ok and not result.suspects


def test_stuck_positions_are_found_in_the_noise_of_int8_activations(prompt):
    def feed(call):
        return {"position_ids": [[10]]} if call > 8 else {}

    result = opstep.check_cache(opstep.generate(smollm_4bit(), prompt, 12, feed=feed, backend="onnxruntime"))
    assert (result.call, result.culprit.outputs) == (9, ("position_ids",))


def test_it_agrees_with_transformers(prompt):
    result = opstep.compare(opstep.generate(smollm(), prompt, TOKENS, backend="onnxruntime"), smollm_module())
    assert result.ok and not result.suspects
