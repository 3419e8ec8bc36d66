"""What a step costs when the op costs nothing: `python -m benchmarks.overhead`."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
from onnx.reference import ReferenceEvaluator

import opstep
from benchmarks.history import Row, finished, peak
from benchmarks.measure import medians, print_table, use_one_thread
from tests.programs import chain, parse

FEED = {"v0": np.ones(4, np.float32)}


def rows() -> Iterator[Row]:
    for op_type in ("Neg", "Relu", "Add"):
        model = chain(100_000, op_type)
        for node in model.graph.node if op_type == "Add" else ():
            node.input.append("v0")
        program, reference = opstep.load(model), ReferenceEvaluator(model)
        contenders = {
            "reference": functools.partial(reference.run, None, FEED),
            "`run`": functools.partial(opstep.run, program, FEED),
            "`debug(...).cont()`": functools.partial(finished, program, FEED),
        }
        times = medians(contenders, 5)
        for name in list(contenders)[1:]:
            figure = f"{times[name] / times['reference']:.2f}× ({10 * times[name]:.1f} µs an op)"
            yield f"{name} against `onnx.reference`, 100,000 {op_type} ops", figure, "at most 1×"

    whole = {
        str(length): functools.partial(lambda m: finished(opstep.load(m), FEED), chain(length))
        for length in (10_000, 100_000)
    }
    times = medians(whole, 5)
    yield (
        "Time to load and continue, 100,000 ops against 10,000",
        f"{times['100000'] / times['10000']:.1f}×",
        "at most 12×",
    )
    yield "Memory for the same", f"{peak(whole['100000']) / peak(whole['10000']):.1f}×", "at most 12×"

    for what, work in {
        "A loop that appends to a sequence": appending,
        "`diagnose` with all outputs NaN": spreading,
    }.items():
        long, short = medians({str(count): work(count) for count in (10_000, 1_000)}, 3).values()
        yield f"{what}, 10,000 against 1,000", f"{long / short:.1f}×", "at most 12×"


def appending(count: int) -> Callable[[], object]:
    model = parse("""g (float[4] v0, int64 trips) => (float[?] y) {
        none = SequenceEmpty()
        all = Loop(trips, "", none) <body = b (int64 i, bool c, seq(float) so_far) => (bool d, seq(float) more) {
            d = Identity(c)  item = Sin(v0)  more = SequenceInsert(so_far, item) }>
        y = ConcatFromSequence<axis = 0>(all) }""")
    return functools.partial(finished, opstep.load(model), {**FEED, "trips": np.array(count)})


def spreading(count: int) -> Callable[[], object]:
    outputs = ", ".join(f"float[4] v{i + 1}" for i in range(count))
    ops = " ".join(f"v{i + 1} = Sqrt(v{i})" for i in range(count))
    program = opstep.load(parse(f"g (float[4] v0) => ({outputs}) {{ {ops} }}"))
    return functools.partial(opstep.diagnose, program, {"v0": -FEED["v0"]})


if __name__ == "__main__":
    use_one_thread()
    print_table(["What", "Measured", "Target"], rows())
