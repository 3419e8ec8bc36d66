"""The handle on a variable that a builder gives out, with Python's operators."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from opstep.runtime.errors import UsageError
from opstep.runtime.ir.program import Variable
from opstep.runtime.values.dtypes import DType
from opstep.runtime.values.tensor import Tensor


class _Graph(Protocol):
    """What a symbol asks of the graph that it belongs to."""

    def op(self, op_type: str, /, *inputs: Any) -> Symbol: ...

    def rename(self, symbol: Symbol, name: str) -> Symbol: ...

    def scoped(self, name: str) -> str: ...


class _Block(Protocol):
    name: str


@dataclass(eq=False)
class SymbolState:
    """What the builder knows about a symbol. It is kept apart, so that a user sees only the symbol's own members."""

    graph: _Graph
    block: _Block
    variable: Variable
    constant: Tensor | None = None
    named: bool = False
    """Whether the name is settled, as one that the user chose is."""


def _binary(op_type: str, *, reflected: bool = False) -> Callable[[Symbol, Any], Symbol]:
    def method(self: Symbol, other: Any) -> Symbol:
        if other is None:
            raise UsageError(f"{self!r} cannot be combined with None.")
        return self._state.graph.op(op_type, *((other, self) if reflected else (self, other)))

    return method


def _unary(op_type: str) -> Callable[[Symbol], Symbol]:
    return lambda self: self._state.graph.op(op_type, self)


class Symbol:
    """A variable of a program that is being built. It has a type, but no value until the program runs."""

    __array_ufunc__ = None  # So that `array * symbol` reaches `__rmul__`.

    def __init__(self, state: SymbolState) -> None:
        self._state = state

    @property
    def name(self) -> str:
        return self._state.variable.name

    @property
    def dtype(self) -> DType | None:
        return self._state.variable.dtype

    @property
    def shape(self) -> tuple[int | str | None, ...] | None:
        """A size that is known only at run time is a symbol or None. So is the whole shape, if its rank is."""
        return self._state.variable.shape

    def named(self, name: str) -> Symbol:
        """This value under a name of your choice, to watch it, edit it or differentiate by it."""
        return self._state.graph.rename(self, self._state.graph.scoped(name))

    __add__, __radd__ = _binary("Add"), _binary("Add", reflected=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", reflected=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", reflected=True)
    __mod__, __rmod__ = _binary("Mod"), _binary("Mod", reflected=True)
    __pow__, __rpow__ = _binary("Pow"), _binary("Pow", reflected=True)
    __matmul__, __rmatmul__ = _binary("MatMul"), _binary("MatMul", reflected=True)
    __and__, __rand__ = _binary("And"), _binary("And", reflected=True)
    __or__, __ror__ = _binary("Or"), _binary("Or", reflected=True)
    __xor__, __rxor__ = _binary("Xor"), _binary("Xor", reflected=True)
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __neg__, __abs__, __invert__ = _unary("Neg"), _unary("Abs"), _unary("Not")
    __eq__ = _binary("Equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __ne__(self, other: object) -> Symbol:  # type: ignore[override]
        return ~(self == other)

    def __bool__(self) -> bool:
        raise UsageError(
            f'"{self.name}" has no value until the program runs, so Python cannot test it. '
            "Use cond or while_loop, and & | ~ in place of and, or, not."
        )

    def __repr__(self) -> str:
        return f'<Symbol "{self.name}" {self._state.variable}>'


def state_of(symbol: Symbol) -> SymbolState:
    return symbol._state


def variable_of(symbol: Symbol) -> Variable:
    return symbol._state.variable
