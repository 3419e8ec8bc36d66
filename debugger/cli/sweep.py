"""Diagnose a model on many feeds. The exit status is 1 if any of them has a fault, and 0 if none has."""

import argparse
from pathlib import Path

from opstep.api import sweep
from opstep.cli.options import add_model_arguments, add_precision_arguments, debug_options, feed_files
from opstep.cli.reporting import add_json_argument, report
from opstep.runtime.loading import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("feeds", type=Path, nargs="*", metavar="FEEDS", help="feeds, or folders of .npz files")
    add_precision_arguments(parser)
    add_json_argument(parser)


def execute(arguments: argparse.Namespace) -> int:
    feeds = feed_files([*filter(None, [arguments.feed]), *arguments.feeds], "sweep")
    program = load(arguments.model)
    return report(sweep(program, feeds, **debug_options(arguments, program)), arguments.json)
