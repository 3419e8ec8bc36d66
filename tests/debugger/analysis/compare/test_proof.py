"""Who is blamed against a reference that is fused, renamed or laid out otherwise, and who is only suspected."""

import numpy as np
import pytest
import torch

import opstep
from tests.debugger.analysis.compare.small import answer, compare, differing, model, noise, said
from tests.debugger.analysis.compare.test_compare import renamed

X = noise(5, 12)
HEAD = "(float[5, 12] x) => (y)"
WEIGHTS = {f"{kind}{n}": noise(12, 12, seed=10 * n + k) / 3 for n in range(3) for k, kind in enumerate("wv")}
WEIGHTS |= {f"{kind}{n}": 1 + noise(12, seed=20 * n + k) / 4 for n in range(3) for k, kind in enumerate("gb")}
NORM = """
    m@ = MatMul(h@, w@)  mean@ = ReduceMean<axes = [-1]>(m@)  sub@ = Sub(m@, mean@)  square@ = Mul(sub@, sub@)
    var@ = ReduceMean<axes = [-1]>(square@)  safe@ = Add(var@, eps)  root@ = Sqrt(safe@)  div@ = Div(sub@, root@)
    gain@ = Mul(div@, g@)  bias@ = Add(gain@, b@)  h# = Tanh(bias@)"""
FUSED = "m@ = MatMul(h@, w@)  n@ = LayerNormalization<epsilon = 0.01>(m@, g@, b@)  h# = Tanh(n@)"


def layers(text, *replaced, count=3, head=HEAD, **weights):
    body = " ".join(text.replace("@", str(n)).replace("#", str(n + 1)) for n in range(count))
    for old, new in zip(replaced[::2], replaced[1::2], strict=True):
        assert old in body
        body = body.replace(old, new)
    constants = {**WEIGHTS, "eps": 0.01, "other": 0.3, **weights}
    return model(head, f"h0 = Sin(x) {body} y = Sin(h{count})", 17, **constants)


def against_fused(*replaced, count=3, **weights):
    return compare(layers(NORM, *replaced, count=count, **weights), renamed(layers(FUSED, count=count)), X)


def test_a_sound_fusion_agrees():
    result = against_fused()
    assert result.ok and not result.suspects and not result.findings


@pytest.mark.parametrize(
    ("replaced", "weights", "culprit", "cause"),
    [
        (("Add(var1, eps)", "Add(var1, other)"), {}, "safe1", '"other" is 0.3, not 0.01'),
        (("[-1]>(m1)", "[0]>(m1)"), {}, "mean1", "axes is [0], not [-1]"),
        (("Sqrt(safe1)", "Abs(safe1)"), {}, "root1", "no Sqrt"),
        (("Sub(m1, mean1)", "Sub(mean1, m1)"), {}, "sub1", "swapped"),
        (("div1 = Div(sub1, root1)", "d = Div(sub1, root1) div1 = Relu(d)"), {}, "div1", "no such op"),
        ((), {"g1": WEIGHTS["g1"][::-1]}, "gain1", 'weight "g1" differs'),
        ((), {"w2": WEIGHTS["w2"].T}, "m2", 'weight "w2" differs'),
    ],
)
def test_one_op_of_a_fused_stretch_is_proven_guilty(replaced, weights, culprit, cause):
    result = against_fused(*replaced, **weights)
    assert answer(result) == culprit and differing(result) == [culprit]
    assert cause in result.findings[0].message and result.findings[0].advice


def test_with_no_other_layer_to_go_by_a_constant_is_fitted():
    result = against_fused(count=1, eps=0.4)
    assert answer(result) == "safe0" and "needs 0.01" in result.findings[0].message


def test_what_no_experiment_proves_is_only_suspected():
    result = against_fused("Sqrt(safe0)", "Exp(safe0)", count=1)
    assert result.culprit is None and "root0" in answer(result) and "m0" not in answer(result)
    assert "To narrow it" in result.findings[0].advice and result.to_dict()["suspects"] == answer(result)


def test_other_layers_narrow_the_suspects():
    result = against_fused("Sqrt(safe1)", "Exp(safe1)", "Add(var1, eps)", "Add(var1, other)")
    assert answer(result) == ["safe1", "root1", "div1"]


def test_a_number_that_only_makes_up_for_a_folded_weight_is_not_accused():
    plain = "m@ = MatMul(h@, w@)  scaled@ = Mul(m@, other)  h# = Tanh(scaled@)"
    folded = layers("m@ = MatMul(h@, w@)  h# = Tanh(m@)", count=1, w0=WEIGHTS["w0"] * np.float32(0.3))
    result = compare(layers(plain, count=1, w0=WEIGHTS["w0"] * 2), renamed(folded), X)
    assert answer(result) == ["m0", "scaled0"]


