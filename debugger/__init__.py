"""opstep: a step debugger for neural-network graphs."""

from opstep.runtime.errors import Error
from opstep.runtime.launch import run
from opstep.runtime.loading import load
from opstep.runtime.program import Op, Program
from opstep.runtime.tensor import Tensor
from opstep.runtime.user_kernels import kernel, load_op_library

__all__ = ["Error", "Op", "Program", "Tensor", "kernel", "load", "load_op_library", "run"]
