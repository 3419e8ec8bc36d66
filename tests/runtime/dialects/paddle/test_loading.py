"""Finding a Paddle model's files, what the user sees of it, and what is said when it is broken."""

import json
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest

import opstep
from opstep.runtime.dialects.paddle import weights as paddle_weights
from opstep.runtime.ops import user_kernels
from tests.runtime.dialects.paddle.agreement import assert_matches, finished
from tests.runtime.dialects.paddle.editing import attribute, copy_of, edited, first_op, program_file
from tests.runtime.dialects.paddle.models import FIXTURES, cases

ENCODERS = ["legacy/encoder", "pir/encoder"]


def assert_runs_as(name, source):
    feed, expected = cases(FIXTURES / name)[0]
    assert_matches(finished(source, feed), expected)


def error_of(folder, name):
    stop = opstep.debug(folder, cases(FIXTURES / name)[0][0]).cont()
    assert stop.reason == "error"
    return stop.message


@pytest.mark.parametrize(
    ("name", "file"),
    [
        *(("legacy/encoder", file) for file in ("", "model", "model.pdmodel", "model.pdiparams")),
        *(("pir/encoder", file) for file in ("", "model", "model.json", "model.pdiparams")),
        *(("legacy/sequences", file) for file in ("", "__model__", "crfw")),
    ],
)
def test_a_model_is_named_by_its_folder_its_prefix_or_any_file(name, file):
    assert_runs_as(name, str(FIXTURES / name / file))


@pytest.mark.parametrize(("name", "wrong"), [("legacy/encoder", "model.json"), ("pir/encoder", "model.pdmodel")])
def test_content_counts_and_not_the_suffix(name, wrong, tmp_path):
    folder = copy_of(name, tmp_path)
    program_file(folder).rename(folder / wrong)
    assert_runs_as(name, folder)
    assert_runs_as(name, (folder / wrong).rename(folder / "model.onnx"))


def test_fluid_with_its_weights_in_one_file(tmp_path):
    folder = copy_of("legacy/sequences", tmp_path)
    files = [path for path in sorted(folder.iterdir()) if path.name != "__model__"]
    (folder / "__params__").write_bytes(b"".join(path.read_bytes() for path in files))
    for path in files:
        path.unlink()
    assert_runs_as("legacy/sequences", folder)


def test_large_weights_are_read_when_needed(monkeypatch, tmp_path):
    monkeypatch.setattr(paddle_weights, "LARGE_FILE", 0)
    folder = copy_of("pir/encoder", tmp_path)
    assert_runs_as("pir/encoder", folder)
    program = opstep.load(folder)
    (folder / "model.pdiparams").write_bytes(b"")
    assert "has changed since the model was loaded" in error_of(program, "pir/encoder")


def test_other_json_is_passed_over_and_several_models_are_listed(tmp_path):
    folder = copy_of("legacy/encoder", tmp_path)
    (folder / "config.json").write_text('{"labels": []}')
    assert_runs_as("legacy/encoder", folder)
    with pytest.raises(opstep.Error, match="is JSON, but not a Paddle program"):
        opstep.load(folder / "config.json")
    (folder / "converted.onnx").touch()
    with pytest.raises(opstep.Error, match=r'several models, so name one: "converted\.onnx", "model\.pdmodel"'):
        opstep.load(folder)


def test_the_user_sees_paddles_ops_slots_names_and_lines():
    program = opstep.load(FIXTURES / "legacy/sequences")
    assert [(v.name, str(v), v.lod_level) for v in program.feeds] == [
        ("words", "int64[?,1]", 1),
        ("start", "float32[?,3]", 0),
    ]
    gru = [op for op in program.ops if op.type == "gru"][1]
    assert dict(zip(gru.slots.inputs, gru.inputs, strict=True)) == {
        "Input": "three",
        "Weight": "gru_back.w",
        "Bias": "gru_back.b",
        "H0": "start",
    }
    assert gru.attrs == {"activation": "relu", "gate_activation": "sigmoid", "is_reverse": True, "origin_mode": True}
    assert (gru.source.file, gru.source.code[:15]) == ("networks.py", "block.append_op")
    norm = next(op for op in opstep.load(FIXTURES / "pir/encoder").ops if op.type == "layer_norm")
    assert norm.module == ("TransformerEncoder", "TransformerEncoderLayer", "LayerNorm")
    assert norm.slots.inputs == ("x", "scale", "bias")


