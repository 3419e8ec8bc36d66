"""Write a float16 model with the ops that need it in float32. The exit status is 0 if the file is good, else 1."""

import argparse
from pathlib import Path

from opstep.analysis.repair.mixed_precision import MARGIN
from opstep.analysis.repair.saving import check_target
from opstep.api import keep_float32
from opstep.cli.options import feed_files
from opstep.cli.repair_options import add_repair_arguments, save_and_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="an .onnx file, or a folder that holds one")
    add_repair_arguments(parser)
    parser.add_argument("--tolerance", type=float, default=1e-2, help="the relative L2 error that is allowed")
    parser.add_argument("--margin", type=float, default=MARGIN, help="by what factor numbers may grow on other feeds")
    parser.add_argument("--backend", default="numpy", help="where to search, such as cuda or onnxruntime:webgpu")


def execute(arguments: argparse.Namespace) -> int:
    check_target(arguments.output, [arguments.model])
    feeds = feed_files([*arguments.feed, *arguments.feeds], "to-float16")
    options = {name: getattr(arguments, name) for name in ("tolerance", "margin", "backend")}
    return save_and_report(keep_float32(arguments.model, feeds=feeds, **options), arguments)
