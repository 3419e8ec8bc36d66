"""Check a real device: `make gpu-check`, or `python -m tests.gpu_check [BACKEND]`.

Runs every test that takes a backend and needs no download, then times two small models against eager torch.
"""

import os
import statistics
import sys
import time
import warnings
from collections import Counter
from io import BytesIO
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import opstep
from opstep.runtime.backends import available_backends, get_backend
from opstep.runtime.backends.torch_backend import TorchBackend
from opstep.runtime.primitives.on_torch.settings import own_settings


class OnlyOn:
    """A pytest plugin that keeps the kernel tests and those with this backend as a parameter, and counts outcomes."""

    def __init__(self, backend):
        self.backend = backend
        self.outcomes = Counter()

    def pytest_collection_modifyitems(self, items):
        def wanted(item):
            parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
            on_backend = any(isinstance(value, str) and value == self.backend for value in parameters)
            return on_backend or item.path.parent.name == "kernels"

        items[:] = filter(wanted, items)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.outcomes[report.outcome] += 1


def run_tests(name):
    os.environ["OPSTEP_TEST_BACKEND"] = name
    sources = {path: path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.rglob("test_*.py"))}
    files = [str(path) for path, text in sources.items() if "BACKENDS" in text and "real_models" not in text]
    plugin = OnlyOn(name)
    status = pytest.main(["-q", "--tb=short", *files], plugins=[plugin])
    return status == pytest.ExitCode.OK, plugin.outcomes


def convolutional():
    layers = [nn.Conv2d(3, 64, 7, stride=2, padding=3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for _ in range(6):
        layers += [nn.Conv2d(64, 64, 3, padding=1), nn.Hardswish(), nn.Conv2d(64, 64, 3, padding=1, groups=64)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)), (4, 3, 224, 224)


def transformer():
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, activation="gelu", batch_first=True) for _ in range(4)]
    return nn.Sequential(*layers), (4, 128, 256)


def check_model(build, backend):
    torch.manual_seed(0)
    module, shape = build()
    x, file = torch.randn(shape), BytesIO()
    with warnings.catch_warnings(action="ignore"):  # The old exporter needs no further package.
        torch.onnx.export(module.eval(), (x,), file, input_names=["x"], output_names=["y"], dynamo=False)
    program = opstep.load(onnx.load_from_string(file.getvalue()))
    where = backend.device.where
    module.to(where)

    def eager():
        with torch.no_grad(), own_settings(where.type, tf32=backend.name.endswith("+tf32")) or torch.no_grad():
            return module(x.to(where)).cpu().numpy()

    def stepped():
        session = opstep.debug(program, {"x": x}, backend=backend)
        session.cont()
        return session.outputs["y"]

    expected = eager()
    error = np.abs(stepped() - expected).max() / np.abs(expected).max()
    times = {eager: [], stepped: []}
    for _ in range(7):
        for run, seconds in times.items():
            start = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - start)
    theirs, ours = map(statistics.median, times.values())
    good = bool(error < 1e-4)
    print(
        f"{build.__name__}: {len(program.ops)} ops, error {error:.1e} ({'ok' if good else 'TOO LARGE'}), "
        f"{ours * 1e3:.1f} ms against eager torch's {theirs * 1e3:.1f} ms, {ours / theirs:.2f}x"
    )
    return good


def main(name=None):
    name = name or next((n for n in available_backends() if n.startswith(("cuda", "mps"))), None)
    if name is None:
        return "FAILED: torch finds no GPU. To check torch's CPU device instead, pass BACKEND=torch:cpu."
    try:
        backend = get_backend(name)
    except opstep.Error as error:
        return f"FAILED: {error}"
    if not isinstance(backend, TorchBackend):
        return f'FAILED: "{name}" is not one of torch\'s devices.'
    passed, outcomes = run_tests(name)
    where = backend.device.where
    hardware = f" ({torch.cuda.get_device_name(where)})" if where.type == "cuda" else ""
    print(f"\n{backend.name}{hardware}, torch {torch.__version__}")
    print("tests:", ", ".join(f"{outcomes[outcome]:,} {outcome}" for outcome in ("passed", "failed", "skipped")))
    models = [check_model(build, backend) for build in (convolutional, transformer)]
    return None if passed and all(models) else "FAILED"


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
