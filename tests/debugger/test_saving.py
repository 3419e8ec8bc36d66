import dataclasses
import hashlib
import os
import random
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import opstep
from opstep.runtime.archive import container as archive
from opstep.runtime.dialects.onnx.encoding import write_tensor
from opstep.runtime.ops import user_kernels
from tests.backends import STAND_IN
from tests.debugger.history.test_calls import called, chunk
from tests.programs import counter, diamond, nested, parse, picture
from tests.real_models import model_path
from tests.runtime.test_loading import save_external, weighty

TESTS = Path(__file__).parent.parent


def plain(thing):
    """Every field of a program, however deep, in a form that compares."""
    if dataclasses.is_dataclass(thing):
        return {field.name: plain(getattr(thing, field.name)) for field in dataclasses.fields(thing)}
    if isinstance(thing, opstep.Tensor | np.ndarray):
        array = np.asarray(thing)
        data = array.tolist() if array.dtype == object else hashlib.sha1(array.tobytes()).digest()
        return type(thing), array.dtype, array.shape, data, getattr(thing, "lod", None)
    if isinstance(thing, Mapping):
        return [(key, plain(value)) for key, value in thing.items()]
    return tuple(map(plain, thing)) if isinstance(thing, tuple) else (type(thing), repr(thing))


def odd_types():
    model = parse(
        'g (seq(float[n]) s, optional(int64) o) => (seq(float[n]) t) { t = local.Odd<f = 1.5, z = ["a"]>(s) }'
    )
    arrays = [
        np.array(["é", ""], object),
        np.arange(3000).astype(ml_dtypes.bfloat16),
        np.array([1, -2, 3], ml_dtypes.int4),
        np.zeros((0, 3), bool),
        np.array(1j, np.complex64),
    ]
    model.graph.initializer.extend(write_tensor(array, f"w{i}") for i, array in enumerate(arrays))
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("binary", b"\xff\x00"))
    return model


def relay():
    """A tuple, sent over a channel that was itself sent over a channel, with a feed in a layout."""
    b = opstep.Builder()
    x = b.feed("x", "float32", [1, 5, 2, 2], layout="NC4HW4")
    inner = b.channel(("int64", ("float32", [1, 5, 2, 2])), capacity=1)
    outer = b.channel(inner)
    with b.go():
        b.send(b.recv(outer)[0], (b.constant(7), x))
    b.send(outer, inner)
    (_, y), _ = b.recv(inner)
    b.fetch(y * 2, "y")
    return b.build()


