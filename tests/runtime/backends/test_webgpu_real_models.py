"""Real models on WebGPU, with every op held against NumPy's on the same inputs.

Software shaders are slow to compile, so `make test` uses small inputs. `make test-slow` has the usual ones.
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
from tests.real_models import model_feed, model_path, rendered_text, tokens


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


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow, id=f"{values[0]} at full size")


@pytest.mark.parametrize(
    ("name", "feed", "least"),
    [
        pytest.param("minilm", lambda: tokens(8), 300, id="minilm"),
        pytest.param("minilm-float16", lambda: tokens(8), 300, id="minilm-float16"),
        pytest.param("ocr-rec", lambda: {"x": rendered_text(48, 64)}, 380, id="ocr-rec"),
        slow("minilm", tokens, 300),
        slow("minilm-float16", tokens, 300),
        slow("ocr-rec", lambda: model_feed("ocr-rec"), 380),
    ],
)
def test_every_op_agrees_with_numpy(name, feed, least):
    assert check_every_op(stepped(source_of(name), feed())) >= least


def test_resnet_agrees_and_copies_nothing_between_feed_and_fetch(monkeypatch):
    """Its input has a fixed size. Its weights are constants, which each op's session moves as it is made."""
    feed, up, down = model_feed("resnet50"), [], []
    upload, download = OrtDevice.upload, OrtDevice.download
    monkeypatch.setattr(OrtDevice, "upload", lambda self, array: up.append(array.nbytes) or upload(self, array))
    monkeypatch.setattr(OrtDevice, "download", lambda self, data: down.append(data.nbytes) or download(self, data))
    s = stepped(model_path("resnet50"), feed)
    assert (up, down) == ([feed["pixel_values"].nbytes], [s.outputs["logits"].nbytes])
    assert check_every_op(s) > 100
