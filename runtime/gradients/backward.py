"""`append_backward`: walk a program from its loss back to the chosen variables, applying a rule for each op."""

import inspect
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from graphlib import TopologicalSorter
from types import MappingProxyType
from typing import Any

from opstep.runtime.building.graph import Entry
from opstep.runtime.building.symbol import Symbol, SymbolState, state_of, variable_of
from opstep.runtime.errors import ModelError, UnknownName, UsageError, did_you_mean, listed
from opstep.runtime.gradients import elementwise, movement, products, reduce  # noqa: F401 (They fill RULES.)
from opstep.runtime.gradients.rule import FLAT, RULES, Backward
from opstep.runtime.gradients.sizes import constants_of, sure_types, with_open_sizes
from opstep.runtime.ir.plan import plan_of
from opstep.runtime.ir.program import OWN_DOMAIN, Block, Op, Program, Variable, gradient_note_of
from opstep.runtime.loading import Model, load
from opstep.runtime.values.dtypes import FLOATS

SUFFIX = "@GRAD"

_OLDEST_OPSET = 18
"""Gradient ops are written for this opset or the model's, whichever is newer. Older ones cannot scatter with a sum."""

_QUANTIZED = re.compile("Quantize|QLinear|Integer")
"""The integers that these ops write stand for real numbers, so a gradient of zeros would be a wrong answer."""


def append_backward(source: Model, loss: str | Symbol, wrt: str | Symbol | Sequence[str | Symbol]) -> Program:
    """A new program that also computes the gradient of `loss`, and fetches it as "NAME@GRAD" for each name in `wrt`.

    `wrt` may name feeds, weights and intermediate values. A loss of more than one element is summed.
    """
    program = _without_ports(load(source))
    chosen = wrt if isinstance(wrt, Collection) and not isinstance(wrt, str) else [wrt]
    loss, *names = (_variable_name(program, name) for name in (loss, *chosen))
    if not names:
        raise UsageError("wrt must name at least one variable.")
    walk = _Walk(program, list(dict.fromkeys(names)))
    walk.back_from(loss)
    return walk.finish(loss)


