"""The whole models that the installed onnx ships with their outputs. Older releases have many at opset 6."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import opstep

DATA = Path(onnx.__file__).parent / "backend" / "test" / "data"
FOLDERS = sorted(path.parent for kind in ("simple", "pytorch-*") for path in DATA.glob(f"{kind}/*/model.onnx"))
REFUSED = {"test_gradient_of_add": "Gradient", "test_gradient_of_add_and_mul": "Gradient"}
"""With the op that nothing here runs. docs/ops.md gives the reason."""


def stored(path):
    return onnx.numpy_helper.to_array(onnx.load_tensor(path))


def assert_as_stored(got, path, rtol=1e-3):
    """With the tolerance of onnx's own runner."""
    expected = stored(path)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if got.dtype.kind == "f":
        np.testing.assert_allclose(got, expected, rtol=rtol, atol=1e-7)
    else:
        np.testing.assert_array_equal(got, expected)


def test_the_cases_were_found():
    assert len(FOLDERS) > 20


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_small_model_gives_its_stored_outputs(folder):
    data = folder / "test_data_set_0"
    if folder.name in REFUSED:
        with pytest.raises(opstep.Error, match=REFUSED[folder.name]):
            opstep.run(folder / "model.onnx", data)
        return
    program = opstep.load(folder / "model.onnx")
    feed = {variable.name: stored(data / f"input_{i}.pb") for i, variable in enumerate(program.feeds)}
    for index, got in enumerate(opstep.run(program, feed).values()):
        assert_as_stored(got, data / f"output_{index}.pb")


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(DATA.glob("light/*.onnx")), ids=lambda path: path.stem)
def test_a_network_with_constant_weights_gives_its_stored_output(path):
    program = opstep.load(path)
    (image,) = program.feeds
    count = np.prod(image.shape)
    feed, last = (np.arange(count).reshape(image.shape) / count).astype("f4"), program.ops[-1]
    got, logits = opstep.run(program, feed, fetch=[last.outputs[0], last.inputs[0]]).values()
    if last.type == "Softmax" and got.min() < got.max() and logits.min() > 2**24:
        # The stored output needs 1,000 sums to agree in every bit, as one unit in their last place is 2 or more.
        (theirs,) = opstep.run(program, feed, fetch=[last.inputs[0]], backend="onnxruntime").values()
        np.testing.assert_allclose(logits, theirs, rtol=1e-5)
    else:
        assert_as_stored(got, path.with_name(f"{path.stem}_output_0.pb"), 2e-3 if "densenet" in path.stem else 1e-3)
