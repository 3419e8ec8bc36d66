"""PP-OCRv4 against its ONNX twins, and LAC against what Paddle computed."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import opstep
from tests.backends import BACKENDS
from tests.oracle import OUTPUT_TOLERANCES, assert_close, ort_session
from tests.real_models import model_feed, model_path
from tests.runtime.dialects.paddle.agreement import assert_matches, finished
from tests.runtime.dialects.paddle.models import (
    FIXTURES,
    LAC,
    OCR,
    as_tensors,
    cases,
    lac_arrays,
    lac_folder,
    ocr_folder,
)


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
@pytest.mark.parametrize("name", LAC)
def test_lac_matches_paddle(name, backend):
    session = finished(lac_folder(name), as_tensors(lac_arrays(name)), backend=backend)
    assert assert_matches(session, dict(np.load(FIXTURES / f"{name}.npz")))[0] >= 4


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
@pytest.mark.parametrize("name", OCR)
def test_ocr_matches_its_twin_on_onnxruntime(name, backend):
    feed = model_feed(name)
    (got,) = opstep.run(ocr_folder(name), feed, backend=backend).values()
    assert_close(got, ort_session(model_path(name)).run(None, feed)[0], OUTPUT_TOLERANCES)


def test_the_source_line_is_the_users_innermost_in_old_files_and_new():
    assert opstep.load(ocr_folder("ocr-cls")).ops[1].source.code == "x = self.conv(x)"
    assert opstep.load(lac_folder("lac")).ops[4].source.file.endswith("LAC/nets.py")


@pytest.mark.filterwarnings("ignore:No feed was given")
def test_example_inputs_have_sequence_offsets():
    assert finished(lac_folder("rank"), None).scope["fetch"][0].lod == [[0, 16]]


def compared(name, twin):
    feed = model_feed(name)
    return opstep.compare(opstep.debug(ocr_folder(name), feed), opstep.debug(twin, feed))


@pytest.mark.parametrize("name", OCR)
def test_compare_pairs_a_model_with_its_twin_and_finds_nothing(name):
    result = compared(name, model_path(name))
    assert (result.ok, result.culprit, result.findings) == (True, None, [])
    convolutions = {op for op in result.session.program.ops if "conv2d" in op.type}
    assert convolutions <= {op for row in result.rows for op in row.ops}
    assert len(result.rows) > 2 * len(convolutions)


def with_changed_weight(twin, node):
    constant = next(other for other in twin.graph.node if other.output[0] == node.input[1]).attribute[0].t
    constant.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(constant)[:, :, ::-1] * 1.5, constant.name))


def with_changed_slope(twin, node):
    next(attribute for attribute in node.attribute if attribute.name == "alpha").f = 0.3


def with_changed_type(twin, node):
    node.op_type = "Abs"


@pytest.mark.parametrize("renamed", [False, True])
@pytest.mark.parametrize(
    ("name", "op_type", "index", "change", "paddle_type"),
    [
        ("ocr-det", "Conv", 11, with_changed_weight, "conv2d"),
        ("ocr-rec", "HardSigmoid", 1, with_changed_slope, "hard_sigmoid"),
        ("ocr-cls", "Relu", 5, with_changed_type, "relu"),
    ],
)
def test_compare_finds_a_change_planted_in_the_twin(name, op_type, index, change, paddle_type, renamed):
    twin = onnx.load(model_path(name))
    node = [node for node in twin.graph.node if node.op_type == op_type][index]
    change(twin, node)
    # The converter keeps Paddle's names for the weights, and the order of the ops.
    ops = [op for op in opstep.load(ocr_folder(name)).ops if op.type.endswith(paddle_type)]
    expected = next(op for op in ops if op.inputs[1] == node.input[1]) if op_type == "Conv" else ops[index]
    if renamed:
        names = {"": "", "x": "x"}
        for holder in (side for other in twin.graph.node for side in (other.input, other.output)):
            holder[:] = [names.setdefault(old, f"v{len(names)}") for old in holder]
        twin.graph.output[0].name = names[twin.graph.output[0].name]
    result = compared(name, twin)
    assert not result.ok
    assert result.culprit.name == expected.name


@pytest.mark.parametrize("name", ["encoder", "control", "images"])
def test_compare_pairs_the_two_spellings_of_one_network(name):
    feed = cases(FIXTURES / "legacy" / name)[0][0]
    result = opstep.compare(*(opstep.debug(FIXTURES / spelling / name, feed) for spelling in ("legacy", "pir")))
    assert (result.ok, result.culprit) == (True, None)
    assert len(result.rows) > 10
