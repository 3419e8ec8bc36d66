"""ONNX Runtime's fused attention, and the rotary embedding that goes with it.

Inside this module, queries, keys and values have the axes [batch, head, position, feature].
"""

import math

import numpy as np

from opstep.runtime.dialects.onnx.kernels.contrib import contrib
from opstep.runtime.ir.program import Op
from opstep.runtime.ops.declarations import InputAxis, Semantics, same_axis
from opstep.runtime.ops.failures import IndexOutOfRange, Size, SizeMismatch, differing, not_broadcasting
from opstep.runtime.ops.operands import Operands
from opstep.runtime.primitives.activations import softmax
from opstep.runtime.primitives.arrays import arange, beside, check_fits, full, namespace, scalar
from opstep.runtime.primitives.indexing import take
from opstep.runtime.primitives.products import product
from opstep.runtime.values.device import Array, HostArray
from opstep.runtime.values.tensor import format_shape


def _split_heads(x: Array, heads: int, name: str) -> Array:
    if x.ndim != 3:
        raise ValueError(f"{name} must have rank 3, got rank {x.ndim}")
    if heads < 1 or x.shape[2] % heads:
        raise SizeMismatch(f"the {x.shape[2]} features of {name} do not split into {heads} heads", [Size(x.shape, 2)])
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def _join_heads(x: Array) -> Array:
    batch, heads, length, width = x.shape
    return x.swapaxes(1, 2).reshape(batch, length, heads * width)


def _expect(name: str, x: Array, *shape: int) -> None:
    if tuple(x.shape) != shape:
        message = f"{name} must have the shape {format_shape(shape)}, got {format_shape(x.shape)}"
        raise SizeMismatch(message, differing(x.shape, shape))


def _check_bias(bias: Array, *shape: int) -> None:
    if bias.ndim != 4 or tuple(bias.shape[2:]) != shape[2:] or not_broadcasting(bias.shape, shape):
        message = f"attention_bias must have the shape {format_shape(shape)}, or 1 for the batch or the heads"
        raise SizeMismatch(message, not_broadcasting(bias.shape, shape))


def _batch_and_positions(operands: Operands, axis: int) -> InputAxis | None:
    return same_axis(operands, axis) if axis < 2 else None


def _rotated(x: Array, positions: HostArray, cos: Array, sin: Array, interleaved: int) -> Array:
    """Turn pairs of features by the angles of `positions`, which is [batch, position]. Later features stay."""
    xp, half = namespace(x), cos.shape[-1]
    if cos.ndim != 2 or 2 * half > x.shape[3]:
        message = f"cos_cache must be a matrix with at most {x.shape[3] // 2} columns, half the size of a head"
        raise SizeMismatch(message, [Size(cos.shape, cos.ndim - 1)])
    _expect("sin_cache", sin, *cos.shape)
    rows = beside(x, positions.astype(np.int64).reshape(-1))
    cos, sin = (take(table, rows, 0).reshape(len(positions), 1, x.shape[2], half) for table in (cos, sin))
    if interleaved:
        first, second = x[..., 0 : 2 * half : 2], x[..., 1 : 2 * half : 2]
    else:
        first, second = x[..., :half], x[..., half : 2 * half]
    pairs = xp.stack([first * cos - second * sin, second * cos + first * sin], axis=-1 if interleaved else -2)
    turned = pairs.reshape(*x.shape[:3], 2 * half)
    return turned if 2 * half == x.shape[3] else xp.concat([turned, x[..., 2 * half :]], axis=-1)


def _check_positions(positions: HostArray, table: Array) -> None:
    outside = (positions < 0) | (positions >= len(table))
    if outside.any():
        where = tuple(np.argwhere(outside)[0].tolist())
        index = int(positions[where])
        message = f"position {index} at {list(where)} is out of range for a rotary table of {len(table)} rows"
        raise IndexOutOfRange(message, where, positions.shape, index, len(table), 0)


def _check_length(length: int, table: Array) -> None:
    if length > len(table):
        message = f"{length} positions do not fit in a rotary table of {len(table)} rows"
        raise SizeMismatch(message, [Size(table.shape, 0)])


