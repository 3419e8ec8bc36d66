"""Faults that decoders really have, planted in the small ones. Each first shows at a position of the test's choice."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import opstep
from tests.debugger.generation.decoders import WIDTH, decoder, fused_decoder

PROMPT = [3, 1, 4, 1, 5]
TABLE = 1100


class Fault(NamedTuple):
    healthy: Callable
    model: object
    feed: Callable | None
    call: int
    culprit: str
    """The name of the op, or of the input."""

    def session(self, after=3):
        return generate(self.model, self.call + after, feed=self.feed)

    def reference(self, after=3):
        return generate(self.healthy(TABLE), self.call + after)


def generate(model, count, **options):
    return opstep.generate(model, PROMPT, count, **{"backend": "onnxruntime", **options})


def blamed(result):
    """The culprit's name or, for a feed op, that of its input."""
    op = result.culprit
    return op and (op.outputs[0] if op.type == "feed" else op.name)


def call_of(position):
    return position - len(PROMPT) + 2


def stuck_positions(at):
    def feed(call):
        return {"position_ids": [[at - 1]]} if call >= call_of(at) else {}

    return Fault(decoder, decoder(TABLE), feed, call_of(at), "position_ids")


def _stopped_mask(healthy, at):
    def feed(call):
        return {"attention_mask": np.ones((1, at), int)} if call >= call_of(at) else {}

    return Fault(healthy, healthy(TABLE), feed, call_of(at), "attention_mask")


def stopped_mask(at):
    return _stopped_mask(decoder, at)


def fused_stopped_mask(at):
    return _stopped_mask(fused_decoder, at)


def fused_mask_of_zeros(at):
    """The mask is as long as it should be, but has no more ones, so every later key goes to the same slot."""

    def feed(call):
        return {"attention_mask": (np.arange(len(PROMPT) + call - 1)[None] < at).astype(int)}

    return Fault(fused_decoder, fused_decoder(TABLE), feed, call_of(at), "attention_mask")


def short_table(at):
    return Fault(decoder, decoder(at), None, call_of(at), "cosines")


def fused_short_table(at):
    return Fault(fused_decoder, fused_decoder(at), None, call_of(at), "/0/attention")


def clamped_table(at):
    """A short table that is read at its last row where it has none."""
    edit = (
        "[sines] sin = Gather(sin_table, position_ids)",
        f"""[end] end = Constant<value_int = {at - 1}>()
        [clamp] clamped = Min(position_ids, end)
        [sines] sin = Gather(sin_table, clamped)""",
    )
    return Fault(decoder, decoder(TABLE, [edit]), None, call_of(at), "clamp")


def interleaved_rotation(at):
    """The keys of one layer are turned pair by pair, and not half against half."""
    order = ", ".join(str(n // 2 + WIDTH // 2 * (n % 2)) for n in range(WIDTH))
    edit = (
        "kt1 = Concat<axis = -1>(kn1, ka1)",
        f"""halves = Concat<axis = -1>(kn1, ka1)
        [order] order = Constant<value_ints = [{order}]>()
        [interleave] kt1 = Gather<axis = -1>(halves, order)""",
    )
    return Fault(decoder, decoder(TABLE, [edit]), None, 1, "interleave")


def fused_interleaved_rotation(at):
    edit = ("do_rotary = 1>(q1", "do_rotary = 1, rotary_interleaved = 1>(q1")
    return Fault(fused_decoder, fused_decoder(TABLE, [edit]), None, 1, "/1/attention")


def wrong_slot(at):
    """One layer's new keys go before the old ones."""
    edit = ('("past_key_values.1.key", kr1)', '(kr1, "past_key_values.1.key")')
    return Fault(decoder, decoder(TABLE, [edit]), None, 2, "/1/keys")


def fused_wrong_slot(at):
    """The slot is clamped, so from there on each key overwrites the one before."""
    edit = (
        "[slot] slot = Cast<to = 6>(last)",
        f"""[end] end = Constant<value_int = {at - 1}>()
        [clamp] clamped = Min(last, end)
        [slot] slot = Cast<to = 6>(clamped)""",
    )
    return Fault(fused_decoder, fused_decoder(TABLE, [edit]), None, call_of(at), "clamp")


FAULTS = [
    stuck_positions,
    stopped_mask,
    fused_stopped_mask,
    fused_mask_of_zeros,
    short_table,
    fused_short_table,
    clamped_table,
    interleaved_rotation,
    fused_interleaved_rotation,
    wrong_slot,
    fused_wrong_slot,
]
