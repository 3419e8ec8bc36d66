"""`check_batch`, on small models and on healthy real ones."""

import json
import re

import numpy as np
import onnx
import pytest

import opstep
from opstep.analysis.progress import Progress
from opstep.inspection import Inspector
from tests.programs import parse
from tests.real_models import model_path, rendered_text, tokens
from tests.runtime.dialects.paddle.models import as_tensors, lac_arrays, lac_folder, ocr_folder

F32 = np.float32
RNG = np.random.default_rng(0)
X = RNG.standard_normal((3, 6, 4), F32)
RIGHT = np.array([[1] * 6, [1] * 4 + [0] * 2, [1] * 3 + [0] * 3])
WEIGHTS = {
    "w": RNG.standard_normal((4, 4), F32),
    "filter": RNG.standard_normal((4, 4, 3), F32),
    "table": RNG.standard_normal((9, 4), F32),
    "gates": RNG.standard_normal((1, 4, 4), F32),
    "gain": np.ones(4, F32),
    "low": F32(-1e9),
    "one": F32(1),
    **{f"i{n}": np.array(n) for n in (0, 1, 2)},
    **{f"v{n}": np.array([n]) for n in (0, 1, 2, 4, 99)},
    "back": np.array([-1]),
    "far": np.array([-99]),
    "last": np.array(-1),
    "rows": np.array([-1, 4]),
}


