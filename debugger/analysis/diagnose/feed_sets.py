"""A folder of .npz files as a set of feeds."""

import re
from pathlib import Path


def feeds_in(folder: Path) -> dict[str, Path]:
    """By file name, with "feed2" before "feed10". It is empty for a file, or a folder that holds no such feeds."""
    files = folder.expanduser().iterdir() if folder.expanduser().is_dir() else ()
    # macOS leaves a hidden "._NAME" beside each file on some disks, which is no archive.
    feeds = [file for file in files if file.suffix.lower() == ".npz" and not file.name.startswith(".")]
    return {file.name: file for file in sorted(feeds, key=_natural_order)}


def _natural_order(file: Path) -> list[str | int]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", file.name)]
