"""How the time of `compare` grows with the model, where no name is shared: `python -m benchmarks.compare`.

`python -m benchmarks.planting` measures how often it is right.
"""

import time

import numpy as np
import onnx

import opstep
from benchmarks.measure import use_one_thread
from tests.programs import parse

_WIDTH = 16


def tower(layers: int, prefix: str, changed: range) -> opstep.Session:
    """Products and activations. The weights of the `changed` layers are off by 1%."""
    rng = np.random.default_rng(0)
    body = (
        f"{prefix}m{n} = MatMul({prefix}{n}, {prefix}w{n}) {prefix}{n + 1} = Sin({prefix}m{n})" for n in range(layers)
    )
    model = parse(f"g (float[{_WIDTH}] {prefix}0) => ({prefix}{layers}) {{ {' '.join(body)} }}")
    for n in range(layers):
        turn = np.linalg.qr(rng.standard_normal((_WIDTH, _WIDTH)))[0] * (1.111 if n in changed else 1.1)
        model.graph.initializer.append(onnx.numpy_helper.from_array(turn.astype(np.float32), f"{prefix}w{n}"))
    return opstep.debug(model, np.linspace(-1, 1, _WIDTH, dtype=np.float32))


def seconds(layers: int, changed: range) -> float:
    session, reference = tower(layers, "a", changed), tower(layers, "b", range(0))
    start = time.process_time()
    opstep.compare(session, reference)
    return time.process_time() - start


def main() -> None:
    use_one_thread()
    seconds(2, range(1))
    print("| Layers that differ | 50 layers | 500 layers | Ratio |\n|---|--:|--:|--:|")
    for label, changed in {"none": range(0), "one": range(40, 41), "all": range(500)}.items():
        small, large = seconds(50, changed), seconds(500, changed)
        print(f"| {label} | {small:.2f} s | {large:.2f} s | {large / small:.0f} |")


if __name__ == "__main__":
    main()
