"""Sessions with findings, channels, layouts and sequences. The browser tests' kernel imports them too."""

import threading
import time

import numpy as np

import opstep
from tests.widgets import models


def broken():
    """A NaN is born at `root[1, 2]`, in a loop's second iteration."""
    model = models.parse("""
        broken (float[2, 3] x) => (float[2, 3] y) <int64 trips = {3}, bool go = {1}, float one = {1}> {
            ["loop"] last = Loop<body = body (int64 i, bool going, float[2, 3] v) => (bool again, float[2, 3] root) {
                ["lower"] less = Sub(v, one)
                ["sqrt"] root = Sqrt(less)
                ["keep"] again = Identity(going)
            }>(trips, go, x)
            ["negate"] y = Neg(last)
        }""")
    return opstep.debug(model, {"x": np.float32([[900, 900, 900], [900, 900, 1.25]])})


def stuck(name="jobs"):
    """A producer fills a buffer of two pairs and waits, while the main task waits on another channel."""
    b = opstep.Builder()
    x = b.feed("x", "float32", [2])
    jobs = b.channel((("int64", []), ("float32", [2])), capacity=2, name=name)
    results = b.channel("float32", name="results")
    with b.go(name="producer"):
        for i in range(3):
            b.send(jobs, (i, x), name=f"send{i}")
    b.fetch(b.recv(results, name="take")[0], "y")
    return opstep.debug(b.build(), {"x": np.float32([1.5, 2])})


def racing():
    """Two tasks run the one op "offer", each with its own number. The main task gives the first that arrives."""
    b = opstep.Builder()
    gate, out = b.channel("int64", name="gate"), b.channel("int64", capacity=2, name="out")

    def start(i):
        with b.go(name="runner"):
            b.recv(gate, name="wait")
            b.send(out, i, name="offer")
        return i + 1

    b.while_loop(lambda i: i < 2, start, 0)
    b.close(gate, name="open")
    b.fetch(b.recv(out, name="first")[0], "y")
    return opstep.debug(b.build(), {})


def picture(height=48, width=64):
    """Red rises to the right and green downwards."""
    down, across = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    return np.float32([[across, down, np.hypot(down - 0.5, across - 0.5) < 0.25]])


def laid_out():
    b = opstep.Builder()
    x = b.feed("x", "float32", [1, 3, None, None], layout="NC4HW4")
    b.fetch(b.op("Mul", x, x, name="square"), "y", layout="NHWC")
    return opstep.debug(b.build(), {"x": picture()})


def sequences(array, lod):
    b = opstep.Builder()
    b.fetch(-b.feed("x", "float32"), "y")
    session = opstep.debug(b.build(), {"x": opstep.Tensor(np.float32(array), lod=lod)})
    session.step()
    return session


def listed():
    model = models.parse("g (seq(float[2]) q) => (float[6] y) { y = ConcatFromSequence<axis = 0>(q) }")
    session = opstep.debug(model, {"q": list(np.float32([[1, 2], [3, 4], [5, 6]]))})
    session.step()
    return session


def rooted(array):
    return opstep.debug(models.parse("g (float[n, m] x) => (float[n, m] y) { y = Sqrt(x) }"), array)


def slow():
    """Its run takes a second."""
    session = models.doubling()
    session.set_op("double", function=lambda a, b: time.sleep(0.2) or a + b)
    session.run_to("double")
    return session


def deaf_to_threads(widget):
    """As in Colab, what a background thread sends never reaches the page. `widget.lost` counts those messages."""
    send, widget.lost = widget.comm.send, 0

    def send_or_lose(*args, **kwargs):
        if threading.current_thread().name.startswith(("opstep", "Thread-")):
            widget.lost += 1
        else:
            send(*args, **kwargs)

    widget.comm.send = send_or_lose
    return widget
