import itertools
import threading

import ml_dtypes
import numpy as np
import onnx
import pytest

import opstep
from opstep.inspection import binding
from opstep.widgets import Inspector
from opstep.widgets.tensor import search
from opstep.widgets.tensor.picture import heatmap
from opstep.widgets.tensor.slicing import MAX_CELLS, Slicing, page, parse
from tests.widgets import models
from tests.widgets.user import wait_until


def drawn_values(heat):
    """The first point of each cell."""
    (pane,) = heat["panes"]
    values = np.frombuffer(pane["values"], "<f8" if pane["wide"] else "<f4")[:: heat["points"]]
    return values.reshape([part["count"] for part in heat["parts"]])


@pytest.mark.parametrize(("tiles", "rows", "columns"), list(itertools.permutations(range(4), 3)))
def test_each_drawn_number_is_the_element_at_its_index(tiles, rows, columns):
    array = np.random.default_rng(0).normal(size=(3, 8, 7, 9)).astype(np.float32)
    slicing = Slicing(array.shape, (2, 7, 1, 6), rows, columns, tiles)
    (fixed,) = {0, 1, 2, 3} - {tiles, rows, columns}
    expected = array.transpose(fixed, tiles, rows, columns)[slicing.cursor[fixed]]
    np.testing.assert_array_equal(drawn_values(heatmap([opstep.Tensor(array)], slicing)), expected)
    cells = [cell for row in page(opstep.Tensor(array), slicing)["cells"] for cell in row]
    assert list(slicing.cursor) in [cell["index"] for cell in cells]
    assert all(np.float32(cell["exact"]) == array[tuple(cell["index"])] for cell in cells)


@pytest.mark.parametrize("shape", [(3000, 2000), (5_000_000,), (1, 700, 90, 90)])
def test_a_large_tensor_is_thinned_to_a_bounded_picture(shape):
    array = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    slicing = Slicing.of(shape).using(1, "tiles").at([0, 650, 0, 0]) if len(shape) == 4 else Slicing.of(shape)
    heat = heatmap([opstep.Tensor(array)], slicing)
    index = [0] * len(shape)
    for part in heat["parts"]:
        if part["axis"] is not None:
            index[part["axis"]] = part["start"] + part["step"] * (part["count"] - 1)
    assert drawn_values(heat).size <= MAX_CELLS
    assert drawn_values(heat)[-1, -1, -1] == array[tuple(index)]


def test_attention_heads_show_side_by_side_at_first():
    slicing = Slicing.of((1, 12, 128, 128))
    assert (slicing.tiles, slicing.rows, slicing.columns) == (1, 2, 3)


def test_a_spectrum_shows_its_two_parts_as_tiles():
    slicing = Slicing.of((1, 4801, 11, 2))
    assert (slicing.tiles, slicing.rows, slicing.columns) == (3, 1, 2)


@pytest.mark.parametrize(
    ("array", "texts"),
    [
        (np.array([2**62 + 1, -1]), [["4611686018427387905", "-1"]]),
        (np.array([True, False]), [["True", "False"]]),
        (np.array([1.5, np.inf], ml_dtypes.bfloat16), [["1.5", "Inf"]]),
        (np.array([-8, 7], ml_dtypes.int4), [["-8", "7"]]),
        (np.array([1e308, -1e308]), [["1e+308", "-1e+308"]]),
        (np.array([np.nan, np.nan], np.float16), [["NaN", "NaN"]]),
        (np.array([1j, 2], np.complex64), [["1j", "(2+0j)"]]),
        (np.array(["<b>", "é"], object), [["<b>", "é"]]),
        (np.array(0.25, np.float32), [["0.25"]]),
    ],
)
def test_every_dtype_shows_and_can_be_edited(show, array, texts):
    session = models.identity(array)
    user = show(session, Inspector)
    assert user.values() == texts
    first, *_, last = [*user.see("tensor")["slice"]["page"]["cells"][0]] * 2
    user.do("tensor", "edit", name="x", index=first["index"], text=last["exact"])
    assert user.values()[0][0] == texts[0][-1]
    assert "edited" in user.see("tensor")["heading"]["about"]


@pytest.mark.parametrize("name", sorted(set(onnx.TensorProto.DataType.keys()) - {"UNDEFINED", "STRING"}))
def test_each_numeric_type_of_onnx_has_values_statistics_and_a_picture(show, name):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(name))
    user = show(models.identity(np.ones((2, 2)).astype(dtype)), Inspector)
    assert {text for row in user.values() for text in row} <= {"1", "True", "(1+0j)"}
    assert ["mean", "1", False] in user.see("tensor")["summary"]["figures"]
    assert drawn_values(user.widget._tensor_stable["heat"]).tolist() == [[[1, 1], [1, 1]]]


