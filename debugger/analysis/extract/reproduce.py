"""Run model.onnx on ONNX Runtime, and say whether it does what case.json records.

    pip install numpy onnx onnxruntime
    python reproduce.py [PROVIDER]

PROVIDER is an execution provider, such as CPUExecutionProvider. By default it is the one that case.json names.
The exit status is 0 if it does, and 1 if it does not.
"""

import importlib
import json
import pkgutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

FOLDER = Path(__file__).parent


def read(stem: str, entries: list[dict[str, str]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for index, entry in enumerate(entries):
        data = (FOLDER / "test_data_set_0" / f"{stem}_{index}.pb").read_bytes()
        if entry["kind"] == "sequence":
            values[entry["name"]] = numpy_helper.to_list(onnx.SequenceProto.FromString(data))
        else:
            values[entry["name"]] = numpy_helper.to_array(onnx.TensorProto.FromString(data))
    return values


def has_provider(provider: str) -> bool:
    """A provider that comes as a plug-in, as WebGPU's does, has to be registered first."""
    for module in pkgutil.iter_modules():
        if module.name.startswith("onnxruntime_ep_") and provider not in onnxruntime.get_available_providers():
            library = importlib.import_module(module.name).get_library_path()
            onnxruntime.register_execution_provider_library(module.name, library)
    return provider in onnxruntime.get_available_providers()


def run(case: dict[str, Any]) -> dict[str, Any]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    settings = {"use_tf32": "0"} if case["provider"] == "CUDAExecutionProvider" else {}
    providers = [(case["provider"], settings)]
    session = onnxruntime.InferenceSession(str(FOLDER / "model.onnx"), options, providers, enable_fallback=0)
    names = [entry["name"] for entry in case["outputs"]]
    return dict(zip(names, session.run(names, read("input", case["inputs"])), strict=True))


def error_of(got: Any, expected: Any) -> float:
    """The relative L2 error. It is infinite if the shapes differ, or the places of NaN and Inf."""
    if isinstance(expected, list):
        return max(map(error_of, got, expected), default=0.0) if len(got) == len(expected) else np.inf
    if got.shape != expected.shape or expected.dtype.kind == "O":
        return 0.0 if np.array_equal(got, expected) else np.inf
    got, expected = got.astype(np.complex128), expected.astype(np.complex128)
    finite = np.isfinite(expected)
    if not np.array_equal(got[~finite], expected[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return np.inf
    return float(np.linalg.norm(got[finite] - expected[finite]) / (np.linalg.norm(expected[finite]) or 1))


def check(case: dict[str, Any]) -> tuple[bool, str]:
    runtime = "ONNX Runtime" if case["provider"] == "CPUExecutionProvider" else case["provider"]
    if not has_provider(case["provider"]):
        return False, f"This ONNX Runtime has no {case['provider']}."
    try:
        outputs = run(case)
    except Exception as error:
        text = " ".join(str(error).split())
        unsupported = any(word in text for word in ("NOT_IMPLEMENTED", "INVALID_GRAPH", "not a registered"))
        named = any(form.format(case["op"]) in text for form in ("Name:'{}'", "Node ({})", "Node:{} "))
        return case["fault"] == "error" and named and not unsupported, f"{runtime} fails: {text}"
    if case["fault"] == "error":
        return False, f"{runtime} runs it without an error."
    errors = {name: error_of(outputs[name], value) for name, value in read("output", case["outputs"]).items()}
    worst = max(errors, key=errors.__getitem__)
    if errors[worst] == np.inf:
        return False, f"On {runtime} {json.dumps(worst)} has another shape, or NaN and Inf in other places."
    if errors[worst] > case["tolerance"]:
        return False, f"On {runtime} {json.dumps(worst)} is off by {errors[worst]:.2g} (relative L2)."
    if case["fault"]:
        return True, f"{runtime} gives the same outputs, with NaN and Inf in the same places."
    return True, f"{runtime} gives the same outputs."


if __name__ == "__main__":
    recorded = json.loads((FOLDER / "case.json").read_text())
    if len(sys.argv) > 1:
        recorded["provider"] = sys.argv[1]
    same, account = check(recorded)
    print(f"Recorded: {ascii(recorded['description'])[1:-1]}\n{ascii(account)[1:-1]}")
    sys.exit(0 if same else 1)
