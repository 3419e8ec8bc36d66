"""The steps and the edits of the recorded run."""

from collections.abc import Iterator
from typing import NamedTuple

from opstep.control.stepper import Stepper
from opstep.history.edits import OpEdit
from opstep.inspection.binding import Binding
from opstep.runtime.execution.state import Step


class StepRecord:
    __slots__ = ("_step", "_stepper", "op", "position", "task")

    def __init__(self, stepper: Stepper, step: Step) -> None:
        self._stepper, self._step = stepper, step
        self.op, self.task = step.op, step.task
        self.position = step.position
        """How many steps came before it."""

    @property
    def begins(self) -> bool:
        """Whether this is the op's first step, and not one after its block or after waiting on a channel."""
        return self._step.begins

    @property
    def enters(self) -> bool:
        """Whether the step entered one of its op's blocks."""
        return self._step.entered is not None

    @property
    def has_blocks(self) -> bool:
        """Whether the op's work was done in the steps of its blocks, so that `seconds` does not cover it."""
        return self._step.opener is not None

    @property
    def seconds(self) -> float:
        return float(self._step.seconds)

    @property
    def backend(self) -> str:
        return self._step.backend_name

    @property
    def note(self) -> str:
        """Where the op ran and why, if not on the backend."""
        return self._step.note

    @property
    def ran_on(self) -> str:
        """The backend, marked if it handed the op on."""
        return f"{self.backend}, handed on" if self.note else self.backend

    @property
    def inputs(self) -> list[Binding]:
        return [Binding(self._stepper, ref) for ref in self._step.inputs]

    @property
    def outputs(self) -> list[Binding]:
        """The op's outputs or, if the step entered a block, the block's inputs."""
        return [Binding(self._stepper, ref) for ref in self._step.outputs]


class EditRecord(NamedTuple):
    position: int
    name: str
    value: Binding | None
    """What the variable was set to. None for an edit of an op."""


class Steps:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper

    @property
    def horizon(self) -> int:
        """The furthest position that is recorded."""
        return self._stepper.history.horizon

    @property
    def first_kept(self) -> int:
        """History has no records of the steps before this position."""
        return self._stepper.history.journal_start

    def at(self, position: int) -> StepRecord | None:
        """The step taken from a position, if history has its record."""
        step = self._stepper.history.recorded(position)
        return None if step is None else StepRecord(self._stepper, step)

    def last(self) -> StepRecord | None:
        return self.at(self._stepper.state.position - 1)

    def since(self, position: int) -> Iterator[StepRecord]:
        """The records that history has from a position on, those of the recorded future included."""
        for step in self._stepper.history.journal[max(position - self.first_kept, 0) :]:
            yield StepRecord(self._stepper, step)

    def edits(self) -> list[EditRecord]:
        """Those of the recorded future included."""
        stepper = self._stepper
        return [
            EditRecord(edit.position, edit.name, None if isinstance(edit, OpEdit) else Binding(stepper, edit.after))
            for edit in stepper.history.edits()
        ]
