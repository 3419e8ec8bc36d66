"""The finding for one row of a comparison: the element that shows it, the cause if one is known, and the advice."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from opstep.analysis.compare import wording
from opstep.analysis.compare.distance import worst_index
from opstep.analysis.compare.feeds import relation
from opstep.analysis.compare.guided import GuidedRun
from opstep.analysis.compare.narrowing import Blame, Narrower, is_only_rearranged
from opstep.analysis.compare.ranking import Entry
from opstep.analysis.compare.steps import meaning
from opstep.analysis.compare.verdicts import Judge, changes
from opstep.analysis.quantizers import quantizer_facts
from opstep.recording.record import is_port
from opstep.runtime.values.tensor import Tensor

_CHANGES = 4
"""So many differences in attributes and weights are listed."""


@dataclass(frozen=True)
class Evidence:
    index: tuple[int, ...] | None
    sentences: list[str]
    advice: str


def gather(guided: GuidedRun, narrower: Narrower, entry: Entry, blame: Blame | None, is_graph: bool) -> Evidence:
    """It also fills in the row's `nearer`."""
    pair, row = entry.pairs[0], entry.row
    own, fresh, theirs = guided.run.value(pair.ref), guided.result(pair), pair.theirs()
    index = worst_index(fresh, theirs)
    sentences, advice = _cause(guided, entry, blame)
    if blame and blame.proven and blame.alongside:
        others = wording.some_ops([step.op for step in blame.alongside])
        sentences.append(f"It shares its counterpart with {others}, so an error of the same effect may arise there.")
    sentences += wording.quote(pair.ref.name, own, fresh, theirs, index)
    if pair.kind != "quantizer" and not is_port(pair.step.op) and not is_only_rearranged(pair):
        sentences += wording.describe_counterpart(pair, narrower.their_stretch(pair))
    distances = Judge(guided).referee(pair)
    if distances and distances[0] != distances[1]:
        row.nearer = "session" if distances[0] < distances[1] else "reference"
        sentences.append(wording.describe_referee(pair, distances))
    held = isinstance(own, Tensor) and isinstance(theirs, Tensor) and own.shape == theirs.shape
    return Evidence(index if held else None, sentences, advice or _general_advice(entry, blame, is_graph))


def _cause(guided: GuidedRun, entry: Entry, blame: Blame | None) -> tuple[list[str], str]:
    """The sentences on why a row differs, and the advice that follows from them."""
    pair, run = entry.pairs[0], guided.run
    if blame and blame.cause:
        cured = ["With that put right, the result equals the reference's."] if blame.advice else []
        return [wording.sentence(blame.cause), *cured], blame.advice
    if is_port(pair.step.op, "feed"):
        ours, theirs = run.value(pair.ref), pair.item.load()
        if (
            isinstance(ours, Tensor)
            and isinstance(theirs, Tensor)
            and (found := relation(ours.numpy(), theirs.numpy()))
        ):
            return [f"It is the reference's {found.message}."], found.advice
        return [], "Give both the same feed, or look at how this one was prepared."
    if is_only_rearranged(pair):
        return ["It holds the reference's numbers in another layout."], "Give it the reference's layout."
    if pair.kind == "op" and entry.row.op.name == pair.step.op.name and (found_changes := changes(pair)):
        return [wording.sentence("; ".join(found_changes[:_CHANGES]))], "Make it as it is in the reference."
    is_one_quantizer = pair.kind != "gap" and sum(meaning(step).quantizes for step in entry.steps) <= 1
    for step in entry.steps if is_one_quantizer and entry.row.verdict == "differs" else ():
        is_weight = pair.kind == "quantizer" and len(entry.steps) == 1
        if facts := quantizer_facts(run, step, np.asarray(pair.theirs()) if is_weight else None):
            chooser = [] if step.op.name == entry.row.op.name else [f"{step.op} quantizes its input."]
            return [*chooser, facts.describe()], facts.advice
    return [], ""


def _general_advice(entry: Entry, blame: Blame | None, is_graph: bool) -> str:
    row, pair = entry.row, entry.pairs[0]
    if blame.is_gap if blame else pair.kind == "gap":
        return "Add what is missing. If the model was traced, look for a branch that the example input did not take."
    if row.verdict == "precision" or (row.introduced == float("inf") and pair.ref.dtype != pair.item.dtype):
        return "Keep it in a wider type. opstep.keep_float32 finds the ops that need one."
    if (blame and blame.proven) or (blame is None and len(row.ops) == 1):
        return f's.extract("{row.op.name}", folder) packages it with its inputs.'
    if is_graph:
        return (
            "To narrow it, compare with a reference that keeps the tensors between these ops, as an unfused one does."
        )
    inner = [ref.name for step in entry.steps[:-1] for ref in step.outputs if ref.name]
    example = f', such as "{inner[len(inner) // 2]}"' if inner else ""
    return f"To narrow it, record more of the reference's tensors{example}."
