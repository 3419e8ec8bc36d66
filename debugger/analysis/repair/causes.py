"""What each quantizer does to the numbers that it is meant for."""

import contextlib
from typing import NamedTuple

import numpy as np

from opstep.analysis.compare.distance import array_distance
from opstep.analysis.quantizers import quantizer_facts
from opstep.analysis.repair.effects import Bench
from opstep.analysis.repair.feed_store import Arrays
from opstep.runtime.ops.semantics import semantics_of
from opstep.session import Session, record_run

_SPOILT = 0.25
"""An input that earlier quantizers have put this far off would give the next one a cause that is not its own."""


class Cause(NamedTuple):
    position: int | None = None
    """The one after the site's op."""
    text: str = ""


def causes_of(bench: Bench, session: Session, feed: Arrays) -> dict[int, Cause]:
    """By site. The session is at its start, with this feed, and does not move."""
    model = bench.model
    ops = [list(map(model.op_of, site.nodes)) for site in model.sites]
    inputs = {op.name: op.inputs[0] for site in ops for op in site if semantics_of(op).quantizes}
    right = bench.float_values(set(inputs.values()), feed)
    with contextlib.closing(session.fork()) as fork:
        while not fork.done and fork.ready:
            name = inputs.get(fork.ready[0].name)
            if name in right and array_distance(np.asarray(fork.scope[name]), right[name]) > _SPOILT:
                fork.set(name, right[name], check=False)
            before = fork.position
            if fork.step_over().reason == "paused":
                raise KeyboardInterrupt
            if fork.position == before:
                break
        run = record_run(fork, in_place=True)
        by_name, causes = {step.op.name: step for step in run.steps}, {}
        for number, site in enumerate(model.sites):
            steps = [by_name[op.name] for op in ops[number] if op.name in by_name]
            facts = next(filter(None, (quantizer_facts(run, step) for step in steps)), None)
            text = " ".join(filter(None, [site.describe(), facts.describe() if facts else ""]))
            causes[number] = Cause(steps[0].position + 1 if steps else None, text)
    return causes
