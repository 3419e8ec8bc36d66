"""What happens to results, sessions and folders when a file changes, stays open or is left half written."""

import os
import subprocess
import sys
import time

import numpy as np
import onnx
import psutil
import pytest
from onnx import numpy_helper

import opstep
from opstep.runtime.archive import container
from opstep.runtime.archive.partial_files import new_partial
from opstep.runtime.files import weight_file
from tests.programs import diamond, parse

WEIGHT = np.arange(4096, dtype=np.float32).reshape(64, 64)


def with_weight(body):
    model = parse(f"g () => (float[?, ?] y) <int64[2] flat = {{1, -1}}, int64 zero = {{0}}> {{ {body} }}")
    model.graph.initializer.append(numpy_helper.from_array(WEIGHT, "w"))
    return model


@pytest.fixture
def mapped(tmp_path, monkeypatch):
    """Opens a model whose weight is mapped, and gives a function that rewrites that weight in place."""
    monkeypatch.setattr(weight_file, "_WORTH_MAPPING", 0)

    def rewrite():
        with (tmp_path / "w.bin").open("r+b") as file:
            file.write(bytes(WEIGHT.nbytes))
        os.utime(tmp_path / "w.bin", (1, 1))

    def open_model(body, **options):
        onnx.save(with_weight(body), tmp_path / "model.onnx", save_as_external_data=True, location="w.bin")
        return opstep.debug(tmp_path / "model.onnx", {}, **options), rewrite

    return open_model


VIEWS = [
    "y = Identity(w)",
    "t = Reshape(w, flat)  y = Transpose(t)",
    "t, y = Split<num_outputs = 2>(w)",
    "s = SplitToSequence(w)  y = SequenceAt(s, zero)",
]


@pytest.mark.parametrize("backend", ["numpy", "torch:cpu"])
@pytest.mark.parametrize("body", VIEWS)
def test_a_finished_result_keeps_its_numbers(body, backend, mapped):
    session, rewrite = mapped(body, backend=backend)
    session.cont()
    rewrite()
    np.testing.assert_equal(session.outputs, opstep.run(with_weight(body), {}))


@pytest.mark.parametrize("body", VIEWS)
def test_a_view_of_a_rewritten_weight_is_refused_and_a_computed_value_is_not(body, mapped):
    session, rewrite = mapped(f"n = Neg(w)  {body.replace('y =', 'v =')}  [use] y = Abs(v)")
    session.break_at("use")
    session.cont()
    view = session.scope["v"]
    rewrite()
    with pytest.raises(opstep.Error, match="has changed since"):
        np.asarray(view)
    np.testing.assert_array_equal(session.scope["n"], -WEIGHT)
    stop = session.cont()
    assert stop.reason == "error" and "has changed since" in stop.message


def is_open(path):
    process = psutil.Process()
    return str(path.resolve()) in [file.path for file in (*process.open_files(), *process.memory_maps())]


@pytest.mark.skipif(not hasattr(psutil.Process, "memory_maps"), reason="macOS does not list a process's maps")
def test_a_restored_file_is_closed_unless_it_is_too_large_to_read(tmp_path, monkeypatch):
    monkeypatch.setattr(weight_file, "_WORTH_MAPPING", 0)
    session = opstep.debug(with_weight("y = Neg(w)"), {})
    session.cont()
    session.save(path := tmp_path / "bug.opstep")
    restored = opstep.restore(path)
    assert not is_open(path)
    restored.save(path)
    monkeypatch.setattr(container, "LARGEST_READ_WHOLE", 0)
    restored = opstep.restore(path)
    assert is_open(path) == (os.name != "nt")
    np.testing.assert_array_equal(restored.outputs["y"], -WEIGHT)


def test_a_save_clears_up_after_a_killed_one_and_spares_the_rest(tmp_path):
    script = "import os, sys, opstep; os.fsync = os._exit; opstep.load(opstep.examples.shapes()[0]).save(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, tmp_path / "killed"], check=False)
    assert [name.rpartition(".")[2] for name in os.listdir(tmp_path)] == ["partial"] * 2
    ancient, users = tmp_path / f".{'0' * 16}.partial", tmp_path / ".download.partial"
    running, elsewhere = new_partial(tmp_path), tmp_path / f".00000000-999999999-{'0' * 16}.partial"
    for path in (ancient, users, running, elsewhere):
        path.touch()
    for path in (ancient, users):
        os.utime(path, (time.time() - 2 * 86400,) * 2)
    opstep.load(diamond()[0]).save(tmp_path / "saved")
    assert set(tmp_path.iterdir()) == {users, running, elsewhere, tmp_path / "saved"}


def test_opening_a_saved_session_as_a_model_points_to_restore(tmp_path, recwarn):
    model, feed = diamond()
    opstep.load(model).save(tmp_path / "model.opstep")
    opstep.debug(tmp_path / "model.opstep", feed).save(tmp_path / "bug.opstep")
    assert not opstep.load(tmp_path / "bug.opstep").notes and not recwarn.list
    with pytest.warns(UserWarning, match=r"is a saved session.*opstep\.restore\(") as caught:
        session = opstep.debug(tmp_path / "bug.opstep", feed)
    assert str(caught[0].message) in session.notes
    assert caught[0].filename == __file__
