"""Images, signals, sequences and layouts in the tensor panel, and pinning, subtracting, copying and saving."""

import itertools
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import opstep
from opstep.widgets import Inspector
from opstep.widgets.tensor import picture
from opstep.widgets.tensor.difference import difference
from opstep.widgets.tensor.slicing import Slicing
from opstep.widgets.text import byte_size
from tests.widgets import models, programs


def heat(user):
    user.see("tensor")
    return user.widget._tensor_stable["heat"]


def pasted(user, session):
    return eval(user.see("tensor")["tools"]["expression"], {"s": session})


@pytest.mark.parametrize(
    ("shape", "roles"),
    [
        ((1, 3, 48, 320), "index RGB rows columns"),
        ((2, 32, 32, 3), "index rows columns RGB"),
        ((3, 4, 4), "tiles rows columns"),
    ],
)
def test_three_channels_are_taken_for_an_image(shape, roles):
    assert Slicing.of(shape).roles() == roles.split()


def test_an_image_can_be_split_into_its_channels_and_joined_again(show):
    user = show(models.identity(programs.picture().transpose(0, 2, 3, 1).copy()), Inspector)
    assert heat(user)["rgb"]
    assert heat(user)["panes"][0]["values"] == programs.picture().tobytes()
    for role in ("tiles", "RGB"):
        user.do("tensor", "use_axis", axis=3, role=role)
        assert heat(user)["rgb"] == (role == "RGB")
    user.do("tensor", "use_axis", axis=1, role="RGB")
    assert not heat(user)["rgb"]


def points(drawn, shape):
    """As the page works them out: the index of each point, and each pane's value there."""
    parts = drawn["parts"]
    cells = np.indices([*(part["count"] for part in parts), drawn["points"]]).reshape(4, -1)
    offsets = np.frombuffer(drawn["offsets"], "<u4")
    index = [np.zeros(len(offsets), int) for _ in shape]
    for part, cell, within in zip(parts, cells, (0, *np.divmod(offsets, parts[2]["step"])), strict=False):
        if part["axis"] is not None:
            index[part["axis"]] = part["start"] + part["step"] * cell + within
    return tuple(index), [np.frombuffer(pane["values"], "<f8" if pane["wide"] else "<f4") for pane in drawn["panes"]]


THINNED = [(100_003,), (1101, 1003), (3, 9, 70_001)]


def whole(shape):
    return Slicing.of(shape).using(0, "tiles") if len(shape) == 3 else Slicing.of(shape)


@pytest.mark.parametrize("shape", THINNED)
def test_thinning_hides_no_nan_and_no_peak_of_a_signal_and_each_point_says_where_it_is(shape, monkeypatch):
    monkeypatch.setattr(picture, "_PIECE", 5000)
    array = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    array.flat[[77_776, 77_777, 9_001, -1]] = -np.inf, np.nan, -np.inf, 50
    index, (values,) = points(picture.heatmap([opstep.Tensor(array)], whole(shape), finite=False), shape)
    np.testing.assert_array_equal(values, array[index])
    expected = {77_777, 9_001, array.size - 1} if len(shape) == 1 else {77_777, 9_001}
    assert expected <= set(np.ravel_multi_index(index, shape))


@pytest.mark.parametrize("shape", THINNED)
def test_a_thinned_difference_shows_the_one_element_that_differs_in_all_three_panes(shape):
    old = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    new = old.copy()
    new.flat[77_777] -= 50
    tensors = [opstep.Tensor(each) for each in (new, old, new - old)]
    index, panes = points(picture.heatmap(tensors, whole(shape), difference=True), shape)
    for tensor, values in zip(tensors, panes, strict=True):
        np.testing.assert_array_equal(values, tensor.numpy()[index])
    assert panes[2].min() == pytest.approx(-50)


