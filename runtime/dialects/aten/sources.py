"""torch's own objects and files as the source of a session. torch is imported only once one has been given."""

import dataclasses
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from opstep.runtime.errors import Error, ModelError, UsageError
from opstep.runtime.ir.program import Program, default_feed_of

_HOW_TO_LOAD = {
    ".pt2": "opstep.debug(torch.export.load(path))",
    ".pt": "model.load_state_dict(torch.load(path)) and then opstep.debug(model, inputs)",
    ".pth": "model.load_state_dict(torch.load(path)) and then opstep.debug(model, inputs)",
    ".ckpt": "model.load_state_dict(torch.load(path)) and then opstep.debug(model, inputs)",
}
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80")
"""torch writes a zip file of pickles, or in its old format a bare pickle."""


def is_module(source: object) -> bool:
    """Whoever has a module has imported torch, so this need not."""
    return "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module)


def is_exported_program(source: object) -> bool:
    return "torch.export" in sys.modules and isinstance(source, sys.modules["torch.export"].ExportedProgram)


def refuse_pickle(path: Path) -> None:
    how = _HOW_TO_LOAD.get(path.suffix.lower())
    if how is None:
        return
    with path.open("rb") as file:
        if file.read(4).startswith(_PICKLE_STARTS):
            raise ModelError(
                f'"{path}" is a PyTorch file. It holds a pickle, which can run any code, so opstep does not open it. '
                f"If you trust the file, load it yourself, as in {how}."
            )


def open_module(module: Any, inputs: Any) -> tuple[Program, Any]:
    """A program and its feed: the module's ONNX export if that is what torch would run, and otherwise a recording."""
    from opstep.runtime.dialects.aten.onnx_export import ExportFailed, export

    name = type(module).__name__
    if inputs is None:
        raise UsageError(f"A torch module is opened by running it, so give example inputs: debug({name.lower()}, x).")
    args, kwargs = _arguments(inputs)
    if any(inner.training for inner in module.modules()):
        note = f"The {name} is in training mode, so it was recorded as torch runs it. Call .eval() on it for inference."
        return _recorded(module, args, kwargs, name, note)
    try:
        return export(module, args, kwargs)
    except ExportFailed as failure:
        note = f"The {name} does not export to ONNX, so it was recorded as torch runs it. The exporter said: {failure}"
    return _recorded(module, args, kwargs, name, note)


def open_exported_program(exported: Any, inputs: Any) -> tuple[Program, Any]:
    """A recording of it on these inputs, or on the examples that it was exported with."""
    if inputs is None and exported.example_inputs is None:
        raise UsageError("The ExportedProgram has kept no example inputs, so give some: debug(exported, x).")
    args, kwargs = exported.example_inputs if inputs is None else _arguments(inputs)
    signature = exported.module_call_graph[0].signature
    positional = (signature.forward_arg_names or ())[: signature.in_spec.child(0).num_children]
    if not args and kwargs.keys() >= set(positional):  # Its module takes by position what the examples gave so.
        args = tuple(kwargs[each] for each in positional)
        kwargs = {key: value for key, value in kwargs.items() if key not in positional}
    return _recorded(exported.module(), args, kwargs, "ExportedProgram")


def _arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The inputs are one argument, a tuple of them or a mapping of keywords."""
    import torch
    from torch.utils._pytree import tree_map_only

    if isinstance(inputs, Mapping):
        return (), tree_map_only(np.ndarray, torch.tensor, dict(inputs))
    given = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    return tree_map_only(np.ndarray, torch.tensor, given), {}


def _recorded(module: Any, args: Any, kwargs: Any, name: str, *notes: str) -> tuple[Program, Any]:
    """The user asked to look at the module and not to call it, so the call leaves no mark."""
    from opstep.runtime.dialects.aten.module_state import state_kept
    from opstep.runtime.dialects.aten.recording.recorder import record_call

    try:
        with state_kept(module):
            program, _ = record_call(module, args, kwargs, undo=True)
    except Error:
        raise
    except Exception as error:
        raise ModelError(f"The {name} raises {type(error).__name__} on these inputs: {error}") from error
    return dataclasses.replace(program, name=name, notes=(*notes, *program.notes)), dict(default_feed_of(program))
