"""What `gpu_check.py` runs, once it has made opstep importable."""

import importlib.util
import os
import re
import statistics
import sys
import time
import timeit
import warnings
from collections import Counter
from contextlib import closing
from functools import partial
from io import BytesIO
from pathlib import Path
from types import ModuleType

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import opstep
from opstep.runtime.backends import available_backends, get_backend
from opstep.runtime.backends.torch_backend import TorchBackend
from opstep.runtime.primitives.on_torch.settings import Undo, own_settings

TESTS = Path(__file__).parent
FIRST = (
    "test_looking.py",
    "test_torch.py",
    "test_choosing.py",
    "test_devices.py",
    "test_statistics.py",
    "test_nn.py",
    "test_failures.py",
    "test_nn_edges.py",
    "test_general_edges.py",
    "test_precision.py",
    "test_node_cases.py",
)
"""The most telling files, in order: what users do with a device's tensors, then the kernels that are torch's own."""


def files_with_backends():
    files = [path for path in sorted(TESTS.rglob("test_*.py")) if "BACKENDS" in path.read_text(encoding="utf-8")]
    return sorted(files, key=lambda path: FIRST.index(path.name) if path.name in FIRST else len(FIRST))


def needs_download(*args, **kwargs):
    pytest.skip("needs a download", allow_module_level=True)


class OnlyOn:
    """A pytest plugin that keeps the tests of these backends, starts none after `last_start`, and counts outcomes."""

    def __init__(self, backends, last_start):
        self.backends, self.last_start = backends, last_start
        self.outcomes = Counter()

    def pytest_collection_modifyitems(self, items):
        def wanted(item):
            parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
            on_backend = any(isinstance(value, str) and value in self.backends for value in parameters)
            is_kernel_test = item.path.parent.name == "kernels"  # Their harness loops over the backends.
            return on_backend or is_kernel_test

        items[:] = filter(wanted, items)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        report = yield
        if report.failed and (lacking := _missing_package(str(report.longrepr))):
            report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"needs {lacking}")
            self.outcomes["skipped"] += 1
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        try:
            return (yield)
        except ModuleNotFoundError as error:
            if lacking := _missing_package(str(error)):
                pytest.skip(f"needs {lacking}")
            raise

    def pytest_runtest_protocol(self):
        if time.monotonic() < self.last_start:
            return None
        self.outcomes["not reached in time"] += 1
        return True

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.outcomes[report.outcome] += 1


def _missing_package(message):
    """The package that is not installed. A module of our own that is missing is a failure."""
    found = re.search(r"No module named '(\w+)'", message)
    return found[1] if found and found[1] not in ("opstep", "tests") else None


def run_tests(name, providers, last_start):
    os.environ["OPSTEP_TEST_BACKEND"] = name
    if not importlib.util.find_spec("huggingface_hub"):
        sys.modules["huggingface_hub"] = ModuleType("huggingface_hub")
    importlib.import_module("huggingface_hub").hf_hub_download = needs_download
    from tests import real_models

    real_models.cached = needs_download
    plugin = OnlyOn([name, *providers], last_start)
    # The watchdog writes to the real stdout, so only Python's own is captured.
    options = ["-q", "--tb=short", "--capture=sys", "-p", "no:cacheprovider"]
    status = pytest.main([*options, *map(str, files_with_backends())], plugins=[plugin])
    return status == pytest.ExitCode.OK and plugin.outcomes["passed"] > 0, plugin.outcomes


def convolutional():
    layers = [nn.Conv2d(3, 64, 7, stride=2, padding=3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for _ in range(6):
        layers += [nn.Conv2d(64, 64, 3, padding=1), nn.Hardswish(), nn.Conv2d(64, 64, 3, padding=1, groups=64)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)), (4, 3, 224, 224)


def transformer():
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, activation="gelu", batch_first=True) for _ in range(4)]
    return nn.Sequential(*layers), (4, 128, 256)


def check_model(build, backend, providers):
    """Step it on the torch backend and on each of ONNX Runtime's providers, against eager torch on the device."""
    torch.manual_seed(0)
    module, shape = build()
    x, file = torch.randn(shape), BytesIO()
    with warnings.catch_warnings(action="ignore"):  # The old exporter needs no further package.
        torch.onnx.export(module.eval(), (x,), file, input_names=["x"], output_names=["y"], dynamo=False)
    program = opstep.load(onnx.load_from_string(file.getvalue()))
    where = backend.device.where
    module.to(where)

    def eager():
        settings = own_settings(where.type, tf32=backend.name.endswith("+tf32")) or Undo()
        with closing(settings), torch.no_grad():
            return module(x.to(where)).cpu().numpy()

    def stepped(on):
        session = opstep.debug(program, {"x": x}, backend=on)
        stop = session.cont()
        if stop.error:
            raise stop.error
        return session.outputs["y"]

    expected, theirs, all_good = eager(), median_seconds(eager), True
    for on in (backend, *providers):
        try:
            error = np.abs(stepped(on) - expected).max() / np.abs(expected).max()
        except opstep.Error as failure:
            print(f"{build.__name__} on {on}: FAILED: {failure}", flush=True)
            all_good = False
            continue
        ours, good = median_seconds(partial(stepped, on)), bool(error < 1e-4)
        print(
            f"{build.__name__} on {on}: {len(program.ops)} ops, error {error:.1e} ({'ok' if good else 'TOO LARGE'}), "
            f"{ours * 1e3:.1f} ms against eager torch's {theirs * 1e3:.1f} ms, {ours / theirs:.2f}x",
            flush=True,
        )
        all_good &= good
    return all_good


def median_seconds(run):
    return statistics.median(timeit.repeat(run, number=1, repeat=5))


def check(name, last_start):
    """Returns what failed, or None."""
    available = available_backends()
    name = name or next((known for known in available if known.startswith(("cuda", "mps"))), None)
    if name is None:
        return "FAILED: torch finds no GPU. To check torch's CPU device instead, name torch:cpu."
    try:
        backend = get_backend(name)
    except opstep.Error as error:
        return f"FAILED: {error}"
    if not isinstance(backend, TorchBackend):
        return f'FAILED: "{name}" is not one of torch\'s devices.'
    providers = [known for known in ("onnxruntime:cuda", "onnxruntime:webgpu") if known in available]
    where = backend.device.where
    hardware = f" ({torch.cuda.get_device_name(where)})" if where.type == "cuda" else ""
    versions = f"torch {torch.__version__}, onnx {onnx.__version__}, ONNX Runtime {onnxruntime.__version__}"
    print(f"{backend.name}{hardware}, {versions}", flush=True)
    models = [check_model(build, backend, providers) for build in (convolutional, transformer)]
    passed, outcomes = run_tests(name, providers, last_start)
    print("tests:", ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.items()))
    return None if passed and all(models) else "FAILED"
