"""The executor: take a ready op, read its inputs, call it, record what it wrote."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from time import perf_counter

from opstep.runtime.errors import OpError
from opstep.runtime.execution.channels import Effect, Outcome, regroup, take_effect, values_of
from opstep.runtime.execution.shape_results import Kind, kind_of
from opstep.runtime.execution.state import RESUME, Choice, Frame, Opener, Setup, State, Step, rows_of
from opstep.runtime.execution.transfer import transfer
from opstep.runtime.ir.plan import Plan, has_effect, plan_of
from opstep.runtime.ir.program import OWN_DOMAIN, Op
from opstep.runtime.ops.calling import Occurrence, Result
from opstep.runtime.ops.control import Call, Control, Turn
from opstep.runtime.ops.dialect import Dialect, control_of, dialect_of, kernel_of
from opstep.runtime.ops.registry import Kernel
from opstep.runtime.values.ref import INDEX_BITS, INDEX_MASK, Ref
from opstep.runtime.values.tensor import Tensor, Value, laid_out

Recall = Callable[[Sequence[Ref]], list[Value]]
"""Gives values that are no longer in `State.live`."""

Route = tuple[Dialect, Kernel | None, Kind | None]
"""How an op runs. It has a kind if it did shape arithmetic the first time that it ran."""


def compute(state: State, choice: Choice, setup: Setup, recall: Recall) -> tuple[Step, Sequence[Value]]:
    """Run one ready op. The state stays as it is, so nothing is lost if the op fails or is interrupted."""
    task, index = choice
    frames = state.tasks[task]
    frame = frames[-1]
    if index == RESUME:
        return _resume(state, task, setup, recall)
    plan = frame.plan
    op = frame.block.ops[index]
    ticket = frame.ticket_of(index) if state.fifo else index
    position, occurrence = state.position, frame.occurrence
    refs: list[Ref] = []
    try:
        # This loop is a quick way to `state.find` each name and `_read` its value.
        local, live, inputs = frame.refs, state.live, []
        for name in plan.reads[index]:
            ref = local.get(name) or (not state.weights and plan.weights.get(name)) or state.find(frames, name)
            refs.append(ref)
            if ref.key < 0:
                inputs.append(ref.pinned)
            elif ref.key in live:
                inputs.append(live[ref.key])
        if len(inputs) < len(refs):
            inputs = _read(state, refs, recall)
        dialect, kernel, _ = plan.routes[index] or first_route(plan, index, op, inputs)
        if setup.kernels or state.overrides:
            op, kernel = _replaced(op, state, setup)
        step = Step(position, state.turn, task, ticket, op, tuple(refs), (), setup, kernel, occurrence, 0.0, "")
        if op.domain == OWN_DOMAIN and has_effect(op):
            return step, _communicate(state, step, inputs, recall)
        if (op.blocks or kernel is None) and (control := _control(op, kernel, setup, inputs)):
            step.opener = Opener(op, control, ticket, position)
            return step, _take_turn(state, step, frame, inputs, recall)
        outputs, step.note, step.seconds = call_op(op, kernel, setup, inputs, occurrence, dialect)
        names = plan.writes[index]
        # Nearly every op has one plain output under a new name, which needs only this much of `_record_outputs`.
        if len(outputs) == 1 == len(names) and not plan.layouts and names[0] not in local:
            step.outputs = (Ref(names[0], position << INDEX_BITS, outputs[0]),)
            return step, outputs
        return step, _record_outputs(step, frame, outputs)
    except Exception as error:
        raise failure(op, position, refs, error) from error


def first_route(plan: Plan, index: int, op: Op, inputs: Sequence[Value]) -> Route:
    dialect = dialect_of(op)
    kernel = dialect.kernel(op)
    route = plan.routes[index] = _shared_route(dialect, kernel, kind_of(op, kernel, inputs))
    return route


@lru_cache(maxsize=4096)
def _shared_route(dialect: Dialect, kernel: Kernel | None, kind: Kind | None) -> Route:
    """Ops that run alike share one route, which leaves the collector less to walk."""
    return dialect, kernel, kind


def _replaced(op: Op, state: State, setup: Setup) -> tuple[Op, Kernel | None]:
    """The op and its kernel, after the user's edits of the op and the user's own kernels."""
    op, kernel = state.overrides.get(op.name, (op, None))
    return op, kernel or setup.kernels.get((op.domain, op.type)) or kernel_of(op)


def commit(state: State, step: Step, values: Sequence[Value]) -> None:
    for ref in step.outputs:
        if ref.name:
            state.live[ref.key] = values[ref.key & INDEX_MASK]
    state.apply(step)


def repeat(step: Step, inputs: Sequence[Value]) -> Sequence[Value]:
    """The values that a recorded step wrote, from those that it read."""
    try:
        if step.effect is not None:
            return inputs if step.op.blocks else [v for _, v in values_of(step.op, step.effect, inputs, step.position)]
        if step.opener is None:
            return _stored(step, call_op(step.op, step.kernel, step.setup, inputs, step.occurrence)[0])
        turn = _turn(step, inputs)
        if step.entered is None:
            return _stored(step, _leave(step.opener.control, turn, inputs, step.setup))
        entry = step.opener.control.enter(turn)
        assert entry is not None
        return entry[1]
    except Exception as error:
        raise failure(step.op, step.position, step.inputs, error) from error


def call_op(
    op: Op,
    kernel: Kernel | None,
    setup: Setup,
    inputs: Sequence[Value],
    occurrence: Occurrence,
    dialect: Dialect | None = None,
) -> Result:
    """Every op that computes passes through here. It changes no state, so it may be interrupted at any point.

    A caller that knows the op's `dialect` passes it, to save looking it up.
    """
    if op.domain == OWN_DOMAIN:
        if op.type not in ("feed", "fetch"):
            return regroup(op, inputs), "", 0.0
        return transfer(op, (_operands(op, setup, inputs) if op.type == "feed" else inputs)[0], setup.backend)
    runner = setup.backend.run if kernel is None or kernel.runner is None else kernel.runner
    if setup.precision is not None:
        runner = partial(setup.precision.run, runner)
    return (dialect or dialect_of(op)).run(runner, op, kernel, inputs, occurrence)


def _operands(op: Op, setup: Setup, inputs: Sequence[Value]) -> Sequence[Value]:
    return inputs if setup.precision is None else setup.precision.operands(op, inputs)


def _read(state: State, refs: Sequence[Ref], recall: Recall) -> list[Value]:
    live = state.live
    try:
        return [ref.pinned if ref.key < 0 else live[ref.key] for ref in refs]
    except KeyError:
        pass
    values = recall(refs)
    live.update((ref.key, value) for ref, value in zip(refs, values, strict=True) if ref.key >= 0)
    return values


def _record_outputs(step: Step, frame: Frame, outputs: Sequence[Value]) -> Sequence[Value]:
    names = frame.plan.writes[step.ticket % len(frame.waiting)]
    if len(outputs) != len(names):
        raise ValueError(f"the op has {len(names)} outputs, but {len(outputs)} values were returned")
    if frame.plan.layouts:
        step.layouts = frame.plan.layouts
        outputs = _stored(step, outputs)
    step.outputs = _refs(step, names, outputs)
    for name in names:
        if name in frame.refs:
            step.overwritten = (*step.overwritten, frame.refs[name])
    return outputs


def _stored(step: Step, outputs: Sequence[Value]) -> Sequence[Value]:
    if (layouts := step.layouts) is None:
        return outputs
    return [
        laid_out(value, layouts[name]) if name in layouts and isinstance(value, Tensor) else value
        for name, value in zip(step.op.outputs, outputs, strict=True)
    ]


def _communicate(state: State, step: Step, inputs: list[Value], recall: Recall) -> Sequence[Value]:
    """Start a task, which gets names of its own for what it uses, or carry out a channel op."""
    op, frames = step.op, state.tasks[step.task]
    if op.type == "go":
        names = plan_of(op.blocks["body"]).captures
        step.inputs = [state.find(frames, name) for name in names]
        step.effect, values = Effect(state.traffic, state.traffic, Outcome(0)), _read(state, step.inputs, recall)
    else:
        step.effect = effect = take_effect(state.traffic, step.task, op, inputs, step.position, step.occurrence)
        received = [effect.outcome.received] if effect.outcome and effect.outcome.received else []
        step.inputs = [*step.inputs, *received]
        written = values_of(op, effect, inputs + _read(state, received, recall), step.position)
        names, values = tuple(name for name, _ in written), [value for _, value in written]
        step.overwritten = [frames[-1].refs[name] for name in op.outputs if name in frames[-1].refs]
    step.outputs = _refs(step, names, values)
    return values


def _refs(step: Step, names: Sequence[str], values: Sequence[Value]) -> tuple[Ref, ...]:
    first = step.position << INDEX_BITS
    return tuple(map(Ref, names, range(first, first + len(names)), values))


def _control(op: Op, kernel: Kernel | None, setup: Setup, inputs: Sequence[Value]) -> Control | None:
    if kernel is not None and kernel.user:
        return None
    if op.blocks and (control := control_of(op)):
        return control
    dialect = dialect_of(op)
    if not dialect.has_definition(op) or setup.backend.runs_whole(op, kernel, inputs):
        return None
    block = dialect.expand(op, _operands(op, setup, inputs))
    return None if block is None else Call(block)


def _resume(state: State, task: int, setup: Setup, recall: Recall) -> tuple[Step, Sequence[Value]]:
    frames = state.tasks[task]
    *outer, frame = frames
    opener = frame.opener
    assert opener is not None
    refs = [state.find(outer, name) for name in opener.op.inputs] + [
        state.find(frames, name) for name in frame.block.outputs
    ]
    occurrence = outer[-1].occurrence
    step = Step(state.position, state.turn, task, opener.ticket, opener.op, refs, (), setup, None, occurrence, 0.0, "")
    step.opener, step.left = opener, frame.copy()
    try:
        return step, _take_turn(state, step, outer[-1], _read(state, refs, recall), recall)
    except Exception as error:
        raise failure(opener.op, state.position, refs, error) from error


def _take_turn(state: State, step: Step, home: Frame, inputs: list[Value], recall: Recall) -> Sequence[Value]:
    """Let an op that runs blocks enter one, or write its outputs to `home`, the frame that it belongs to."""
    assert step.opener is not None
    start = perf_counter()
    turn = _turn(step, inputs)
    if entry := step.opener.control.enter(turn):
        step.entered, values = entry
        if step.setup.precision is not None:
            step.setup.precision.enter(step.op, step.entered)
        if len(values) != len(step.entered.inputs):
            raise ValueError(
                f'its block "{step.entered.name}" takes {len(step.entered.inputs)} inputs, not {len(values)}'
            )
        step.outputs = _refs(step, step.entered.inputs, values)
    else:
        gathered = [ref for row in rows_of(state.gather(state.tasks[step.task])) for ref in row] if step.left else []
        step.inputs = [*step.inputs, *gathered]
        values = _leave(step.opener.control, turn, inputs + _read(state, gathered, recall), step.setup)
        values = _record_outputs(step, home, values)
    step.seconds = perf_counter() - start
    return values


def _turn(step: Step, inputs: Sequence[Value]) -> Turn:
    """A turn reads the op's own inputs, then its block's results, then whatever was gathered."""
    own = len(step.op.inputs)
    if step.left is None:
        return Turn(step.op, inputs[:own], 0, ())
    return Turn(step.op, inputs[:own], step.left.iteration + 1, inputs[own : own + len(step.left.block.outputs)])


def _leave(control: Control, turn: Turn, inputs: Sequence[Value], setup: Setup) -> Sequence[Value]:
    gathered = _operands(turn.op, setup, inputs[len(turn.inputs) + len(turn.results) :])
    width = len(gathered) // turn.iteration if gathered else 1
    return control.leave(turn, [gathered[start : start + width] for start in range(0, len(gathered), width)])


def failure(op: Op, position: int, operands: Sequence[Ref], error: Exception) -> OpError:
    reason = str(error).strip().rstrip(".")
    if not reason or not isinstance(error, ValueError | IndexError | NotImplementedError | MemoryError | OpError):
        reason = f"{type(error).__name__}: {reason}".rstrip(": ")
    named = [f'"{ref.name}" {ref}' for ref in operands if ref.name]
    inputs = ", ".join(named[:8]) + (f" and {len(named) - 8:,} more" if len(named) > 8 else "")
    return OpError(f"{op} (step {position + 1:,}): {reason}." + (f" Inputs: {inputs}." if inputs else ""), op)
