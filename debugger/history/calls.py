"""One history over the calls of a stateful model.

Only the present call has a journal and values. Any other is its feed and its script, and is run again when the session
goes there. The values that are carried from call to call are the checkpoints of this history. One that only grows is
kept once. The others may take a quarter of the budget, past which every second call loses its own.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from opstep.history.call import Call
from opstep.history.edits import Edit
from opstep.history.journal import History
from opstep.history.script import Script
from opstep.runtime.execution.launch import first_state
from opstep.runtime.execution.replay import Decision, read_live, replay
from opstep.runtime.execution.state import Setup, State, Step
from opstep.runtime.execution.whole import run_whole
from opstep.runtime.feeds.checking import Feed
from opstep.runtime.ir.program import Program
from opstep.runtime.ir.wiring import Fetch
from opstep.runtime.values.tensor import Value

Look = Callable[[Step, Sequence[Value]], None]
"""Sees a step with the values that it wrote."""

_SEED_BITS = 64
"""A call's seed has the number of calls before it above these bits, so the first call has the session's own."""


@dataclass(frozen=True)
class Options:
    """What a session was opened with, and needs again for each call."""

    program: Program
    """As it was loaded, with no feed and fetch ops added."""
    fetch: Fetch
    fifo: bool
    budget: int
    seed: int


class Calls:
    """Calls are known by their numbers. `program`, `feed` and `history` are those of the present one."""

    def __init__(self, options: Options, program: Program, feed: Feed, first: int = 1) -> None:
        self.options = options
        self.first = self.present = first
        """The first is 1, unless the session comes from a file that held only a later call."""
        self._records = [Call.on(program, feed)]
        self._spacing, self._carried_bytes = 1, 0
        self.whole_outputs: dict[str, Value] | None = None
        """By name, if the present call has run in one piece since the session came to it."""
        self._begin(first, feed)

    @property
    def last(self) -> int:
        return self.first + len(self._records) - 1

    def __getitem__(self, number: int) -> Call:
        call = self._records[number - self.first]
        if number != self.present:
            return call
        return replace(call, script=self.history.script, horizon=self.history.horizon)

    def edits(self) -> list[tuple[int, Edit]]:
        """Those of every call, in order, each with its call."""
        scripts = ((number, self[number].script) for number in range(self.first, self.last + 1))
        return [(number, edit) for number, script in scripts for edits in script.edits.values() for edit in edits]

    def last_edit(self) -> tuple[int, Edit | None]:
        """With its call. Where there is no edit, that is the present call."""
        edits = self.edits()
        return edits[-1] if edits else (self.present, None)

    def open(self, number: int, poll: Callable[[], None]) -> History:
        """A history of its own for any call, at its start. `poll` is called between the ops that this has to run."""
        return self._history_of(number, self.feed_of(number, poll))

    def enter(self, number: int, poll: Callable[[], None]) -> None:
        """Make another call the present one, at its start."""
        feed = self.feed_of(number, poll)
        self._put_away()
        self._begin(number, feed)

    def append(self, program: Program, feed: Feed, carry: Mapping[str, str], end: State) -> None:
        """Begin a call after the present one, which is the last. Edits to weights and ops hold on from its `end`."""
        self._put_away()
        before = self._records[-1]
        call = Call.on(program, feed, before.carry if before.carry == carry else carry, (before, self.feed))
        call = replace(call, weights=end.weights, overrides=end.overrides)
        self._records.append(call if len(self._records) % self._spacing == 0 else call.without_carried())
        self._carried_bytes += self._records[-1].carried_bytes
        while self._carried_bytes > self.options.budget // 4:
            self._thin_out()
        self._begin(self.last, feed)

    def run_whole(self, setup: Setup) -> bool:
        """From its start, run the present call in one piece if it can be. Its steps are then a recorded future."""
        call = self[self.present]
        if not call.is_undisturbed or (outputs := run_whole(self.program, self.feed, setup)) is None:
            return False
        self.whole_outputs = _by_name(self.program, outputs)
        self.history.take_future(Script(setups=[(0, setup)]), len(self.program.ops))
        return True

    def outputs_on_record(self) -> dict[str, Value]:
        """What the present call gave when it first ran, as far as that is kept apart from its steps."""
        if self.whole_outputs is not None:
            return self.whole_outputs
        return self[self.present + 1].carried_values() if self.present < self.last else {}

    def restart(self, feed: Feed) -> None:
        """Begin the present call again, on its feed as the user has corrected it. Later calls are dropped."""
        self.drop_later()
        old = self._records[-1]
        if feed is self.feed:
            call = replace(old, script=Script(), horizon=0, token=None)
        else:
            same = {new.variable.name for new, was in zip(feed.columns, self.feed.columns, strict=True) if new is was}
            carry = {name: output for name, output in old.carry.items() if name in same}
            call = replace(Call.on(old.program, feed, carry), weights=old.weights, overrides=old.overrides)
        self._set_records([*self._records[:-1], call])
        self._begin(self.present, feed)

    def drop_later(self) -> list[Call]:
        """Forget the calls after the present one. They are returned without what can be computed again."""
        later = self._records[self.present - self.first + 1 :]
        if later:
            self._set_records(self._records[: -len(later)])
        return [call.without_carried(prefixes_too=True) for call in later]

    def restore_later(self, later: Sequence[Call]) -> None:
        self._set_records([*self._records, *later])

    def set_token(self, token: int | None) -> None:
        index = self.present - self.first
        self._records[index] = replace(self._records[index], token=token)

    @property
    def tokens(self) -> list[int]:
        return [call.token for call in self._records if call.token is not None]

    def copy(self) -> Calls:
        twin = copy.copy(self)
        vars(twin).update(_records=self._records.copy(), history=self.history.copy())
        return twin

    def _begin(self, number: int, feed: Feed) -> None:
        history = self._history_of(number, feed)
        self.present, self.program, self.feed = number, self._records[number - self.first].program, feed
        self.history = history
        self.whole_outputs = None

    def _put_away(self) -> None:
        self._records[self.present - self.first] = self[self.present]

    def _history_of(self, number: int, feed: Feed) -> History:
        call = self._records[number - self.first]
        history = History(self._first_state(number, feed), self.options.budget - self._carried_bytes)
        history.take_future(call.script, call.horizon)
        history.script.apply_edits(history.state)
        return history

    def _first_state(self, number: int, feed: Feed) -> State:
        call, seed = self._records[number - self.first], self.options.seed + (number - self.first << _SEED_BITS)
        state = first_state(call.program, feed, self.options.fifo, seed)
        state.weights, state.overrides = call.weights, call.overrides
        return state

    def feed_of(self, number: int, poll: Callable[[], None]) -> Feed:
        start = number
        while not self[start].is_complete:
            start -= 1
        feed = self[start].feed()
        for earlier in range(start, number):
            feed = self[earlier + 1].feed(self.outputs_of(earlier, feed, poll))
        return feed

    def outputs_of(
        self,
        number: int,
        feed: Feed,
        poll: Callable[[], None],
        setup: Setup | None = None,
        look: Look | None = None,
        *,
        whole: bool = True,
    ) -> dict[str, Value]:
        """Run a call to its end as it was recorded, and keep nothing. `setup` is for a call that has taken no step."""
        call = self[number]
        if setup is not None and not call.script.setups:
            call = replace(call, script=replace(call.script, setups=[(0, setup)]))
        poll()
        if whole and call.is_undisturbed and (outputs := run_whole(call.program, feed, call.script.setup(0))):
            return _by_name(call.program, outputs)

        def decide(state: State) -> Decision:
            poll()
            call.script.apply_edits(state)
            return call.script.choice(state), call.script.setup(state.position)

        state = self._first_state(number, feed)
        for step, values in replay(state, decide):
            if look is not None:
                look(step, values)
        call.script.apply_edits(state)
        refs = [state.tasks[0][0].refs[name] for name in call.program.block.outputs]
        return _by_name(call.program, read_live(state, refs))

    def _thin_out(self) -> None:
        self._spacing *= 2
        numbered = enumerate(self._records)
        self._set_records(call if index % self._spacing == 0 else call.without_carried() for index, call in numbered)

    def _set_records(self, records: Iterable[Call]) -> None:
        self._records = list(records)
        self._carried_bytes = sum(call.carried_bytes for call in self._records)


def _by_name(program: Program, outputs: Sequence[Value]) -> dict[str, Value]:
    return dict(zip((variable.name for variable in program.fetches), outputs, strict=True))
