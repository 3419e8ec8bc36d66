"""A small decoder in the layouts that exporters use, and a plain loop over ONNX Runtime to hold it against."""

import numpy as np
import onnx
import onnxruntime

from tests.programs import parse

WORDS, WIDTH, LAYERS = 40, 16, 2


def decoder(table=256, edits=()):
    """Attention with rotary positions and a cache, in plain ops, with the inputs of Optimum's exports.

    Each of `edits` is a piece of the model's text, and what stands in its place.
    """
    rng, half = np.random.default_rng(0), WIDTH // 2
    angles = np.arange(table)[:, None] / 100 ** (np.arange(WIDTH) % half / half)
    weights = {"cos_table": np.cos(angles), "sin_table": np.sin(angles), "words": rng.normal(size=(WORDS, WIDTH))}
    weights["head"] = rng.normal(size=(WIDTH, WORDS))
    inputs = outputs = layers = ""
    for n in range(LAYERS):
        weights |= {f"w{name}{n}": rng.normal(size=(WIDTH, WIDTH)) / 3 for name in "qkvo"}
        for part in ("key", "value"):
            inputs += f', float[batch, past, {WIDTH}] "past_key_values.{n}.{part}"'
            outputs += f', float[batch, total, {WIDTH}] "present.{n}.{part}"'
        layers += "".join(f'["/{n}/{name}"] {name}{n} = MatMul(h{n}, w{name}{n})\n' for name in "qkv")
        layers += "".join(
            f"""["/{n}/{x}/halves"] {x}a{n}, {x}b{n} = Split<axis = -1, num_outputs = 2>({x}{n})
            ["/{n}/{x}/negate"] {x}n{n} = Neg({x}b{n})
            ["/{n}/{x}/turn"] {x}t{n} = Concat<axis = -1>({x}n{n}, {x}a{n})
            ["/{n}/{x}/cos"] {x}c{n} = Mul({x}{n}, cos)
            ["/{n}/{x}/sin"] {x}s{n} = Mul({x}t{n}, sin)
            ["/{n}/{x}/rotate"] {x}r{n} = Add({x}c{n}, {x}s{n})
            """
            for x in "qk"
        )
        layers += f"""
            ["/{n}/keys"] "present.{n}.key" = Concat<axis = 1>("past_key_values.{n}.key", kr{n})
            ["/{n}/values"] "present.{n}.value" = Concat<axis = 1>("past_key_values.{n}.value", v{n})
            ["/{n}/transpose"] t{n} = Transpose<perm = [0, 2, 1]>("present.{n}.key")
            ["/{n}/scores"] s{n} = MatMul(qr{n}, t{n})
            ["/{n}/scale"] z{n} = Mul(s{n}, scale)
            ["/{n}/mask"] m{n} = Where(visible, z{n}, low)
            ["/{n}/softmax"] p{n} = Softmax(m{n})
            ["/{n}/attend"] a{n} = MatMul(p{n}, "present.{n}.value")
            ["/{n}/out"] o{n} = MatMul(a{n}, wo{n})
            ["/{n}/residual"] h{n + 1} = Add(h{n}, o{n})
            """
    text = f"""
        decoder (int64[batch, count] input_ids, int64[batch, total] attention_mask, int64[batch, count] position_ids
            {inputs}) => (float[batch, count, {WORDS}] logits {outputs})
        <float scale = {{0.25}}, float low = {{-1e30}}, int64 zero = {{0}}, int64 one = {{1}},
            int64[1] middle = {{1}}, int64[1] last = {{2}}> {{
            [embed] h0 = Gather(words, input_ids)
            [cosines] cos = Gather(cos_table, position_ids)
            [sines] sin = Gather(sin_table, position_ids)
            [mask_shape] mask_shape = Shape(attention_mask)
            [total] total = Gather(mask_shape, one)
            [ids_shape] ids_shape = Shape(input_ids)
            [count] count = Gather(ids_shape, one)
            [past] past = Sub(total, count)
            [key_slots] key_slots = Range(zero, total, one)
            [query_slots] query_slots = Range(past, total, one)
            [query_column] query_column = Unsqueeze(query_slots, middle)
            [causal] causal = LessOrEqual(key_slots, query_column)
            [attended] attended = Cast<to = 9>(attention_mask)
            [attended_rows] attended_rows = Unsqueeze(attended, middle)
            [visible] visible = And(causal, attended_rows)
            {layers}
            [head] logits = MatMul(h{LAYERS}, head)
        }}"""
    return _model(text, edits, weights)


