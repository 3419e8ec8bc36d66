import numpy as np
import pytest

import opstep
from tests.debugger.analysis.calls import faults
from tests.debugger.analysis.calls.faults import PROMPT, blamed, generate
from tests.debugger.generation.decoders import decoder, fused_decoder
from tests.programs import parse

LATE = [faults.stuck_positions, faults.fused_stopped_mask, faults.clamped_table, faults.fused_wrong_slot]


def assert_found(fault):
    session = fault.session()
    place = session.call, session.position
    result = opstep.compare(session, fault.reference())
    assert (result.ok, result.call, blamed(result)) == (False, fault.call, fault.culprit)
    assert result.summary.startswith(f"Call {fault.call:,} of")
    assert all(each.message.startswith(f"Call {each.call:,}: ") for each in result.findings)
    assert result.findings[0].call == fault.call and (session.call, session.position) == place


@pytest.mark.parametrize("plant", faults.FAULTS)
def test_a_planted_fault_is_found_by_call_and_op(plant):
    assert_found(plant(12))


@pytest.mark.slow
@pytest.mark.parametrize("plant", [*LATE, faults.short_table])
def test_also_after_a_thousand_tokens(plant):
    assert_found(plant(1024))


@pytest.mark.parametrize("make", [decoder, fused_decoder])
def test_two_backends_agree_in_every_call(make):
    result = opstep.compare(generate(make(), 9), generate(make(), 9, backend="numpy"))
    assert result.ok and not result.suspects and "calls 1 to 9" in result.summary


def tied(bias):
    """Tokens 0 and 1 score alike after a 2, but for the bias. The cache is a running sum, which later logits read."""
    return parse(f"""
        g (int64[b, q] input_ids, float[1] past) => (float[b, q, 3] logits, float[1] present)
            <float[3, 3] next = {{0, 0, 5,  0, 0, 7,  1, {1 + bias}, 0}}> {{
            [rows] rows = Gather(next, input_ids)  [sum] sum = ReduceSum<keepdims = 0>(rows)
            [keep] present = Add(past, sum)  [shift] logits = Add(rows, past) }}""")


@pytest.mark.parametrize("recorded", [6, 3])
def test_after_a_near_tie_the_reference_follows_the_sessions_tokens(recorded):
    session, reference = opstep.generate(tied(-1e-5), [0], 6), opstep.generate(tied(1e-5), [0], recorded)
    assert (session.tokens[:3], reference.tokens[:3]) == ([2, 0, 2], [2, 1, 2])
    result = opstep.compare(session, reference)
    assert result.ok and [each.call for each in result.findings if each.kind == "tie"] == [2]
    assert "calls 1 to 6" in result.summary and reference.tokens[:3] == [2, 1, 2] and reference.calls == recorded


def test_tokens_that_part_by_more_than_a_tie_are_a_fault():
    result = opstep.compare(opstep.generate(tied(-0.1), [0], 6), opstep.generate(tied(0.1), [0], 6))
    assert (result.call, blamed(result)) == (2, "rows")


def test_a_fault_is_found_beyond_other_tokens_and_beyond_the_references_end():
    fault = faults.stuck_positions(12)
    session = generate(fault.model, 12, feed=fault.feed, force=[7, 7])
    result = opstep.compare(session, generate(decoder(), 4))
    assert (result.call, blamed(result)) == (9, "position_ids")
    assert [each.call for each in result.findings if each.kind == "tokens"] == [1]


def streamed(factor, count=8):
    """The output reads the state only from the fifth call on. A large input is what brings out the factor."""
    model = parse(f"""
        g (float[2] x, float[1] gate, float[2] state) => (float[2] y, float[2] stateN)
            <float two = {{2}}, float factor = {{{factor}}}> {{
            over = Sub(x, two)  excess = Relu(over)  [scale] scaled = Mul(excess, factor)
            [keep] stateN = Add(state, scaled)  read = Mul(state, gate)  [out] y = Add(x, read) }}""")
    session = opstep.debug(model, {"x": np.float32([1, 1]), "gate": np.float32([0]), "state": np.float32([1, 1])})
    for call in range(2, count + 1):
        session.cont()
        session.restart({"x": np.float32([1, 3 if call == 3 else 1]), "gate": np.float32([call >= 5])}, carry=True)
    return session


