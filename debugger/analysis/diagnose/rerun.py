"""Running a session's program again from its start, with nothing kept, to see what the outputs would have been."""

from collections.abc import Callable, Sequence

import numpy as np

from opstep.analysis.diagnose.nonfinite import Damage
from opstep.control.stepper import Stepper
from opstep.recording.record import Records, arrays, non_finite
from opstep.runtime.errors import OpError
from opstep.runtime.execution.executor import commit, compute
from opstep.runtime.execution.precision import Precision
from opstep.runtime.execution.state import Step
from opstep.runtime.ir.program import OWN_DOMAIN
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, Value, lod_of, with_lod, wrap

_FEW_OPS = 16

Change = Callable[[Step, Sequence[Value]], Sequence[Value]]


def rerun(stepper: Stepper, precision: Precision, change: Change | None = None) -> list[Value] | None:
    """The outputs, with the session's edits. None if an op fails, or a loop goes on far longer than it did."""
    history, setup = stepper.history, stepper.setup._replace(precision=precision)
    state = history.checkpoints.before(0).copy()

    def recall(refs: Sequence[Ref]) -> list[Value]:
        return [ref.pinned if ref.key < 0 else state.live[ref.key] for ref in refs]

    try:
        while not state.done:
            stepper._poll()
            if state.position > 4 * history.horizon + 1000:
                return None
            history.script.apply_edits(state)
            step, values = compute(state, history.script.choice(state), setup, recall)
            commit(state, step, values if change is None else change(step, values))
    except (OpError, LookupError):  # On another path through the blocks, an edit may find no frame to apply to.
        return None
    return recall([state.tasks[0][0].refs[name] for name in stepper.program.block.outputs])


def effect(stepper: Stepper, damage: Sequence[Damage], precision: Precision) -> float | None:
    """How far the damage moves an output, as a share of its greatest element. None if that cannot be told.

    The program runs twice in a type that is wide enough for no later overflow to hide the difference.
    """
    sound = rerun(stepper, precision, _forcing(damage, lambda one: one.other))
    if sound is None:
        return None
    damaged = rerun(stepper, precision, _forcing(damage, lambda one: one.actual))
    if damaged is None:
        return np.inf
    worst = 0.0
    for first, second in zip(map(arrays, sound), map(arrays, damaged), strict=True):
        if [x.shape for x in first] != [x.shape for x in second]:
            return np.inf
        for a, b in zip(first, second, strict=True):
            # A comparison that NaN decides may be the very guard that keeps it from the output.
            finite = ~non_finite(a)
            a, b = a[finite], b[finite]
            if (a != b).any():
                if a.dtype.kind in "biuO" or non_finite(b).any():
                    return np.inf
                a, b = a.astype(np.complex128), b.astype(np.complex128)
                worst = max(worst, float(np.abs(a - b).max() / max(np.abs(a).max(), np.abs(b).max(), 1e-30)))
    return worst


def fades(records: Records, damage: Sequence[Damage]) -> bool:
    """Whether the damage is gone within a few ops, which spares running the program again."""
    others: dict[int, Value] = {one.step.outputs[one.slot].key: one.other for one in damage}
    allowed = _FEW_OPS * len(damage)
    for record in records:
        step = record.step
        if any(ref.key in others for ref in step.inputs):
            allowed -= 1
            if allowed < 0 or step.opener is not None or step.op.domain == OWN_DOMAIN:
                return False
            inputs = [others.get(ref.key, value) for ref, value in zip(step.inputs, record.inputs, strict=True)]
            if (outputs := record.again(inputs)) is None:
                return False
            for ref, actual, other in zip(step.outputs, record.outputs, outputs, strict=True):
                if not (isinstance(actual, Tensor) and isinstance(other, Tensor) and np.array_equal(actual, other)):
                    others[ref.key] = other
    return True


def _forcing(damage: Sequence[Damage], side: Callable[[Damage], Tensor]) -> Change:
    sites = {(one.step.op.name, one.step.occurrence, one.slot): one for one in damage}

    def force(step: Step, values: Sequence[Value]) -> Sequence[Value]:
        values = list(values)
        for slot, value in enumerate(values):
            if isinstance(value, Tensor) and (one := sites.get((step.op.name, step.occurrence, slot))):
                with np.errstate(all="ignore"):
                    forced = side(one).numpy().astype(value.dtype)
                if one.mask is not None:
                    forced = np.where(one.mask, forced, value) if one.mask.shape == value.shape else value.numpy()
                values[slot] = with_lod(wrap(forced), lod_of(value))
        return values

    return force
