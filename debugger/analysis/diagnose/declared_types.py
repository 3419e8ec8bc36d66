"""Ops whose results have another dtype than the model declares, as a careless conversion to float16 leaves them."""

from collections.abc import Sequence
from dataclasses import replace

from opstep.analysis.diagnose.health import Health
from opstep.analysis.findings import Finding, Severity
from opstep.analysis.report import counted
from opstep.recording.record import Record, is_port
from opstep.runtime.execution.state import Step
from opstep.runtime.ir.program import Block
from opstep.runtime.ops.dialect import writable_as_onnx
from opstep.runtime.values.dtypes import FLOATS, DType, dtype_name
from opstep.runtime.values.ref import Ref

_LISTED = 5
"""A converter that gets one cast wrong gets all of its kind wrong, and a few of them show that."""


class DeclaredTypes:
    """Is shown each step in turn. It notes the op at which a contradiction starts, and not those that pass it on."""

    def __init__(self, main: Block) -> None:
        self._main = main
        self._blocks: dict[str, Block] = {}
        """By name, for the ops of each inner block that has been entered."""
        self._entered: set[Block] = set()
        self._contradicting: set[int] = set()
        """The keys of the values that have another dtype than declared."""
        self._starts: dict[str, Finding] = {}

    def visit(self, record: Record, healths: Sequence[Health | None]) -> None:
        step = record.step
        if step.entered is not None:
            self._enter(step.entered)
            return
        variables = self._blocks.get(step.op.name, self._main).variables
        for ref in step.outputs:
            variable = variables.get(ref.name)
            if variable is None or variable.dtype is None or ref.dtype is None or ref.dtype is variable.dtype:
                continue
            if ref.dtype != variable.dtype and _is_contradiction(step, ref.dtype, variable.dtype):
                self._note(step, ref, variable.dtype)

    def findings(self) -> list[Finding]:
        found = list(self._starts.values())
        if rest := found[_LISTED:]:
            text = f"The same holds for {counted(len(rest), 'more op')}, from {rest[0].op} on."
            path = tuple(finding.op for finding in rest if finding.op)
            found[_LISTED:] = [replace(rest[0], message=text, path=path)]
        return found

    def _enter(self, block: Block) -> None:
        if block not in self._entered:
            self._entered.add(block)
            self._blocks.update((op.name, block) for op in block.ops)

    def _note(self, step: Step, ref: Ref, declared: DType) -> None:
        assert ref.dtype is not None
        self._contradicting.add(ref.key)
        inherited = any(given.key in self._contradicting and given.dtype == ref.dtype for given in step.inputs)
        if inherited or step.op.name in self._starts:
            return
        computed, stated = dtype_name(ref.dtype), dtype_name(declared)
        text = f'{step.op} contradicts a declared dtype. It makes "{ref.name}" {computed}, but the model declares '
        text += f"{stated}. opstep goes by what the op computes."
        # Other runtimes pay no heed to what a model declares, and their healthy models are careless with it.
        severity: Severity = "note"
        if writable_as_onnx(step.op):
            severity, text = "warning", f"{text} ONNX Runtime refuses such a model."
        advice = f'Have the op give {stated}, or declare "{ref.name}" as {computed}, whichever its readers need.'
        self._starts[step.op.name] = Finding(
            severity, "dtype", step.op, text, step.position + 1, ref.name, None, (step.op,), advice
        )


def _is_contradiction(step: Step, computed: DType, declared: DType) -> bool:
    """A run in another precision changes the floats on purpose, and a feed is checked as it is given."""
    both_floats = computed in FLOATS and declared in FLOATS
    return not is_port(step.op) and not (both_floats and step.setup.precision is not None)
