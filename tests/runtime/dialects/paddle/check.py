"""Holds opstep against Paddle on whole models.

    python -m tests.runtime.dialects.paddle.check [--backend NAME] [GLOB ...]

Paddle 2.6.2 and 3.3.1 are installed in the cache on first use. Each model is compared on its outputs and on every
variable that Paddle can give.
"""

import argparse
import fnmatch
import functools
import sys
import tempfile
from pathlib import Path

from tests.real_models import model_feed
from tests.runtime.dialects.paddle.agreement import assert_matches, finished
from tests.runtime.dialects.paddle.environments import VERSIONS, with_paddle
from tests.runtime.dialects.paddle.make_fixtures import recorded
from tests.runtime.dialects.paddle.models import (
    EXPORTED,
    LAC,
    OCR,
    as_tensors,
    cases,
    lac_arrays,
    lac_folder,
    ocr_folder,
)

NETWORKS = [
    *("resnet18", "resnet34", "resnet50", "resnet101", "resnet152", "resnext50_32x4d", "wide_resnet50_2"),
    *("mobilenet_v1", "mobilenet_v2", "mobilenet_v3_small", "mobilenet_v3_large"),
    *("shufflenet_v2_x0_25", "shufflenet_v2_x1_0", "shufflenet_v2_x2_0", "shufflenet_v2_swish"),
    *("densenet121", "densenet161", "densenet169", "transformer"),
]


def downloaded(folder, arrays, backend):
    return [assert_matches(finished(folder, as_tensors(arrays), backend=backend), recorded(folder, arrays))]


def exported(spelling, name, backend):
    with tempfile.TemporaryDirectory() as scratch:
        with_paddle(spelling, "export", name, scratch)
        return [assert_matches(finished(scratch, feed, backend=backend), want) for feed, want in cases(Path(scratch))]


def checks():
    for name in OCR:
        yield name, lambda backend, name=name: downloaded(ocr_folder(name), model_feed(name), backend)
    for name in LAC:
        yield f"lac-{name}", lambda backend, name=name: downloaded(lac_folder(name), lac_arrays(name), backend)
    for name in [*EXPORTED, *(f"{spelling}/{network}" for network in NETWORKS for spelling in VERSIONS)]:
        yield name, functools.partial(exported, *name.split("/"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("globs", nargs="*", default=["*"])
    parser.add_argument("--backend", default="numpy")
    arguments = parser.parse_args()
    chosen = {name: check for name, check in checks() if any(fnmatch.fnmatch(name, g) for g in arguments.globs)}
    failures = 0
    for name, check in chosen.items():
        try:
            counts, differences = zip(*check(arguments.backend), strict=True)
            print(f"{name}: {sum(counts):,} variables agree, within {max(differences):.1e}", flush=True)
        except AssertionError as error:
            failures += 1
            print(f"{name}: FAILED {error}", flush=True)
    print(f"{len(chosen) - failures} of {len(chosen)} models match Paddle.")
    return 1 if failures or not chosen else 0


if __name__ == "__main__":
    sys.exit(main())
