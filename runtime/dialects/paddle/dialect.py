"""Paddle as a dialect. Its readers and kernels are imported only when a model needs them."""

import functools
import importlib
from collections.abc import Sequence
from pathlib import Path

from opstep.runtime.dialects.paddle import files
from opstep.runtime.dialects.paddle.control import CONTROLS
from opstep.runtime.dialects.paddle.slots import run_by_slots
from opstep.runtime.dialects.widening import call_widened
from opstep.runtime.ir.program import Op, Program
from opstep.runtime.ops.calling import Caller, Occurrence, Result, call_kernel
from opstep.runtime.ops.control import Control
from opstep.runtime.ops.dialect import Dialect, Runner
from opstep.runtime.ops.registry import Kernel, built_in
from opstep.runtime.values.dtypes import FLOATS, NARROW_FLOATS, DType
from opstep.runtime.values.tensor import Value


class Paddle(Dialect):
    model_files = "Paddle __model__, .pdmodel or .json file"
    overwrites = True

    def models_in(self, folder: Path) -> list[Path]:
        return files.programs_in(folder)

    def file_for(self, path: Path) -> Path | None:
        if path.is_dir():
            return files.with_prefix(path.absolute()) or files.checkpoint_in(path)
        return files.with_prefix(path)

    def read(self, source: object) -> Program | None:
        found = files.paddle_files(source) if isinstance(source, Path) else None
        if found is None:
            return None
        from opstep.runtime.dialects.paddle.legacy_reader import read_legacy
        from opstep.runtime.dialects.paddle.pir_reader import read_pir

        program, weights = found
        content = files.content_of(program)
        if content == "json" or (content is None and program.suffix == ".json"):
            return read_pir(program, weights)
        return read_legacy(program, weights)

    def owns(self, op: Op) -> bool:
        # A plug-in's ops may have any domain, so the domain does not tell.
        return op.slots is not None

    def kernel(self, op: Op) -> Kernel | None:
        return _kernel(op.domain, op.type, op.version)

    def control(self, op: Op) -> Control | None:
        return CONTROLS.get((op.domain, op.type))

    def run(
        self, runner: Runner, op: Op, kernel: Kernel | None, inputs: Sequence[Value], occurrence: Occurrence
    ) -> Result:
        if kernel is None:
            return self.run_without_kernel(op, inputs)
        return run_by_slots(runner, op, kernel, inputs, occurrence)

    def caller(self, op: Op, kernel: Kernel, dtypes: tuple[DType | None, ...]) -> Caller:
        if kernel.raw or NARROW_FLOATS.isdisjoint(dtypes):
            return call_kernel
        first = next(dtype for dtype in dtypes if dtype in FLOATS)
        return functools.partial(call_widened, (first if first in NARROW_FLOATS else None,))


DIALECT = Paddle()


@functools.cache
def _kernel(domain: str, op_type: str, version: int) -> Kernel | None:
    importlib.import_module("opstep.runtime.dialects.paddle.kernels")
    return built_in(domain, op_type, version)
