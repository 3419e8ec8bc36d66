"""NNCF's accuracy control, in an environment without opstep: `with_nncf.py FLOAT LINES OUTPUT MAX_DROP`.

LINES is an .npz file with the arrays "calibration" and "validation". It prints its CPU seconds and its validation runs.
"""

import sys
import time

import nncf
import numpy as np
import onnx
import onnxruntime


class OneThread(onnxruntime.SessionOptions):
    """NNCF opens sessions of its own, whose idle threads would spin and be counted as its CPU time."""

    def __init__(self) -> None:
        super().__init__()
        self.intra_op_num_threads, self.log_severity_level = 1, 4


def main(source: str, lines: str, target: str, max_drop: str) -> None:
    model, arrays, runs = onnx.load(source), np.load(lines), 0
    onnxruntime.SessionOptions, options = OneThread, OneThread()
    reference = onnxruntime.InferenceSession(source, options)
    items = [(line, reference.run(None, {"x": line})[0]) for line in arrays["validation"]]

    def validate(candidate: onnx.ModelProto, dataset: list) -> tuple[float, list[float]]:
        nonlocal runs
        session = onnxruntime.InferenceSession(candidate.SerializeToString(), options)
        scores = []
        for line, expected in dataset:
            (got,) = session.run(None, {"x": line})
            scores.append(1 - float(np.linalg.norm(got - expected) / np.linalg.norm(expected)))
        runs += len(scores)
        return min(scores), scores

    start = time.process_time()
    repaired = nncf.quantize_with_accuracy_control(
        model,
        nncf.Dataset(list(arrays["calibration"]), lambda line: {"x": line}),
        nncf.Dataset(items, lambda item: {"x": item[0]}),
        validate,
        max_drop=float(max_drop),
    )
    seconds = time.process_time() - start
    onnx.save(repaired, target)
    print(seconds, runs)


if __name__ == "__main__":
    main(*sys.argv[1:])
