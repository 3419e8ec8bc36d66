"""Write a quantized model with its worst quantizers mended. The exit status is 0 if the file is good, else 1."""

import argparse
from pathlib import Path

from opstep.analysis.repair.saving import check_target
from opstep.api import repair_quantized
from opstep.cli.options import feed_files
from opstep.cli.repair_options import add_repair_arguments, save_and_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="the quantized .onnx file")
    parser.add_argument("reference", type=Path, metavar="REFERENCE", help="the float model that it was made from")
    add_repair_arguments(parser)
    parser.add_argument("--tolerance", type=float, help="the relative L2 error that is allowed")


def execute(arguments: argparse.Namespace) -> int:
    check_target(arguments.output, [arguments.model, arguments.reference])
    feeds = feed_files([*arguments.feed, *arguments.feeds], "repair-quantized")
    result = repair_quantized(arguments.model, arguments.reference, feeds, tolerance=arguments.tolerance)
    return save_and_report(result, arguments)
