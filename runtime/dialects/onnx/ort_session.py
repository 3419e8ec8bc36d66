"""Running one op on ONNX Runtime.

Ops of the same type, attributes and input types share an inference session. An op whose kernel may pack its weights
has a session of its own, in which they are constants as they are in the whole model, and which dies with them.
"""

import ctypes
import functools
import re
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from opstep.runtime.dialects.onnx.encoding import read_array, write_tensor
from opstep.runtime.dialects.onnx.functions import has_definition
from opstep.runtime.dialects.onnx.ort_providers import CPU, drop, lock_of, new_session, plain_options, traits_of
from opstep.runtime.dialects.onnx.schemas import schema_of
from opstep.runtime.dialects.onnx.writer import write_model
from opstep.runtime.ir.plan import is_weight
from opstep.runtime.ir.program import EMPTY, Block, Op, Variable
from opstep.runtime.ops.attributes import frozen
from opstep.runtime.ops.semantics import semantics_of
from opstep.runtime.ops.user_kernels import op_libraries
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import dtype_name, onnx_code
from opstep.runtime.values.tensor import Tensor, Value, host_operands, wrap

_SESSIONS_PER_WEIGHT = 8
"""A provider that needs exact shapes would otherwise get one more session for each token of a decoder."""

# ONNX Runtime's Python API passes these only as raw bytes.
_RAW_TYPES = re.compile(r"tensor\((bfloat16|float[468]e\w+|u?int[24])\)")

_LACKS = re.compile(r"NOT_IMPLEMENTED|not (yet )?(implemented|supported)|unsupported", re.IGNORECASE)
_OUT_OF_MEMORY = re.compile("bad.alloc|Failed to allocate|out of memory", re.IGNORECASE)
_STATUS = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : |^.*Status Message: ", re.DOTALL)
_CPP_SOURCE = re.compile(r"\S+\.(?:cc|h|cpp|cu):\d+ (?:[^()]*::[^(]*\(.*?\)(?: const)?(?: \[with .*?\])? |\w+ )?")


_RUN_OPTIONS = onnxruntime.RunOptions()
"""A run that is given none makes its own, which takes a quarter of the time of a small op."""


class Unsupported(NotImplementedError):
    """ONNX Runtime has no kernel for this op with these types, or does not take it for a valid op."""


class Session:
    def __init__(self, inference: Any, provider: str, inputs: Sequence[tuple[int, str]]) -> None:
        self.inference, self.provider = inference, provider
        self.inputs = inputs
        """The position and name of each input that is neither omitted nor a constant."""
        self.outputs = [output.name for output in inference.get_outputs()]
        types = [end.type for end in (*inference.get_inputs(), *inference.get_outputs())]
        self.raw = any(map(_RAW_TYPES.search, types))
        self.only_numbers = all(kind.startswith("tensor(") and kind != "tensor(string)" for kind in types)
        # The Python wrapper checks the feed again, which takes as long as a small op.
        self.run: Callable[..., list[Any]] = getattr(inference, "_sess", inference).run

    def __del__(self, drop: Callable[[object, str], None] = drop) -> None:  # At exit, the module's names are gone.
        drop(self, self.provider)


def run_op(op: Op, inputs: Sequence[Value], provider: str) -> tuple[list[Value], float]:
    """The op's outputs, on the host, and the seconds that it took."""
    arguments, dtypes = host_operands(inputs)
    session = _shared_on_cpu(op, dtypes, op_libraries())() if provider == CPU else None
    session = session or session_for(op, inputs, provider)
    feed = {}
    for index, name in session.inputs:
        feed[name] = arguments[index]
    start = perf_counter()
    try:
        if session.raw or provider != CPU:
            with lock_of(provider):
                results = _run_raw(session, feed) if session.raw else session.run(session.outputs, feed, None)
        else:
            results = session.run(session.outputs, feed, _RUN_OPTIONS)
    except Exception as error:  # ONNX Runtime's exceptions share no other base.
        raise failure(error) from error
    seconds = perf_counter() - start
    if len(op.outputs) == 1 == len(results) and type(results[0]) is np.ndarray:
        return [wrap(results[0])], seconds
    values = map(_value, results)
    return [next(values) if name else None for name in op.outputs], seconds


def failure(error: Exception) -> Exception:
    """What to raise in place of an exception from a session's run."""
    text = str(error)
    if _OUT_OF_MEMORY.search(text):
        return MemoryError("ONNX Runtime is out of memory")
    return Unsupported(_reason(text)) if _LACKS.search(text) else ValueError(_reason(text))


class _Signature(NamedTuple):
    """What a session depends on, apart from its constants."""

    op: Op
    types: tuple[Any, ...]
    shapes: tuple[tuple[int | None, ...] | None, ...] | None
    provider: str
    libraries: tuple[str, ...]


def session_for(op: Op, inputs: Sequence[Value], provider: str) -> Session:
    example, takes_constants, needs_ranks = _example(op)
    compiles = provider != CPU and traits_of(provider).compiles
    types: tuple[Hashable, ...] = ()
    for value in inputs:
        types += (value.dtype if type(value) is Tensor else _type_of(value),)
    shapes: tuple[tuple[int | None, ...] | None, ...] | None = None
    if compiles:
        shapes = tuple([value.shape if type(value) is Tensor else None for value in inputs])
    elif needs_ranks or provider != CPU:  # A GPU's provider picks a convolution's layout by its rank.
        shapes = tuple([(None,) * len(value.shape) if type(value) is Tensor else None for value in inputs])
    signature = example, types, shapes, provider, op_libraries()
    constants = None
    if takes_constants or compiles:
        constants = {index: value for index, value in enumerate(inputs) if type(value) is Tensor and is_weight(value)}
    session = _session_with(signature, constants) if constants else _session(signature)
    if isinstance(session, str):
        raise Unsupported(session)
    return session


