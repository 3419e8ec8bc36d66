"""How much of the host's memory this process can still have."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class _Files(NamedTuple):
    """Where one version of Linux's control groups keeps its figures."""

    folder: str
    limit: str
    usage: str
    reclaimable: tuple[str, ...]
    """The entries of memory.stat that count cached files, which are dropped before a process is killed."""


_VERSION_2 = _Files("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file"))
_VERSION_1 = _Files(
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def available_bytes(root: Path = Path("/")) -> int:
    """The machine's free memory, or less where a container or a batch job limits the process."""
    import psutil

    return min([int(psutil.virtual_memory().available), *_room_under_limits(root)])


def _room_under_limits(root: Path) -> Iterator[int]:
    for folder, files in _control_groups(root):
        try:
            limit, usage = (int((folder / name).read_text()) for name in (files.limit, files.usage))
            entries = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        except (OSError, ValueError):  # A group without a limit says "max".
            continue
        yield max(limit - usage + sum(int(entries.get(name, 0)) for name in files.reclaimable), 0)


@functools.cache
def _control_groups(root: Path) -> list[tuple[Path, _Files]]:
    """The process's group and those around it, any of which may set a limit. A container sees its own as the top."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    groups = []
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            files, path = _VERSION_1 if controllers else _VERSION_2, Path(name.lstrip("/"))
            groups += [(root / files.folder / part, files) for part in (path, *path.parents)]
    return [(folder, files) for folder, files in groups if (folder / files.limit).exists()]
