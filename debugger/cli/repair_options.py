"""What the commands that write a repaired model share."""

import argparse
import json
from pathlib import Path
from typing import Any

from opstep.cli.reporting import INTERRUPTED, add_json_argument


def add_repair_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("feeds", type=Path, nargs="*", metavar="FEEDS", help="feeds, or folders of .npz files")
    parser.add_argument("--feed", type=Path, action="append", default=[], metavar="FILE", help="the same, by option")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="the .onnx file to write")
    add_json_argument(parser)


def save_and_report(result: Any, arguments: argparse.Namespace) -> int:
    """An interrupted search writes nothing. One that missed its goal writes the best that it found."""
    saved = None if result.interrupted else result.save(arguments.output)
    if arguments.json:
        print(json.dumps({**result.to_dict(), "saved": saved and saved.to_dict()}, indent=2))
    else:
        print(result, saved or "Nothing was written.", sep="\n")
    if saved is None:
        return INTERRUPTED
    return 0 if result.ok and saved.ok else 1