SOURCES = {
    "channels": relay,
    "paddle": lambda: TESTS / "runtime" / "dialects" / "paddle" / "fixtures" / "legacy" / "control",
    "pir": lambda: TESTS / "runtime" / "dialects" / "paddle" / "fixtures" / "pir" / "general",
    "nested": lambda: nested(noise=True)[0],
    "odd types": odd_types,
    "wired": lambda: opstep.debug(*diamond()).program,
    "silero": lambda: model_path("silero"),
    "resnet50": lambda: model_path("resnet50"),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_program_comes_back_whole(source, tmp_path):
    program = opstep.load(SOURCES[source]())
    program.save(tmp_path / "saved")
    # The archive holds the program, but not the ONNX model that it was read from: that would double the weights.
    assert plain(opstep.load(tmp_path / "saved")) == plain(dataclasses.replace(program, _source=None))
    assert os.listdir(tmp_path) == ["saved"]


def busy_session():
    model, feed = nested(noise=True)
    session = opstep.debug(model, feed, order="fifo", seed=3, fetch=["y", "aside"], history_bytes=1 << 20)
    session.set("trips", 2)
    session.step("side")
    session.seek(20)
    session.set("state", [7, 8])
    session.set("zero", 0.25)
    session.set_op("call/bend", {"alpha": 0.125})
    session.break_at("emit", hit=5)
    session.break_at(type="If").enabled = False
    session.watch("range", on="out", high=1e6)
    session.seek(40)
    session.set("start", [1, 1])
    session.seek(30)
    return session


def assert_same_future(restored, session):
    assert [repr(trap) for trap in restored.breakpoints + restored.watches] == [
        repr(trap) for trap in session.breakpoints + session.watches
    ]
    for command in ("back", "cont", "cont", "undo", "undo", "cont"):
        assert picture(restored) == picture(session)
        assert getattr(restored, command)().message == getattr(session, command)().message


def test_a_session_comes_back_whole(tmp_path):
    session = busy_session()
    session.save(tmp_path / "saved")
    assert_same_future(opstep.restore(tmp_path / "saved"), session)


def test_an_interleaving_comes_back(tmp_path):
    x = np.arange(20, dtype=np.float32).reshape(1, 5, 2, 2)
    session = opstep.debug(relay(), x)
    for _ in range(8):
        session.step(session.ready[-1])
    session.save(tmp_path / "saved")
    restored = opstep.restore(tmp_path / "saved")
    assert restored._stepper.history.script.choices == session._stepper.history.script.choices != {}
    assert [op.name for op in restored.ready] == [op.name for op in session.ready]
    restored.cont()
    np.testing.assert_array_equal(restored.outputs["y"], 2 * x)


def test_version_1_file():
    assert_same_future(opstep.restore(TESTS / "debugger" / "version-1.opstep"), busy_session())


def session_of_calls():
    """In the second of four calls, at a breakpoint, with edits in two calls and a random op."""
    session, _ = called(2, seed=5)
    session.set("w", [2, 3])
    session.restart(chunk(3), carry=True)
    session.run_to("state")
    session.set("mixed", [7, 8])
    session.cont()
    session.restart(chunk(4), carry=True)
    session.cont()
    session.seek_call(1)
    session.break_at("grow", hit=2)
    session.cont()
    return session


def test_version_2_file():
    restored, session = opstep.restore(TESTS / "debugger" / "version-2.opstep"), session_of_calls()
    assert (restored.call, restored.calls, restored.stop.reason) == (2, 4, "breakpoint")
    assert restored.stop.message == session.stop.message
    assert_same_future(restored, session)


def test_backends_precision_and_calls_are_kept(tmp_path):
    session = opstep.debug(*counter(2), precision="float16", float32_ops=["keep"])
    session.break_at("loop", hit=3)
    session.cont()
    session.restart(carry={"y": "x"})
    session.seek(3)
    session.backend = "torch:cpu"
    session.cont()
    session.save(tmp_path / "saved")
    restored = opstep.restore(tmp_path / "saved")
    assert restored.backend == "torch:cpu" and restored.outputs["y"].dtype == np.float16
    assert picture(restored) == picture(session)
    assert [setup.backend.name for _, setup in restored._stepper.history.script.setups] == ["numpy", "torch:cpu"]
    restored.restart(carry={"y": "x"})
    assert restored.cont().reason == "breakpoint"


def test_values_on_a_device_that_this_machine_lacks(tmp_path):
    session = opstep.debug(*diamond(), backend=STAND_IN)
    session.seek(2)
    session.set("a", opstep.Tensor(np.float32([5, 6]), lod=[[0, 1, 2]]))
    session.save(tmp_path / "saved")
    with pytest.raises(opstep.Error, match="pass backend="):
        opstep.restore(tmp_path / "saved")
    restored = opstep.restore(tmp_path / "saved", backend="numpy")
    assert restored.scope["a"].lod == [[0, 1, 2]]
    restored.cont()
    assert restored.outputs["y"].tolist() == [15, 46]


@pytest.mark.filterwarnings("ignore:The feed")
def test_a_bad_feed_stays_bad(tmp_path):
    session = opstep.debug(diamond()[0], [1, 2, 3])
    session.save(tmp_path / "saved")
    assert opstep.restore(tmp_path / "saved").stop.message == session.stop.message


def test_python_functions_are_left_out_and_named(tmp_path, monkeypatch):
    monkeypatch.setattr(user_kernels, "_current", {})
    opstep.kernel("Mystery", domain="local")(lambda x: x)
    session = opstep.debug(parse("g (float x) => (float y) { [n] t = Neg(x) y = local.Mystery(t) }"), 1)
    session.set_op("n", function=lambda x: x)
    session.break_at(when=lambda x: False)
    session.watch(lambda x: False)
    session.cont()
    with pytest.warns(UserWarning, match='stands in for "n".*breakpoint.*watch.*kernel for "Mystery"'):
        session.save(tmp_path / "saved")
    monkeypatch.setattr(user_kernels, "_current", {})
    with pytest.warns(UserWarning) as caught:
        restored = opstep.restore(tmp_path / "saved")
    assert len(caught) == 5 and "got to step 2 of the 4" in restored.notes[-1]


def test_weights_by_reference(tmp_path):
    program = opstep.load(save_external(tmp_path / "here"))
    program.save(tmp_path / "here" / "saved", embed_weights=False)
    assert (tmp_path / "here" / "saved").stat().st_size < 1000
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert opstep.run(moved / "saved", [1])["y"][7] == 7
    (moved / "weights.bin").write_bytes(bytes(8192))
    with pytest.raises(opstep.Error, match=r'"w" in .*weights\.bin" has changed'):
        opstep.load(moved / "saved")
    (moved / "weights.bin").unlink()
    with pytest.raises(opstep.Error, match=r'"weights\.bin" is missing'):
        opstep.load(moved / "saved")


def test_weights_from_elsewhere_get_one_file_beside_all_that_need_it(tmp_path):
    program = opstep.load(weighty())
    program.save(tmp_path / "program", embed_weights=False)
    opstep.debug(program, [2]).save(tmp_path / "session", embed_weights=False)
    assert len(os.listdir(tmp_path)) == 3
    restored = opstep.restore(tmp_path / "session")
    restored.cont()
    assert restored.outputs["y"][7] == 14
    with pytest.raises(opstep.Error, match="no session"):
        opstep.restore(tmp_path / "program")


def test_saving_is_atomic_and_spares_other_files(tmp_path, monkeypatch):
    path = tmp_path / "saved"
    opstep.load(weighty()).save(path)
    opstep.load(path).save(path)
    before = path.read_bytes()

    def full(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(opstep.Error, match="No space left"):
        patch.setattr(os, "fsync", full)
        opstep.load(diamond()[0]).save(path)
    assert path.read_bytes() == before and os.listdir(tmp_path) == ["saved"]
    onnx.save(weighty(), tmp_path / "model.onnx")
    with pytest.raises(opstep.Error, match="not overwritten"):
        opstep.load(path).save(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda data: data[:-5], "is truncated"),
        (lambda data: data[:20], "is truncated"),
        (lambda data: data[:8] + b"\x03" + data[9:], "format version 3"),
        (lambda data: data[:999] + b"\xff" + data[1000:], 'data of "w" does not match'),
        (lambda data: data[:-9] + b"\xff" + data[-8:], "manifest does not match"),
    ],
)
def test_damage_is_named(tmp_path, spoil, complaint):
    opstep.load(weighty()).save(tmp_path / "saved")
    (tmp_path / "saved").write_bytes(spoil((tmp_path / "saved").read_bytes()))
    with pytest.raises(opstep.Error, match=complaint):
        opstep.load(tmp_path / "saved")


