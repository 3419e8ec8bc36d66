"""Printing an analysis's result, and turning it into an exit status."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opstep.analysis.diagnose.feed_sets import feeds_in
from opstep.analysis.report import counted
from opstep.runtime.errors import Error, UsageError

INTERRUPTED = 130


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def report(result: Any, as_json: bool, **more: object) -> int:
    """Print the result, with `more` entries if it is JSON, and give the exit status."""
    print(json.dumps({**more, **result.to_dict()}, indent=2) if as_json else result)
    if result.interrupted:
        return INTERRUPTED
    return 0 if result.ok else 1


def report_on_feeds(analysis: Callable[[Path | None], Any], arguments: argparse.Namespace) -> int:
    """Run an analysis on --feed. For a folder of feeds, report on the first that has a fault, or else on the last."""
    feeds = feeds_in(arguments.feed) if arguments.feed else {}
    if not feeds:
        return report(analysis(arguments.feed), arguments.json)
    for count, (name, feed) in enumerate(feeds.items(), 1):
        try:
            result = analysis(feed)
        except Error as error:
            raise UsageError(f"With the feed {name!r}: {error}") from error
        if not result.ok or count == len(feeds):
            break
        result.session.close()
    if not arguments.json and result.ok:
        print(f"No fault was found with {counted(count, 'feed')}. The last is {name!r}:")
    elif not arguments.json:
        print(f"Feed {count:,} of {len(feeds):,}, {name!r}:")
    return report(result, arguments.json, feed=name, count=count)