def test_sequence_boundaries_show_in_the_picture_and_the_grid(show):
    user = show(programs.sequences(np.ones((6, 2)), [[0, 1, 3], [0, 2, 5, 6]]))
    user.do("tensor", "move", cursor=[4, 0])
    part = user.see("tensor")["slice"]
    assert heat(user)["boundaries"] == [[0, 2, 6], [0, 2, 5, 6]]
    assert [row[0]["boundary"] for row in part["page"]["cells"]] == [None, None, "top", None, None, "top"]
    assert part["sequences"] == "3 sequences, lod [[0, 1, 3], [0, 2, 5, 6]]. Row 4 is in sequence 1, rows 2–4."


def test_a_tensor_with_a_layout_shows_in_either_order(show):
    session = programs.laid_out()
    session.step()
    user = show(session)
    assert user.see("tensor")["heading"]["type"] == "float32[1,3,48,64] as NC4HW4"
    padded = byte_size(session.scope["x"].stored().nbytes)
    assert user.see("tensor")["heading"]["about"] == f"cpu · {padded}" and padded != byte_size(3 * 48 * 64 * 4)
    assert next(row for row in user.open("scope")["rows"] if row.get("name") == "x")["bytes"] == padded
    np.testing.assert_array_equal(pasted(user, session), programs.picture()[0])
    user.do("tensor", "order", stored=True)
    user.do("tensor", "use_axis", axis=3, role="rows")
    user.do("tensor", "use_axis", axis=4, role="columns")
    user.do("tensor", "use_axis", axis=2, role="index")
    user.do("tensor", "move", cursor=[0, 0, 47, 60, 0])
    part = user.see("tensor")["slice"]
    assert (part["shape"], part["editable"]) == ([1, 1, 48, 64, 4], False)
    assert user.values()[-1] == ["1", "1", "0", "0"]
    assert pasted(user, session)[-1].tolist() == [1, 1, 0, 0]
    user.do("tensor", "find", wanted="greatest")
    assert user.see("tensor")["slice"]["cursor"] == [0, 0, 0, 63]


def test_the_feed_and_the_fetch_show_their_conversions(show):
    user = show(programs.laid_out())
    assert [port["conversion"] for port in user.open("feed_fetch")["ports"]] == ["NCHW → NC4HW4", "NHWC → NCHW"]
    user.press("continue")
    assert [port["conversion"] for port in user.see("feed_fetch")["ports"]] == [
        "NCHW [1,3,48,64] → NC4HW4 [1,1,48,64,4], adding 1 channel of zeros",
        "NHWC [1,48,64,3] → NCHW [1,3,48,64]",
    ]


def test_a_pin_outlives_its_step_and_is_subtracted_from_another_tensor(show):
    session = models.diamond()
    session.step()
    user = show(session)
    user.do("tensor", "pin")
    user.press("step")
    (pin,) = user.see("tensor")["pins"]
    user.do("tensor", "use_pin", key=pin["key"], use="subtract")
    assert user.values() == [["1", "2", "3"]] * 2
    assert "6 of 6 differ, relative L2 error 0.714" in user.see("tensor")["remarks"][0]
    assert not user.see("tensor")["slice"]["editable"]
    user.press("restart")
    user.do("tensor", "use_pin", key=pin["key"], use="view")
    assert user.values() == [["0", "1", "2"], ["3", "4", "5"]]
    user.do("op", "select_operand", op="left", name="bias")
    assert "cannot be subtracted" in user.see("tensor")["remarks"][0]
    assert user.values() == [["1", "2", "3"]]
    user.do("tensor", "use_pin", key=pin["key"], use="remove")
    assert user.see("tensor")["pins"] == user.see("tensor")["remarks"] == []