def model_of(body, inputs="float[b, t, 4] x", outputs="float[] y"):
    model = parse(f"g ({inputs}) => ({outputs}) {{ {body} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in WEIGHTS.items())
    return model


def blamed(result):
    return result.culprit and result.culprit.name


FLAT = "s = Shape(x) f = Reshape(x, rows) p = MatMul(f, w) h = Reshape(p, s)"
SOUND = {
    "rows merged with time": f"{FLAT} y = Softmax(h)",
    "time first": """t = Transpose<perm = [1, 0, 2]>(x) s = Shape(t) f = Reshape(t, rows) p = MatMul(f, w)
        r = Reshape(p, s) y = Transpose<perm = [1, 0, 2]>(r)""",
    "a maximum that cancels": "m = ReduceMax(x) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, v2) y = Div(e, s)",
    "rows sorted and put back": """k = ReduceSum(x, v2) j = ReduceSum<keepdims = 0>(k, v1) c = Squeeze(j, v1)
        n = Shape<end = 1>(x) u, order = TopK(c, n) g = Gather(x, order) r = Relu(g)
        f = Cast<to = 1>(order) v, undo = TopK<largest = 0>(f, n) y = Gather(r, undo)""",
    "the batch doubled": "d = Concat<axis = 0>(x, x) p = MatMul(d, w) a, c = Split<num_outputs = 2>(p) y = Add(a, c)",
    "a sequence": "q = SplitToSequence<axis = 2>(x) h = ConcatFromSequence<axis = 2>(q) y = Tanh(h)",
}
MIXING = {
    "a mean": "[leak] m = ReduceMean(h, v0) y = Sub(h, m)",
    "a softmax over the wrong axis": "[leak] y = Softmax<axis = 0>(h)",
    "a running sum": "[leak] y = CumSum(h, i0)",
    "the first row for all": "[leak] g = Slice(h, v0, v1, v0) y = Add(h, g)",
    "the size of the batch": "z = Shape<end = 1>(h) n = Cast<to = 1>(z) [leak] y = Div(h, n)",
    "a dynamic quantizer": "[leak] q, sc, zp = DynamicQuantizeLinear(h) y = DequantizeLinear(q, sc, zp)",
    "a norm in training": """t = Transpose<perm = [0, 2, 1]>(h)
        [leak] y, mean, spread = BatchNormalization<training_mode = 1>(t, gain, gain, gain, gain)""",
    "a reshape for a transpose": """t = Transpose<perm = [1, 0, 2]>(h) z = Shape(h)
        [leak] r = Reshape(t, z) y = Tanh(r)""",
    "rows in reverse": "[leak] r = Slice(h, back, far, v0, back) y = Tanh(r)",
    "a choice": "[leak] m = ReduceMean(h, v0) d = Sub(h, m) c = ArgMax<axis = 2>(d) y = Cast<to = 1>(c)",
    "twice": "[leak] m = ReduceMean(h, v0) d = Sub(h, m) e = Exp(d) y = CumSum(e, i0)",
}


@pytest.mark.parametrize("case", SOUND)
def test_rows_that_keep_to_themselves(case):
    result = opstep.check_batch(model_of(SOUND[case]), {"x": X})
    assert (result.ok, result.suspects, result.findings) == (True, [], []) and result.error < 1e-5


@pytest.mark.parametrize("before", SOUND)
@pytest.mark.parametrize("case", MIXING)
def test_the_first_op_that_mixes_rows_is_named(case, before):
    first = re.sub(r"\b[a-vyz]\b", r"first_\g<0>", SOUND[before])
    model = model_of(f"{first} h = Identity(first_y) {MIXING[case]}")
    result = opstep.check_batch(model, {"x": X})
    assert (blamed(result), result.ok, result.findings[0].kind) == ("leak", False, "batch"), result


MASK = "k = Cast<to = 1>(mask) keep = Unsqueeze(k, v2) z = Mul(x, keep)"
ATTEND = """xt = Transpose<perm = [0, 2, 1]>(x) s = MatMul(x, xt) keys = Unsqueeze(k, v1) gone = Sub(one, keys)
    bias = Mul(gone, low) masked = Add(s, bias)"""
CONVOLVE = "t = Transpose<perm = [0, 2, 1]>({}) [leak] c = Conv<pads = [1, 1], strides = [{}]>(t, filter) y = Tanh(c)"
PADDING = {
    "masked attention": (f"{ATTEND} p = Softmax(masked) y = MatMul(p, x)", None),
    "attention with no mask": (f"{ATTEND} [leak] p = Softmax(s) y = MatMul(p, x)", "leak"),
    "a masked mean": ("s = ReduceSum(z, v1) n = ReduceSum(keep, v1) y = Div(s, n)", None),
    "a mean with no mask": ("r = Relu(x) [leak] y = ReduceMean(r, v1)", "leak"),
    "a mean by the padded length": (
        "s = ReduceSum(z, v1) t = Shape<start = 1, end = 2>(x) n = Cast<to = 1>(t) [leak] y = Div(s, n)",
        "leak",
    ),
    "a convolution of zeroed padding": (CONVOLVE.format("z", 1), None),
    "a convolution of the padding": (CONVOLVE.format("x", 1), "leak"),
    "tokens merged with rows": (f"{FLAT} g = Mul(h, keep) y = Reshape(g, rows)", None),
    "a mean after attention": (f"{ATTEND} p = Softmax(masked) a = MatMul(p, x) [leak] y = ReduceMean(a, v1)", "leak"),
}
PADDED = "float[b, t, 4] x, int64[b, t] mask"


def check_padding(body, mask=RIGHT, inputs=PADDED):
    return opstep.check_batch(model_of(f"{MASK} {body}", inputs), {"x": X[-len(mask) :], "mask": mask})


@pytest.mark.parametrize("mask", [RIGHT, RIGHT[:, ::-1], RIGHT[2:]], ids=["right", "left", "one row"])
@pytest.mark.parametrize("case", PADDING)
def test_the_first_op_that_reads_the_padding_is_named(case, mask):
    body, culprit = PADDING[case]
    result = check_padding(body, mask)
    assert (blamed(result), result.ok) == (culprit, culprit is None), result
    assert [finding.kind for finding in result.findings] == (["padding"] if culprit else [])


@pytest.mark.parametrize(
    ("body", "is_wrong_on_the_right"),
    [
        ("[leak] y = Gather<axis = 1>(x, last)", True),
        (CONVOLVE.format("x", 2), True),
        ("f = Slice(x, back, far, v1, back) [leak] c = CumSum(f, i1) y = Slice(c, back, far, v1, back)", True),
        ("t = Shape(x) n = Gather(t, i1) r = Range(i0, n, i1) e = Gather(table, r) [leak] y = Add(x, e)", False),
    ],
    ids=["the last token", "a stride", "a backward pass", "positions from the shape"],
)
def test_padding_that_matters_at_one_end(body, is_wrong_on_the_right):
    wrong = RIGHT if is_wrong_on_the_right else RIGHT[:, ::-1]
    assert blamed(check_padding(body, wrong)) == "leak"


def test_a_length_from_the_shape_is_quoted():
    result = check_padding(PADDING["a mean by the padded length"][0])
    assert '"n" comes from a shape: 6 here, 3 alone' in result.findings[0].message


def test_a_loop_over_the_padding():
    body = """n = ReduceSum(keep, v1) start = ReduceSum<keepdims = 0>(z, v1)
        [leak] y = Scan<num_scan_inputs = 1, scan_input_axes = [1], body = b (float[] s, float[] e) => (float[] o) {
            o = Add(s, e) }>(start, x)"""
    assert blamed(check_padding(body)) == "leak"
    assert check_padding(body.replace("(start, x)", "(start, z)")).ok


@pytest.mark.parametrize(
    ("name", "mask"),
    [
        ("valid", RIGHT.astype(bool)),
        ("key_padding_mask", RIGHT == 0),
        ("bias", ((1 - RIGHT) * -1e4).astype(F32)[:, None, None]),
    ],
)
def test_masks_in_other_forms(name, mask):
    declared = f"{'bool' if mask.dtype == bool else 'float'}[{', '.join('?' * mask.ndim)}] {name}"
    model = model_of(f"[leak] y = ReduceMean(x, v1) z = Identity({name})", f"float[?, ?, 4] x, {declared}")
    assert blamed(opstep.check_batch(model, {"x": X, name: mask})) == "leak"


def test_token_types_are_no_mask():
    types = np.array([[0, 0, 0, 1, 1, 1], [0, 0, 1, 1, 1, 1], [0, 0, 0, 0, 1, 1]])
    model = model_of("y = ReduceMean(x, v1)", "float[b, t, 4] x, int64[b, t] types")
    assert opstep.check_batch(model, {"x": X, "types": types}).ok


def test_both_causes_are_found_and_the_earlier_is_the_culprit():
    result = check_padding("[padding] m = ReduceMean(x, v1) [rows] y = CumSum(m, i0)")
    assert [(finding.op.name, finding.kind) for finding in result.findings] == [
        ("padding", "padding"),
        ("rows", "batch"),
    ]
    assert blamed(result) == "padding"


def test_the_batch_on_another_axis_and_a_feed_without_rows():
    inputs = "float[t, batch, 4] x, float[1, batch, 4] state, float[3] knobs"
    body = 'k = ReduceSum(knobs) s = Mul(x, k) y, h = RNN<hidden_size = 4>(s, gates, gates, "", "", state)'
    feed = {"x": X.transpose(1, 0, 2), "state": X[None, :, 0], "knobs": F32([1, 2, -2])}
    result = opstep.check_batch(model_of(body, inputs, "float[] y, float[] h"), feed)
    assert result.ok and not result.findings


def test_fixed_sizes_are_tried_all_the_same():
    body = PADDING["a mean with no mask"][0]
    assert blamed(check_padding(body, inputs="float[3, 6, 4] x, int64[3, 6] mask")) == "leak"


def test_a_length_that_is_baked_in_keeps_the_padding_and_says_so():
    result = check_padding("six = Add(v2, v4) t = Concat<axis = 0>(back, six, v4) y = Reshape(x, t)")
    assert result.ok and "padding of 2 rows was not checked" in result.findings[0].message
    assert "padding" not in result.summary


def test_a_model_that_fails_on_one_row():
    model = model_of("m = ReduceSum(x, v1) s = Squeeze(m) [turn] y = Transpose<perm = [1, 0]>(s)")
    result = opstep.check_batch(model, {"x": X})
    assert blamed(result) == "turn" and "fails on row 0 alone" in result.summary


def test_a_model_that_fails_on_the_batch():
    result = opstep.check_batch(model_of("t = Concat<axis = 0>(v1, v4) [flat] y = Reshape(x, t)"), {"x": X[:, :1]})
    assert blamed(result) == "flat" and "baked in" in result.findings[1].message


def test_random_numbers_are_no_dependence():
    result = opstep.check_batch(model_of("n = RandomNormalLike(x) y = Add(x, n)"), {"x": X})
    assert result.ok and result.error > 0.1 and result.findings[0].kind == "rounding"


def test_an_output_without_rows_is_left_out():
    model = model_of("y = Relu(x) loss = ReduceMean(y)", outputs="float[] y, float[] loss")
    result = opstep.check_batch(model, {"x": X})
    assert result.ok and '"loss" has no rows' in result.findings[0].message
    with pytest.raises(opstep.Error, match="No output has rows"):
        opstep.check_batch(model, {"x": X}, fetch=["loss"])


def test_rows_that_are_alike_get_a_warning_and_one_row_an_error():
    model = model_of("y = Relu(x)")
    assert "alike" in opstep.check_batch(model, {"x": X[[0, 0]]}).findings[0].message
    with pytest.raises(opstep.Error, match="two rows or more"):
        opstep.check_batch(model, {"x": X[:1]})


def test_the_result_leads_to_the_op():
    result = opstep.check_batch(model_of(f"h = Relu(x) {MIXING['a mean']}"), {"x": X}, precision="float16")
    assert result.suspects == [result.culprit] and result.session.scope[result.findings[0].variable].shape == (1, 6, 4)
    assert Inspector(result.session).results["check_batch"].findings == result.findings
    assert json.loads(json.dumps(result.to_dict()))["suspects"] == ["leak"] and "advice" in repr(result)


def test_an_interrupt_claims_nothing(monkeypatch):
    def advance(self, detail="", count=1):
        raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "advance", advance)
    result = opstep.check_batch(model_of("y = Relu(x)"), {"x": X})
    assert result.interrupted and not result.ok and "Interrupted" in result.summary


