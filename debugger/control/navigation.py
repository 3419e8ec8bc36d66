"""Moves that first have to work out where to go."""

from collections.abc import Callable
from functools import partial

from opstep.control.lookup import find_ref, no_value
from opstep.control.stepper import Stepper
from opstep.control.stop import Stop
from opstep.history.edits import OpEdit
from opstep.history.recall import Read
from opstep.runtime.errors import UsageError, listed
from opstep.runtime.execution.state import DONE, RESUME, Choice, Frame, State, Step
from opstep.runtime.ir.program import Op
from opstep.runtime.ops.dialect import control_of
from opstep.runtime.values.ref import Ref

_ARRIVED = ("step", "done", "deadlock")


def locate(stepper: Stepper, op: Op) -> tuple[Frame, int] | None:
    """The open frame that `op` belongs to, and its index there."""
    for frame in (*reversed(stepper.frames), *(frame for task in stepper.state.tasks[::-1] for frame in task)):
        if (index := frame.plan.indices.get(op.name)) is not None:
            return frame, index
    return None


def waits_for(place: tuple[Frame, int] | None) -> list[Op]:
    if place is None:
        return []
    frame, index = place
    return [frame.block.ops[before] for before in frame.plan.predecessors[index] if frame.waiting[before] != DONE]


def choice_of(stepper: Stepper, op: Op) -> Choice:
    place, ready = locate(stepper, op), stepper.ready()
    matches = [choice for other, choice in ready if other is op] or [c for other, c in ready if other.name == op.name]
    if matches:
        return matches[0]
    for blocked in stepper.state.traffic.blocked.values():
        if blocked.op.name == op.name:
            raise UsageError(f"{blocked}.")
    if place and place[0].waiting[place[1]] == DONE:
        raise UsageError(f"{op} has already run. Go back to run it again.")
    if waiting := waits_for(place):
        raise UsageError(f"{op} is not ready: it waits for {listed(other.name for other in waiting)}.")
    raise UsageError(f"{op} is not in the ready queue of the block that is running.")


def run_to(stepper: Stepper, op: Op) -> Stop:
    def arrived(_: object = None) -> bool:
        state = stepper.state
        return (
            not state.done
            and (choice := stepper.history.script.choice(state))[1] != RESUME
            and state.op_of(choice).name == op.name
        )

    place = locate(stepper, op)
    frames = stepper.frames
    outer = frames[: frames.index(place[0]) + 1] if place and place[0] in frames else []
    in_a_task = place is not None and place[0] not in stepper.state.tasks[0]
    comes_again = in_a_task or any(frame.opener and frame.opener.control.repeats for frame in outer)
    if arrived() and not comes_again:
        return stepper.here("step")
    if place and place[0].waiting[place[1]] == DONE and not comes_again:
        raise UsageError(f"{op} has already run. Go back to it with seek_writer or reverse_cont.")
    stop = stepper.run(arrived)
    if stop.reason == "done":
        stepper.remarks.append(f"The run did not reach {op}.")
    return stop


def forwards(stepper: Stepper, move: Callable[[], Stop]) -> Stop:
    """Make a move, unless the session is at the end of a call that has a recorded successor: then go to its start."""
    if stepper.done and stepper.call < stepper.calls.last:
        return seek_call(stepper, stepper.call + 1)
    return move()


def cont(stepper: Stepper) -> Stop:
    """Run to the end of a call. With a breakpoint or a watch armed, go on through the later calls that are recorded."""
    while True:
        if stepper.done and stepper.call < stepper.calls.last:
            stepper.enter_call(stepper.call + 1)
        stop = stepper.here("step") if stepper.run_whole() else stepper.run(None, spare=True)
        armed = any(trap.enabled for trap in stepper.traps)
        if not (stop.reason == "done" and armed and stepper.call < stepper.calls.last):
            return stop


def back(stepper: Stepper) -> Stop:
    if stepper.position or stepper.call == stepper.calls.first:
        return stepper.seek(max(stepper.position - 1, 0))
    stepper.enter_call(stepper.call - 1)
    return stepper.seek(stepper.calls[stepper.call].horizon)


def seek_call(stepper: Stepper, number: int) -> Stop:
    first, last = stepper.calls.first, stepper.calls.last
    if not first <= number <= last:
        recorded = f"only call {last:,} is" if first == last else f"calls {first:,} to {last:,} are"
        raise UsageError(f"There is no call {number:,}: {recorded} recorded.")
    if number != stepper.call:
        stepper.enter_call(number)
    stop = stepper.seek(0)
    stepper.unannounced = True
    return stepper.here("start") if stop.reason == "step" else stop


