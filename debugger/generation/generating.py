"""`generate`: decode a prompt, with one call of the model for each new token."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias

from opstep.control.restarting import call_again
from opstep.generation.decoder import Decoder, likeliest
from opstep.runtime.errors import UsageError
from opstep.runtime.execution.whole import expect_many_runs
from opstep.runtime.loading import Model, load
from opstep.runtime.values.tensor import Tensor, describe, host_copy
from opstep.session import Session, debug, stepper_of

MoreInputs: TypeAlias = Mapping[str, Any] | Callable[[int], Mapping[str, Any]] | None


class _Default(int):
    """A number that the caller did not choose."""


_USUAL_TOKENS = _Default(32)


def generate(
    source: Model,
    prompt: Any,
    tokens: int = _USUAL_TOKENS,
    *,
    force: Any = None,
    feed: MoreInputs = None,
    **debug_options: Any,
) -> Session:
    """Run a decoder on the ids of `prompt`, and then on each token that it chooses. Returns the session of all calls.

    That stands at the end of the last call, at an op that failed, or where an interrupt found it. Its `tokens` are the
    new ids. Each is the likeliest, or else the next of `force`, whose length is then the default for `tokens`.

    The ids, mask, positions and caches are worked out. `feed` gives other inputs, or replaces those: it is a mapping,
    or a function from the call's number to one. The other options are those of `opstep.debug`.
    """
    ids, forced = _ids(prompt, "The prompt"), [] if force is None else _ids(force, "force")
    count = len(forced) if forced and isinstance(tokens, _Default) else tokens
    if not isinstance(count, Integral) or count < 1:
        raise UsageError(f"tokens must be a whole number from 1 up, not {tokens!r}.")
    if "fetch" in debug_options:
        raise UsageError("A generation needs the model's logits and caches, so it takes no fetch.")
    program = load(source)
    decoder, given = Decoder(program), _more_inputs(feed, 1)
    session = debug(program, {**decoder.first_inputs(ids, given), **given}, **debug_options)
    stepper = stepper_of(session)
    expect_many_runs(session.program, stepper.setup)
    try:
        while session.cont().reason == "done":
            call = session.call
            with stepper.reading():
                token = forced[call - 1] if call <= len(forced) else likeliest(stepper.outputs()[decoder.logits])
                stepper.calls.set_token(token)
            if call == count:
                break
            ids.append(token)
            _call_again(session, decoder, ids, feed)
    except KeyboardInterrupt:
        pass
    return session


def _call_again(session: Session, decoder: Decoder, ids: Sequence[int], feed: MoreInputs) -> None:
    """A model without a cache is given the whole sequence each time. Caches in a mapping are those to start with."""
    past = len(ids) - 1 if decoder.carry else 0
    given = _more_inputs(feed, session.call + 1)
    if isinstance(feed, Mapping):
        given = {name: value for name, value in given.items() if name not in decoder.carry.values()}
    stepper, inputs = stepper_of(session), {**decoder.inputs(ids[past:], past), **given}
    stepper.command(lambda: call_again(stepper, inputs, decoder.carry))


def _more_inputs(feed: MoreInputs, call: int) -> Mapping[str, Any]:
    given = feed(call) if callable(feed) else feed
    if given is not None and not isinstance(given, Mapping):
        raise UsageError(f"feed must be a mapping by name, or a function that gives one, not a {type(given).__name__}.")
    return given or {}


def _ids(given: Any, what: str) -> list[int]:
    """From a list, an array of one row, or what a tokenizer returns."""
    if isinstance(given, str):
        raise UsageError(f"{what} is a list of token ids, not text. Pass it through the model's tokenizer first.")
    if isinstance(given, Mapping) and "input_ids" in given:
        given = given["input_ids"]
    array = host_copy(getattr(given, "ids", given))
    if array.dtype.kind not in "iu" or array.ndim == 0 or not array.size or array.size != array.shape[-1]:
        raise UsageError(f"{what} must be one sequence of token ids, not {describe(Tensor(array))}.")
    return list(map(int, array.ravel()))
