"""Name the op that makes a model differ from a reference. The exit status is 0 if the outputs agree, else 1."""

import argparse
import json
from pathlib import Path
from typing import Any

from opstep.analysis.compare.comparison import compare, same_feed
from opstep.analysis.compare.recordings import is_recording
from opstep.cli.options import add_model_arguments
from opstep.runtime.errors import UsageError
from opstep.runtime.execution.precision import PRECISIONS
from opstep.runtime.loading import load
from opstep.session import Session, debug, feed_of, options_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "reference",
        type=Path,
        nargs="?",
        metavar="REFERENCE",
        help="another model, or tensors as .npz, safetensors or Polygraphy's saved outputs; by default MODEL itself",
    )
    parser.add_argument("--precision", choices=PRECISIONS, help="run every op of MODEL in this float type")
    parser.add_argument("--reference-backend", metavar="BACKEND", help="numpy by default")
    parser.add_argument("--reference-precision", choices=PRECISIONS)
    parser.add_argument("--reference-feed", type=Path, metavar="FILE", help="by default the feed of MODEL")
    parser.add_argument("--tolerance", type=float, help="the relative L2 error up to which outputs agree")
    parser.add_argument("--outputs", nargs="+", metavar="NAME", help="those that count; by default all")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def execute(arguments: argparse.Namespace) -> int:
    options = {"fetch": arguments.fetch, "backend": arguments.backend, "precision": arguments.precision}
    session = debug(arguments.model, arguments.feed, **options)
    result = compare(session, _reference(arguments, session), arguments.tolerance, outputs=arguments.outputs)
    print(json.dumps(result.to_dict(), indent=2) if arguments.json else result)
    return 130 if result.interrupted else 0 if result.ok else 1


def _reference(arguments: argparse.Namespace, session: Session) -> Session | Path:
    path: Path | None = arguments.reference
    varied = arguments.reference_backend or arguments.reference_precision or arguments.reference_feed
    if path is not None and is_recording(path):
        if varied or (arguments.feed is None and session.program.feeds):
            raise UsageError("Recorded tensors need --feed, with the inputs that made them, and no --reference option.")
        return path
    if path is None and not (varied or arguments.precision or session.backend != "numpy"):
        raise UsageError("Name a reference, or an option in which the two runs differ, such as --reference-backend.")
    program = options_of(session).program if path is None else load(path)
    feed: Any = arguments.reference_feed or same_feed(feed_of(session), program)
    fetch = arguments.fetch if set(arguments.fetch or ()) <= program.block.variables.keys() else None
    backend = arguments.reference_backend or "numpy"
    return debug(program, feed, fetch=fetch, backend=backend, precision=arguments.reference_precision)
