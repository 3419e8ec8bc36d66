"""Writes the committed fixtures again, with Paddle.

python -m tests.runtime.dialects.paddle.make_fixtures [FIXTURE ...]
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.runtime.dialects.paddle.environments import with_paddle
from tests.runtime.dialects.paddle.models import EXPORTED, FIXTURES, LAC, lac_arrays, lac_folder


def recorded(model, arrays):
    """Every variable of a legacy model, as Paddle computes it."""
    with tempfile.TemporaryDirectory() as scratch:
        feed, expected = Path(scratch, "feed.npz"), Path(scratch, "expected.npz")
        np.savez(feed, **arrays)
        with_paddle("legacy", "record", model, feed, expected)
        return dict(np.load(expected))


def main(names):
    for name in names:
        if name in LAC:  # The model is downloaded. Of what it computes, only the narrow tensors are kept.
            values = recorded(lac_folder(name), lac_arrays(name))
            narrow = {key: value for key, value in values.items() if values[key.removesuffix("@lod")].size < 1500}
            np.savez_compressed(FIXTURES / f"{name}.npz", **narrow)
        else:
            shutil.rmtree(FIXTURES / name, ignore_errors=True)
            with_paddle(name.split("/")[0], "export", name.split("/")[1], FIXTURES / name)


if __name__ == "__main__":
    main(sys.argv[1:] or [*EXPORTED, *LAC])
