"""What is wrong with a program as a graph: faults that stop it from running, and oddities that earn a note."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from itertools import filterfalse, islice

from opstep.runtime.errors import ModelError, did_you_mean, listed
from opstep.runtime.ir.plan import plan_of, reads_of, writes_of
from opstep.runtime.ir.program import Block, Op, Program
from opstep.runtime.values.ref import Ref


def check_graph(program: Program, may_overwrite: Callable[[Op], bool]) -> list[str]:
    """Raise for a cycle or an input that nothing produces. Return the notes.

    Writing a variable again earns a note, unless the op that does so `may_overwrite`.
    """
    return list(_check_block(program.block, [], may_overwrite))


def _check_block(block: Block, outer: Sequence[Block], may_overwrite: Callable[[Op], bool]) -> Iterator[str]:
    visible = [*outer, block]
    written = {"", *block.inputs, *block.weights}
    in_order, count = True, len(written)
    for op in block.ops:
        if not written.issuperset(op.inputs):
            for name in filterfalse(written.__contains__, reads_of(op)):
                _require(name, visible, f"{op} reads")
                in_order &= name not in block.variables
        if op.blocks:
            for role, inner in op.blocks.items():
                yield from _check_block(inner, [] if role == "function" else visible, may_overwrite)
                in_order &= all(name in written or name not in block.variables for name in plan_of(inner).captures)
        written.update(op.outputs)
        count += len(op.outputs)
    for name in block.outputs:
        _require(name, visible, f'The block "{block.name}" returns' if outer else "The model returns")
    if not in_order:
        _refuse_cycle(block)
        yield f'The ops of "{block.name}" are not sorted in the file. Each runs once its inputs are ready.'
    if len(written) == count:
        return
    once = (name for op in block.ops if not may_overwrite(op) for name in writes_of(op) if name)
    counts = Counter([*{*block.inputs, *block.weights}, *once])
    if repeated := [name for name, count in counts.items() if count > 1]:
        yield f"{listed(repeated)} is written more than once. An op reads the last value written before it in the file."


def _require(name: str, visible: Sequence[Block], reader: str) -> None:
    if not any(name in block.variables for block in visible):
        names = (known for block in visible for known in block.variables)
        raise ModelError(f'{reader} "{name}", which nothing produces.{did_you_mean(name, names)}')


def _refuse_cycle(block: Block) -> None:
    plan = plan_of(block)
    waiting = plan.counts.copy()
    runnable = list(plan.sources)
    for index in runnable:
        for successor in plan.successors[index]:
            waiting[successor] -= 1
            if not waiting[successor]:
                runnable.append(successor)
    stuck = {index for index, count in enumerate(waiting) if count}
    if stuck:
        cycle = _cycle(block, min(stuck), stuck)
        path = " → ".join(map(str, cycle[:8])) + (f" → … ({len(cycle):,} ops)" if len(cycle) > 8 else "")
        raise ModelError(f"The model has a cycle, so these ops can never run: {path} → {cycle[0]}.")


def _cycle(block: Block, index: int, stuck: Container[int]) -> list[Op]:
    """Every stuck op waits for another, so walking backwards must come round."""
    seen: dict[int, int] = {}
    while index not in seen:
        seen[index] = len(seen)
        index = next(before for before in plan_of(block).predecessors[index] if before in stuck)
    return [block.ops[member] for member in reversed(list(seen)[seen[index] :])]


class Misdeclared:
    """Finds the variables whose values are not what the model declares. That changes no result."""

    def __init__(self) -> None:
        self._found: tuple[list[Ref], dict[int, str]] = [], {}
        """The values that were checked, and by index what is wrong with them. An interrupt cannot part the two."""

    def notes(self, program: Program, written: Mapping[str, Ref]) -> list[str]:
        """Panels ask after every step, so only the values that are new since the last call are looked at."""
        refs = list(written.values())
        checked, faults = self._found
        known = min(len(refs), len(checked))
        if refs[:known] != checked[:known]:
            known = 0
        faults = {index: text for index, text in faults.items() if index < known}
        for index, (name, ref) in enumerate(islice(written.items(), known, None), known):
            if ref.key < 0 or ref.shape is None or name in program.block.outputs:
                continue
            if not (variable := program.block.variables[name]).admits(ref.shape):
                faults[index] = f'"{name}" is declared as {variable} but is {ref}'
        self._found = refs, faults
        wrong = list(faults.values())
        more = f", and {len(wrong) - 3:,} more declarations are wrong" if len(wrong) > 3 else ""
        return ["; ".join(wrong[:3]) + more + "."] if wrong else []
