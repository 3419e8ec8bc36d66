"""ONNX's own test cases for single ops, run through `opstep.run`."""

import sys
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import opstep
from opstep.runtime.values.dtypes import FLOATS, onnx_dtype
from tests.backends import BACKENDS, Recording

ONNX = tuple(map(int, onnx.__version__.split(".")[:2]))

with warnings.catch_warnings(), np.errstate(all="ignore"):
    warnings.simplefilter("ignore")
    EVERY_CASE = collect_testcases(None)

CASES = [case for case in EVERY_CASE if not any(node.domain for node in case.model.graph.node)]
OTHER_DOMAINS = [case for case in EVERY_CASE if any(node.domain for node in case.model.graph.node)]


FNUZ = "FLOAT8E4M3FNUZ", "FLOAT8E5M2FNUZ"
CORRECTED_LATER = {
    *(f"test_qlinearmatmul_{rank}D_int8_{scale}" for rank in (2, 3) for scale in ("float16", "float32")),
    *(f"test_resize_downsample_scales_{mode}_align_corners" for mode in ("linear", "cubic")),
    "test_maxunpool_export_with_output_shape",
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    *(f"test_cast_{source}_to_{target}" for source in ("FLOAT", "FLOAT16") for target in ("INT4", "UINT4", *FNUZ)),
    *(f"test_castlike_FLOAT_to_{target}{form}" for target in FNUZ for form in ("", "_expanded")),
}
"""onnx 1.24 has other outputs or a later opset for these than onnx 1.17 or 1.23 has, and opstep passes them there."""


def excluded(case):
    if ONNX < (1, 24) and case.name in CORRECTED_LATER:
        return True
    # Before opset 29, LogSoftmax is defined as Log of a sum that rounds to 1, which loses the digits asked for.
    return (
        case.name.startswith("test_logsoftmax")
        and "small_log_probability" in case.name
        and "expanded" in case.name
        and case.model.opset_import[0].version < 29
    )


def causal_attention(q, k, v):
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    weights = np.tril(np.exp(scores))
    return weights / weights.sum(-1, keepdims=True) @ v


def inverse_dft(x, axis=1):
    y = np.fft.ifft(x[..., 0] + 1j * x[..., 1], axis=int(axis))
    return np.stack([y.real, y.imag], -1)


ROUNDED_TOO_EARLY = {
    # The stored output rounds to float16 twice inside Softmax, after Exp and after the sum. With Softmax rounded once,
    # 2 of 192 elements are 2 ulps from it, 1.04 and 1.23 times the tolerance, and both are nearer to float64 than it
    # is. ONNX Runtime misses one of the two in the first case, and passes the expansion.
    "test_attention_4d_causal_fp16_expanded": causal_attention,
    "test_attention_4d_causal_fp16": causal_attention,
    # In 10 of 200 elements the answer is 0 and 1e-7 is allowed, but 1.9e-7 is stored: the noise of NumPy's float32 FFT.
    # So only that FFT passes. Torch's gives 0, float64 gives 7e-16, and ONNX Runtime misses 20 elements.
    "test_dft_inverse": inverse_dft,
    "test_dft_inverse_opset19": inverse_dft,
}
"""Cases where a better answer can miss the stored one. It must then match float64, within the case's own tolerance."""


def is_random(case):
    return case.name.startswith(("test_bernoulli", "test_training_dropout")) and "zero_ratio" not in case.name


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def as_declared(values, declarations):
    """onnx 1.17 keeps bfloat16, float8 and 4-bit numbers in plain integers."""
    for value, declared in zip(map(plain, values), declarations, strict=True):
        code = declared.type.tensor_type.elem_type
        if isinstance(value, np.ndarray) and code >= onnx.TensorProto.BFLOAT16 and value.dtype.kind in "iu":
            dtype = onnx_dtype(code)
            value = value.view(dtype) if dtype in FLOATS else value.view(value.dtype.char).astype(dtype)
        yield value


