"""`repair_quantized`, on what ONNX Runtime's quantizers make of small models."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnxruntime.quantization import QuantFormat, quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import opstep
from opstep.analysis.progress import Progress
from opstep.analysis.repair import quantized_search
from opstep.cli import main
from tests.programs import parse
from tests.real_models import quantize


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def written(folder, text, opset=17, **weights):
    model = parse(text, opset)
    del model.opset_import[1]
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    onnx.save(model, folder / "float.onnx")
    return folder / "quantized.onnx", folder / "float.onnx"


def error(path, reference, feed):
    got, expected = (onnxruntime.InferenceSession(model).run(None, feed)[0] for model in (path, reference))
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def uneven(folder, **options):
    """One channel of the first weight is far wider than the others, but its ReLU never lets it through."""
    first, bias = noise(8, 4, 3, 3), noise(8)
    first[0] = -300 * np.abs(first[0])
    text = """g (float[1, 4, 8, 8] x) => (float[1, 8, 6, 6] y) {
        [wide] a = Conv(x, first, bias) [relu] b = Relu(a) [plain] y = Conv(b, second) }"""
    paths = written(folder, text, first=first, bias=bias, second=noise(8, 8, 1, 1, seed=1))
    feeds = [{"x": np.abs(noise(1, 4, 8, 8, seed=n))} for n in range(9)]
    # With 8-bit weights, the result would depend on whether this processor's sums saturate.
    quantize(paths[1], paths[0], feeds[:8], reduce_range=True, **options)
    return *paths, feeds[:8], feeds[8]


def products(folder):
    text = """g (int64[6] ids) => (float[6, 64] y) {
        [lookup] e = Gather(table, ids) n = Neg(e) [one] a = MatMul(n, first)
        t = Tanh(a) [two] y = MatMul(t, second) }"""
    first = noise(64, 64, seed=1) / 8
    first[:, 0] *= 200
    feeds = [{"ids": np.random.default_rng(n).integers(0, 50, 6)} for n in range(5)]
    return *written(folder, text, table=noise(50, 64), first=first, second=noise(64, 64, seed=2)), feeds[:4], feeds[4]


def test_a_scale_for_each_channel_comes_before_float(tmp_path):
    quantized, floats, feeds, unseen = uneven(tmp_path)
    result = opstep.repair_quantized(quantized, floats, feeds, tolerance=0.05)
    assert result.ok and [row.change for row in result.rows if row.change] == ["channels"]
    assert result.rows[0].op.name.startswith("first") and "share one scale" in result.rows[0].cause
    assert not any("calibration" in row.cause for row in result.rows), "The first quantizer starves the later ones."
    assert result.exclude == ["wide"] and result.held_out_error < 0.05
    assert "<svg" in result._repr_html_() and json.dumps(result.to_dict())
    saved = result.save(tmp_path / "repaired.onnx")
    assert saved.ok and error(saved.path, floats, unseen) < 0.05 < 0.5 < error(quantized, floats, unseen)
    with pytest.raises(opstep.Error, match="source model"):
        result.save(floats)


def test_the_plot_gives_the_error_of_the_summary_and_marks_what_was_given_up(tmp_path):
    quantized, floats, feeds, _ = uneven(tmp_path)
    feeds[1] = {"x": 2 * feeds[1]["x"]}  # It is held out, and beyond the calibrated range.
    result = opstep.repair_quantized(quantized, floats, feeds)
    assert result.error == result.held_out_error
    assert f"off by {result.error:.2g}</title></circle><text" in result._repr_html_()
    assert "given up early" not in result._repr_html_()
    assert "given up early" in opstep.repair_quantized(quantized, floats, feeds, tolerance=1e-5)._repr_html_()


def test_an_effect_is_the_same_if_its_feeds_are_measured_in_two_rounds(tmp_path, monkeypatch):
    arguments = uneven(tmp_path)[:3]
    at_once = {row.op.name: row.effect for row in opstep.repair_quantized(*arguments).rows}
    monkeypatch.setattr(quantized_search, "FEWEST_LOOKED_AT", 2)
    in_rounds = {row.op.name: row.effect for row in opstep.repair_quantized(*arguments).rows}
    assert sum(in_rounds[name] == pytest.approx(effect, rel=1e-9) for name, effect in at_once.items()) == 2


def test_all_in_float_is_the_float_model_with_its_relu(tmp_path):
    quantized, floats, feeds, unseen = uneven(tmp_path)
    saved = opstep.repair_quantized(quantized, floats, feeds, tolerance=1e-5).save(tmp_path / "repaired.onnx")
    assert saved.ok and error(saved.path, floats, unseen) < 1e-5
    assert [node.op_type for node in onnx.load(saved.path).graph.node][:3] == ["Conv", "Relu", "Conv"]


def test_a_healthy_model_is_left_alone(tmp_path):
    quantized, floats, feeds, _ = uneven(tmp_path, per_channel=True)
    result = opstep.repair_quantized(quantized, floats, feeds, tolerance=0.1)
    assert result.ok and not result.suspects and "Nothing was changed" in result.summary


def test_two_masks_that_each_ruin_the_output_get_better_scales(tmp_path):
    text = """g (float[8, 8] x, float[8] mask) => (float[8, 8] y) {
        a = Add(x, mask) p = Softmax(a) h = MatMul(p, w) b = Add(h, mask) q = Softmax(b) y = MatMul(q, w) }"""
    quantized, floats = written(tmp_path, text, w=2 * noise(8, 8))
    feeds = [{"x": noise(8, 8, seed=n), "mask": np.float32([0] * 6 + [-1e9] * 2)} for n in range(9)]
    quantize(floats, quantized, feeds)
    result = opstep.repair_quantized(quantized, floats, feeds[:8])
    assert {row.op.inputs[0] for row in result.rows[:2]} == {"a", "b"} and "mask" in result.rows[0].cause
    assert (
        error(result.save(tmp_path / "repaired.onnx").path, floats, feeds[8]) < 0.1 < error(quantized, floats, feeds[8])
    )


@pytest.mark.parametrize(("tolerance", "change"), [(0.1, "channels"), (1e-5, "float")])
def test_dynamic(tolerance, change, tmp_path):
    quantized, floats, feeds, unseen = products(tmp_path)
    quantize_dynamic(floats, quantized, reduce_range=True)
    with ThreadPoolExecutor(2) as pool:
        result = opstep.repair_quantized(quantized, floats, feeds, tolerance=tolerance, executor=pool)
    assert len(result.rows) == 3 and result.rows[0].change == change and "one" in result.exclude
    assert (
        error(result.save(tmp_path / "repaired.onnx").path, floats, unseen)
        < tolerance
        < error(quantized, floats, unseen)
    )


@pytest.mark.parametrize(("tolerance", "change"), [(0.05, "8 bits"), (1e-5, "float")])
def test_four_bits(tolerance, change, tmp_path):
    quantized, floats, feeds, unseen = products(tmp_path)
    quantizer = MatMulNBitsQuantizer(onnx.load(floats), block_size=32)
    quantizer.process()
    onnx.save(quantizer.model.model, quantized)
    result = opstep.repair_quantized(quantized, floats, feeds, tolerance=tolerance)
    assert [row.change for row in result.rows] == [change] * 2
    assert (
        error(result.save(tmp_path / "repaired.onnx").path, floats, unseen)
        < tolerance
        < error(quantized, floats, unseen)
    )


def test_a_metric_and_a_goal_that_cannot_be_met(tmp_path):
    quantized, floats, feeds, _ = uneven(tmp_path)

    def cosine(outputs, reference):
        a, b = outputs["y"].ravel(), reference["y"].ravel()
        return a @ b / np.linalg.norm(a) / np.linalg.norm(b)

    result = opstep.repair_quantized(quantized, floats, feeds, metric=cosine, max_drop=0.005)
    assert result.ok and 0 < result.drop <= 0.005 and len(result.suspects) == 1
    other = onnx.load(floats)
    other.graph.node[1].op_type = "Abs"
    result = opstep.repair_quantized(quantized, other, feeds, tolerance=0.01)
    assert not result.ok and result.summary.startswith("No model was found within the tolerance")
    with pytest.warns(UserWarning, match="not within"):
        assert not result.save(tmp_path / "best.onnx").ok


def test_with_no_goal_a_model_that_stays_broken_is_not_called_good(tmp_path):
    quantized, floats, feeds, _ = uneven(tmp_path)
    assert not any(finding.kind == "unmet" for finding in opstep.repair_quantized(quantized, floats, feeds).findings)
    other = onnx.load(floats)
    other.graph.node[1].op_type = "Abs"
    result = opstep.repair_quantized(quantized, other, feeds)
    assert not result.ok and "Check that the reference" in result.findings[0].advice
    with pytest.warns(UserWarning, match="still broken"):
        assert not result.save(tmp_path / "best.onnx").ok


@pytest.mark.parametrize("opset", [11, 17])
def test_an_outlier_in_a_dynamic_input_costs_no_float_weight(opset, tmp_path):
    weight = noise(64, 64)
    weight[0] = 0
    text = "g (float[6, 64] x) => (float[6, 64] y) { y = MatMul(x, w) }"
    quantized, floats = written(tmp_path, text, opset, w=weight)
    quantize_dynamic(floats, quantized, per_channel=True, reduce_range=True)
    *feeds, unseen = [{"x": noise(6, 64, seed=n) + np.float32([500] + [0] * 63)} for n in range(4)]
    result = opstep.repair_quantized(quantized, floats, feeds, tolerance=0.05)
    saved = result.save(tmp_path / "repaired.onnx")
    assert result.rows[0].change == "float input" and saved.size < 1.1 * quantized.stat().st_size
    assert error(saved.path, floats, unseen) < 0.05 < error(quantized, floats, unseen)


@pytest.mark.parametrize("runs", [2, 12, 30])
def test_an_interrupt_gives_what_there_is(runs, tmp_path, monkeypatch):
    def advance(self, detail="", count=1):
        self.done += count
        if self.done > runs:
            raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "advance", advance)
    result = opstep.repair_quantized(*uneven(tmp_path)[:3], tolerance=0.05)
    assert result.interrupted and not result.ok and "Interrupted" in result._repr_html_()


def test_bad_input(tmp_path):
    quantized, floats, feeds, _ = uneven(tmp_path)
    for arguments, message in [
        ((floats, quantized, feeds), "quantized model first"),
        ((quantized, floats, []), "empty"),
    ]:
        with pytest.raises(opstep.Error, match=message):
            opstep.repair_quantized(*arguments)
    with pytest.raises(opstep.Error, match="QOperator"):
        opstep.repair_quantized(*uneven(tmp_path, quant_format=QuantFormat.QOperator)[:3])


def test_the_command(tmp_path, capsys):
    quantized, floats, feeds, unseen = uneven(tmp_path)
    for number, feed in enumerate(feeds):
        np.savez(tmp_path / f"{number}.npz", **feed)
    target = tmp_path / "repaired.onnx"
    assert main(["repair-quantized", *map(str, (quantized, floats, tmp_path)), "-o", str(target), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["saved"]["ok"] and error(target, floats, unseen) < 0.05
