"""Our kernels for ONNX Runtime's fused ops, against its own."""

import numpy as np
import pytest

import opstep
from tests.backends import BACKENDS, Recording
from tests.runtime.dialects.onnx.kernels.harness import OLD_RUNTIME, assert_matches, one_op, run_onnxruntime, run_op
from tests.runtime.dialects.onnx.kernels.nn_cases import Draw


def fused_matmul(d):
    attrs = {name: d.int(0, 1) for name in ("transA", "transB", "transBatchA", "transBatchB")}
    factors = []
    for side, shape in ("A", [4, 5]), ("B", [5, 6]):
        rows, columns = shape[::-1] if attrs[f"trans{side}"] else shape
        factors.append(d.array(*([rows, 2, 3] if attrs[f"transBatch{side}"] else [2, 3, rows]), columns))
    return factors, attrs | {"alpha": d.of(None, 0.125)}


def matmul_nbits(d):
    widths = (4, 8) if OLD_RUNTIME else (2, 4, 8)
    bits, block, k, n = d.of(*widths), d.of(16, 32), d.of(32, 40, 96), d.int(1, 9)
    blocks = -(-k // block)
    packed = d.array(n, blocks, block * bits // 8, dtype="uint8")
    zeros = d.of(None, d.array(n, -(-blocks * bits // 8), dtype="uint8"), *[d.uniform(0, 15, n, blocks)] * (bits == 4))
    # With g_idx, ONNX Runtime gives one answer for packed zero points and another for the same ones as floats.
    ordered = bits == 4 and not k % block and (zeros is None or zeros.dtype.kind == "f")
    groups = d.maybe(np.array(d.ints(k, 0, blocks - 1), "int32")) if ordered else None
    scales = d.uniform(0.1, 1, n, blocks) / 2**bits
    inputs = [d.array(2, d.int(1, 3), k), packed, scales, zeros, groups, d.maybe(d.array(n))]
    return inputs, {"K": k, "N": n, "bits": bits, "block_size": block}


def skip_norm(d, vectors):
    dtype = d.of("float32", "float16")
    x, skip = d.array(2, 3, 8, dtype=dtype), d.array(*d.of([2], [1], []), 3, 8, dtype=dtype)
    optional = [d.maybe(d.array(8, dtype=dtype)) for _ in range(vectors)]
    return [x, skip, d.array(8, dtype=dtype), *optional], {"epsilon": d.of(None, 0.01), "outputs": 4}


def old_norm(d, outputs):
    axis = d.of(-1, 1)
    inputs = [d.array(2, 3, 8), d.array(*(2, 3, 8)[axis:])]
    return inputs, {"axis": axis, "epsilon": d.of(None, 0.01), "domain": "", "outputs": outputs}


GENERATORS = {
    "FusedMatMul": fused_matmul,
    "MatMulNBits": matmul_nbits,
    "Gelu": lambda d: ([3 * d.array(2, 3, 8)], {}),
    "BiasGelu": lambda d: ([3 * d.array(2, 3, 8), d.array(8)], {}),
    "FastGelu": lambda d: ([3 * d.array(2, 3, 8), d.maybe(d.array(8))], {}),
    "QuickGelu": lambda d: ([3 * d.array(2, 3, 8)], {"alpha": d.of(None, 1.0)}),
    "SkipLayerNormalization": lambda d: skip_norm(d, 2),
    "SkipSimplifiedLayerNormalization": lambda d: skip_norm(d, 1),
    "SimplifiedLayerNormalization": lambda d: old_norm(d, 2),
    "LayerNormalization": lambda d: old_norm(d, 3),
}


@pytest.mark.parametrize("op_type", GENERATORS)
def test_matches_onnxruntime_without_falling_back(op_type):
    for seed in range(30):
        inputs, options = GENERATORS[op_type](Draw(seed))
        model, feed = one_op(op_type, inputs, opset=13, **{"domain": "com.microsoft", **options})
        expected = run_onnxruntime(model, feed)
        for backend in BACKENDS:
            recording = Recording(backend)
            got = list(opstep.run(model, feed, backend=recording).values())
            for ours, theirs in zip(got, expected, strict=True):
                if theirs is not None or not OLD_RUNTIME:  # It leaves a skip norm's statistics unwritten.
                    assert_matches(ours, theirs, context=f"{backend}, seed {seed}, {options}")
            assert not recording.fallbacks


@pytest.mark.parametrize("op_type", ["FusedMatMul", "MatMulNBits", "Gelu", "BiasGelu", "FastGelu", "QuickGelu"])
@pytest.mark.parametrize("backend", BACKENDS, ids=str)
def test_float16_is_the_float32_result_rounded(op_type, backend):
    def as_dtype(arrays, dtype):
        return [x.astype(dtype) if x is not None and x.dtype.kind == "f" else x for x in arrays]

    inputs, options = GENERATORS[op_type](Draw(1))
    inputs, options = as_dtype(inputs, "float16"), {"domain": "com.microsoft", **options}
    (expected,) = run_onnxruntime(*one_op(op_type, as_dtype(inputs, "float32"), **options))
    assert_matches(run_op(op_type, *inputs, backend=backend, **options), expected.astype("float16"))
