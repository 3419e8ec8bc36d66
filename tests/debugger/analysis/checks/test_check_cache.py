import json

import numpy as np
import pytest

import opstep
from tests.debugger.analysis.calls import faults
from tests.debugger.analysis.calls.faults import PROMPT, blamed, generate
from tests.debugger.generation.decoders import decoder, fused_decoder
from tests.programs import parse

OF_THE_CACHE = [faults.stuck_positions, faults.stopped_mask, faults.fused_stopped_mask, faults.fused_mask_of_zeros]


@pytest.mark.parametrize("make", [decoder, fused_decoder])
@pytest.mark.parametrize("options", [{}, {"backend": "numpy"}, {"backend": "numpy", "precision": "float16"}])
def test_a_healthy_decoder_passes(make, options):
    result = opstep.check_cache(generate(make(), 8, **options))
    assert result.ok and not result.suspects and result.error <= result.tolerance


@pytest.mark.parametrize("plant", [*OF_THE_CACHE, faults.wrong_slot, faults.short_table])
@pytest.mark.parametrize("at", [12, pytest.param(1024, marks=pytest.mark.slow)])
def test_a_planted_fault_is_found_by_call_and_op(plant, at):
    fault = plant(at)
    result = opstep.check_cache(fault.session())
    assert (result.ok, result.call, blamed(result)) == (False, fault.call, fault.culprit)
    assert result.findings[0].message.startswith(f"Call {fault.call:,}: ") and result.findings[0].call == fault.call
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["call"] == fault.call


def test_a_slot_that_is_wrong_in_the_pass_too_gives_suspects_only():
    fault = faults.fused_wrong_slot(12)
    result = opstep.check_cache(fault.session())
    assert (result.call, result.culprit) == (fault.call, None)
    assert {"clamp", "/0/attention"} <= {op.name for op in result.suspects}


def test_a_fault_that_the_pass_has_too_is_not_seen():
    assert opstep.check_cache(faults.interleaved_rotation(0).session()).ok


def own_positions(offset):
    """The model counts the positions itself, by way of a range that rightly differs from the pass's."""
    lookups = (
        "[cosines] cos = Gather(cos_table, position_ids)\n            [sines] sin = Gather(sin_table, position_ids)"
    )
    counted = f"""[steps] steps = Range(zero, count, one)  [offset] places = Add(steps, {offset})
        [cosines] cos = Gather(cos_table, places)  [sines] sin = Gather(sin_table, places)  [key_slots]"""
    return [(lookups, ""), ("[key_slots]", counted)]


def test_positions_that_start_from_zero_in_each_call():
    result = opstep.check_cache(generate(decoder(edits=own_positions("zero")), 4))
    assert result.call == 2 and result.findings[0].op.name == "steps"
    assert {op.name for op in result.suspects} <= {"count", "steps", "offset"}


def test_steering_that_rightly_differs_is_not_blamed():
    swap = ('("past_key_values.1.key", kr1)', '(kr1, "past_key_values.1.key")')
    assert blamed(opstep.check_cache(generate(decoder(edits=[*own_positions("past"), swap]), 4))) == "/1/keys"


def test_an_op_that_only_hands_a_cache_on_is_a_suspect():
    """The call itself attends to the right keys, but keeps the new one without its rotation."""
    edits = [
        (
            '"present.1.key" = Concat<axis = 1>("past_key_values.1.key", kr1)',
            'keys = Concat<axis = 1>("past_key_values.1.key", kr1)',
        ),
        (
            'Transpose<perm = [0, 2, 1]>("present.1.key")',
            """Transpose<perm = [0, 2, 1]>(keys)
            [keep] "present.1.key" = Concat<axis = 1>("past_key_values.1.key", k1)""",
        ),
    ]
    result = opstep.check_cache(generate(decoder(edits=edits), 5))
    assert result.culprit is None and [op.name for op in result.suspects] == ["keep", "/1/keys"]


