"""Name the op at which a row of a batch depends on the others or on its padding. The exit status is 1 if one does."""

import argparse

from opstep.api import check_batch
from opstep.cli.options import add_model_arguments, add_precision_arguments, debug_options
from opstep.cli.reporting import add_json_argument, report_on_feeds
from opstep.runtime.errors import UsageError
from opstep.runtime.loading import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_precision_arguments(parser)
    add_json_argument(parser)


def execute(arguments: argparse.Namespace) -> int:
    if arguments.feed is None:
        raise UsageError("check-batch needs --feed, with two rows or more, or with a mask that shows padding.")
    program = load(arguments.model)
    options = debug_options(arguments, program)
    return report_on_feeds(lambda feed: check_batch(program, feed, **options), arguments)