def sentences():
    rows = [tokens(16, text) for text in ("Step by step.", "A longer one, which has a few more words in it.", "No")]
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def lines(height, width):
    return {"x": np.concatenate([rendered_text(height, width, text) for text in ("2048", "Hi there")])}


def test_padded_minilm_is_sound():
    result = opstep.check_batch(model_path("minilm"), sentences())
    assert result.ok and not result.findings and "without its padding" in result.summary


def test_minilm_that_has_lost_one_mask():
    model = onnx.load(model_path("minilm"))
    softmax = [node for node in model.graph.node if node.op_type == "Softmax"][3]
    softmax.input[0] = next(node for node in model.graph.node if softmax.input[0] in node.output).input[0]
    assert blamed(opstep.check_batch(model, sentences())) == softmax.name


def test_minilm_with_dynamic_quantizers_shares_their_scales():
    assert opstep.check_batch(model_path("minilm-int8"), sentences()).culprit.type == "DynamicQuantizeLinear"


@pytest.mark.parametrize("name", ["ocr-cls", "ocr-rec"])
def test_ocr_is_sound(name):
    result = opstep.check_batch(model_path(name), lines(48, 192))
    assert result.ok and not result.findings


def test_paddle_programs_are_sound():
    for source, feed in [(ocr_folder("ocr-cls"), lines(48, 192)), (lac_folder("lac"), as_tensors(lac_arrays("lac")))]:
        result = opstep.check_batch(source, feed)
        assert result.ok and not result.findings


@pytest.mark.slow
def test_resnet_is_sound_once_its_batch_is_free():
    model = onnx.load(model_path("resnet50"))
    feed = {model.graph.input[0].name: RNG.standard_normal((2, 3, 224, 224), F32)}
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    baked = opstep.check_batch(model, feed)
    assert baked.culprit.type == "Reshape"
    flatten = next(node for node in model.graph.node if node.name == baked.culprit.name)
    flatten.CopyFrom(onnx.helper.make_node("Flatten", flatten.input[:1], flatten.output))
    result = opstep.check_batch(model, feed)
    assert result.ok and not result.findings
