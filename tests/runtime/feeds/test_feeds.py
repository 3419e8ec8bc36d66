from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

import opstep
from tests.programs import diamond, nested, parse

PAIR = parse("""
    pair (int64[batch, 3] ids, float[batch, 3] mask) => (float[batch, 3] y, int64[batch, 3] z) {
        cast = Cast<to = 1>(ids)
        y = Mul(cast, mask)
        z = Neg(ids)
    }""")
IDS, MASK = np.array([[1, 2, 3]]), np.float32([[1, 0, 0.5]])
WANT = [[1, 0, 1.5]]

pytestmark = pytest.mark.filterwarnings("error")


def test_feed_and_fetch_are_ops_of_a_copy():
    program = opstep.load(PAIR)
    ops = opstep.debug(program, [IDS, MASK]).program.ops
    assert [(op.type, op.inputs, op.outputs, op.attrs["col"]) for op in ops if "col" in op.attrs] == [
        ("feed", ("feed",), ("ids",), 0),
        ("feed", ("feed",), ("mask",), 1),
        ("fetch", ("y",), ("fetch",), 0),
        ("fetch", ("z",), ("fetch",), 1),
    ]
    assert len(program.ops) == 3


def test_existing_ops_are_checked_and_not_doubled():
    program = opstep.debug(PAIR, [IDS, MASK]).program
    assert [op.name for op in opstep.debug(program, [IDS, MASK]).program.ops] == [op.name for op in program.ops]
    assert list(opstep.run(program, [IDS, MASK], fetch="cast")) == ["cast"]
    ops = (replace(program.ops[0], attrs={"col": 1}), *program.ops[1:])
    with pytest.raises(opstep.Error, match="cols from 0"):
        opstep.run(replace(program, block=replace(program.block, ops=ops)), [IDS, MASK])


def test_holders_do_not_clash_with_the_models_names():
    session = opstep.debug(parse("g (float feed) => (float fetch) { fetch = Neg(feed) }"), 2.0)
    assert (session.program.ops[0].inputs, session.program.ops[-1].outputs) == (("feed_1",), ("fetch_1",))
    session.cont()
    assert session.outputs == {"fetch": -2}


def test_fetch_runs_and_asks_for_only_what_it_needs():
    session = opstep.debug(PAIR, {"ids": IDS}, fetch=["z", "ids"])
    session.cont()
    assert list(session.outputs) == ["z", "ids"] and session.position == 4
    program = opstep.load(diamond()[0])
    np.testing.assert_array_equal(opstep.run(program, {}, fetch="w")["w"], [10, 20])
    assert list(opstep.run(program, [1, 2], fetch=["right", program.op("deep")])) == ["c", "b"]


@pytest.mark.parametrize(("name", "complaint"), [("totl", 'Did you mean "total"'), ("sum", 'inside Scan "scan"')])
def test_bad_fetch(name, complaint):
    with pytest.raises(opstep.Error, match=complaint):
        opstep.run(*nested(), fetch=name)


def test_one_message_lists_every_mismatch():
    with pytest.raises(opstep.Error) as caught:
        opstep.run(PAIR, {"ids": np.zeros((1, 4), np.float32), "masks": MASK})
    assert str(caught.value).splitlines()[1:] == [
        '- "ids": expected int64[batch,3], given float32[1,4] '
        "(axis 1 has size 4, not 3; the dtype is float32, not int64).",
        '- "mask": expected float32[batch,3], given nothing (it is missing; the nearest name given is "masks").',
    ]


@pytest.mark.parametrize(
    ("feed", "complaint"),
    [
        ([IDS[0], MASK], "the rank is 1, not 2"),
        ([IDS], "it is missing"),
        ([IDS, MASK, MASK], "takes 2 inputs, but 3"),
        ([IDS, MASK.astype(float) * 1e300], "do not fit in float32"),
        ([[[1.5, 2, 3]], MASK], "do not fit in int64"),
        ([[[1, 2], [3]], MASK], "not a rectangular array"),
        ([IDS, object()], "not an array of numbers"),
        ([IDS, None], "not optional"),
        ("nowhere.npz", "cannot be read"),
    ],
)
def test_mismatches(feed, complaint):
    with pytest.raises(opstep.Error, match=complaint):
        opstep.run(PAIR, feed)


def test_int64_that_does_not_fit_int32():
    with pytest.raises(opstep.Error, match="do not fit in int32"):
        opstep.run(parse("g (int32 x) => (int32 y) { y = Neg(x) }"), np.int64(1 << 40))


@pytest.mark.parametrize(
    "feed",
    [
        {"mask": MASK.tolist(), "ids": IDS.tolist()},
        (IDS, MASK),
        {"ids": torch.tensor(IDS), "mask": torch.tensor(MASK, requires_grad=True)},
        {"ids": opstep.Tensor(IDS), "mask": MASK.astype(">f4")},
    ],
)
def test_what_people_pass(feed):
    np.testing.assert_array_equal(opstep.run(PAIR, feed)["y"], WANT)


