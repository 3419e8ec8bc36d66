"""The file that `keep_float32(...).save` writes."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, numpy_helper

import opstep
from opstep.cli import main
from opstep.runtime.dialects.onnx.rewriting import storing
from tests.backends import webgpu_or_skip
from tests.programs import parse, parse_model
from tests.real_models import t5_encoder

NORM = "s = Mul(x, x) m = ReduceMean(s) r = Sqrt(m) n = Div(x, r)"
FUNCTION = f"""<domain: "local", opset_import: ["": 21]> Norm <gain> (x) => (y) {{
    {NORM} g = Constant<value_float: float = @gain>() y = Mul(n, g) }}"""
LOUD = np.float32([400, 500, -3, 1])
MODELS = {
    "unnamed": f"{{ {NORM} y = Tanh(n) }}",
    "an output that is read": f"{{ {NORM} y = Tanh(n) unused = Neg(y) }}",
    "constants": f"""<float[4] w = {{1, 2, 3, 4}}> {{ {NORM} k = Constant<value_float = 0.5>() shape = Shape(s)
        zeros = ConstantOfShape(shape) c = Cast<to = 1>(n) big = Mul(s, w)
        q = Div(big, m) y = Sum(c, k, zeros, w, q) }}""",
    "branches": f"""<bool yes = {{1}}> {{ t = Tanh(x) y = If(yes) <
        then_branch = a () => (float[4] u) {{ {NORM} u = Add(n, t) }},
        else_branch = b () => (float[4] v) {{ v = Neg(t) }}> }}""",
    "loop": f"""<int64 trips = {{3}}, bool yes = {{1}}> {{ {NORM} y = Loop(trips, yes, n) <body =
        b (int64 i, bool c, float[4] h) => (bool d, float[4] k) {{ d = Identity(c) a = Add(h, n) k = Tanh(a) }}> }}""",
    "functions": f"""{{ a = local.Norm<gain = 2.0>(x) b = local.Norm<gain = 3.0>(a) y = local.Norm<gain = 0.5>(b) }}
        {FUNCTION}""",
    "sequence": f"""<int64 at = {{1}}> {{ {NORM} t = Tanh(n) q = SequenceConstruct(n, t)
        e = SequenceAt(q, at) y = Neg(e) }}""",
}


def error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def op_types(model):
    return [node.op_type for node in model.graph.node]


@pytest.mark.parametrize("name", MODELS)
def test_the_file_is_right_when_every_op_rounds(name, tmp_path):
    source = parse(f"g (float[4] x) => (float[4] y) {MODELS[name]}")
    source.metadata_props.add(key="author", value="someone")
    saved = opstep.keep_float32(source, LOUD).save(tmp_path / "half.onnx")
    model = onnx.load(saved.path)
    onnx.checker.check_model(model, full_check=True)
    assert saved.ok and (model.graph.input, model.graph.output) == (source.graph.input, source.graph.output)
    assert model.metadata_props == source.metadata_props and len(model.functions) == 2 * len(source.functions)
    assert 1e-6 < error(opstep.run(model, LOUD)["y"], opstep.run(source, LOUD)["y"]) < 3e-3


def test_there_is_a_cast_only_where_the_type_changes(tmp_path):
    source = parse(f"g (float[4] x) => (float[4] y) {MODELS['unnamed']}")
    model = onnx.load(opstep.keep_float32(source, LOUD).save(tmp_path / "half.onnx").path)
    assert op_types(model) == ["Cast", "Mul", "ReduceMean", "Sqrt", "Cast", "Div", "Tanh", "Cast"]
    assert not any(node.name for node in model.graph.node if node.op_type != "Cast")


def test_an_op_of_onnx_runtimes_own_is_converted(tmp_path):
    source = parse_model("""<ir_version: 9, opset_import: ["": 18, "com.microsoft": 1]>
        g (float[4] x) => (float[4] y) { a = Tanh(x) b = com.microsoft.Gelu(a) y = Neg(b) }""")
    saved = opstep.keep_float32(source, LOUD).save(tmp_path / "half.onnx")
    assert saved.ok and op_types(onnx.load(saved.path)) == ["Cast", "Tanh", "Gelu", "Neg", "Cast"]


def test_a_set_that_passes_because_two_roundings_cancel_is_widened(tmp_path):
    """The rounded tenth makes 299.93, which float16 rounds to the right 300. ONNX Runtime does not round there."""
    source = parse("""g (float[1] x) => (float[1] y) <float tenth = {0.1}, float most = {299}> {
        [scale] t = Mul(x, tenth) [cancel] y = Sub(t, most) }""")
    kept = opstep.keep_float32(source, np.float32([3000]))
    assert kept.ok and kept.ops == ["scale"] and "in ONNX Runtime" in kept.findings[0].message
    assert kept.save(tmp_path / "half.onnx").ok


@pytest.mark.parametrize(("offset", "stored"), [(0, TensorProto.FLOAT16), (500, TensorProto.FLOAT)])
def test_a_kept_op_has_its_weight_in_float16_unless_it_needs_the_digits(offset, stored, tmp_path):
    source = parse("g (float[1, 64] x) => (float[1, 64] y) { [product] y = MatMul(x, w) }")
    weight = offset + np.random.default_rng(0).random((64, 64), np.float32)
    source.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    x = np.float32([[3e4, -3e4] * 32])
    kept = opstep.keep_float32(source, x)
    model = onnx.load(kept.save(tmp_path / "half.onnx").path)
    assert kept.ok and "product" in kept.ops and model.graph.initializer[0].data_type == stored
    assert op_types(model).count("Cast") == (stored == TensorProto.FLOAT16)
    kept.session.cont()
    np.testing.assert_array_equal(opstep.run(model, x)["y"], kept.session.outputs["y"])
    assert error(kept.session.outputs["y"], opstep.run(source, x)["y"]) == pytest.approx(kept.error, rel=1e-3)


def layer(folder, **options):
    model = parse("g (float[1, 64] x) => (float[1, 64] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(np.random.default_rng(0).random((64, 64), np.float32), "w"))
    onnx.save(model, folder / "model.onnx", **options)
    return folder / "model.onnx", np.ones((1, 64), np.float32)


@pytest.mark.parametrize("is_external", [True, False])
def test_weights_go_beside_the_file_if_the_sources_do_or_it_is_too_large(is_external, tmp_path, monkeypatch):
    if not is_external:
        monkeypatch.setattr(storing, "INLINE_BYTES", 1000)
    path, x = layer(tmp_path, save_as_external_data=is_external, location="weights")
    saved = opstep.keep_float32(path, x).save(tmp_path / "half.onnx")
    (data,) = tmp_path.glob("half.onnx.*.data")
    assert (
        saved.ok
        and data.stat().st_size == 2 * 64 * 64
        and saved.size == data.stat().st_size + saved.path.stat().st_size
    )
    assert onnx.load(saved.path).graph.initializer[0].data_type == TensorProto.FLOAT16


def test_nothing_is_lost_to_a_save(tmp_path, monkeypatch):
    path, x = layer(tmp_path, save_as_external_data=True, location="weights")
    (tmp_path / "link.onnx").symlink_to(path)
    (tmp_path / "earlier.onnx").write_text("earlier")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    kept = opstep.keep_float32(opstep.load(path), x)
    for name in ("model.onnx", "weights", "link.onnx"):
        with pytest.raises(opstep.Error, match="source model"):
            kept.save(tmp_path / name)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", interrupt)
    with pytest.raises(KeyboardInterrupt):
        kept.save(tmp_path / "earlier.onnx")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_the_command(tmp_path, capsys):
    path, x = layer(tmp_path)
    np.savez(tmp_path / "feed.npz", x=x)
    assert main(["to-float16", str(path), str(tmp_path), "-o", str(tmp_path / "half.onnx")]) == 0
    assert "agree" in capsys.readouterr().out and (tmp_path / "half.onnx").stat().st_size < 0.6 * path.stat().st_size


def on_webgpu(path, feed):
    from opstep.runtime.dialects.onnx.ort_providers import WEBGPU, new_session

    return new_session(path, WEBGPU).run(None, feed)[0]


def test_a_search_on_webgpu_keeps_the_long_sums_and_no_others(tmp_path):
    webgpu_or_skip()
    source = parse("""g (float[4, 2] x) => (float[4, 8] y) {
        [short] h = MatMul(x, up) [squash] t = Sigmoid(h) [long] y = MatMul(t, down) }""")
    random = np.random.default_rng(0)
    for name, shape in [("up", (2, 4096)), ("down", (4096, 8))]:
        source.graph.initializer.append(numpy_helper.from_array(random.random(shape, np.float32), name))
    x, unseen = random.random((2, 4, 2), np.float32)
    on_host = opstep.keep_float32(source, x).save(tmp_path / "host.onnx")
    kept = opstep.keep_float32(source, x, backend="onnxruntime:webgpu")
    assert kept.ops == ["long"] and "float16 sums" in kept.findings[-1].message
    saved, expected = kept.save(tmp_path / "device.onnx"), opstep.run(source, unseen)["y"]
    errors = [error(on_webgpu(file.path, {"x": unseen}), expected) for file in (saved, on_host)]
    assert saved.ok and errors[0] < 1e-3 < 1e-2 < errors[1] and saved.size < 1.01 * on_host.size


@pytest.mark.slow
def test_t5_is_right_on_webgpu(tmp_path):
    webgpu_or_skip()
    path, feed = t5_encoder()
    saved = opstep.keep_float32(path, feed, tolerance=3e-3, backend="onnxruntime:webgpu").save(tmp_path / "t5.onnx")
    ids = feed["input_ids"][:, :-9:-1].copy()
    unseen = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    (expected,) = onnxruntime.InferenceSession(path).run(None, unseen)
    assert saved.ok and saved.size <= 75e6 and error(on_webgpu(saved.path, unseen), expected) < 3e-3
