"""Naming a backend, missing ones, and switching in mid-run."""

import itertools
import sys

import numpy as np
import onnxruntime
import pytest
import torch

import opstep
from opstep.runtime.backends import available_backends, get_backend
from tests.backends import BACKENDS, STAND_IN
from tests.runtime.backends.models import model, normal, run_whole, two_layers
from tests.stand_in import transfers


def test_every_listed_backend_runs_under_its_name():
    proto, feed = two_layers()
    assert {"numpy", "torch:cpu", "onnxruntime"} <= set(available_backends())
    for name in available_backends():
        assert get_backend(name).name == name
        np.testing.assert_allclose(opstep.run(proto, feed, backend=name)["y"], run_whole(proto, feed)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gpu", 'mean "cuda"'),
        ("WebGPU", 'mean "onnxruntime:webgpu"'),
        ("onxruntime", 'mean "onnxruntime"'),
        ("cuda:x", "no backend"),
        (3, "with a string"),
    ],
)
def test_a_wrong_name(name, message):
    with pytest.raises(opstep.Error, match=message):
        get_backend(name)


@pytest.mark.parametrize(
    ("package", "name", "extra"),
    [("torch", "cuda", "gpu"), ("torch", "mps", "gpu"), ("onnxruntime", "onnxruntime", "ort")],
)
def test_a_missing_package_says_what_to_install(monkeypatch, package, name, extra):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(opstep.Error, match=rf'pip install "opstep\[{extra}\]"'):
        opstep.run(*two_layers(), backend=name)
    assert not any(listed.startswith(package) for listed in available_backends())


def test_an_op_without_a_kernel_and_without_onnxruntime(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(opstep.Error, match=r"opstep\[ort\].*@opstep.kernel"):
        opstep.run(model("g (float[2,2] x) => (float[2,2] y) { y = com.microsoft.Inverse(x) }"), {"x": normal(2, 2)})


@pytest.mark.parametrize(
    ("built", "gpus", "message"), [(False, 0, "a build of torch"), (True, 0, "finds none"), (True, 2, '"cuda:1"')]
)
def test_a_missing_gpu_never_means_the_cpu(monkeypatch, built, gpus, message):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with pytest.raises(opstep.Error, match=message):
        opstep.debug(*two_layers(), backend="cuda:2")


def test_gpus_are_listed_and_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert available_backends()[:3] == ["numpy", "cuda:0", "cuda:1"]
    assert [get_backend(name).name for name in ("cuda", "cuda:0+tf32")] == ["cuda:1", "cuda:0+tf32"]


def test_a_missing_provider_says_what_to_install(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(opstep.Error, match="Install onnxruntime-gpu"):
        get_backend("onnxruntime:cuda")


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations([*BACKENDS, "onnxruntime"], 2)), ids=str)
@pytest.mark.parametrize("history_bytes", [2 << 30, 0])
def test_switching_in_mid_run_and_going_back_over_the_switch(first, second, history_bytes):
    proto, feed = two_layers()
    s = opstep.debug(proto, feed, backend=first, history_bytes=history_bytes)
    s.run_to("second")
    position, before = s.position, np.array(s.scope["b"])
    s.backend = second
    assert s.position == position
    assert s.cont().reason == "done"
    np.testing.assert_allclose(s.outputs["y"], run_whole(proto, feed)[0], atol=1e-5)
    assert s.scope["c"].place == get_backend(second).device.name

    s.seek(position)
    assert s.scope["b"].place == get_backend(first).device.name
    np.testing.assert_array_equal(s.scope["b"], before)
    s.back()
    assert s.cont().reason == "done"
    np.testing.assert_allclose(s.outputs["y"], run_whole(proto, feed)[0], atol=1e-5)


def test_a_switch_moves_values_only_as_they_are_needed():
    s = opstep.debug(*two_layers())
    s.run_to("second")
    transfers.clear()
    s.backend = STAND_IN
    assert not transfers.uploads
    s.step()
    assert sorted(transfers.uploads) == [4 * 64 * 4, 64 * 64 * 4]