def test_a_model_that_gives_only_the_last_logits():
    edits = [
        (
            "[head] logits = MatMul(h2, head)",
            """end = Constant<value_ints = [-1]>()
            newest = Gather<axis = 1>(h2, end)  [head] logits = MatMul(newest, head)""",
        ),
        ("float[batch, count, 40]", "float[batch, 1, 40]"),
    ]
    fault = faults.stuck_positions(8)
    assert opstep.check_cache(generate(decoder(edits=edits), 4)).ok
    result = opstep.check_cache(generate(decoder(edits=edits), 7, feed=fault.feed))
    assert (result.call, blamed(result)) == (fault.call, "position_ids")


def amplifying(fault="Identity(rows)"):
    """The pass is off in the last bits, as by another order of summing, and that flips a rounding."""
    return parse(f"""g (int64[b, q] input_ids, int64[b, q] position_ids, float[1] past)
        => (float[b, q, 2] logits, float[1] present) <float[2, 2] next = {{500, 1000, 1000, 500}},
            float tiny = {{1e-4}}, float one = {{1}}, float four = {{4}}, int64[1] last = {{2}}> {{
        size = Size(input_ids)  count = Cast<to = 1>(size)  more = Sub(count, one)  noise = Mul(more, tiny)
        column = Unsqueeze(position_ids, last)  places = Cast<to = 1>(column)
        words = Gather(next, input_ids)  rows = Add(words, places)
        present = Neg(past)  over = Greater(places, four)  alone = Equal(count, one)  both = And(over, alone)
        late = Cast<to = 1>(both)
        [fault] shifted = {fault}  noisy = Sub(shifted, noise)  logits = Floor(noisy) }}""")


def test_rounding_that_the_model_amplifies_has_no_culprit():
    result = opstep.check_cache(opstep.generate(amplifying(), [0], 5))
    assert result.ok and not result.suspects and [each.kind for each in result.findings] == ["amplified"]
    assert 1e-4 < result.error < result.tolerance


def test_a_wrong_feed_does_not_hide_in_that_rounding():
    session = opstep.generate(amplifying(), [0], 9, feed=lambda call: {"position_ids": [[min(call - 1, 5)]]})
    result = opstep.check_cache(session)
    assert (result.call, blamed(result)) == (7, "position_ids") and result.error < result.tolerance


def test_nor_does_a_wrong_op():
    result = opstep.check_cache(opstep.generate(amplifying("Sub(rows, late)"), [0], 9))
    assert result.call == 6 and result.suspects and result.error < result.tolerance


def test_a_merged_decoder_whose_cached_branch_is_wrong():
    model = parse("""g (int64[b, q] input_ids, bool[1] use_cache_branch, float[1] past)
        => (float[b, q, 2] logits, float[1] present) <float[2, 2] next = {1, 2, 2, 1}> {
        rows = Gather(next, input_ids)  present = Neg(past)
        [branch] logits = If<then_branch = cached () => (float[b, q, 2] a) { [wrong] a = Sqrt(rows) },
            else_branch = fresh () => (float[b, q, 2] c) { c = Identity(rows) }>(use_cache_branch) }""")
    result = opstep.check_cache(opstep.generate(model, [0], 4))
    assert result.call == 2 and "wrong" in {op.name for op in result.suspects}


def test_a_padded_prompt_keeps_its_own_mask_and_positions():
    def feed(call):
        mask = np.int64([[0, 0, *[1] * (len(PROMPT) + call - 3)]])
        positions = np.maximum(mask.cumsum(-1) - 1, 0)
        return {"attention_mask": mask, "position_ids": positions if call == 1 else positions[:, -1:]}

    assert opstep.check_cache(generate(decoder(), 5, feed=feed)).ok


def test_what_cannot_be_checked_says_why():
    with pytest.raises(opstep.Error, match="two or more calls"):
        opstep.check_cache(generate(decoder(), 1))
    with pytest.raises(opstep.Error, match="takes a session"):
        opstep.check_cache(decoder())
    model = parse("""g (int64[b, q] input_ids, float heat, float[1] past) => (float[b, q, 2] logits, float[1] present)
        <float[2, 2] next = {0, 1, 1, 0}> {
        rows = Gather(next, input_ids)  logits = Mul(rows, heat)  present = Neg(past) }""")
    with pytest.raises(opstep.Error, match='"heat" changes from call to call'):
        opstep.check_cache(opstep.generate(model, [0], 3, feed=lambda call: {"heat": call}))
