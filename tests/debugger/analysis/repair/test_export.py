"""`Session.export`."""

import numpy as np
import onnx
import onnxruntime
import pytest

import opstep
from tests.programs import parse

X = np.float32([-2, 3])
MODEL = """g (float[2] x) => (float[2] y) <float[2] w = {1, 2}, bool yes = {1}> {
    k = Constant<value_float = 1.0>() a = Mul(x, w) [leak] b = LeakyRelu<alpha = 0.5>(a) c = Add(b, k)
    y = If(yes) <then_branch = t () => (float[2] u) { u = Elu<alpha = 1.0>(c) },
        else_branch = e () => (float[2] v) { v = Neg(c) }> }"""


def run(path):
    return onnxruntime.InferenceSession(path).run(None, {"x": X})[0]


def test_weights_constants_and_attributes_are_written(tmp_path):
    session = opstep.debug(parse(MODEL), X)
    session.set("w", 4, index=0)
    session.set("k", np.float32(-1))
    session.set_op("leak", {"alpha": 0.25})
    session.set_op("Elu_0", {"alpha": 3.0})
    saved = session.export(tmp_path / "edited.onnx")
    assert saved.ok and session.position == 0
    np.testing.assert_allclose(run(saved.path), [3 * np.expm1(-3), 5], rtol=1e-6)


def test_with_no_edits_the_model_is_its_source(tmp_path):
    source = parse(MODEL)
    assert onnx.load(opstep.debug(source, X).export(tmp_path / "same.onnx").path) == source


def test_it_names_what_it_cannot_write(tmp_path):
    session = opstep.debug(parse(MODEL), X)
    session.run_to("leak")
    session.set("a", np.float32([7, 7]))
    session.set_op("leak", function=lambda x: x)
    with pytest.warns(UserWarning, match='"a" is not in the file.*"leak" is not in the file'):
        saved = session.export(tmp_path / "edited.onnx")
    assert not saved.ok and len(saved.findings) == 2 and run(saved.path).tolist() == [0, 7]


def test_an_edit_that_changes_a_shape(tmp_path):
    source = parse("g (float[2] x) => (float[1, 2] y) <int64[2] to = {1, 2}> { r = Reshape(x, to) y = Neg(r) }")
    session = opstep.debug(onnx.shape_inference.infer_shapes(source), X)
    session.set("to", np.array([2, 1]))
    saved = session.export(tmp_path / "edited.onnx")
    assert saved.ok and run(saved.path).shape == (2, 1)


def test_a_program_that_came_from_no_onnx_model(tmp_path):
    opstep.load(parse(MODEL)).save(tmp_path / "model.opstep")
    with pytest.raises(opstep.Error, match="not loaded from an ONNX model"):
        opstep.debug(tmp_path / "model.opstep", X).export(tmp_path / "edited.onnx")
