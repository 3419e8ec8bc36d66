"""Run a model and name the op that breaks it. The exit status is 1 if there is a fault, and 0 if there is none."""

import argparse

from opstep.api import diagnose
from opstep.cli.options import add_model_arguments, add_precision_arguments, debug_options
from opstep.cli.reporting import add_json_argument, report_on_feeds
from opstep.runtime.loading import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_precision_arguments(parser)
    add_json_argument(parser)


def execute(arguments: argparse.Namespace) -> int:
    program = load(arguments.model)
    options = debug_options(arguments, program)
    return report_on_feeds(lambda feed: diagnose(program, feed, **options), arguments)
