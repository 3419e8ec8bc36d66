"""Judging each NaN and infinity of a run by what came of it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from opstep.analysis.diagnose.causes import birth, verdict
from opstep.analysis.diagnose.damage import effect, fades
from opstep.analysis.diagnose.lineage import Link, lineage
from opstep.analysis.diagnose.nonfinite import Origin, Spread
from opstep.analysis.elements import Element, arrays, is_inf, is_nan, spelled
from opstep.analysis.findings import Finding
from opstep.analysis.progress import Progress
from opstep.recording.record import is_port
from opstep.recording.run import RecordedRun
from opstep.runtime.execution.precision import PRECISIONS, Precision
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Value

_FAULT, _WARNING = 1e-2, 1e-3
"""How far a hidden NaN or overflow must move an output, as a share of its greatest element."""

_SAMPLES = 8


class Judge:
    def __init__(self, run: RecordedRun, spread: Spread, progress: Progress) -> None:
        self._run, self._spread, self._progress = run, spread, progress
        self._settled: set[Origin] = set()
        self._reaching: dict[Origin, str] = {}
        self._outputs = [(name, ref, run.value(ref)) for name, ref in run.fetched]

    def findings(self) -> Iterator[Finding]:
        seen = set()
        for name, ref, value in self._outputs:
            for finding in self._in_output(name, ref, value):
                if (finding.kind, finding.op) not in seen:
                    seen.add((finding.kind, finding.op))
                    yield finding
        rest = [origin for origin in self._spread.origins.values() if origin not in self._settled]
        hidden = [origin for origin in rest if origin.damage]
        yield from self._hidden(hidden)
        yield from (self._other(origin) for origin in rest if not origin.damage)

    def _in_output(self, name: str, ref: Ref, value: Value) -> Iterator[Finding]:
        """RecordedRun the first NaN and the first infinity, and a few more while some origin is not accounted for."""
        if (taint := self._spread.taints.get(ref.key)) is None:
            return
        for test, origins, word in [(is_nan, taint.nans, "NaN"), (is_inf, taint.infs, "infinite")]:
            masks = [test(array) for array in arrays(value)]
            count, size = sum(map(np.count_nonzero, masks)), sum(mask.size for mask in masks)
            self._reaching.update(dict.fromkeys(origins, name))
            for attempt, element in enumerate(_samples(ref, masks)):
                if attempt and self._settled.issuperset(origins):
                    break
                self._progress.advance(f"tracing {element}", 0)
                links = lineage(self._run, element)
                self._settle(links)
                found = verdict(self._run, links)
                result = f'The output "{name}" is {word} in {count:,} of its {size:,} elements.'
                yield replace(found, message=f"{found.message} {result}")

    def _settle(self, links: Sequence[Link]) -> None:
        ops = {link.step.op.name for link in links if link.step}
        variables = {link.element.ref.name for link in links}
        for (kind, name), origin in self._spread.origins.items():
            if name in (variables if kind == "given" else ops):
                self._settled.add(origin)

    def _hidden(self, origins: Sequence[Origin]) -> Iterator[Finding]:
        """Those that decided finite numbers. They are faults if the outputs depend on that.

        Weighing one takes two runs. So the first that is a fault ends the weighing, and once one overflow has proved
        harmless, the others are tried together.
        """
        shares: dict[Origin, float | None] = {}
        faulty = tried_together = False
        for number, origin in enumerate(origins):
            self._progress.advance(f"weighing {origin.op}", 0)
            overflows = [other for other in origins[number:] if other.kind == "overflow"]
            if (
                len(overflows) > 2
                and any(o.kind == "overflow" for o in origins[:number])
                and not (faulty or tried_together)
            ):
                tried_together, together = True, self._effect(overflows)
                if together is not None and together <= _WARNING:
                    shares |= dict.fromkeys(overflows, together)
            # What an overflow changed may seem to fade only because a later one wipes out the difference.
            if self._outputs and origin.kind != "overflow" and fades(self._run, origin.damage):
                shares[origin] = 0.0
            share = shares[origin] if origin in shares else None if faulty else self._effect([origin])
            severity: Literal["fault", "warning", "note"] = "warning"
            if share is None:
                result = "What that does to the outputs was not measured."
            elif share > _FAULT:
                amount = f" by {share:.0%} of its scale" if share < np.inf else ""
                severity, result, faulty = "fault", f"That alone changes an output{amount}.{self._zeros()}", True
            else:
                severity = "warning" if share > _WARNING or origin.unchecked else "note"
                result = f"No output moves by more than {share:.2g} of its scale." if share else "No output changes."
            found = self._described(origin)
            kind = found.kind if severity != "note" else "harmless"
            yield replace(found, severity=severity, kind=kind, message=f"{found.message} {_hiding(origin)} {result}")

    def _effect(self, origins: Sequence[Origin]) -> float | None:
        damage = [one for origin in origins for one in origin.damage]
        dtypes = [(origin.kind, self._dtype(origin)) for origin in origins]
        enough = all(dtype == "float16" if kind == "overflow" else dtype != "float64" for kind, dtype in dtypes)
        return effect(self._run, damage, Precision(PRECISIONS["float32" if enough else "float64"]))

    def _dtype(self, origin: Origin) -> str:
        precision = self._run.precision
        return str(origin.element.ref.dtype if precision is None else precision.dtype_for(origin.op))

    def _zeros(self) -> str:
        for name, _, value in self._outputs:
            if (parts := arrays(value)) and all(x.size > 1 and x.dtype != object and not x.any() for x in parts):
                return f' The output "{name}" is all zeros.'
        return ""

    def _other(self, origin: Origin) -> Finding:
        found = self._described(origin)
        if origin in self._reaching and origin.kind != "given":
            result = f'That may reach the output "{self._reaching[origin]}" too.'
        elif origin.divides:
            result = f"{origin.end} makes finite numbers of that, which may be wrong."
            if zeros := self._zeros():
                return replace(found, message=f"{found.message} {origin.end} hides that.{zeros}")
        elif origin.unchecked or (origin.end is None and not self._outputs):
            result = "What comes of that is not known."
        else:
            verb = "discards" if origin.kind == "nan" else "absorbs"
            result = f"{origin.end} {verb} that, so it does no harm." if origin.end else "No harm was traced to that."
            return replace(found, severity="note", kind="harmless", message=f"{found.message} {result}")
        return replace(found, severity="warning", message=f"{found.message} {result}")

    def _described(self, origin: Origin) -> Finding:
        element, path = origin.element, tuple(origin.path.values())
        if element.ref.position == origin.position:
            return replace(birth(self._run, element), path=path)
        value = spelled(element.of(self._run.value(element.ref)))
        name = element.ref.name
        if is_port(origin.op, "feed"):
            name = origin.op.outputs[0]
            text = f'The feed "{name}"{list(element.index) or ""} is {value}'
        else:
            text = f"{origin.op} reads {element} = {value}"
        if origin.kind == "overflow":
            kind, text = "overflow", f"{text}, which overflows {self._dtype(origin)}."
        else:
            kind, text = "nan" if value == "NaN" else "inf", f"{text}."
        return Finding(
            "fault", kind, origin.op, text, origin.position + 1, name, element.index, path, item=element.item
        )


def _hiding(origin: Origin) -> str:
    one = origin.damage[0]
    op, ref = one.step.op, one.ref
    if origin.element.ref is ref:
        return "No infinity shows."
    if one.mask is None:
        return f'That decides the shape of "{ref.name}", in {op}.'
    element = next(_samples(ref, [one.mask]))
    actual, count = spelled(element.of(one.actual)), np.count_nonzero(one.mask)
    others = f", and so for {count - 1:,} more" if count > 1 else ""
    if origin.kind == "overflow":
        return f"{op} hides that: {element} is {actual} in place of {spelled(element.of(one.other))}{others}."
    return f"{op} hides that: it decides that {element} is {actual}{others}."


def _samples(ref: Ref, masks: Sequence[HostArray]) -> Iterator[Element]:
    """The first selected element of each tensor, then some that are spread over the rest."""
    for item, mask in enumerate(masks):
        found = np.flatnonzero(mask)
        for flat in found[np.linspace(0, found.size - 1, min(found.size, _SAMPLES)).astype(int)]:
            yield Element(ref, tuple(map(int, np.unravel_index(flat, mask.shape))), item)
