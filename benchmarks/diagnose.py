"""What `diagnose` costs, against a plain continue and against Polygraphy: `python -m benchmarks.diagnose`."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from polygraphy.json import save_json

import opstep
from benchmarks.history import finished
from benchmarks.measure import medians, print_table, use_one_thread
from tests.programs import parse
from tests.real_models import MODELS, model_feed, model_path, t5_encoder

ROUNDS = 7


def against_continue(label: str, path: Path, feed: dict[str, Any], **options: Any) -> list[str]:
    program = opstep.load(path)
    contenders = {
        "continue": functools.partial(finished, program, feed, **options),
        "diagnose": functools.partial(opstep.diagnose, program, feed, **options),
    }
    times = medians(contenders, ROUNDS)
    return [
        label,
        *(f"{1000 * seconds:.1f}" for seconds in times.values()),
        f"{times['diagnose'] / times['continue']:.2f}×",
    ]


def runs() -> Iterator[list[str]]:
    for name in MODELS:
        yield against_continue(name, model_path(name), model_feed(name))
    minilm, feed = model_path("minilm"), model_feed("minilm")
    yield against_continue("minilm, float16, a mask that overflows", minilm, feed, precision="float16")
    yield against_continue("t5, with a forecast", *t5_encoder())
    yield against_continue("minilm-int8, float16, NaN", model_path("minilm-int8"), feed, precision="float16")
    yield against_continue("t5, float16, hidden overflows", *t5_encoder(), precision="float16")


def many_nan_outputs() -> Iterator[list[str]]:
    """A chain of ops, each of whose results is an output and NaN."""
    counts, feed, contenders = (500, 2000), {"x": -np.ones(8, np.float32)}, {}
    for count in counts:
        outputs = ", ".join(f"float[8] h{n + 1}" for n in range(count))
        chain = " ".join(f"h{n + 1} = Neg(h{n})" for n in range(count))
        program = opstep.load(parse(f"g (float[8] x) => ({outputs}) {{ h0 = Sqrt(x) {chain} }}"))
        contenders[str(count)] = functools.partial(opstep.diagnose, program, feed)
    few, many = medians(contenders, ROUNDS).values()
    yield [f"{1000 * few:.0f}", f"{1000 * many:.0f}", f"{many / few:.2f}×"]


def process_seconds(command: list[str]) -> tuple[float, float]:
    """CPU time and elapsed time."""
    before, start = os.times(), time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    after = os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return cpu, time.perf_counter() - start


def against_polygraphy() -> Iterator[list[str]]:
    model, feed, scripts = str(model_path("minilm")), model_feed("minilm"), Path(sys.executable).parent
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/feed.npz", **feed)
        save_json([feed], f"{folder}/feed.json")
        validate = ["--onnxrt", "--validate", "--onnx-outputs", "mark", "all", "--load-inputs", f"{folder}/feed.json"]
        commands = [
            [sys.executable, str(scripts / "opstep"), "diagnose", model, "--feed", f"{folder}/feed.npz"],
            [sys.executable, str(scripts / "polygraphy"), "run", model, *validate],
        ]
        times = [[process_seconds(command) for command in commands] for _ in range(ROUNDS + 1)]
    for clock, (ours, theirs) in zip(("CPU time", "elapsed"), np.median(times[1:], axis=0).T, strict=True):
        yield [f"minilm, {clock}", f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.2f}×"]


if __name__ == "__main__":
    use_one_thread()
    print_table(["Model", "Continue, ms", "`diagnose`, ms", "Ratio (at most 2×)"], runs())
    print_table(["500 NaN outputs, ms", "2,000, ms", "Ratio (4× is linear)"], many_nan_outputs())
    print_table(
        ["Whole process", "`opstep diagnose`, s", "Polygraphy, s", "Faster (at least 2×)"], against_polygraphy()
    )