@functools.lru_cache(maxsize=1 << 15)
def _shared_on_cpu(op: Op, dtypes: tuple[Any, ...], libraries: tuple[str, ...]) -> Callable[[], Session | None]:
    """A weak reference to the op's session if its dtypes alone decide that, as they do for most ops."""
    example, takes_constants, needs_ranks = _example(op)
    if takes_constants or needs_ranks or any(dtype is None for dtype in dtypes):
        return lambda: None
    session = _session((example, dtypes, None, CPU, libraries))
    return (lambda: None) if isinstance(session, str) else weakref.ref(session)


@functools.lru_cache(maxsize=512)
def _session(signature: tuple[Any, ...]) -> Session | str:
    return _make_session(_Signature(*signature), {})


_BY_WEIGHT: weakref.WeakKeyDictionary[Tensor, dict[Hashable, Session | str]] = weakref.WeakKeyDictionary()
"""The sessions that have constants, under the largest of those."""


def _session_with(signature: tuple[Any, ...], constants: Mapping[int, Tensor]) -> Session | str:
    sessions = _BY_WEIGHT.setdefault(max(constants.values(), key=lambda weight: weight.size), {})
    key = signature, *constants, *map(weakref.ref, constants.values())
    session = sessions.get(key)
    if session is None:
        for oldest in list(sessions)[: 1 - _SESSIONS_PER_WEIGHT]:
            sessions.pop(oldest, None)
        session = sessions[key] = _make_session(_Signature(*signature), constants)
    return session


@functools.lru_cache(maxsize=1 << 15)
def _example(op: Op) -> tuple[Op, bool, bool]:
    """The op that stands for all those with the same type and attributes, and two facts about them.

    The first is whether weights are constants: a layer's kernel may pack them, and some of ONNX Runtime's own ops
    build tables from them. The second is whether inputs need ranks, to infer the types inside an inlined definition.
    """
    key = (op.type, op.domain, op.version, frozen(op.attrs), *op.blocks.values(), *map(bool, op.outputs))
    place = _example_place(key)
    if not place:
        place.append(op)
    takes_constants = bool(op.domain) or semantics_of(op).family == "layer"
    return place[0], takes_constants, has_definition(op.domain, op.type, op.version)


@functools.lru_cache(maxsize=1 << 12)
def _example_place(key: Hashable) -> list[Op]:
    return []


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
    return onnx_code(np.dtype(dtype))


def _make_session(signature: _Signature, constants: Mapping[int, Tensor]) -> Session | str:
    """A session, or why there can be none."""
    op, types, shapes, provider, _ = signature
    slots = tuple("" if kind is None else f"input {index}" for index, kind in enumerate(types))
    results = tuple(name and f"output {index}" for index, name in enumerate(op.outputs))
    node = replace(op, name=op.type, inputs=slots, outputs=results, version=_oldest_equal_opset(op))
    if not op.domain and node.version > _newest_opset():
        return f"it knows the opsets up to {_newest_opset()}"
    model = write_model(Block("op", (node,), (), tuple(filter(None, results)), EMPTY, EMPTY))
    inputs = [(index, name) for index, name in enumerate(slots) if name and index not in constants]
    for index, name in inputs:
        shape = shapes[index] if shapes else None
        model.graph.input.append(helper.make_value_info(name, _write_type(types[index], shape)))
    weights = {slots[index]: weight.numpy() for index, weight in constants.items()}
    # Each session has a thread pool of its own, so only the ops that do most of a model's work get one.
    options = plain_options(threads=provider == CPU and semantics_of(op).family == "layer")
    if provider != CPU:  # ONNX Runtime would run an op that the provider lacks on the CPU, in silence.
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    try:
        return Session(new_session(model, provider, options, weights=weights), provider, inputs)
    except Exception as error:
        text = str(error)
        if _OUT_OF_MEMORY.search(text):
            raise failure(error) from error
    if "Could not find an implementation" in text or "fallback to CPU EP" in text:
        names = dict.fromkeys(dtype_name(kind) for kind in types if isinstance(kind, np.dtype))
        return f"it has no {op.type} for {' and '.join(names) or 'these inputs'}"
    return "it does not know the op" if "is not a registered function/op" in text else _reason(text)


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
            new_session(identity_model(version), CPU, plain_options(threads=False))
        except Exception:
            continue
        return version
    return 7


def identity_model(opset: int) -> onnx.ModelProto:
    op = Op("Identity", "Identity", ("x",), ("y",), version=opset)
    return write_model(Block("op", (op,), ("x",), ("y",), {"x": Variable("x", np.dtype(np.float32))}, EMPTY))


def _write_type(kind: Any, shape: Sequence[int | None] | None = None) -> onnx.TypeProto:
    match kind:
        case ("sequence", dtype):
            return helper.make_sequence_type_proto(_write_type(dtype))
        case ("map", key, item):
            return helper.make_map_type_proto(key, helper.make_tensor_type_proto(item, []))
    return helper.make_tensor_type_proto(onnx_code(kind), shape)


def _value(result: Any) -> Value:
    if type(result) is np.ndarray:
        return wrap(result)
    return tuple(map(_value, result)) if isinstance(result, list) else result


def _run_raw(session: Session, feed: Mapping[str, Any]) -> list[HostArray]:
    if not session.only_numbers:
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
    return read_array(onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data))


def _reason(message: str) -> str:
    """ONNX Runtime's message without its status code and C++ signatures."""
    message = _CPP_SOURCE.sub("", _STATUS.sub("", _STATUS.sub("", message)))
    return " ".join(message.split()).rstrip(".")
