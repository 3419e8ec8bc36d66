"""The process that runs Graphviz: a line of DOT in, a line of coordinates out, both as JSON.

It is run as a script and imports nothing of opstep's, so it starts quickly. It ends when its input closes.
"""

import json
import sys
from typing import Any

import pygraphviz


def lay_out(dot: str) -> dict[str, Any]:
    """Places in points, from the top left: a node's centre, a cluster's corners, and an edge's Bézier curve and tip."""
    result = json.loads(pygraphviz.AGraph(string=dot).draw(format="json0", prog="dot"))
    _, _, width, height = map(float, result["bb"].split(","))

    def point(text: str) -> list[float]:
        x, y = map(float, text.split(",")[-2:])
        return [round(x, 1), round(height - y, 1)]

    nodes, clusters, edges = {}, {}, {}
    for item in result.get("objects", ()):
        if "pos" in item:
            nodes[item["name"]] = point(item["pos"])
        else:
            left, bottom, right, top = map(float, item["bb"].split(","))
            clusters[item["name"].removeprefix("cluster_")] = [left, height - top, right, height - bottom]
    for item in result.get("edges", ()):
        tip, *curve = item["pos"].split()
        edges[item["id"]] = [point(text) for text in (*curve, tip)]
    return {"size": [width, height], "nodes": nodes, "clusters": clusters, "edges": edges}


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(lay_out(json.loads(line))), flush=True)
