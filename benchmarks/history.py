"""Time travel and its memory: `python -m benchmarks.history`."""

import functools
import gc
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import opstep
from benchmarks.measure import medians, print_table, use_one_thread
from opstep.runtime.primitives.buffers import POOL
from tests.programs import chain, counter
from tests.real_models import model_feed, model_path

ROUNDS = 9
MODELS = ("minilm", "resnet50", "piper")
Row = tuple[str, str, str]


def finished(program: opstep.Program, feed: Any, watch: str | None = None, **options: Any) -> opstep.Session:
    session = opstep.debug(program, feed, **options)
    if watch:
        session.watch(watch)
    assert session.cont().reason == "done", session.stop
    return session


def back_cost() -> Iterator[Row]:
    def to_and_fro(session: opstep.Session) -> None:
        for _ in range(500):
            session.back()
            session.step()

    for label, (model, feed) in {"a loop": counter(), "a chain": (chain(100_100), np.ones(4, np.float32))}.items():
        program = opstep.load(model)
        sessions = {position: opstep.debug(program, feed) for position in (100, 100_000)}
        for position, session in sessions.items():
            session.seek(position)
        times = medians({str(at): functools.partial(to_and_fro, session) for at, session in sessions.items()}, ROUNDS)
        yield (
            f"Back and step, at position 100,000 against 100, in {label}",
            f"{times['100000'] / times['100']:.2f}×",
            "1×",
        )


def seek_cost() -> Iterator[Row]:
    cases = {name: (model_path(name), model_feed(name)) for name in MODELS}
    cases |= {"a loop of 100,000 steps": counter(33_333), "a chain of 100,000 ops": (chain(100_000), [1.0])}
    for label, (model, feed) in cases.items():
        program = opstep.load(model)
        session = finished(program, feed)
        targets = [int(session.position * share) for share in (0.37, 0.93, 0.61)]

        def run(program: opstep.Program = program, feed: Any = feed, targets: list[int] = targets) -> object:
            sessions = [opstep.debug(program, feed) for _ in targets]
            return [fresh.seek(target) for fresh, target in zip(sessions, targets, strict=True)], sessions

        def seek(session: opstep.Session = session, targets: list[int] = targets) -> object:
            return [session.seek(target) for target in targets]

        times = medians({"run": run, "seek": seek}, 3)
        yield f"Running there against seeking, {label}", f"{times['run'] / times['seek']:.0f}×", "at least 20×"


def watch_cost() -> Iterator[Row]:
    for name in MODELS:
        run = functools.partial(finished, opstep.load(model_path(name)), model_feed(name))
        times = medians({"plain": run, "watched": functools.partial(run, "nan")}, ROUNDS)
        yield f'`watch("nan")` adds, {name}', f"{times['watched'] / times['plain'] - 1:.0%}", "at most 25%"


def peak(function: Callable[[], object]) -> int:
    """The most that Python and NumPy hold at once, over what they held before."""
    gc.collect()
    POOL.release()  # Memory that it lent out again would not be counted.
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def live_set(session: opstep.Session) -> int:
    """The most bytes that are needed at once, from the sizes of the values and the order of the ops alone."""
    ops = session.program.ops
    last_read = {name: index for index, op in enumerate(ops) for name in (*op.outputs, *op.inputs)}
    changes = np.zeros(len(ops) + 1, np.int64)
    for index, op in enumerate(ops):
        for name in op.outputs if op.type != "fetch" else ():
            changes[index] += session.scope[name].nbytes
            changes[last_read[name] + 1] -= session.scope[name].nbytes
    return int(changes.cumsum().max())


def memory() -> Iterator[Row]:
    for name in (*MODELS, "ocr-det"):
        program, feed = opstep.load(model_path(name)), model_feed(name)
        whole = finished(program, feed)  # This also reads the weights, so the peaks below are without them.
        live, budget = live_set(whole), sum(row.bytes for row in whole.profile().ops) // 10
        del whole

        def wander(program: opstep.Program = program, feed: Any = feed, budget: int = budget) -> None:
            session = finished(program, feed, history_bytes=budget)
            for op in program.ops[:: -len(program.ops) // 7]:
                _ = session.scope[op.outputs[0]]

        label = f"Peak over weights, against live set + 1.5× a budget of {budget / 1e6:.0f} MB, {name}"
        yield label, f"{peak(wander) / (live + 1.5 * budget):.2f}×", "at most 1×"
        ratio = peak(functools.partial(opstep.run, program, feed)) / live
        yield (
            f"`opstep.run`: peak over weights, against the live set of {live / 1e6:.1f} MB, {name}",
            f"{ratio:.2f}×",
            "at most 2×",
        )


def huge_model() -> Iterator[Row]:
    side, layers = 4096, 36
    with tempfile.TemporaryDirectory() as folder:
        model = chain(layers, "MatMul")
        for layer, node in enumerate(model.graph.node):
            node.input.append(f"w{layer}")
            weight = model.graph.initializer.add(name=f"w{layer}", data_type=1, dims=[side, side])
            weight.data_location = onnx.TensorProto.EXTERNAL
            weight.external_data.add(key="location", value="weights.bin")
            weight.external_data.add(key="offset", value=str(layer * 4 * side * side))
        with Path(folder, "weights.bin").open("wb") as file:
            file.truncate(layers * 4 * side * side)
        Path(folder, "model.onnx").write_bytes(model.SerializeToString())
        script = (
            f"import opstep, sys; s = opstep.debug(sys.argv[1], [0.0] * {side}); s.seek(2); assert s.position == 2; "
            "print(next(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"
        )
        kilobytes = int(subprocess.check_output([sys.executable, "-c", script, Path(folder, "model.onnx")]))
    yield "Resident memory after the first MatMul of a 2.4 GB model", f"{kilobytes * 1024 / 1e6:.0f} MB", "under 300 MB"


if __name__ == "__main__":
    use_one_thread()
    parts = (back_cost, seek_cost, watch_cost, memory, huge_model)
    chosen = [part for part in parts if part.__name__ in sys.argv[1:] or not sys.argv[1:]]
    print_table(["What", "Measured", "Target"], (row for part in chosen for row in part()))
