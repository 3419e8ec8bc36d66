"""Small Paddle programs without weights, written without Paddle. Every axis of a feed is left free."""

import json

from opstep.runtime.dialects.paddle.element_types import element_code
from opstep.runtime.dialects.paddle.messages import message_class

TENSOR, FEED_HOLDER, FETCH_HOLDER = 7, 9, 10
SINGLE = {int: (0, "int"), float: (1, "float"), str: (2, "string"), bool: (6, "bool")}
LISTED = {int: (3, "ints"), float: (4, "floats")}
PIR_TYPES = {"bool": "bool", "int32": "i32", "int64": "i64", "float32": "f32", "float64": "f64"}


def legacy_model(folder, feed, ops, outputs=("y",)):
    """Each op is (type, {slot: variable}, {slot: variable}, attributes). A name alone stands for {"Out": name}."""
    program = message_class("Program")()
    block = program.blocks.add()
    for name, kind in [("feed", FEED_HOLDER), ("fetch", FETCH_HOLDER)]:
        block.variables.add(name=name, type={"kind": kind}, persistable=True)
    for name, value in feed.items():
        tensor = {"element_type": element_code(value.dtype), "sizes": [-1] * len(value.shape)}
        block.variables.add(name=name, type={"kind": TENSOR, "tensor": {"tensor": tensor}})
    feeds = [("feed", {"X": "feed"}, name, {"col": col}) for col, name in enumerate(feed)]
    fetches = [("fetch", {"X": name}, "fetch", {"col": col}) for col, name in enumerate(outputs)]
    for op_type, inputs, results, attributes in [*feeds, *ops, *fetches]:
        results = {"Out": results} if isinstance(results, str) else results
        op = block.ops.add(type=op_type)
        op.inputs.extend(_slots(inputs))
        op.outputs.extend(_slots(results))
        for name, value in attributes.items():
            code, field = LISTED[type(value[0])] if isinstance(value, list) else SINGLE[type(value)]
            op.attributes.add(name=name, type=code, **{field: value})
        for name in set(results.values()) - {variable.name for variable in block.variables}:
            block.variables.add(name=name, type={"kind": TENSOR})
    path = folder / "model.pdmodel"
    path.write_bytes(program.SerializeToString())
    return path


def _slots(slots):
    return [message_class("Slot")(name=slot, variables=[name]) for slot, name in slots.items()]


def pir_model(folder, feed, ops, outputs=("y",)):
    """Each op is (type, operands, result, attributes). PIR keeps only the names of feeds and outputs."""
    numbers, listed = {"": 0}, []

    def add(op_type, operands, result, attributes, declared=None):
        listed.append(
            {
                "#": f"1.{op_type}",
                "A": [{"N": name, "AT": {"D": value}} for name, value in attributes.items()],
                "I": [{"%": numbers[name]} for name in operands],
                "O": [{"%": len(listed) + 1, "TT": declared or {"#": "NULL"}}],
            }
        )
        numbers[result] = len(listed)

    for name, value in feed.items():
        tensor = [{"#": f"0.t_{PIR_TYPES[value.dtype.name]}"}, [-1] * len(value.shape)]
        add("data", [], name, {"name": name}, {"#": "0.t_dtensor", "D": tensor})
    for op in ops:
        add(*op)
    for col, name in enumerate(outputs):
        add("fetch", [name], f"fetched {name}", {"name": name, "col": col})
    program = {"regions": [{"blocks": [{"#": "block_0", "args": [], "ops": listed}]}]}
    path = folder / "model.json"
    path.write_text(json.dumps({"base_code": {"magic": "pir", "version": 4}, "program": program}))
    return path
