import json
import pickle
import random

import ml_dtypes
import numpy as np
import pytest
import torch
from onnx import helper, numpy_helper
from polygraphy.comparator import IterationResult
from polygraphy.json import save_json
from safetensors.torch import save_file

import opstep
from opstep.runtime.errors import FeedError
from tests.programs import parse

PAIR = parse("g (float[2] a, float[2] outputs) => (float[2] y) { y = Sub(a, outputs) }")
FEED = {"outputs": np.float32([1, 2]), "a": np.float32([10, 30])}


def difference(feed):
    return opstep.run(PAIR, feed)["y"].tolist()


@pytest.mark.parametrize(
    "name", ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
)
def test_safetensors_in_every_narrow_float(name, tmp_path):
    save_file({"x": torch.tensor([0.25, 1, 8]).to(getattr(torch, name))}, tmp_path / "feed", {"format": "pt"})
    builder = opstep.Builder()
    builder.fetch(builder.feed("x", getattr(ml_dtypes, name), [3]))
    assert opstep.run(builder.build(), tmp_path / "feed")["x"].astype(float).tolist() == [0.25, 1, 8]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("saved", [[FEED], FEED, [IterationResult(FEED)]], ids=["list", "one", "results"])
def test_polygraphys_inputs(saved, encoding, tmp_path):
    save_json(saved, str(path := tmp_path / "inputs.json"))
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert difference(path) == difference({"a": path, "outputs": path}) == [9, 28]


def test_of_several_iterations_the_first_is_used_and_that_is_said(tmp_path):
    iterations = [{name: value * count for name, value in FEED.items()} for count in range(1, 12)]
    save_json(iterations, str(tmp_path / "inputs.json"))
    (folder := tmp_path / "inputs").mkdir()
    for index, iteration in enumerate(iterations):
        save_json(iteration, str(folder / f"{index}.json"))
    for path in (tmp_path / "inputs.json", folder):
        with pytest.warns(UserWarning, match="iterations"):
            assert difference(path) == [9, 28]


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_from_torch_save_is_named_as_a_pickle(zipped, tmp_path, monkeypatch):
    tensors = {name: torch.tensor(value) for name, value in FEED.items()}
    torch.save(tensors, path := tmp_path / "feed.pt", _use_new_zipfile_serialization=zipped)
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, lambda *_, **__: pytest.fail("unpickled"))
    for feed in (path, {**FEED, "a": path}):
        with pytest.raises(FeedError, match=r"feed\.pt\" is a Python pickle.* never loaded"):
            difference(feed)


ONE, TWO = np.float32([1, 2]), np.float32([3, 4, 5])
TYPES = {"tensor": helper.make_tensor_type_proto(1, [None])}
TYPES["sequence"] = helper.make_sequence_type_proto(TYPES["tensor"])
TYPES |= {f"optional {kind}": helper.make_optional_type_proto(TYPES[kind]) for kind in ("tensor", "sequence")}


def identities(*kinds):
    inputs, outputs = ([helper.make_value_info(f"{x}{i}", TYPES[k]) for i, k in enumerate(kinds)] for x in "xy")
    nodes = [helper.make_node("Identity", [f"x{i}"], [f"y{i}"], f"op{i}") for i in range(len(kinds))]
    return helper.make_model(helper.make_graph(nodes, "g", inputs, outputs))


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize(
    ("kind", "write", "value"),
    [
        ("sequence", numpy_helper.from_list, [ONE, TWO]),
        ("sequence", numpy_helper.from_list, [ONE]),
        ("sequence", numpy_helper.from_list, []),
        ("optional tensor", numpy_helper.from_optional, ONE),
        ("optional tensor", numpy_helper.from_optional, None),
        ("optional tensor", numpy_helper.from_array, ONE),
        ("optional sequence", numpy_helper.from_optional, [ONE, TWO]),
        ("optional sequence", numpy_helper.from_optional, [ONE]),
        ("optional sequence", numpy_helper.from_optional, None),
        ("optional sequence", numpy_helper.from_list, [ONE]),
    ],
)
def test_sequences_and_optionals_in_pb_files(kind, write, value, named, tmp_path):
    (path := tmp_path / "input_0.pb").write_bytes(write(value, "x0" if named else "").SerializeToString())
    for feed in (path, tmp_path, {"x0": path}):
        np.testing.assert_equal(opstep.run(identities(kind), feed), {"y0": value})
    (tmp_path / "input_1.pb").write_bytes(numpy_helper.from_array(TWO, "x1").SerializeToString())
    np.testing.assert_equal(opstep.run(identities(kind, "tensor"), tmp_path), {"y0": value, "y1": TWO})


def test_a_sequence_is_not_taken_for_a_tensor(tmp_path):
    (tmp_path / "x.pb").write_bytes(numpy_helper.from_list([ONE], "x0").SerializeToString())
    with pytest.raises(FeedError, match=r'holds a sequence of 1, but "x0" is float32\[\?\]'):
        opstep.run(identities("tensor"), tmp_path / "x.pb")


def test_a_type_that_is_not_known_is_named(tmp_path):
    header = json.dumps({"a": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}).encode()
    (tmp_path / "feed").write_bytes(len(header).to_bytes(8, "little") + header + bytes(3))
    with pytest.raises(FeedError, match='has "a" in the type F6_E2M3'):
        difference(tmp_path / "feed")


SAVERS = {
    "feed.npz": lambda path: np.savez(path, **FEED),
    "compressed.npz": lambda path: np.savez_compressed(path, **FEED),
    "feed.npy": lambda path: np.save(path, ONE),
    "feed.safetensors": lambda path: save_file({name: torch.tensor(x) for name, x in FEED.items()}, path),
    "feed.json": lambda path: save_json([FEED], str(path)),
    "feed.pb": lambda path: path.write_bytes(numpy_helper.from_list([ONE, TWO], "a").SerializeToString()),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SAVERS)
def test_a_damaged_file_gives_only_our_errors(name, tmp_path):
    SAVERS[name](path := tmp_path / name)
    original, rng, program, refused = path.read_bytes(), random.Random(0), opstep.load(PAIR), 0
    for _ in range(300):
        data = bytearray(original[: rng.choice([None, None, None, rng.randrange(len(original))])] or b"\0")
        data[rng.randrange(len(data))] = rng.randrange(256)
        path.write_bytes(data)
        try:
            opstep.run(program, path)
        except FeedError:
            refused += 1
    assert refused > 100


def test_damage_in_an_open_npz_file(tmp_path):
    np.savez_compressed(path := tmp_path / "feed.npz", **FEED)
    data = path.read_bytes()
    path.write_bytes(data[:62] + b"\xff" * 4 + data[66:])
    with np.load(path) as opened, pytest.raises(FeedError, match="cannot be read"):
        difference(opened)
