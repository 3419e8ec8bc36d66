"""Sums that overflow only where a kernel keeps them in float16."""

import numpy as np
import onnx
import pytest

import opstep
from opstep.runtime.backends.base import Backend
from opstep.runtime.backends.host import NumpyBackend
from opstep.runtime.values.tensor import wrap
from tests.backends import webgpu_or_skip
from tests.programs import parse

F32 = np.float32


def model_of(body, dtype="float", **weights):
    model = parse(f"g ({dtype}[] x) => ({dtype}[] y) {{ {body} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def halves(*shape, axis=-1):
    """Ones, and in the second half of an axis minus ones."""
    array = np.ones(shape, F32)
    np.moveaxis(array, axis, 0)[shape[axis] // 2 :] = -1
    return array


# Each is the op, its weights, and an input whose running sum reaches about 100,000 though no element is over 300.
SUMS = {
    "mean": ("ReduceMean(x)", {}, np.full((10, 100), 100, F32)),
    "length": ("ReduceL2(x)", {}, np.full(10, 100, F32)),
    "global pool": ("GlobalAveragePool(x)", {}, np.full((1, 3, 40, 50), 50, F32)),
    "pool": ("AveragePool<kernel_shape = [20, 20]>(x)", {}, np.full((1, 1, 22, 22), 250, F32)),
    "layer norm": ("LayerNormalization(x, w)", {"w": np.ones(1000, F32)}, 10 * halves(2, 1000)),
    "instance norm": ("InstanceNormalization(x, w, w)", {"w": np.ones(2, F32)}, 10 * halves(1, 2, 10, 100)),
    "a sum that cancels": ("ReduceSum(x)", {}, 200 * halves(1000)),
    "a product that cancels": ("MatMul(x, w)", {"w": halves(1000, 3, axis=0)}, np.full((2, 1000), 200, F32)),
    "a transposed product": ("Gemm<transA = 1>(x, w)", {"w": halves(1000, 3, axis=0)}, np.full((1000, 2), 200, F32)),
    "a convolution": ("Conv(x, w)", {"w": halves(2, 112, 3, 3, axis=1)}, np.full((1, 112, 4, 4), 200, F32)),
}


@pytest.mark.parametrize("precision", [None, "float16"])
@pytest.mark.parametrize("case", SUMS)
def test_a_running_sum_beyond_float16_is_forecast(case, precision):
    op, weights, x = SUMS[case]
    model = model_of(f"[sum] y = {op}", **weights)
    (finding,) = opstep.diagnose(model, {"x": x}, precision=precision).findings
    assert (finding.severity, finding.kind, finding.op.name) == ("warning", "forecast", "sum")
    assert "running sum reaches 100" in finding.message
    assert opstep.diagnose(model, {"x": x / 2}, precision=precision).findings == []


def test_terms_that_cancel_as_they_come_are_no_large_sum():
    model = model_of("y = MatMul(x, w)", w=np.resize(F32([1, -1]), (1000, 1)))
    assert opstep.diagnose(model, {"x": np.full((2, 1000), 200, F32)}).findings == []


def test_an_op_that_is_kept_wide_gets_no_forecast():
    model, x = model_of("[sum] y = ReduceMean(x)"), np.full(1000, 100, F32)
    assert opstep.diagnose(model, {"x": x}, precision="float16", float32_ops=["sum"]).findings == []
    assert opstep.diagnose(model, {"x": x}, precision="bfloat16").findings == []


def test_many_large_sums_get_a_few_warnings_and_one_note():
    means = " ".join(f"m{n} = ReduceMean(x)" for n in range(20))
    model = model_of(f"{means} y = Max({', '.join(f'm{n}' for n in range(20))})")
    findings = opstep.diagnose(model, {"x": np.full(1000, 100, F32)}).findings
    assert [finding.severity for finding in findings] == ["warning"] * 3 + ["note"]
    assert len({op.name for finding in findings for op in finding.path}) == 20


class SumsInFloat16(Backend):
    """A device whose pool and norm add up in the type of their input."""

    name = "narrow"

    @np.errstate(all="ignore")
    def run(self, op, kernel, inputs, occurrence):
        x = inputs[0].numpy()
        if op.type == "GlobalAveragePool":
            y = x.reshape(*x.shape[:2], -1).cumsum(-1, dtype=x.dtype)[..., -1:, None] / x[0, 0].size
        elif op.type == "LpNormalization":
            y = x / np.sqrt((x * x).cumsum(-1, dtype=x.dtype)[..., -1:])
        else:
            return NumpyBackend().run(op, kernel, inputs, occurrence)
        return [wrap(y)], "", 0.0


@pytest.mark.parametrize("op", ["GlobalAveragePool", "LpNormalization"])
def test_a_kernel_that_overflows_where_the_true_result_fits_is_at_fault(op):
    model, x = model_of(f"n = Neg(x) [op] y = {op}(n)", "float16"), np.full((1, 2, 40, 40), 200, np.float16)
    (finding,) = opstep.diagnose(model, {"x": x}, backend=SumsInFloat16()).findings
    assert (finding.severity, finding.op.name) == ("fault", "op")
    assert 'The kernel of "narrow" is at fault' in finding.message and "not the model" in finding.message
    assert "sum reaches" in finding.message


def test_a_true_overflow_on_a_device_is_the_models():
    model = model_of("y = Mul(x, x)", "float16")
    (finding,) = opstep.diagnose(model, {"x": np.float16([300])}, backend=SumsInFloat16()).findings
    assert finding.kind == "overflow" and "kernel" not in finding.message


def test_the_pool_of_a_real_gpu_provider():
    model, x = model_of("[pool] y = GlobalAveragePool(x)", "float16"), np.full((1, 2, 112, 112), 9, np.float16)
    result = opstep.diagnose(model, {"x": x}, backend=webgpu_or_skip())
    assert result.culprit.name == "pool" and "not the model" in result.findings[0].message
