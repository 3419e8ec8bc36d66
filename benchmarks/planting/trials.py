"""The pairs of models, and one trial: plant a fault, compare, and score the answer."""

import functools
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime

import opstep
from benchmarks.planting import faults, models, tools
from tests.real_models import cached

PAIRS = [
    *((name, "optimized reference") for name in ("minilm", "t5", "ocr-cls", "ocr-rec", "ocr-det")),
    *((name, "optimized session") for name in ("minilm", "ocr-cls")),
    *((name, "quantized") for name in ("minilm", "ocr-cls", "resnet")),
    *((name, exporter) for name in models.IN_TORCH for exporter in ("torchscript", "dynamo")),
    ("minilm", "both exporters"),
    *((name, "channels last") for name in ("ocr-cls", "ocr-det", "resnet")),
]
MOST_SUSPECTS = 5
ALTERED = 1e-3
"""A fault counts if it moves an output by this much, in relative L2."""
OUTWEIGHS = 2
"""Before quantizing, it must move it so many times as far as quantizing does. Else a quantizer is the right answer."""


@dataclass
class Pair:
    model: onnx.ModelProto
    """The session's model before a fault is planted, and before it is quantized."""
    feed: dict
    reference: object
    expected: np.ndarray
    least: float


@functools.lru_cache(maxsize=1)
def pair_of(name, tool):
    feed = own_feed = models.feeds(name)[0]
    if tool in ("torchscript", "dynamo"):
        model, reference = models.exported(name, tool), models.module(name)
    elif tool == "both exporters":
        model, reference = models.exported(name, "dynamo"), tools.nameless(models.exported(name, "torchscript"))
    elif tool == "optimized reference":
        model, reference = models.original(name), tools.nameless(_converted(name, tools.optimized))
    elif tool == "optimized session":
        model, reference = tools.nameless(_converted(name, tools.optimized)), models.original(name)
    elif tool == "quantized":
        model = reference = tools.with_initializers(_converted(name, tools.prepared))
    else:
        model, reference = tools.channels_last(models.original(name)), tools.nameless(models.original(name))
        own_feed = tools.last_feed(feed)
    if isinstance(reference, onnx.ModelProto):
        reference = opstep.debug(reference, feed)
        reference.cont()
    expected, least = _output(model, own_feed), ALTERED
    if tool == "quantized":
        least = OUTWEIGHS * _error(_output(tools.quantized(model, models.feeds(name)), feed), expected)
    return Pair(tools.with_initializers(model), own_feed, reference, expected, least)


def healthy(name, tool):
    pair = pair_of(name, tool)
    model = tools.quantized(pair.model, models.feeds(name)) if tool == "quantized" else pair.model
    return opstep.compare(opstep.debug(model, pair.feed), pair.reference)


def trial(name, tool, rng):
    """A fault's kind, the fault and the comparison. The analysis gets two models and a feed, and nothing else."""
    pair = pair_of(name, tool)
    kind, fault, model = _plant(pair, rng)
    if tool == "quantized":
        changed = [node for node in model.graph.node if node.name in fault.ops]
        model = tools.quantized(model, models.feeds(name))
        # The quantizer drops a ReLU or a clip, and does its work itself.
        kept = {node.name for node in model.graph.node}
        fault.ops |= {f"{node.output[0]}_QuantizeLinear" for node in changed if node.name not in kept}
    return kind, fault, opstep.compare(opstep.debug(model, pair.feed), pair.reference)


def score(fault, result):
    if result.culprit:
        return "culprit" if result.culprit.name in fault.ops and not fault.is_gap else "accused"
    found = fault.ops & {op.name for op in result.suspects}
    return "suspect" if found and len(result.suspects) <= MOST_SUSPECTS else "missed"


def _plant(pair, rng):
    """A fault that leaves the model running, with an output that is finite and altered."""
    while True:
        change = faults.KINDS[rng.choice(len(faults.KINDS), p=faults.SHARES)]
        model, attempts = tools.copied(pair.model), 0
        for index in rng.permutation(len(model.graph.node)):
            if fault := change(model.graph, model.graph.node[index], rng):
                output = _output(model, pair.feed)
                if output is not None and np.isfinite(output).all() and _error(output, pair.expected) > pair.least:
                    return change.__name__, fault, model
                model, attempts = tools.copied(pair.model), attempts + 1
            if attempts == 8:
                break


def _output(model, feed):
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), tools.session_options("DISABLE_ALL"))
        return session.run(None, feed)[0]
    except Exception:  # ONNX Runtime's exceptions share no other base.
        return None


def _error(output, expected):
    if output.shape != expected.shape:
        return np.inf
    return np.linalg.norm(np.float64(output) - expected) / np.linalg.norm(expected)


def _converted(name, tool):
    def make(folder):
        onnx.save(tool(models.original(name)), folder / "m.onnx")

    return onnx.load(cached(f"planting-{name}-{tool.__name__}", make) / "m.onnx")
