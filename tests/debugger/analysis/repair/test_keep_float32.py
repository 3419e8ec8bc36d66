"""`keep_float32`, on small models."""

import json

import numpy as np
import pytest

import opstep
from opstep.analysis.progress import Progress
from tests.programs import parse

NORM = "[square] s = Mul(x, x) [mean] m = ReduceMean(s) [root] r = Sqrt(m) [divide] y = Div(x, r)"


def model_of(body, rest=""):
    return parse(f"g (float[n] x) => (float[n] y) <float shift = {{4000}}> {{ {body} }} {rest}")


def test_nothing_is_kept_where_float16_will_do():
    kept = opstep.keep_float32(model_of(NORM), [np.float32([1, 2])])
    assert kept.ops == [] and kept.ok and 0 < kept.error < 1e-3


@pytest.mark.parametrize(
    ("body", "x", "options", "ops"),
    [
        (NORM, [300, 2], {}, ["square", "mean"]),
        (NORM, [400, 500], {}, ["square", "mean", "root"]),
        (NORM, [1e5, 2], {}, ["feed:x", "square", "mean", "root", "divide"]),
        (NORM, [1.1, 2.37], {"tolerance": 0}, ["feed:x", "square", "mean", "root", "divide"]),
        ("[a] t = Tanh(x) [up] u = Add(t, shift) [down] d = Sub(u, shift) [b] y = Neg(d)", [1, 2], {}, ["up", "down"]),
        (
            "[a] t = Tanh(x) [up] u = Add(t, shift) [down] d = Sub(u, shift) [b] y = Neg(d)",
            [1, 2],
            {"precision": "bfloat16", "backend": "torch:cpu"},
            ["up", "down"],
        ),
    ],
)
def test_it_finds_the_ops_that_overflow_or_lose_digits(body, x, options, ops):
    kept = opstep.keep_float32(model_of(body), [np.float32(x)], **options)
    assert kept.ops == ops and kept.ok
    assert [finding.op.name for finding in kept.findings] == ops
    assert json.loads(json.dumps(kept.to_dict()))["ops"] == ops


def test_an_op_inside_a_function_is_named_by_its_call():
    function = f'<domain: "local", opset_import: ["": 21]> Norm (x) => (y) {{ {NORM} }}'
    kept = opstep.keep_float32(model_of("[flip] n = Neg(x) [norm] y = local.Norm(n)", function), [np.float32([300, 2])])
    assert kept.ops == ["norm"] and kept.ok


def test_it_says_when_the_file_lacks_the_names():
    kept = opstep.keep_float32(model_of("s = Mul(x, x) y = Sqrt(s)"), [np.float32([300, 2])])
    assert kept.ok and "name the nodes" in kept.findings[0].message


def test_an_interrupt_gives_the_best_set_so_far(monkeypatch):
    def advance(self, detail="", count=1):
        if "kept so far" in detail:
            raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "advance", advance)
    kept = opstep.keep_float32(model_of(NORM), [np.float32([400, 500])])
    assert kept.interrupted and kept.ok and kept.ops == ["square", "mean", "root"]
    assert repr(kept).startswith("Interrupted")


def test_bad_arguments():
    for options, message in [({"tolerance": -1}, "from 0 up"), ({"precision": "float64"}, "bfloat16")]:
        with pytest.raises(opstep.Error, match=message):
            opstep.keep_float32(model_of(NORM), [np.float32([1])], **options)
    with pytest.raises(opstep.Error, match="even in float32"):
        opstep.keep_float32(model_of("y = Transpose<perm = [1, 0]>(x)"), [np.float32([1])])