@contrib(
    "RotaryEmbedding",
    Semantics(roles={"indices": 1, "table": 2}, indexes=True, source_axis=same_axis),
    host_inputs=("position_ids",),
    covers=lambda op: not op.attrs.get("is_packed_batching"),
)
def rotary_embedding(
    x: Array,
    position_ids: HostArray,
    cos: Array,
    sin: Array,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Array:
    # ONNX Runtime reads `scale`, and never uses it.
    if cos.ndim != 2 or not cos.shape[1] or x.ndim not in (3, 4):
        raise ValueError("the input must have rank 3 or 4, and cos_cache must be a matrix")
    heads = x if x.ndim == 4 else _split_heads(x, num_heads or x.shape[2] // (2 * cos.shape[1]), "the input")
    batch, _, length, width = heads.shape
    turned = rotary_embedding_dim or width
    if 2 * cos.shape[1] not in (turned, width):
        raise SizeMismatch(f"cos_cache must have {turned // 2} columns, got {cos.shape[1]}", [Size(cos.shape, 1)])
    _check_positions(position_ids, cos)
    if position_ids.ndim < 2:  # One number, from which every sequence counts.
        start = int(scalar(position_ids, "position_ids"))
        _check_length(start + length, cos)
        position_ids = start + np.arange(length)[None]
    else:
        _expect("position_ids", position_ids, batch, length)
    y = _rotated(heads, position_ids, cos[:, : turned // 2], sin[:, : turned // 2], interleaved)
    return y if x.ndim == 4 else _join_heads(y)


def _has_inputs_from(op: Op, first: int) -> bool:
    return any(op.inputs[first:])


def _is_plain_group_query(op: Op) -> bool:
    """Quantized caches, caches that evict, norms, padded chunks and the output of the scores go to ONNX Runtime."""
    special = (
        *("kv_cache_bit_width", "sliding_window_cache", "qk_output", "k_quant_type", "v_quant_type"),
        *("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"),
    )
    return not _has_inputs_from(op, 12) and all(op.attrs.get(name) in (None, 0, "NONE") for name in special)


@contrib(
    "GroupQueryAttention",
    Semantics(
        family="layer",
        roles={"table": 7, "indices": 9, "mask": 10, "heads": "num_heads"},
        source_axis=_batch_and_positions,
    ),
    host_inputs=("seqlens_k", "total_sequence_length", "position_ids"),
    covers=_is_plain_group_query,
)
def group_query_attention(
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    seqlens_k: HostArray,
    total_sequence_length: HostArray,
    cos: Array | None = None,
    sin: Array | None = None,
    position_ids: HostArray | None = None,
    attention_bias: Array | None = None,
    head_sink: Array | None = None,
    *omitted: None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    smooth_softmax: int = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    # `covers` lets these through only where they ask for nothing.
    kv_cache_bit_width: int = 0,
    sliding_window_cache: int = 0,
    qk_output: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> tuple[Array, Array, Array]:
    q, k, v = _grouped_heads(query, key, value, num_heads, kv_num_heads)
    batch, _, length, width = q.shape
    total = int(scalar(total_sequence_length, "total_sequence_length"))
    ends = _key_counts(seqlens_k, batch, length, total)
    # A first prompt may be padded on the right. In any later call, each sequence's new tokens are its last ones.
    starts = np.zeros_like(ends) if length == total else ends - length
    if do_rotary:
        if cos is None or sin is None:
            raise ValueError("do_rotary needs cos_cache and sin_cache")
        positions = _group_positions(position_ids, starts, length, length == total, cos)
        q = _rotated(q, positions, cos, sin, rotary_interleaved)
        if k.shape[2]:
            k = _rotated(k, positions, cos, sin, rotary_interleaved)
    kept = starts if k.shape[2] else ends  # A layer that shares another's cache brings no keys of its own.
    keys, values = _written(past_key, k, kept, total, "past_key"), _written(past_value, v, kept, total, "past_value")
    if attention_bias is not None:
        _check_bias(attention_bias, batch, num_heads, length, total)
    if head_sink is not None:
        _expect("head_sink", head_sink, num_heads)
    elif smooth_softmax == 1:
        head_sink = full(q, (num_heads,), 0)
    check_fits(q, (num_heads, length, total))
    y = full(q, q.shape, 0)
    for item, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        # The slots past a sequence's end may hold anything, so they are not read at all.
        grouped = q[item].reshape(kv_num_heads, -1, width)
        scores = product(grouped, keys[item, :, :end].mT).reshape(num_heads, length, end)
        scores *= scale or 1 / math.sqrt(width)
        if softcap:
            scores = namespace(q).tanh(scores / softcap) * softcap
        if attention_bias is not None:
            scores += attention_bias[item % len(attention_bias), ..., :end]
        if causal:
            scores = _causal(scores, start, local_window_size)
        weights = _softmax_with_sink(scores, head_sink).reshape(kv_num_heads, -1, end)
        y[item] = product(weights, values[item, :, :end]).reshape(num_heads, length, width)
    return _join_heads(y), keys, values


def _grouped_heads(query: Array, key: Array, value: Array, heads: int, kv_heads: int) -> tuple[Array, Array, Array]:
    if kv_heads < 1 or heads % kv_heads:
        raise ValueError(f"kv_num_heads must divide num_heads, got {kv_heads} and {heads}")
    if (key is None) != (value is None):
        raise ValueError("key and value must be given together")
    if key is None:
        packed = _split_heads(query, heads + 2 * kv_heads, "the packed query")
        return packed[:, :heads], packed[:, heads : heads + kv_heads], packed[:, heads + kv_heads :]
    q = _split_heads(query, heads, "query")
    length = 0 if key.shape[1:2] == (0,) else q.shape[2]
    _expect("key", key, len(q), length, kv_heads * q.shape[3])
    _expect("value", value, *key.shape)
    return q, _split_heads(key, kv_heads, "key"), _split_heads(value, kv_heads, "value")


def _key_counts(seqlens_k: HostArray, batch: int, length: int, total: int) -> HostArray:
    """How many keys each sequence has after this call."""
    _expect("seqlens_k", seqlens_k.reshape(-1), batch)
    counts = seqlens_k.reshape(-1).astype(np.int64) + 1
    least = 1 if length == total else length
    if total < length or (counts < least).any() or (counts > total).any():
        raise ValueError(
            f"with {length} new tokens and a total_sequence_length of {total}, "
            f"seqlens_k must be from {least - 1} to {total - 1}, got {(counts - 1).tolist()}"
        )
    return counts


def _group_positions(given: HostArray | None, starts: HostArray, length: int, first: bool, table: Array) -> HostArray:
    if given is not None:
        _check_positions(given, table)
        if not first:
            _expect("position_ids", given, len(starts), length)
            return given
        starts = given.reshape(-1)[:1]  # Of a first prompt's positions, ONNX Runtime reads only the first.
    _check_length(int(starts.max(initial=0)) + length, table)
    return np.asarray(starts[:, None] + np.arange(length))


def _written(past: Array | None, new: Array, kept: HostArray, total: int, name: str) -> Array:
    """A cache with room for `total` positions: for each sequence its `kept` past ones, the new ones, and zeros."""
    batch, heads, length, width = new.shape
    held = 0 if past is None or past.ndim != 4 else past.shape[2]
    if past is not None:
        _expect(name, past, batch, heads, held, width)
    if kept.max(initial=0) > held:
        message = f"seqlens_k counts {kept.max()} past tokens, but {name} holds {held}"
        raise SizeMismatch(message, [] if past is None else [Size(past.shape, 2)])
    if past is not None and held + length == total and (kept == held).all():
        return namespace(new).concat([past, new], axis=2)
    cache = full(new, (batch, heads, max(held, total), width), 0)
    for item, count in enumerate(kept.tolist()):
        if past is not None:
            cache[item, :, :count] = past[item, :, :count]
        cache[item, :, count : count + length] = new[item]
    return cache


def _causal(scores: Array, start: int, window: int = -1) -> Array:
    """Hide the keys after each query, and those before its window. The first query is at position `start`."""
    length, keys = scores.shape[-2:]
    if start + 1 >= keys and window < 0:
        return scores
    # A query in the padding sees what the sequence's last one does.
    behind = (arange(scores, length) + start).clip(None, keys - 1)[:, None] - arange(scores, keys)
    visible = behind >= 0 if window < 0 else (behind >= 0) & (behind < window)
    return namespace(scores).where(visible, scores, full(scores, (), -math.inf))


def _softmax_with_sink(scores: Array, sinks: Array | None) -> Array:
    """A head's sink takes a share of each row, as the score of a key without a value would."""
    if sinks is None:
        return softmax(scores, 2)
    xp = namespace(scores)
    column = xp.broadcast_to(sinks.reshape(-1, 1, 1), (*scores.shape[:2], 1))
    return softmax(xp.concat([scores, column], axis=2), 2)[..., :-1]


@contrib(
    "MultiHeadAttention",
    Semantics(
        family="layer", roles={"bias": 3, "mask": (4, 5), "heads": "num_heads"}, source_axis=_batch_and_positions
    ),
    # Beam search, and a cache that is written in place, go to ONNX Runtime.
    covers=lambda op: not _has_inputs_from(op, 8) and not any(op.outputs[3:]),
)
def multi_head_attention(
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    bias: Array | None = None,
    key_padding_mask: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    *omitted: None,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> tuple[Array, Array, Array]:
    xp = namespace(query)
    q, k, v = _separate_heads(query, key, value, bias, num_heads)
    batch, _, length, width = q.shape
    _expect("key, split into heads,", k, batch, num_heads, k.shape[2], width)
    _expect("value, split into heads,", v, *k.shape[:3], v.shape[3])
    held = 0
    if (past_key is None) != (past_value is None):
        raise ValueError("past_key and past_value must be given together")
    if past_key is not None and past_value is not None:
        held = past_key.shape[2] if past_key.ndim == 4 else 0
        _expect("past_key", past_key, batch, num_heads, held, width)
        _expect("past_value", past_value, batch, num_heads, held, v.shape[3])
        k, v = xp.concat([past_key, k], axis=2), xp.concat([past_value, v], axis=2)
    shape = batch, num_heads, length, k.shape[2]
    check_fits(q, shape)
    scores = product(q, k.mT)
    scores *= scale or 1 / math.sqrt(width)
    if attention_bias is not None:
        _check_bias(attention_bias, *shape)
        scores += attention_bias
    if key_padding_mask is not None:
        scores += xp.where(_is_key(key_padding_mask, *shape), full(q, (), 0), full(q, (), mask_filter_value))
    if unidirectional and length > 1:  # As in ONNX Runtime, the last query sees every key, however many there are.
        scores[:, :, :-1] = _causal(scores[:, :, :-1], held)
    return _join_heads(product(scores if 0 in shape else softmax(scores, 3), v)), k, v


def _separate_heads(query: Array, key: Array, value: Array, bias: Array | None, heads: int) -> list[Array]:
    if query.ndim == 5 and query.shape[3] == 3:
        parts = [query[:, :, :, part].swapaxes(1, 2) for part in range(3)]
    elif key is not None and key.ndim == 5 and key.shape[3] == 2:
        parts = [_split_heads(query, heads, "query"), *(key[:, :, :, part].swapaxes(1, 2) for part in range(2))]
    elif key is None or value is None:
        raise ValueError("key and value must be given, unless they are packed")
    elif key.ndim == value.ndim == 4:
        parts = [_split_heads(query, heads, "query"), key, value]
    else:
        parts = [_split_heads(x, heads, name) for x, name in [(query, "query"), (key, "key"), (value, "value")]]
    if bias is None:
        return parts
    _expect("bias", bias, heads * sum(part.shape[3] for part in parts))
    # Keys and values that come split into heads are from an earlier call, and have their bias already.
    start = 0
    for position in range(1 if key is not None and key.ndim == 4 else 3):
        stop = start + heads * parts[position].shape[3]
        parts[position] = parts[position] + bias[start:stop].reshape(heads, 1, -1)
        start = stop
    return parts


def _is_key(mask: Array, batch: int, heads: int, length: int, keys: int) -> Array:
    """Which scores are of real keys and not of padding, from each form of key_padding_mask."""
    if mask.ndim == 1 and len(mask) in (batch, 3 * batch + 2):  # The longer form begins with the same counts.
        return arange(mask, keys) < mask[:batch].reshape(batch, 1, 1, 1)
    _expect("key_padding_mask", mask, *((batch, length, keys) if mask.ndim == 3 else (batch, keys)))
    return mask.reshape(batch, 1, -1, keys) > 0
