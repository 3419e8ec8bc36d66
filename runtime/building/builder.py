"""The Builder: a program, written one Python call at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from onnx import defs

from opstep.runtime.building import channels, control
from opstep.runtime.building.control import BOOL, Function, as_list, single
from opstep.runtime.building.graph import Graph, checked_name
from opstep.runtime.building.literals import as_dtype, as_int, as_shape, as_tensor
from opstep.runtime.building.split import split
from opstep.runtime.building.symbol import Symbol, state_of, variable_of
from opstep.runtime.dialects.onnx.schemas import schema_of
from opstep.runtime.errors import UsageError, did_you_mean, listed
from opstep.runtime.ir.program import MAX_OPS, OWN_DOMAIN, Program, Variable
from opstep.runtime.ops.user_kernels import user_kernels
from opstep.runtime.ops.validation import check_program
from opstep.runtime.values.layouts import LAYOUTS, PLAIN

_OLDEST_OPSET = 7  # Before it, arithmetic does not broadcast as NumPy does.


class Builder:
    """Writes a Program. Types are inferred as ops are added, and a mistake raises on the line that made it.

    Wherever a variable is expected, a number, a list or an array becomes a constant.
    """

    def __init__(self, opset: int = 21, *, name: str = "program") -> None:
        if not _OLDEST_OPSET <= as_int(opset, "opset") <= defs.onnx_opset_version():
            raise UsageError(f"opset must be from {_OLDEST_OPSET} to {defs.onnx_opset_version()}, not {opset}.")
        self._graph = Graph(checked_name(name), int(opset))

    def feed(
        self, name: str, dtype: Any, shape: Sequence[int | str | None] | None = None, *, layout: str = PLAIN
    ) -> Symbol:
        """An input. A size is a number, a name or None; without `shape`, any rank will do.

        `layout` is the order in which the feed op stores it: "NCHW", "NHWC" or "NC4HW4". Callers always give NCHW.
        """
        graph = self._at_top("feed")
        variable = _laid_out(Variable(checked_name(name), as_dtype(dtype), as_shape(shape)), layout)
        symbol = graph.symbol(variable, name, chosen=True)
        state_of(symbol).variable = variable
        graph.root.inputs.append(symbol)
        return symbol

    def parameter(self, name: str, value: Any, dtype: Any = None) -> Symbol:
        """A named weight that holds a copy of `value`. Python floats become float32."""
        tensor = as_tensor(value, None if dtype is None else as_dtype(dtype))
        return self._graph.weight(tensor, self._graph.scoped(name), chosen=True)

    def constant(self, value: Any, dtype: Any = None) -> Symbol:
        """A weight without a name of its own, whose value the inference of shapes may use."""
        return self._graph.constant(value, None if dtype is None else as_dtype(dtype))

    def op(
        self,
        op_type: str,
        /,
        *inputs: Any,
        name: str | None = None,
        outputs: int | None = None,
        domain: str = "",
        **attrs: Any,
    ) -> Any:
        """Add any op, with its attributes by keyword and None for an omitted input.

        Returns its output, or a tuple if it has several. Give their number as `outputs` to get optional ones too.
        An attribute that is a graph is given as a function, which takes the graph's inputs and returns its outputs.
        """
        graph = self._graph
        domain = "" if isinstance(domain, str) and domain in ("", "ai.onnx") else checked_name(domain)
        version = _version(checked_name(op_type), domain, graph.opset)
        with graph.atomic():
            if not domain and op_type in control.CONTROL_OPS:
                return _unpacked(control.CONTROL_OPS[op_type](graph, inputs, attrs, name))
            if not domain and op_type == "Constant":
                constant = _constant(graph, inputs, attrs)
                return constant if name is None else constant.named(name)
            if outputs is None:
                outputs = _usual_outputs(schema_of(domain, op_type, version), inputs, attrs)
            if not 1 <= as_int(outputs, "outputs") <= MAX_OPS:
                raise UsageError(f"outputs must be from 1 to {MAX_OPS:,}, not {outputs}.")
            return _unpacked(graph.add(op_type, inputs, attrs, int(outputs), name=name, domain=domain, version=version))

    def split(
        self,
        x: Any,
        num: int | None = None,
        sections: Sequence[int] | None = None,
        axis: int = 0,
        *,
        name: str | None = None,
    ) -> tuple[Symbol, ...]:
        """Cut an axis into `num` equal parts, or into `sections`, of which one may be -1 to take the rest."""
        with self._graph.atomic():
            return tuple(split(self._graph, self._graph.operand(x), num, sections, as_int(axis, "axis"), name))

    def cond(
        self, condition: Any, then: Function, otherwise: Function | None = None, *, name: str | None = None
    ) -> Any:
        """An If op. Each function takes nothing, adds the ops of its branch and returns the branch's values."""
        otherwise = (lambda: None) if otherwise is None else otherwise
        return self.op("If", condition, then_branch=then, else_branch=otherwise, name=name)

    def while_loop(
        self,
        condition: Function,
        body: Function,
        initial: Any = (),
        *,
        max_iterations: Any = None,
        name: str | None = None,
    ) -> Any:
        """A Loop op: `while condition(*values): values = body(*values)`. Returns the last values.

        `initial` is one value, or a list of them.
        """
        graph = self._graph
        if not callable(condition) or not callable(body):
            raise UsageError("while_loop takes two functions of the loop's values, and then the initial values.")

        def iterate(iteration: Symbol, going: Symbol, *values: Symbol) -> list[Symbol]:
            results = as_list(body(*values))
            if len(results) != len(values):
                raise UsageError(f"The body takes {len(values)} values and must return as many, got {len(results)}.")
            results = [graph.operand(result, value.dtype) for result, value in zip(results, values, strict=True)]
            with self.name_scope("again"):
                return [single(graph, condition(*results), BOOL, "The condition"), *results]

        with graph.atomic():
            values = [graph.operand(value) for value in as_list(initial)]
            last = control.add_loop(graph, [max_iterations, condition(*values), *values], {"body": iterate}, name)
        return tuple(last) if isinstance(initial, tuple | list) else _unpacked(last)

    def channel(self, element: Any, capacity: int = 0, *, name: str | None = None) -> Symbol:
        """A channel that buffers `capacity` elements. With none, a send and a receive must meet.

        `element` is a dtype, for a tensor of any shape; a dtype with a shape, such as `("float32", [None, 3])`; a
        tuple of elements; or a channel or other variable, whose type it then takes.
        """
        return channels.create(self._graph, element, capacity, name)

    def send(self, channel: Symbol, value: Any, *, name: str | None = None) -> None:
        """Put a value on a channel, waiting for room or for a receiver. Give a tuple as a Python tuple."""
        with self._graph.atomic():
            channels.send(self._graph, channel, value, name)

    def recv(self, channel: Symbol, *, name: str | None = None) -> channels.Received:
        """Wait for a value. Returns it and `ok`, which is false, beside zeros, once the channel is closed and empty."""
        return channels.receive(self._graph, channel, name)

    def close(self, channel: Symbol, *, name: str | None = None) -> None:
        """End a channel's sends. What it buffers can still be received."""
        channels.close(self._graph, channel, name)

    def select(
        self, cases: Sequence[tuple[Any, ...]], *, default: bool = False, name: str | None = None
    ) -> tuple[Symbol, list[channels.Received | None]]:
        """Wait until one of the cases can go ahead: `("recv", channel)` or `("send", channel, value)`.

        Returns the index of that case, and a list with `(value, ok)` for each receive and None for each send.
        With `default` it does not wait, and the index is `len(cases)` if no case is ready.
        """
        with self._graph.atomic():
            return channels.select(self._graph, cases, default, name)

    @contextmanager
    def go(self, *, name: str | None = None) -> Iterator[None]:
        """The ops that are added inside the `with` run as a task of their own."""
        with self._graph.atomic():
            with self._graph.block("body") as body:
                yield
            self._graph.add("go", [], outputs=[], name=name, domain=OWN_DOMAIN, blocks={"body": body})

    @contextmanager
    def name_scope(self, name: str) -> Iterator[None]:
        """Put ops and parameters in a module: their names start with "NAME/", and the graph folds them."""
        outer = self._graph.module
        self._graph.module = (*outer, *filter(None, checked_name(name).split("/")))
        try:
            yield
        finally:
            self._graph.module = outer

    def fetch(self, value: Any, name: str | None = None, *, layout: str | None = None) -> Symbol:
        """Make a value an output, under `name` or the name that it has.

        `layout` is the order in which it is stored until the fetch op converts it. Callers always get NCHW.
        """
        graph = self._at_top("fetch")
        with graph.atomic():
            symbol = graph.operand(value)
            name = symbol.name if name is None else checked_name(name)
            if any(name == other.name for other in graph.root.outputs):
                raise UsageError(f'"{name}" is fetched already.')
            if variable_of(symbol).kind == "channel":
                raise UsageError(f'"{symbol.name}" is a channel, which cannot be fetched. Fetch what recv gives.')
            stored = None if layout is None else _laid_out(variable_of(symbol), layout)
            if stored is not None and stored != variable_of(symbol) and graph.is_given(symbol):
                if name == symbol.name and state_of(symbol).named:
                    raise UsageError(f'"{name}" is an input or a weight. To change its layout, give it another name.')
                symbol = graph.copy(symbol)
            symbol = graph.rename(symbol, name)
            if stored is not None:
                state_of(symbol).variable = replace(stored, name=name)
        graph.root.outputs.append(symbol)
        return symbol

    def build(self) -> Program:
        """The program so far. The builder can go on, and what it adds does not change this program."""
        root = self._at_top("build").root
        feeds, fetches = (tuple(variable_of(symbol) for symbol in side) for side in (root.inputs, root.outputs))
        program = Program(root.name, root.finish(), feeds, fetches)
        return replace(program, notes=tuple(check_program(program)))

    def __repr__(self) -> str:
        root = self._graph.root
        return f'<Builder of "{root.name}": {len(root.entries):,} ops at opset {self._graph.opset}>'

    def _at_top(self, call: str) -> Graph:
        if len(self._graph.open) > 1:
            raise UsageError(f'{call} belongs to the main block, but is called inside "{self._graph.open[-1].name}".')
        return self._graph


