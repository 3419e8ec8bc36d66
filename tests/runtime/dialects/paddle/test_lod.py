"""Sequence offsets: checked when given, and kept through feeds, ops, edits and fetches."""

import numpy as np
import pytest

import opstep
from tests.backends import BACKENDS
from tests.runtime.dialects.paddle.agreement import finished
from tests.runtime.dialects.paddle.models import FIXTURES, cases

MODEL = FIXTURES / "legacy/sequences"
LOD = [[0, 4, 11, 12]]


@pytest.fixture
def feed():
    return cases(MODEL)[0][0]


@pytest.mark.parametrize("lod", [[], [[0, 5]], [[0, 0, 2, 5, 5]], [[0, 2, 3], [0, 2, 3, 5]], np.array([[0, 1, 5]])])
def test_a_tensor_keeps_its_offsets(lod):
    tensor = opstep.Tensor(np.zeros((5, 2)), lod=lod)
    assert tensor.lod == opstep.Tensor(tensor).lod == [list(level) for level in lod]


@pytest.mark.parametrize(
    ("lod", "message"),
    [
        ([0, 2, 5], "a list of levels"),
        ([[0, 2.5, 5]], "whole numbers"),
        (3, "a list of levels"),
        ([[2, 3]], r"start at 0. If these are lengths, give \[0, 2, 5\]"),
        ([[]], "start at 0"),
        ([[0, 3, 2, 5]], "2 follows 3"),
        ([[0, 2, 4]], "must end at 5, the number of rows, but ends at 4"),
        ([[0, 3], [0, 2, 5]], "Level 0 of the lod must end at 2, the number of sequences in level 1"),
    ],
)
def test_wrong_offsets_are_refused(lod, message):
    with pytest.raises(opstep.Error, match=message):
        opstep.Tensor(np.zeros((5, 2)), lod=lod)


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
def test_offsets_come_back_with_the_fetches(feed, backend):
    session = finished(MODEL, feed, backend=backend)
    assert [(tensor.place, tensor.lod) for tensor in session.scope["fetch"]] == [("cpu", LOD)] * 2


def test_a_feed_without_offsets_is_told_how_to_give_them_and_can_be_repaired(feed):
    with pytest.warns(UserWarning, match='"words" is declared with lod_level=1'):
        session = opstep.debug(MODEL, feed | {"words": feed["words"].numpy()})
    stop = session.cont()
    assert (stop.reason, stop.op.type) == ("error", "gru")
    assert '"three" has no sequence offsets' in stop.message
    session.seek(0)
    session.set("words", feed["words"])
    assert session.cont().reason == "done"


def test_an_edited_tensor_keeps_the_offsets_of_the_one_that_it_replaces(feed):
    session = opstep.debug(MODEL, feed)
    session.set("words", np.ones((12, 1), np.int64))
    session.break_at(type="gru", hit=1)
    session.cont()
    assert session.scope["words"].lod == LOD
    session.set("three", np.zeros((12, 9), np.float32))
    session.set("four", 1.0, index=(0, 0))
    assert session.cont().reason == "done"
    assert session.scope["tags"].lod == LOD


def test_sequences_do_not_affect_each_other_and_may_be_empty(feed):
    together = finished(MODEL, feed).outputs
    words, start = feed["words"].numpy(), feed["start"].numpy()
    alone = {"words": opstep.Tensor(words[4:11], lod=[[0, 0, 7, 7]]), "start": start}
    for name, value in opstep.run(MODEL, alone, fetch=list(together)).items():
        np.testing.assert_allclose(value, together[name][4:11], atol=1e-5)


def test_offsets_pass_a_stand_in_for_an_op(feed):
    session = opstep.debug(MODEL, feed)
    session.set_op(next(op for op in session.program.ops if op.type == "mul"), function=lambda x, w: x @ w)
    assert session.cont().reason == "done"
    assert session.scope["three.mul"].lod == LOD
