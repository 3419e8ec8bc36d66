"""A PyTorch module, by way of torch's own ONNX exporter, which keeps the module tree and the source lines."""

import importlib.util
import logging
import sys
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from opstep.runtime.errors import ModelError, UsageError
from opstep.runtime.formats.onnx_reader import read_onnx
from opstep.runtime.program import Program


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
    given = (
        dict(inputs)
        if isinstance(inputs, Mapping)
        else tuple(inputs)
        if isinstance(inputs, tuple | list)
        else (inputs,)
    )
    given = tree_map_only(np.ndarray, torch.tensor, given)
    args, kwargs = ((), given) if isinstance(given, dict) else (given, {})

    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)  # It lists each torchvision op that it could not register.
    # Where the folder can be deleted, the weights stay readable through their open file.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            torch.onnx.export(module, args, Path(folder, "model.onnx"), kwargs=kwargs, dynamo=True, verbose=False)
        except Exception as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise ModelError(f"torch.onnx.export could not export the {name}: {cause}") from error
        finally:
            logger.setLevel(level)
        program = read_onnx(Path(folder, "model.onnx"))

    notes = [
        f"The {name} is in training mode, and was exported so. Call .eval() on it for inference."
    ] * module.training
    names = [variable.name for variable in program.feeds]
    by_name = kwargs.keys() >= set(names)
    feed = [kwargs[name] for name in names] if by_name else [x for x in tree_leaves(given) if torch.is_tensor(x)]
    return replace(program, name=name, notes=(*program.notes, *notes)), dict(zip(names, feed, strict=False))
