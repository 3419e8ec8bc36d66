"""A debugging session: everything that a button does, as a call."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opstep.control import editing, navigation, restarting, undoing
from opstep.control.breakpoints import Breakpoint, BreakRule
from opstep.control.lookup import known_blocks
from opstep.control.scope import Scope
from opstep.control.stepper import Stepper
from opstep.control.stop import Stop
from opstep.control.watches import Watch, WatchRule
from opstep.history.calls import Calls, Options
from opstep.history.profile import Profile
from opstep.recording.calls import RecordedCalls
from opstep.recording.recorder import Visit, record_to_end
from opstep.recording.run import RecordedRun, make_room
from opstep.runtime.backends import get_backend
from opstep.runtime.errors import UnknownName, UsageError, did_you_mean
from opstep.runtime.execution.launch import prepare
from opstep.runtime.execution.precision import choose_precision
from opstep.runtime.execution.state import Setup, Step
from opstep.runtime.feeds.checking import Feed
from opstep.runtime.ir.program import Block, Op, Program
from opstep.runtime.ir.validation import Misdeclared
from opstep.runtime.ir.wiring import Fetch
from opstep.runtime.loading import Model, load_with_feed
from opstep.runtime.ops.user_kernels import user_kernels
from opstep.runtime.values.tensor import to_python

if TYPE_CHECKING:
    from opstep.analysis.diagnose.explanation import Explanation
    from opstep.analysis.extract.extraction import Extraction
    from opstep.analysis.repair.saving import SavedModel


def debug(
    source: Model,
    feed: Any = None,
    *,
    fetch: Fetch = None,
    backend: str = "numpy",
    precision: str | None = None,
    float32_ops: Iterable[Op | str] = (),
    order: str = "program",
    history_bytes: int = 2 << 30,
    seed: int = 0,
) -> Session:
    """Open a model, stopped before its first op. As the value of a notebook cell, the session shows the debugger.

    `source` may also be a torch module, which is exported with `feed` as its example inputs.

    Without `feed`, seeded example inputs are made. A feed that does not fit gives a warning and a session that
    `set` can repair. `fetch` names the variables to compute in place of the model's outputs. `order` is "program"
    or "fifo". History keeps at most `history_bytes`, and recomputes whatever else is asked for.

    With `precision` ("float16", "bfloat16", "float32" or "float64"), every op but those in `float32_ops` reads and
    writes floats of that type, whatever the file says. Stored constants are clamped into its range, with a note.
    """
    if order not in ("program", "fifo"):
        raise UsageError(f'order must be "program" or "fifo", not {order!r}.')
    runner = get_backend(backend)
    loaded, feed = load_with_feed(source, feed)
    options = Options(loaded, fetch, order == "fifo", _count(history_bytes, "history_bytes"), _count(seed, "seed"))
    program, checked = prepare(options.program, feed, fetch, options.seed)
    restarting.warn_about(checked)
    setup = Setup(runner, user_kernels(), choose_precision(program, precision, float32_ops))
    return Session(Stepper(Calls(options, program, checked), setup))


class Session:
    """Made by `opstep.debug`. Each move and each edit returns a `Stop`. An op argument is an `Op` or its name."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._misdeclared = Misdeclared()

    @property
    def program(self) -> Program:
        """The copy of the program that this session runs, with its feed and fetch ops."""
        return self._stepper.program

    @property
    def ready(self) -> list[Op]:
        """The ops that could run now, the next one first."""
        with self._stepper.gate:
            return [op for op, _ in self._stepper.ready()]

    @property
    def scope(self) -> Scope:
        """The values that the next op can see, by name."""
        return Scope(self._stepper)

    @property
    def position(self) -> int:
        """How many steps of the present call are complete."""
        with self._stepper.gate:
            return self._stepper.position

    @property
    def call(self) -> int:
        """Which call of a stateful model the session is in, from 1."""
        return self._stepper.call

    @property
    def calls(self) -> int:
        """How many calls are recorded, which is the number of the last."""
        return self._stepper.calls.last

    @property
    def tokens(self) -> list[int]:
        """Of a session from `opstep.generate`: the new ids, one for each call that has finished."""
        return self._stepper.calls.tokens

    @property
    def done(self) -> bool:
        """Whether the present call has ended."""
        with self._stepper.gate:
            return self._stepper.done

    @property
    def outputs(self) -> dict[str, Any]:
        """NumPy arrays by name, in fetch order. Raises until the run is done."""
        with self._stepper.reading():
            return {name: to_python(value, np.array) for name, value in self._stepper.outputs().items()}

    @property
    def stop(self) -> Stop:
        """Why the session last stopped."""
        return self._stepper.stop

    @property
    def notes(self) -> list[str]:
        """What is odd about the model, what was assumed about the feed, and what history could not repeat."""
        with self._stepper.gate:
            precision = self._stepper.setup.precision
            clamped = [] if precision is None else precision.notes(self.program)
            return [
                *self.program.notes,
                *self._misdeclared.notes(self.program, self._stepper.frames[0].refs),
                *self._stepper.feed.notes,
                *clamped,
                *self._stepper.warnings,
            ]

    @property
    def backend(self) -> str:
        """Where the next op runs. Setting it keeps the position; values move when an op needs them."""
        with self._stepper.gate:
            return self._stepper.next_setup().backend.name

    @backend.setter
    def backend(self, name: str) -> None:
        backend = get_backend(name)
        with self._stepper.gate:
            if backend.name != self.backend:
                self._stepper.switch_backend(backend)
                self._stepper.notify()

    def step(self, op: Op | str | None = None) -> Stop:
        """Run the next op, or another that is ready. An op with blocks is entered."""
        stepper = self._stepper

        def move() -> Stop:
            if op is None:
                return stepper.run(lambda step: True)
            chosen = op if isinstance(op, Op) else stepper.find_op(op)
            return stepper.run(lambda step: True, navigation.choice_of(stepper, chosen))

        return stepper.command(lambda: navigation.forwards(stepper, move))

    def step_over(self) -> Stop:
        """Run the next op with all that is inside it."""
        return self._run_to_depth(0)

    def step_out(self) -> Stop:
        """Run until the op whose block this is has finished."""
        return self._run_to_depth(-1)

    def run_to(self, op: Op | str) -> Stop:
        """Run until `op` is next."""
        return self._stepper.command(lambda: navigation.run_to(self._stepper, self._stepper.find_op(op)))

    def cont(self) -> Stop:
        """Run to a breakpoint, a watch, a failure or the end of the call. An interrupt pauses the run.

        With a breakpoint or a watch armed, it goes on through the later calls that are recorded.
        """
        return self._stepper.command(lambda: navigation.cont(self._stepper))

    def pause(self) -> None:
        """From another thread: end the run that is under way, after its present op."""
        self._stepper.pause()

    def back(self) -> Stop:
        """Undo the last step. From the start of a call, go to the end of the one before."""
        return self._stepper.command(lambda: navigation.back(self._stepper))

    def seek(self, position: int) -> Stop:
        """Go to where `position` steps are complete, along the recorded run and past any breakpoint."""
        position = _count(position, "A position")
        return self._stepper.command(lambda: self._stepper.seek(position))

    def seek_call(self, call: int) -> Stop:
        """Go to the start of a recorded call, counted from 1."""
        call = _count(call, "A call")
        return self._stepper.command(lambda: navigation.seek_call(self._stepper, call))

    def reverse_cont(self) -> Stop:
        """Go back to the previous breakpoint, in this call or an earlier one, or else to the start."""
        return self._stepper.command(lambda: navigation.reverse_cont(self._stepper))

    def seek_writer(self, name: str) -> Stop:
        """Go back to just after the step that wrote a variable."""
        return self._stepper.command(lambda: navigation.seek_writer(self._stepper, name))

    def seek_iteration(self, iteration: int, loop: Op | str | None = None) -> Stop:
        """Go to the start of an iteration, counted from 0, of `loop` or of the innermost loop that is running."""
        stepper, iteration = self._stepper, _count(iteration, "An iteration")
        return stepper.command(
            lambda: navigation.seek_iteration(stepper, None if loop is None else stepper.find_op(loop), iteration)
        )

    def writes(self, name: str, summary: Callable[[Any], Any] | None = None) -> dict[int, Any]:
        """Every value that the recorded run wrote to a variable, by the position after the write.

        In a loop that is one for each iteration. Give `summary`, such as `numpy.max`, to keep only its result.
        """
        stepper = self._stepper
        with stepper.reading():
            owners = [frame.block for frame in reversed(stepper.frames) if name in frame.block.variables][:1]
            owners = owners or [block for block in self._blocks() if name in block.variables]
            if not owners:
                names = (known for block in self._blocks() for known in block.variables)
                raise UnknownName(f'There is no variable "{name}".{did_you_mean(name, names)}')
            ops = {op.name for block in owners for op in block.ops}
            return {
                step.position + 1: (summary or (lambda value: value))(to_python(read(ref)))
                for step, read in stepper.recaller.steps(0, stepper.history.horizon)
                for ref in step.outputs
                if ref.name == name and (step.entered in owners if step.entered else step.op.name in ops)
            }

    def break_at(
        self,
        name: Op | str | None = None,
        type: str | None = None,
        when: Callable[..., Any] | None = None,
        *,
        module: str | None = None,
        hit: int | None = None,
        source: str | None = None,
    ) -> Breakpoint:
        """Stop before each op that matches all that is given. `name`, `type` and `module` are globs.

        `source` is a line of the Python that made the op, as in "model.py:42", or ":42" for that line of any file.
        `when` gets the op's inputs by position, as NumPy arrays. With `hit`, only that match stops, counted from 1.
        """
        with self._stepper.gate:
            ops = [op for block in self._blocks() for op in block.ops]
            rule = BreakRule(
                ops, name.name if isinstance(name, Op) else name, type, module, source, when, hit, self.call
            )
            self._stepper.add(rule)
            self._stepper.notify()
            return rule.handle

    def watch(
        self,
        condition: str | Callable[[Any], Any],
        on: str | Sequence[str] | None = None,
        *,
        share: float | None = None,
        low: float | None = None,
        high: float | None = None,
    ) -> Watch:
        """Stop after an op that makes a condition true, but not after those that inherit it.

        The condition is "nan", "inf", "fp16_overflow", "zeros" (all, or at least `share`), "range" (outside `low` to
        `high`), "shape" (other than at the variable's last write), or a function of a NumPy array. `on` limits it to
        the variables that match these globs; without `on`, "zeros" and "range" look at floats only.
        """
        stepper = self._stepper
        with stepper.reading():
            rule = WatchRule(
                [name for block in self._blocks() for name in block.variables], condition, on, share, low, high
            )
            rule.learn((self.call, 0), (self.call + 1, 0), stepper.steps)
            stepper.add(rule)
            stepper.notify()
            return rule.handle

    @property
    def breakpoints(self) -> list[Breakpoint]:
        return [rule.handle for rule in self._stepper.breakpoints]

    @property
    def watches(self) -> list[Watch]:
        return [rule.handle for rule in self._stepper.watches]

    def set(self, name: str, value: Any, *, index: Any = None, check: bool = True) -> Stop:
        """Replace a tensor, a weight or a feed, or its part at `index`, for later steps. Drops the recorded future.

        The value is copied. It must have the dtype and shape of the one that it replaces, unless `check` is false.
        """
        return self._stepper.command(lambda: editing.set_value(self._stepper, name, value, index, check))

    def set_op(
        self, op: Op | str, attrs: Mapping[str, Any] | None = None, *, function: Callable[..., Any] | None = None
    ) -> Stop:
        """From now on run an op with other attributes, or run `function` in its place. Drops the recorded future.

        The function takes the op's inputs by position, as NumPy arrays, and any attributes that it names.
        """
        stepper = self._stepper
        return stepper.command(lambda: editing.set_op(stepper, stepper.find_op(op), attrs or {}, function))

    def undo(self) -> Stop:
        """Take back the last edit, and go to where it was made. A recorded future that was dropped comes back."""
        return self._stepper.command(lambda: undoing.undo(self._stepper))

    def restart(self, feed: Any = None, *, carry: Mapping[str, str] | bool = False) -> Stop:
        """Start again with the same feed or a new one. Breakpoints, watches and corrections to the feed are kept.

        With `carry`, this is the next call of a stateful model: outputs become inputs, `feed` need only hold what
        else changes, and the earlier calls stay in history. Hit counts, and edits to weights and ops, go on. `carry`
        maps output names to input names; True pairs them by name.
        """
        if carry:
            return self._stepper.command(lambda: restarting.call_again(self._stepper, feed, carry))
        return self._stepper.command(lambda: restarting.restart(self._stepper, feed))

    def fork(self) -> Session:
        """An independent session at the same position, which shares the values so far."""
        return Session(self._stepper.fork())

    def close(self) -> None:
        """End any run, and free the session's history and the results of its analyses. It cannot move after this."""
        from opstep.inspection.results import forget_results

        forget_results(self)
        self._stepper.close()

    def explain(self, name: str, index: Any = None) -> Explanation:
        """Follow one element back to where it was born, and light that path in the graph. The session does not move.

        The element may be a NaN, an infinity, a zero or a copied number. By default it is the first NaN or infinity.
        """
        from opstep.api import explain

        return explain(self, name, index)

    def save(self, path: str | os.PathLike[str], *, embed_weights: bool = True) -> None:
        """Write a file from which `opstep.restore` opens this session at the same step.

        Python functions (predicates, kernels) are left out, with a warning that names them.
        """
        from opstep.saving.writing import save_session

        save_session(self, path, embed_weights)

    def export(self, path: str | os.PathLike[str]) -> SavedModel:
        """Write the ONNX model with this session's edits to weights and attributes, and check it in ONNX Runtime.

        An edit that a file cannot hold is named in a warning and in the result. The session does not move.
        """
        from opstep.analysis.repair.exporting import export

        return export(self, path)

    def profile(self) -> Profile:
        """The time and bytes of the steps so far, by op and by module."""
        with self._stepper.gate:
            history = self._stepper.history
            return Profile(history.journal[: history.state.position - history.journal_start])

    def extract(self, op: Op | str | Iterable[Op | str], folder: str | os.PathLike[str]) -> Extraction:
        """Write a small ONNX model of an op, with its real inputs and a script that needs no opstep, and try it.

        Several ops, such as `(first, last)`, are taken with all that lies between them. The session does not move.
        """
        from opstep.analysis.extract.extraction import extract

        return extract(self, op, folder)

    def __repr__(self) -> str:
        return f'<Session of "{self.program.name}" at step {self.position:,}. {self.stop.message}>'

    def _repr_mimebundle_(self, **options: Any) -> Any:
        from opstep.widgets.display import display_of

        return display_of(self)._repr_mimebundle_(**options)

    def _run_to_depth(self, change: int) -> Stop:
        stepper = self._stepper

        def move() -> Stop:
            task, state = stepper.task, stepper.state
            frames = state.tasks[task]
            depth = len(frames) + change

            def arrived(step: Step) -> bool:
                finished = len(frames) == 1 and not frames[0].ready
                return step.task == task and task not in state.traffic.blocked and (len(frames) <= depth or finished)

            return stepper.run(arrived)

        return stepper.command(lambda: navigation.forwards(stepper, move))

    def _blocks(self) -> list[Block]:
        return known_blocks(self.program, self._stepper.frames)


