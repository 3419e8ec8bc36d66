"""Generation and whole runs, against a plain loop over an unoptimised ONNX Runtime session.

python -m benchmarks.generation [ROW ...] [--tokens N] [--rounds N]
"""

import argparse
import functools
import multiprocessing
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import opstep
from benchmarks.measure import medians, print_table, seconds, use_one_thread
from benchmarks.models import DEFAULT_MODELS, baseline_session, finished
from tests.debugger.generation.decoders import fused_decoder
from tests.real_decoders import plain_generation, smollm, smollm_4bit, unoptimised
from tests.real_models import model_feed, model_path

PROMPT = [6403, 1980, 253, 655]
"""SmolLM2's ids for "Once upon a time"."""
DECODERS = {"float32": smollm, "4-bit": smollm_4bit}
CACHED = 64
"""A single token is timed on a cache of so many."""
Rows = Iterator[list[str]]


@functools.cache
def loaded(path: Path) -> opstep.Program:
    return opstep.load(path)


def token_feed(program: opstep.Program) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    caches = {cache.name: rng.standard_normal((1, 3, CACHED, 64), np.float32) for cache in program.feeds[3:]}
    steering = {"attention_mask": np.ones((1, CACHED + 1), np.int64), "position_ids": np.array([[CACHED]])}
    return {"input_ids": np.array([[55]]), **steering, **caches}


def row(what: str, ours: float, theirs: float, target: str) -> list[str]:
    return [what, f"{ours * 1000:,.0f} ms", f"{theirs * 1000:,.0f} ms", f"{ours / theirs:.2f}×", target]


def generating(options: argparse.Namespace) -> Rows:
    """Neither side is charged for making its session."""
    for name, path in DECODERS.items():
        ours = functools.partial(opstep.generate, loaded(path()), PROMPT, backend="onnxruntime")
        theirs = functools.partial(plain_generation, unoptimised(path()), PROMPT)
        if ours(4).tokens != theirs(4):
            raise RuntimeError(f"In {name}, the tokens are not ONNX Runtime's.")
        times = [seconds(functools.partial(contender, options.tokens)) for contender in (ours, theirs)]
        yield row(f"`generate`, {options.tokens} tokens, {name}", *times, "1.2×")


def continuing(options: argparse.Namespace) -> Rows:
    ratios: dict[str, list[float]] = {"whole": [], "stepped": []}
    for name in DEFAULT_MODELS:
        feed, baseline = model_feed(name), baseline_session(name)
        run = functools.partial(finished, opstep.load(model_path(name)), feed, "onnxruntime")
        whole = functools.partial(run, stepped=False)
        whole()  # A program is stepped the first time.
        contenders = {"baseline": functools.partial(baseline.run, None, feed), "whole": whole, "stepped": run}
        times = medians(contenders, options.rounds)
        for kind, each in ratios.items():
            each.append(times[kind] / times["baseline"])
    for kind, target in (("whole", "1.2×"), ("stepped", "")):
        mean = statistics.geometric_mean(ratios[kind])
        yield [f"Warm `cont()`, {kind}: geometric mean of six models", "", "", f"{mean:.2f}×", target]


def stepping(options: argparse.Namespace) -> Rows:
    for (name, path), target in zip(DECODERS.items(), ("4×", "8×"), strict=True):
        program = loaded(path())
        feed = token_feed(program)
        ours = functools.partial(finished, program, feed, "onnxruntime")
        theirs = functools.partial(unoptimised(path()).run, None, feed)
        times = medians({"ours": ours, "theirs": theirs}, options.rounds)
        yield row(f'One token stepped on `"onnxruntime"`, {name}', *times.values(), target)


def on_numpy(options: argparse.Namespace) -> Rows:
    programs = {name: loaded(path()) for name, path in DECODERS.items()}
    runs = {name: functools.partial(finished, each, token_feed(each), "numpy") for name, each in programs.items()}
    runs["4-bit"]()  # With the round that `medians` adds, this makes the two calls after which weights stay unpacked.
    times = medians(runs, options.rounds)
    yield row('A 4-bit token on `"numpy"`, against a float32 one', times["4-bit"], times["float32"], "1.3×")


def seeking(options: argparse.Namespace) -> Rows:
    """To the end of a call, with its values at hand, as when its token is clicked."""
    count = 2 * options.tokens
    session = opstep.generate(loaded(smollm()), PROMPT, count, backend="onnxruntime")
    steps = len(session.program.ops)

    def visit(call: int) -> None:
        session.seek_call(call)
        session.seek(steps)

    visit(2)
    slowest = max(seconds(functools.partial(visit, call)) for call in (count - 1, 1, count // 2, count, 3))
    session.seek_call(count // 2)
    one_call = seconds(functools.partial(session.seek, steps))
    yield row(f"Going to the end of any call of {count}, against one stepped call", slowest, one_call, "10×")


def memory_of_generating(count: int, budget: int) -> tuple[int, int]:
    """How far the process's resident memory rises at most, once the weights are loaded, and the size of one cache."""

    def status(field: str) -> int:
        return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])

    program = opstep.load(fused_decoder(count + 8))
    generate = functools.partial(opstep.generate, program, [3, 1, 4], backend="onnxruntime", history_bytes=budget)
    generate(2)
    before, session = status("VmRSS"), generate(count)
    return status("VmHWM") - before, sum(value.nbytes for name, value in session.outputs.items() if name != "logits")


def remembering(options: argparse.Namespace) -> Rows:
    """In a new process, whose heap has no room left over from other rows."""
    count, budget = 16 * options.tokens, 16 << 20
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        peak, cache = pool.apply(memory_of_generating, (count, budget))
    allowed = budget + 2 * cache
    what = f"Peak memory over {count:,} tokens, against 16 MiB of `history_bytes` and two caches"
    yield [what, f"{peak / 2**20:.1f} MiB", f"{allowed / 2**20:.1f} MiB", f"{peak / allowed:.2f}×", "1×"]


ROWS: dict[str, Callable[[argparse.Namespace], Rows]] = {
    "generate": generating,
    "cont": continuing,
    "step": stepping,
    "numpy": on_numpy,
    "seek": seeking,
    "memory": remembering,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.rows) - ROWS.keys():
        parser.error(f"there is no row {', '.join(sorted(unknown))}")
    use_one_thread()
    rows = (each for name in options.rows or ROWS for each in ROWS[name](options))
    print_table(["What", "opstep", "Against", "Ratio", "Target"], rows)


if __name__ == "__main__":
    main()