@pytest.mark.parametrize(
    ("replaced", "ends"),
    [
        (("root1 = Sqrt(safe1)  div1 = Div(sub1, root1)", "div1 = Div(sub1, safe1)"), ["safe1", "div1"]),
        (("h2 = Tanh(bias1) ", "", "MatMul(h2", "MatMul(bias1"), ["bias1", "m2"]),
    ],
)
def test_a_lost_op_is_a_gap_with_two_ends(replaced, ends):
    result = against_fused(*replaced)
    assert answer(result) == ends and "The reference does more between" in result.summary


def test_the_last_op_left_of_a_fusion_is_not_accused():
    scaled = "m@ = MatMul(h@, w@)  sigmoid@ = HardSigmoid<alpha = 0.16666667>(m@)  h# = Mul(m@, sigmoid@)"
    ours = layers(scaled, "h2 = Mul(m1, sigmoid1)", "", "MatMul(h2", "MatMul(sigmoid1")
    result = compare(ours, renamed(layers("m@ = MatMul(h@, w@)  h# = HardSwish(m@)")), X)
    assert result.culprit is None and "sigmoid1" in answer(result)


@pytest.mark.parametrize("rename", [renamed, lambda proto: proto])
def test_a_lost_layer_pairs_no_tensor_across_layers(rename):
    block = "m@ = MatMul(h@, w@)  r@ = Relu(m@)  h# = Add(h@, r@)"
    short = layers(block, "m1 = MatMul(h1, w1)  r1 = Relu(m1)  h2 = Add(h1, r1)", "", "(h2", "(h1")
    result = compare(short, rename(layers(block)), X)
    assert answer(result) == ["h1", "m2", "h3"] or answer(result)[0] == "h1"
    assert result.culprit is None and all(row.verdict == "same" for row in result.rows[len(differing(result)) :])


def test_an_op_that_the_reference_lacks_is_the_culprit():
    ours = layers(FUSED, "h2 = Tanh(n1)", "t = Tanh(n1) h2 = Relu(t)")
    assert answer(compare(ours, renamed(layers(FUSED)), X)) == "h2"


def test_a_wrong_activation_does_not_get_the_op_before_it_blamed():
    """A leaky ReLU leaves the reference's result as it is, which could pass for a sound op after a wrong one."""
    ours = layers("m@ = MatMul(h@, w@)  h# = Relu(m@)", "Relu(m1)", "LeakyRelu<alpha = 0.3>(m1)")
    reference = layers('h# = com.microsoft.FusedGemm<activation = "Relu">(h@, w@)')
    reference.opset_import.add(domain="com.microsoft", version=1)
    assert answer(compare(ours, renamed(reference), X)) == "h2"


def test_two_faults_are_both_found_and_the_worse_is_blamed():
    result = against_fused(g0=WEIGHTS["g0"] * 1.01, w2=-WEIGHTS["w2"])
    assert answer(result) == "m2" and len(differing(result)) == 2


def test_differences_that_cancel_are_not_blamed():
    """Scales move between layers when weights are equalised for quantizing. Either half alone would do great harm."""
    block = "m@ = MatMul(h@, w@)  r@ = Relu(m@)  n@ = MatMul(r@, v@)  h# = Tanh(n@)"
    moved = {"w0": WEIGHTS["w0"] * 4, "v0": WEIGHTS["v0"] / 4}
    for rename in (renamed, lambda proto: proto):
        result = compare(layers(block, **moved, v2=WEIGHTS["v2"] * 1.02), rename(layers(block)), X)
        assert answer(result) == "n2"


IMAGE = noise(1, 3, 6, 6)
FILTERS = {"k": noise(6, 3, 1, 1), "j": noise(4, 6, 3, 3, seed=1)}


def channels_first():
    body = "c = Conv(x, k)  r = Relu(c)  s = Mul(r, other)  d = Conv(s, j)  y = Tanh(d)"
    return renamed(model("(float[1, 3, 6, 6] x) => (y)", body, other=0.3, **FILTERS))


def channels_last(act="Relu", back="0, 3, 1, 2"):
    body = f"""first = Transpose<perm = [0, 3, 1, 2]>(x)  c = Conv(first, k)  last = Transpose<perm = [0, 2, 3, 1]>(c)
        r = {act}(last)  s = Mul(r, other)  back = Transpose<perm = [{back}]>(s)  d = Conv(back, j)  y = Tanh(d)"""
    ours = model("(float[1, 6, 6, 3] x) => (y)", body, other=0.3, **FILTERS)
    return compare(ours, channels_first(), IMAGE.transpose(0, 2, 3, 1), IMAGE)