def fused_decoder(table=256, edits=()):
    """Attention as GroupQueryAttention, with the inputs that ONNX Runtime's generation builder writes."""
    rng, head = np.random.default_rng(1), 16
    angles = np.arange(table)[:, None] / 100 ** (np.arange(head // 2) / (head // 2))
    weights = {"cos_table": np.cos(angles), "sin_table": np.sin(angles), "words": rng.normal(size=(WORDS, 2 * head))}
    weights["head"] = rng.normal(size=(2 * head, WORDS))
    inputs = outputs = layers = ""
    for n in range(LAYERS):
        widths = {"q": 2 * head, "k": head, "v": head, "o": 2 * head}
        weights |= {f"w{name}{n}": rng.normal(size=(2 * head, width)) / 4 for name, width in widths.items()}
        for part in ("key", "value"):
            inputs += f', float[batch, 1, past, {head}] "past_key_values.{n}.{part}"'
            outputs += f', float[batch, 1, total, {head}] "present.{n}.{part}"'
        layers += "".join(f'["/{n}/{name}"] {name}{n} = MatMul(h{n}, w{name}{n})\n' for name in "qkv")
        layers += f"""
            ["/{n}/attention"] a{n}, "present.{n}.key", "present.{n}.value" = com.microsoft.GroupQueryAttention<
                num_heads = 2, kv_num_heads = 1, do_rotary = 1>(q{n}, k{n}, v{n},
                "past_key_values.{n}.key", "past_key_values.{n}.value", slot, total, cos_table, sin_table)
            ["/{n}/out"] o{n} = MatMul(a{n}, wo{n})
            ["/{n}/residual"] h{n + 1} = Add(h{n}, o{n})
            """
    text = f"""
        decoder (int64[batch, count] input_ids, int64[batch, total] attention_mask {inputs})
            => (float[batch, count, {WORDS}] logits {outputs}) <int64 one = {{1}}, int64[1] middle = {{1}}> {{
            [embed] h0 = Gather(words, input_ids)
            [attended] attended = ReduceSum<keepdims = 0>(attention_mask, middle)
            [last] last = Sub(attended, one)
            [slot] slot = Cast<to = 6>(last)
            [mask_shape] mask_shape = Shape(attention_mask)
            [length] length = Gather(mask_shape, one)
            [total] total = Cast<to = 6>(length)
            {layers}
            [head] logits = MatMul(h{LAYERS}, head)
        }}"""
    model = _model(text, edits, weights)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def _model(text, edits, weights):
    for old, new in edits:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    model = parse(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(w), name) for name, w in weights.items())
    return model


def plain_loop(model, prompt, count):
    """Greedy tokens from ONNX Runtime, which is given the whole sequence and an empty cache each time."""
    session, ids = onnxruntime.InferenceSession(model.SerializeToString()), list(prompt)
    empty = {end.name: np.zeros((1, 0, WIDTH), "f") for end in session.get_inputs() if end.name.startswith("past")}
    for _ in range(count):
        row = np.array([ids])
        feed = {"input_ids": row, "attention_mask": np.ones_like(row), "position_ids": np.arange(len(ids))[None]}
        ids.append(int(session.run(["logits"], feed | empty)[0][0, -1].argmax()))
    return ids[len(prompt) :]
