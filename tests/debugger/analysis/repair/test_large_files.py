"""Files that are really over 2 GB. Each test needs up to 10 GB of memory and 7 GB of disk."""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, numpy_helper

import opstep
from tests.programs import parse

pytestmark = pytest.mark.slow

ROWS, WIDTH = 1 << 17, 1 << 10
IDS = np.array([0, 5, ROWS - 1])


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def tables(count):
    """A model that adds up rows of so many tables of 512 MiB each. The tables are yet to be added."""
    lookups = " ".join(f"row{n} = Gather(table{n}, ids)" for n in range(count))
    rows = ", ".join(f"row{n}" for n in range(count))
    return parse(f"g (int64[3] ids) => (float[3, {WIDTH}] y) {{ {lookups} y = Sum({rows}) }}")


def table(number):
    """Its numbers tell the table and the row apart, so one that is read from the wrong place shows."""
    return np.repeat(np.linspace(number, number + 1, ROWS, dtype=np.float32)[:, None], WIDTH, axis=1)


def written(folder, count):
    model = tables(count)
    with (folder / "weights").open("wb") as file:
        for number in range(count):
            tensor = model.graph.initializer.add(name=f"table{number}", data_type=TensorProto.FLOAT, dims=(ROWS, WIDTH))
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {"location": "weights", "offset": file.tell(), "length": 4 * ROWS * WIDTH}.items():
                tensor.external_data.add(key=key, value=str(value))
            table(number).tofile(file)
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def check(saved, count, extra=0):
    assert saved.ok and saved.size > 2**31 > 1e6 > saved.path.stat().st_size
    onnx.checker.check_model(saved.path, full_check=True)
    (y,) = onnxruntime.InferenceSession(saved.path).run(None, {"ids": IDS})
    expected = sum(range(count)) + count * IDS / (ROWS - 1) + extra
    np.testing.assert_allclose(y, np.broadcast_to(expected[:, None], y.shape), rtol=2e-3)


def test_a_float16_file(folder):
    saved = opstep.keep_float32(written(folder, 9), IDS).save(folder / "half.onnx")
    assert saved.size < 0.51 * (folder / "weights").stat().st_size
    check(saved, 9)


def test_an_export_that_outgrows_the_one_file_of_its_source(folder):
    model = tables(5)
    model.graph.initializer.extend(numpy_helper.from_array(np.zeros((1, WIDTH), "f"), f"table{n}") for n in range(5))
    onnx.save(model, folder / "model.onnx")
    session = opstep.debug(folder / "model.onnx", IDS)
    for number in range(5):
        session.set(f"table{number}", table(number), check=False)
    check(session.export(folder / "edited.onnx"), 5)


def test_an_export_of_a_large_source(folder):
    session = opstep.debug(written(folder, 5), IDS)
    session.set("table4", table(14))
    check(session.export(folder / "edited.onnx"), 5, extra=10)
