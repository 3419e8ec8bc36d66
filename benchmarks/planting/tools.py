"""What converters do to a model. Each function takes an ONNX model and returns another."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from tests.real_models import prepare_for_quantizing, quantize

_CHANNELS_FIRST = {"Conv", "ConvTranspose", "BatchNormalization", "MaxPool", "AveragePool", "GlobalAveragePool"}
_ANY_LAYOUT = {"Add", "Sub", "Mul", "Div", "Relu", "Clip", "Sigmoid", "HardSigmoid", "Identity"}


def session_options(level):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_{level}")
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return options


def optimized(model):
    """By ONNX Runtime, with its fusions."""
    with tempfile.TemporaryDirectory() as folder:
        options = session_options("ENABLE_EXTENDED")
        options.optimized_model_filepath = f"{folder}/m.onnx"
        onnxruntime.InferenceSession(model.SerializeToString(), options)
        return onnx.load(options.optimized_model_filepath)


def prepared(model):
    with tempfile.TemporaryDirectory() as folder:
        prepare_for_quantizing(model, f"{folder}/m.onnx")
        return onnx.load(f"{folder}/m.onnx")


def quantized(model, feeds):
    """By ONNX Runtime's static quantizer. In a transformer only the products are quantized, as is usual."""
    is_transformer = "input_ids" in feeds[0]
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        quantize(source, target, feeds, per_channel=True, op_types_to_quantize=["MatMul"] if is_transformer else None)
        return onnx.load(target)


def nameless(model):
    """No op, weight or computed variable keeps its name, and no op its module path. The feeds keep theirs."""
    model = copied(model)
    graph = model.graph
    names = {"": ""} | {info.name: info.name for info in graph.input}
    for number, node in enumerate(graph.node):
        node.name, node.doc_string = f"n{number}", ""
        del node.metadata_props[:]
        for side in (node.input, node.output):
            side[:] = [names.setdefault(name, f"t{len(names)}") for name in side]
    for entry in (*graph.initializer, *graph.output):
        entry.name = names.setdefault(entry.name, f"t{len(names)}")
    del graph.value_info[:]
    return model


def channels_last(model):
    """The feed and every elementwise op on images become NHWC, with transposes around the ops that need NCHW.

    No installed converter does this to a float model, so it is done here.
    """
    model = with_initializers(model)
    graph = model.graph
    weights = {weight.name: numpy_helper.to_array(weight) for weight in graph.initializer}
    nodes, image = [], graph.input[0]
    sizes = [size.dim_value or f"open{axis}" for axis, size in enumerate(image.type.tensor_type.shape.dim)]
    sizes = [size if isinstance(size, str) or size > 0 else None for size in sizes]
    image.CopyFrom(helper.make_tensor_value_info(image.name, onnx.TensorProto.FLOAT, [sizes[a] for a in (0, 2, 3, 1)]))
    last = {image.name}

    def turned(name, order, result=None):
        result = result or f"{name}/turned{len(nodes)}"
        nodes.append(helper.make_node("Transpose", [name], [result], f"Transpose.{len(nodes)}", perm=order))
        return result

    def as_last(name):
        if name in last or not name or weights[name].size == 1:
            return name
        array = weights[name].reshape((1,) * (4 - weights[name].ndim) + weights[name].shape)
        graph.initializer.append(numpy_helper.from_array(array.transpose(0, 2, 3, 1), f"{name}/last{len(nodes)}"))
        return graph.initializer[-1].name

    outputs = {output.name for output in graph.output}
    for node in graph.node:
        computed = [name for name in node.input if name and name not in weights]
        inner = node.output[0] not in outputs
        if node.op_type in _ANY_LAYOUT and inner and computed and all(name in last for name in computed):
            node.input[:] = map(as_last, node.input)
            nodes.append(node)
            last.add(node.output[0])
            continue
        node.input[:] = [turned(name, [0, 3, 1, 2]) if name in last else name for name in node.input]
        nodes.append(node)
        if node.op_type in _CHANNELS_FIRST and inner:
            result, node.output[0] = node.output[0], node.output[0] + "/first"
            last.add(turned(node.output[0], [0, 2, 3, 1], result))
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)
    return model


def last_feed(feed):
    return {name: np.ascontiguousarray(array.transpose(0, 2, 3, 1)) for name, array in feed.items()}


def with_initializers(model):
    """A copy whose Constant nodes have become weights, and which declares no shapes but those of its feeds."""
    model = copied(model)
    graph = model.graph
    for node in [node for node in graph.node if node.op_type == "Constant" and node.attribute[0].name == "value"]:
        graph.initializer.append(node.attribute[0].t)
        graph.initializer[-1].name = node.output[0]
        graph.node.remove(node)
    del graph.value_info[:]
    for output in graph.output:
        output.type.tensor_type.ClearField("shape")
    model.ir_version = max(model.ir_version, 4)
    return model


def copied(model):
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy
