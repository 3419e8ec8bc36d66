"""Holding a finished session against all that Paddle computed."""

import numpy as np

import opstep
from tests.oracle import OUTPUT_TOLERANCES, assert_close
from tests.runtime.dialects.paddle.models import as_tensors


def finished(model, feed, **options):
    session = opstep.debug(model, feed, **options)
    stop = session.cont()
    assert session.done, stop.message
    return session


def assert_matches(session, expected):
    """Gives how many variables agree, and the largest difference as a share of its tensor's largest magnitude."""
    assert list(session.outputs) == expected["@outputs"].tolist()
    tensors, worst = as_tensors(expected), 0.0
    for name, want in tensors.items():
        got = session.scope[name]
        assert_close(got, want, OUTPUT_TOLERANCES, name)
        assert got.lod == want.lod, name
        if want.dtype.kind == "f":
            finite = np.isfinite(want.numpy())
            if largest := np.abs(want.numpy()[finite]).max(initial=0):
                worst = max(worst, float(np.abs(got.numpy()[finite] - want.numpy()[finite]).max() / largest))
    return len(tensors), worst
