"""PP-OCRv4 in Paddle's form, stepped to the end with history on, against its ONNX twins stepped the same way.

python -m benchmarks.paddle [--backend NAME] [--rounds N]
"""

import argparse
import functools

import opstep
from benchmarks.measure import medians, print_table, use_one_thread
from benchmarks.models import finished
from tests.real_models import model_feed, model_path
from tests.runtime.dialects.paddle.models import OCR, ocr_folder


def row(name: str, backend: str, rounds: int) -> list[str]:
    feed, programs = model_feed(name), {"twin": opstep.load(model_path(name)), "paddle": opstep.load(ocr_folder(name))}
    runs = {key: functools.partial(finished, program, feed, backend) for key, program in programs.items()}
    twin, paddle = medians(runs, rounds).values()
    return [name, f"{twin * 1000:.1f} ms", f"{paddle * 1000:.1f} ms", f"{paddle / twin:.2f}×"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="numpy")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    use_one_thread()
    rows = (row(name, arguments.backend, arguments.rounds) for name in OCR)
    print_table(["Model", "ONNX twin", "Paddle", "Ratio"], rows)


if __name__ == "__main__":
    main()
