"""ONNX's node cases on WebGPU. A case may miss only where ONNX Runtime, given the whole case, misses it too."""

from collections import Counter, defaultdict

import pytest

import opstep
from opstep.analysis.compare.agreement import agree, default_tolerance
from opstep.runtime.dialects.onnx.ort_providers import WEBGPU, new_session
from tests.backends import Recording, webgpu_or_skip

pytestmark = pytest.mark.slow


def miss_of(cases, case, backend):
    """How the stepped case misses its stored outputs, and whether ONNX Runtime's own run of it passes."""
    ((inputs, outputs),) = case.data_sets
    feed = dict(zip([value.name for value in case.model.graph.input], map(cases.plain, inputs), strict=True))
    expected = dict(zip([value.name for value in case.model.graph.output], map(cases.plain, outputs), strict=True))
    tolerance = default_tolerance(getattr(value, "dtype", None) for value in expected.values())
    try:
        stepped = opstep.run(case.model, feed, backend=backend)
        kind = "miss by rounding" if agree(stepped, expected, tolerance).ok else "are wrong"
    except opstep.Error:
        kind = "fail with an error"
    try:
        cases.check(case, new_session(case.model, WEBGPU).run(None, feed), list(expected.values()))
    except AssertionError:
        return kind, "misses too"
    except Exception:
        return kind, "cannot run it"
    return kind, "passes"


def test_node_cases(capsys):
    backend = webgpu_or_skip()
    from tests.runtime.dialects.onnx.kernels import test_node_cases as cases  # Making them takes seconds.

    passed, missed = Counter(), defaultdict(list)
    for case in cases.CASES:
        if cases.excluded(case):
            continue
        recording = Recording(backend)
        try:
            cases.run_case(case, recording)
        except (AssertionError, opstep.Error):
            where = "with an op elsewhere" if recording.fallbacks else "on WebGPU"
            missed[where, *miss_of(cases, case, backend)].append(case.name.removeprefix("test_"))
        else:
            passed["with an op elsewhere" if recording.fallbacks else "on WebGPU"] += 1
    with capsys.disabled():
        print(f"\nOf {len(cases.CASES):,} node cases, these pass: {dict(passed)}")
        for (where, kind, whole), names in sorted(missed.items()):
            print(f"{len(names)} {kind} {where}, and the whole run {whole}: {' '.join(names)}")
    assert passed["on WebGPU"] > len(cases.CASES) / 3
    assert not [names for (_, _, whole), names in missed.items() if whole == "passes"]
