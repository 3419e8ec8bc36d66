import numpy as np
import pytest

import opstep
from tests.programs import diamond


def test_storage_is_allocated_at_first_need_and_used_again():
    tensor = opstep.Tensor.empty("float32", [2, 3])
    assert (tensor.dtype, tensor.shape, tensor.nbytes) == (np.float32, (2, 3), 24)
    for read in (np.asarray, lambda t: t[0], lambda t: t.reshape(6)):
        with pytest.raises(opstep.Error, match="no storage yet"):
            read(tensor)
    first = tensor.mutable_data("cpu")
    first[:] = 7
    assert np.asarray(tensor).tolist() == [[7] * 3] * 2
    assert np.shares_memory(tensor.mutable_data("cpu", [4]), first) and tensor.shape == (4,)
    assert np.shares_memory(tensor.mutable_data("cpu", [3, 2]), first)
    assert not np.shares_memory(tensor.mutable_data("cpu", [7]), first)


def test_storage_on_a_device():
    tensor = opstep.Tensor.empty("int32", [2])
    tensor.mutable_data("torch:cpu").fill_(3)
    assert tensor.place == "torch:cpu" and np.asarray(tensor).tolist() == [3, 3]


def test_reshape_shares_storage():
    tensor = opstep.Tensor(np.zeros((2, 3)))
    twin = tensor.reshape([-1, 2])
    twin.mutable_data()[2, 1] = 5
    assert twin.shape == (3, 2) and tensor[1, 2] == 5 and tensor.reshape(1, 6).shape == (1, 6)
    with pytest.raises(opstep.Error, match=r"do not fill the shape \[4,2\]"):
        tensor.reshape(4, 2)


@pytest.mark.parametrize("arguments", [("float33", [1]), ("float32", [-2]), ("float32", 3), ("float32", [1.5])])
def test_bad_types(arguments):
    with pytest.raises(opstep.Error):
        opstep.Tensor.empty(*arguments)


def test_templates_are_filled_and_fed_and_the_session_keeps_a_snapshot():
    program = opstep.load(diamond()[0])
    feed = program.input_templates()
    with pytest.raises(opstep.Error, match="no storage yet"):
        opstep.run(program, feed)
    feed["x"].mutable_data()[:] = [1, 2]
    session = opstep.debug(program, feed)
    feed["x"].mutable_data()[:] = 0
    session.cont()
    assert session.outputs["y"].tolist() == [11, 42]
    for name in ("x", "w", "y"):
        for tensor in (session.scope[name], session.scope[name].reshape(2, 1)):
            with pytest.raises(opstep.Error, match="never changes"):
                tensor.mutable_data()


def test_a_template_with_open_sizes_needs_a_shape():
    image = opstep.load(opstep.examples.shapes()[0]).input_templates()["image"]
    with pytest.raises(opstep.Error, match="still open"):
        image.mutable_data()
    assert image.mutable_data("cpu", [2, 1, 48, 48]).shape == (2, 1, 48, 48)