def _unpacked(symbols: Sequence[Symbol]) -> Any:
    if len(symbols) > 1:
        return tuple(symbols)
    return symbols[0] if symbols else None


def _laid_out(variable: Variable, layout: str) -> Variable:
    if not isinstance(layout, str) or layout not in LAYOUTS:
        raise UsageError(f"layout must be one of {listed(LAYOUTS)}, not {layout!r}.")
    if layout != PLAIN and (variable.kind != "tensor" or (variable.shape is not None and len(variable.shape) != 4)):
        raise UsageError(f'The layout {layout} needs rank 4, but "{variable.name}" is {variable}.')
    return replace(variable, layout=layout)


def _version(op_type: str, domain: str, opset: int) -> int:
    """The opset of the op's domain. Refuses an op that the standard domain lacks, unless a kernel supplies it."""
    schema = schema_of(domain, op_type, opset)
    if (schema is not None and not schema.deprecated) or (domain, op_type) in user_kernels():
        if not domain:
            return opset
        return 1 if schema is None else int(schema.since_version)
    history = [schema for schema in defs.get_all_schemas_with_history() if schema.domain == domain]
    versions = [schema.since_version for schema in history if schema.name == op_type and not schema.deprecated]
    if domain:
        return int(max(versions, default=1))
    if versions:
        nearest = min(versions, key=lambda version: abs(version - opset))
        raise UsageError(f"Opset {opset} has no {op_type}. Use Builder(opset={max(nearest, _OLDEST_OPSET)}).")
    raise UsageError(f'ONNX has no op "{op_type}".{did_you_mean(op_type, (schema.name for schema in history))}')


def _usual_outputs(schema: Any, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> int:
    if schema is None or schema.name != "Split":
        return 1 if schema is None else max(int(schema.min_output), 1)
    sizes = inputs[1] if len(inputs) > 1 else attrs.get("split")
    shape = (len(sizes),) if isinstance(sizes, list | tuple) else getattr(sizes, "shape", None)
    count = attrs.get("num_outputs", shape[0] if shape else None)
    if not isinstance(count, int):
        raise UsageError("Split needs to know how many parts there are. Give outputs=, or use the split method.")
    return count


def _constant(graph: Graph, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Symbol:
    dtypes = {"value": None, "value_float": "float32", "value_int": "int64", "value_string": "string"}
    kinds = [key.removesuffix("s") for key in attrs]
    if inputs or len(kinds) != 1 or kinds[0] not in dtypes:
        raise UsageError("Constant takes no input and one attribute, such as value.")
    dtype = dtypes[kinds[0]]
    return graph.constant(next(iter(attrs.values())), None if dtype is None else as_dtype(dtype))
