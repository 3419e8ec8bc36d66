"""What the rest of opstep may ask of a model format.

A format is a folder under `runtime/dialects`, whose module `dialect` holds a `Dialect` named `DIALECT`. All of those
modules are imported when the first model is loaded, so they leave slow imports, such as their kernels, until needed.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from opstep.runtime.ir.program import OWN_DOMAIN, Block, Op, Program, Slots
from opstep.runtime.ops.calling import Caller, Occurrence, Result, call_kernel
from opstep.runtime.ops.control import Call, Control
from opstep.runtime.ops.registry import Kernel
from opstep.runtime.ops.user_kernels import kernel_decorator
from opstep.runtime.values.dtypes import DType
from opstep.runtime.values.tensor import Value

Runner: TypeAlias = Callable[[Op, Kernel | None, Sequence[Value], Occurrence], Result]
"""A backend's `run`, or something that stands in for it."""


class Dialect:
    """One model format. Every method has a neutral default, so a format overrides only what it has."""

    is_default = False
    """The default dialect is asked last, and gets the ops and files that no other one takes."""
    model_files = ""
    """How a message names the format's model files, such as ".onnx file". A format without files leaves it empty."""
    overwrites = False
    """Whether the format's ops write to a variable again as a matter of course."""
    is_onnx = False
    """Whether the ops have ONNX's meaning, so that ONNX Runtime may be given them."""
    circumstances: frozenset[str] = frozenset()
    """The attributes that say where an op ran, and not what it computes. Ops that differ only there are the same."""
    fallback = ""
    """The name of the runtime that `run_without_kernel` turns to, if there is one."""
    bad_weight_advice = "Check the checkpoint, and whatever converted it to this file."
    """Where to look for the cause of a weight that is not finite."""

    # Finding and reading a model.

    def models_in(self, folder: Path) -> list[Path]:
        """The models of this format that a folder holds."""
        return []

    def file_for(self, path: Path) -> Path | None:
        """The file meant by a path that does not exist, or by a folder that holds no model."""
        return None

    def read(self, source: object) -> Program | None:
        """The program in a file, given as a `Path`, or in an object. None means that the source is not this format."""
        return None

    def read_with_feed(self, source: object, feed: Any) -> tuple[Program, Any] | None:
        """As `read`, for a source that has to run on inputs to become a program. Returns the program's feed too."""
        return None

    def write(self, block: Block) -> Any:
        """A model of this format whose graph is `block`."""
        raise NotImplementedError("opstep cannot write this format")

    def check_saved(self, op: Op) -> None:
        """Raise a ModelError for an op that a saved file may not name. A file is untrusted."""

    # What an op means.

    def owns(self, op: Op) -> bool:
        """Whether the op is of this format. An op without a domain always belongs to the default dialect."""
        return False

    def kernel(self, op: Op) -> Kernel | None:
        """opstep's own kernel for the op. The executor asks at every step, so a slow lookup needs a cache."""
        return None

    def control(self, op: Op) -> Control | None:
        """How the op runs its blocks, if it is a branch or a loop."""
        return None

    def roles(self, op: Op) -> Slots:
        """What each input and output is for, such as "indices" or "Filter". One that has no name gets ""."""
        return op.slots or Slots(("",) * len(op.inputs), ("",) * len(op.outputs))

    def float32_inputs(self, op: Op) -> frozenset[int]:
        """The positions of the inputs that are float32 whatever the data's type, such as the scales of a resize."""
        return frozenset()

    def has_definition(self, op: Op) -> bool:
        """Whether the format defines the op in terms of other ops."""
        return False

    def expand(self, op: Op, inputs: Sequence[Value]) -> Block | None:
        """For an op that `has_definition`: that definition, if there is one for these inputs."""
        return None

    # Running an op.

    def run(
        self, runner: Runner, op: Op, kernel: Kernel | None, inputs: Sequence[Value], occurrence: Occurrence
    ) -> Result:
        """Hand the op to a backend. A format may arrange the inputs first, and amend the outputs afterwards."""
        return runner(op, kernel, inputs, occurrence)

    def caller(self, op: Op, kernel: Kernel, dtypes: tuple[DType | None, ...]) -> Caller:
        """How a backend calls one of the format's kernels on arrays of these dtypes. Raises for the wrong dtypes.

        A backend may use the answer again for any op with the same kernel, opset and dtypes.
        """
        return call_kernel

    def run_without_kernel(self, op: Op, inputs: Sequence[Value]) -> Result:
        """Run an op that has neither a kernel nor a definition, on the host."""
        raise NotImplementedError(
            f"opstep has no kernel for {op.domain}.{op.type}. Write one with `{kernel_decorator(op)}`"
        )


_OWN = Dialect()
"""For opstep's own ops, such as feed and fetch, which the executor carries out itself."""


@functools.cache
def dialects() -> tuple[Dialect, ...]:
    """Every format, in the order of the folders' names, but with the default one last."""
    package = importlib.import_module("opstep.runtime.dialects")
    folders = [module.name for module in pkgutil.iter_modules(package.__path__) if module.ispkg]
    found = [importlib.import_module(f"{package.__name__}.{folder}.dialect").DIALECT for folder in folders]
    return tuple(sorted(found, key=lambda dialect: dialect.is_default))


def dialect_of(op: Op) -> Dialect:
    if not op.domain:
        return dialects()[-1]
    if op.domain == OWN_DOMAIN:
        return _OWN
    for dialect in dialects():
        if dialect.owns(op):
            return dialect
    return dialects()[-1]


def kernel_of(op: Op) -> Kernel | None:
    """opstep's own kernel for the op. A kernel that a user has registered is not looked at."""
    return dialect_of(op).kernel(op)


def control_of(op: Op) -> Control | None:
    """How the op runs its blocks, if it is a branch, a loop or a call of one of the model's functions."""
    if "function" in op.blocks:
        return Call(op.blocks["function"])
    return dialect_of(op).control(op)


def roles_of(op: Op) -> Slots:
    """What each input and output is for, such as "indices" or "Filter". One that has no name gets ""."""
    return dialect_of(op).roles(op)


def writable_as_onnx(op: Op) -> bool:
    """Whether the op, with every op in its blocks, can be written to an ONNX model."""
    inner = (inner for block in op.blocks.values() for inner in block.ops)
    return dialect_of(op).is_onnx and all(map(writable_as_onnx, inner))
