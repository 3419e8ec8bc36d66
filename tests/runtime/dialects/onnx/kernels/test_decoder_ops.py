"""The fused ops that decoders are shipped with, against ONNX Runtime."""

import gc
import os

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

import opstep
from opstep.runtime.errors import OpError
from opstep.runtime.ops.failures import IndexOutOfRange, SizeMismatch
from opstep.runtime.primitives import derived
from tests.backends import BACKENDS, Recording
from tests.runtime.dialects.onnx.kernels.harness import OLD_RUNTIME, assert_matches, one_op, run_onnxruntime, run_op
from tests.runtime.dialects.onnx.kernels.nn_cases import Draw

CONTRIB = {"domain": "com.microsoft"}
EXAMPLES = int(os.environ.get("OPSTEP_TEST_EXAMPLES", 25))
RECENT_ORACLE = pytest.mark.skipif(OLD_RUNTIME, reason="this ONNX Runtime lacks forms of the op")
OP_TYPES = [
    "RotaryEmbedding",
    "MultiHeadAttention",
    pytest.param("GroupQueryAttention", marks=RECENT_ORACLE),
    pytest.param("GatherBlockQuantized", marks=RECENT_ORACLE),
]


def rotary_table(rows, columns):
    angles = np.arange(rows)[:, None] * 0.7 ** np.arange(columns)
    return np.cos(angles).astype("f4"), np.sin(angles).astype("f4")


