"""Starting again: the present call, a first call on another feed, or the next call of a stateful model."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from opstep.control.carry import carried
from opstep.control.stepper import Stepper
from opstep.control.stop import Stop
from opstep.history.call import fit_carried
from opstep.history.calls import Calls
from opstep.history.edits import VariableEdit
from opstep.runtime.execution.launch import prepare
from opstep.runtime.feeds.checking import Feed, Given, check_feed
from opstep.runtime.feeds.sources import named_feed
from opstep.runtime.ir.program import Program, overridable_of
from opstep.runtime.ir.wiring import wired


def restart(stepper: Stepper, feed: Any) -> Stop:
    calls, options = stepper.calls, stepper.calls.options
    dropped = [edit for call, edit in calls.edits() if feed is not None or call >= stepper.call]
    lost = sum(not (isinstance(edit, VariableEdit) and edit.feed) for edit in dropped)
    mark = stepper.run_mark if feed is None and _would_repeat(stepper) else None
    if feed is None:
        calls.restart(stepper.feed)
    else:
        program, checked = prepare(options.program, feed, options.fetch, options.seed)
        warn_about(checked)
        calls = Calls(options, program, checked)
        for trap in stepper.traps:
            trap.begin_first_call()
    stepper.begin(calls)
    if mark is not None:
        stepper.run_mark = mark
    if lost:
        stepper.remarks.append(f"{lost} edit{'s were' if lost > 1 else ' was'} dropped.")
    return stepper.feed_stop() or stepper.here("start", "Restarted.")


def _would_repeat(stepper: Stepper) -> bool:
    """Whether starting the present call again gives the very run that is recorded, so that findings still hold."""
    script = stepper.calls[stepper.call].script
    undisturbed = not script.edits and not script.choices and all(setup == stepper.setup for _, setup in script.setups)
    return undisturbed and stepper.call == stepper.calls.last


def call_again(stepper: Stepper, feed: Any, carry: Mapping[str, str] | bool) -> Stop:
    """`carry` maps outputs to inputs. `feed` holds whatever else changes."""
    options, program = stepper.calls.options, stepper.program
    sources = {name: output for output, name in carried(program, carry).items()}
    changing = [variable for variable in program.feeds if variable.name not in sources]
    named = {} if feed is None else named_feed(feed, changing)[0]
    program = program_with(stepper, named)
    fed = [variable for variable in program.feeds if variable.name in named]
    fresh = check_feed(named, fed, (*options.program.feeds, *overridable_of(options.program)))
    begin_next_call(stepper, program, fresh, sources)
    warn_about(stepper.calls.feed)
    return stepper.feed_stop() or stepper.here("start")


def program_with(stepper: Stepper, named: Mapping[str, Any]) -> Program:
    """The program of the next call. It is the present one, unless `named` feeds another weight."""
    options = stepper.calls.options
    return wired(options.program, options.fetch, {*named, *(variable.name for variable in stepper.program.feeds)})


def begin_next_call(stepper: Stepper, program: Program, fresh: Feed, sources: Mapping[str, str]) -> None:
    """Each input comes from `fresh`, else from the output that `sources` names for it, else stays as it is."""
    outputs, any_float = stepper.outputs(on_device=True), stepper.setup.precision is not None
    columns: dict[str, Given] = {
        given.variable.name: replace(given, note="") if given.note else given for given in stepper.feed.columns
    }
    given_anew = {given.variable.name: given for given in fresh.columns}
    carry = {}
    for variable in program.feeds:
        if variable.name in sources and variable.name not in given_anew:
            given = columns[variable.name] = fit_carried(outputs[sources[variable.name]], variable, any_float=any_float)
            if not given.problem and not given.note:
                carry[variable.name] = sources[variable.name]
    columns |= given_anew
    stepper.append_call(program, Feed(tuple(columns[v.name] for v in program.feeds), fresh.remarks), carry)


def warn_about(feed: Feed) -> None:
    for message in filter(None, [feed.problems, *feed.notes]):
        warnings.warn(message, stacklevel=3)