def test_a_difference_that_is_carried_is_traced_to_the_call_that_wrote_it():
    result = opstep.compare(streamed(2), streamed(3), outputs="y")
    assert (result.ok, result.call, blamed(result)) == (False, 3, "scale")
    assert result.summary.startswith("Call 5 of 8 is the first that goes wrong. It inherits that from call 3.")
    assert [each.call for each in result.findings if each.kind == "inherited"] == [5]


def test_a_drift_has_no_one_call_to_blame_until_the_tolerance_is_lowered():
    def drifting(factor):
        model = parse(
            f"g (float[2] state) => (float[2] stateN) <float f = {{{factor}}}> {{ [decay] stateN = Mul(state, f) }}"
        )
        session = opstep.debug(model, {"state": np.float32([1, 2])})
        for _ in range(20):
            session.cont()
            session.restart(carry=True)
        return session

    result = opstep.compare(drifting(0.9), drifting(0.90001))
    assert (result.ok, result.culprit) == (False, None) and "tolerance=1e-06" in repr(result)
    result = opstep.compare(drifting(0.9), drifting(0.90001), 1e-6)
    assert (result.call, blamed(result)) == (1, "decay")


def test_calls_that_the_reference_lacks_are_said_to_be_unchecked():
    result = opstep.compare(streamed(2), streamed(2, 4))
    assert "the 4 after them were not compared" in result.summary
    assert [(each.severity, each.call) for each in result.findings] == [("warning", 5)]


def test_an_edit_in_an_earlier_call_is_part_of_the_run():
    session = generate(decoder(), 3)
    session.seek_call(2)
    session.set("position_ids", [[0]])
    session.cont()
    session.restart({"input_ids": [[1]], "attention_mask": np.ones((1, 7), int), "position_ids": [[6]]}, carry=True)
    result = opstep.compare(session, generate(decoder(), 3))
    assert (result.call, blamed(result)) == (2, "position_ids")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from tests.real_decoders import export_decoder

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=40, num_hidden_layers=2, initializer_range=0.2, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    path = tmp_path_factory.mktemp("llama") / "model.onnx"
    export_decoder(model, path)
    return model, path


@pytest.mark.slow
class TestAgainstTransformers:
    def test_a_healthy_export_agrees(self, llama):
        session = generate(llama[1], 6)
        result = opstep.compare(session, llama[0])
        assert result.ok and not result.suspects and "calls 1 to 6" in result.summary
        assert opstep.check_cache(session).ok and opstep.compare(generate(llama[1], 1), llama[0]).ok

    def test_stuck_positions_are_a_wrong_feed(self, llama):
        result = opstep.compare(generate(llama[1], 12, feed=faults.stuck_positions(12).feed), llama[0])
        assert (result.call, blamed(result)) == (9, "position_ids")

    def test_an_op_that_is_wrong_only_with_a_cache(self, llama):
        import onnx

        model = onnx.load(llama[1])
        node = next(node for node in model.graph.node if "present.1.value" in node.output)
        node.input.reverse()
        session = generate(model, 5)
        for result in (opstep.compare(session, llama[0]), opstep.check_cache(session)):
            assert (result.call, blamed(result)) == (2, node.name)

    def test_a_cache_that_is_spoilt_on_its_way_out(self, llama):
        import onnx

        model = onnx.load(llama[1])
        for node in model.graph.node:
            for side in (node.input, node.output):
                side[:] = ["sound" if name == "present.1.value" else name for name in side]
        model.graph.node.append(onnx.helper.make_node("Neg", ["sound"], ["present.1.value"], "spoil"))
        result = opstep.compare(generate(model, 5), llama[0])
        assert (result.call, blamed(result)) == (1, "spoil") and "Call 2 of 5" in result.summary


def test_recorded_tensors_are_held_against_the_present_call():
    session = generate(decoder(), 3)
    result = opstep.compare(session, {"logits": -session.outputs["logits"]})
    assert result.summary.startswith("Only call 3 of 3") and result.findings[0].message.startswith("Call 3: ")


def test_the_prompt_is_a_feed_like_any_other():
    result = opstep.compare(generate(decoder(), 3), opstep.generate(decoder(), [*PROMPT[:-1], 9], 3))
    assert (result.call, blamed(result)) == (1, "input_ids")
