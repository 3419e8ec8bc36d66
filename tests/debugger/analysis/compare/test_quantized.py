"""What ONNX Runtime's static quantizer makes of a model, against the float model."""

import numpy as np
import onnx
import onnxruntime
import pytest

import opstep
from tests.debugger.analysis.compare.small import answer, compare, model, noise, said
from tests.debugger.analysis.compare.test_compare import relative, renamed
from tests.real_models import quantize, rendered_text, static_int8

SUFFIX = "_DequantizeLinear_Output"
FEEDS = [{"h0": noise(1, 6, 5, 5, seed=seed)} for seed in range(4)]


def quantized(proto, feeds, folder, **options):
    onnx.save(proto, folder / "float.onnx")
    quantize(folder / "float.onnx", folder / "int8.onnx", feeds, **options)
    return onnx.load(folder / "int8.onnx")


def blocks(act="Relu", **changed):
    body = " ".join(
        f"[conv{n}] c{n} = Conv<pads = [1, 1, 1, 1]>(h{n}, w{n})  [act{n}] r{n} = {act if n == 1 else 'Relu'}(c{n})"
        f"  [add{n}] h{n + 1} = Add(h{n}, r{n})"
        for n in range(3)
    )
    weights = {f"w{n}": noise(6, 6, 3, 3, seed=n) / 12 for n in range(3)} | changed
    return model("(float[1, 6, 5, 5] h0) => (float[1, 6, 5, 5] h3)", body, **weights)


