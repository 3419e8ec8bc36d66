"""A quantizer that destroys its input, found with no reference."""

import numpy as np
import onnx
import pytest

import opstep
from tests.debugger.analysis.diagnose.test_diagnose import verdict
from tests.programs import parse
from tests.real_models import quantize

X = np.random.default_rng(0).standard_normal((8, 64), np.float32)


def pair(name, source, scale, zero="zero"):
    return (
        f"[{name}] {name}_q = QuantizeLinear({source}, {scale}, {zero}) "
        f"{name}_d = DequantizeLinear({name}_q, {scale}, {zero})"
    )


def diagnosed(body, x=X, output="float"):
    constants = """float fine = {0.03}, float wide = {40}, float narrow = {0.0001},
        int8 zero = {0}, int8 least = {-128}, float small = {0.0001}, float large = {1000}"""
    return opstep.diagnose(parse(f"g (float[8, 64] x) => ({output}[] y) <{constants}> {{ {body} }}"), [x])


def test_sound_quantizers_get_no_finding():
    assert diagnosed(f"{pair('a', 'x', 'fine')} {pair('relu', 'a_d', 'fine', 'least')} y = Tanh(relu_d)").findings == []


@pytest.mark.parametrize(("scale", "words"), [("wide", "flattens 100%"), ("narrow", "clips 99%")])
def test_a_quantizer_between_sound_ones_is_the_culprit(scale, words):
    body = f"{pair('a', 'x', 'fine')} t = Neg(a_d) {pair('bad', 't', scale)} u = Tanh(bad_d) {pair('c', 'u', 'fine')}"
    result = diagnosed(f"{body} y = Identity(c_d)")
    assert verdict(result) == ("bad", "fault", "quantizer") and words in result.findings[0].message
    assert [finding.op.name for finding in result.findings if finding.severity == "fault"] == ["bad"]


def test_a_later_quantizer_with_the_same_scale_does_not_hide_the_harm():
    body = f"{pair('bad', 'x', 'wide')} t = Transpose(bad_d) {pair('again', 't', 'wide')} y = Identity(again_d)"
    assert verdict(diagnosed(body)) == ("bad", "fault", "quantizer")


def test_a_tiny_branch_that_is_flattened_does_no_harm():
    result = diagnosed(f"t = Mul(x, small) {pair('tiny', 't', 'fine')} y = Add(x, tiny_d)")
    assert verdict(result) == (None, "note", "harmless")


def test_the_culprit_is_the_one_that_does_most_harm():
    body = f"{pair('first', 'x', 'wide')} t = Add(x, x) {pair('worse', 't', 'wide')} y = Add(first_d, worse_d)"
    assert [finding.op.name for finding in diagnosed(body).findings] == ["worse", "first"]


def test_codes_that_an_integer_op_reads():
    body = "[bad] q = QuantizeLinear(x, wide, zero) t = Transpose(q) y = MatMulInteger(q, t)"
    assert verdict(diagnosed(body, output="int32")) == ("bad", "fault", "quantizer")


def test_a_part_that_is_lost_in_a_join():
    body = f"b = Mul(x, large) j = Concat<axis = 1>(b, x) {pair('joined', 'j', 'wide')} y = Identity(joined_d)"
    result = diagnosed(body)
    assert verdict(result) == ("joined", "fault", "quantizer") and 'the part "x"' in result.findings[0].message


def test_a_mask_that_a_real_quantizer_calibrates_on(tmp_path):
    model = parse(
        """g (float[8, 64] x, float[8, 64] mask) => (float[8, 64] y) {
            [scores] s = Tanh(x) [masking] m = Add(s, mask) [weigh] y = Softmax(m) }""",
        17,
    )
    onnx.save(model, tmp_path / "float.onnx")
    for low, culprit in [(-1e4, "m_QuantizeLinear"), (-8, None)]:
        feed = {"x": 3 * X, "mask": np.where(np.arange(64) < 40, np.zeros_like(X), low).astype(np.float32)}
        quantize(tmp_path / "float.onnx", tmp_path / "int8.onnx", [feed])
        result = opstep.diagnose(tmp_path / "int8.onnx", feed)
        assert (result.culprit and result.culprit.name) == culprit, result
        assert culprit is None or "mask" in result.findings[0].advice
