"""`sweep`, on each kind of executor."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import numpy as np
import onnx
import pytest

import opstep
from tests.programs import parse

MODEL = parse("""
    g (float[n] x, int64 i) => (float y) {
        [square] s = Mul(x, x) [mean] m = ReduceMean(s) [root] r = Sqrt(m) [divide] q = Div(x, r)
        [pick] y = Gather(q, i)
    }""")
ROWS = [([1, 2], 0), ([0, 0], 0), ([300, 1], 0), ([3, 4], 1), ([1, 2], 5), ([500, 1], 0)]
FEEDS = [{"x": np.float32(x), "i": np.array(i)} for x, i in ROWS]


@contextmanager
def dask_executor():
    from distributed import Client, LocalCluster

    options = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    with (
        LocalCluster(scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client.get_executor()


EXECUTORS = {
    "none": nullcontext,
    "threads": lambda: ThreadPoolExecutor(2),
    "processes": lambda: ProcessPoolExecutor(2, multiprocessing.get_context("spawn")),
    "dask": dask_executor,
}


@pytest.mark.parametrize("kind", EXECUTORS)
def test_it_finds_the_feeds_that_fail(kind, tmp_path):
    onnx.save(MODEL, tmp_path / "m.onnx")
    with EXECUTORS[kind]() as executor:
        for source in (MODEL, tmp_path / "m.onnx"):
            result = opstep.sweep(source, iter(FEEDS), executor=executor, precision="float16")
            culprits = {key: fault.op.name for key, fault in result.failures.items()}
            assert culprits == {1: "divide", 2: "square", 4: "pick", 5: "square"}
    assert (result.count, result.ok) == (6, False)
    assert result.findings[0].message.startswith("Feed 2 and 1 more")
    assert 'the feed "i" = 5' in result.failures[4].message
    assert result.session.position == result.findings[0].position
    assert result.session.scope["x"][0] == 300
    assert json.loads(json.dumps(result.to_dict()))["failures"]["4"]["op"] == "pick"


def test_labels_and_feeds_that_do_not_fit():
    with pytest.warns(UserWarning, match="does not fit"):
        result = opstep.sweep(MODEL, {"good": FEEDS[0], "short": {"x": [1.0]}, "long": [[1.0], 0, 0]})
    assert {key: fault.kind for key, fault in result.failures.items()} == {"short": "feed", "long": "feed"}
    assert result.failures["short"].op.name == "feed:i"
    healthy = opstep.sweep(MODEL, FEEDS[:1])
    assert healthy.ok and healthy.session is None


def test_an_interrupt_gives_the_failures_so_far():
    def feeds():
        yield from FEEDS[:2]
        raise KeyboardInterrupt

    result = opstep.sweep(MODEL, feeds())
    assert (result.interrupted, result.count, list(result.failures)) == (True, 2, [1])


def test_bad_arguments():
    with pytest.raises(opstep.Error, match="use diagnose"):
        opstep.sweep(MODEL, FEEDS[0])
    with pytest.raises(opstep.Error, match=r"concurrent\.futures"):
        opstep.sweep(MODEL, FEEDS, executor=4)
    with ProcessPoolExecutor(1) as executor, pytest.raises(opstep.Error, match="Give its path"):
        opstep.sweep(opstep.load(MODEL), FEEDS, executor=executor)
