"""The arguments that subcommands share."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opstep.analysis.diagnose.feed_sets import feeds_in
from opstep.control.patterns import matcher
from opstep.runtime.errors import UsageError
from opstep.runtime.execution.precision import PRECISIONS
from opstep.runtime.ir.program import Program, ops_by_name


def add_model_and_feed(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a model file, or a folder that holds one")
    parser.add_argument(
        "--feed", type=Path, metavar="FILE", help="an .npz, .npy or .pb file, or a folder of input_N.pb files"
    )


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_feed(parser)
    parser.add_argument(
        "--fetch", action="append", metavar="NAME", help="a variable to compute in place of the outputs"
    )
    parser.add_argument("--backend", default="numpy", help="numpy, cuda, cuda:N, mps, torch:cpu or onnxruntime")


def add_precision_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--precision", choices=PRECISIONS, help="run every op in this float type")
    parser.add_argument(
        "--float32-op", action="append", default=[], metavar="GLOB", help="ops to keep in float32; may be repeated"
    )


def debug_options(arguments: argparse.Namespace, program: Program) -> dict[str, Any]:
    """The options of `opstep.debug`, from the model's and the precision's arguments."""
    return {
        "fetch": arguments.fetch,
        "backend": arguments.backend,
        "precision": arguments.precision,
        "float32_ops": matching_ops(arguments.float32_op, program),
    }


def feed_files(paths: list[Path], command: str) -> dict[str, Path]:
    """By file name or, where two have the same, by path."""
    if not paths:
        raise UsageError(f"{command} needs feeds. Name a folder of .npz files, or the files themselves.")
    feeds: list[Path] = []
    for path in paths:
        if not path.exists():
            raise UsageError(f"There is no {str(path)!r}.")
        found = list(feeds_in(path).values())
        if not found and path.is_dir() and not any(path.glob("*.pb")):
            raise UsageError(f"The folder {str(path)!r} holds no .npz files.")
        feeds += found or [path]
    named = {feed.name: feed for feed in feeds}
    return named if len(named) == len(feeds) else {str(feed): feed for feed in feeds}


def matching_ops(globs: Sequence[str], program: Program) -> list[str]:
    """The names of the ops that these globs match. Each must match some, and an op's own name means only that op."""
    names = ops_by_name(program)
    found: list[str] = []
    for glob in globs:
        found += [glob] if glob in names else filter(matcher(glob, names, "any op's name"), names)
    return list(dict.fromkeys(found))
