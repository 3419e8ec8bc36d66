"""Name the op or the fusion that another runtime gets wrong. The exit status is 0 if its outputs agree, else 1.

COMMAND is run with three more arguments: an .onnx file, an .npz file of its inputs, and the .npz file to which it must
write the outputs by name. To put them elsewhere, write {model}, {inputs} and {outputs}.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from opstep.analysis.checks.runtime import check_runtime
from opstep.runtime.errors import UsageError

_FILES = {"{model}": "model.onnx", "{inputs}": "inputs.npz", "{outputs}": "outputs.npz"}
_INLINE_BYTES = 1 << 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a model file, or a folder that holds one")
    parser.add_argument("command", nargs="+", metavar="COMMAND", help="in quotes, or after --")
    parser.add_argument("--feed", type=Path, metavar="FILE", help="an .npz, .npy or .pb file, or a folder of .pb files")
    parser.add_argument("--tolerance", type=float, help="the relative L2 error up to which outputs agree")
    parser.add_argument("--extract", type=Path, metavar="FOLDER", help="write the smallest wrong piece there")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def execute(arguments: argparse.Namespace) -> int:
    run = partial(_run_command, _words(arguments.command))
    result = check_runtime(arguments.model, arguments.feed, run, tolerance=arguments.tolerance)
    print(json.dumps(result.to_dict(), indent=2) if arguments.json else result)
    if arguments.extract and result.suspects:
        print(result.extract(arguments.extract).summary, file=sys.stderr)
    if result.interrupted:
        return 130
    return 0 if result.ok else 1


def _words(command: list[str]) -> list[str]:
    """The command's words, with a place for each file. No shell reads them."""
    try:
        words = shlex.split(command[0]) if len(command) == 1 and not os.path.exists(command[0]) else command
    except ValueError as error:
        raise UsageError(f"The command cannot be split into words: {error}.") from error
    if not words:
        raise UsageError("The command is empty.")
    return words if any(place in word for place in _FILES for word in words) else [*words, *_FILES]


def _run_command(words: Sequence[str], model: onnx.ModelProto, feed: Mapping[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="opstep-") as name:
        paths = {place: Path(name, file) for place, file in _FILES.items()}
        large = sum(len(weight.raw_data) for weight in model.graph.initializer) > _INLINE_BYTES
        onnx.save(model, paths["{model}"], save_as_external_data=large, location="weights.bin")
        _write_arrays(paths["{inputs}"], feed)
        for place, path in paths.items():
            words = [word.replace(place, str(path)) for word in words]
        done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=False)
        if done.returncode:
            last_line = (done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2]
            raise RuntimeError(f"the command ended with the status {done.returncode}. {last_line}")
        if not paths["{outputs}"].exists():
            raise RuntimeError("the command wrote no outputs file")
        with np.load(paths["{outputs}"], allow_pickle=False) as outputs:
            return dict(outputs)


def _write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """As `numpy.savez`, whose own parameters would clash with inputs named "file" or "allow_pickle"."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            if not isinstance(array, np.ndarray) or array.dtype.isbuiltin == 2:
                raise ValueError(f'an .npz file cannot hold the input "{name}"')
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array.astype(str) if array.dtype == object else array, allow_pickle=False)
