"""Layouts, from one worker process that all views share.

Graphviz holds the GIL and can take minutes or crash, so it runs where it can be killed.
"""

import atexit
import functools
import json
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from opstep.widgets.graph.dot import to_dot
from opstep.widgets.graph.picture import Cluster, Picture

Layout: TypeAlias = dict[str, Any]
"""As `worker.lay_out` returns it."""

_SECONDS = 20.0


class Worker:
    """For one thread at a time. The process starts when first needed, and again after it was killed."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None

    def lay_out(self, dot: str, seconds: float = _SECONDS) -> Layout:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                start_new_session=True,  # A kernel interrupt goes to the whole process group.
            )
        process = self._process
        assert process.stdin is not None and process.stdout is not None
        deadline = threading.Timer(seconds, process.kill)
        deadline.start()
        try:
            print(json.dumps(dot), file=process.stdin, flush=True)
            layout: Layout = json.loads(process.stdout.readline())
        except (OSError, ValueError) as error:
            self.stop()
            raise ChildProcessError("Graphviz failed or took too long") from error
        finally:
            deadline.cancel()
        return layout

    def stop(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            with suppress(OSError), process:
                process.kill()


_worker = Worker()
_queue = ThreadPoolExecutor(1, "opstep-layout")
_cached = functools.lru_cache(maxsize=128)(_worker.lay_out)
atexit.register(_worker.stop)


def request_layout(picture: Picture) -> Future[Layout]:
    """The picture's layout, soon. If Graphviz gives none, it is a plain column, marked "plain"."""
    return _queue.submit(_lay_out, picture)


def _lay_out(picture: Picture) -> Layout:
    try:
        return _cached(to_dot(picture))
    except OSError:
        return column_layout(picture)


def column_layout(picture: Picture) -> Layout:
    nodes: dict[str, list[float]] = {}
    clusters: dict[str, list[float]] = {}
    middle = 220

    def place(cluster: Cluster, y: float, depth: int) -> float:
        for member in cluster.members:
            if isinstance(member, Cluster):
                top, reach = y, max(middle - 12 * depth, 124)
                y = place(member, y + 28, depth + 1)
                clusters[member.id] = [middle - reach, top, middle + reach, y - 16]
            else:
                nodes[member.id] = [middle, y + member.size[1] / 2]
                y += member.size[1] + 30
        return y

    height = place(picture.top, 0, 0)
    halves = {node.id: node.size[1] / 2 for node in picture.nodes}
    edges = {}
    for index, edge in enumerate(picture.edges):
        start, end = nodes[edge.source][1] + halves[edge.source], nodes[edge.target][1] - halves[edge.target]
        bend = middle + (0 if 0 < end - start < 90 else 260)
        edges[str(index)] = [[middle, start], [bend, start + 8], [bend, end - 14], [middle, end - 6], [middle, end]]
    return {"size": [2 * middle, height], "nodes": nodes, "clusters": clusters, "edges": edges, "plain": True}
