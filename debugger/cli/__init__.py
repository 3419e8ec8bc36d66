"""The command line. Each subcommand is a module with `add_arguments(parser)` and `execute(arguments)`."""

import argparse
import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version

from opstep.runtime.errors import Error

_COMMANDS = {
    "lab": "open a model in JupyterLab (the default)",
    "run": "run a model and print its outputs",
    "diagnose": "name the op that fails, or makes a NaN or an overflow",
    "compare": "name the op that makes a model differ from a reference",
    "sweep": "diagnose a model on many feeds",
    "check-batch": "name the op at which a row depends on the others or on its padding",
    "check-optimized": "name the optimizers of ONNX Runtime that change the result",
    "check-runtime": "name the op or the fusion that another runtime gets wrong",
    "to-float16": "write a float16 model that keeps the ops that need it in float32",
    "repair-quantized": "write a quantized model with its worst quantizers mended",
}


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 0 for success, 1 when an analysis finds a fault, and 2 for an error."""
    words = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if words[0] not in (*_COMMANDS, "-h", "--help", "--version"):
        words.insert(0, "lab")
    parser = argparse.ArgumentParser(
        prog="opstep", description="A step debugger for neural-network graphs. `opstep MODEL` opens one in JupyterLab."
    )
    parser.add_argument("--version", action="version", version=f"opstep {version('opstep')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        module = importlib.import_module(f"opstep.cli.{name.replace('-', '_')}")
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(execute=module.execute)
    arguments = parser.parse_args(words)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"note: {message}", file=sys.stderr)
        try:
            status: int = arguments.execute(arguments)
        except Error as error:
            print(f"opstep: {error}", file=sys.stderr)
            return 2
        except MemoryError:
            print("opstep: There is not enough memory. Try a smaller feed.", file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            return 130
    return status
