"""ONNX Runtime's execution providers: finding them, and the one way in which opstep makes a session on one."""

import contextlib
import functools
import importlib
import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnxruntime

from opstep.runtime.dialects.onnx.encoding import write_tensor
from opstep.runtime.ops.user_kernels import op_libraries
from opstep.runtime.values.device import HostArray

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
WEBGPU = "WebGpuExecutionProvider"

_PLUG_IN_PREFIX = "onnxruntime_ep_"

_INLINE_BYTES = 4096
"""A weight up to this size is written into the model, where shape inference can read it."""

_MOST_THREADS = 16
"""Each session has a pool of its own, and a model may need hundreds of sessions."""


@dataclass(frozen=True)
class Traits:
    """What opstep knows of a provider. The defaults are for one that compiles graphs, as TensorRT and Core ML do."""

    compiles: bool = True
    """Whether it needs every input's shape, and every weight as a constant."""
    options: Mapping[str, str] = field(default_factory=dict)
    device: str = ""
    """ONNX Runtime's name for the device on which tensors can stay between sessions."""
    place: str = ""
    """What `Tensor.place` calls that device."""
    dtypes: tuple[str, ...] = ()
    """The dtypes that it has arithmetic for. A feed of another stays on the host until an op needs it."""


_TRAITS = {
    CPU: Traits(compiles=False),
    CUDA: Traits(
        compiles=False,
        options={"use_tf32": "0"},
        device="cuda",
        place="cuda:0",
        dtypes=("float64", "float32", "float16", "int64", "int32", "int8", "uint8", "bool"),
    ),
    WEBGPU: Traits(
        compiles=False,
        options={"storageBufferCacheMode": "disabled"},  # Each session would keep its largest buffers for good.
        device="webgpu",
        place="webgpu",
        dtypes=("float32", "float16", "int32", "uint32", "bool"),
    ),
}
_COMPILER = Traits()


def traits_of(provider: str) -> Traits:
    return _TRAITS.get(provider, _COMPILER)


def available_providers() -> list[str]:
    """Those of this build of ONNX Runtime, and those of installed plug-ins that have found a device."""
    plug_ins()
    return list(onnxruntime.get_available_providers())


@functools.cache
def plug_ins() -> dict[str, str]:
    """Register the installed plug-ins. Returns, by the end of each one's package name, why it failed, or ""."""
    problems = {}
    for package in sorted({module.name for module in pkgutil.iter_modules()}):
        if package.startswith(_PLUG_IN_PREFIX):
            problems[package.removeprefix(_PLUG_IN_PREFIX)] = _register(package)
    return problems


def _register(package: str) -> str:
    try:
        plug_in = importlib.import_module(package)
        if not set(plug_in.get_ep_names()) <= set(onnxruntime.get_available_providers()):
            onnxruntime.register_execution_provider_library(package, plug_in.get_library_path())
    except Exception as error:  # ONNX Runtime's exceptions share no other base.
        return str(error)
    return ""


_LOCKS: dict[str, threading.RLock] = {}


def lock_of(provider: str) -> contextlib.AbstractContextManager[Any]:
    """Hold this while a session of the provider runs. With two threads at once, WebGPU gives wrong values."""
    return contextlib.nullcontext() if provider == CPU else _lock(provider)


def _lock(provider: str) -> threading.RLock:
    return _LOCKS.setdefault(provider, threading.RLock())


_DROPPED: dict[str, list[object]] = {}


def drop(owner: object, provider: str, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
    """For the `__del__` of an object that holds a device's memory: free that memory when no other thread is at work.

    A finalizer may run on any thread, and must not wait. At exit, it may find this module's names gone.
    """
    if is_exiting():
        return
    dropped, lock = _DROPPED.setdefault(provider, []), _lock(provider)
    dropped.append(vars(owner).copy())
    vars(owner).clear()
    if lock.acquire(blocking=False):
        try:
            dropped.clear()
        finally:
            lock.release()


def plain_options(*, threads: bool = True) -> Any:
    """Options for a session that runs its ops as they are written, says nothing and keeps no memory between runs."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.intra_op_num_threads = _thread_count() if threads else 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.use_env_allocators", "1")
    for library in op_libraries():
        options.register_custom_ops_library(library)
    return options


def _thread_count() -> int:
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    if wanted.isdecimal():
        return int(wanted)
    one_for_each_core = 0
    return one_for_each_core if (os.cpu_count() or 1) <= _MOST_THREADS else _MOST_THREADS


def new_session(
    model: onnx.ModelProto | bytes | str | os.PathLike[str],
    provider: str,
    options: Any = None,
    *,
    weights: Mapping[str, HostArray] | None = None,
    disabled_optimizers: Iterable[str] = (),
) -> Any:
    """An `InferenceSession` with opstep's options for the provider, and by default with `plain_options`.

    `weights` become constants of the model, which must then be a proto, and which is changed, as `options` is.
    On the CPU they are not copied, unless a kernel packs them. A provider that fails raises: ONNX Runtime's default
    is to start again on the CPU.
    """
    options = plain_options() if options is None else options
    borrowed = []
    if isinstance(model, onnx.ModelProto):
        borrowed = [_add_weight(model, options, provider, *weight) for weight in (weights or {}).items()]
        model = model.SerializeToString()
    with lock_of(provider):
        if provider == CUDA:
            _share_cuda_memory()
        session = onnxruntime.InferenceSession(
            model,
            options,
            [(provider, dict(traits_of(provider).options))],
            disabled_optimizers=set(disabled_optimizers),
            enable_fallback=0,
        )
    session.borrowed = borrowed  # The session reads this memory, but does not keep it alive.
    return session


def _add_weight(model: onnx.ModelProto, options: Any, provider: str, name: str, array: HostArray) -> Any:
    """Returns the value that ONNX Runtime borrows, if the weight is not written into the model."""
    is_numpy_number = array.dtype.kind in "biuf" and array.dtype.isbuiltin != 2
    if array.nbytes <= _INLINE_BYTES or not is_numpy_number:
        model.graph.initializer.append(write_tensor(array, name))
        return None
    value = onnxruntime.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(array))
    tensor = model.graph.initializer.add(name=name, data_type=value.element_type(), dims=array.shape)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="memory")
    # The first call fills the model's placeholder with a copy. The second has the session drop that copy again.
    options.add_external_initializers([name], [value])
    if provider == CPU:
        options.add_initializer(name, value)
    return value


@functools.cache
def _share_cuda_memory() -> None:
    """Give the sessions of `plain_options` one arena. Each would otherwise keep one as large as its results."""
    memory = onnxruntime.OrtMemoryInfo(
        "Cuda", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    with contextlib.suppress(Exception):  # The user may have registered one already.
        onnxruntime.create_and_register_allocator_v2(CUDA, memory, {}, onnxruntime.OrtArenaCfg({}))
