"""Small models for the tests of the executor and the debugger."""

import re

import numpy as np
import onnx.parser

_LABEL = re.compile(r'(?<![\w)])\[(?:"([^"]*)"|(\w+))\](?= +[\w", ]+ = [\w.]+ *[(<])')
_OMITTED = re.compile(r'(?<=\()""(?=[,)])|(?<=, )""(?=\)| =|, [\w", ]+(?:\)| =))')
_QUOTED_PORT = re.compile(r'(?:(?<=\w\] )|(?<=\(float ))"([\w.]+)"(?=\s*[,)])')


def parse(text, opset=21):
    return parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>\n{text}')


def parse_model(text):
    """The oldest supported onnx cannot parse an op's [name], a quoted input or output, nor "" for an omitted input.

    So stand-ins pass through it.
    """
    values = {f"quoted_{number}": name for number, name in enumerate(_QUOTED_PORT.findall(text))}
    for stand_in, name in values.items():
        text = text.replace(f'"{name}"', stand_in)
    values["left_out"] = ""
    names = {f"label_at_{match.start()}": match[2] or match[1] for match in _LABEL.finditer(text)}
    text = _LABEL.sub(lambda match: f"label_at_{match.start()},", text)
    model = onnx.parser.parse_model(_OMITTED.sub("left_out", text))
    nodes = [node for holder in (model.graph, *model.functions) for node in holder.node]
    for node in nodes:
        if node.output and node.output[0] in names:
            node.name = names[node.output.pop(0)]
        for side in (node.input, node.output):
            side[:] = [values.get(name, name) for name in side]
        nodes += [inner for attribute in node.attribute for inner in attribute.g.node]
    for port in (*model.graph.input, *model.graph.output):
        port.name = values.get(port.name, port.name)
    return model


def diamond():
    model = parse("""
        diamond (float[2] x) => (float[2] y) <float[2] w = {10, 20}> {
            [left] a = Neg(x)
            [deep] b = Abs(a)
            [right] c = Mul(x, w)
            [join] y = Add(b, c)
        }""")
    return model, {"x": np.float32([1, 2])}


def nested(noise=False):
    """A Loop, holding a Scan, holding an If, holding a call. With `noise`, random ops inside and outside them."""
    jitter = "RandomUniformLike" if noise else "Sin"
    model = parse(f"""
        nested (float[3, 2] x, int64 trips) => (float[2] y, float[n, 3, 2] trail)
        <float[2] start = {{0.5, -1}}, float zero = {{0}}, bool yes = {{1}}> {{
            [shake] shaken = {jitter}(x)
            [side] aside = Cos(start)
            [loop] total, trail = Loop<body = loop_body (int64 i, bool go, float[2] acc)
                    => (bool more, float[2] folded, float[3, 2] rows) {{
                [keep] more = Identity(go)
                [count] step = Cast<to = 1>(i)
                [scan] folded, rows = Scan<num_scan_inputs = 2, scan_input_directions = [0, 1],
                        body = scan_body (float[2] state, float[2] row, float[2] other)
                            => (float[2] next, float[2] out) {{
                    [sum] sum = ReduceSum<keepdims = 0>(state)
                    [wobble] wobble = {jitter}(other)
                    [sign] positive = Greater(sum, zero)
                    [if] next = If<
                        then_branch = then_body () => (float[2] down) {{
                            [call] down = local.Blend<rate = 0.5>(state, row)
                        }},
                        else_branch = else_body () => (float[2] up) {{
                            [lift] lifted = Add(state, step)
                            [raise] up = Add(lifted, row)
                        }}>(positive)
                    [emit] out = Mul(next, wobble)
                }}>(acc, x, shaken)
            }}>(trips, yes, start)
            [last] y = Add(total, aside)
        }}
        <domain: "local", opset_import: ["": 21]>
        Blend <rate> (a, b) => (c) {{
            [gap] gap = Sub(b, a)
            [bend] bent = LeakyRelu<alpha: float = @rate>(gap)
            [flip] c = Sub(bent, b)
        }}""")
    return model, {"x": np.float32([[1, 2], [-3, 0.5], [0.25, 4]]), "trips": np.array(3)}


def counter(trips=None):
    """A Loop that adds 1 to x each time round, and never ends without `trips`."""
    model = parse(f"""
        counter (float[n] x) => (float[n] y) <float one = {{1}}, bool yes = {{1}}, int64 trips = {{{trips or 0}}}> {{
            [loop] y = Loop<body = body (int64 i, bool go, float[n] value) => (bool more, float[n] next) {{
                [keep] more = Identity(go)
                [add] next = Add(value, one)
            }}>({'""' if trips is None else "trips"}, yes, x)
        }}""")
    return model, {"x": np.float32([0, 0.5])}


def chain(length, op_type="Neg"):
    helper = onnx.helper
    nodes = [helper.make_node(op_type, [f"v{i}"], [f"v{i + 1}"], f"op{i}") for i in range(length)]
    ends = [[helper.make_tensor_value_info(f"v{i}", 1, ["n"])] for i in (0, length)]
    graph = helper.make_graph(nodes, "chain", *ends)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def picture(session):
    """All that a user can see of a session's state, in a form that compares bit for bit."""
    scopes = []
    scope = session.scope
    while scope is not None:
        scopes.append({name: _bits(value) for name, value in scope.items()})
        scope = scope.parent
    return session.position, session.done, [op.name for op in session.ready], scopes


def _bits(value):
    array = np.asarray(value)
    return array.dtype.name, array.shape, array.tobytes()