def test_the_files_own_feed_ops_are_stepped_in_col_order(tmp_path):
    folder = copy_of("legacy/encoder", tmp_path)
    with edited(folder) as desc:
        assert [attribute(op, "col").int for op in desc.blocks[0].ops[:2]] == [1, 0]
        for op in desc.blocks[0].ops[:2]:
            op.inputs[0].variables[0] = "holder"
    feed, expected = cases(FIXTURES / "legacy/encoder")[0]
    program = opstep.load(folder)
    session = opstep.debug(program, [feed["ids"], feed["mask"]])
    assert session.program.ops == program.ops
    assert [(op.inputs, op.outputs) for op in session.ready[:2]] == [(("holder",), ("ids",)), (("holder",), ("mask",))]
    session.cont()
    assert_matches(session, expected)


@pytest.mark.parametrize("name", ENCODERS)
def test_a_program_without_weights_loads_and_says_what_is_missing(name, tmp_path):
    folder = copy_of(name, tmp_path)
    (folder / "model.pdiparams").unlink()
    program = opstep.load(folder)
    assert len(program.ops) == len(opstep.load(FIXTURES / name).ops)
    assert '17 of 17 weights are missing, since there is no "model.pdiparams"' in program.notes[0]
    assert 'the weight "embedding_0.w_0" is missing' in error_of(folder, name)


def test_a_missing_weight_can_be_supplied(tmp_path):
    folder = copy_of("legacy/sequences", tmp_path)
    (folder / "crfw").unlink()
    feed, expected = cases(FIXTURES / "legacy/sequences")[0]
    session = opstep.debug(folder, feed)
    assert 'the weight "crfw" is missing' in session.cont().message
    session.set("crfw", opstep.load(FIXTURES / "legacy/sequences").block.weights["crfw"])
    session.cont()
    assert_matches(session, expected)


def test_a_weights_name_does_not_lead_out_of_the_folder(tmp_path):
    folder = copy_of("legacy/sequences", tmp_path)
    (folder / "crfw").rename(tmp_path / "w")
    (folder / "__model__").write_bytes((folder / "__model__").read_bytes().replace(b"\x04crfw", b"\x04../w"))
    assert '"../w"' in opstep.load(folder).notes[0]


@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-4], r'cut short: it ends at the weight "linear_5\.w_0", float32\[16,8\]'),
        (lambda data: b"", r'cut short: it ends at the weight "embedding_0\.w_0"'),
        (lambda data: data + bytes(8), "8 bytes left over"),
        (lambda data: b"\xff" + data[1:], r'damaged at the weight "embedding_0\.w_0"'),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (
            lambda data: (FIXTURES / "pir/control/model.pdiparams").read_bytes(),
            r'"embedding_0\.w_0" is float32\[20,8\] in the program, but float32\[4\] in',
        ),
    ],
)
def test_bad_weights_are_named(name, change, message, tmp_path):
    weights = copy_of(name, tmp_path) / "model.pdiparams"
    weights.write_bytes(change(weights.read_bytes()))
    with pytest.raises(opstep.Error, match=message):
        opstep.load(weights)


@pytest.mark.parametrize("name", ENCODERS)
def test_a_program_that_is_cut_short_or_absent(name, tmp_path):
    path = program_file(copy_of(name, tmp_path))
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(opstep.Error, match="cut short or damaged"):
        opstep.load(path)
    path.unlink()
    with pytest.raises(opstep.Error, match="holds only weights"):
        opstep.load(path.with_suffix(".pdiparams"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["pir/encoder", "pir/general"], ids=["with weights", "without"])
def test_json_as_an_editor_saves_it(name, encoding, tmp_path):
    path = program_file(copy_of(name, tmp_path))
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    for source in (path, path.parent, path.with_suffix("")):
        assert_runs_as(name, source)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "it is not valid JSON from line 1, column 1 on. Copy or export the model again."),
        (lambda data: data + b"\n}", "it is not valid JSON from line 2, column 1 on. Copy"),
        (lambda data: data.replace(b"ids", b"\xe9"), "it is not valid JSON. Copy"),
        (lambda data: b"[1, 2]", "is JSON, but not a Paddle program"),
        (lambda data: data.replace(b'"blocks"', b'"other"'), 'the entry "blocks" is missing. Copy'),
        (lambda data: data.replace(b'"I":[]', b'"I":7'), "an entry is empty or holds the wrong kind of value. Copy"),
    ],
)
def test_malformed_json_gets_a_sentence(change, message, tmp_path):
    path = program_file(copy_of("pir/encoder", tmp_path))
    path.write_bytes(change(path.read_bytes()))
    for source in (path, path.parent, path.with_suffix(".pdiparams")):
        with pytest.raises(opstep.Error, match=re.escape(message)):
            opstep.load(source)


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_pickles_are_never_opened(tmp_path):
    folder = copy_of("legacy/encoder", tmp_path)
    content = pickle.dumps(Marker(tmp_path / "unpickled"))
    (folder / "model.pdiparams.info").write_bytes(content)
    assert_runs_as("legacy/encoder", folder / "model.pdiparams.info")
    (tmp_path / "best.pdparams").write_bytes(content)
    for source in (tmp_path / "best.pdparams", tmp_path / "best", tmp_path):
        with pytest.raises(opstep.Error, match=r"training checkpoint.*paddle\.jit\.save"):
            opstep.load(source)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(("name", "domain"), [("legacy/control", "paddle"), ("pir/control", "pd_op")])