def check(case, got, expected):
    if expected is None:
        assert got is None
    elif isinstance(expected, list):
        for pair in zip(got, expected, strict=True):
            check(case, *pair)
    else:
        expected = expected.astype(object) if expected.dtype.kind == "U" else expected
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if is_random(case):
            return  # test_generators.py checks the distributions, on samples that are large enough.
        if got.dtype in FLOATS:
            # ONNX's own runner allows bfloat16 two units in the last place.
            rtol = max(case.rtol, 2**-6) if got.dtype.name == "bfloat16" else case.rtol
            np.testing.assert_allclose(got.astype(np.float64), expected.astype(np.float64), rtol=rtol, atol=case.atol)
        else:
            np.testing.assert_array_equal(got, expected)


def run_case(case, backend):
    """Whether the stored outputs were matched, rather than those of `ROUNDED_TOO_EARLY`."""
    ((inputs, outputs),) = case.data_sets
    graph = case.model.graph
    feed = dict(zip([value.name for value in graph.input], as_declared(inputs, graph.input), strict=True))
    results = opstep.run(case.model, feed, backend=backend)
    got = [results[value.name] for value in graph.output]
    try:
        check(case, got, list(as_declared(outputs, graph.output)))
    except AssertionError:
        if case.name not in ROUNDED_TOO_EARLY:
            raise
        exact = ROUNDED_TOO_EARLY[case.name](*[x.astype(np.float64) for x in feed.values()])
        check(case, got, [exact.astype(outputs[0].dtype)])
        return False
    return True


def stored(name):
    if ONNX < (1, 24):
        pytest.skip("the claim is about the outputs that onnx 1.24 stores")
    return next(case.data_sets[0] for case in CASES if case.name == name)


def test_the_cases_that_were_corrected_still_exist():
    assert {case.name for case in CASES} >= CORRECTED_LATER


def test_the_stored_attention_is_a_softmax_that_rounds_inside():
    (q, k, v), (expected,) = stored("test_attention_4d_causal_fp16")
    scale = np.float16(q.shape[-1] ** -0.25)
    scores = np.where(np.tri(4, 6, dtype=bool), (q * scale) @ (k * scale).mT, -np.inf)

    def attention(inside):
        powers = np.exp((scores - scores.max(-1, keepdims=True)).astype(np.float64)).astype(inside)
        return (powers / powers.sum(-1, keepdims=True)).astype(np.float16) @ v

    np.testing.assert_array_equal(attention(np.float16), expected)
    assert not np.allclose(attention(np.float64).astype(np.float64), expected, rtol=1e-3, atol=1e-7)


def test_the_exact_inverse_dft_misses_the_stored_one():
    (x, _), (expected,) = stored("test_dft_inverse")
    assert not np.allclose(inverse_dft(x.astype(np.float64)), expected, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
def test_every_default_domain_case_passes(backend, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    cases = [case for case in CASES if not excluded(case)]
    assert len(cases) > (2100 if ONNX >= (1, 24) else 1250) and len(CASES) - len(cases) <= (
        18 if ONNX >= (1, 24) else len(CORRECTED_LATER)
    )
    failures, matched, on_host = [], 0, 0
    for case in cases:
        recording = Recording(backend)
        try:
            matched += run_case(case, recording)
        except (AssertionError, opstep.Error) as error:
            failures.append(f"{case.name}: {' '.join(str(error).split())[:300]}")
        on_host += bool(recording.fallbacks)
    with capsys.disabled():
        print(
            f"\n{backend}: of {len(CASES):,} node cases, {matched:,} pass, {len(CASES) - len(cases)} are excluded and "
            f"{len(cases) - matched - len(failures)} match float64 instead. {on_host} ran an op on the host."
        )
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("case", OTHER_DOMAINS, ids=lambda case: case.name)
def test_a_case_of_another_domain_passes_unless_it_trains(case):
    if case.model.graph.node[0].domain == "ai.onnx.preview.training":
        with pytest.raises(opstep.Error, match="opstep has no kernel"):
            run_case(case, "numpy")
    else:
        assert run_case(case, "numpy")