@pytest.mark.parametrize(
    ("new", "old", "expected"),
    [
        (np.float32([np.nan, np.inf, np.nan, 1]), np.float16([np.nan, np.inf, 0, np.inf]), [0, 0, np.nan, -np.inf]),
        (np.int64([2**62 + 1, -(2**63)]), np.int64([2**62, 2**63 - 1]), [1, -(2.0**64)]),
        (np.uint8([0, 255]), np.uint8([255, 0]), [-255, 255]),
        (np.array([True, False]), np.array([False, False]), [1, 0]),
        (np.array([-8], ml_dtypes.int4), np.array([1.5], ml_dtypes.bfloat16), [-9.5]),
        (np.complex64([1j]), np.float32([1]), [1j - 1]),
        (np.array(["a", "b"], object), np.array(["a", "c"], object), [False, True]),
        (np.array([1, 2.0**127], ml_dtypes.bfloat16), np.array([0, -(2.0**127)], ml_dtypes.bfloat16), [1, 2.0**128]),
        (np.float64(1e300), np.float64(-1e300), 2e300),
    ],
)
def test_differences_of_every_kind(new, old, expected):
    np.testing.assert_array_equal(difference(opstep.Tensor(new), opstep.Tensor(old)).tensor, expected)


def test_a_hostile_name_stays_text_in_the_expression_and_the_file_name(show, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    session = models.hostile()
    session.step()
    user = show(session, Inspector)
    for name in models.HOSTILE:
        session.step()
        np.testing.assert_array_equal(pasted(user, session), session.scope[name])
        before = set(tmp_path.iterdir())
        user.do("tensor", "save")
        (file,) = set(tmp_path.iterdir()) - before
        np.testing.assert_array_equal(np.load(file), session.scope[name])


@pytest.mark.parametrize(
    "array", [np.array([1.5, -3], ml_dtypes.bfloat16), np.array([-8, 7], ml_dtypes.int4), np.array("é", object)]
)
def test_what_is_saved_loads_without_a_pickle_and_replaces_no_file(show, tmp_path, monkeypatch, array):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "x.npy").write_text("mine")
    session = models.identity(array)
    user = show(session, Inspector)
    user.do("tensor", "save")
    assert user.see("tensor")["remarks"][0].startswith("Saved x-2.npy")
    assert np.load("x-2.npy").tolist() == array.tolist() == np.asarray(pasted(user, session)).tolist()
    assert (tmp_path / "x.npy").read_text() == "mine"


@pytest.mark.parametrize(("tiles", "rows", "columns"), list(itertools.permutations(range(3))))
def test_the_expression_gives_the_slice_with_its_axes_as_they_are_drawn(show, tiles, rows, columns):
    session = models.identity(np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5))
    user = show(session, Inspector)
    for axis, role in [(columns, "columns"), (rows, "rows"), (tiles, "tiles")]:
        user.do("tensor", "use_axis", axis=axis + 1, role=role)
    user.do("tensor", "move", cursor=[1, 0, 0, 0])
    assert pasted(user, session).shape == tuple(part["count"] for part in heat(user)["parts"])
    assert pasted(user, session).tobytes() == heat(user)["panes"][0]["values"]


def test_the_expression_never_names_another_session(show, monkeypatch):
    def expression(**namespace):
        monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(**namespace))
        return user.see("tensor")["tools"]["expression"].removesuffix(".scope['x'][:]")

    session, other = models.identity(np.float32([1, 2])), models.diamond()
    user = show(session, Inspector)
    assert expression(s=other, mine=session) == "mine"
    assert expression(s=other, found=opstep.diagnose(session)) == "found.session"
    assert expression(s=other, _oh={1: other, 4: session}) == "Out[4]"
    assert expression(s=other) == "session"


def test_an_empty_tensor_can_be_pinned_saved_and_copied(show, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    session = models.identity(np.zeros((0, 3), np.float32))
    user = show(session, Inspector)
    user.do("tensor", "pin")
    user.do("tensor", "save")
    assert np.load("x.npy").shape == pasted(user, session).shape == (0, 3)
    assert [pin["name"] for pin in user.see("tensor")["pins"]] == ["x"]


def test_the_plot_of_a_loop_has_the_edits(show):
    session = models.doubling(3)
    session.seek_iteration(1, "loop")
    session.step()
    user = show(session)
    user.do("tensor", "plot")
    session.set("twice", [100, 100])
    assert user.see("tensor")["course"]["edited"] == [2]
    user.press("continue")
    plot = user.see("tensor")["course"]
    assert np.float64(plot["lines"][-1]).tolist() == [4, 8, 100, 200] and plot["edited"] == [2]