class _Walk:
    def __init__(self, program: Program, wrt: list[str]) -> None:
        self.program, self.wrt, self.ops = program, wrt, _sorted(program.block)
        self.plan = plan_of(program.block)
        self.types = sure_types(program, self.ops)
        self.g = g = Backward(max([_OLDEST_OPSET, *(op.version for op in self.ops if not op.domain)]))
        constants = constants_of(program)
        self.symbols = {name: Symbol(SymbolState(g, g.root, v, constants.get(name))) for name, v in self.types.items()}
        for _, op in program.block.walk():
            g.op_names[op.name] = 0
            g.variable_names.update((name, 0) for inner in op.blocks.values() for name in inner.variables)
        g.variable_names.update(dict.fromkeys(program.block.variables, 0))
        self.terms: dict[str, list[tuple[Symbol, Op]]] = {}
        """For each variable, the part of its gradient that each reader gives."""
        self.gradients: dict[str, Symbol] = {}

    def back_from(self, loss: str) -> None:
        for name in (loss, *self.wrt):
            if self.types[name].dtype not in FLOATS or self.types[name].kind != "tensor":
                raise UsageError(f'Only tensors of floats have gradients, and "{name}" is {self._declared(name)}.')
        moving = self._moving()
        if loss not in self.plan.writers:
            raise UsageError(f'The loss must be the result of an op, but "{loss}" is an input or a weight.')
        self.last = self.program.ops[self.plan.writers[loss][-1]]
        reached, refused = {loss} & moving, []
        if reached:
            self._fill(loss, 1)
        for op in reversed(self.ops):
            if reached.isdisjoint(op.outputs):
                continue
            wanted = moving.intersection(self._uses(op))
            if not wanted or _is_flat(op):
                continue
            try:
                reached.update(self._differentiate(op, wanted, reached))
            except NotImplementedError as error:
                refused.append((op, str(error)))
                reached.update(wanted)
        if refused:
            raise ModelError(f"{_refusal(refused[::-1], loss)} {gradient_note_of(self.program)}".strip())

    def finish(self, loss: str) -> Program:
        program, g = self.program, self.g
        unrelated = [name for name in self.wrt if self._gradient(name) is None]
        for name in unrelated:
            self._fill(name, 0)
        read = {symbol for entry in g.root.entries for symbol in entry.inputs}
        g.root.weights = [(symbol, tensor) for symbol, tensor in g.root.weights if symbol in read]
        for name, symbol in self.gradients.items():
            state_of(symbol).variable = Variable(symbol.name, self.types[name].dtype, self._declared(name).shape)
        added = g.root.finish()
        variables = {name: with_open_sizes(variable) for name, variable in added.variables.items()}
        variables.update((symbol.name, variable_of(symbol)) for symbol in self.gradients.values())
        fetches = (*program.fetches, *(variables[name + SUFFIX] for name in self.wrt))
        block = replace(
            program.block,
            ops=program.ops + added.ops,
            outputs=tuple(variable.name for variable in fetches),
            variables=MappingProxyType({**program.block.variables, **variables}),
            weights=MappingProxyType({**program.block.weights, **added.weights}),
        )
        notes = [f'No gradient flows from "{loss}" to {listed(unrelated)}, which gets zeros.'] if unrelated else []
        notes += filter(None, [gradient_note_of(program)])
        return replace(program, block=block, fetches=fetches, notes=(*program.notes, *notes), _source=None)

    def _declared(self, name: str) -> Variable:
        feeds = (variable for variable in self.program.feeds if variable.name == name)
        return next(feeds, None) or with_open_sizes(self.types[name])

    def _uses(self, op: Op) -> Sequence[str]:
        return self.plan.uses[self.plan.indices[op.name]]

    def _moving(self) -> set[str]:
        """The variables that change when those in `wrt` do."""
        moving = set(self.wrt)
        for op in self.ops:
            if moving.isdisjoint(self._uses(op)) or _is_flat(op):
                continue
            if op.blocks or op.domain == OWN_DOMAIN:  # It may send, and any channel may pass on what it sent.
                moving.update(name for name, variable in self.types.items() if variable.kind == "channel")
            stand_ins = (name for name in op.inputs if name in moving and self.types[name].dtype not in FLOATS)
            quantized = _QUANTIZED.search(op.type) is not None or any(stand_ins)
            moving.update(name for name in op.outputs if name and (quantized or self.types[name].dtype in FLOATS))
        return moving

    def _differentiate(self, op: Op, wanted: set[str], reached: set[str]) -> list[str]:
        """Add the op's terms to the gradients of its inputs. Returns the inputs that got one."""
        g, function = self.g, None if op.domain or op.blocks else RULES.get(op.type)
        if function is None:
            raise NotImplementedError
        for name in (*op.inputs, *op.outputs):
            given = name in self.program.block.inputs or name in self.program.block.weights
            if len(self.plan.writers.get(name, ())) + given > 1:
                raise NotImplementedError(f'"{name}" is written more than once')
        if op.type != "Split" and not reached.isdisjoint(op.outputs[1:]):
            raise NotImplementedError("only its first output is covered")
        gradients = [self._gradient(name) for name in op.outputs]
        if all(gradient is None for gradient in gradients):
            return list(wanted)  # An op further on was refused. Only the list of such ops is still being made.
        start = self._begin(op)
        g.gradients = gradients
        try:
            bound = inspect.signature(function).bind(g, gradients[0], *g.inputs, **op.attrs)
            results = function(*bound.args, **bound.kwargs)
        except (TypeError, IndexError, ValueError) as error:
            raise NotImplementedError(f"its inputs or attributes are not what the standard says: {error}") from error
        results = [results] if isinstance(results, Symbol) else results
        if uncovered := wanted.intersection(op.inputs[len(results) :]):
            raise NotImplementedError(f"its input {listed(sorted(uncovered))} is not covered")
        terms: list[tuple[str, Symbol]] = []
        for name, term in zip(op.inputs, results, strict=False):
            if name in wanted and term is not None:
                if state_of(term).named or any(term is other for _, other in terms):
                    term = g.op("Identity", term)
                terms.append((name, term))
        self._end(op, start, [term for _, term in terms])
        for name, term in terms:
            self.terms.setdefault(name, []).append((term, op))
        return [name for name, _ in terms]

    def _gradient(self, name: str) -> Symbol | None:
        """The sum of a variable's terms, once all its readers are done."""
        terms = self.terms.pop(name, None)
        if terms:
            total, op = terms[-1]
            if len(terms) > 1:
                for index, (term, _) in enumerate(terms):
                    self._rename(term, f"{name}{SUFFIX}:{index}")
                start = self._begin(op)
                total = self.g.op("Sum", *(term for term, _ in terms))
                self._end(op, start, [total], name)
            self._keep(name, total)
        return self.gradients.get(name)

    def _fill(self, name: str, value: float) -> None:
        start = self._begin(self.last)
        filled = self.g.full(self.symbols[name], value)
        self._end(self.last, start, [filled], name)
        self._keep(name, filled)

    def _keep(self, name: str, gradient: Symbol) -> None:
        if name + SUFFIX in self.g.variable_names:
            raise UsageError(f'The program already has a variable "{name}{SUFFIX}". Start from the forward program.')
        self._rename(gradient, name + SUFFIX)
        state_of(gradient).variable = replace(self.types[name], name=gradient.name)
        state_of(gradient).named = True
        self.gradients[name] = gradient

    def _rename(self, symbol: Symbol, name: str) -> None:
        state_of(symbol).variable = replace(variable_of(symbol), name=self.g.variable_names.fresh(name))

    def _begin(self, op: Op) -> int:
        self.g.forward = op
        self.g.inputs, self.g.outputs = ([self.symbols.get(name) for name in side] for side in (op.inputs, op.outputs))
        return len(self.g.root.entries)

    def _end(self, op: Op, start: int, results: Sequence[Symbol], variable: str = "") -> None:
        """Keep the ops since `start` that the results need, and name them after `variable`, or else after `op`."""
        entries, needed = self.g.root.entries, set[Symbol | None](results)
        kept: list[Entry] = []
        for entry in reversed(entries[start:]):
            if not needed.isdisjoint(entry.outputs):
                needed.update(entry.inputs)
                kept.append(entry)
        entries[start:] = kept[::-1]
        stem = (variable or op.name) + SUFFIX
        module = ("backward", *op.module, *([stem.rpartition("/")[2]] if len(kept) > 1 else []))
        for entry in entries[start:]:
            entry.op = replace(entry.op, name=self.g.op_names.fresh(f"{stem}/{entry.op.type}"), module=module)
            for index, output in enumerate(entry.outputs):
                if output is not None:
                    self._rename(output, f"{entry.op.name}:{index}")


