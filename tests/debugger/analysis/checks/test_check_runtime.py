import json
import math
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import opstep
from opstep.cli import main
from opstep.inspection.results import results_of
from tests import runtimes
from tests.backends import webgpu_or_skip
from tests.programs import nested, parse_model
from tests.real_models import model_feed, model_path, rendered_text, static_int8, tokens
from tests.runtime.backends.models import model, normal
from tests.runtimes import miscomputing, misfusing, on_cpu, on_openvino, on_webgpu


def names(ops):
    return [op.name for op in ops]


def chain(length, **lines):
    """Ops op0, op1, ... that each read the one before. `lines` gives other expressions, by name, of that value."""
    body = []
    for n in range(length):
        expression = lines.get(f"op{n}", "Neg({})" if n % 2 else "Sub({}, shift)")
        body.append(f"[op{n}] v{n + 1} = {expression.format(f'v{n}')}")
    graph = f"g (float[4,8] v0) => (float[4,8] v{length}) {{ {' '.join(body)} }}"
    return model(graph, shift=normal(8, seed=1) / 50, w=normal(8, seed=2)), {"v0": normal(4, 8)}


def fused_at(place, length=64):
    return chain(length, **{f"op{place}": "Mul({}, w)", f"op{place + 1}": "Add({}, w)"})


def test_a_sound_runtime_takes_one_build():
    result = opstep.check_runtime(*chain(20), on_cpu)
    assert (result.ok, result.builds, result.culprit, result.suspects, result.findings) == (True, 1, None, [], [])
    assert "agree" in result.summary
    with pytest.raises(opstep.Error, match="nothing to extract"):
        result.extract("unused")


@pytest.mark.parametrize("place", [1, 127, 201, 255])
def test_one_wrong_op_is_named_in_few_builds(place):
    result = opstep.check_runtime(*chain(256), miscomputing(**{f"op{place}": "Abs"}))
    assert result.culprit.name == f"op{place}" and result.suspects == [result.culprit] and not result.ok
    assert result.builds <= 1 + 2 * math.log2(256)
    (finding,) = result.findings
    assert (finding.severity, finding.op, finding.call) == ("fault", result.culprit, 1) and finding.advice
    result.session.seek(finding.position)
    assert result.session.ready[0].name != f"op{place}" and finding.variable in result.session.scope
    assert results_of(result.session)["check_runtime"].findings == [finding]


@pytest.mark.parametrize("place", [0, 15, 31, 44, 62])
def test_a_fault_that_needs_two_fused_ops(place):
    result = opstep.check_runtime(*fused_at(place), misfusing("Mul", "Add", "Sub"))
    assert result.culprit is None and names(result.suspects) == [f"op{place}", f"op{place + 1}"]
    assert result.findings[0].kind == "fusion" and result.builds <= 4 + 2 * math.log2(64)


def test_ops_of_another_branch_are_left_out_of_a_fused_group():
    aside = " ".join(f"s{n + 1} = Neg(s{n})" for n in range(30))
    graph = f"""g (float[8] x, float[8] s0) => (float[8] y) {{
        [scale] a = Mul(x, w) {aside} [shift] b = Add(a, w) y = Max(b, s30)
    }}"""
    feed = {"x": normal(8, seed=3), "s0": normal(8, seed=4) - 3}
    result = opstep.check_runtime(model(graph, w=normal(8)), feed, misfusing("Mul", "Add", "Sub"))
    assert names(result.suspects) == ["scale", "shift"]


def test_pieces_have_constant_weights_and_sizes_and_fixed_shapes():
    graph = """g (float[N,8] x) => (float[N,8] y) <float step = {0.1}> {
        [unpack] w = DequantizeLinear(q, step)
        sizes = Shape(x)
        flat = Flatten <axis = 0> (x)
        back = Reshape(flat, sizes)
        a = Neg(back)
        [scale] b = Mul(a, w)
        y = Neg(b)
    }"""
    pieces = []

    def run(piece, feed):
        pieces.append(piece)
        return misfusing("DequantizeLinear", "Mul", "Add")(piece, feed)

    result = opstep.check_runtime(model(graph, q=np.arange(8, dtype=np.int8)), {"x": normal(3, 8)}, run)
    assert names(result.suspects) == ["unpack", "scale"]
    inputs = [value for piece in pieces[1:] for value in piece.graph.input]
    assert not {"q", "step", "w", "sizes"} & {value.name for value in inputs}
    assert all(size.dim_value for value in inputs for size in value.type.tensor_type.shape.dim)


