"""Blocks under construction. The builder and the backward pass both add their ops through this."""

from __future__ import annotations

import inspect
import linecache
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

from opstep.runtime.building.inference import infer
from opstep.runtime.building.literals import as_attribute, as_tensor, is_literal, literal_dtype
from opstep.runtime.building.symbol import Symbol, SymbolState, state_of, variable_of
from opstep.runtime.dialects.onnx.schemas import schema_of
from opstep.runtime.errors import UsageError
from opstep.runtime.ir.program import EMPTY, MAX_DEPTH, Block, Op, Source, Variable
from opstep.runtime.values.dtypes import DType
from opstep.runtime.values.layouts import PLAIN
from opstep.runtime.values.tensor import Tensor


@dataclass(eq=False)
class Entry:
    """An op whose variables are held by symbol, since they may still be renamed."""

    op: Op
    inputs: Sequence[Symbol | None]
    outputs: Sequence[Symbol | None]
    blocks: Mapping[str, Draft]


@dataclass(eq=False)
class Draft:
    name: str
    inputs: list[Symbol] = field(default_factory=list)
    outputs: list[Symbol] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    weights: list[tuple[Symbol, Tensor]] = field(default_factory=list)

    def finish(self) -> Block:
        ops = tuple(
            replace(
                entry.op,
                inputs=_names(entry.inputs),
                outputs=_names(entry.outputs),
                blocks=MappingProxyType({role: draft.finish() for role, draft in entry.blocks.items()}),
            )
            for entry in self.entries
        )
        written = (symbol for entry in self.entries for symbol in entry.outputs if symbol is not None)
        variables = {s.name: variable_of(s) for s in (*self.inputs, *(s for s, _ in self.weights), *written)}
        weights = {symbol.name: tensor for symbol, tensor in self.weights}
        inputs, outputs = _names(self.inputs), _names(self.outputs)
        return Block(self.name, ops, inputs, outputs, MappingProxyType(variables), MappingProxyType(weights))


class _Names(dict[str, int]):
    """The names that are taken, oldest first, so that the newest can be given back."""

    def fresh(self, wanted: str) -> str:
        name, suffix = wanted, self.get(wanted, 0)
        while name in self:
            suffix += 1
            name = f"{wanted}_{suffix}"
        self[wanted] = suffix
        self[name] = 0
        return name

    def take(self, name: str, what: str) -> str:
        if name in self:
            raise UsageError(f'There is already {what} named "{name}".')
        return self.fresh(name)

    def shrink(self, count: int) -> None:
        while len(self) > count:
            stem = self.popitem()[0].rpartition("_")[0]
            if stem in self:
                self[stem] = 0


