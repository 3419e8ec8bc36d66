"""A small decoder in the layouts that exporters use, and a plain loop over ONNX Runtime to hold it against."""

import numpy as np
import onnx
import onnxruntime

from tests.programs import parse

WORDS, WIDTH, LAYERS = 40, 16, 2


def decoder(table=256):
    """Attention with rotary positions and a cache, in plain ops, with the inputs of Optimum's exports."""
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
    model = parse(f"""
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
        }}""")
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