def test_a_fault_that_needs_symbolic_sizes():
    graph = """g (float[N,8] x) => (float[N,8] y) {
        sizes = Shape(x) flat = Flatten <axis = 0> (x) back = Reshape(flat, sizes)
        a = Neg(back) [wave] b = Sin(a) y = Neg(b)
    }"""

    def run(piece, feed):
        is_fixed = all(size.dim_value for value in piece.graph.input for size in value.type.tensor_type.shape.dim)
        return miscomputing(wave="Sin" if is_fixed else "Cos")(piece, feed)

    result = opstep.check_runtime(model(graph), {"x": normal(3, 8)}, run)
    assert result.culprit.name == "wave" and "fixed" in result.findings[0].advice


def test_a_fault_in_an_op_that_only_prepares_a_weight():
    graph = "g (float[8] x) => (float[8] y) { [flip] v = Neg(w) a = Neg(x) b = Mul(a, v) y = Neg(b) }"
    result = opstep.check_runtime(model(graph, w=normal(8, seed=1)), {"x": normal(8)}, miscomputing(flip="Abs"))
    assert result.culprit.name == "flip"


def test_a_difference_that_never_reaches_the_outputs_is_not_blamed():
    graph = """g (float[8] x) => (float[8] y) <float zero = {0}> {
        [harmless] a = Exp(x) b = Mul(a, zero) c = Add(b, x) [harmful] y = Sin(c)
    }"""
    result = opstep.check_runtime(model(graph), {"x": normal(8)}, miscomputing(harmless="Cos", harmful="Tanh"))
    assert result.culprit.name == "harmful" and len(result.findings) == 1


def test_of_two_faults_the_larger_is_named_and_the_other_is_told():
    proto, feed = chain(32, op4="Sub({}, shift)", op21="Neg({})")
    result = opstep.check_runtime(proto, feed, miscomputing(op4="Add", op21="Abs"))
    assert result.culprit.name == "op21"
    proto, feed = chain(32, op4="Sub({}, w)", op21="Neg({})")
    result = opstep.check_runtime(proto, feed, miscomputing(op4="Add", op21="Abs"))
    assert [finding.severity for finding in result.findings] == ["fault", "warning"]


def test_a_wrong_shape_or_a_nan_is_a_fault():
    for wrong_type in ("Log", "ReduceSum"):
        result = opstep.check_runtime(*chain(16), miscomputing(op9=wrong_type))
        assert result.culprit.name == "op9"


def test_the_search_goes_on_inside_a_loop_and_a_branch():
    graph = """g (float[4] x) => (float[4] y) <int64 trips = {3}, bool yes = {1}> {
        [loop] y = Loop <body = body (int64 i, bool go, float[4] v) => (bool more, float[4] next) {
            more = Identity(go)
            a = Neg(v)
            next = If <
                then_branch = t () => (float[4] p) { b = Add(a, x) [bend] c = Sin(b) p = Neg(c) },
                else_branch = e () => (float[4] q) { q = Identity(a) }
            > (go)
        }> (trips, yes, x)
    }"""
    result = opstep.check_runtime(model(graph), {"x": normal(4)}, miscomputing(bend="Cos"))
    assert result.culprit.name == "bend"
    assert opstep.check_runtime(*nested(), on_cpu).ok