def stepper_of(session: Session) -> Stepper:
    """For saving and for the inspection layer. An analysis sees only a `RecordedRun`."""
    return session._stepper


def options_of(session: Session) -> Options:
    return session._stepper.calls.options


def feed_of(session: Session) -> Feed:
    """The checked feed, with the corrections made up to the present position."""
    with session._stepper.gate:
        return session._stepper.feed


def record_run(
    session: Session, visit: Visit | None = None, *, call: int | None = None, in_place: bool = False
) -> RecordedRun:
    """One call of a session, by default the present one, to its end or to the op that fails.

    `visit` sees each step on the way. A fork is run, so the session does not move, unless `in_place` says that the
    caller opened it for this.
    """
    stepper = session._stepper if in_place else session._stepper.fork()
    if not in_place:
        stepper.breakpoints, stepper.watches = [], []
    if call is not None and call != stepper.call:
        stepper.command(lambda: navigation.seek_call(stepper, call))
        if stepper.call != call:
            raise KeyboardInterrupt
    if not in_place:
        make_room(stepper.history)
    return record_to_end(stepper, visit)


def recorded_calls(session: Session, *, pausable: bool = False) -> RecordedCalls:
    return RecordedCalls(session._stepper, pausable=pausable)


def recorded_so_far(session: Session) -> RecordedRun:
    """What the session has run already, which computes nothing."""
    with session._stepper.gate:
        return RecordedRun(session._stepper)


def _count(value: Any, what: str) -> int:
    try:
        if (number := int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)) >= 0:
            return number
    except TypeError:
        pass
    raise UsageError(f"{what} must be a whole number from 0 up, not {value!r}.")
