"""Which outputs of a stateful model are the next call's inputs."""

import re
from collections.abc import Mapping

from opstep.runtime.errors import UnknownName, UsageError, did_you_mean
from opstep.runtime.ir.program import Program

_TENSE = re.compile(
    r"(?<![a-z])(past_key_values|present_key_values|past|present|previous|prev|next|new|old|input|output|in|out)(?![a-z])"
)


def carried(program: Program, carry: Mapping[str, str] | bool) -> dict[str, str]:
    """Output names to input names: `carry` itself, checked, or for True the pairs that the names suggest."""
    outputs, inputs = [v.name for v in program.fetches], [v.name for v in program.feeds]
    if isinstance(carry, Mapping):
        for names, known, what in [([*carry], outputs, "output"), ([*carry.values()], inputs, "input")]:
            for name in names:
                if name not in known:
                    raise UnknownName(
                        f'carry maps outputs to inputs, but "{name}" is no {what}.{did_you_mean(name, known)}'
                    )
        return dict(carry)
    pairs = guess_carry(program)
    if not pairs:
        raise UsageError('No output is named like an input. Say which feeds which, as in carry={"stateN": "state"}.')
    return pairs


def guess_carry(program: Program) -> dict[str, str]:
    """Pairs such as stateN and state, hn and h0, or present.0.key and past_key_values.0.key."""
    pairs = {}
    for output in program.fetches:
        stem = _stem(output.name)
        stems = {stem, stem.removesuffix("n"), stem.removesuffix("n") + "0"} - {"", "0"}
        matches = [v.name for v in program.feeds if _stem(v.name) in stems and v.dtype == output.dtype]
        if len(matches) == 1:
            pairs[output.name] = matches[0]
    return pairs


def _stem(name: str) -> str:
    return re.sub(r"[\W_]", "", _TENSE.sub("", name.lower())) or ("past" if name in ("past", "present") else "")
