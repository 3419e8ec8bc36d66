"""Running one op on ONNX Runtime. Ops of the same type, attributes and input types share an inference session."""

import ctypes
import functools
import os
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from opstep.runtime.dialects.onnx.functions import has_definition
from opstep.runtime.dialects.onnx.schemas import schema_of
from opstep.runtime.dialects.onnx.writer import write_model, write_tensor
from opstep.runtime.ir.program import EMPTY, Block, Op, Variable
from opstep.runtime.ops.semantics import semantics_of
from opstep.runtime.ops.user_kernels import op_libraries
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import dtype_name
from opstep.runtime.values.tensor import Tensor, Value, host_operands, wrap

CPU = "CPUExecutionProvider"

# ONNX Runtime's Python API passes these only as raw bytes.
_RAW_TYPES = re.compile(r"tensor\((bfloat16|float[468]e\w+|u?int[24])\)")

_LACKS = re.compile(r"NOT_IMPLEMENTED|not (yet )?(implemented|supported)|unsupported", re.IGNORECASE)
_STATUS = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : |^.*Status Message: ", re.DOTALL)
_CPP_SOURCE = re.compile(r"\S+\.(?:cc|h|cpp|cu):\d+ (?:[^()]*::[^(]*\(.*?\)(?: const)?(?: \[with .*?\])? |\w+ )?")


class Unsupported(NotImplementedError):
    """ONNX Runtime has no kernel for this op with these types, or does not take it for a valid op."""


def run_op(op: Op, inputs: Sequence[Value], provider: str) -> tuple[list[Value], float]:
    """The op's outputs, on the host, and the seconds that it took."""
    session = session_for(op, inputs, provider)
    arguments, _ = host_operands(inputs)
    feed = {name: arguments[index] for index, name in session.inputs}
    start = perf_counter()
    try:
        results = _run_raw(session, feed) if session.raw else session.run(session.outputs, feed, None)
    except Exception as error:  # ONNX Runtime's exceptions share no other base.
        text = str(error)
        if re.search("bad.alloc|Failed to allocate|out of memory", text):
            raise MemoryError("ONNX Runtime is out of memory") from error
        raise (Unsupported(_reason(text)) if _LACKS.search(text) else ValueError(_reason(text))) from error
    seconds = perf_counter() - start
    if len(op.outputs) == 1 == len(results) and type(results[0]) is np.ndarray:
        return [wrap(results[0])], seconds
    values = map(_value, results)
    return [next(values) if name else None for name in op.outputs], seconds


@dataclass(frozen=True, slots=True)
class Session:
    inference: Any
    run: Callable[..., list[Any]]
    inputs: list[tuple[int, str]]
    """The position and name of each input that is not omitted."""
    outputs: list[str]
    raw: bool


def session_for(op: Op, inputs: Sequence[Value], provider: str) -> Session:
    types: tuple[Hashable, ...] = ()
    for value in inputs:
        types += (value.dtype if type(value) is Tensor else _type_of(value),)
    # Where ONNX Runtime inlines an op's definition, it may need ranks to infer the types inside.
    ranks = None
    if has_definition(op.domain, op.type, op.version):
        ranks = tuple([len(value.shape) if type(value) is Tensor else None for value in inputs])
    session = _session(_example(op), types, ranks, provider, op_libraries())
    if isinstance(session, str):
        raise Unsupported(session)
    return session


@functools.lru_cache(maxsize=1 << 15)
def _example(op: Op) -> Op:
    """The op that stands for all those with the same type and attributes."""
    key = (op.type, op.domain, op.version, _frozen(op.attrs), *op.blocks.values(), *map(bool, op.outputs))
    place = _example_place(key)
    if not place:
        place.append(op)
    return place[0]


@functools.lru_cache(maxsize=1 << 12)
def _example_place(key: Hashable) -> list[Op]:
    return []


def _frozen(attrs: Mapping[str, Any]) -> Hashable:
    """`repr` tells 1 from 1.0 and 0.0 from -0.0, but shortens arrays."""
    text = repr(attrs)
    if "array(" not in text:
        return text
    items = (item for value in attrs.values() for item in (value if isinstance(value, tuple | list) else [value]))
    return text, *(write_tensor(item).SerializeToString() for item in items if isinstance(item, np.ndarray))


def _type_of(value: Value) -> Hashable:
    if isinstance(value, tuple):
        first = value[0] if value else None
        return "sequence", first.dtype if isinstance(first, Tensor) else np.dtype(np.float32)
    if isinstance(value, Mapping):
        key, item = next(iter(value.items()), ("", 0.0))
        return "map", _scalar_code(key), _scalar_code(item)
    return None


def _scalar_code(item: Any) -> int:
    if isinstance(item, str):
        return int(onnx.TensorProto.STRING)
    dtype = np.float32 if type(item) is float else np.asarray(item).dtype
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


