import gzip
import random

import numpy as np
import onnx
import onnxruntime
import pytest
from google.protobuf import json_format

import opstep
from opstep.runtime.errors import ModelError
from tests.programs import counter, diamond

pytestmark = pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
FORMS = ["onnxtxt", "textproto", "json"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", FORMS)
def test_a_text_form_runs_as_the_binary_one_whatever_its_name(form, encoding, tmp_path):
    model, feed = counter(3)
    onnx.save(model, path := tmp_path / f"model.{form}")
    comment = "" if form == "json" else "# Edited by hand (twice\n\n"
    path.write_text(comment + path.read_text(), encoding=encoding, newline="\r\n")
    assert opstep.run(path, feed)["y"].tolist() == [3, 3.5]
    assert opstep.run(path.rename(tmp_path / "model.onnx"), feed)["y"].tolist() == [3, 3.5]


@pytest.mark.parametrize("sort_keys", [False, True])
def test_json_as_protobuf_itself_writes_it(sort_keys, tmp_path):
    model, feed = diamond()
    (tmp_path / "model.json").write_text(json_format.MessageToJson(model, sort_keys=sort_keys))
    np.testing.assert_equal(opstep.run(tmp_path / "model.json", feed), opstep.run(model, feed))


@pytest.mark.parametrize("form", FORMS)
def test_a_mistake_is_placed_in_a_short_message(form, tmp_path):
    onnx.save(diamond()[0], path := tmp_path / f"model.{form}")
    path.write_text(path.read_text().replace("Abs", '"' + "?" * 5000))
    with pytest.raises(ModelError, match=r"is ONNX in .* form, but cannot be parsed: .*\d") as caught:
        opstep.load(path)
    assert len(str(caught.value)) < len(str(path)) + 400


@pytest.mark.parametrize("form", FORMS)
def test_mutations_give_only_our_errors(form, tmp_path):
    onnx.save(counter(3)[0], path := tmp_path / f"model.{form}")
    original, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(100):
        data = bytearray(original)
        data[rng.randrange(len(data))] = rng.choice(b'(){}<>"9-x\xff')
        path.write_bytes(data)
        try:
            opstep.load(path)
        except ModelError:
            refused += 1
    assert refused > 30


def test_nesting_that_would_overflow_the_parsers_stack_is_refused(tmp_path):
    (tmp_path / "deep").write_text("<ir_version: 10> g (" + "seq(" * 200_000)
    with pytest.raises(ModelError, match="nest more than"):
        opstep.load(tmp_path / "deep")


def test_other_forms_are_named(tmp_path):
    content = diamond()[0].SerializeToString()
    (tmp_path / "model.onnx.gz").write_bytes(gzip.compress(content))
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "model.ort"), 4
    onnxruntime.InferenceSession(content, options)
    for name, complaint in [("model.onnx.gz", "compressed with gzip"), ("model.ort", "ONNX Runtime's own .ort")]:
        with pytest.raises(ModelError, match=complaint):
            opstep.load(tmp_path / name)
