"""What `keep_float32` and `repair_quantized` reach on inputs that they never saw: `python -m benchmarks.repair`.

Name any of t5, webgpu, cls, nncf and minilm to run only those.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnxruntime
import onnxruntime.quantization  # Neither side's imports are timed.
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import opstep
import opstep.api
from benchmarks.measure import print_table, use_one_thread
from opstep.analysis.repair.saving import format_size
from opstep.runtime.dialects.onnx.ort_providers import WEBGPU, available_providers
from opstep.runtime.dialects.onnx.rewriting.deployed import runner
from tests import software_gpu
from tests.real_models import T5, quantize, rendered_text, static_int8, t5_encoder, tokens
from tests.runtime.dialects.paddle.environments import environment

Feed = dict[str, Any]

T5_TOLERANCE, CLS_TOLERANCE = 0.003, 0.05
SUBJECTS = ["The night train", "My neighbour's cat", "Inflation", "A 3% error", "Nobody in the laboratory"]
PREDICATES = [
    "leaves from platform four, unless it snows.",
    "was not what we expected.",
    "returned on 12 May 1998, after a long and rather expensive detour through the mountains of northern Spain.",
    "matters!",
]
UNSEEN_SENTENCES = [f"{subject} {predicate}" for subject in SUBJECTS for predicate in PREDICATES]
T5_SENTENCES = [
    "Yes.",
    "translate English to German: The house is wonderful.",
    "summarize: " + "The rain fell all night. " * 3,
    "A debugger runs the model one op at a time.",
]


class OneThread(onnxruntime.SessionOptions):
    """Idle threads would spin, and be counted as CPU time."""

    def __init__(self) -> None:
        super().__init__()
        self.intra_op_num_threads, self.log_severity_level = 1, 4


def error(got: Any, expected: Any) -> float:
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


def outputs(model: Path, feeds: Sequence[Feed]) -> list[Any]:
    """As the file is deployed: in ONNX Runtime, with its optimisations on."""
    session = onnxruntime.InferenceSession(model, OneThread())
    return [session.run(None, feed)[0] for feed in feeds]


def timed(search: Callable[[], Any]) -> tuple[Any, str]:
    start = time.process_time()
    result = search()
    return result, f"{time.process_time() - start:.1f}"


def t5_rows(folder: Path, label: str, **options: Any) -> Iterator[list[str]]:
    tokenizer, path = Tokenizer.from_file(hf_hub_download(T5, "tokenizer.json")), t5_encoder()[0]

    def feed(text: str) -> Feed:
        ids = np.array([tokenizer.encode(text).ids])
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}

    kept, seconds = timed(lambda: opstep.keep_float32(path, feeds=map(feed, T5_SENTENCES), **options))
    saved, unseen = kept.save(folder / "t5.onnx"), list(map(feed, UNSEEN_SENTENCES))
    program, expected, errors, faults = opstep.load(saved.path), outputs(path, unseen), [], 0
    # Stepping rounds after every op, as a GPU does. ONNX Runtime's CPU provider would compute in float32.
    for each, right in zip(unseen, expected, strict=True):
        diagnosis = opstep.diagnose(program, each)
        faults += not diagnosis.ok
        diagnosis.session.cont()
        errors.append(error(diagnosis.session.outputs["hidden"], right))
    found = f"error {max(errors):.2g} (at most 0.003), {faults} faults"
    yield [f"T5, {label}, {len(kept.ops)} ops kept", f"{format_size(saved.size)} (at most 75)", found, seconds]
    if WEBGPU in available_providers():
        run = runner(saved.path, WEBGPU)
        worst = max(error(run(each)["hidden"], right) for each, right in zip(unseen, expected, strict=True))
        yield ["… that file on WebGPU", "", f"error {worst:.2g}", ""]


def t5(folder: Path) -> Iterator[list[str]]:
    return t5_rows(folder, "float16")


def webgpu(folder: Path) -> Iterator[list[str]]:
    if WEBGPU in available_providers():
        yield from t5_rows(folder, "searched on WebGPU", backend="onnxruntime:webgpu", tolerance=T5_TOLERANCE)
    else:
        yield ["T5, searched on WebGPU", "", "SKIPPED: no device. `make software-gpu` installs one.", ""]


def lines(seed: int, count: int) -> list[Feed]:
    """One to three words or numbers, every second line upside down. On long lines the classifier is never in doubt."""
    random = np.random.default_rng(seed)
    words = [*" ".join(UNSEEN_SENTENCES[::3]).split(), *map(str, random.integers(0, 3000, 16))]
    images = [rendered_text(48, 192, " ".join(random.choice(words, 1 + n % 3))) for n in range(count)]
    return [{"x": image[..., ::-1, ::-1].copy() if n % 2 else image} for n, image in enumerate(images)]


def cls_row(label: str, path: Path, seconds: str) -> list[str]:
    unseen = lines(seed=1, count=64)
    got, expected = outputs(path, unseen), outputs(static_int8("ocr-cls")[1], unseen)
    found = (
        f"error {error(np.array(got), np.array(expected)):.2g}, on the worst line {max(map(error, got, expected)):.2g}"
    )
    return [f"PP-OCR cls, {label}", format_size(path.stat().st_size), found, seconds]


def cls(folder: Path) -> Iterator[list[str]]:
    """NNCF quantizes the float model before it repairs it, so quantizing is timed here too."""
    _, floats, calibration = static_int8("ocr-cls")
    quantized, feeds = folder / "cls-int8.onnx", lines(seed=0, count=32)

    def quantize_and_repair() -> Any:
        with mock.patch.object(onnxruntime, "SessionOptions", OneThread):
            quantize(floats, quantized, calibration)
        return opstep.repair_quantized(quantized, floats, feeds, tolerance=CLS_TOLERANCE)

    result, seconds = timed(quantize_and_repair)
    yield cls_row("static int8", quantized, "")
    yield cls_row("repaired (at most 380 kB and 0.061)", result.save(folder / "cls.onnx").path, seconds)


def nncf(folder: Path) -> Iterator[list[str]]:
    _, floats, calibration = static_int8("ocr-cls")
    sets = {"calibration": calibration, "validation": lines(seed=0, count=32)}
    np.savez(folder / "lines.npz", **{name: [feed["x"] for feed in feeds] for name, feeds in sets.items()})
    python = environment("nncf", "--no-compile", "nncf", "onnx", "onnxruntime")
    script = Path(__file__).with_name("repair_peers") / "with_nncf.py"
    command = [python, script, floats, folder / "lines.npz", folder / "nncf.onnx", str(CLS_TOLERANCE)]
    without_telemetry = os.environ | {"NNCF_CI": "1"}
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=without_telemetry, cwd=folder)
    seconds, runs = done.stdout.split()[-2:]
    yield cls_row(f"NNCF, in {int(runs):,} runs", folder / "nncf.onnx", f"{float(seconds):.1f}")


def minilm(folder: Path) -> Iterator[list[str]]:
    quantized, floats, feeds = static_int8("minilm")
    result, seconds = timed(lambda: opstep.repair_quantized(quantized, floats, feeds))
    unseen = [tokens(32, sentence) for sentence in UNSEEN_SENTENCES]

    def embeddings(path: Path) -> Any:
        pairs = zip(outputs(path, unseen), unseen, strict=True)
        sums = np.array([feed["attention_mask"][0] @ hidden[0] for hidden, feed in pairs])
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    expected, repaired = embeddings(floats), result.save(folder / "minilm.onnx").path
    for label, path, cpu in [
        ("static int8", quantized, ""),
        ("repaired (at most 1.3×, at least 0.98)", repaired, seconds),
    ]:
        size = f"{format_size(path.stat().st_size)}, {path.stat().st_size / quantized.stat().st_size:.2f}×"
        yield [f"MiniLM, {label}", size, f"least cosine {(embeddings(path) * expected).sum(1).min():.3f}", cpu]


if __name__ == "__main__":
    use_one_thread()
    software_gpu.use()
    cases = [case for case in (t5, webgpu, cls, nncf, minilm) if case.__name__ in sys.argv[1:] or not sys.argv[1:]]
    with tempfile.TemporaryDirectory() as scratch:
        rows = (row for case in cases for row in case(Path(scratch)))
        print_table(["Model", "Size", "On unseen inputs", "Search, CPU s"], rows)
