"""Check a real device, in at most five minutes: `python tests/gpu_check.py [BACKEND]`.

It needs no network, no make and no installed opstep. It runs two small models against eager torch, and then the tests
that take a backend, the most telling first. A package that the machine lacks is taken from the wheels that
`make gpu-wheels` has gathered.
"""

import argparse
import importlib.util
import os
import shutil
import sys
import tempfile
import threading
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WHEELS = ROOT / "build" / "gpu-wheels"
GRACE = 40
"""No test starts in the last so many seconds."""


def make_importable(scratch):
    """Lay this tree's three folders out as the package, and put the wheels behind the machine's own packages."""
    skipped = shutil.ignore_patterns("__pycache__")
    for folder, place in {"debugger": "", "runtime": "runtime", "widgets": "widgets"}.items():
        shutil.copytree(ROOT / folder, scratch / "tree" / "opstep" / place, ignore=skipped)
    for wheel in sorted(WHEELS.glob("*.whl")):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(scratch / "wheels")
    sys.path[0:1] = [str(scratch / "tree"), str(ROOT)]  # In place of this script's own folder.
    sys.path.append(str(scratch / "wheels"))


def give_up(seconds):
    print(f"\nFAILED: still at work after {seconds} s, so something hangs or is very slow.", file=sys.__stdout__)
    sys.__stdout__.flush()
    os._exit(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", nargs="?", help="cuda:N, mps or torch:cpu; by default the first GPU")
    parser.add_argument("--seconds", type=int, default=300, help="the time limit")
    arguments = parser.parse_args()
    last_start = time.monotonic() + arguments.seconds - GRACE
    watchdog = threading.Timer(arguments.seconds, give_up, [arguments.seconds])
    watchdog.daemon = True
    watchdog.start()
    with tempfile.TemporaryDirectory(prefix="opstep-gpu-check-", ignore_cleanup_errors=True) as scratch:
        make_importable(Path(scratch))
        needed = ("array_api_compat", "hypothesis", "onnx", "onnxruntime", "psutil", "pytest", "scipy", "torch")
        if absent := [name for name in needed if importlib.util.find_spec(name) is None]:
            return f"FAILED: this Python lacks {', '.join(absent)}. `make gpu-wheels` gathers the small ones."
        from tests.gpu_checks import check

        return check(arguments.backend, last_start)


if __name__ == "__main__":
    sys.exit(main())