def harms(int8, plain, feed):
    """By each quantizer's name: how far ONNX Runtime's output moves when it alone is put in the float model."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4

    def output(proto):
        return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feed)[0]

    expected, found = output(plain), {}
    writers = {node.output[0]: node for node in int8.graph.node}
    for last in (node for node in int8.graph.node if node.op_type == "DequantizeLinear"):
        graft = [onnx.NodeProto.FromString(n.SerializeToString()) for n in (writers.get(last.input[0]), last) if n]
        name = last.name.removesuffix("_DequantizeLinear")
        hybrid = onnx.ModelProto.FromString(plain.SerializeToString())
        graft[-1].output[0] = "grafted"
        if len(graft) == 2:
            graft[0].input[0] = name
        for names in (node.input for node in hybrid.graph.node):
            names[:] = ["grafted" if each == name else each for each in names]
        if hybrid.graph.output[0].name == name:
            hybrid.graph.output[0].name = "grafted"
        hybrid.graph.node.extend(graft)
        needed = {each for node in graft for each in node.input}
        hybrid.graph.initializer.extend(weight for weight in int8.graph.initializer if weight.name in needed)
        found[graft[0].name] = relative(output(hybrid), expected)
    return found


@pytest.mark.parametrize("rename", [renamed, lambda proto: proto])
def test_each_quantizer_gets_its_own_harm_and_no_other_op_differs(tmp_path, rename):
    int8 = quantized(blocks(), FEEDS, tmp_path)
    result, expected = compare(int8, rename(blocks()), FEEDS[0]), harms(int8, blocks(), FEEDS[0])
    assert {row.op.name: row.effect for row in result.rows if row.verdict == "differs"} == pytest.approx(
        expected, rel=1e-3
    )
    assert answer(result) == max(expected, key=expected.get) and "Its scale is" in result.findings[0].message


def test_the_quantizers_names_lead_to_their_own_layers(tmp_path):
    rows = compare(quantized(blocks(), FEEDS, tmp_path), blocks(), FEEDS[0]).rows
    named = [(row.variable.removesuffix(SUFFIX), row.reference) for row in rows if row.variable.endswith(SUFFIX)]
    assert len(named) == 9 and all(ours == theirs for ours, theirs in named)


@pytest.mark.parametrize("gain", [0.05, 30])
def test_a_fault_is_not_blamed_on_the_quantizers_that_were_calibrated_on_it(tmp_path, gain):
    faulty = quantized(blocks(w1=noise(6, 6, 3, 3, seed=1) / 12 * gain), FEEDS, tmp_path)
    assert answer(compare(faulty, renamed(blocks()), FEEDS[0])) == "conv1"


@pytest.mark.parametrize("rename", [renamed, lambda proto: proto])
def test_a_quantized_reference_gets_no_sound_op_blamed(tmp_path, rename):
    reference = rename(quantized(blocks(), FEEDS, tmp_path))
    result = compare(blocks(), reference, FEEDS[0])
    assert (result.ok, result.suspects, result.findings[0].kind) == (False, [], "quantized")
    assert answer(compare(blocks("Abs"), reference, FEEDS[0])) == "act1"
    assert answer(compare(blocks(w2=noise(6, 6, 3, 3, seed=2) / 11), reference, FEEDS[0])) == ["conv2", "act2"]


def test_recorded_tensors_of_the_float_model_blame_no_op_for_the_relu_that_a_quantizer_does(tmp_path):
    recorded = opstep.run(blocks(), FEEDS[0], fetch=[f"{kind}{n + (kind == 'h')}" for n in range(3) for kind in "rh"])
    result = opstep.compare(opstep.debug(quantized(blocks(), FEEDS, tmp_path), FEEDS[0]), recorded)
    assert result.error < 0.05 and max(row.introduced for row in result.rows) < 0.05


def test_a_mask_in_the_range_is_named(tmp_path):
    body = "[product] s = MatMul(x, w)  [mask] m = Add(s, hidden)  [softmax] y = Softmax(m)"
    plain = model("(float[4, 8] x) => (float[4, 8] y)", body, w=noise(8, 8), hidden=np.float32([0] * 6 + [-1e9] * 2))
    feeds = [{"x": noise(4, 8, seed=seed)} for seed in range(3)]
    result = compare(quantized(plain, feeds, tmp_path), plain, feeds[0])
    assert answer(result) == "m_QuantizeLinear" and "flattens 100% to zero" in said(result)
    assert "stretched by a mask of -1e+09" in said(result)


@pytest.mark.slow
@pytest.mark.parametrize("text", ["NOON 96", "SOS 689", "Hi"])
def test_the_classifiers_culprit_is_the_quantizer_that_does_most_harm_alone(text):
    int8, plain, _ = static_int8("ocr-cls")
    feed = {"x": rendered_text(48, 192, text)}
    result, expected = compare(int8, plain, feed), harms(onnx.load(int8), onnx.load(plain), feed)
    assert len(expected) == 257 and answer(result) == max(expected, key=expected.get)
    assert result.rows[0].effect == pytest.approx(max(expected.values()), rel=0.01)
    assert all("Linear" in row.op.type for row in result.rows if row.verdict == "differs")


@pytest.mark.slow
def test_static_minilm_has_no_pair_across_layers():
    int8, plain, feeds = static_int8("minilm")
    result = compare(int8, plain, feeds[5])
    names = {name for node in onnx.load(plain).graph.node for name in node.output}
    twins = [(row.variable.removesuffix(SUFFIX), row.reference) for row in result.rows]
    assert len([ours for ours, _ in twins if ours in names]) > 500
    assert not [(ours, theirs) for ours, theirs in twins if ours in names and ours != theirs]
    assert all("Linear" in row.op.type for row in result.rows if row.verdict == "differs")
    assert result.culprit.type == "QuantizeLinear" and "stretched by a mask" in result.findings[0].message


def test_dynamic_quantization_is_blamed_only_on_the_side_that_has_it(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    body = "[first] a = MatMul(x, w)  b = Relu(a)  [second] c = MatMul(b, v)  y = Tanh(c)"
    plain = model("(float[4, 8] x) => (float[4, 8] y)", body, w=noise(8, 8), v=noise(8, 8, seed=1) / 4)
    onnx.save(plain, tmp_path / "float.onnx")
    quantize_dynamic(tmp_path / "float.onnx", tmp_path / "int8.onnx")
    result = compare(tmp_path / "int8.onnx", renamed(plain), noise(4, 8))
    assert result.culprit.type == "MatMulInteger" and "Its scale is" in result.findings[0].message
    back = compare(plain, tmp_path / "int8.onnx", noise(4, 8))
    assert (back.ok, back.suspects, back.findings[0].kind) == (False, [], "quantized")


def test_a_fault_is_found_behind_a_quantizer_of_a_few_numbers(tmp_path):
    def classifier(act):
        body = f"a = MatMul(x, w)  [act] b = {act}(a)  c = MatMul(b, w)  d = Sigmoid(c)  y = MatMul(d, v)"
        return model("(float[1, 32] x) => (float[1, 2] y)", body, w=noise(32, 32) / 5, v=noise(32, 2))

    feeds = [{"x": noise(1, 32, seed=seed)} for seed in range(4)]
    assert answer(compare(quantized(classifier("Sin"), feeds, tmp_path), classifier("Tanh"), feeds[0])) == "act"