def test_channels_last_pairs_with_channels_first_and_its_feed_is_not_guilty():
    result = channels_last()
    assert result.ok and not differing(result) and {"feed:x", "r", "s"} <= {row.op.name for row in result.rows}
    assert answer(channels_last(act="Elu")) == "r"


def test_a_wrong_transpose_is_not_taken_for_another_layout():
    blamed = answer(channels_last(back="0, 3, 2, 1"))
    assert blamed == "back" or ("back" in blamed and isinstance(blamed, list))


def projections(fused, **weights):
    w = {"q": WEIGHTS["w0"], "k": WEIGHTS["w1"], "v": WEIGHTS["w2"], **weights}
    tail = "p = Mul(a, b)  y = Add(p, c)"
    if fused:
        return model(
            HEAD,
            f"all = MatMul(x, w)  a, b, c = Split<axis = 1, num_outputs = 3>(all)  {tail}",
            w=np.hstack([*w.values()]),
        )
    return model(HEAD, f"a = MatMul(x, q)  b = MatMul(x, k)  c = MatMul(x, v)  {tail}", **w)


def test_tensors_of_which_one_is_a_part_of_the_other():
    result = compare(projections(True), projections(False), X)
    assert result.ok and {row.variable: row.reference for row in result.rows}["all"] == "a + b + c"
    assert answer(compare(projections(True, k=WEIGHTS["v0"]), renamed(projections(False)), X)) == "all"
    assert answer(compare(projections(False, k=WEIGHTS["v0"]), renamed(projections(True)), X)) == "b"


def test_a_failing_op_is_the_culprit_only_on_trusted_operands():
    def graph(perm, index):
        body = f"t = Transpose<perm = {perm}>(x)  m = MatMul(t, w0)  y = Gather(m, index)"
        return model("(float[12, 5] x) => (y)", body, index=np.int64([index]), **WEIGHTS)

    assert answer(compare(graph([1, 0], 9), renamed(graph([1, 0], 1)), X.T)) == "y"
    assert "t" in answer(compare(graph([0, 1], 1), renamed(graph([1, 0], 1)), X.T))


@pytest.mark.parametrize("also", ["", "q = QuantizeLinear(x, other)"])
def test_rounding_is_blamed_by_whether_its_effect_shrinks_with_it(also):
    head = f"(float[5, 12] x) => (y{', q' if also else ''})"
    lossy = model(head, f"up = Add(x, far)  y = Sub(up, far) {also}", far=3e4, other=0.3)
    result = opstep.compare(opstep.debug(lossy, X), opstep.debug(lossy, X, precision="float64"))
    assert answer(result) == "up" and "keep_float32" in result.findings[0].advice


def test_rounding_that_tips_a_step_over_is_not_blamed():
    stepped = model("(float[3] x) => (y)", "sum = Add(x, tiny)  y = Ceil(sum)", tiny=1e-9)
    feed = np.float32([1, 2, 3])
    result = opstep.compare(opstep.debug(stepped, feed), opstep.debug(stepped, feed, precision="float64"))
    assert not result.ok and not result.suspects


def test_a_quoted_value_is_the_one_that_the_session_holds():
    result = against_fused(g0=WEIGHTS["g0"] * 1.5, w2=-WEIGHTS["w2"])
    for finding in result.findings:
        result.session.seek(finding.position)
        held = np.asarray(result.session.scope[finding.variable])[finding.index]
        assert f"at {list(finding.index)} is {held:.6g} where" in finding.message
    assert "on the reference's inputs it would be" in said(result)


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = torch.nn.Linear(12, 12), torch.nn.Linear(12, 3)

    def forward(self, x):
        h = self.embed(x).relu()
        if x.sum() > 0:
            h = h.softmax(-1)
        return self.out(h / int(x.shape[0]))


@pytest.mark.filterwarnings("ignore")
def test_what_tracing_loses(tmp_path):
    torch.manual_seed(0)
    module, path = Gated().eval(), tmp_path / "gated.onnx"
    example = (-torch.ones(5, 12),)
    torch.onnx.export(module, example, path, dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "rows"}})
    branch = opstep.compare(opstep.debug(path, np.abs(X)), module)
    assert answer(branch) == ["/Relu", "/Div"] and "softmax" in said(branch)
    size = opstep.compare(opstep.debug(path, -np.abs(X[:3])), module)
    assert answer(size) == "/Div" and "is 5, where the reference's result needs 3" in said(size)


