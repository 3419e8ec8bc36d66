"""A picture as DOT. Graphviz is given only ids and sizes, so no name of the user's can be misread there."""

import graphviz

from opstep.widgets.graph.picture import Cluster, Picture

_POINTS_PER_INCH = 72


def to_dot(picture: Picture) -> str:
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
