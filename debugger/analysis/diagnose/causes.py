"""Saying why an op made a NaN or an infinity, and which op on an element's lineage is to blame for it."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opstep.analysis.diagnose.lineage import Link, operands_at, path_of
from opstep.analysis.elements import Element, arrays, non_finite, spelled
from opstep.analysis.findings import Finding
from opstep.recording.record import is_port
from opstep.recording.run import RecordedRun
from opstep.runtime.errors import listed
from opstep.runtime.execution.precision import FILLS
from opstep.runtime.ir.plan import STORED
from opstep.runtime.ir.program import Op
from opstep.runtime.values.dtypes import FLOATS, limits
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor

_SOFTMAXES = ("Softmax", "LogSoftmax", "softmax", "log_softmax")
_POLES = ("div", "divide", "elementwise_div", "reciprocal", "rsqrt", "log", "pow", "atanh", "reducelogsum")
"""The ops that have an infinite result for some finite operand."""


def birth(run: RecordedRun, element: Element) -> Finding:
    """Why the step that wrote a bad element made it. Its kind is "feed", "overflow", "nan" or "inf"."""
    assert element.ref.position is not None
    record = run.at(element.ref.position)
    slot, op = element.slot, record.op
    value = element.of(record.outputs[slot])
    operands = operands_at(record, element) or []
    sources = " and ".join(_operand(run, operand, number) for operand, number in operands[:4])
    sources = sources and f", from {sources}"
    exact = record.in_float64(record.unrounded)
    true = math.nan if exact is None else element.of(exact[slot])
    dtype = arrays(record.outputs[slot])[element.item].dtype
    largest = float(limits(dtype).max)
    by_user = record.step.kernel is not None and record.step.kernel.user
    if is_port(op, "feed") and not math.isfinite(true):
        kind, text = "feed", f"The feed {element} is {spelled(value)}."
    elif math.isfinite(true) and abs(true) > largest:
        kind = "overflow"
        text = f"{op} overflows {dtype.name}, which ends at {largest:.6g}: {element} would be {true:.6g}"
        text += "." if is_port(op, "feed") else f"{sources}."
    elif math.isfinite(true):
        kind = "overflow"
        text = f"{op} exceeds the range of {dtype.name} on the way to {element}, which is {spelled(value)}"
        text += f" and in float64 would be {true:.6g}{sources}."
    elif math.isinf(value) and op.type.lower() not in _POLES and op.type not in FILLS and not by_user:
        kind, text = "overflow", f"{op} overflows, even in float64: {element} is {spelled(value)}{sources}."
    else:
        kind, text = "nan" if math.isnan(value) else "inf", f"{op} makes {spelled(value)} at {element}{sources}."
    return Finding(
        "fault", kind, op, text, record.step.position + 1, element.ref.name, element.index, (op,), item=element.item
    )


def verdict(run: RecordedRun, links: Sequence[Link]) -> Finding:
    """Who is to blame for the NaN or infinity with which a lineage starts."""
    origin, path = links[0], path_of(links)
    first_nan = next((i for i, link in enumerate(links) if link.is_nan and link.step), None)
    if first_nan is not None and (masked := _masked_row(run, links[: first_nan + 1])):
        return replace(masked, path=path)
    made = links[1] if origin.step is None and len(links) > 1 else origin
    if not origin.is_nan and _is_mask(run, origin):
        mask = f'the -inf of the mask "{(made if _is_fed(made) else origin).element.ref.name}"'
        if first_nan is None:
            return _at(made, "mask", f"This is {mask}, which may be meant.", path, warning=True)
        link = links[first_nan]
        assert link.step is not None
        return _at(link, "nan", f"{link.step.op} makes NaN at {link.element}, from {mask}.", path)
    if origin.step is not None or _is_fed(made):
        found = birth(run, made.element)
        if first_nan is not None and not origin.is_nan and (link := links[first_nan]).step:
            found = replace(found, message=f"{found.message} {link.step.op} turns that into NaN.")
        return replace(found, path=path)
    stored = isinstance(origin.element.ref.pinned, Tensor) and origin.element.ref.pinned in STORED
    text = f"The {'stored constant' if stored else 'edited value'} {origin.element} is {spelled(origin.value)}"
    return _at(
        made, "weight" if stored else "edit", text + (f", and {made.step.op} reads it." if made.step else "."), path
    )


def feeds_behind(run: RecordedRun, ref: Ref) -> list[str]:
    """The feeds whose values, and not just whose shapes, went into a value. The search gives up after a while."""
    pending, seen, feeds = [ref], {ref.key}, []
    for ref in pending:
        if ref.position is None or len(seen) > 500:
            continue
        step = run.at(ref.position).step
        if is_port(step.op, "feed"):
            feeds.append(ref.name)
        elif step.op.type.lower() not in ("shape", "size"):
            pending += {source.key: source for source in step.inputs if source.key not in seen}.values()
            seen.update(source.key for source in step.inputs)
    return feeds


def _at(link: Link, kind: str, text: str, path: tuple[Op, ...], warning: bool = False) -> Finding:
    op, position = (None, None) if link.step is None else (link.step.op, link.step.position + 1)
    name, index = link.element.ref.name, link.element.index
    return Finding("warning" if warning else "fault", kind, op, text, position, name, index, path)


def _is_fed(link: Link) -> bool:
    return link.step is not None and is_port(link.step.op, "feed")


def _is_mask(run: RecordedRun, link: Link) -> bool:
    """Whether the element was given, in a tensor that holds nothing but -inf and 0."""
    if link.step is not None and link.step.op.type not in FILLS:
        return False
    array = arrays(run.value(link.element.ref))[link.element.item]
    return bool(link.value == -math.inf and ((array == 0) | (non_finite(array) & (array < 0))).all())


def _operand(run: RecordedRun, element: Element, number: object) -> str:
    """Whoever wrote a zero may be the real cause of a division by it."""
    if number == 0 and element.ref.position is not None:
        return f"{element} = 0 (written by {run.at(element.ref.position).op})"
    return f"{element} = {spelled(number)}"


def _masked_row(run: RecordedRun, links: Sequence[Link]) -> Finding | None:
    """`links` ends where the first NaN was made."""
    step, element = links[-1].step, links[-1].element
    if step is None or step.op.type not in _SOFTMAXES:
        return None
    op, rank = step.op, len(element.index)
    flattens = not op.domain and op.version < 13
    axis = op.attrs.get("axis", 1 if flattens else -1) % rank
    row = tuple(slice(None) if i == axis or (flattens and i > axis) else at for i, at in enumerate(element.index))
    scores = run.at(step.position).operands[0]
    if not isinstance(scores, Tensor) or scores.dtype not in FLOATS or not np.all(scores[row] == -math.inf):
        return None
    where = ", ".join(":" if isinstance(part, slice) else str(part) for part in row)
    text = f'{op} makes NaN, because row [{where}] of its input "{step.inputs[0].name}" is all -inf.'
    if mask := _mask_on(run, links[:-1]):
        feeds = [name for name in feeds_behind(run, mask) if name != mask.name]
        text += f' The mask "{mask.name}"' + (f", made from the feed {listed(feeds)}," if feeds else "")
        text += " leaves nothing of that row."
    return _at(links[-1], "masked_row", text, ())


def _mask_on(run: RecordedRun, links: Sequence[Link]) -> Ref | None:
    """What the last op to join two tensors on the way to the Softmax took the -inf from."""
    for before, link in reversed(list(zip([None, *links], links, strict=False))):
        if link.step is None:
            continue
        kind = link.step.op.type.lower().removeprefix("elementwise_")
        if kind == "where":
            return link.step.inputs[0]
        if kind in ("add", "sub", "subtract", "sum"):
            if before is not None:
                return before.element.ref
            operands = operands_at(run.at(link.step.position), link.element)
            return max(operands, key=lambda operand: abs(operand[1]))[0].ref if operands else None
    return None
