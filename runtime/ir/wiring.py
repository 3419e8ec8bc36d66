"""Feed and fetch ops: adding them to a copy of a program, and checking those that it has."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import chain, filterfalse
from types import MappingProxyType
from typing import NamedTuple

from opstep.runtime.errors import ModelError, UnknownName, UsageError, did_you_mean, listed
from opstep.runtime.ir.plan import column, plan_of
from opstep.runtime.ir.program import OWN_DOMAIN, Block, Names, Op, Program, Variable, ops_by_name, overridable_of
from opstep.runtime.ir.variables import Variables, declarations
from opstep.runtime.values.layouts import PLAIN

Fetch = str | Op | Sequence[str | Op] | None


class _Wanted(NamedTuple):
    """A value to fetch."""

    variable: str
    writer: str = ""
    """The name of the op that writes it, if a later op writes the variable again."""

    def __str__(self) -> str:
        return f"{self.variable}@{self.writer}" if self.writer else self.variable


_PORTS = ("feed", "fetch")


def wired(program: Program, fetch: Fetch = None, fed: Collection[str] = ()) -> Program:
    """A copy of `program` with a feed op for each input and a fetch op for each output.

    With `fetch`, those are the outputs, and only the ops that they need remain. A weight that the model lets a feed
    replace becomes an input if its name is in `fed`.
    """
    overridden = tuple(variable for variable in overridable_of(program) if variable.name in fed)
    # Planning takes time in proportion to the program, so the last few copies are kept with it.
    cache = vars(program).setdefault("wired", {})
    key = None if fetch is None else _wanted(program, fetch), overridden
    if key not in cache:
        if len(cache) >= 4:
            cache.clear()
        cache[key] = _wire(program, *key)
    copy: Program = cache[key]
    return copy


def fetch_names(program: Program, fetch: Fetch) -> list[str] | None:
    """The same request as plain names, which can be saved."""
    return None if fetch is None else [str(wanted) for wanted in _wanted(program, fetch)]


def _wanted(program: Program, fetch: str | Op | Sequence[str | Op]) -> tuple[_Wanted, ...]:
    items = (fetch,) if isinstance(fetch, str | Op) else fetch
    if not (isinstance(items, Collection) and items and all(isinstance(item, str | Op) for item in items)):
        raise UsageError(f"fetch must be a variable's name, an op or a list of those, not {fetch!r}.")
    found = (_outputs_of(program, item) if isinstance(item, Op) else _named(program, item) for item in items)
    return tuple(dict.fromkeys(chain.from_iterable(found)))


def _named(program: Program, name: str) -> list[_Wanted]:
    """A name is a variable's, or else an op's, or else "VARIABLE@OP" for the value that the op gave the variable."""
    if name in program.block.variables:
        return [_Wanted(name)]
    ops = ops_by_name(program)
    if name in ops:
        return _outputs_of(program, ops[name])
    for at in (index for index, letter in enumerate(name) if letter == "@"):
        variable, op = name[:at], ops.get(name[at + 1 :])
        if op is not None and variable in op.outputs:
            return [wanted for wanted in _outputs_of(program, op) if wanted.variable == variable]
    return [_Wanted(name)]


def _outputs_of(program: Program, op: Op) -> list[_Wanted]:
    if not any(op.outputs):
        raise UsageError(f"{op} has no output to fetch.")
    plan = plan_of(program.block)
    index = plan.indices.get(op.name)
    if index is None and op.name in ops_by_name(program):
        owner = next(outer for _, outer in program.block.walk() if _holds(outer, op.name))
        raise UsageError(f"{op} runs only inside {owner}, so it cannot be fetched. Step into that op to see it.")
    names = list(filter(None, op.outputs))
    replaced = {name for name in names if index is not None and plan.writers.get(name, [index])[-1] != index}
    return [_Wanted(name, op.name if name in replaced else "") for name in names]


def _holds(outer: Op, name: str) -> bool:
    return any(op.name == name for block in outer.blocks.values() for op in block.ops)


def ports(block: Block, op_type: str) -> list[Op]:
    """A block's "feed" or "fetch" ops, in `col` order."""
    return _in_col_order([op for op in block.ops if op.domain == OWN_DOMAIN], op_type)


def _in_col_order(own: Sequence[Op], op_type: str) -> list[Op]:
    return sorted((op for op in own if op.type == op_type), key=lambda op: op.attrs.get("col", -1))