def test_the_search_goes_on_inside_a_function():
    proto = parse_model("""
        <ir_version: 10, opset_import: ["": 21, "my": 1]>
        g (float[4] x) => (float[4] y) { a = Neg(x) [call] b = my.Wave(a) y = Neg(b) }
        <domain: "my", opset_import: ["": 21]>
        Wave (p) => (q) { r = Add(p, p) s = Sin(r) q = Neg(s) }""")

    def run(piece, feed):
        for node in [*piece.graph.node, *(node for function in piece.functions for node in function.node)]:
            node.op_type = node.op_type.replace("Sin", "Cos")
        return on_cpu(piece, feed)

    assert opstep.check_runtime(proto, {"x": normal(4)}, run).culprit.type == "Sin"


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 23, reason="Attention came with opset 23")
def test_an_op_that_opstep_expands_is_one_op():
    graph = "g (float[1,2,3,4] x) => (float[1,2,3,4] y) { q = Neg(x) [attend] a = Attention(q, x, x) y = Neg(a) }"
    result = opstep.check_runtime(model(graph, opset=23), {"x": normal(1, 2, 3, 4)}, miscomputing(attend="Sum"))
    assert result.culprit.name == "attend"


def test_a_wrong_label_is_traced_to_the_scores():
    graph = """g (float[32,8] x) => (int64[32] y, float[32,8] z) {
        z = Neg(x) [wave] a = Sin(z) y = ArgMax <axis = 1, keepdims = 0> (a)
    }"""
    assert opstep.check_runtime(model(graph), {"x": normal(32, 8)}, miscomputing(wave="Cos")).culprit.name == "wave"


def test_pieces_are_valid_models_of_the_same_versions():
    proto, feed = chain(8)
    proto.ir_version, proto.opset_import[0].version = 6, 11
    versions = set()

    def run(piece, feed):
        onnx.checker.check_model(piece, full_check=True)
        versions.add((piece.ir_version, piece.opset_import[0].version))
        return miscomputing(op3="Abs")(piece, feed)

    assert opstep.check_runtime(proto, feed, run).culprit.name == "op3" and versions == {(6, 11)}


def test_a_model_with_a_weights_file_or_a_saved_program(tmp_path):
    proto, feed = chain(8)
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    program = opstep.load(tmp_path)
    program.save(tmp_path / "saved.opstep")
    for source in (tmp_path, program, tmp_path / "saved.opstep"):
        assert opstep.check_runtime(source, feed, miscomputing(op3="Abs")).culprit.name == "op3"


def refusing(rule, runtime):
    def run(piece, feed):
        if rule(piece.graph):
            raise RuntimeError("unsupported layer")
        return runtime(piece, feed)

    return run


def test_the_search_goes_round_a_cut_that_is_refused():
    def starts_badly(graph):
        return graph.node[0].name in ("op32", "op48", "op40")

    result = opstep.check_runtime(*chain(64), refusing(starts_badly, miscomputing(op43="Abs")))
    assert result.culprit.name == "op43"
    assert "unsupported layer" in result.findings[-1].message


def test_refused_pieces_are_no_evidence():
    result = opstep.check_runtime(*chain(64), refusing(lambda graph: len(graph.node) < 6, miscomputing(op43="Abs")))
    assert result.culprit is None and "op43" in names(result.suspects) and 6 <= len(result.suspects) <= 8
    assert result.findings[0].kind == "stretch"
    result = opstep.check_runtime(*chain(64), refusing(lambda graph: graph.name != "g", miscomputing(op43="Abs")))
    assert not result.ok and result.culprit is None and result.suspects == [] and result.builds < 50


def test_a_fault_that_no_piece_shows_names_nothing():
    def run(piece, feed):
        return miscomputing(op5="Abs" if piece.graph.name == "g" else "Neg")(piece, feed)

    result = opstep.check_runtime(*chain(16), run)
    assert not result.ok and result.suspects == [] and "No piece shows" in result.summary


@pytest.mark.parametrize("builds", [0, 1, 6])
def test_an_interrupt_returns_what_is_known(builds):
    left = iter(range(builds))

    def run(piece, feed):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return miscomputing(op43="Abs")(piece, feed)

    result = opstep.check_runtime(*chain(64), run)
    assert result.interrupted and not result.ok and result.culprit is None and "Interrupted" in result.summary
    assert "op43" in names(result.suspects) and len(result.suspects) <= 16 if builds == 6 else not result.suspects
    json.dumps(result.to_dict(), allow_nan=False)


