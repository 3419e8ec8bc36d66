"""A picture as DOT."""

from collections.abc import Sequence

import graphviz

from opstep.widgets.graph.picture import Cluster, Picture
from opstep.widgets.graph.svg import printable
from opstep.widgets.text import shortened

_POINTS_PER_INCH = 72


def to_dot(picture: Picture) -> str:
    """For the layout. Graphviz is given only ids and sizes, so no name of the user's can be misread there."""
    graph = graphviz.Digraph(
        graph_attr={"ranksep": "0.42", "nodesep": "0.36", "nslimit": "8", "newrank": "true"},
        node_attr={"shape": "box", "fixedsize": "true", "label": ""},
        edge_attr={"arrowsize": "0.5"},
    )
    _add_members(graph, picture.top)
    for index, edge in enumerate(picture.edges):
        graph.edge(edge.source, edge.target, id=str(index))
    return str(graph.source)


def _add_members(graph: graphviz.Digraph, cluster: Cluster) -> None:
    for member in cluster.members:
        if isinstance(member, Cluster):
            # An empty table keeps room for the title.
            title = 7 * len(member.title) + 24
            room = f'<<table border="0" fixedsize="true" width="{title}" height="12"><tr><td></td></tr></table>>'
            inner = graphviz.Digraph(f"cluster_{member.id}", graph_attr={"label": room, "margin": "12"})
            _add_members(inner, member)
            graph.subgraph(inner)
        else:
            width, height = (f"{points / _POINTS_PER_INCH:.4f}" for points in member.size)
            graph.node(member.id, width=width, height=height)


def to_labelled_dot(picture: Picture, labels: Sequence[str]) -> str:
    """For the user's own tools: with the names of the ops, and `labels` beside the variables on the edges."""
    graph = graphviz.Digraph(node_attr={"shape": "box", "style": "rounded"})
    _add_labelled(graph, picture.top)
    for edge, label in zip(picture.edges, labels, strict=True):
        graph.edge(edge.source, edge.target, _literal(label), tooltip=_literal(edge.name))
    return str(graph.source)


def _add_labelled(graph: graphviz.Digraph, cluster: Cluster) -> None:
    for member in cluster.members:
        if isinstance(member, Cluster):
            inner = graphviz.Digraph(f"cluster_{member.id}", graph_attr={"label": _literal(member.title)})
            _add_labelled(inner, member)
            graph.subgraph(inner)
        else:
            name = [shortened(member.name, 300)] if member.kind == "op" else []
            graph.node(member.id, _literal(member.title, *name, *(" ".join(row) for row in member.rows)))


def _literal(*lines: str) -> str:
    """Graphviz reads escapes and HTML entities even in quoted text."""
    escaped = (printable(line).replace("&", "&amp;").replace("\\", "\\\\").replace('"', "&quot;") for line in lines)
    text: str = graphviz.nohtml("\\n".join(escaped))
    return text
