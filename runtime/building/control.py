"""The ops that hold blocks. A Python function is called once, with symbols, to write each block."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opstep.runtime.building.graph import Draft, Graph
from opstep.runtime.building.inference import either
from opstep.runtime.building.symbol import Symbol, state_of, variable_of
from opstep.runtime.errors import UsageError
from opstep.runtime.ir.program import Variable
from opstep.runtime.values.dtypes import DType
from opstep.runtime.values.layouts import PLAIN

Function = Callable[..., Any]

BOOL = Variable("", np.dtype(bool), ())
INT64 = Variable("", np.dtype(np.int64), ())


def as_list(results: Any) -> list[Any]:
    """What a function returned: nothing, one value, or a tuple or list of them."""
    return [] if results is None else list(results) if isinstance(results, tuple | list) else [results]


def trace(
    graph: Graph, role: str, function: Any, inputs: Sequence[Variable] = (), dtypes: Sequence[DType | None] = ()
) -> Draft:
    """The block that `function` writes. Literals that it returns take `dtypes`, as far as those go."""
    if not callable(function):
        raise UsageError(f'"{role}" must be a function that adds the ops of the block, not {function!r}.')
    with graph.block(role) as draft:
        draft.inputs = [graph.symbol(variable, graph.scoped(variable.name)) for variable in inputs]
        for index, result in enumerate(as_list(function(*draft.inputs))):
            give_back(graph, graph.operand(result, dtypes[index] if index < len(dtypes) else None))
    return draft


def give_back(graph: Graph, symbol: Symbol) -> None:
    """Make a value the open block's next output. ONNX wants each to be a separate variable of that block."""
    draft = graph.open[-1]
    shared = state_of(symbol).block is not draft or any(symbol is other for other in draft.outputs)
    draft.outputs.append(graph.copy(symbol) if shared and variable_of(symbol).kind != "channel" else symbol)


def single(graph: Graph, value: Any, kind: Variable, what: str) -> Symbol:
    symbol = graph.operand(value, kind.dtype)
    wrong_dtype = variable_of(symbol).kind != "tensor" or (symbol.dtype is not None and symbol.dtype != kind.dtype)
    if wrong_dtype or any(isinstance(size, int) and size != 1 for size in symbol.shape or ()):
        raise UsageError(f'{what} must be a single {kind.dtype}, but "{symbol.name}" is {variable_of(symbol)}.')
    return symbol


def common_types(drafts: Sequence[Draft]) -> list[Variable]:
    """The outputs of an op that runs one of these blocks."""
    first, *others = drafts
    types = [variable_of(symbol) for symbol in first.outputs]
    for other in others:
        names = f'"{first.name}" and "{other.name}"'
        if len(other.outputs) != len(types):
            raise UsageError(f"{names} must return as many values, got {len(types)} and {len(other.outputs)}.")
        try:
            types = [either(known, variable_of(symbol)) for known, symbol in zip(types, other.outputs, strict=True)]
        except ValueError as error:
            raise UsageError(f"{names} must return values of the same types, got {error}.") from None
    return types


def add_if(graph: Graph, inputs: Sequence[Any], attrs: Mapping[str, Any], name: str | None) -> list[Symbol]:
    if len(inputs) != 1:
        raise UsageError(f"If has one input, the condition, but got {len(inputs)}.")
    condition = single(graph, inputs[0], BOOL, "The condition")
    then = trace(graph, "then_branch", attrs.get("then_branch"))
    otherwise = trace(graph, "else_branch", attrs.get("else_branch"), (), [symbol.dtype for symbol in then.outputs])
    blocks = {"then_branch": then, "else_branch": otherwise}
    return graph.add("If", [condition], _plain(attrs), common_types([then, otherwise]), name=name, blocks=blocks)


def add_loop(graph: Graph, inputs: Sequence[Any], attrs: Mapping[str, Any], name: str | None) -> list[Symbol]:
    trips, going = [*inputs, None, None][:2]
    trips = None if trips is None else single(graph, trips, INT64, "The number of iterations")
    going = None if going is None else single(graph, going, BOOL, "The condition")
    carried = [graph.operand(value) for value in inputs[2:]]
    flag = replace(BOOL if going is None else variable_of(going), name="going")
    given = [replace(INT64, name="iteration")]
    body, states = _trace_loop(graph, attrs.get("body"), given, [flag, *_states(carried)], [])
    gathered = [_stacked(variable_of(symbol), 0, None) for symbol in body.outputs[len(states) :]]
    return graph.add(
        "Loop", [trips, going, *carried], _plain(attrs), states[1:] + gathered, name=name, blocks={"body": body}
    )


