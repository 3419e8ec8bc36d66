import os
import pickle
import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import opstep
from opstep.runtime.dialects.onnx import file as onnx_file
from opstep.runtime.files.weight_file import WeightFile
from tests.programs import diamond, nested, parse

X = np.float32([1, 2])


def weighty(size=2048, scale=1):
    model = parse("g (float[1] x) => (float[n] y) { y = Mul(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(scale * np.arange(size, dtype=np.float32), "w"))
    return model


def save_external(folder, size=2048, location="weights.bin"):
    folder.mkdir(exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(weighty(size), path, save_as_external_data=True, location="weights.bin")
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (weighty().SerializeToString()[:5000], "is truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"", "is empty"),
        (b"Dear diary, today I trained a model.", "not an ONNX model"),
        (b"\x89PNG\r\n\x1a\n" + bytes(100), "not an ONNX model"),
        (b"<!DOCTYPE html><html>404</html>", "error page"),
        (pickle.dumps({"weights": 1}), "pickle"),
        (numpy_helper.from_array(X).SerializeToString(), "not an ONNX model"),
    ],
    ids=range(8),
)
def test_bad_files_get_one_sentence(tmp_path, content, complaint):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(opstep.Error, match=complaint) as caught:
        opstep.load(tmp_path / "model.onnx")
    assert "model.onnx" in str(caught.value) and ". " not in str(caught.value)


def test_paths(tmp_path):
    with pytest.raises(opstep.Error, match="holds no"):
        opstep.load(tmp_path)
    onnx.save(weighty(), tmp_path / "model.onnx")
    assert opstep.load(tmp_path).name == "model.onnx"
    with pytest.raises(opstep.Error, match=r'Did you mean "model\.onnx"'):
        opstep.load(tmp_path / "modle.onnx")
    with pytest.raises(opstep.Error, match="not a int"):
        opstep.load(3)


@pytest.mark.parametrize("size", [2048, 5 << 20], ids=["read", "mapped"])
def test_external_weights_are_touched_on_first_use(tmp_path, monkeypatch, size):
    touched, original = [], WeightFile.read
    monkeypatch.setattr(WeightFile, "read", lambda self, *args: touched.append(args) or original(self, *args))
    session = opstep.debug(save_external(tmp_path, size), [2])
    session.step()
    assert session.scope["w"].shape == (size,) and not touched
    session.cont()
    assert touched == [(0, 4 * size, size > 2048)]
    np.testing.assert_array_equal(session.outputs["y"], 2 * np.arange(size))


def test_inline_weights_of_a_large_file_stay_in_it(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_file, "LARGE_FILE", 0)
    onnx.save(weighty(), tmp_path / "model.onnx")
    program = opstep.load(tmp_path / "model.onnx")
    np.testing.assert_array_equal(opstep.run(program, [1])["y"], np.arange(2048))
    untouched = opstep.load(tmp_path / "model.onnx")
    onnx.save(weighty(scale=3), tmp_path / "model.onnx")
    os.utime(tmp_path / "model.onnx", (1, 1))
    with pytest.raises(opstep.Error, match="has changed since"):
        opstep.run(untouched, [1])


def test_missing_or_short_weights(tmp_path):
    path = save_external(tmp_path)
    (tmp_path / "weights.bin").write_bytes(bytes(100))
    with pytest.raises(opstep.Error, match=r'weights\.bin" is truncated'):
        opstep.load(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(opstep.Error, match=r'"weights\.bin" is missing'):
        opstep.load(path)
    with pytest.raises(opstep.Error, match="pass the model's path"):
        opstep.load(onnx.load(path, load_external_data=False))


def test_weights_come_only_from_the_models_folder(tmp_path):
    (tmp_path / "secret.bin").write_bytes(bytes(8192))
    for number, location in enumerate(["../secret.bin", str(tmp_path / "secret.bin"), "up/secret.bin"]):
        path = save_external(tmp_path / str(number), location=location)
        (path.parent / "up").symlink_to(tmp_path)
        with pytest.raises(opstep.Error, match="outside the model's folder"):
            opstep.load(path)


def test_hugging_face_cache_layout(tmp_path):
    save_external(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for number, name in enumerate(["model.onnx", "weights.bin"]):
        (tmp_path / "snapshot" / name).symlink_to((tmp_path / "blobs" / name).rename(tmp_path / "blobs" / str(number)))
    assert opstep.run(tmp_path / "snapshot" / "model.onnx", [1])["y"][7] == 7


def test_untidy_models_load_with_notes():
    model, feed = diamond()
    nodes = list(model.graph.node)[::-1]
    nodes[0].name, nodes[1].name, nodes[2].name, nodes[3].name = "same", "same", "", "same_1"
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    model.graph.value_info.append(helper.make_tensor_value_info("a", 1, [7, 7]))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    program = opstep.load(model)
    assert [op.name for op in program.ops] == ["same", "same_2", "Abs_2", "same_1"]
    assert any("not sorted" in note for note in program.notes) and any("repeated name" in n for n in program.notes)
    session = opstep.debug(program, feed)
    session.cont()
    np.testing.assert_array_equal(session.outputs["y"], [11, 42])
    assert any('"a" is declared as float32[7,7]' in note for note in session.notes)


def test_unknown_op_loads_and_stops_the_run():
    session = opstep.debug(parse("g (float[2] x) => (float[2] y) { [odd] y = local.Mystery(x) }"), X)
    assert "local.Mystery" in session.notes[0]
    stop = session.cont()
    assert (stop.reason, stop.op.name) == ("error", "odd") and "opstep.kernel" in stop.message


def test_a_name_written_twice_keeps_file_order():
    model = parse("g (float[2] x) => (float[2] y) { t = Neg(x) u = Exp(t) t = Abs(x) y = Sub(u, t) }")
    for seed in range(4):
        session = opstep.debug(model, X)
        while not session.done:
            session.step(random.Random(seed + session.position).choice(session.ready))
        np.testing.assert_allclose(session.outputs["y"], np.exp(-X) - X)
        session.seek(3)
        np.testing.assert_array_equal(session.scope["t"], -X)


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("[p] a = Add(x, b) [q] b = Neg(a) [r] y = Neg(b)", r'cycle.*Neg "q" → Add "p" → Neg "q"'),
        ("[p] y = Add(x, y)", r'cycle.*Add "p" → Add "p"'),
        ("hidden = Neg(x) [p] y = Neg(hiden)", r'Neg "p" reads "hiden", which nothing produces. Did you mean "hidden"'),
        ("z = Neg(x)", r'returns "y", which nothing produces'),
    ],
)
def test_graphs_that_cannot_run_are_named(body, complaint):
    with pytest.raises(opstep.Error, match=complaint):
        opstep.load(parse(f"g (float[2] x) => (float[2] y) {{ {body} }}"))


def test_limits():
    def functions(count, calls):
        inner = "t = local.F{0}(a) b = local.F{0}(t)" if calls == 2 else "b = local.F{0}(a)"
        header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
        bodies = "".join(f"{header} F{i} (a) => (b) {{ {inner.format(i + 1)} }}" for i in range(count))
        last = f"{header} F{count} (a) => (b) {{ b = Neg(a) }}"
        return parse(f"g (float[2] x) => (float[2] y) {{ y = local.F0(x) }} {bodies} {last}")

    with pytest.raises(opstep.Error, match="1,000,000 ops"):
        opstep.load(functions(40, calls=2))
    with pytest.raises(opstep.Error, match="64 deep"):
        opstep.load(functions(64, calls=1))
    np.testing.assert_array_equal(opstep.run(functions(63, calls=1), X)["y"], -X)


def test_constants_and_sparse_weights_are_not_steps():
    model = parse("g () => (float[3] y) { c = Constant<value_floats = [1.0, 2.0, 3.0]>() y = Add(c, s) }")
    values, indices = numpy_helper.from_array(np.float32([5]), "s"), numpy_helper.from_array(np.array([1]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3]))
    assert [op.type for op in opstep.load(model).ops] == ["Add"]
    np.testing.assert_array_equal(opstep.run(model)["y"], [1, 7, 3])
    model.graph.sparse_initializer[0].dims[0] = 1 << 50
    with pytest.raises(opstep.Error, match="free memory"):
        opstep.load(model)


@pytest.mark.filterwarnings("ignore")
def test_mutated_files_give_only_our_errors(tmp_path):
    model, feed = nested()
    original, rng, refused = model.SerializeToString(), random.Random(0), 0
    for _ in range(1500):
        data = bytearray(original)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice([rng.randrange(256), rng.randrange(32), rng.randrange(97, 123)])
        (tmp_path / "model.onnx").write_bytes(data)
        try:
            opstep.debug(tmp_path / "model.onnx", feed).seek(60)
        except opstep.Error:
            refused += 1
    assert 300 < refused < 1500
