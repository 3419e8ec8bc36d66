"""Breakpoints, which stop a run before an op."""

from __future__ import annotations

import contextlib
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

from opstep.control.gate import call_predicate
from opstep.control.patterns import matcher, matching_lines
from opstep.control.stop import Stop
from opstep.control.traps import Moment, Rule, Steps, Trap
from opstep.history.recall import Read
from opstep.runtime.errors import UsageError
from opstep.runtime.ir.program import Op
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import to_python


class Breakpoint(Trap):
    """Made by `Session.break_at`."""


class BreakRule(Rule[Breakpoint]):
    def __init__(
        self,
        ops: Sequence[Op],
        name: str | None,
        op_type: str | None,
        module: str | None,
        source: str | None,
        when: Callable[..., Any] | None,
        hit: int | None,
        call: int,
    ) -> None:
        if when is not None and not callable(when):
            raise UsageError(f"when must be a function of the op's inputs, not a {type(when).__name__}.")
        if hit is not None and (not isinstance(hit, int) or hit < 1):
            raise UsageError(f"hit must be a whole number from 1 up, not {hit!r}.")
        given = [("", name), ("type ", op_type), ("module ", module), ("source ", source)]
        parts = [f'{word}"{text}"' for word, text in given if text]
        if when is not None:
            parts.append(f"when {getattr(when, '__name__', 'a predicate')}")
        if hit is not None:
            parts.append(f"hit {hit}")
        if not parts:
            raise UsageError("A breakpoint needs a name, a type, a module, a source line, a predicate or a hit count.")
        super().__init__(", ".join(parts), Breakpoint)
        self._name = None if name is None else matcher(name, [op.name for op in ops], "the name of any op")
        self._type = None if op_type is None else matcher(op_type, {op.type for op in ops}, "the type of any op")
        modules = {path for module in {op.module for op in ops} for path in _paths(module)}
        self._module = None if module is None else matcher(module, modules, "any module")
        self._sources = None if source is None else matching_lines(source, {op.source for op in ops if op.source})
        if not any(map(self.selects, ops)):
            raise UsageError(f"No op matches all of {self}.")
        self.when, self.hit = when, hit
        self.globs = {"name": name, "type": op_type, "module": module, "source": source}
        self.first_call = call
        """Hits are counted from the call in which this was set, or from an earlier one that the session goes to."""
        self.unrecorded_hits = 0
        """Those in calls that a restored session does not have."""
        self._hits: list[Moment] = []
        """The first hits, up to the one that stops."""
        self._counted_to = call, 0

    def selects(self, op: Op) -> bool:
        return bool(
            (self._name is None or self._name(op.name))
            and (self._type is None or self._type(op.type))
            and (self._module is None or any(map(self._module, _paths(op.module))))
            and (self._sources is None or op.source in self._sources)
        )

    def stop(self, op: Op, moment: Moment, inputs: Sequence[Ref], read: Read, steps: Steps) -> Stop | None:
        """Whether to stop before a selected op, which runs at `moment`."""
        try:
            passes = self._passes(inputs, read)
        except Exception as error:
            return Stop("breakpoint", op, f"The breakpoint's predicate raised {error!r} before {op}.", error)
        if passes and self.hit is not None:
            self._count_to(moment, steps)
            before = self.unrecorded_hits + bisect_left(self._hits, moment)
            passes = moment[0] >= self.first_call and before == self.hit - 1
        hit = f", hit {self.hit}" if self.hit else ""
        return Stop("breakpoint", op, f"Breakpoint before {op}{hit}.") if passes else None

    def _passes(self, inputs: Sequence[Ref], read: Read) -> bool:
        return self.when is None or call_predicate(self.when, *(to_python(read(ref)) for ref in inputs))

    def _count_to(self, moment: Moment, steps: Steps) -> None:
        """Hits are counted along the recorded run, so it makes no difference how the session got here."""
        if self.hit is None or len(self._hits) >= self.hit:
            return
        for call, step, read in steps(self._counted_to, moment):
            if step.begins and self.selects(step.op):
                with contextlib.suppress(Exception):
                    if self._passes(step.inputs[: len(step.op.inputs)], read):
                        self._hits.append((call, step.position))
            self._counted_to = call, step.position + 1
            if len(self._hits) >= self.hit:
                return
        self._counted_to = max(self._counted_to, moment)

    def forget_from(self, moment: Moment) -> None:
        del self._hits[bisect_left(self._hits, moment) :]
        self._counted_to = min(self._counted_to, moment)

    def begin_next_call(self, end: Moment, steps: Steps) -> None:
        """Counting later would mean running this call again."""
        if self.enabled:
            self._count_to((end[0] + 1, 0), steps)

    def jump_to_call(self, call: int, steps: Steps) -> None:
        if call < self.first_call:
            self.first_call, self._hits, self._counted_to = call, [], (call, 0)

    def begin_first_call(self) -> None:
        self.first_call, self.unrecorded_hits, self._hits, self._counted_to = 1, 0, [], (1, 0)

    def copy(self) -> BreakRule:
        twin = super().copy()
        vars(twin)["_hits"] = self._hits.copy()
        return twin


def _paths(module: tuple[str, ...]) -> list[str]:
    """A module and those around it, spelled with slashes and with dots."""
    return [joint.join(module[:depth]) for depth in range(1, len(module) + 1) for joint in "/."]
