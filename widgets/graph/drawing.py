"""A picture and its layout, as the browser takes them."""

from collections.abc import Iterator
from typing import Any

from opstep.widgets.graph.layout import Layout
from opstep.widgets.graph.picture import Cluster, Node, Picture
from opstep.widgets.text import shortened


def drawing_of(picture: Picture, layout: Layout) -> dict[str, Any]:
    return {
        "block": str(id(picture.block)),
        "size": layout["size"],
        "nodes": [_node(node, *layout["nodes"][node.id]) for node in picture.nodes],
        "clusters": [
            {"id": cluster.id, "title": cluster.title, "box": _box(*layout["clusters"][cluster.id])}
            for cluster in _inside(picture.top)
        ],
        "edges": [
            {"name": edge.name, "points": layout["edges"][str(index)]} for index, edge in enumerate(picture.edges)
        ],
    }


def _node(node: Node, x: float, y: float) -> dict[str, Any]:
    width, height = node.size
    box = _box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    return {**vars(node), "name": shortened(node.name, 300), "box": box}


def _box(left: float, top: float, right: float, bottom: float) -> dict[str, int]:
    return {"x": round(left), "y": round(top), "width": round(right - left), "height": round(bottom - top)}


def _inside(cluster: Cluster) -> Iterator[Cluster]:
    for member in cluster.members:
        if isinstance(member, Cluster):
            yield member
            yield from _inside(member)
