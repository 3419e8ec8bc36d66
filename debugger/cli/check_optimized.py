"""Name the optimizers of ONNX Runtime that change a model's result. The exit status is 0 if none does, else 1."""

import argparse
from typing import Any

from opstep.api import check_optimized
from opstep.cli.options import add_model_and_feed
from opstep.cli.reporting import add_json_argument, report_on_feeds
from opstep.runtime.errors import UsageError
from opstep.runtime.extras import require

_LEVELS = {"basic": "ORT_ENABLE_BASIC", "extended": "ORT_ENABLE_EXTENDED", "all": "ORT_ENABLE_ALL"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_feed(parser)
    parser.add_argument("--backend", default="onnxruntime", help="onnxruntime or onnxruntime:PROVIDER")
    parser.add_argument("--level", choices=_LEVELS, default="all", help="how much ONNX Runtime optimizes")
    parser.add_argument(
        "--config", action="append", default=[], metavar="KEY=VALUE", help="a session's config entry; may be repeated"
    )
    parser.add_argument("--tolerance", type=float, help="the relative L2 error up to which outputs agree")
    add_json_argument(parser)


def execute(arguments: argparse.Namespace) -> int:
    options = {"session_options": _session_options(arguments), "tolerance": arguments.tolerance}
    return report_on_feeds(
        lambda feed: check_optimized(arguments.model, feed, backend=arguments.backend, **options), arguments
    )


def _session_options(arguments: argparse.Namespace) -> Any:
    require("onnxruntime", "check-optimized")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, _LEVELS[arguments.level])
    for entry in arguments.config:
        key, equals, value = entry.partition("=")
        if not (key and equals):
            raise UsageError(f"--config takes KEY=VALUE, not {entry!r}.")
        try:
            options.add_session_config_entry(key, value)
        except RuntimeError as error:
            raise UsageError(f"ONNX Runtime refuses --config {entry!r}: {error}") from error
    return options
