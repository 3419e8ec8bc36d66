"""The hidden files that a save writes to until it is complete. A save that is killed leaves them for the next one."""

import contextlib
import os
import re
import secrets
import socket
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import psutil

from opstep.runtime.errors import UsageError

_NAME = re.compile(r"\.(?:(?P<machine>[0-9a-f]{8})-(?P<process>\d{1,9})-)?[0-9a-f]{16}\.partial")
_ABANDONED_SECONDS = 24 * 3600
"""No save pauses this long. It decides for a file whose process cannot be looked up, such as another machine's."""


@contextlib.contextmanager
def partial_files(target: Path, count: int) -> Iterator[list[Path]]:
    """Names to write under, beside `target`. Whatever has not been renamed by the end is removed."""
    scratch = [new_partial(target.parent) for _ in range(count)]
    try:
        remove_abandoned(target.parent)
        yield scratch
    except OSError as error:
        raise UsageError(f'"{target}" cannot be written: {error.strerror}.') from error
    finally:
        for leftover in scratch:
            with contextlib.suppress(OSError):
                leftover.unlink()


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def new_partial(folder: Path) -> Path:
    """A name that says which process is writing the file."""
    return folder / f".{_machine()}-{os.getpid()}-{secrets.token_hex(8)}.partial"


def remove_abandoned(folder: Path) -> None:
    for path in folder.glob(".*.partial"):
        with contextlib.suppress(OSError):  # It may be another user's, or have gone meanwhile.
            if _is_abandoned(path):
                path.unlink()


def _is_abandoned(path: Path) -> bool:
    name = _NAME.fullmatch(path.name)
    if name is None:
        return False
    if name["machine"] == _machine() and not psutil.pid_exists(int(name["process"])):
        return True
    return time.time() - path.stat().st_mtime > _ABANDONED_SECONDS


def _machine() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"
