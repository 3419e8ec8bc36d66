import numpy as np
import pytest

import opstep
from tests.backends import BACKENDS

IMAGE = np.arange(2 * 5 * 2 * 3, dtype=np.float32).reshape(2, 5, 2, 3)


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
@pytest.mark.parametrize(("fed", "fetched"), [("NHWC", "NC4HW4"), ("NC4HW4", "NHWC"), ("NC4HW4", "NCHW")])
def test_callers_give_and_get_nchw(fed, fetched, backend):
    b = opstep.Builder()
    x = b.feed("x", "float32", [None, 5, 2, 3], layout=fed)
    left, _ = b.split(x, sections=[3, -1], axis=1, name="parts")
    b.fetch(left * left, "y", layout=fetched)
    b.fetch(x, "copy", layout=fetched)
    program = opstep.append_backward(b.build(), "y", "x")
    s = opstep.debug(program, {"x": IMAGE}, backend=backend)
    s.cont()
    layouts = {name: s.scope[name].layout for name in ("x", "parts:0", "y", "copy", "x@GRAD")}
    assert layouts == {"x": fed, "parts:0": "NCHW", "y": fetched, "copy": fetched, "x@GRAD": "NCHW"}
    np.testing.assert_array_equal(s.outputs["y"], IMAGE[:, :3] ** 2)
    np.testing.assert_array_equal(s.outputs["copy"], IMAGE)
    np.testing.assert_array_equal(s.outputs["x@GRAD"], 2 * IMAGE * (np.arange(5) < 3)[:, None, None])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b, x: b.feed("y", "float32", [1, 2, 3, 4], layout="HWC"), 'one of "NCHW", "NHWC", "NC4HW4"'),
        (lambda b, x: b.feed("y", "float32", [2, 3], layout="NHWC"), "needs rank 4"),
        (lambda b, x: b.fetch(b.op("Flatten", x), layout="NC4HW4"), "needs rank 4"),
        (lambda b, x: b.fetch(x, layout="NHWC"), "give it another name"),
    ],
)
def test_mistakes(mistake, message):
    b = opstep.Builder()
    with pytest.raises(opstep.Error, match=message):
        mistake(b, b.feed("x", "float32", [1, 2, 3, 4]))
