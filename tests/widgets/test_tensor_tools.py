"""Images, signals, sequences and layouts in the tensor panel, and pinning, subtracting, copying and saving."""

import ml_dtypes
import numpy as np
import pytest

import opstep
from opstep.widgets import Inspector
from opstep.widgets.tensor import slicing
from opstep.widgets.tensor.difference import difference
from opstep.widgets.tensor.slicing import Slicing, heatmap
from opstep.widgets.text import byte_size
from tests.widgets import models, programs


def heat(user):
    user.see("tensor")
    return user.widget._tensor_stable["heat"]


def pasted(user, session):
    return eval(user.see("tensor")["slice"]["expression"], {"s": session})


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
    assert heat(user)["values"] == programs.picture().tobytes()
    for role in ("tiles", "RGB"):
        user.do("tensor", "use_axis", axis=3, role=role)
        assert heat(user)["rgb"] == (role == "RGB")
    user.do("tensor", "use_axis", axis=1, role="RGB")
    assert not heat(user)["rgb"]


@pytest.mark.parametrize("shape", [(100_003,), (1101, 1003), (3, 9, 70_001)])
def test_thinning_hides_no_peak_and_no_nan(shape, monkeypatch):
    monkeypatch.setattr(slicing, "_PIECE", 5000)
    array = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    array.flat[[77_777, 9_001, -1]] = np.nan, -np.inf, 50
    cut = Slicing.of(shape).using(0, "tiles") if len(shape) == 3 else Slicing.of(shape)
    drawn = heatmap(opstep.Tensor(array), cut, finite=False)
    tiles, rows, columns = drawn["parts"]
    whole = array.reshape((1,) * (3 - len(shape)) + shape)
    padding = [(0, part["count"] * part["step"] - size) for part, size in zip(drawn["parts"], whole.shape, strict=True)]
    blocks = np.pad(whole, padding, "edge").reshape(tiles["count"], rows["count"], rows["step"], columns["count"], -1)
    expected = np.stack([blocks.min(axis=(2, 4)), blocks.max(axis=(2, 4))])
    np.testing.assert_array_equal(np.frombuffer(drawn["extremes"], "<f4"), expected.ravel())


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
    user.do("tensor", "jump", index=[0, 2, 3, 4])
    assert user.see("tensor")["slice"]["cursor"] == [0, 2, 3, 4]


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