def test_a_runtime_may_spoil_its_arguments_and_widen_its_results():
    def run(piece, feed):
        outputs = miscomputing(op5="Abs")(piece, feed)
        for array in feed.values():
            array[...] = 0
        return [array.astype(np.float64) for array in outputs.values()]

    proto, feed = chain(16)
    assert opstep.check_runtime(proto, feed, run).culprit.name == "op5"
    assert proto.graph.node[5].op_type == "Neg" and feed["v0"].all()


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ("tensorrt", "must be a function"),
        (lambda piece, feed: 1 / 0, "cannot run the whole model: division by zero"),
        (lambda piece, feed: None, "not a dict"),
        (lambda piece, feed: {"out": feed["v0"]}, 'returned "out", but not "v4"'),
    ],
)
def test_a_runtime_that_is_no_use(run, message):
    with pytest.raises(opstep.Error, match=message):
        opstep.check_runtime(*chain(4), run)


def test_random_numbers_are_no_fault():
    graph = "g (float[64] x) => (float[64] y) { a = Neg(x) noise = RandomNormalLike(a) y = Add(a, noise) }"
    result = opstep.check_runtime(model(graph), {"x": normal(64)}, on_cpu)
    assert not result.ok and result.suspects == [] and result.findings[0].kind == "random"


def computing_in(precision):
    def run(piece, feed):
        session = opstep.debug(piece, feed, precision=precision)
        session.cont()
        return {name: np.asarray(value) for name, value in session.outputs.items()}

    return run


def test_a_runtime_that_is_more_exact_than_the_reference_is_not_blamed():
    graph = "g (float16[4] x) => (float16[4] y) { square = Mul(x, x) y = Sqrt(square) }"
    result = opstep.check_runtime(model(graph), {"x": np.float16([300, 2, 500, 1])}, computing_in("float32"))
    assert not result.ok and result.suspects == [] and "float64" in result.summary


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_a_runtime_in_half_precision_is_blamed_only_for_more_than_rounding(precision):
    result = opstep.check_runtime(*chain(16), computing_in(precision))
    assert not result.ok and result.culprit is None and f"computes in {precision}" in result.summary
    assert opstep.check_runtime(*chain(16), computing_in(precision), tolerance=0.1).ok


def test_an_overflow_in_a_float16_engine():
    graph = "g (float[6] x) => (float[6] y) { a = Neg(x) [square] b = Mul(a, a) y = Sqrt(b) }"
    feed = {"x": np.float32([300, 0.1, 0.2, 0.3, 0.4, 0.7])}
    result = opstep.check_runtime(model(graph), feed, computing_in("float16"), tolerance=0.01)
    assert result.culprit.name == "square" and "keeping this in float32" in result.findings[0].advice


def test_the_piece_can_be_extracted(tmp_path):
    runtime = misfusing("Mul", "Add", "Sub")
    extraction = opstep.check_runtime(*fused_at(20), runtime).extract(tmp_path)
    assert extraction.reproduced and names(extraction.ops) == ["op20", "op21"]
    x, y = (onnx.load_tensor(tmp_path / "test_data_set_0" / f"{stem}_0.pb") for stem in ("input", "output"))
    got = runtime(onnx.load(tmp_path / "model.onnx"), {x.name: onnx.numpy_helper.to_array(x)})[y.name]
    assert np.abs(got - onnx.numpy_helper.to_array(y)).max() > 1


