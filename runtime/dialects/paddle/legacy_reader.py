"""A ProgramDesc, which is what `__model__` and `.pdmodel` files hold, as a Program."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from google.protobuf.message import DecodeError

from opstep.runtime.dialects.onnx.origin import source_line
from opstep.runtime.dialects.onnx.tensors import text
from opstep.runtime.dialects.paddle.assembly import assemble, check_depth, meaningful, port, signature_of
from opstep.runtime.dialects.paddle.element_types import ELEMENT_TYPES, declared_shape
from opstep.runtime.dialects.paddle.messages import message_class
from opstep.runtime.errors import ModelError
from opstep.runtime.ir.program import EMPTY, MAX_OPS, Block, Op, Program, Slots, Variable

_DOMAIN = "paddle"
_TENSOR, _ARRAY = 7, 13
_FIELDS = dict(
    enumerate(
        [
            *("int", "float", "string", "ints", "floats", "strings", "bool", "bools", "block", "long", "blocks"),
            *("longs", "doubles", "variable", "variables", "double", "scalar", "scalars"),
        ]
    )
)
"""Where an attribute of each type keeps its value."""
_WRONGLY_SHAPED = ("matrix_nms", "multiclass_nms")
"""The first is declared with a row for each box, and the second with 6 columns even where it gives a single -1."""
_FRAMEWORK = re.compile(r"(^|[/\\])paddle[/\\]|[/\\]decorator(\.py|[/\\])|^<")


def read_legacy(path: Path, weights: Path | None) -> Program:
    try:
        desc = message_class("Program").FromString(path.read_bytes())
    except DecodeError as error:
        raise ModelError(f'"{path}" is cut short or damaged, or is not a Paddle program.') from error
    if not desc.blocks:
        raise ModelError(f'"{path}" is not a Paddle program: it holds no block.')
    if sum(len(block.ops) for block in desc.blocks) > MAX_OPS:
        raise ModelError(f"The model has more than {MAX_OPS:,} ops, which is the limit.")
    reader = _Reader(desc)
    return assemble(reader.block(0, 0), reader.stored, path, weights)


class _Reader:
    def __init__(self, desc: Any) -> None:
        self._desc = desc
        self._opened: set[int] = set()
        self._count = 0
        self._read = {
            text(n) for block in desc.blocks for op in block.ops for slot in op.inputs for n in slot.variables
        }
        feeds = (op for op in desc.blocks[0].ops if op.type == "feed")
        self._fed = {text(name) for op in feeds for slot in op.outputs for name in slot.variables}
        self.stored = {
            text(variable.name): _variable(variable)
            for block in desc.blocks
            for variable in block.variables
            if variable.persistable and variable.type.kind == _TENSOR
        }

    def block(self, index: int, depth: int, outputs: tuple[str, ...] = ()) -> Block:
        check_depth(depth)
        if index in self._opened or not 0 <= index < len(self._desc.blocks):
            raise ModelError(f"An op runs block {index}, which the program lacks or another op runs already.")
        self._opened.add(index)
        desc = self._desc.blocks[index]
        variables = {text(v.name): _variable(v) for v in desc.variables if not depth or text(v.name) not in self.stored}
        ops = tuple([self._op(op, depth) for op in desc.ops])
        # Paddle has declared scalars both ways, and uses both shapes for what it did not work out.
        for name in (name for op in ops if op.slots for name in op.outputs):
            if name in variables and variables[name].shape in ((), (1,)) and name not in self._fed:
                variables[name] = replace(variables[name], shape=None)
        for name in _misdeclared(ops) & variables.keys():
            variables[name] = replace(variables[name], shape=None)
        return Block(f"block {index}", ops, (), outputs, variables, EMPTY)

    def _op(self, desc: Any, depth: int) -> Op:
        op_type = text(desc.type)
        name = f"{op_type}#{self._count}"
        self._count += 1
        inputs, outputs = _slots(desc.inputs), _slots(desc.outputs)
        attrs, blocks = {}, {}
        for attribute in desc.attributes:
            key, field = text(attribute.name), _FIELDS.get(attribute.type)
            if field is None:
                raise ModelError(f'The attribute "{key}" of the op "{name}" has no type that opstep can read.')
            value = _plain(getattr(attribute, field))
            if field == "block":
                blocks[key] = self.block(value, depth + 1, inputs.get("Condition", ())[:1])
            elif field.startswith("variable"):  # An attribute that is computed at run time.
                inputs[key] = (value,) if field == "variable" else value
            else:
                attrs[key] = value
        if op_type in ("feed", "fetch"):
            if depth or not len(inputs.get("X", ())) == len(outputs.get("Out", ())) == 1:
                raise ModelError(f'The {op_type} op "{name}" must be in the main block, with one X and one Out.')
            ends = [inputs["X"][0], outputs["Out"][0]]
            variable, holder = ends[::-1] if op_type == "feed" else ends
            return port(op_type, variable, holder, attrs.get("col"))
        if op_type == "write_to_array":
            inputs["Out"] = outputs.get("Out", ())  # It keeps the array's other items.
        signature = signature_of(_DOMAIN, op_type)
        if signature is not None:
            wanted = [parameter.slot for parameter in signature.parameters]
            outputs = self._computed(outputs, signature.outputs)
        else:
            wanted = ["Cond", "Condition", "X", "Input"]
            outputs = {} if blocks else outputs  # What the block writes is worked out later.
        ins = [(slot, variable) for slot in dict.fromkeys([*wanted, *inputs]) for variable in inputs.get(slot, ())]
        outs = [(slot, variable) for slot, variables in outputs.items() for variable in variables]
        trace, scope = attrs.get("op_callstack", ()), str(attrs.get("op_namescope", ""))
        return Op(
            name,
            op_type,
            tuple([variable for _, variable in ins]),
            tuple([variable for _, variable in outs]),
            meaningful(_DOMAIN, op_type, attrs),
            _DOMAIN,
            max(self._desc.version.number, 0),
            tuple(filter(None, scope.split("/"))),
            source_line(_traceback(trace), _FRAMEWORK) if trace and isinstance(trace, tuple) else None,
            MappingProxyType(blocks) if blocks else EMPTY,
            slots=Slots(tuple([slot for slot, _ in ins]), tuple([slot for slot, _ in outs])),
        )

    def _computed(self, outputs: dict[str, tuple[str, ...]], slots: Sequence[str]) -> dict[str, tuple[str, ...]]:
        """The kernel's slots, in its order. The others serve training, and stay only if an op reads them."""
        ordered = {slot: outputs.get(slot, ("",)) for slot in slots}
        for slot, names in outputs.items():
            if slot not in ordered and any(name in self._read and name not in self.stored for name in names):
                ordered[slot] = names
        return ordered


