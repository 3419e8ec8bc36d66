import itertools
import random
from dataclasses import replace

import psutil
import pytest

import opstep
from opstep.runtime.ir.program import Source
from opstep.runtime.ir.wiring import wired
from opstep.widgets.graph import layout
from opstep.widgets.graph.dot import to_dot
from opstep.widgets.graph.drawing import drawing_of
from opstep.widgets.graph.folding import Folding, Group, ops_of, tree_of
from opstep.widgets.graph.picture import MAX_EDGES, Picture
from tests.real_models import model_path
from tests.widgets import models


def block_of(nodes):
    return wired(opstep.load(models.graph_of(nodes, nodes[-1][3]))).block


def tangle(size):
    rng = random.Random(0)
    return [(f"n{i}", "Sum", [f"v{rng.randrange(i)}" for _ in range(6)] if i else ["x"], f"v{i}") for i in range(size)]


BLOCKS = {
    "no modules": lambda: block_of(models.chain_nodes([f"n{i}" for i in range(20_000)])),
    "wide": lambda: block_of([(f"n{i}", "Neg", ["x"], f"v{i}") for i in range(5000)]),
    "many modules": lambda: block_of(models.chain_nodes([f"/m{i // 3}/n{i}" for i in range(3000)])),
    "deep": lambda: block_of(models.chain_nodes(["/a" * (i // 60) + f"/n{i}" for i in range(3000)])),
    "interleaved": lambda: block_of(models.chain_nodes([f"/m{i % 7}/k{i % 5}/n{i}" for i in range(2000)])),
    "tangled": lambda: block_of(tangle(1500)),
    "piper": lambda: wired(opstep.load(model_path("piper"))).block,
}


@pytest.mark.parametrize("kind", BLOCKS)
def test_any_op_can_be_shown_in_a_bounded_view_that_has_each_op_once(kind):
    block, rng = BLOCKS[kind](), random.Random(1)
    folding = Folding(tree_of(block))
    for index in rng.sample(range(len(block.ops)), 12):
        if folded := [node for node in folding.nodes() if isinstance(node, Group)]:
            folding.unfold(rng.choice(folded))
        folding.reveal(index)
        picture = Picture(block, folding)
        assert picture.node_of(index) == f"o{index}"
        assert len(picture.nodes) <= 150 and len(picture.edges) <= MAX_EDGES
        assert sorted(op for member in picture.members for op in ops_of(member)) == folding.root.ops


def test_piper_opens_on_its_named_parts():
    block = BLOCKS["piper"]()
    titles = {node.title for node in Picture(block, Folding(tree_of(block))).nodes}
    assert {"feed", "enc_p", "dp", "flow", "dec", "fetch"} <= titles


def test_a_module_on_its_own_has_ports_for_what_crosses_its_border():
    block = models.layers(3, 10).program.block
    folding = Folding(tree_of(block))
    folding.show_only(next(group for group in folding.tree.groups if group.label == "layer.1"))
    assert [node.name for node in Picture(block, folding).nodes if node.kind == "port"] == ["v9", "v19"]


def small_picture():
    block = models.layers(3, 5).program.block
    return Picture(block, Folding(tree_of(block)))


@pytest.mark.parametrize("lay_out", [lambda picture: layout.request_layout(picture).result(), layout.column_layout])
def test_boxes_do_not_overlap_and_edges_join_them(lay_out):
    picture = small_picture()
    drawing = drawing_of(picture, lay_out(picture))
    boxes = {node["id"]: node["box"] for node in drawing["nodes"]}
    for upper, lower in itertools.pairwise(boxes.values()):
        assert upper["y"] + upper["height"] < lower["y"]
    for edge, drawn in zip(picture.edges, drawing["edges"], strict=True):
        source, target = boxes[edge.source], boxes[edge.target]
        assert drawn["points"][0][1] == pytest.approx(source["y"] + source["height"], abs=3)
        assert drawn["points"][-1][1] == pytest.approx(target["y"], abs=3)


def test_graphviz_sees_no_name_from_the_model():
    block = models.hostile().program.block
    dot = to_dot(Picture(block, Folding(tree_of(block))))
    assert "cluster_" in dot and dot.isascii() and "img" not in dot and "xxx" not in dot


def test_a_slow_layout_is_killed_and_the_next_one_works_without_dot(monkeypatch):
    monkeypatch.setenv("PATH", "")
    rng, worker = random.Random(0), layout.Worker()
    before = set(psutil.Process().children())
    with pytest.raises(ChildProcessError):
        worker.lay_out(
            "digraph {" + "".join(f"{rng.randrange(900)}->{rng.randrange(900)};" for _ in range(9000)) + "}", 1
        )
    assert set(psutil.Process().children()) == before
    assert len(worker.lay_out(to_dot(small_picture()))["nodes"]) == 17
    worker.stop()
    assert set(psutil.Process().children()) == before


def test_without_graphviz_the_graph_is_a_column_and_says_so(monkeypatch, show):
    def fail(dot):
        raise ChildProcessError

    monkeypatch.setattr(layout, "_cached", fail)
    user = show(models.diamond())
    assert len(user.drawing()["nodes"]) == 6
    assert "plain column" in user.see("graph")["remark"]


def decoding(**changes):
    """Three calls of a module with two inner modules, and an op of the caller's after each."""
    steps = [(("net", "embed"), 1), (("net", "embed"), 2), (("net",), 3), (("net", "head"), 4), ((), 5)] * 3
    block = block_of(models.chain_nodes([f"n{i}" for i in range(len(steps))]))
    own = {
        f"n{i}": {"module": path, "source": Source("net.py", line)} | (changes if path else {})
        for i, (path, line) in enumerate(steps)
    }
    return replace(block, ops=tuple(replace(op, **own.get(op.name, {})) for op in block.ops))


def test_each_call_of_a_module_is_a_group_of_its_own():
    calls = [child for child in tree_of(decoding()).top.children if isinstance(child, Group)]
    assert [(call.label, len(call.ops)) for call in calls] == [("net", 4), ("net (2)", 4), ("net (3)", 4)]
    assert [call.children[0].label for call in calls] == ["embed"] * 3


@pytest.mark.parametrize("changes", [{"source": None}, {"forward": "n0"}])
def test_a_module_whose_ops_are_only_scattered_is_one_group(changes):
    calls = [child for child in tree_of(decoding(**changes)).top.children if isinstance(child, Group)]
    assert [(call.label, len(call.ops)) for call in calls] == [("net", 12)]
