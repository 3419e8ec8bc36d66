"""Real models, stepped to the end with history on, against ONNX Runtime running each whole and unoptimised.

python -m benchmarks.models [MODEL ...] [--rounds N] [--profile BACKEND]
"""

import argparse
import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

import opstep
from benchmarks.measure import medians, print_table, use_one_thread
from tests.real_models import MODELS, model_feed, model_path

DEFAULT_MODELS = ("resnet50", "minilm", "minilm-int8", "ocr-det", "ocr-rec", "piper")
BACKENDS = ("numpy", "onnxruntime", "torch:cpu")
WHOLE = "onnxruntime, in one piece"
REFERENCE = "onnx.reference"
COLUMNS = (*BACKENDS, WHOLE, REFERENCE)


def baseline_session(name: str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model_path(name), options, ["CPUExecutionProvider"])


def finished(program: opstep.Program, feed: dict[str, Any], backend: str, *, stepped: bool = True) -> opstep.Session:
    session = opstep.debug(program, feed, backend=backend)
    if stepped:
        session.step()  # Only a call that is still at its start can run in one piece.
    stop = session.cont()
    if not session.done:
        raise RuntimeError(stop.message)
    return session


def time_runs(name: str, rounds: int) -> dict[str, float]:
    feed, program, baseline = model_feed(name), opstep.load(model_path(name)), baseline_session(name)
    contenders: dict[str, Callable[[], object]] = {"baseline": lambda: baseline.run(None, feed)}
    contenders |= {backend: functools.partial(finished, program, feed, backend) for backend in BACKENDS}
    contenders[WHOLE] = functools.partial(finished, program, feed, "onnxruntime", stepped=False)
    contenders[WHOLE]()  # A program is stepped the first time.
    try:
        reference = ReferenceEvaluator(onnx.load(model_path(name)))
        with np.errstate(all="ignore"):
            reference.run(None, feed)
        contenders[REFERENCE] = np.errstate(all="ignore")(lambda: reference.run(None, feed))
    except RuntimeError:  # It lacks ops that some models use.
        pass
    return medians(contenders, rounds)


def run_rows(names: Sequence[str], rounds: int) -> Iterator[list[str]]:
    ratios: dict[str, list[float]] = {column: [] for column in COLUMNS}
    for name in names:
        times = time_runs(name, rounds)
        for column in ratios.keys() & times.keys():
            ratios[column].append(times[column] / times["baseline"])
        cells = [f"{values[-1]:.2f}×" if column in times else "fails" for column, values in ratios.items()]
        yield [name, f"{times['baseline'] * 1000:.0f} ms", *cells]
    yield ["geometric mean", "", *(f"{statistics.geometric_mean(v):.2f}×" if v else "" for v in ratios.values())]


def load_row(name: str, rounds: int) -> list[str]:
    path, feed = model_path(name), model_feed(name)

    def first_step() -> opstep.Session:
        session = opstep.debug(opstep.load(path), feed)
        session.step()
        return session

    theirs, ours = medians({"theirs": lambda: baseline_session(name), "ours": first_step}, rounds).values()
    return [name, f"{theirs * 1000:.0f} ms", f"{ours * 1000:.0f} ms", f"{ours / theirs:.2f}×"]


def profile_row(name: str, backend: str, rounds: int) -> list[str]:
    """Where the quickest of some runs spent its time. A session times its ops by the clock, so this does too."""
    feed, program, runs = model_feed(name), opstep.load(model_path(name)), []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        session = finished(program, feed, backend)
        runs.append((time.perf_counter() - start, session.profile().ops))
        del session
    total, ops = min(runs, key=lambda run: run[0])
    by_type: dict[str, float] = defaultdict(float)
    for op in ops:
        by_type[op.type] += op.seconds / total
    heaviest, kernels = max(by_type, key=by_type.__getitem__), sum(by_type.values())
    shares = [f"{heaviest} {by_type[heaviest]:.0%}", f"{kernels - by_type[heaviest]:.0%}", f"{1 - kernels:.0%}"]
    return [name, f"{sum(op.steps for op in ops):,}", f"{sum(op.bytes for op in ops) / 2**20:.0f} MiB", *shares]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--profile", choices=BACKENDS, help="show where this backend's time goes instead")
    arguments = parser.parse_args()
    names = arguments.models or DEFAULT_MODELS
    if unknown := set(names) - MODELS.keys():
        parser.error(f"there is no model {', '.join(sorted(unknown))}")
    use_one_thread()
    if arguments.profile:
        header = ["Model", "Steps", "Results", "Heaviest op type", "Other kernels", "Outside kernels"]
        print_table(header, (profile_row(name, arguments.profile, arguments.rounds) for name in names))
        return
    print_table(["Model", "ONNX Runtime, whole", *COLUMNS], run_rows(names, arguments.rounds))
    header = ["Model", "Creating an ONNX Runtime session", "`load` to first step", "Ratio"]
    print_table(header, (load_row(name, arguments.rounds) for name in names))


if __name__ == "__main__":
    main()