@pytest.mark.parametrize("feed", [[1, 2], np.float32([1, 2]), [np.float32([1, 2])], torch.tensor([1.0, 2.0])])
def test_bare_data_for_one_input(feed):
    np.testing.assert_array_equal(opstep.run(diamond()[0], feed)["y"], [11, 42])


def test_files(tmp_path):
    np.savez(tmp_path / "named.npz", mask=MASK, ids=IDS)
    np.savez(tmp_path / "plain.npz", IDS, MASK)
    np.save(tmp_path / "ids.npy", IDS)
    onnx.save_tensor(numpy_helper.from_array(IDS), tmp_path / "input_0.pb")
    onnx.save_tensor(numpy_helper.from_array(MASK), tmp_path / "input_1.pb")
    mixed = {"ids": str(tmp_path / "ids.npy"), "mask": tmp_path / "input_1.pb"}
    with np.load(tmp_path / "named.npz") as opened:
        for feed in [tmp_path / "named.npz", str(tmp_path / "plain.npz"), tmp_path, mixed, opened]:
            np.testing.assert_array_equal(opstep.run(PAIR, feed)["y"], WANT)
    for file in ["ids.npy", "input_0.pb"]:
        np.testing.assert_array_equal(opstep.run(PAIR, tmp_path / file, fetch="z")["z"], -IDS)


def test_bad_files(tmp_path):
    np.savez(tmp_path / "objects.npz", ids=np.array([{}]))
    np.savez(tmp_path / "whole.npz", ids=IDS)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "whole.npz").read_bytes()[:100])
    (tmp_path / "feed.json").write_text('{"ids": [1]}')
    for file, complaint in [("objects.npz", "never loaded"), ("cut.npz", "damaged"), ("feed.json", "is not an .npz")]:
        with pytest.raises(opstep.Error, match=complaint):
            opstep.run(PAIR, tmp_path / file)


def test_leniency_is_visible():
    feed = {"ids": IDS.astype(np.int32), "mask": np.ones((2, 3)), "labels": 1}
    with pytest.warns(UserWarning) as caught:
        session = opstep.debug(PAIR, feed)
    assert session.notes[-len(caught) :] == [str(warning.message) for warning in caught]
    for part in ['no input "labels"', "int32 to int64", "float64 to float32", '"batch" is 1 in "ids" but 2 in "mask"']:
        assert any(part in note for note in session.notes)
    assert session.cont().reason == "done"


def test_bad_feed_is_a_stop_that_set_repairs():
    with pytest.warns(UserWarning, match="does not fit"):
        session = opstep.debug(PAIR, {"ids": IDS[0]})
    assert (session.cont().reason, session.position) == ("error", 0)
    with pytest.raises(opstep.Error, match="the rank is 1"):
        session.set("ids", IDS[0])
    assert "ids" not in session.set("ids", IDS).message
    assert session.set("mask", MASK).reason == "edit"
    assert session.undo().reason == "error"
    session.set("mask", MASK)
    session.restart()
    session.cont()
    np.testing.assert_array_equal(session.outputs["y"], WANT)


def test_the_feed_is_a_snapshot():
    mask = MASK.copy()
    session = opstep.debug(PAIR, [IDS, mask])
    mask[:] = 9
    session.cont()
    np.testing.assert_array_equal(session.outputs["y"], WANT)


def test_a_weight_that_is_also_an_input_can_be_fed():
    model, feed = diamond()
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, [2]))
    assert [variable.name for variable in opstep.load(model).feeds] == ["x"]
    np.testing.assert_array_equal(opstep.run(model, feed)["y"], [11, 42])
    np.testing.assert_array_equal(opstep.run(model, {**feed, "w": [0, 0]})["y"], [1, 2])


def test_example_inputs_are_seeded_and_in_range():
    model = parse("g (int64[batch, n] ids) => (float[batch, n] y) <float[3] w = {5, 6, 7}> { y = Gather(w, ids) }")

    def example(seed):
        with pytest.warns(UserWarning, match="example inputs"):
            session = opstep.debug(model, seed=seed)
        session.cont()
        return session.outputs["y"].tolist()

    assert example(0) == example(0) != example(1)
    assert set(example(0)[0]) == {5, 6, 7}


@pytest.mark.parametrize("shape", ["100000, 100000, 100", "4611686018427387904, 4"])
@pytest.mark.parametrize("dtype", ["float", "int64", "string"])
def test_an_example_that_is_too_large_is_refused_by_name(dtype, shape):
    model = parse(f"g ({dtype}[{shape}] huge) => ({dtype}[{shape}] y) {{ y = Identity(huge) }}")
    with pytest.raises(opstep.Error, match=r'example for "huge" .* does not fit in free memory'):
        opstep.debug(model)