def reverse_cont(stepper: Stepper) -> Stop:
    armed = [breakpoint for breakpoint in stepper.breakpoints if breakpoint.enabled]
    stop: Stop | None = None

    def stops(call: int, step: Step, read: Read) -> bool:
        nonlocal stop
        operands = step.inputs[: len(step.op.inputs)]
        for breakpoint in armed if step.begins else ():
            moment = call, step.position
            if breakpoint.selects(step.op) and (
                found := breakpoint.stop(step.op, moment, operands, read, stepper.steps)
            ):
                stop = found
                return True
        return False

    call, position = stepper.calls.first, 0
    for number in range(stepper.call, call - 1, -1) if armed else ():
        before = stepper.position if number == stepper.call else stepper.calls[number].horizon
        if step := stepper.recaller_of(number).last_step(before, partial(stops, number)):
            call, position = number, step.position
            break
    if call != stepper.call:
        stepper.enter_call(call)
    arrival = stepper.seek(position)
    if arrival.reason != "step":
        return arrival
    return stop or stepper.here("start", "No earlier breakpoint, so this is the start.")


def _last_written(stepper: Stepper, name: str) -> Ref:
    """What the name means here or else, as in a block that has finished, the last value that a step wrote to it."""
    if ref := find_ref(stepper.state, stepper.frames, name):
        return ref
    step = stepper.recaller.last_step(stepper.position, lambda step, _: any(ref.name == name for ref in step.outputs))
    if step is None or not name:
        raise no_value(stepper.frames, name)
    return next(ref for ref in step.outputs if ref.name == name)


def seek_writer(stepper: Stepper, name: str) -> Stop:
    ref = _last_written(stepper, name)
    if ref.position is None:
        for edit in stepper.history.edits():
            if not isinstance(edit, OpEdit) and edit.after is ref:
                stop = stepper.seek(edit.position)
                return stepper.here("step", f'"{name}" was edited here.') if stop.reason == "step" else stop
        raise UsageError(f'No step wrote "{name}": it comes with the model or the feed.')
    stop = stepper.seek(ref.position + 1)
    if stop.reason not in _ARRIVED:
        return stop
    step, _ = next(stepper.recaller.steps(ref.position, ref.position + 1))
    return Stop(stop.reason, step.op, f'{step.op} wrote "{name}" at step {ref.position + 1:,}.')


def seek_iteration(stepper: Stepper, loop: Op | None, iteration: int) -> Stop:
    """Go to the start of an iteration: of the loop's present run, else its last, else its next."""
    if loop is None:
        loops = [frame.opener.op for frame in stepper.frames if frame.opener and frame.opener.control.repeats]
        if not loops:
            raise UsageError("The session is not inside a loop, so name the loop.")
        loop = loops[-1]
    elif not ((control := control_of(loop)) and control.repeats):
        raise UsageError(f"{loop} is not a loop.")
    name, origin = loop.name, stepper.state.position
    stop = stepper.seek(_before_iteration(stepper, name, iteration))
    if stop.reason not in _ARRIVED:
        return stop
    count = -1

    def arrived(step: Step) -> bool:
        nonlocal count
        if step.op.name != name:
            return False
        count = 0 if step.left is None else step.left.iteration + 1
        return step.entered is None or count == iteration

    stop = stepper.run(arrived, travel=True)
    if stop.reason not in _ARRIVED:
        return stop
    if _frame_of(stepper.state, name) is None:
        stepper.seek(origin)
        stepper.notify()
        raise UsageError(f"{loop} does not run." if count < 0 else f"{loop} has {count:,} iterations, counted from 0.")
    return stepper.here("step", f"Iteration {iteration:,} of {loop}.")


def _before_iteration(stepper: Stepper, name: str, iteration: int) -> int:
    """A position from which that iteration is the next of its number to begin."""
    position, frame = stepper.state.position, _frame_of(stepper.state, name)
    if frame is None or frame.opener is None:
        step = stepper.recaller.last_step(position, lambda step, _: step.op.name == name)
        if step is None or step.opener is None:
            return position
        start = step.opener.position
    else:
        start = frame.opener.position
    best = start
    for state in (*stepper.history.checkpoints.states, stepper.state):
        other = _frame_of(state, name)
        if other and other.opener and other.opener.position == start and other.iteration < iteration:
            best = max(best, state.position)
    return best


def _frame_of(state: State, name: str) -> Frame | None:
    return next(
        (frame for task in state.tasks for frame in task if frame.opener and frame.opener.op.name == name), None
    )
