"""What the panels call ops and operands, where the model's own names say little."""

import numpy as np

import opstep
from opstep.widgets.graph.infer_modules import modules_of
from tests.programs import parse
from tests.widgets import models


def test_operands_are_shown_with_their_roles(show):
    model = parse("""
        cut (float[n] x) => (float[m] y) <int64[1] val = {1}, int64[1] val_2 = {3}> {
            ["slice"] a = Slice(x, val, val_2)
            ["join"] y = Concat<axis = 0>(a, val_3)
            val_3 = Constant<value = float[1] {7}>()
        }""")
    user = show(opstep.debug(model, np.ones(5, np.float32)))
    assert [label for label, _ in user.node("slice")["rows"]] == ["starts", "ends"]
    assert [label for label, _ in user.node("join")["rows"]] == ["in 1"]
    user.do("op", "select_op", name="slice")
    assert [row["slot"] for row in user.see("op")["inputs"]] == ["data", "starts", "ends"]
    assert [row["slot"] for row in user.see("op")["outputs"]] == [""]


def test_an_op_that_lost_its_module_is_drawn_with_its_neighbours():
    names = ["/net/a/first", "lost", "lost too", "/net/a/second", "between", "/net/b/first", "/own", "/net/b/2", "last"]
    block = models.session_of(models.chain_nodes(names)).program.block
    found = dict(zip([op.name for op in block.ops], modules_of(block), strict=True))
    assert found["lost"] == found["lost too"] == ("net", "a")
    assert (found["between"], found["/own"], found["last"]) == (("net",), (), ())


def test_lists_give_the_module_of_an_op_whose_name_lacks_it(show):
    model = models.graph_of(models.chain_nodes(["node_neg", "/net/Neg"]), "v1")
    model.graph.node[0].metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'body', 'body.0', 'neg']")
    session = opstep.debug(model, [1, 2])
    session.step()
    user = show(session)
    assert [row["label"] for row in user.see("queue")["rows"]] == ["body/0/node_neg"]
    session.cont()
    assert {"body/0/node_neg", "/net/Neg"} < {row["label"] for row in user.open("profile")["rows"]}