@functools.lru_cache(maxsize=512)
def _session(
    op: Op, types: tuple[Any, ...], ranks: tuple[int | None, ...] | None, provider: str, libraries: tuple[str, ...]
) -> Session | str:
    """A session, or why there can be none."""
    slots = tuple("" if kind is None else f"input {index}" for index, kind in enumerate(types))
    results = tuple(name and f"output {index}" for index, name in enumerate(op.outputs))
    outputs = tuple(filter(None, results))
    node = replace(op, name=op.type, inputs=slots, outputs=results, version=_oldest_equal_opset(op))
    model = write_model(Block("op", (node,), (), outputs, EMPTY, EMPTY))
    if not op.domain and node.version > _newest_opset():
        return f"it knows the opsets up to {_newest_opset()}"
    for name, kind, rank in zip(slots, types, ranks or [None] * len(slots), strict=True):
        if name:
            model.graph.input.append(helper.make_value_info(name, _write_type(kind, rank)))
    # Each session has a thread pool of its own, so only the ops that do most of a model's work get one.
    threads = semantics_of(op).family == "layer"
    try:
        inference = new_session(model, provider, libraries, threads=threads)
    except Exception as error:
        if "Could not find an implementation" in str(error) or "fallback to CPU EP" in str(error):
            names = dict.fromkeys(dtype_name(kind) for kind in types if isinstance(kind, np.dtype))
            return f"it has no {op.type} for {' and '.join(names) or 'these inputs'}"
        return "it does not know the op" if "is not a registered function/op" in str(error) else _reason(str(error))
    raw = any(_RAW_TYPES.search(end.type) for end in (*inference.get_inputs(), *inference.get_outputs()))
    # The Python wrapper checks the feed again, which takes as long as a small op.
    run = getattr(inference, "_sess", inference).run
    return Session(inference, run, [(index, name) for index, name in enumerate(slots) if name], list(outputs), raw)


def _oldest_equal_opset(op: Op) -> int:
    """ONNX Runtime refuses an opset that is newer than itself, even for an op that has not changed since."""
    newest = _newest_opset()
    schema = schema_of(op.domain, op.type, op.version)
    if op.domain or op.blocks or op.version <= newest or schema is None:
        return op.version
    return max(newest, int(schema.since_version))


@functools.cache
def _newest_opset() -> int:
    for version in range(onnx.defs.onnx_opset_version(), 7, -1):
        try:
            new_session(identity_model(version), CPU)
        except Exception:
            continue
        return version
    return 7


def identity_model(opset: int) -> onnx.ModelProto:
    op = Op("Identity", "Identity", ("x",), ("y",), version=opset)
    return write_model(Block("op", (op,), ("x",), ("y",), {"x": Variable("x", np.dtype(np.float32))}, EMPTY))


def _write_type(kind: Any, rank: int | None = None) -> onnx.TypeProto:
    match kind:
        case ("sequence", dtype):
            return helper.make_sequence_type_proto(_write_type(dtype))
        case ("map", key, item):
            return helper.make_map_type_proto(key, helper.make_tensor_type_proto(item, []))
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(kind), None if rank is None else [None] * rank)


def new_session(
    model: onnx.ModelProto, provider: str, libraries: Sequence[str] = (), *, threads: bool = False, strict: bool = True
) -> Any:
    """With `strict`, an op that the provider lacks is an error. ONNX Runtime would run it on the CPU in silence."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # Each session would keep its peak for good.
    wanted = os.environ.get("OMP_NUM_THREADS", "") if threads else "1"
    options.intra_op_num_threads = int(wanted) if wanted.isdecimal() else 0  # 0 lets ONNX Runtime choose.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if strict and provider != CPU:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    for library in libraries:
        options.register_custom_ops_library(library)
    settings = {"use_tf32": "0"} if provider == "CUDAExecutionProvider" else {}
    return onnxruntime.InferenceSession(model.SerializeToString(), options, [(provider, settings)], enable_fallback=0)


def _value(result: Any) -> Value:
    if type(result) is np.ndarray:
        return wrap(result)
    return tuple(map(_value, result)) if isinstance(result, list) else result


def _run_raw(session: Session, feed: Mapping[str, Any]) -> list[HostArray]:
    ends = (*session.inference.get_inputs(), *session.inference.get_outputs())
    if any(not end.type.startswith("tensor(") or end.type == "tensor(string)" for end in ends):
        raise Unsupported("narrow types together with strings or sequences are not supported in Python")
    values = {name: _to_ort(array) for name, array in feed.items()}
    return [_from_ort(value) for value in session.inference.run_with_ort_values(session.outputs, values)]


def _to_ort(array: HostArray) -> Any:
    proto = write_tensor(array)
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, proto.data_type)
    if array.size:
        ctypes.memmove(value.data_ptr(), proto.raw_data, value.tensor_size_in_bytes())
    return value


def _from_ort(value: Any) -> HostArray:
    size = value.tensor_size_in_bytes()
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    return numpy_helper.to_array(onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data))


def _reason(message: str) -> str:
    """ONNX Runtime's message without its status code and C++ signatures."""
    message = _CPP_SOURCE.sub("", _STATUS.sub("", _STATUS.sub("", message)))
    return " ".join(message.split()).rstrip(".")