def test_the_command_line(tmp_path, capsys):
    proto, feed = fused_at(2, length=4)
    onnx.save(proto, tmp_path / "my model.onnx")
    np.savez(tmp_path / "feed.npz", **feed)
    start = ["check-runtime", str(tmp_path / "my model.onnx"), "--feed", str(tmp_path / "feed.npz")]
    options = ["--json", "--extract", str(tmp_path / "case")]
    assert main([*start, *options, "--", sys.executable, "-P", runtimes.__file__]) == 1
    assert json.loads(capsys.readouterr().out)["suspects"] == ["op2", "op3"]
    assert (tmp_path / "case" / "model.onnx").exists()
    assert main([*start, f"'{sys.executable}' -c 'import sys; sys.exit(\"no licence\")' {{model}}"]) == 2
    assert "status 1. no licence" in capsys.readouterr().err


def test_one_wrong_op_in_minilm():
    wrong = "/encoder/layer.3/intermediate/intermediate_act_fn/Erf"
    result = opstep.check_runtime(model_path("minilm"), tokens(8), miscomputing(**{wrong: "Tanh"}))
    assert result.culprit.name == wrong and result.builds <= 20


def test_rounding_that_a_quantized_model_amplifies_is_not_blamed():
    path, _, _ = static_int8("ocr-cls")
    result = opstep.check_runtime(path, {"x": rendered_text(48, 192, "2048")}, on_cpu)
    assert result.culprit is None and not any(finding.severity == "fault" for finding in result.findings)


def test_webgpu_overflows_in_a_float16_pool(tmp_path):
    backend = webgpu_or_skip()
    graph = """g (float16[1,2,112,112] x) => (float16[1,2] y) {
        a = Abs(x) b = Add(a, a) [pool] c = GlobalAveragePool(b) d = Flatten(c) y = Neg(d)
    }"""
    proto, feed = model(graph), {"x": np.full((1, 2, 112, 112), -4.5, np.float16)}
    assert opstep.check_runtime(proto, feed, on_cpu).ok
    result = opstep.check_runtime(proto, feed, on_webgpu)
    assert result.culprit.name == "pool" and "is inf where the reference has 9" in result.findings[0].message

    assert result.extract(tmp_path / "expected").reproduced
    script = [sys.executable, tmp_path / "expected" / "reproduce.py", "WebGpuExecutionProvider"]
    assert "NaN and Inf in other places" in subprocess.run(script, capture_output=True, text=True).stdout
    stepped = opstep.debug(proto, feed, backend=backend).extract("pool", tmp_path / "stepped")
    assert (stepped.fault, stepped.reproduced) == ("inf", True)


def test_webgpu_loses_part_of_a_long_float16_product():
    webgpu_or_skip()
    graph = "g (float16[8,4096] x) => (float16[8,8] y) { a = Abs(x) [product] b = MatMul(a, w) y = Sqrt(b) }"
    x, w = np.random.default_rng(0).random((2, 8, 4096)).astype(np.float16)
    result = opstep.check_runtime(model(graph, w=w.T.copy()), {"x": x}, on_webgpu)
    assert result.culprit.name == "product"


def test_openvino_gets_an_antialiased_resize_wrong():
    graph = """g (float[1,4,8,8] x) => (float[1,4,4,4] y) <float[4] halves = {1, 1, 0.5, 0.5}> {
        a = Neg(x) [shrink] b = Resize <mode = "linear", antialias = 1> (a, , halves) y = Abs(b)
    }"""
    proto, feed = model(graph, opset=19), {"x": normal(1, 4, 8, 8)}
    assert opstep.check_runtime(proto, feed, on_cpu).ok
    assert opstep.check_runtime(proto, feed, on_openvino).culprit.name == "shrink"


@pytest.mark.slow
def test_onnx_runtimes_approximate_gelu_is_narrowed_to_its_five_ops():
    def run(piece, feed):
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
        return onnxruntime.InferenceSession(piece.SerializeToString(), options).run(None, feed)

    result = opstep.check_runtime(model_path("minilm"), tokens(8), run)
    assert [op.type for op in result.suspects] == ["Div", "Erf", "Add", "Mul", "Mul"] and result.culprit is None


def test_openvino_agrees_on_a_real_model():
    assert opstep.check_runtime(model_path("ocr-cls"), model_feed("ocr-cls"), on_openvino).ok
