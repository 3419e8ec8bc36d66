"""Ops that have neither a kernel nor a definition go to ONNX Runtime, on every backend."""

from collections.abc import Sequence

from opstep.runtime.extras import import_problem, install_command
from opstep.runtime.ir.program import Op
from opstep.runtime.ops.calling import Result
from opstep.runtime.ops.user_kernels import kernel_decorator
from opstep.runtime.values.tensor import Value


def run_without_kernel(op: Op, inputs: Sequence[Value]) -> Result:
    if problem := import_problem("onnxruntime"):
        raise NotImplementedError(
            f"opstep has no kernel for {_full_type(op)}, and onnxruntime, which may have one, {problem}. "
            f"Install it with `{install_command('onnxruntime')}`, or write a kernel with `{kernel_decorator(op)}`"
        )
    from opstep.runtime.dialects.onnx.ort_providers import CPU
    from opstep.runtime.dialects.onnx.ort_session import Unsupported, run_op

    try:
        outputs, seconds = run_op(op, inputs, CPU)
    except Unsupported as error:
        raise NotImplementedError(
            f"opstep has no kernel for {_full_type(op)}, and ONNX Runtime cannot run it either: {error}. "
            f"Write a kernel with `{kernel_decorator(op)}`, or load its library with `opstep.load_op_library(path)`"
        ) from error
    return outputs, f"ran on ONNX Runtime, on the host: opstep has no kernel for {_full_type(op)}", seconds


def _full_type(op: Op) -> str:
    return f"{op.domain}.{op.type}" if op.domain else f"{op.type} at opset {op.version}"
