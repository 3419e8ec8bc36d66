"""The torch backend: where values live, what moves, and what it does when the device cannot."""

import contextlib
import gc
import weakref

import numpy as np
import pytest
import torch

import opstep
from opstep.runtime.backends import get_backend
from opstep.runtime.ir.program import Op
from opstep.runtime.ops.registry import Kernel
from opstep.runtime.primitives.on_torch.device import CudaDevice
from opstep.runtime.primitives.on_torch.settings import Undo, own_settings
from opstep.runtime.values.tensor import array_of, wrap
from tests.backends import BACKENDS, DEVICE_BACKENDS, STAND_IN, STAND_IN_MPS
from tests.runtime.backends.models import model, normal, run_noting, run_whole, two_layers
from tests.stand_in import limits, transfers

on_devices = pytest.mark.parametrize("backend", DEVICE_BACKENDS, ids=str)
OP = Op("op", "Test", ("x",), ("y",))


def test_weights_move_once_on_first_use():
    proto, feed = two_layers()
    program = opstep.load(proto)
    transfers.clear()
    s = opstep.debug(program, feed, backend=STAND_IN)
    s.run_to("second")
    assert (transfers.uploads, transfers.downloads) == ([4 * 64 * 4, 64 * 64 * 4], [])
    s.cont()
    transfers.clear()
    opstep.run(program, feed, backend=STAND_IN)
    assert transfers.uploads == transfers.downloads == [4 * 64 * 4]


@on_devices
def test_weights_leave_the_device_with_their_program(backend):
    proto, feed = two_layers()
    program = opstep.load(proto)
    opstep.run(program, feed, backend=backend)
    copy = weakref.ref(get_backend(backend).device.fetch(program.block.weights["w1"]))
    assert copy() is not None
    del program
    gc.collect()
    assert copy() is None


def test_shape_arithmetic_stays_on_the_host():
    graph = """g (float[2,3,4] x) => (float[] y) <int64[1] first = {0}, int64[1] rest = {-1}> {
        shape = Shape(x)
        rows = Gather(shape, first)
        flat = Concat <axis = 0> (rows, rest)
        [reshape] z = Reshape(x, flat)
        [last] y = Relu(z)
    }"""
    s = opstep.debug(model(graph), {"x": normal(2, 3, 4)}, backend=STAND_IN)
    s.step()
    transfers.clear()
    s.run_to("last")
    assert not transfers.uploads and not transfers.downloads
    assert [s.scope[name].place for name in ("shape", "flat", "z")] == ["cpu", "cpu", "stand-in"]
    assert s.scope["z"].shape == (2, 12)


@on_devices
@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
def test_wide_unsigned_types_run_on_the_host(backend, dtype):
    x = np.full(100, np.iinfo(dtype).max - 1, dtype)
    graph = f"g ({dtype}[100] x) => ({dtype}[100] y) <{dtype} one = {{1}}> {{ y = Add(x, one) }}"
    (y,), notes = run_noting(model(graph), {"x": x}, backend)
    np.testing.assert_array_equal(y, x + 1, strict=True)
    assert notes == {"Add": f"ran on the host: {get_backend(backend).device.name} has no {dtype}"}


@on_devices
def test_a_small_tensor_that_the_device_lacks_is_no_shape(backend):
    graph = "g (uint32[2] x) => (uint32[2] y) { y = Add(x, x) }"
    assert "has no uint32" in run_noting(model(graph), {"x": np.uint32([1, 2])}, backend)[1]["Add"]


@on_devices
@pytest.mark.parametrize("code", [8, 12, 17, 22], ids=["string", "uint32", "float8", "int4"])
def test_a_value_goes_through_a_type_that_the_device_lacks(backend, code):
    graph = f"g (float[3] x) => (float[3] y) {{ narrow = Cast <to = {code}> (x) y = Cast <to = 1> (narrow) }}"
    (y,), notes = run_noting(model(graph), {"x": np.float32([1, 2, 6])}, backend)
    assert y.tolist() == [1, 2, 6] and notes["Cast"].startswith("ran on the host")


def test_float64_runs_on_the_host_of_an_apple_gpu():
    graph = """g (float[3] x) => (float[3] y) {
        wide = Cast <to = 11> (x)
        root = Sqrt(wide)
        back = Cast <to = 1> (root)
        y = Neg(back)
    }"""
    (y,), notes = run_noting(model(graph), {"x": np.float32([1, 4, 9])}, STAND_IN_MPS)
    assert y.tolist() == [-1, -2, -3]
    assert notes.keys() == {"Cast", "Sqrt"} and "no float64" in notes["Sqrt"]


