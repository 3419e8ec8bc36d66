"""A PyTorch module, by way of torch's own ONNX exporter, which keeps the module tree and the source lines."""

import dataclasses
import importlib.util
import inspect
import logging
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from opstep.runtime.dialects.onnx.reader import read_onnx
from opstep.runtime.errors import ModelError, UsageError
from opstep.runtime.ir.program import Program


def is_module(source: object) -> bool:
    """Whoever has a module has imported torch, so this need not."""
    return "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module)


def export(module: Any, inputs: Any) -> tuple[Program, Any]:
    """The program, and `inputs` as its feed. They are one argument, a tuple of them or a mapping of keywords."""
    import torch
    from torch.utils._pytree import tree_leaves, tree_map_only

    name = type(module).__name__
    if inputs is None:
        raise UsageError(f"A torch module is exported by running it, so give example inputs: debug({name.lower()}, x).")
    if importlib.util.find_spec("onnxscript") is None:
        raise UsageError('Exporting a torch module needs onnxscript: pip install onnxscript, or the extra "gpu".')
    given = tree_map_only(np.ndarray, torch.tensor, _arguments(inputs))
    args, kwargs = ((), given) if isinstance(given, dict) else (given, {})
    notes = []
    if module.training:
        notes.append(f"The {name} is in training mode, and was exported so. Call .eval() on it for inference.")
    if _returns_cache(module, args, kwargs):
        kwargs = {**kwargs, "use_cache": False}
        notes.append(f"The {name} was exported with use_cache=False, since torch cannot export its key-value cache.")

    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)  # It lists each torchvision op that it could not register.
    # Where the folder can be deleted, the weights stay readable through their open file.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            exported: Any = torch.onnx.export(module, args, kwargs=kwargs, dynamo=True, verbose=False)
            _name_outputs(exported)
            exported.save(Path(folder, "model.onnx"), external_data=True)
        except Exception as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise ModelError(f"torch.onnx.export could not export the {name}: {cause}") from error
        finally:
            logger.setLevel(level)
        program = read_onnx(Path(folder, "model.onnx"))

    names = [variable.name for variable in program.feeds]
    by_name = kwargs.keys() >= set(names)
    feed = [kwargs[name] for name in names] if by_name else [x for x in tree_leaves(given) if torch.is_tensor(x)]
    named = dataclasses.replace(program, name=name, notes=(*program.notes, *notes))
    return named, dict(zip(names, feed, strict=False))


def _arguments(inputs: Any) -> dict[str, Any] | tuple[Any, ...]:
    if isinstance(inputs, Mapping):
        return dict(inputs)
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)


def _returns_cache(module: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """Whether this is a decoder from transformers that, by default, returns a cache object that nobody asked for."""
    parameters = list(inspect.signature(module.forward).parameters)
    by_default = "use_cache" in parameters and getattr(getattr(module, "config", None), "use_cache", False)
    return bool(by_default) and {"use_cache", "past_key_values"}.isdisjoint([*parameters[: len(args)], *kwargs])


def _name_outputs(exported: Any) -> None:
    """The exporter names an output after its op, as in "linear_73". Name it after its place in the module's result."""
    import torch
    from torch.utils._pytree import tree_unflatten

    graph, traced = exported.model.graph, exported.exported_program
    specs = [spec for spec in traced.graph_signature.output_specs if spec.kind.name == "USER_OUTPUT"]
    leaves = [torch.empty(0) if getattr(spec.arg, "value", True) is not None else None for spec in specs]
    names = list(_paths(tree_unflatten(leaves, traced.call_spec.out_spec), ""))
    values = (*graph.inputs, *graph.initializers.values(), *(v for node in graph.all_nodes() for v in node.outputs))
    taken = {value.name for value in values}
    for name, value in zip(names, graph.outputs, strict=True) if len(names) == len(graph.outputs) else ():
        if name not in taken and value.producer() is not None:
            value.name = name
            taken.add(name)


def _paths(result: Any, path: str) -> Iterator[str]:
    if dataclasses.is_dataclass(result) and not isinstance(result, Mapping):
        result = vars(result)
    elif hasattr(result, "_asdict"):
        result = result._asdict()
    if isinstance(result, Mapping):
        for key, part in result.items():
            yield from _paths(part, f"{path}.{key}" if path else str(key))
    elif isinstance(result, list | tuple):
        for index, part in enumerate(result):
            yield from _paths(part, f"{path or 'output'}.{index}")
    elif result is not None:
        yield path or "output"