@pytest.mark.parametrize("wrong", ["strides = [1, 2], pads = [1, 1, 1, 1]", "strides = [2, 1], pads = [1, 1, 0, 1]"])
def test_a_wrong_shape_is_taken_neither_for_a_layout_nor_for_a_part(wrong):
    def graph(settings):
        body = f"c = Conv<{settings}>(x, j)  r = Relu(c)  d = Conv(r, k)  y = GlobalAveragePool(d)"
        return model("(float[1, 6, 5, 5] x) => (y)", body, j=FILTERS["j"], k=noise(5, 4, 1, 1))

    right = graph("strides = [2, 1], pads = [1, 1, 1, 1]")
    assert answer(compare(graph(wrong), renamed(right), noise(1, 6, 5, 5))) == "c"


def test_ops_that_the_reference_has_folded_into_a_constant():
    def graph(table):
        return model(HEAD, f"{table}  m = MatMul(x, w0)  s = Add(m, table)  y = Tanh(s)", **WEIGHTS, folded=np.sin(X))

    folded = renamed(graph("table = Identity(folded)"))
    folded.graph.node[2].input[1] = folded.graph.node[0].input[0]
    del folded.graph.node[0]
    assert compare(graph("a = Asin(folded)  table = Sin(a)"), folded, X).ok
    assert answer(compare(graph("a = Asin(folded)  table = Cos(a)"), folded, X)) == ["a", "table"]


def test_a_recording_on_either_side_with_the_weights_that_it_updates():
    def recording(rate):
        torch.manual_seed(0)
        layer = torch.nn.Linear(12, 2)
        optimiser = torch.optim.SGD(layer.parameters(), rate)

        def train(x):
            loss = layer(x).square().mean()
            loss.backward()
            optimiser.step()
            return loss.detach()

        return opstep.record(train, torch.from_numpy(X))

    assert opstep.compare(recording(0.1), recording(0.1)).ok
    result = opstep.compare(recording(0.2), recording(0.1))
    assert "alpha is -0.2, not -0.1" in said(result) and "test_proof.py:" in result.summary


def test_a_program_as_the_reference_gets_the_sessions_feed():
    session = opstep.debug(layers(FUSED, "Tanh(n1)", "Sin(n1)"), X)
    assert answer(opstep.compare(session, opstep.load(layers(FUSED)))) == "h2"


def test_an_overflow_inside_a_fused_stretch():
    loud = {"w1": WEIGHTS["w1"] * 500}
    session = opstep.debug(layers(NORM, **loud), X, precision="float16")
    result = opstep.compare(session, opstep.debug(renamed(layers(FUSED, **loud)), X))
    assert answer(result) == "square1" and "overflows" in result.findings[0].message


def test_a_layer_is_not_accused_of_the_norm_that_was_lost_after_it():
    head, filters = "(float[1, 6, 5, 5] x) => (y)", noise(12, 6, 1, 1)
    gains, shifts = WEIGHTS["g0"].reshape(12, 1, 1, 1), WEIGHTS["b0"]
    folded = model(head, "c = Conv(x, k, b)  y = Tanh(c)", k=filters * gains, b=shifts)
    result = compare(model(head, "c = Conv(x, k)  y = Tanh(c)", k=filters), renamed(folded), noise(1, 6, 5, 5))
    assert result.culprit is None and "c" in answer(result) and "The reference does more" in result.summary


def test_a_norm_that_was_folded_wrongly_is_not_said_to_be_missing():
    head, filters = "(float[1, 6, 5, 5] x) => (y)", noise(12, 6, 1, 1)
    gains, shifts = WEIGHTS["g0"], WEIGHTS["b0"]
    norm = {"g": gains, "b": shifts, "mean": noise(12), "var": np.full(12, 4, np.float32)}
    apart = model(head, "c = Conv(x, k)  n = BatchNormalization(c, g, b, mean, var)  y = Tanh(n)", k=filters, **norm)
    without_mean = model(head, "c = Conv(x, k, b)  y = Tanh(c)", k=filters * gains.reshape(12, 1, 1, 1) / 2, b=shifts)
    assert answer(compare(without_mean, renamed(apart), noise(1, 6, 5, 5))) == "c"


def test_a_weight_that_is_transposed_by_mistake_does_not_get_its_reader_accused():
    ours = model(HEAD, "t = Transpose(w0)  m = MatMul(x, t)  y = Tanh(m)", **WEIGHTS)
    theirs = model(HEAD, "m = MatMul(x, w0)  y = Tanh(m)", **WEIGHTS)
    assert answer(compare(ours, renamed(theirs), X)) == ["t", "m"]


def test_an_op_is_not_accused_of_the_operand_that_it_lost():
    gated = "m@ = MatMul(h@, w@)  s@ = Sigmoid(m@)  p@ = Mul(h@, s@)  h# = Add(h@, p@)"
    result = compare(layers(gated, "p1 = Mul(h1, s1)", "", "Add(h1, p1)", "Add(h1, h1)"), renamed(layers(gated)), X)
    assert result.culprit is None and {"h1", "h2"} <= set(answer(result))