@pytest.mark.parametrize("backend", [*DEVICE_BACKENDS, STAND_IN_MPS], ids=str)
def test_integer_matmul_is_exact(backend):
    x = np.random.default_rng(0).integers(-(2**29), 2**29, (12, 12))
    graph = "g (int64[12,12] x) => (int64[12,12] y) { y = MatMul(x, x) }"
    np.testing.assert_array_equal(opstep.run(model(graph), {"x": x}, backend=backend)["y"], x @ x, strict=True)


def test_an_op_that_the_device_lacks_runs_on_the_host_and_its_result_comes_back():
    x = STAND_IN.place(wrap(np.ones((9, 9), np.int32)))
    (y,), note, _ = STAND_IN.run(OP, Kernel(lambda x: x @ x), [x], (0,))
    assert note.startswith('ran on the host: "mm_cuda" not implemented')
    assert y.place == "stand-in" and (y.numpy() == 9).all()


@pytest.mark.parametrize(
    "message", ["cuDNN error: CUDNN_STATUS_NOT_SUPPORTED", "CUDA error: CUBLAS_STATUS_NOT_SUPPORTED"]
)
def test_an_op_that_a_cuda_library_refuses_runs_on_the_host(message):
    def negate(x):
        if isinstance(x, torch.Tensor):
            raise RuntimeError(f"{message}. This error may appear if you passed in a non-contiguous input.")
        return -x

    (y,), note, _ = STAND_IN.run(OP, Kernel(negate), [wrap(np.ones(3, np.float32))], (0,))
    assert note == f"ran on the host: {message}" and (y.numpy() == -1).all()


@on_devices
def test_an_index_out_of_range_stops_at_its_op(backend):
    graph = "g (int64[2] ids) => (float[2,4] y) { [lookup] rows = Gather(table, ids) y = Relu(rows) }"
    s = opstep.debug(model(graph, table=normal(10, 4)), {"ids": np.int64([3, 12])}, backend=backend)
    stop = s.cont()
    assert (stop.reason, stop.op.name) == ("error", "lookup") and "12" in stop.message
    s.set("ids", np.int64([3, 9]))
    assert s.cont().reason == "done"


@pytest.mark.parametrize("limit", [100, 2000], ids=["in the feed op", "in a weight's transfer"])
def test_out_of_memory_is_a_stop_that_the_session_survives(monkeypatch, limit):
    proto, feed = two_layers()
    s = opstep.debug(proto, feed, backend=STAND_IN)
    with monkeypatch.context() as patch:
        patch.setattr(limits, "largest_allocation", limit)
        stop = s.cont()
    assert stop.reason == "error" and "stand-in is out of memory" in stop.message
    assert s.cont().reason == "done"
    np.testing.assert_allclose(s.outputs["y"], run_whole(proto, feed)[0], atol=1e-5)


@on_devices
def test_out_of_memory_frees_the_temporaries_of_the_op(backend):
    temporaries = []

    def greedy(x):
        doubled = x * 2
        temporaries.append(weakref.ref(doubled))
        return x.new_zeros(1 << 58)

    backend = get_backend(backend)
    with pytest.raises(MemoryError, match="out of memory") as kept:
        backend.run(OP, Kernel(greedy), [wrap(normal(3))], (0,))
    assert kept.value.__cause__ is not None and temporaries[0]() is None


