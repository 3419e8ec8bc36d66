"""Run a model and name the op that breaks it. The exit status is 1 if there is a fault, and 0 if there is none."""

import argparse
import json

from opstep.analysis.diagnose.diagnosis import diagnose
from opstep.cli.options import add_model_arguments
from opstep.runtime.execution.precision import PRECISIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--precision", choices=PRECISIONS, help="run every op in this float type")
    parser.add_argument(
        "--float32-op", action="append", default=[], metavar="NAME", help="an op to keep in float32; may be repeated"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def execute(arguments: argparse.Namespace) -> int:
    result = diagnose(
        arguments.model,
        arguments.feed,
        fetch=arguments.fetch,
        backend=arguments.backend,
        precision=arguments.precision,
        float32_ops=arguments.float32_op,
    )
    print(json.dumps(result.to_dict(), indent=2) if arguments.json else result)
    return 130 if result.interrupted else 0 if result.ok else 1