def rotary_embedding(d):
    batch, heads, length, width = d.int(1, 2), d.int(1, 3), d.int(1, 4), d.of(4, 8)
    turned = d.of(width, width // 2)
    x = d.of(d.array(batch, length, heads * width), d.array(batch, heads, length, width))
    positions = d.of(np.array([d.int(0, 5)]), d.rng.integers(0, 12, (batch, length)))
    attrs = {"interleaved": d.of(None, 1), "scale": d.of(None, 2.0)}
    if turned < width or d.int(0, 1):
        attrs |= {"num_heads": heads, "rotary_embedding_dim": turned}
    return [x, positions, *rotary_table(12, turned // 2)], attrs


def group_query_attention(d):
    kv_heads, width, phase = d.int(1, 2), d.of(16, 32), d.of("prompt", "prompt", "token", "token", "chunk")
    heads, batch = kv_heads * d.int(1, 3), 1 if phase == "chunk" else d.int(1, 3)
    length, held = 1 if phase == "token" else d.int(2, 5), 0 if phase == "prompt" else d.int(1, 6)
    total = held + length
    counts = [total, *(d.int(1, total) for _ in range(batch - 1))]
    room = d.of(held, held, total + 3)  # A cache either grows, or has its full size from the start.
    past = [d.array(batch, kv_heads, room, width) for _ in range(2)]
    q, k, v = (d.array(batch, length, count * width) for count in (heads, kv_heads, kv_heads))
    rotary = d.int(0, 1)
    positions = d.maybe(d.rng.integers(0, 9, (batch, length))) if rotary else None
    inputs = [
        *d.of([q, k, v], [np.concatenate([q, k, v], -1), None, None]),
        *(past if room or d.int(0, 1) else [None, None]),
        np.int32(counts) - 1,
        np.int32(total),
        *(rotary_table(16, d.of(8, width // 2)) if rotary else [None, None]),
        positions,
        d.of(None, None, d.array(d.of(1, batch), d.of(1, heads), length, total)),
        d.of(None, None, d.array(heads)),
    ]
    causal = d.of(None, None, None, 0)
    # What a window gives a query in the padding is unspecified, and ONNX Runtime's two CPU kernels disagree on it.
    window = d.maybe(3) if causal is None and min(counts) >= length else None
    attrs = {"num_heads": heads, "kv_num_heads": kv_heads, "do_rotary": rotary, "rotary_interleaved": d.int(0, 1)}
    attrs |= {"scale": d.maybe(0.3), "softcap": d.of(None, None, 1.5), "smooth_softmax": d.of(None, None, 1)}
    return inputs, attrs | {"causal": causal, "local_window_size": window, "outputs": 3}


def multi_head_attention(d):
    batch, heads, width, length = d.int(1, 2), d.int(1, 3), d.of(4, 8), d.int(1, 4)
    form = d.of("self", "cached", "cross", "cached cross")
    new, held = length if "cross" not in form else d.int(1, 5), d.int(0, 4) if form == "cached" else 0
    wide, total = width if "cached" in form else d.of(width, 6), held + new
    key, value = d.array(batch, new, heads * width), d.array(batch, new, heads * wide)
    if form == "cached cross":
        key, value = d.array(batch, heads, new, width), d.array(batch, heads, new, wide)
    mask = d.of(None, *(d.rng.integers(0, 2, shape, "i4") for shape in [(batch, total), (batch, length, total)]))
    if mask is not None:
        mask[..., 0] = 1  # In a row without a key, the scores keep only the few digits that -10000 leaves them.
    inputs = [
        *(d.array(batch, length, heads * width), key, value),
        d.maybe(d.array(heads * (2 * width + wide))),
        d.of(mask, mask, np.int32(d.ints(batch, 1, total))),
        d.maybe(d.array(d.of(1, batch), d.of(1, heads), length, total)),
        *(d.array(batch, heads, held, width) if form == "cached" else None for _ in range(2)),
    ]
    attrs = {"num_heads": heads, "scale": d.maybe(0.3), "mask_filter_value": d.of(None, None, -2.0)}
    return inputs, attrs | {"unidirectional": d.int(0, 1), "outputs": 3 if form == "cached" else 1}


def gather_block_quantized(d):
    dtype = np.dtype(d.of("uint8", "uint8", ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float8_e4m3fn))
    packed, rank = dtype == np.uint8, d.int(2, 3)
    bits = d.of(2, 4, 8) if packed else 4
    gathered, quantized = (0, rank - 1) if packed else d.ints(2, 0, rank - 1)
    shape = [d.of(16, 48, 64) if axis == quantized else d.int(1, 5) for axis in range(rank)]
    blocks = [-(-n // 32) if axis == quantized else n for axis, n in enumerate(shape)]

    def stored(sizes):
        if packed:
            return d.array(*sizes[:-1], -(-sizes[-1] * bits // 8), dtype="uint8")
        return (d.rng.integers(0, 16, sizes) - (0 if dtype == ml_dtypes.uint4 else 8)).astype(dtype)

    indices = d.rng.integers(-shape[gathered] - 1, shape[gathered] + 1, d.of([3], [2, 2], []))
    zeros = None if "float" in dtype.name else d.maybe(stored(blocks))
    attrs = {"gather_axis": gathered, "quantize_axis": quantized - d.of(0, rank), "block_size": 32, "bits": bits}
    return [stored(shape), indices, d.uniform(0.1, 1, *blocks), zeros], attrs


GENERATORS = {
    "RotaryEmbedding": rotary_embedding,
    "GroupQueryAttention": group_query_attention,
    "MultiHeadAttention": multi_head_attention,
    "GatherBlockQuantized": gather_block_quantized,
}


def with_weights(model, feed, names):
    """ONNX Runtime takes no arrays of 4 bits, so these become part of the model."""
    model.graph.initializer.extend(numpy_helper.from_array(feed[name], name) for name in names)
    kept = [given for given in model.graph.input if given.name not in names]
    model.graph.ClearField("input")
    model.graph.input.extend(kept)
    return model, {name: x for name, x in feed.items() if name not in names}


def example(op_type, seed, dtype="float32"):
    inputs, attrs = GENERATORS[op_type](Draw(seed))
    inputs = [x.astype("f2").astype(dtype) if x is not None and x.dtype == "f4" else x for x in inputs]
    model, feed = one_op(op_type, inputs, **attrs, **CONTRIB)
    return with_weights(model, feed, [name for name, x in feed.items() if x.dtype.type.__module__ == "ml_dtypes"])


@pytest.mark.parametrize("op_type", OP_TYPES)
def test_matches_onnxruntime_without_falling_back(op_type):
    for seed in range(EXAMPLES):
        model, feed = example(op_type, seed)
        expected = run_onnxruntime(model, feed)
        for backend in BACKENDS:
            recording = Recording(backend)
            got = list(opstep.run(model, feed, backend=recording).values())
            assert_matches(got, expected, context=f"{backend}, seed {seed}")
            assert not recording.fallbacks or model.graph.initializer  # Torch has no dtypes of 4 bits, nor float8.


@pytest.mark.parametrize("op_type", OP_TYPES)
@pytest.mark.parametrize("backend", BACKENDS, ids=str)
def test_float16_is_the_float32_result_rounded(op_type, backend):
    for seed in range(3):
        expected = [y.astype("f2") for y in run_onnxruntime(*example(op_type, seed))]
        assert_matches(list(opstep.run(*example(op_type, seed, "float16"), backend=backend).values()), expected)


def one_token(past, seqlen, total, *more, **attrs):
    x = Draw(0).array(1, 1, 16)
    inputs = [x, x, x, past, past, np.int32([seqlen]), np.int32(total), *more]
    return one_op(
        "GroupQueryAttention", inputs, **{"num_heads": 1, "kv_num_heads": 1, "outputs": 3, **attrs}, **CONTRIB
    )


def test_what_lies_past_the_end_of_a_cache_is_not_read():
    past = Draw(1).array(1, 1, 8, 16)
    expected = opstep.run(*one_token(past, 3, 4))["y0"]
    past[:, :, 3:] = np.nan
    assert_matches(opstep.run(*one_token(past, 3, 4))["y0"], expected, 0)


@RECENT_ORACLE
def test_a_layer_may_read_a_cache_without_adding_to_it():
    d = Draw(0)
    none, past = d.array(1, 0, 16), d.array(1, 1, 5, 16)
    for length in (1, 2, 5):
        inputs = [d.array(1, length, 32), none, none, past, past + 1, np.int32([4]), np.int32(5), *rotary_table(9, 8)]
        case = one_op("GroupQueryAttention", inputs, num_heads=2, kv_num_heads=1, do_rotary=1, outputs=3, **CONTRIB)
        assert_matches(list(opstep.run(*case).values()), run_onnxruntime(*case))


def test_a_form_without_a_kernel_goes_to_onnxruntime():
    model, feed = one_token(Draw(1).array(1, 1, 3, 16), 3, 4, qk_output=2, outputs=4)
    recording = Recording("numpy")
    assert_matches(list(opstep.run(model, feed, backend=recording).values()), run_onnxruntime(model, feed))
    assert "ONNX Runtime" in recording.fallbacks[0][1]


def test_packed_operands_give_what_separate_ones_do():
    parts = Draw(0).array(2, 5, 3, 3, 4)
    q, k, v = (parts[:, :, :, part].reshape(2, 5, 12) for part in range(3))
    (expected,) = run_onnxruntime(*one_op("MultiHeadAttention", [q, k, v], num_heads=3, **CONTRIB))
    for inputs in ([parts], [q, parts[:, :, :, 1:]]):
        assert_matches(run_op("MultiHeadAttention", *inputs, num_heads=3, **CONTRIB), expected)


@pytest.mark.parametrize(
    ("case", "failure", "words"),
    [
        (one_token(np.ones((1, 1, 2, 16), "f4"), 3, 4), SizeMismatch, "counts 3 past tokens, but past_key holds 2"),
        (one_token(np.ones((1, 1, 3, 16), "f4"), 4, 4), ValueError, "seqlens_k must be from 0 to 3"),
        (
            one_token(np.ones((1, 1, 3, 16), "f4"), 3, 4, *rotary_table(3, 8), do_rotary=1),
            SizeMismatch,
            "4 positions do not fit in a rotary table of 3 rows",
        ),
        (
            one_op("RotaryEmbedding", [np.ones((1, 2, 8), "f4"), [[2, 3]], *rotary_table(3, 4)], **CONTRIB),
            IndexOutOfRange,
            r"position 3 at \[0, 1\] is out of range",
        ),
    ],
)
def test_lengths_and_positions_that_do_not_fit_are_refused(case, failure, words):
    with pytest.raises(OpError, match=words) as raised:
        opstep.run(*case)
    assert isinstance(raised.value.__cause__, failure)


def four_bit_layer(dtype):
    d = Draw(0)
    inputs = [d.array(1, 64, dtype=dtype), d.array(8, 2, 16, dtype="uint8"), d.uniform(0.1, 1, 8, 2, dtype=dtype)]
    return with_weights(*one_op("MatMulNBits", inputs, K=64, N=8, block_size=32, **CONTRIB), ["x1", "x2"])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("backend", ["numpy", "torch:cpu"])
def test_unpacked_weights_are_kept_from_their_second_use_until_the_program_goes(dtype, backend):
    gc.collect()
    before, (model, feed) = derived.kept_bytes(), four_bit_layer(dtype)
    program = opstep.load(model)
    first = opstep.run(program, feed, backend=backend)["y0"]
    assert derived.kept_bytes() == before
    for _ in range(2):
        assert opstep.run(program, feed, backend=backend)["y0"].tobytes() == first.tobytes()
        assert derived.kept_bytes() == before + 64 * 8 * 4
    session = opstep.debug(program, feed, backend=backend)
    session.set("x2", 2 * np.asarray(session.scope["x2"]))
    session.cont()
    assert_matches(session.outputs["y0"], 2 * first, 0)
    del program, session
    gc.collect()
    assert derived.kept_bytes() == before


def test_unpacked_weights_are_not_kept_when_memory_is_short(monkeypatch):
    monkeypatch.setattr(derived, "free_bytes", lambda like: 1000)
    before, (model, feed) = derived.kept_bytes(), four_bit_layer("float32")
    program = opstep.load(model)
    for _ in range(3):
        assert_matches(opstep.run(program, feed)["y0"], run_onnxruntime(model, feed)[0])
    assert derived.kept_bytes() <= before
