"""ONNX as a dialect. It is the default one, since an ONNX model may use any domain."""

import functools
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from opstep.runtime.dialects.onnx import control, fallback, functions, reader, writer
from opstep.runtime.dialects.onnx.long_sequences import SHORTCUTS, run_shortcut
from opstep.runtime.dialects.onnx.schemas import schema_of
from opstep.runtime.dialects.onnx.signatures import check_dtypes
from opstep.runtime.dialects.widening import call_widened
from opstep.runtime.ir.program import Block, Op, Program, Slots
from opstep.runtime.ops.calling import Caller, Occurrence, Result, call_kernel
from opstep.runtime.ops.control import Control
from opstep.runtime.ops.dialect import Dialect, Runner
from opstep.runtime.ops.registry import Kernel, built_in
from opstep.runtime.values.dtypes import DType
from opstep.runtime.values.tensor import Value


class Onnx(Dialect):
    is_default = True
    is_onnx = True
    model_files = ".onnx file"
    fallback = "ONNX Runtime"

    def models_in(self, folder: Path) -> list[Path]:
        return sorted(folder.glob("*.onnx")) or sorted(folder.glob("onnx/*.onnx"))

    def read(self, source: object) -> Program | None:
        return reader.read_onnx(source) if isinstance(source, Path | onnx.ModelProto) else None

    def write(self, block: Block) -> onnx.ModelProto:
        return writer.write_model(block)

    def kernel(self, op: Op) -> Kernel | None:
        kernel = _kernel(op.domain, op.type, op.version)
        return kernel if kernel is None or kernel.covers is None or kernel.covers(op) else None

    def control(self, op: Op) -> Control | None:
        return control.control_for(op)

    def roles(self, op: Op) -> Slots:
        schema = schema_of(op.domain, op.type, op.version)
        if schema is None:
            return super().roles(op)
        return Slots(_names(schema.inputs, len(op.inputs)), _names(schema.outputs, len(op.outputs)))

    def float32_inputs(self, op: Op) -> frozenset[int]:
        return _float32_inputs(op.domain, op.type, op.version)

    def has_definition(self, op: Op) -> bool:
        return functions.has_definition(op.domain, op.type, op.version)

    def expand(self, op: Op, inputs: Sequence[Value]) -> Block | None:
        return reader.read_definition(op, functions.signature(inputs))

    def run(
        self, runner: Runner, op: Op, kernel: Kernel | None, inputs: Sequence[Value], occurrence: Occurrence
    ) -> Result:
        if op.type in SHORTCUTS and (result := run_shortcut(runner, op, kernel, inputs, occurrence)):
            return result
        return runner(op, kernel, inputs, occurrence)

    def caller(self, op: Op, kernel: Kernel, dtypes: tuple[DType | None, ...]) -> Caller:
        roundings = check_dtypes(op.domain, op.type, op.version, dtypes)
        return call_kernel if roundings is None or kernel.raw else functools.partial(call_widened, roundings)

    def run_without_kernel(self, op: Op, inputs: Sequence[Value]) -> Result:
        return fallback.run_without_kernel(op, inputs)


DIALECT = Onnx()


@functools.cache
def _kernel(domain: str, op_type: str, version: int) -> Kernel | None:
    importlib.import_module("opstep.runtime.dialects.onnx.kernels")
    found = built_in(domain, op_type, version)
    # An ONNX model may name the domain of another format, whose kernels only that format can call.
    return None if found is None or found.signature is not None else found


def _names(formals: Sequence[Any], count: int) -> tuple[str, ...]:
    """A lone operand needs no name, and neither do the operands of a list."""
    single = [formal.name for formal in formals if formal.option.name != "Variadic"] if count > 1 else []
    return (*single, *[""] * count)[:count]


@functools.lru_cache(maxsize=4096)
def _float32_inputs(domain: str, op_type: str, version: int) -> frozenset[int]:
    schema = schema_of(domain, op_type, version)
    formals = () if schema is None else schema.inputs
    return frozenset(position for position, formal in enumerate(formals) if formal.type_str == "tensor(float)")
