"""Diagnose a model on many feeds. The exit status is 1 if any of them has a fault, and 0 if none has."""

import argparse
from pathlib import Path

from opstep.analysis.diagnose.feed_sets import feeds_in
from opstep.api import sweep
from opstep.cli.options import add_model_arguments, add_precision_arguments, debug_options
from opstep.cli.reporting import add_json_argument, report
from opstep.runtime.errors import UsageError
from opstep.runtime.loading import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("feeds", type=Path, nargs="*", metavar="FEEDS", help="feeds, or folders of .npz files")
    add_precision_arguments(parser)
    add_json_argument(parser)


def execute(arguments: argparse.Namespace) -> int:
    feeds = _labelled([*filter(None, [arguments.feed]), *arguments.feeds])
    program = load(arguments.model)
    return report(sweep(program, feeds, **debug_options(arguments, program)), arguments.json)


def _labelled(paths: list[Path]) -> dict[str, Path]:
    """By file name or, where two have the same, by path."""
    if not paths:
        raise UsageError("sweep needs feeds. Name a folder of .npz files, or the files themselves.")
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