def test_an_op_without_a_kernel_stops_the_run_until_one_is_registered(name, domain, tmp_path, monkeypatch):
    monkeypatch.setattr(user_kernels, "_current", {})
    path = program_file(copy_of(name, tmp_path))
    path.write_bytes(path.read_bytes().replace(b"tanh", b"mine"))
    feed, expected = cases(FIXTURES / name)[0]
    session = opstep.debug(path, feed)
    assert f'"{domain}.mine"' in session.notes[0]
    stop = session.cont()
    assert (stop.reason, stop.op.type) == ("error", "mine")
    assert f'@opstep.kernel("mine", domain="{domain}")' in stop.message
    opstep.kernel("mine", domain=domain)(lambda x: np.tanh(x))
    session.cont()
    assert_matches(session, expected)


def _fuse(desc):
    first_op(desc, "conv2d").attributes.add(name="fuse_activation", type=2, string="relu")


def _add_residual(desc):
    first_op(desc, "conv2d").inputs.add(name="ResidualData", variables=["x"])


def _train(desc):
    attribute(first_op(desc, "dropout"), "is_test").bool = False


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_fuse, 'the attribute "fuse_activation" is not implemented'),
        (_add_residual, 'the input slot "ResidualData" is not implemented'),
        (_train, "dropout in training mode"),
    ],
)
def test_what_is_not_implemented_is_refused(change, message, tmp_path):
    folder = copy_of("legacy/images", tmp_path)
    with edited(folder) as desc:
        change(desc)
    assert message in error_of(folder, "legacy/images")


def test_reading_what_a_skipped_branch_would_have_written(tmp_path):
    folder = copy_of("legacy/control", tmp_path)
    with edited(folder) as desc:
        next(slot for slot in first_op(desc, "select_input").inputs if slot.name == "X").variables.reverse()
    assert "has no value, since the block that writes it did not run" in error_of(folder, "legacy/control")


def _run_itself(desc):
    attribute(first_op(desc, "while"), "sub_block").block = 0


def _repeat_col(desc):
    attribute(first_op(desc, "feed"), "col").int = 0


def _lose_an_op(desc):
    desc.blocks[0].ops.remove(first_op(desc, "reduce_sum"))


def _nest(desc):
    attribute(first_op(desc, "while"), "sub_block").block = len(desc.blocks)
    for _ in range(70):
        desc.blocks.add().ops.add(type="while").attributes.add(name="sub_block", type=8, block=len(desc.blocks))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_run_itself, "runs block 0"),
        (_repeat_col, "feed op"),
        (_lose_an_op, r'reads "sum_0\.tmp_0", which nothing produces'),
        (_nest, "nested more than 64 deep"),
    ],
)
def test_a_program_that_cannot_run_is_refused(change, message, tmp_path):
    folder = copy_of("legacy/control", tmp_path)
    with edited(folder) as desc:
        change(desc)
    with pytest.raises(opstep.Error, match=message):
        opstep.load(folder)


def test_onnx_does_not_pay_for_paddle_and_paddle_needs_no_paddle():
    script = f"""
import sys, warnings, opstep
warnings.simplefilter("ignore")
opstep.run(*opstep.examples.shapes())
assert not [name for name in sys.modules if "kernels.paddle" in name or "paddle_desc" in name]
opstep.run({str(FIXTURES / "legacy/encoder")!r})
assert "opstep.runtime.dialects.paddle.kernels" in sys.modules and not {{"paddle", "onnxruntime"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
