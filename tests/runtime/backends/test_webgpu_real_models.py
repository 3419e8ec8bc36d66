"""Real models on WebGPU, with every op held against NumPy's on the same inputs.

Software shaders are slow to compile, so these have a target of their own: `make webgpu-check`.
"""

import onnx
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

import opstep
from opstep.analysis.compare.agreement import default_tolerance, judge
from opstep.runtime.backends import get_backend
from opstep.runtime.backends.ort_device import OrtDevice
from opstep.session import recorded_so_far
from tests.backends import webgpu_or_skip
from tests.real_models import model_feed, model_path

pytestmark = pytest.mark.slow


def stepped(source, feed):
    s = opstep.debug(source, feed, backend=webgpu_or_skip())
    assert s.cont().reason == "done"
    return s


def check_every_op(s):
    """Returns how many results were on the device."""
    on_device = 0
    for record in recorded_so_far(s):
        step = record.step
        if step.kernel is not None:
            assert not step.note or "int64" in step.note
            expected, _, _ = get_backend("numpy").run(step.op, step.kernel, record.inputs, step.occurrence)
            for name, got, want in zip(step.op.outputs, record.outputs, expected, strict=True):
                difference = judge(name, got, want, default_tolerance([want.dtype]))
                assert difference.ok, f"{step.op}: {difference.message}"
                on_device += got.place == "webgpu"
    return on_device


def source_of(name):
    if name == "minilm-float16":
        return convert_float_to_float16(onnx.load(model_path("minilm")), keep_io_types=True)
    return model_path(name)


@pytest.mark.parametrize("name", ["minilm", "minilm-float16", "ocr-rec"])
def test_every_op_agrees_with_numpy(name):
    s = stepped(source_of(name), model_feed(name.removesuffix("-float16")))
    assert check_every_op(s) > 300


def test_resnet_agrees_and_copies_nothing_between_feed_and_fetch(monkeypatch):
    """Its weights are constants, which each op's session moves as it is made."""
    feed, up, down = model_feed("resnet50"), [], []
    upload, download = OrtDevice.upload, OrtDevice.download
    monkeypatch.setattr(OrtDevice, "upload", lambda self, array: up.append(array.nbytes) or upload(self, array))
    monkeypatch.setattr(OrtDevice, "download", lambda self, data: down.append(data.nbytes) or download(self, data))
    s = stepped(model_path("resnet50"), feed)
    assert (up, down) == ([feed["pixel_values"].nbytes], [s.outputs["logits"].nbytes])
    assert check_every_op(s) > 100
