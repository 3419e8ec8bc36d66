"""What is kept of one call of a model while the session is in another: enough to run it again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from opstep.history.prefixes import Prefix, as_prefix
from opstep.history.script import Script
from opstep.runtime.execution.state import Override
from opstep.runtime.feeds.checking import Feed, Given, fit
from opstep.runtime.ir.program import EMPTY, Program, Variable
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Handle, Tensor, Value, describe, tensors_in, to_python, wrap


class _Dropped(Handle):
    """In place of a carried value that has to be computed again, by running the call before."""


_DROPPED = _Dropped()


@dataclass(frozen=True, eq=False, slots=True)
class Call:
    """It never changes, so forks of a session share it."""

    program: Program
    values: tuple[Prefix | Value, ...]
    """One for each of the program's feeds."""
    given: Mapping[str, Given]
    """By name, how each input that is not carried fits the model. Its value is in `values`, not here."""
    carry: Mapping[str, str] = field(default_factory=lambda: EMPTY)
    """For each carried input, the output of the call before that it is."""
    remarks: tuple[str, ...] = ()
    guessed: bool = False
    weights: Mapping[Ref, Ref] = field(default_factory=dict)
    overrides: Mapping[str, Override] = field(default_factory=dict)
    """With `weights`, the edits of earlier calls that still hold."""
    script: Script = field(default_factory=Script)
    horizon: int = 0
    token: int | None = None
    """In a generation, the id that was chosen after this call."""

    @classmethod
    def on(
        cls, program: Program, feed: Feed, carry: Mapping[str, str] = EMPTY, before: tuple[Call, Feed] | None = None
    ) -> Call:
        """A call that has not run yet. It shares the values that repeat or lengthen those of the call `before`."""
        earlier: dict[str, tuple[Value, Prefix | Value]] = {}
        if before is not None:
            columns = zip(before[1].columns, before[0].values, strict=True)
            earlier = {given.variable.name: (given.value, kept) for given, kept in columns}
        values = tuple(_kept(given.value, *earlier.get(given.variable.name, (None, None))) for given in feed.columns)
        explicit = [given for given in feed.columns if given.variable.name not in carry]
        fits = {given.variable.name: replace(given, value=None) for given in explicit}
        return cls(program, values, fits, carry, feed.remarks, feed.guessed)

    @property
    def is_complete(self) -> bool:
        """Whether the call can run without running the one before."""
        return _DROPPED not in self.values

    @property
    def is_undisturbed(self) -> bool:
        """Whether no edit concerns the call, and its ops ran in turn and on one backend."""
        script = self.script
        return not (self.weights or self.overrides or script.edits or script.choices or len(script.setups) > 1)

    @property
    def carried_bytes(self) -> int:
        """Of the values that `without_carried` drops."""
        columns = zip(self.program.feeds, self.values, strict=True)
        carried = [kept for variable, kept in columns if variable.name in self.carry and not isinstance(kept, Prefix)]
        return sum(tensor.nbytes for value in carried for tensor in tensors_in(value))

    def without_carried(self, *, prefixes_too: bool = False) -> Call:
        values = [
            _DROPPED if variable.name in self.carry and (prefixes_too or not isinstance(kept, Prefix)) else kept
            for variable, kept in zip(self.program.feeds, self.values, strict=True)
        ]
        return replace(self, values=tuple(values))

    def carried_values(self) -> dict[str, Value]:
        """Those that are kept, by the name of the output that each was."""
        sources = [(col, self.carry.get(variable.name)) for col, variable in enumerate(self.program.feeds)]
        return {output: self.value(col) for col, output in sources if output and self.values[col] is not _DROPPED}

    def value(self, col: int) -> Value:
        kept = self.values[col]
        return kept.tensor() if isinstance(kept, Prefix) else kept

    def feed(self, outputs_before: Mapping[str, Value] = EMPTY) -> Feed:
        """Unless the call `is_complete`, this needs the outputs of the one before."""
        columns = []
        for col, variable in enumerate(self.program.feeds):
            value = self.value(col)
            if variable.name not in self.carry:
                columns.append(replace(self.given[variable.name], value=value))
            else:
                value = outputs_before[self.carry[variable.name]] if value is _DROPPED else value
                columns.append(fit_carried(value, variable, any_float=True))
        return Feed(tuple(columns), self.remarks, self.guessed)


def fit_carried(value: Value, variable: Variable, *, any_float: bool) -> Given:
    """An output as the next call's input. One that fits is not copied, so it stays on its device.

    A session that runs in another precision than its file's passes `any_float`, to have floats converted back.
    """
    if isinstance(value, Tensor) and variable.kind == "tensor":
        if any_float and value.dtype != variable.dtype and value.dtype in FLOATS and variable.dtype in FLOATS:
            value = wrap(value.numpy().astype(variable.dtype))
        if (variable.dtype is None or variable.dtype == value.dtype) and variable.admits(value.shape):
            return Given(variable, value, describe(value))
    return fit(to_python(value), variable)


def _kept(value: Value, before: Value, kept_before: Prefix | Value) -> Prefix | Value:
    if value is before and kept_before is not _DROPPED:
        return kept_before
    return as_prefix(value, before, kept_before) or value
