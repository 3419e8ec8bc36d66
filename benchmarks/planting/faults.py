"""Each fault changes one node of an ONNX model in place. It returns what it did, or None if it does not apply."""

from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

_OTHER_TYPES = {
    "Add": ["Sub", "Mul"],
    "Sub": ["Add"],
    "Mul": ["Add"],
    "Div": ["Mul"],
    "Relu": ["Abs", "LeakyRelu", "Softplus"],
    "Erf": ["Tanh"],
    "Sigmoid": ["Tanh", "Softsign"],
    "Sqrt": ["Abs"],
    "Softmax": ["LogSoftmax"],
    "ReduceMean": ["ReduceMax", "ReduceSum"],
    "GlobalAveragePool": ["GlobalMaxPool"],
}


@dataclass
class Fault:
    what: str
    ops: set[str]
    """The node that was changed. Where one was removed, those on both sides of it."""
    is_gap: bool = False


def attribute(graph, node, rng):
    if not node.attribute:
        return None
    chosen = node.attribute[rng.integers(len(node.attribute))]
    old = helper.get_attribute_value(chosen)
    if isinstance(old, float):
        new = old * float(rng.choice([0.5, 2.0, 1e9 if old < 1e-9 else 1e3 if old < 1e-3 else 1.2]))
    elif isinstance(old, int):
        new = old + int(rng.choice([-1, 1]))
    elif isinstance(old, list) and old and isinstance(old[0], int):
        new, (i, j) = list(old), rng.integers(len(old), size=2)
        if rng.random() < 0.5:
            new[i], new[j] = old[j], old[i]
        else:
            new[i], new[j] = old[i] + 1, old[j] - 1
    else:
        return None
    chosen.CopyFrom(helper.make_attribute(chosen.name, new))
    return Fault(f"{chosen.name} is {new}, not {old}", {node.name})


def weight(graph, node, rng):
    def spoil(array):
        how, size = rng.choice(["scaled", "noisy", "a slice zeroed", "rolled"]), 10 ** rng.uniform(-1.5, 0)
        if how == "scaled":
            return how, array * (1 + size)
        if how == "noisy":
            return how, array + size * np.sqrt(np.mean(array**2)) * rng.standard_normal(array.shape)
        if how == "rolled":
            return how, np.roll(array, 1)
        array = array.copy()
        array[rng.integers(len(array))] = 0
        return how, array

    return _change_constant(graph, node, rng, lambda array: array.size > 1, spoil)


def constant(graph, node, rng):
    def spoil(array):
        new = array * rng.choice([0.5, 0.8, 1.25, 2]) if abs(array) > 1e-3 else array + 0.1
        return f"{new.item():.4g}, not {array.item():.4g}", new

    return _change_constant(graph, node, rng, lambda array: array.size == 1, spoil)


def other_type(graph, node, rng):
    if node.op_type not in _OTHER_TYPES:
        return None
    old, node.op_type = node.op_type, str(rng.choice(_OTHER_TYPES[node.op_type]))
    return Fault(f"{node.op_type} in place of {old}", {node.name})


def lost_op(graph, node, rng):
    writers = {name: other.name for other in graph.node for name in other.output}
    computed = [name for name in node.input if name in writers]
    readers = [other for other in graph.node if node.output[0] in other.input]
    if not computed or not readers or node.output[0] in {output.name for output in graph.output}:
        return None
    for reader in readers:
        reader.input[:] = [computed[0] if name == node.output[0] else name for name in reader.input]
    fault = Fault(f"{node.op_type} is lost", {writers[computed[0]], *(reader.name for reader in readers)}, is_gap=True)
    graph.node.remove(node)
    return fault


def extra_op(graph, node, rng):
    kind, result = str(rng.choice(["Relu", "Tanh", "Neg"])), node.output[0]
    node.output[0] = f"{result}_0"
    graph.node.insert(list(graph.node).index(node) + 1, helper.make_node(kind, [node.output[0]], [result], f"{kind}.0"))
    return Fault(f"an extra {kind} after {node.op_type}", {f"{kind}.0"})


def wiring(graph, node, rng):
    """The operands are swapped, or one is taken from a few ops further back."""
    writers = {name: other for other in graph.node for name in other.output}
    if len(node.input) != 2 or not all(name in writers for name in node.input):
        return None
    if rng.random() < 0.3:
        node.input.reverse()
        return Fault("its operands are swapped", {node.name})
    position = rng.integers(2)
    name = node.input[position]
    earlier = next((source for source in writers[name].input if source in writers), None)
    if earlier is None or sum(name in other.input for other in graph.node) < 2:
        return None  # With no other reader of the operand, this would be a lost op.
    node.input[position] = earlier
    return Fault("it reads an earlier value", {node.name, writers[earlier].name})


KINDS = [attribute, weight, constant, other_type, lost_op, extra_op, wiring]
SHARES = [0.2, 0.25, 0.12, 0.15, 0.15, 0.08, 0.05]


def _change_constant(graph, node, rng, suits, spoil):
    """The node gets a copy of its own, under the old name if no other node reads that."""
    stored = {weight.name: weight for weight in graph.initializer}
    arrays = {i: numpy_helper.to_array(stored[name]) for i, name in enumerate(node.input) if name in stored}
    fitting = [i for i, array in arrays.items() if array.dtype == np.float32 and suits(array)]
    fitting = [i for i in fitting if np.abs(arrays[i]).max() < 1e30]  # A larger mask would overflow.
    if not fitting:
        return None
    position = fitting[rng.integers(len(fitting))]
    name = node.input[position]
    how, array = spoil(arrays[position])
    if sum(list(other.input).count(name) for other in graph.node) > 1:
        node.input[position] = f"{name}.0"
    else:
        graph.initializer.remove(stored[name])
    graph.initializer.append(numpy_helper.from_array(np.asarray(array, np.float32), node.input[position]))
    # A node that only reshapes a weight hands it to the ops whose weight it is.
    only_hands_on = all(each in stored or each == node.input[position] for each in node.input)
    readers = {other.name for other in graph.node if only_hands_on and node.output[0] in other.input}
    return Fault(f"{name} is {how}", {node.name, *readers})
