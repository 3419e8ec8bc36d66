"""Runtimes to hand to `check_runtime`. As a script, this is a command for `opstep check-runtime`."""

import sys

import numpy as np
import onnx
import onnxruntime


def on_cpu(model, feed):
    """ONNX Runtime with all its optimisations."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return dict(zip([output.name for output in model.graph.output], session.run(None, feed), strict=True))


def on_webgpu(model, feed):
    """The plug-in must have been registered, as asking opstep for the backend does."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["WebGpuExecutionProvider"])
    return dict(zip([output.name for output in model.graph.output], session.run(None, feed), strict=True))


def on_openvino(model, feed, precision="f32"):
    sys.modules["openvino_telemetry"] = None  # Importing openvino would otherwise report to a server.
    import openvino

    core = openvino.Core()
    settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": 1}
    compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", settings)
    used = {name for port in compiled.inputs for name in port.names}
    results = compiled({name: array for name, array in feed.items() if name in used})
    return {output.name: results[n] for n, output in enumerate(model.graph.output)}


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


def miscomputing(**wrong_types):
    """A runtime that runs the ops of these names as ops of another type."""

    def run(model, feed):
        for node in nodes_of(model.graph):
            node.op_type = wrong_types.get(node.name, node.op_type)
        return on_cpu(model, feed)

    return run


def misfusing(first, second, wrong_type):
    """A runtime that fuses these two op types where nothing else needs the value between, and gets that wrong."""

    def run(model, feed):
        graph = model.graph
        for node in [node for node in graph.node if node.op_type == first]:
            readers = [reader for reader in graph.node if node.output[0] in reader.input]
            is_exposed = any(output.name == node.output[0] for output in graph.output)
            if [reader.op_type for reader in readers] == [second] and not is_exposed:
                readers[0].op_type = wrong_type
        return on_cpu(model, feed)

    return run


if __name__ == "__main__":
    model_file, inputs_file, outputs_file = sys.argv[1:]
    np.savez(outputs_file, **misfusing("Mul", "Add", "Sub")(onnx.load(model_file), dict(np.load(inputs_file))))
