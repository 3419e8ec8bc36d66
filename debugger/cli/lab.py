"""Open a model in JupyterLab. This writes a notebook to the current folder, and never overwrites one."""

import argparse
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

from opstep.cli.options import add_model_arguments
from opstep.runtime.backends import get_backend
from opstep.runtime.errors import UsageError
from opstep.runtime.execution.launch import prepare
from opstep.runtime.loading import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--no-browser", action="store_true", help="print JupyterLab's address instead of opening it")
    parser.add_argument("--port", type=int, help="the port for JupyterLab")


def execute(arguments: argparse.Namespace) -> int:
    # A mistake is easier to read, and to mend, here than after JupyterLab has started.
    get_backend(arguments.backend)
    prepare(load(arguments.model), arguments.feed, arguments.fetch, seed=0)
    notebook = write_notebook(arguments)
    print(f'Opening "{notebook}". Run its first cell with Shift+Enter.', flush=True)
    command = [sys.executable, "-m", "jupyterlab", str(notebook.resolve()), f"--ServerApp.root_dir={Path.cwd()}"]
    # Without this, the address that JupyterLab prints leads to its launcher.
    command.append(f"--LabApp.default_url=/lab/tree/{quote(notebook.name)}")
    command += ["--no-browser"] * arguments.no_browser + [f"--port={arguments.port}"] * (arguments.port is not None)
    command += ["--allow-root"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    if os.name == "posix":
        os.execv(sys.executable, command)
    return subprocess.call(command)


def write_notebook(arguments: argparse.Namespace) -> Path:
    """A notebook that opens the model. One from an earlier call is used again if it opens it in the same way."""
    call = [repr(str(path)) for path in (arguments.model, arguments.feed) if path is not None]
    call += [f"fetch={arguments.fetch!r}"] * bool(arguments.fetch)
    call += [f"backend={arguments.backend!r}"] * (arguments.backend != "numpy")
    source = f"import opstep\n\ns = opstep.debug({', '.join(call)})\ns"
    cell: dict[str, object] = {
        "cell_type": "code",
        "id": "open",
        "source": source,
        "metadata": {},
        "outputs": [],
        "execution_count": None,
    }
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    content = {"nbformat": 4, "nbformat_minor": 5, "metadata": {"kernelspec": kernel}, "cells": [cell]}
    for number in itertools.count(1):
        path = Path(f"debug-{arguments.model.stem or 'model'}{f'-{number}' if number > 1 else ''}.ipynb")
        try:
            with path.open("x", encoding="utf-8") as file:
                json.dump(content, file, indent=1)
            break
        except FileExistsError:
            if _first_cell(path) == source:
                break
        except OSError as error:
            raise UsageError(f'The notebook "{path}" cannot be written here: {error.strerror}.') from error
    return path


def _first_cell(path: Path) -> str | None:
    try:
        return "".join(json.loads(path.read_bytes())["cells"][0]["source"])
    except (OSError, ValueError, LookupError, TypeError):
        return None