@pytest.mark.parametrize("side", [2100, pytest.param(16_384, marks=pytest.mark.slow, id="1 GB")])
def test_a_large_tensor_shows_its_slice_before_its_statistics(show, monkeypatch, side):
    array, allowed, measure = np.zeros((side, side), np.float32), threading.Event(), binding.statistics
    array[0, 0], array[-1, -1] = 7, np.nan
    monkeypatch.setattr(binding, "statistics", lambda tensor: allowed.wait(60) and measure(tensor))
    user = show(models.identity(array), Inspector)
    assert user.values()[0][:2] == ["7", "0"] and user.widget._tensor_stable["heat"]["offsets"]
    assert ["max", "…", False] in user.see("tensor")["summary"]["figures"]
    allowed.set()
    wait_until(lambda: user.widget._tensor["summary"]["searches"] == ["nan", "greatest", "least"])
    assert ["max", "7", False] in user.see("tensor")["summary"]["figures"]
    assert sum(user.see("tensor")["summary"]["bins"]["counts"]) == array.size - 1


def test_an_empty_tensor_says_so(show):
    assert show(models.identity(np.zeros((0, 3), np.float32))).see("tensor")["text"] == "It has no elements."


def test_a_sequence_shows_one_item_at_a_time(show):
    model = models.parse("g (float[2] x) => (seq(float[2]) y) { n = Neg(x)\n y = SequenceConstruct(x, n) }")
    session = opstep.debug(model, [1, 2])
    session.cont()
    user = show(session)
    user.do("tensor", "item", item=1)
    assert user.values() == [["-1", "-2"]]
    assert not user.see("tensor")["slice"]["editable"]


def test_the_summary_counts_what_is_not_finite(show):
    summary = show(models.identity(np.float32([[1, 0, 5], [np.nan, -np.inf, np.nan]]))).see("tensor")["summary"]
    figures = {label: text for label, text, _ in summary["figures"]}
    assert figures.items() >= {"min": "0", "max": "5", "mean": "2", "NaN": "2", "Inf": "1", "zeros": "1"}.items()
    assert summary["searches"] == ["nan", "inf", "greatest", "least"]
    assert sum(summary["bins"]["counts"]) == 3


@pytest.mark.parametrize(
    ("text", "dtype"),
    [("300", "uint8"), ("-1", "uint64"), ("1.5", "int32"), ("7e4", "float16"), ("", "float32"), ("maybe", "bool")],
)
def test_text_that_the_dtype_cannot_hold_is_refused(text, dtype):
    with pytest.raises(opstep.Error, match=f"not a value that {dtype} can hold"):
        parse(text, np.dtype(dtype))


def visited(user, wanted, times):
    def after_a_click():
        user.do("tensor", "find", wanted=wanted)
        return tuple(user.see("tensor")["slice"]["cursor"])

    return [after_a_click() for _ in range(times)]


def test_each_nan_is_found_behind_a_mask_and_so_are_the_extremes(show, monkeypatch):
    monkeypatch.setattr(search, "_PIECE", 4)
    array = np.float32([[-np.inf, 3, -np.inf], [9, np.nan, -2], [np.nan, 9, np.inf]])
    user = show(models.identity(array), Inspector)
    assert visited(user, "nan", 3) == [(1, 1), (2, 0), (1, 1)]
    assert "the last" in user.see("tensor")["remarks"][0]
    assert visited(user, "inf", 3) == [(0, 0), (0, 2), (2, 2)]
    assert visited(user, "greatest", 4) == [(1, 0), (2, 1), (0, 1), (1, 2)]
    assert visited(user, "least", 2) == [(1, 2), (0, 1)]


@pytest.mark.parametrize("dtype", ["int64", "uint8", "float16", ml_dtypes.bfloat16, ml_dtypes.int4, "bool"])
def test_going_from_the_greatest_on_visits_the_elements_as_a_stable_sort_does(show, dtype):
    array = np.random.default_rng(0).integers(0, 5, (3, 4)).astype(dtype)
    if dtype == "int64":
        array += 2**62
    user = show(models.identity(array), Inspector)
    places = list(np.ndindex(array.shape))
    assert visited(user, "greatest", 12) == sorted(places, key=lambda place: -int(array[place]))
    assert visited(user, "least", 12) == sorted(places, key=lambda place: int(array[place]))


@pytest.mark.parametrize(
    ("shape", "is_image"), [((1, 1, 200, 40), True), ((1, 3, 16, 800), True), ((1, 24, 384), False)]
)
def test_an_image_is_marked_to_keep_its_aspect(shape, is_image):
    assert Slicing.of(shape).is_image == is_image