def add_scan(graph: Graph, inputs: Sequence[Any], attrs: Mapping[str, Any], name: str | None) -> list[Symbol]:
    operands, count = [graph.operand(value) for value in inputs], attrs.get("num_scan_inputs")
    if not isinstance(count, int) or not 0 < count <= len(operands) or graph.opset < 9:
        raise UsageError(f"Scan needs opset 9, and num_scan_inputs between 1 and {len(operands)}, got {count!r}.")
    slices, length = [], None
    for x, axis in zip(operands[-count:], _axes(attrs, "scan_input_axes", count), strict=True):
        sizes = list(x.shape or ())
        if x.shape is not None:
            if not -len(sizes) <= axis < len(sizes):
                raise UsageError(f'"{x.name}" is {variable_of(x)}, so it has no axis {axis} to scan.')
            length = sizes.pop(axis)
        slices.append(Variable("slice", x.dtype, None if x.shape is None else tuple(sizes)))
    body, states = _trace_loop(graph, attrs.get("body"), [], _states(operands[:-count]), slices)
    rows = body.outputs[len(states) :]
    axes = _axes(attrs, "scan_output_axes", len(rows))
    gathered = [_stacked(variable_of(row), axis, length) for row, axis in zip(rows, axes, strict=True)]
    return graph.add("Scan", operands, _plain(attrs), states + gathered, name=name, blocks={"body": body})


def add_map(graph: Graph, inputs: Sequence[Any], attrs: Mapping[str, Any], name: str | None) -> list[Symbol]:
    operands = [graph.operand(value) for value in inputs]
    if not operands or variable_of(operands[0]).kind != "sequence":
        raise UsageError("The first input of SequenceMap must be a sequence.")
    body = trace(graph, "body", attrs.get("body"), [Variable("item", x.dtype, x.shape) for x in operands])
    types = [replace(variable_of(symbol), kind="sequence") for symbol in body.outputs]
    return graph.add("SequenceMap", operands, _plain(attrs), types, name=name, blocks={"body": body})


CONTROL_OPS = {"If": add_if, "Loop": add_loop, "Scan": add_scan, "SequenceMap": add_map}


def _trace_loop(
    graph: Graph, function: Any, before: list[Variable], states: list[Variable], after: list[Variable]
) -> tuple[Draft, list[Variable]]:
    """A body whose first outputs are its next `states`. If it changes a size, it is written again with that open."""
    mark = graph.mark()
    while True:
        body = trace(graph, "body", function, before + states + after, [state.dtype for state in states])
        if len(body.outputs) < len(states):
            raise UsageError(f"The body must return at least {len(states)} values, got {len(body.outputs)}.")
        try:
            wider = [either(state, variable_of(symbol)) for state, symbol in zip(states, body.outputs, strict=False)]
        except ValueError as error:
            raise UsageError(f"What a loop carries must keep its type, but the body takes and gives {error}.") from None
        if list(map(str, wider)) == list(map(str, states)):
            return body, states
        states = [replace(variable, name=state.name) for variable, state in zip(wider, states, strict=True)]
        graph.roll_back(mark)


def _states(symbols: Sequence[Symbol]) -> list[Variable]:
    names = [f"{symbol.name.rpartition('/')[2]}@loop" if state_of(symbol).named else "carried" for symbol in symbols]
    return [replace(variable_of(symbol), name=name, layout=PLAIN) for symbol, name in zip(symbols, names, strict=True)]


def _stacked(row: Variable, axis: int, length: int | str | None) -> Variable:
    if row.shape is None:
        return row
    axis %= len(row.shape) + 1
    return replace(row, shape=(*row.shape[:axis], length, *row.shape[axis:]))


def _axes(attrs: Mapping[str, Any], key: str, count: int) -> Sequence[int]:
    axes: Sequence[int] = attrs.get(key, [0] * count)
    if len(axes) != count:
        raise UsageError(f"{key} must have {count} entries, got {len(axes)}.")
    return axes


def _plain(attrs: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attrs.items() if not callable(value)}