def _misdeclared(ops: Sequence[Op]) -> set[str]:
    """The variables whose declared shapes come from an op for which Paddle works them out wrongly."""
    names: set[str] = set()
    for op in ops:
        if op.type in _WRONGLY_SHAPED or (names and not names.isdisjoint(op.inputs)):
            names.update(op.outputs)
    return names


def _slots(slots: Iterable[Any]) -> dict[str, tuple[str, ...]]:
    return {text(slot.name): tuple(map(text, slot.variables)) for slot in slots if slot.variables}


def _traceback(entries: Iterable[Any]) -> str:
    """Paddle 2 has an entry for each line, outermost first. Paddle 1 has one for each frame, innermost first."""
    texts = [str(entry) for entry in entries]
    return "".join(reversed(texts)) if texts[0].endswith("\n") else "\n".join(texts)


def _plain(value: Any) -> Any:
    if isinstance(value, int | float):
        return value
    if isinstance(value, str | bytes):
        return text(value)
    if isinstance(value, message_class("Scalar")):
        if value.type not in (1, 2, 3):
            raise ModelError("An attribute holds a complex number, which opstep cannot read.")
        return (value.bool, value.long, value.double)[value.type - 1]
    return tuple(map(_plain, value))


def _variable(desc: Any) -> Variable:
    name, kind = text(desc.name), desc.type.kind
    if not desc.HasField("type"):
        raise ModelError(f'The variable "{name}" has no type. The file is damaged, or was written before 2018.')
    if kind not in (_TENSOR, _ARRAY):
        return Variable(name)
    holder = desc.type.tensor if kind == _TENSOR else desc.type.array
    dtype = ELEMENT_TYPES.get(holder.tensor.element_type) if holder.HasField("tensor") else None
    if kind == _ARRAY:
        return Variable(name, dtype, kind="sequence")
    shape = declared_shape(holder.tensor.sizes) if holder.HasField("tensor") else None
    return Variable(name, dtype, shape, lod_level=min(max(holder.lod_level, 0), 64))
