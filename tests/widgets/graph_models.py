"""Programs for the graph's tests. The browser tests' kernel imports them too."""

import numpy as np

import opstep
from tests.widgets import models


def bad_root():
    """Of three modules, the second takes the root of a negative number. `aside` is off the path."""
    names = [f"/net/layer.{i}/n{j}" for i in range(3) for j in range(40)]
    nodes = models.chain_nodes(names)
    nodes[44] = (names[44], "Sqrt", ["v43"], "v44")
    return models.session_of([("aside", "Abs", ["x"], "unused"), *nodes])


def with_gradients():
    b = opstep.Builder()
    x = b.feed("x", "float32", [2, 3])
    root = b.op("Sqrt", b.op("Tanh", x, name="squash"), name="root")
    b.fetch(b.op("ReduceSum", root, name="total"), "loss")
    return opstep.debug(opstep.append_backward(b.build(), loss="loss", wrt=["x"]), np.ones((2, 3), np.float32))


def deadlocked():
    """The task waits to send on one channel, and the main task to receive from another."""
    b = opstep.Builder()
    x = b.feed("x", "float32", [2])
    jobs, results = b.channel("float32", name="jobs"), b.channel("float32", capacity=2, name="results")
    with b.go(name="worker"):
        b.send(jobs, b.op("Tanh", x, name="squash"), name="give")
    b.fetch(b.recv(results, name="take")[0], "y")
    return opstep.debug(b.build(), np.float32([1, 2]))


def reshaping():
    model = models.parse("""
        reshaping (float[2, 3] x) => (float[3, 2] y) <int64[2] swap = {1, 0}, int64[1] one = {1}> {
            ["shape"] s = Shape(x)
            ["swap"] swapped = Gather(s, swap)
            ["reshape"] r = Reshape(x, swapped)
            ["width"] w = Gather(s, one)
            ["cast"] scale = Cast<to = 1>(w)
            ["divide"] y = Div(r, scale)
        }""")
    return opstep.debug(model, np.float32([[1, 2, 3], [4, 5, -6]]))


def funnel(width):
    """One op with `width` consumers, which one op adds up."""
    spokes = [(f"n{i}", "Neg", ["hub"], f"v{i}") for i in range(width)]
    return models.session_of([("hub", "Abs", ["x"], "hub"), *spokes, ("sum", "Sum", [row[3] for row in spokes], "y")])
