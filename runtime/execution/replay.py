"""The one loop that runs a program with no user at the controls: to its end, from a checkpoint, or with changes."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from opstep.runtime.execution.executor import Recall, commit, compute
from opstep.runtime.execution.state import Choice, Setup, State, Step
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Value

Decision: TypeAlias = tuple[Choice, Setup] | Step | None
"""What to do next: run this op with this setup, take a recorded step without computing it, or stop."""


def replay(
    state: State, decide: Callable[[State], Decision], recall: Recall | None = None
) -> Iterator[tuple[Step, list[Value]]]:
    """Move `state` forwards, and give each step that is computed, with the values that it wrote.

    The state takes a step only when the next is asked for, so the caller can still read the step's inputs, and may
    replace its values in the list. `recall` gives the values that steps taken from a record have not left in the state.
    """

    def read(refs: Sequence[Ref]) -> list[Value]:
        return read_live(state, refs, recall)

    while not state.done and (decision := decide(state)) is not None:
        if isinstance(decision, Step):
            state.apply(decision)
            continue
        step, written = compute(state, decision[0], decision[1], read)
        values = list(written)
        yield step, values
        commit(state, step, values)


def read_live(state: State, refs: Sequence[Ref], recall: Recall | None = None) -> list[Value]:
    """The values that `state` holds. Those that it lacks come from `recall`."""
    missing = [ref for ref in refs if ref.key >= 0 and ref.key not in state.live]
    recalled = dict(zip(missing, recall(missing), strict=True)) if missing and recall else {}
    return [ref.pinned if ref.key < 0 else recalled[ref] if ref in recalled else state.live[ref.key] for ref in refs]
