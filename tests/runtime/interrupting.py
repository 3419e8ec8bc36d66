"""Interrupts opstep with real signals, and then checks that it still works. `test_interrupts.py` runs this."""

import contextlib
import faulthandler
import gc
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import opstep
from tests.programs import nested, parse


def model_with_weights(folder):
    """Its results are large enough for the buffer pool, and its weight is read from a file when first needed."""
    model = parse("""g (float[1024, 128] x) => (float[1024, 128] y) {
        [product] a = MatMul(x, w)  [act] b = Relu(a)  [sum] c = Add(b, x)  [root] y = Sqrt(c) }""")
    weight = np.random.default_rng(0).standard_normal((128, 128), np.float32)
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    return folder / "model.onnx", {"x": np.random.default_rng(1).standard_normal((1024, 128), np.float32)}


def jobs(folder):
    """Each gives a result that an earlier interrupt must not change."""
    path, feed = model_with_weights(folder)
    program, loops = opstep.load(path), nested()
    session, reference = opstep.debug(program, feed), opstep.run(program, feed)

    def step():
        session.restart()
        session.cont()
        return session.outputs

    def save():
        opstep.load(path).save(folder / "saved")
        return opstep.run(folder / "saved", feed)

    return {
        "run": lambda: (opstep.run(path, feed), opstep.run(*loops)),
        "step": step,
        "look": lambda: [len(session.ready) for _ in range(500)],
        "save": save,
        "diagnose": lambda: str(opstep.diagnose(program, feed).culprit),
        "compare": lambda: str(opstep.compare(opstep.debug(program, feed), reference).culprit),
    }


def interrupt(job, delay):
    """A session takes the signal for a pause, after which it has no outputs. An analysis returns what it has."""
    with contextlib.suppress(KeyboardInterrupt, opstep.Error):
        try:
            signal.setitimer(signal.ITIMER_REAL, delay)
            job()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def main(folder, rounds):
    faulthandler.dump_traceback_later(20 + rounds, exit=True)  # A hang then shows where it is.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sent = []
    signal.signal(signal.SIGALRM, lambda *_: sent.append(True) or signal.raise_signal(signal.SIGINT))
    rng = random.Random(0)
    for name, job in jobs(folder).items():
        expected, start = job(), time.perf_counter()
        job()
        seconds = time.perf_counter() - start
        sent.clear()
        for _ in range(rounds):
            interrupt(job, rng.uniform(1e-5, seconds))
            assert gc.isenabled(), name
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler, name
        # Another thread would wait for ever on a lock that this one still holds.
        np.testing.assert_equal(ThreadPoolExecutor(1).submit(job).result(), expected, name)
        np.testing.assert_equal(job(), expected, name)
        print(name, len(sent), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
