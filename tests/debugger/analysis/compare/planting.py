"""Faults planted at random in the real models: a changed attribute, weight or kernel.

Both sides are the same file here. `benchmarks.planting` passes one side through a converter.
"""

import functools
import gc
from dataclasses import dataclass

import numpy as np

import opstep
from opstep.recording.record import is_port
from opstep.runtime.ops.registry import built_in
from opstep.session import options_of, record_run
from tests.real_models import MODELS, model_feed, model_path

KINDS = ("attribute", "weight", "kernel")
ALTERED = 1e-3
"""A fault counts if some output moves by this much, in relative L2."""


@dataclass
class Planted:
    model: str
    kind: str
    what: str
    ops: set[str]
    """The op that was changed, or those that read the weight."""
    session: opstep.Session


@functools.lru_cache(maxsize=2)
def healthy(model, backend):
    session = opstep.debug(model_path(model), model_feed(model), backend=backend)
    session.cont()
    return session


def change_attribute(session, step, rng):
    name = rng.choice(sorted(step.op.attrs))
    old = step.op.attrs[name]
    if isinstance(old, float):
        new = old * rng.choice([0.5, 2.0, 1e6 if old < 1e-3 else 1.1])
    elif isinstance(old, int):
        new = old + int(rng.choice([-1, 1]))
    elif isinstance(old, tuple) and all(isinstance(item, int) for item in old):
        new = list(old)  # Moving one from here to there keeps the sum of pads, and swapping keeps a permutation.
        i, j = rng.integers(len(old), size=2)
        new[i], new[j] = (old[j], old[i]) if rng.random() < 0.5 else (old[i] + 1, old[j] - 1)
    else:
        choices = {"nearest": "linear", "asymmetric": "align_corners", "floor": "ceil", "reflect": "edge"}
        new = choices.get(old, old) if isinstance(old, str) else old
    session.set_op(step.op.name, {name: new})
    return f"{name}={new}", {step.op.name}


def spoiled(array, how, size, seed):
    rng, result = np.random.default_rng(seed), array.astype(np.float64)
    if how == "scaled":
        result *= 1 + size
    elif how == "noisy":
        result += size * np.sqrt(np.mean(result**2)) * rng.standard_normal(result.shape)
    elif how == "a slice zeroed":
        np.atleast_1d(result)[..., rng.integers(result.shape[-1] if result.ndim else 1)] = 0
    else:
        result = np.roll(result, 1)
    if array.dtype.kind in "iu":
        result = np.clip(np.rint(result), np.iinfo(array.dtype).min, np.iinfo(array.dtype).max)
    return np.asarray(result).astype(array.dtype)


def some_damage(rng):
    return rng.choice(["scaled", "noisy", "a slice zeroed", "shifted"]), 10 ** rng.uniform(-2.5, 0), rng.integers(1000)


def weights_of(step):
    return [ref for ref in step.inputs if ref.key < 0 and ref.name and ref.dtype in (np.float32, np.int8, np.uint8)]


def change_weight(session, step, rng):
    ref, damage = rng.choice(weights_of(step)), some_damage(rng)
    session.seek(step.position if len(step.occurrence) > 1 else 0)
    session.set(ref.name, spoiled(np.asarray(ref.pinned), *damage))
    return f"{ref.name} {damage[0]}", {op.name for _, op in session.program.block.walk() if ref.name in op.inputs}


def change_kernel(session, step, rng):
    op, damage = step.op, some_damage(rng)
    kernel = built_in(op.domain, op.type, op.version)
    extra = {"n_outputs": len(op.outputs)} if "n_outputs" in (kernel.keywords or ()) else {}

    def faulty(*inputs, **attrs):
        result = kernel.function(*inputs, **attrs, **extra)
        first, *rest = result if isinstance(result, tuple) else (result,)
        return (spoiled(np.asarray(first), *damage), *rest)

    session.set_op(op.name, function=faulty)
    return damage[0], {op.name}


CHANGES = {
    "attribute": (change_attribute, lambda step: step.op.attrs),
    "weight": (change_weight, weights_of),
    "kernel": (change_kernel, lambda step: step.outputs[0].dtype in (np.float32, np.int32, np.uint8)),
}


def is_altered(outputs, expected):
    for name, right in expected.items():
        got = outputs[name]
        if got.shape != right.shape or not np.linalg.norm(got - right) <= ALTERED * np.linalg.norm(right):
            return True
    return False


def plant(model, kind, rng, attempts=40):
    """A fault that leaves the model running and alters its output, or None if none is found."""
    base = healthy(model, "numpy")
    change, suits = CHANGES[kind]
    steps = [step for step in record_run(base).steps if not step.opener and not is_port(step.op) and suits(step)]
    for _ in range(attempts):
        step = steps[rng.integers(len(steps))]
        session = opstep.debug(options_of(base).program, model_feed(model))
        try:
            what, ops = change(session, step, rng)
        except opstep.Error:
            continue
        if session.cont().reason == "done" and is_altered(session.outputs, base.outputs):
            return Planted(model, kind, f"{step.op}: {what}", ops, session)
    return None


def trials(seed, count, models=tuple(MODELS)):
    """Each fault with its comparison. The reference is on ONNX Runtime, so every op differs by some rounding."""
    rng = np.random.default_rng(seed)
    for model in sorted(models[index % len(models)] for index in range(count)):
        while not (planted := plant(model, rng.choice(KINDS), rng)):
            pass
        gc.collect()
        yield planted, opstep.compare(planted.session, healthy(model, "onnxruntime"))


def is_found(planted, result):
    return result.culprit is not None and result.culprit is result.rows[0].op and result.culprit.name in planted.ops