class Graph:
    def __init__(self, name: str, opset: int) -> None:
        self.opset = opset
        self.root = Draft(name)
        self.open = [self.root]
        """The block that ops go to is last, after those around it."""
        self.module: tuple[str, ...] = ()
        self.variable_names, self.op_names = _Names(), _Names()
        self._dropped: set[Symbol | None] = set()

    def op(self, op_type: str, /, *inputs: Any, **attrs: Any) -> Symbol:
        """Add a standard op that has one output."""
        return self.add(op_type, inputs, attrs)[0]

    def add(
        self,
        op_type: str,
        inputs: Sequence[Any],
        attrs: Mapping[str, Any] = EMPTY,
        outputs: int | Sequence[Variable] = 1,
        *,
        name: str | None = None,
        domain: str = "",
        version: int | None = None,
        blocks: Mapping[str, Draft] = EMPTY,
    ) -> list[Symbol]:
        """Add an op. `outputs` is how many it has, or their types if the caller knows those better than ONNX."""
        version = version or (1 if domain else self.opset)
        schema = schema_of(domain, op_type, version)
        with self.atomic():
            operands = self._operands(schema, inputs)
            values = {key: as_attribute(schema, key, value) for key, value in attrs.items() if value is not None}
            op = self._stamp(
                Op(
                    self._op_name(op_type, name),
                    op_type,
                    (),
                    ("?",) * (outputs if isinstance(outputs, int) else len(outputs)),
                    MappingProxyType(values),
                    domain,
                    version,
                )
            )
            types = self._infer(op, operands) if isinstance(outputs, int) else outputs
            if name is not None and len(types) == 1:
                results = [self.symbol(types[0], op.name, chosen=True)]
            else:
                results = [self.symbol(variable, f"{op.name}:{index}") for index, variable in enumerate(types)]
            self.open[-1].entries.append(Entry(op, operands, results, blocks))
        return results

    def symbol(self, variable: Variable, name: str, *, chosen: bool = False, draft: Draft | None = None) -> Symbol:
        """A new variable of this type. A name that the user has chosen is not changed to make it unique."""
        name = self.variable_names.take(name, "a variable") if chosen else self.variable_names.fresh(name)
        renamed = replace(variable, name=name, layout=PLAIN)
        return Symbol(SymbolState(self, draft or self.open[-1], renamed, named=chosen))

    def weight(self, tensor: Tensor, name: str, *, chosen: bool = False) -> Symbol:
        symbol = self.symbol(Variable("", tensor.dtype, tensor.shape), name, chosen=chosen, draft=self.root)
        self.root.weights.append((symbol, tensor))
        return symbol

    def constant(self, value: Any, dtype: DType | None = None) -> Symbol:
        tensor = as_tensor(value, dtype)
        symbol = self.weight(tensor, self.scoped("constant"))
        state_of(symbol).constant = tensor
        return symbol

    def operand(self, value: Any, dtype: DType | None = None) -> Symbol:
        """A symbol that the open block can read. Anything else becomes a constant, of `dtype` if it is a literal."""
        if not isinstance(value, Symbol):
            if isinstance(value, list | tuple) and any(isinstance(item, Symbol) for item in value):
                raise UsageError("One variable is needed here, but this is a list of them. Pick one, or unpack it.")
            return self.constant(value, dtype if is_literal(value) else None)
        if state_of(value).graph is not self:
            raise UsageError(f'"{value.name}" belongs to another Builder.')
        if state_of(value).block not in self.open:
            raise UsageError(
                f'"{value.name}" exists only inside the block "{state_of(value).block.name}", which has ended.'
            )
        if value in self._dropped:
            raise UsageError(f'"{value.name}" was made in a call that failed, so it is not in the program.')
        return value

    def rename(self, symbol: Symbol, name: str) -> Symbol:
        """The value under `name`: the symbol itself, or a copy where it has to keep the name that it has."""
        if self.operand(symbol).name == name:
            state_of(symbol).named = True
            return symbol
        with self.atomic():
            if state_of(symbol).named or state_of(symbol).block is not self.open[-1]:
                symbol = self.copy(symbol)
            state_of(symbol).variable = replace(variable_of(symbol), name=self.variable_names.take(name, "a variable"))
            state_of(symbol).named = True
        return symbol

    def copy(self, symbol: Symbol) -> Symbol:
        if variable_of(symbol).kind == "channel":
            raise UsageError(f'The channel "{symbol.name}" has to keep its name.')
        return self.add("Identity", [symbol], outputs=[variable_of(symbol)])[0]

    def is_given(self, symbol: Symbol) -> bool:
        """Whether it is a feed or a weight, which no op writes."""
        return any(symbol is other for other in (*self.root.inputs, *(weight for weight, _ in self.root.weights)))

    def scoped(self, name: str) -> str:
        return "/".join((*self.module, checked_name(name)))

    @contextmanager
    def block(self, name: str) -> Iterator[Draft]:
        """Send ops to a new block inside the open one."""
        if len(self.open) > MAX_DEPTH:
            raise UsageError(f"Blocks are nested more than {MAX_DEPTH} deep, which is the limit.")
        self.open.append(Draft(name))
        try:
            yield self.open[-1]
        finally:
            self.open.pop()

    @contextmanager
    def atomic(self) -> Iterator[None]:
        """Leave nothing behind if the body raises, so that the line can be mended and run again."""
        mark = self.mark()
        try:
            yield
        except BaseException:
            self.roll_back(mark)
            raise

    def mark(self) -> tuple[int, ...]:
        return len(self.variable_names), len(self.op_names), len(self.open[-1].entries), len(self.root.weights)

    def roll_back(self, mark: tuple[int, ...]) -> None:
        self.variable_names.shrink(mark[0])
        self.op_names.shrink(mark[1])
        self._dropped.update(symbol for entry in self.open[-1].entries[mark[2] :] for symbol in entry.outputs)
        self._dropped.update(symbol for symbol, _ in self.root.weights[mark[3] :])
        del self.open[-1].entries[mark[2] :], self.root.weights[mark[3] :]

    def _op_name(self, op_type: str, chosen: str | None) -> str:
        if chosen is None:
            return self.op_names.fresh(self.scoped(op_type))
        return self.op_names.take(self.scoped(chosen), "an op")

    def _stamp(self, op: Op) -> Op:
        """The op, with where it came from."""
        return replace(op, module=self.module, source=calling_line())

    def _operands(self, schema: Any, inputs: Sequence[Any]) -> list[Symbol | None]:
        operands = [None if value is None or is_literal(value) else self.operand(value) for value in inputs]
        dtypes = [None if symbol is None else symbol.dtype for symbol in operands]
        for position, value in enumerate(inputs):
            if is_literal(value):
                operands[position] = self.operand(value, literal_dtype(schema, position, dtypes))
        return operands

    def _infer(self, op: Op, operands: Sequence[Symbol | None]) -> list[Variable]:
        try:
            return types_of(op, operands)
        except ValueError as error:
            given = ", ".join(f'"{s.name}" {variable_of(s)}' for s in operands if s is not None)
            raise UsageError(f"{op.type}: {error}." + (f" Inputs: {given}." if given else "")) from None


def types_of(op: Op, operands: Sequence[Symbol | None]) -> list[Variable]:
    variables = [None if symbol is None else variable_of(symbol) for symbol in operands]
    return infer(op, variables, [None if symbol is None else state_of(symbol).constant for symbol in operands])


def checked_name(name: Any) -> str:
    if not isinstance(name, str) or not name:
        raise UsageError(f"A name must be a string that is not empty, not {name!r}.")
    return name


def calling_line() -> Source | None:
    """The innermost line on the stack that is the user's."""
    frame = inspect.currentframe()
    while frame and str(frame.f_globals.get("__name__")).startswith((str(__package__), "contextlib")):
        frame = frame.f_back
    if frame is None:
        return None
    file, line = frame.f_code.co_filename, frame.f_lineno
    return Source(file, line, linecache.getline(file, line, frame.f_globals).strip())


def _names(symbols: Sequence[Symbol | None]) -> tuple[str, ...]:
    return tuple("" if symbol is None else symbol.name for symbol in symbols)
