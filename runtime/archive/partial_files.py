"""The hidden files that a save writes to until it is complete. A save that is killed leaves them for the next one."""

import contextlib
import os
import re
import secrets
import socket
import time
import zlib
from pathlib import Path

import psutil

_NAME = re.compile(r"\.(?:(?P<machine>[0-9a-f]{8})-(?P<process>\d{1,9})-)?[0-9a-f]{16}\.partial")
_ABANDONED_SECONDS = 24 * 3600
"""No save pauses this long. It decides for a file whose process cannot be looked up, such as another machine's."""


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
