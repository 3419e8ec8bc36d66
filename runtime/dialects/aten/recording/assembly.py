"""From a finished trace to a Program."""

from types import MappingProxyType

from opstep.runtime.collector import collector_paused
from opstep.runtime.dialects.aten.recording.draft import Value
from opstep.runtime.dialects.aten.recording.owners import Key
from opstep.runtime.dialects.aten.recording.trace import Trace
from opstep.runtime.ir.program import Block, Names, Program

_GRADIENT_NOTE = "For gradients of a recording, record the backward pass too: record(lambda x: loss(x).backward(), x)."


@collector_paused()
def assemble(trace: Trace, name: str) -> Program:
    draft, owners, names = trace.draft, trace.owners, Names()
    for module in trace.origins.called.values():
        owners.add_module(module)
    owners.settle(weight.key for weight in trace.weights if weight.key is not None)

    used = {value for entry in draft.entries for value in entry.inputs}
    used.update([*(value for _, value in trace.results), *trace.gradients.values()])
    weights = [weight for weight in trace.weights if weight.value in used]
    by_key: dict[Key, str] = {}
    for feed in trace.feeds:
        feed.value.name = names.claim(feed.name)
    for weight in weights:
        weight.value.name = names.claim((weight.key and owners.name_of(weight.key)) or weight.name)
    for stored in (*trace.feeds, *weights):
        if stored.key is not None:
            by_key.setdefault(stored.key, stored.value.name)

    def called(value: Value, wanted: str) -> Value:
        if value.name:  # A variable has one name, so a second one takes an op.
            value = draft.derive("alias", {"self": value}, {}, value.another())
        value.name = names.claim(wanted)
        return value

    fetches = [called(value, wanted) for wanted, value in trace.results]
    for key in owners.leaves:
        if key in trace.gradients and (leaf := by_key.get(key) or owners.name_of(key)):
            fetches.append(called(trace.gradients[key], f"{leaf}@GRAD"))
    updates = [called(value, f"{by_key[key]}@NEW") for key, value in trace.new_values.items() if key in by_key]

    ops = draft.finish(names, owners.path_of)
    values = [stored.value for stored in (*trace.feeds, *weights)]
    values += [value for entry in draft.entries for value in entry.outputs if value is not None]
    variables = {value.name: value.variable() for value in values}
    block = Block(
        name,
        ops,
        tuple(feed.value.name for feed in trace.feeds),
        tuple(value.name for value in fetches),
        MappingProxyType(variables),
        MappingProxyType({weight.value.name: weight.data for weight in weights}),
    )
    return Program(
        name,
        block,
        tuple(variables[each] for each in block.inputs),
        tuple(variables[each] for each in block.outputs),
        tuple(trace.notes),
        _default_feed=MappingProxyType({feed.value.name: feed.data for feed in trace.feeds}),
        _updates=tuple(value.name for value in updates),
        _gradient_note=_GRADIENT_NOTE,
    )
