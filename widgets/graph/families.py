"""The families of ops that share a colour in the drawing."""

from opstep.runtime.ir.program import OWN_DOMAIN, Op

_WORDS = {
    "layer": "conv matmul gemm einsum lstm gru rnn attention",
    "norm": "norm",
    "pool": "pool reduce argmax argmin topk resize upsample",
    "activation": "relu elu sigmoid tanh softmax softplus swish erf mish clip",
    "quantize": "quantize",
    "data": "gather scatter slice split concat pad tile lookup",
    "shape": "shape squeeze transpose flatten expand cast identity range size",
}


def family_of(op: Op) -> str:
    if op.domain == OWN_DOMAIN:
        return "port" if op.type in ("feed", "fetch") else "control"
    if op.blocks:
        return "control"
    op_type = op.type.lower()
    return next((family for family, words in _WORDS.items() if any(w in op_type for w in words.split())), "math")