@pytest.mark.filterwarnings("ignore")
def test_mutations_give_only_our_errors_even_with_the_checksum_mended(tmp_path):
    busy_session().save(tmp_path / "saved")
    original, rng, refused = (tmp_path / "saved").read_bytes(), random.Random(0), 0
    magic, version, offset, length, _ = archive.HEADER.unpack_from(original)
    for _ in range(600):
        data = bytearray(original)
        data[rng.randrange(offset, len(data))] = rng.choice(
            [rng.randrange(256), rng.randrange(8), rng.randrange(97, 123)]
        )
        archive.HEADER.pack_into(data, 0, magic, version, offset, length, hashlib.sha256(data[offset:]).digest())
        (tmp_path / "mutant").write_bytes(data)
        try:
            session = opstep.restore(tmp_path / "mutant")
            session.seek(80)
            assert all(isinstance(note, str) for note in session.notes)
        except opstep.Error:
            refused += 1
    assert 200 < refused < 600


@pytest.mark.slow
def test_over_two_gigabytes(tmp_path):
    count = 600 << 20
    model = parse("g (int64[2] i) => (float[2] y) { y = Gather(w, i) }")
    weight = model.graph.initializer.add(name="w", data_type=1, dims=[count], data_location=onnx.TensorProto.EXTERNAL)
    weight.external_data.add(key="location", value="weights.bin")
    with (tmp_path / "weights.bin").open("wb") as file:
        file.seek(4 * count - 4)
        file.write(np.float32(7).tobytes())
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    opstep.load(tmp_path / "model.onnx").save(tmp_path / "saved")
    (tmp_path / "weights.bin").unlink()
    assert opstep.run(tmp_path / "saved", [0, count - 1])["y"].tolist() == [0, 7]
    (tmp_path / "saved").unlink()