@contextlib.contextmanager
def changed(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def default_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


SETTINGS = {
    "default dtype": lambda _: default_float64(),
    "autocast": lambda kind: torch.autocast(kind, torch.bfloat16),
    "default device": lambda _: torch.device("meta"),
    "inference mode": lambda _: torch.inference_mode(),
    "bfloat16 matmul": lambda _: changed(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
    "tf32": lambda _: changed(torch.backends, "fp32_precision", "tf32"),
}


def precisions():
    b = torch.backends
    return [switch.fp32_precision for switch in (b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul, b.mkldnn.matmul)]


@on_devices
@pytest.mark.parametrize("setting", SETTINGS)
def test_the_users_settings_neither_matter_nor_change(backend, setting):
    backend = get_backend(backend)
    kind = backend.device.where.type
    kernel = Kernel(lambda x: torch.asarray(x @ x) + torch.ones(64, device=x.device))
    x = wrap(normal(64, 64))

    def state():
        return precisions(), torch.get_default_dtype(), torch.get_default_device(), torch.is_autocast_enabled(kind)

    expected = backend.run(OP, kernel, [x], (0,))[0][0].numpy()
    with SETTINGS[setting](kind):
        before = state()
        (y,), note, _ = backend.run(OP, kernel, [x], (0,))
        with pytest.raises(ZeroDivisionError):
            backend.run(OP, Kernel(lambda x: 1 / 0), [x], (0,))
        assert state() == before and not note
        np.testing.assert_array_equal(y.numpy(), expected, strict=True)


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("users", ["none", "ieee", "tf32"])
def test_tf32_is_off_unless_asked_for(tf32, users):
    with changed(torch.backends, "fp32_precision", "ieee"):
        following = precisions()  # Once torch has exported a module, cuDNN's switches follow nothing.
    with changed(torch.backends.cuda.matmul, "fp32_precision", users):
        before = precisions()
        with contextlib.closing(own_settings("cuda", tf32=tf32) or Undo()):
            assert precisions()[:3] == ["tf32" if tf32 else "ieee"] * 3
        assert precisions() == before
    with changed(torch.backends, "fp32_precision", "ieee"):
        assert precisions() == following, "a switch no longer follows its parent"


def test_cuda_times_come_from_events_and_are_read_late(monkeypatch):
    clock, waits = iter(range(0, 10_000, 2)), []

    class Event:
        def __init__(self, *, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.milliseconds = next(clock)

        def synchronize(self):
            waits.append(self)

        def elapsed_time(self, end):
            assert end in waits
            return end.milliseconds - self.milliseconds

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    seconds = CudaDevice("cuda:0", torch.device("cuda:0")).start_clock()()
    assert not waits
    assert float(seconds) == float(seconds) == 0.002 and len(waits) == 1


ARRAYS = {
    "read-only": np.frombuffer(normal(6).tobytes(), np.float32),
    "unaligned": np.frombuffer(b"." + normal(6).tobytes(), np.float32, offset=1),
    "reversed": normal(3, 4)[::-1],
    "transposed": normal(3, 4).T.astype("bfloat16"),
    "broadcast": np.broadcast_to(normal(3, 1), (2, 3, 5)),
    "0-d": np.array(True),
    "empty": np.zeros((0, 3), np.int16),
}


@on_devices
@pytest.mark.parametrize("name", ARRAYS)
@pytest.mark.filterwarnings("error")
def test_any_array_survives_the_round_trip(backend, name):
    backend = get_backend(backend)
    tensor = backend.place(wrap(ARRAYS[name]))
    assert tensor.place == backend.device.name
    np.testing.assert_array_equal(tensor.numpy(), ARRAYS[name], strict=True)


@on_devices
@pytest.mark.parametrize(
    "index", [np.s_[1, ::-1], np.s_[[0, 2], :, [1, 1]], np.s_[..., None, np.int64(1)], np.eye(3, 4) > 0]
)
def test_indexing_has_numpys_meaning(backend, index):
    array = normal(3, 4, 2)
    tensor = get_backend(backend).place(wrap(array))
    np.testing.assert_array_equal(tensor[index], array[index], strict=True)
    with pytest.raises(IndexError):
        tensor[[7]]


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
def test_a_fingerprint_follows_the_bits_and_not_the_layout(backend, monkeypatch):
    backend = get_backend(backend)
    monkeypatch.setattr(backend.device, "piece_size", 5)

    def fingerprint(array):
        return backend.device.fingerprint(array_of(backend.place(wrap(array))))

    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    others = [x[::-1], -x, np.where(x == 0, np.float32(-0.0), x), np.where(x == 5, np.nextafter(x, 9), x)]
    assert fingerprint(x) == fingerprint(np.asfortranarray(x))
    assert len({fingerprint(array) for array in [x, *others, x > 3, x[0, 1, ...], x[:0]]}) == 8


def test_a_fingerprint_needs_no_free_device_memory(monkeypatch):
    x = STAND_IN.device.upload(normal(8, 8))
    expected = STAND_IN.device.fingerprint(x)
    monkeypatch.setattr(limits, "largest_allocation", 0)
    assert STAND_IN.device.fingerprint(x) == expected


@on_devices
def test_views_share_their_allocation(backend):
    device = get_backend(backend).device
    x = device.upload(normal(8, 8))
    assert device.allocation(x[2:4].T) == device.allocation(x) != device.allocation(x + 1)
    assert device.allocation(x[0])[1] == 256