def _wire(program: Program, fetch: tuple[_Wanted, ...] | None, overridden: tuple[Variable, ...]) -> Program:
    block = program.block
    own = [op for op in block.ops if op.domain == OWN_DOMAIN and op.type in _PORTS]
    feed_ops = _checked(own, "feed", program.feeds)
    fetch_ops = _checked(own, "fetch", program.fetches)
    if fetch is None and not overridden and fetch_ops and len(feed_ops) == len(program.feeds):
        return program  # It has all its own, and they keep their names and places.
    body: Sequence[Op] = list(filterfalse(set(own).__contains__, block.ops)) if own else block.ops
    feeds, fetches = (*program.feeds, *overridden), program.fetches
    wanted = fetch or tuple(_Wanted(variable.name) for variable in fetches)
    if fetch is not None:
        fetches = _fetched_variables(program, fetch)
        body, needed = _needed(block, body, fetch)
        feeds = tuple(variable for variable in feeds if variable.name in needed)

    # Only a name with "fe" in it can clash with a feed's or a fetch's, and that test is quick.
    variable_names = Names([name.partition("[")[0] for name in block.variables if "fe" in name])
    feed_holder = feed_ops[0].inputs[0] if feed_ops else variable_names.claim("feed")
    fetch_holder = fetch_ops[0].outputs[0] if fetch_ops else variable_names.claim("fetch")
    inner = (op for holder in body if holder.blocks for held in holder.blocks.values() for _, op in held.walk())
    op_names = Names([op.name for op in chain(body, inner) if "fe" in op.name])

    def port(op_type: str, col: int, name: str, inputs: str, outputs: str) -> Op:
        layout = block.variables[name].layout
        attrs = MappingProxyType({"col": col} if layout == PLAIN else {"col": col, "layout": layout})
        return Op(op_names.claim(f"{op_type}:{name}"), op_type, (inputs,), (outputs,), attrs, OWN_DOMAIN)

    feed_ops = [port("feed", col, v.name, feed_holder, v.name) for col, v in enumerate(feeds)]
    # A value that will be replaced is fetched right after the op that writes it. All others are fetched at the end.
    after: defaultdict[str, list[Op]] = defaultdict(list)
    for col, (name, writer) in enumerate(wanted):
        after[writer].append(port("fetch", col, name, name, fetch_holder))
    last = after.pop("", [])
    if after:
        first = [fetch_op for op in own for fetch_op in after.get(op.name, ())]  # The file's own feed op wrote these.
        body = [*first, *(placed for op in body for placed in (op, *after.get(op.name, ())))]
    ops = (*feed_ops, *body, *last)
    inputs = {column(feed_holder, col): variable for col, variable in enumerate(feeds)}
    outputs = {column(fetch_holder, col): variable for col, variable in enumerate(fetches)}
    replaced = {variable.name for variable in overridden}
    weights = {name: weight for name, weight in block.weights.items() if name not in replaced}
    variables: dict[str, Variable | None] = {name: replace(v, name=name, layout=PLAIN) for name, v in inputs.items()}
    declared = declarations(block.variables)
    if fetch is None and not own:
        variables.update(declared)
    else:
        written = {name for op in body for name in op.outputs}
        variables.update(item for item in declared.items() if item[0] in written or item[0] in weights)
    variables.update((variable.name, variable) for variable in feeds)
    variables.update((name, replace(variable, name=name, layout=PLAIN)) for name, variable in outputs.items())
    copy = Block(block.name, ops, (*inputs,), (*outputs,), Variables(variables), MappingProxyType(weights))
    return replace(program, block=copy, feeds=feeds, fetches=fetches)


def _checked(own: Sequence[Op], op_type: str, variables: Sequence[Variable]) -> list[Op]:
    """The ops of this type among `own`: none, or one for each variable, on one holder, numbered from 0."""
    ops = _in_col_order(own, op_type)
    ends = [(op.inputs, op.outputs) if op_type == "feed" else (op.outputs, op.inputs) for op in ops]
    if ops and (
        [op.attrs.get("col") for op in ops] != list(range(len(variables)))
        or not all(_stands_for(names, variable) for (_, names), variable in zip(ends, variables, strict=True))
        or {holder for holder, _ in ends} != {ends[0][0][:1] or None}
    ):
        found = ", ".join(f"col {op.attrs.get('col')}: {listed(op.inputs)} to {listed(op.outputs)}" for op in ops)
        raise ModelError(
            f"The program needs one {op_type} op for each of {listed(v.name for v in variables)}, "
            f"on one holder and with cols from 0, but it has {found}."
        )
    return ops


def _stands_for(names: Sequence[str], variable: Variable) -> bool:
    return len(names) == 1 and (variable.name == names[0] or variable.name.startswith(f"{names[0]}@"))


def _fetched_variables(program: Program, fetch: Sequence[_Wanted]) -> tuple[Variable, ...]:
    """An output has its variable's name, unless several values of that variable are fetched."""
    counts = Counter(wanted.variable for wanted in fetch)
    variables = ((wanted, _fetchable(program, wanted.variable)) for wanted in fetch)
    return tuple(v if counts[v.name] == 1 else replace(v, name=str(wanted)) for wanted, v in variables)


def _fetchable(program: Program, name: str) -> Variable:
    variables = program.block.variables
    if name in variables:
        return variables[name]
    for _, op in program.block.walk():
        if any(name in block.variables for block in op.blocks.values()):
            raise UsageError(f'"{name}" exists only inside {op}, so it cannot be fetched. Step into that op to see it.')
    raise UnknownName(f'There is no variable "{name}" to fetch.{did_you_mean(name, variables)}')


def _needed(block: Block, body: Sequence[Op], fetch: Sequence[_Wanted]) -> tuple[list[Op], set[str]]:
    """The ops that the fetched variables depend on, and the names that they use."""
    plan = plan_of(block)
    names, kept, effects = set[str](), set(), set(plan.effects)
    pending = []
    for name, writer in fetch:
        if writer:
            pending.append(plan.indices[writer])
        else:
            names.add(name)
            pending += plan.writers.get(name, ())
    # An op with no outputs is a check, such as a recording's guard, and holds for all that comes after it.
    earlier = enumerate(block.ops[: max(pending, default=0)])
    pending += [index for index, op in earlier if not op.outputs and op.domain != OWN_DOMAIN]
    for index in pending:
        if block.ops[index] not in kept:
            kept.add(block.ops[index])
            fresh = set(plan.uses[index]) - names
            names |= fresh
            pending += [writer for name in fresh for writer in plan.writers.get(name, ())]
            if index in effects:  # Any of them may be what fills a channel that is read.
                pending += effects
                effects = set()
    return [op for op in body if op in kept], names.union(wanted.variable for wanted in fetch)
