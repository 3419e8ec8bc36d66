import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import opstep
from opstep.recording import run as trace
from tests.programs import diamond, nested, parse
from tests.real_models import model_feed, model_path, tokens


def saved(folder, stem):
    protos = [onnx.load_tensor(path) for path in sorted((folder / "test_data_set_0").glob(f"{stem}_*.pb"))]
    return {proto.name: onnx.numpy_helper.to_array(proto) for proto in protos}


def names(extraction):
    return [node.name for node in onnx.load(extraction.folder / "model.onnx").graph.node]


def test_a_nan_with_its_real_inputs(tmp_path):
    session = opstep.debug(*opstep.examples.shapes("nothing"))
    result = session.extract("/head/norm/Div", tmp_path)
    assert (result.fault, result.reproduced, session.position) == ("nan", True, 0)
    assert "shows the same fault" in repr(result)
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    assert np.isnan(onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, saved(tmp_path, "input"))).all()
    assert np.isnan(opstep.run(tmp_path, tmp_path / "test_data_set_0")["direction"]).all()


def test_the_script_needs_no_opstep_and_names_stay_text(tmp_path):
    model, feed = diamond()
    name = "'''\"\n__import__('os').mkdir('escaped') # {0} \\"
    model.graph.node[0].name = model.graph.node[0].output[0] = model.graph.node[1].input[0] = name
    assert opstep.debug(model, feed).extract(name, tmp_path).reproduced
    script = (tmp_path / "reproduce.py").read_text()
    assert "escaped" not in script and "opstep" not in script
    blocked = "import runpy, sys; sys.modules['opstep'] = None; runpy.run_path('reproduce.py', run_name='__main__')"
    assert subprocess.run([sys.executable, "-c", blocked], cwd=tmp_path, check=False).returncode == 0
    assert not (tmp_path / "escaped").exists()


def test_a_range_takes_the_ops_on_the_paths_between_its_ends(tmp_path):
    result = opstep.debug(*diamond()).extract(("left", "join"), tmp_path)
    assert names(result) == ["left", "deep", "join"] and result.reproduced and result.fault is None
    assert {name: array.tolist() for name, array in saved(tmp_path, "input").items()} == {"x": [1, 2], "c": [10, 40]}


def test_in_a_loop_the_iteration_is_the_sessions_or_the_first_with_a_fault(tmp_path):
    model = parse("""
        g (float[2] x) => (float[2] y, float[n, 2] logs) <float one = {1}, bool yes = {1}, int64 trips = {6}> {
            [loop] y, logs = Loop<body = body (int64 i, bool go, float[2] v) => (bool more, float[2] next, float[2] l) {
                more = Identity(go)
                [down] next = Sub(v, one)
                [log] l = Log(next)
            }>(trips, yes, x)
        }""")
    session = opstep.debug(model, {"x": np.float32([3.5, 9])})
    result = session.extract(["down", "log"], tmp_path)
    assert result.fault == "nan" and result.reproduced and "iteration 3" in result.summary
    assert saved(tmp_path, "input")["v"].tolist() == [0.5, 6]
    session.seek_iteration(1, "loop")
    assert session.extract("log", tmp_path).fault is None
    assert saved(tmp_path, "input")["next"].tolist() == [1.5, 7]
    whole = session.extract("loop", tmp_path)
    assert whole.fault == "nan" and whole.reproduced


@pytest.mark.parametrize(("op", "precision"), [("loop", None), ("if", None), ("call/bend", None), ("scan", "float16")])
def test_blocks_take_what_they_capture(tmp_path, monkeypatch, op, precision):
    monkeypatch.setattr(trace, "MIN_BUDGET", 0)
    result = opstep.debug(*nested(), history_bytes=0, precision=precision).extract(op, tmp_path)
    assert result.reproduced and names(result) == [op]


def test_sequences_and_edits(tmp_path):
    model = parse("""
        g (float[2] x) => (float[4] y) {
            pair = SequenceConstruct(x, x)
            [join] a = ConcatFromSequence<axis = 0>(pair)
            [leak] y = LeakyRelu(a)
        }""")
    session = opstep.debug(model, {"x": np.float32([-2, 1])})
    session.set_op("leak", {"alpha": 0.5})
    assert session.extract(("join", "leak"), tmp_path).reproduced
    assert saved(tmp_path, "output")["y"].tolist() == [-1, 1, -1, 1]


def test_a_fault_that_does_not_show_is_not_claimed(tmp_path):
    session = opstep.debug(*diamond())
    session.set_op("deep", function=lambda x: x * np.nan)
    result = session.extract("deep", tmp_path)
    assert (result.fault, result.reproduced) == ("nan", False) and "does not show the same fault" in result.summary
    session.set_op("deep", function=lambda x: x[5])
    result = session.extract("deep", tmp_path)
    assert (result.fault, result.reproduced) == ("error", False) and "without an error" in repr(result)


def test_an_op_that_onnx_runtime_lacks_is_not_the_same_failure(tmp_path):
    model = parse("g (float[2] x) => (float[2] y) { [odd] y = local.Unknown(x) }")
    result = opstep.debug(model, {"x": np.float32([1, 2])}).extract("odd", tmp_path)
    assert (result.fault, result.reproduced) == ("error", False)


def test_float16_overflow(tmp_path):
    model = parse("g (float[2] x) => (float[2] y) { [square] s = Mul(x, x) [root] y = Sqrt(s) }")
    session = opstep.debug(model, {"x": np.float32([300, 2])}, precision="float16")
    result = session.extract("square", tmp_path)
    assert (result.fault, result.reproduced) == ("inf", True) and saved(tmp_path, "input")["x"].dtype == np.float16


def test_minilm_with_too_many_tokens(tmp_path):
    session = opstep.debug(model_path("minilm"), tokens(600))
    failed = session.cont().op
    result = session.extract(("/embeddings/Slice", failed), tmp_path)
    assert (result.fault, result.reproduced) == ("error", True) and len(result.ops) == 3
    with pytest.raises(opstep.Error, match="never runs"):
        session.extract(session.program.ops[-2], tmp_path)


def test_a_branch_of_silero(tmp_path):
    session = opstep.debug(model_path("silero"), model_feed("silero"))
    assert session.extract(next(op for op in session.program.ops if op.type == "If"), tmp_path).reproduced


@pytest.mark.parametrize(
    ("ops", "message"),
    [("lop", 'Did you mean "loop"'), ([], "at least one"), (("side", "sum"), "one block"), ("feed:x", "nothing")],
)
def test_bad_ops(tmp_path, ops, message):
    with pytest.raises(opstep.Error, match=message):
        opstep.debug(*nested()).extract(ops, tmp_path)


def test_other_files_are_not_overwritten(tmp_path):
    (tmp_path / "model.onnx").write_text("mine")
    with pytest.raises(opstep.Error, match="holds other files"):
        opstep.debug(*diamond()).extract("left", tmp_path)
    assert (tmp_path / "model.onnx").read_text() == "mine"
