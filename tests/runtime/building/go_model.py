"""Go's rules for channels, written from its specification. Waiting tasks are served in the order in which they came.

A task is a list of statements. A step of a task either finishes its statement or leaves it waiting. Once another task
has settled the outcome, a second step finishes it.
"""

from dataclasses import dataclass, field

PANIC = "panic"


@dataclass(frozen=True)
class Statement:
    name: str
    kind: str
    """ "send", "recv", "select", "close" or "go"."""
    cases: tuple = ()
    """(channel, value) for a send and (channel, None) for a receive. A plain send, receive or close has one."""
    default: bool = False
    body: tuple = ()

    def __deepcopy__(self, memo):
        return self


@dataclass
class Model:
    capacities: list
    tasks: dict
    """The statements that each task has left."""
    buffers: dict = field(default_factory=dict)
    closed: set = field(default_factory=set)
    waiting: list = field(default_factory=list)
    settled: dict = field(default_factory=dict)
    """For a task that was woken: the outcomes that it may have."""

    def runnable(self):
        return {left[0].name: task for task, left in self.tasks.items() if left and task not in self.waiting}

    def outcomes(self, task):
        """What a step of the task may give: PANIC, or (case, value, ok). There is none if it has to wait."""
        if task in self.settled:
            return self.settled[task]
        statement = self.tasks[task][0]
        if statement.kind in ("go", "close"):
            return [PANIC if statement.cases and statement.cases[0][0] in self.closed else (0, None, None)]
        possible = []
        for index, (channel, value) in enumerate(statement.cases):
            buffer, partner = self.buffers.get(channel, []), self._partner(channel, sending=value is None)
            if value is not None and channel in self.closed:
                possible.append(PANIC)
            elif value is not None and (partner or len(buffer) < self.capacities[channel]):
                possible.append((index, None, None))
            elif value is None and (buffer or partner):
                possible.append((index, buffer[0] if buffer else partner[2], True))
            elif value is None and channel in self.closed:
                possible.append((index, 0, False))
        return possible or ([(len(statement.cases), None, None)] if statement.default else [])

    def finish(self, task, index):
        statement = self.tasks[task].pop(0)
        if self.settled.pop(task, None):
            return
        if statement.kind == "go":
            self.tasks[statement.name] = list(statement.body)
        elif statement.kind == "close":
            self._close(statement.cases[0][0])
        elif index < len(statement.cases):
            self._transfer(*statement.cases[index])

    def _transfer(self, channel, value):
        buffer, partner = self.buffers.setdefault(channel, []), self._partner(channel, sending=value is None)
        if value is None:
            buffer += [partner[2]] if partner else []
            del buffer[:1]
        elif not partner:
            buffer.append(value)
        if partner:
            self._wake(partner[0], [(partner[1], value, None if value is None else True)])

    def _close(self, channel):
        self.closed.add(channel)
        for task in list(self.waiting):
            cases = [(index, value) for index, (c, value) in enumerate(self.tasks[task][0].cases) if c == channel]
            if cases:
                self._wake(task, [(index, 0, False) if value is None else PANIC for index, value in cases])

    def _partner(self, channel, sending):
        """The task that has waited longest to send on the channel, or to receive from it, its case and its value."""
        for task in self.waiting:
            for index, (other, value) in enumerate(self.tasks[task][0].cases):
                if other == channel and (value is not None) == sending:
                    return task, index, value
        return None

    def _wake(self, task, outcomes):
        self.waiting.remove(task)
        self.settled[task] = outcomes
