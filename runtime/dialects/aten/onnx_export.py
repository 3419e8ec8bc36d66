"""A PyTorch module, by way of torch's own ONNX exporter, which keeps the module tree and the source lines."""

import contextlib
import dataclasses
import importlib.util
import inspect
import io
import logging
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_unflatten

from opstep.runtime.dialects.aten.structure import named_parts
from opstep.runtime.dialects.onnx.reader import read_onnx
from opstep.runtime.ir.program import Program

_GRADIENT_NOTE = (
    "An ONNX export loses detach, no_grad and custom backward functions, so if the module has any, these gradients "
    "are not torch's. opstep.record(lambda x: module(x).sum().backward(), x) shows the backward pass that torch runs."
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class ExportFailed(Exception):
    """The message is the exporter's reason, in one line."""


def export(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Program, Any]:
    """The program, and the tensors among the arguments as its feed."""
    if importlib.util.find_spec("onnxscript") is None:
        raise ExportFailed("it needs onnxscript, which is not installed.")
    name, notes = type(module).__name__, []
    if _returns_cache(module, args, kwargs):
        kwargs = {**kwargs, "use_cache": False}
        notes.append(f"The {name} was exported with use_cache=False, since torch cannot export its key-value cache.")

    # Where the folder can be deleted, the weights stay readable through their open file.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            with _quiet():
                exported: Any = torch.onnx.export(module, args, kwargs=kwargs, dynamo=True, verbose=False)
                _name_outputs(exported)
                exported.save(Path(folder, "model.onnx"), external_data=True)
        except Exception as error:
            raise ExportFailed(_COLOUR.sub("", str(error.__cause__ or error)).strip().partition("\n")[0]) from error
        program = read_onnx(Path(folder, "model.onnx"))

    names = [variable.name for variable in program.feeds]
    if kwargs.keys() >= set(names):
        feed = [kwargs[name] for name in names]
    else:
        feed = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    named = dataclasses.replace(program, name=name, notes=(*program.notes, *notes), _gradient_note=_GRADIENT_NOTE)
    return named, dict(zip(names, feed, strict=False))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter logs each torchvision op that it lacks, and when it fails it prints the graph so far."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _returns_cache(module: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """Whether this is a decoder from transformers that, by default, returns a cache object that nobody asked for."""
    parameters = list(inspect.signature(module.forward).parameters)
    by_default = "use_cache" in parameters and getattr(getattr(module, "config", None), "use_cache", False)
    return bool(by_default) and {"use_cache", "past_key_values"}.isdisjoint([*parameters[: len(args)], *kwargs])


def _name_outputs(exported: Any) -> None:
    """The exporter names an output after its op, as in "linear_73". Name it after its place in the module's result."""
    graph, traced = exported.model.graph, exported.exported_program
    specs = [spec for spec in traced.graph_signature.output_specs if spec.kind.name == "USER_OUTPUT"]
    leaves = [torch.empty(0) if getattr(spec.arg, "value", True) is not None else None for spec in specs]
    names = [name for name, _ in named_parts(tree_unflatten(leaves, traced.call_spec.out_spec))]
    values = (*graph.inputs, *graph.initializers.values(), *(v for node in graph.all_nodes() for v in node.outputs))
    taken = {value.name for value in values}
    for name, value in zip(names, graph.outputs, strict=True) if len(names) == len(graph.outputs) else ():
        if name not in taken and value.producer() is not None:
            value.name = name
            taken.add(name)
