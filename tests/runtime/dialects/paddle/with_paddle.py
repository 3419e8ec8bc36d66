"""Has Paddle export a network, or run a model, and writes down every variable that it can give.

    python with_paddle.py export NAME FOLDER
    python with_paddle.py record MODEL FEED.npz EXPECTED.npz

This file runs in Paddle's environments, never in opstep's. Paddle 2 does the legacy formats, and Paddle 3 does PIR.
In an .npz file, "NAME@lod" holds the offsets of NAME, and "@outputs" the names of the model's outputs.
"""

import json
import re
import sys
import zlib  # noqa: F401  Paddle 2 crashes in zlib if its own copy is loaded first.
from pathlib import Path

import networks
import numpy as np
import paddle

PIR = not paddle.__version__.startswith("2.")


def export(name, folder):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if name in networks.FLUID:
        feeds = save_fluid(name, folder)
    else:
        net, specs, feeds = networks.build(name)
        net.eval()
        paddle.jit.save(paddle.jit.to_static(net, input_spec=specs, full_graph=True), str(folder / "model"))
        (folder / "model.pdiparams.info").unlink(missing_ok=True)
    for program in [*folder.glob("*.pdmodel"), *folder.glob("__model__")]:
        shorten_tracebacks(program)
    for index, feed in enumerate(feeds):
        np.savez_compressed(folder / f"feed{index}.npz", **feed)
        record(folder, folder / f"feed{index}.npz", folder / f"expected{index}.npz")


def save_fluid(name, folder):
    from paddle.static.io import append_fetch_ops, prepend_feed_ops

    paddle.enable_static()
    fluid, outputs, feeds = networks.FLUID[name]()
    program = fluid.program
    prepend_feed_ops(program, [variable.name for variable in fluid.inputs])
    append_fetch_ops(program, [variable.name for variable in outputs])
    program.desc._set_version()
    (folder / "__model__").write_bytes(program.desc.serialize_to_string())
    for weight, array in fluid.weights.items():
        tensor = paddle.base.core.LoDTensor()
        tensor.set(array, paddle.CPUPlace())
        paddle.base.core.save_lod_tensor(tensor, str(folder / weight))
    return feeds


def shorten_tracebacks(path):
    """Keep the last frames of each op_callstack, with no path of the machine that they come from."""
    from paddle.base.proto.framework_pb2 import ProgramDesc

    program = ProgramDesc.FromString(path.read_bytes())
    for attribute in (attribute for block in program.blocks for op in block.ops for attribute in op.attrs):
        if attribute.name == "op_callstack":
            lines = (line.replace(f"{Path(paddle.__file__).parents[1]}/", "") for line in attribute.strings[-6:])
            attribute.strings[:] = [re.sub(r'File "/[^"]*/', 'File "', line) for line in lines]
    path.write_bytes(program.SerializeToString())


def record(model, feed, target):
    paddle.enable_static()
    arrays = dict(np.load(feed))
    executor, scope = paddle.static.Executor(paddle.CPUPlace()), paddle.static.Scope()
    with paddle.static.scope_guard(scope):
        values = (run_pir if PIR else run_legacy)(Path(model), arrays, executor, scope)
    small = sum(value.nbytes for value in values.values()) < 1 << 20
    (np.savez_compressed if small else np.savez)(target, **values)


def run_legacy(folder, arrays, executor, scope):
    if (folder / "__model__").exists():
        program = paddle.static.Program.parse_from_string((folder / "__model__").read_bytes())
        for name in (variable.name for variable in program.list_vars() if variable.persistable):
            if (folder / name).exists():
                paddle.base.core.load_lod_tensor(scope.var(name).get_tensor(), str(folder / name))
    else:
        program = paddle.static.load_inference_model(str(next(folder.glob("*.pdmodel")).with_suffix("")), executor)[0]
    block = program.global_block()
    fetches = sorted((op for op in block.ops if op.type == "fetch"), key=lambda op: op.attr("col"))
    outputs = [op.input("X")[0] for op in fetches]
    kind = paddle.base.core.VarDesc.VarType.LOD_TENSOR
    # At inference, batch norm allocates its saved statistics and never writes them.
    slots = ((op, slot) for op in block.ops for slot in op.output_names if not slot.startswith("Saved"))
    written = {name for op, slot in slots for name in op.output(slot)}
    names = [name for name, v in block.vars.items() if v.type == kind and not v.persistable and name in written]
    for name in names:
        block.var(name).persistable = True  # So it stays in the scope, where one that was never set can be told.
    feed = {}
    for name in (name for name in arrays if "@" not in name):
        feed[name] = paddle.base.core.LoDTensor()
        feed[name].set(arrays[name], paddle.CPUPlace())
        feed[name].set_lod(arrays.get(f"{name}@lod", np.array([])).tolist())
    executor.run(program, feed, outputs, return_numpy=False)
    values = {"@outputs": np.array(outputs)}
    for name in names:
        tensor = scope.var(name).get_tensor()
        if tensor._is_initialized():
            values[name] = np.array(tensor)
            if len(tensor.lod()) == 1:  # The recurrent ops keep notes of their own in further levels.
                values[f"{name}@lod"] = np.array(tensor.lod())
    return values


def run_pir(folder, arrays, executor, scope):
    path = next(folder.glob("*.json"))
    program = paddle.static.load_inference_model(str(path.with_suffix("")), executor)[0]
    listed = json.loads(path.read_text())["program"]["regions"][0]["blocks"][0]["ops"]
    fetches = [op for op in listed if op["#"] == "1.fetch"]
    outputs = [next(a["AT"]["D"] for a in op["A"] if a["N"] == "name") for op in fetches]
    # An in-place op's result is the variable that it overwrites, which is seen with its last value.
    in_place = [op for op in listed if op["#"].endswith("_") and op["#"] != "1.batch_norm_"]
    roots = {}
    for op in in_place:
        roots[op["O"][0]["%"]] = roots.get(op["I"][0]["%"], op["I"][0]["%"])
    names = {op["I"][0]["%"]: name for op, name in reversed(list(zip(fetches, outputs, strict=True)))}
    body = [op for op in program.global_block().ops if op.name() != "pd_op.fetch"]
    overwritten = {op["I"][0]["%"] for op in in_place}
    wanted = {}
    for entry, op in zip([op for op in listed if op["#"] != "1.fetch"], body, strict=True):
        if entry["#"] in ("p", "1.data"):
            continue
        assert op.name().partition(".")[2] == entry["#"].partition(".")[2]
        # The other results of these ops serve training.
        inference = 1 if entry["#"] in ("1.batch_norm_", "1.dropout", "1.instance_norm") else None
        for result, value in zip(entry["O"][:inference], op.results(), strict=False):
            if result["TT"]["#"] == "0.t_dtensor" and result["%"] not in overwritten:
                wanted[names.get(result["%"], f"%{roots.get(result['%'], result['%'])}")] = value
    for op in [op for op in program.global_block().ops if op.name() == "pd_op.fetch"]:
        op.erase()
    results = executor.run(program, arrays, list(wanted.values()), return_numpy=False)
    return {"@outputs": np.array(outputs), **dict(zip(wanted, map(np.array, results), strict=True))}


if __name__ == "__main__":
    {"export": export, "record": record}[sys.argv[1]](*sys.argv[2:])
