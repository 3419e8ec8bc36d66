"""Small models for the tests of compare, and what the tests ask of a result."""

import numpy as np
import onnx

import opstep
from tests.programs import parse


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def model(head, body, opset=18, **weights):
    """Each op that is not named in the text gets the name of its first output."""
    proto = parse(f"g {head} {{ {body} }}", opset=opset)
    for name, weight in weights.items():
        array = np.float32(weight) if isinstance(weight, float) else np.asarray(weight)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    for node in proto.graph.node:
        node.name = node.name or node.output[0]
    return proto


def compare(ours, theirs, feed, their_feed=None, **options):
    reference = opstep.debug(theirs, feed if their_feed is None else their_feed)
    return opstep.compare(opstep.debug(ours, feed), reference, **options)


def answer(result):
    """The culprit's name, or else a list of the suspects' names."""
    if result.culprit:
        assert result.suspects == [result.culprit]
        return result.culprit.name
    return [op.name for op in result.suspects]


def differing(result):
    return [row.op.name for row in result.rows if row.verdict == "differs"]


def said(result):
    return " ".join([result.summary, *(f"{finding.message} {finding.advice}" for finding in result.findings)])
