"""The ops whose meaning changed at opset 7. ONNX Runtime runs none of the old forms, so it is given the new ones."""

import numpy as np
import pytest

from opstep.runtime.errors import OpError
from tests.backends import BACKENDS
from tests.runtime.dialects.onnx.kernels.harness import assert_matches, one_op, run_onnxruntime, run_op
from tests.runtime.dialects.onnx.kernels.nn_cases import Draw

d = Draw(0)
X, CHANNELS, PLANE, MATRIX = d.uniform(0.5, 2, 2, 3, 3, 3), d.uniform(0.5, 2, 3), d.array(2, 3), d.array(3, 3)
STATISTICS = [CHANNELS, -CHANNELS, CHANNELS / 2, CHANNELS + 1]
BY_CHANNEL = CHANNELS[:, None, None]


def recurrent(op_type, gates):
    inputs = [d.array(4, 2, 3), d.array(1, gates * 5, 3), d.array(1, gates * 5, 5), None, np.int32([4, 2])]
    return op_type, inputs, {"hidden_size": 5, "output_sequence": 1}, inputs, {"hidden_size": 5}


CASES = [
    *((op, [X, CHANNELS], {"broadcast": 1, "axis": 1}, [X, BY_CHANNEL], {}) for op in ("Add", "Div", "Pow", "Less")),
    ("Sub", [X, PLANE], {"broadcast": 1, "axis": 0}, [X, PLANE[..., None, None]], {}),
    ("Mul", [X, CHANNELS], {"broadcast": 1}, [X, CHANNELS], {}),
    ("Xor", [X > 1, X < 1.5], {}, [X > 1, X < 1.5], {}),
    ("PRelu", [X - 1, CHANNELS], {}, [X - 1, BY_CHANNEL], {}),
    ("PRelu", [CHANNELS - 1, CHANNELS[:1]], {}, [CHANNELS - 1, CHANNELS[:1]], {}),
    ("Gemm", [PLANE, MATRIX, CHANNELS], {"broadcast": 1, "transB": 1}, [PLANE, MATRIX, CHANNELS], {"transB": 1}),
    ("BatchNormalization", [X, *STATISTICS], {"is_test": 1, "epsilon": 0.1}, [X, *STATISTICS], {"epsilon": 0.1}),
    ("BatchNormalization", [X, *STATISTICS], {}, [X, *STATISTICS[:2], X.mean((0, 2, 3)), X.var((0, 2, 3))], {}),
    ("Dropout", [X], {"is_test": 1}, [X], {}),
    (
        "Upsample",
        [X],
        {"height_scale": 2.0, "width_scale": 3.0, "mode": "bilinear"},
        [X],
        {"scales": [1.0, 1.0, 2.0, 3.0], "mode": "linear"},
    ),
    recurrent("RNN", 1),
    recurrent("GRU", 3),
    recurrent("LSTM", 4),
]


@pytest.mark.parametrize("backend", [*BACKENDS, "onnxruntime"], ids=str)
@pytest.mark.parametrize(("op_type", "inputs", "attrs", "new_inputs", "new_attrs"), CASES)
def test_an_old_op_gives_what_its_successor_does(op_type, inputs, attrs, new_inputs, new_attrs, backend):
    (expected,) = run_onnxruntime(*one_op(op_type, new_inputs, opset=7, **new_attrs))
    assert_matches(run_op(op_type, *inputs, opset=6, backend=backend, **attrs), expected)


def test_dropout_drops_unless_it_is_told_that_this_is_a_test():
    y, mask = run_op("Dropout", np.ones(4000, "f4"), opset=6, ratio=0.75, outputs=2)
    assert_matches(y, 4 * mask)
    assert 0.2 < mask.mean() < 0.3


@pytest.mark.parametrize(
    ("inputs", "attrs", "words"),
    [([X, CHANNELS], {}, "unless broadcast is set"), ([CHANNELS, X], {"broadcast": 1}, "shape of the first")],
)
def test_broadcasting_that_was_not_allowed_is_refused(inputs, attrs, words):
    with pytest.raises(OpError, match=words):
        run_op("Add", *inputs, opset=6, **attrs)