def _is_flat(op: Op) -> bool:
    return not op.domain and op.type in FLAT


def _without_ports(program: Program) -> Program:
    """Feed and fetch ops are added again when the new program is run."""
    block = program.block
    ops = tuple(op for op in block.ops if op.domain != OWN_DOMAIN or op.type not in ("feed", "fetch"))
    inputs, outputs = (tuple(variable.name for variable in side) for side in (program.feeds, program.fetches))
    own = {*inputs, *block.weights, *(name for op in ops for name in op.outputs)}
    variables = MappingProxyType({name: variable for name, variable in block.variables.items() if name in own})
    return replace(program, block=replace(block, ops=ops, inputs=inputs, outputs=outputs, variables=variables))


def _variable_name(program: Program, given: Any) -> str:
    name = given.name if isinstance(given, Symbol) else given
    if not isinstance(name, str):
        raise UsageError(f"loss and wrt take the names of variables, not {given!r}.")
    if name not in program.block.variables:
        raise UnknownName(f'The main block has no variable "{name}".{did_you_mean(name, program.block.variables)}')
    return name


def _sorted(block: Block) -> Sequence[Op]:
    predecessors = plan_of(block).predecessors
    if all(before < index for index, earlier in enumerate(predecessors) for before in earlier):
        return block.ops
    return [block.ops[index] for index in TopologicalSorter(dict(enumerate(predecessors))).static_order()]


def _refusal(refused: Sequence[tuple[Op, str]], loss: str) -> str:
    kinds: dict[tuple[str, str], list[str]] = {}
    for op, reason in refused:
        kinds.setdefault((f"{op.domain}.{op.type}".lstrip("."), reason), []).append(op.name)
    lines = [f"{kind} {listed(names, 3)}" + (f" ({why})" if why else "") for (kind, why), names in kinds.items()]
    return f'There is no gradient rule for these ops on the way to "{loss}": {"; ".join(lines)}.'
