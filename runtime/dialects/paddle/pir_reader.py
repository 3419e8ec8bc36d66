"""A PIR program, which is what Paddle 3's `.json` files hold, as a Program."""

import json
from collections.abc import Iterator
from pathlib import Path
from types import MappingProxyType
from typing import Any

from opstep.runtime.dialects.paddle.assembly import assemble, check_depth, meaningful, port, signature_of
from opstep.runtime.dialects.paddle.element_types import ELEMENT_TYPES, declared_shape
from opstep.runtime.errors import Error, ModelError
from opstep.runtime.ir.program import EMPTY, MAX_OPS, Block, Names, Op, Program, Slots, Variable

_DIALECTS = {"0": "builtin", "1": "pd_op", "2": "cf"}
_ROLES = {"if": ("true_block", "false_block"), "while": ("body",)}
_OVERWRITTEN = {"assign_out_": 1, "batch_norm_": None, "sync_batch_norm_": None}
"""An op whose name ends in "_" writes its first result over its first operand, but for these."""
_AGAIN = "Copy or export the model again."


def read_pir(path: Path, weights: Path | None) -> Program:
    file = _parsed(path)
    header = file.get("base_code") if isinstance(file, dict) else None
    if not isinstance(header, dict) or header.get("magic") != "pir":
        raise ModelError(f'"{path}" is JSON, but not a Paddle program, and so is not a model that opstep reads.')
    try:
        main = file["program"]["regions"][0]["blocks"][0]
        reader = _Reader(main, max(int(header["version"]), 0))
        draft = reader.block(main, 0)
    except Error:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        if isinstance(error, KeyError) and isinstance(error.args[0], str):
            fault = f'the entry "{error.args[0]}" is missing'
        else:
            fault = "an entry is empty or holds the wrong kind of value"
        message = f'"{path}" is damaged, or is PIR of a kind that opstep does not know: {fault}. {_AGAIN}'
        raise ModelError(message) from error
    return assemble(draft, reader.stored, path, weights)


def _parsed(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        fault = "it is not valid JSON"
        if isinstance(error, json.JSONDecodeError):
            fault += f" from line {error.lineno:,}, column {error.colno:,} on"
        raise ModelError(f'"{path}" is cut short or damaged: {fault}. {_AGAIN}') from error


class _Reader:
    """Values have only numbers. A weight, an input and an output get their own names, and the rest are "%12"."""

    def __init__(self, main: Any, version: int) -> None:
        self.stored: dict[str, Variable] = {}
        self._version = version
        self._count = self._feeds = 0
        ops = list(_walk(main, 0))
        if len(ops) > MAX_OPS:
            raise ModelError(f"The model has more than {MAX_OPS:,} ops, which is the limit.")
        self._read = {operand["%"] for op in ops for operand in op.get("I", ())}
        self._aliases: dict[int, int] = {}
        self._names: dict[int, str] = {0: ""}
        taken = Names()
        for op in ops:
            if op["#"] == "p":
                self._names[op["O"]["%"]] = _string(op["A"][3])
                taken.reserve([op["A"][3]])
            elif op["#"] in ("1.data", "1.feed"):
                self._names[op["O"][0]["%"]] = taken.claim(_string(_attributes(op)["name"]))
            elif op["#"] == "1.fetch":
                self._names.setdefault(self._root(op["I"][0]["%"]), taken.claim(_string(_attributes(op)["name"])))
            elif op["#"].endswith("_") and op["O"] and (index := _OVERWRITTEN.get(op["#"][2:], 0)) is not None:
                self._aliases[op["O"][0]["%"]] = self._root(op["I"][index]["%"])
        self._holders = {kind: taken.claim(kind) for kind in ("feed", "fetch")}

    def block(self, desc: Any, depth: int) -> Block:
        variables = {(name := self._name(arg["#"])): _variable(name, arg["TT"]) for arg in desc["args"]}
        inputs, outputs, ops = tuple(variables), (), []
        for op in desc["ops"]:
            if op["#"] == "p":
                name = self._name(op["O"]["%"])
                self.stored[name] = variables[name] = _variable(name, op["O"]["TT"])
                continue
            if op["#"] == "2.yield":
                outputs = self._operands(op)  # type: ignore[assignment]
                continue
            ops.append(self._op(op, depth))
            fresh = (result for result in op["O"] if result["%"] not in self._aliases)
            variables |= {(name := self._name(result["%"])): _variable(name, result["TT"]) for result in fresh}
        return Block(_string(desc["#"]), tuple(ops), inputs, outputs, variables, EMPTY)

    def _root(self, value: int) -> int:
        return self._aliases.get(value, value)

    def _name(self, value: int) -> str:
        value = self._root(value)
        return self._names.get(value, f"%{value:d}" if value > 0 else f"%arg{-value:d}")

    def _operands(self, desc: Any) -> tuple[str, ...]:
        return tuple([self._name(operand["%"]) for operand in desc["I"]])

    def _op(self, desc: Any, depth: int) -> Op:
        dialect, _, op_type = desc["#"].partition(".")
        domain, name = _DIALECTS.get(dialect, dialect), f"{op_type}#{self._count}"
        self._count += 1
        attrs, inputs, results = _attributes(desc), self._operands(desc), [result["%"] for result in desc["O"]]
        if domain == "pd_op" and op_type in ("data", "feed", "fetch"):
            if depth:
                raise ModelError(f'The {op_type} op "{name}" must be in the main block.')
            if op_type == "fetch":
                return port("fetch", inputs[0], self._holders["fetch"], attrs.get("col"))
            self._feeds += 1
            return port("feed", self._name(results[0]), self._holders["feed"], attrs.get("col", self._feeds - 1))
        regions = [self.block(region["blocks"][0], depth + 1) for region in desc.get("regions", ())]
        roles = _ROLES.get(op_type) or [f"region {index}" for index in range(len(regions))]
        ins, outs = (["cond"] if regions else []), ["out"]
        if signature := signature_of(domain, op_type):
            ins, outs = [parameter.slot for parameter in signature.parameters], list(signature.outputs)
            if domain == "builtin":
                ins, outs = ins * len(inputs), outs * len(results)
            while len(results) > len(outs) and results[-1] not in self._read:
                results.pop()  # It serves training.
        return Op(
            name,
            op_type,
            inputs,
            tuple(map(self._name, results)),
            meaningful(domain, op_type, attrs),
            domain,
            self._version,
            tuple(filter(None, str(attrs.get("struct_name", "")).split("/"))),
            blocks=MappingProxyType(dict(zip(roles, regions, strict=True))) if regions else EMPTY,
            slots=Slots(_numbered(ins, len(inputs), "operand"), _numbered(outs, len(results), "result")),
        )


def _walk(block: Any, depth: int) -> Iterator[Any]:
    check_depth(depth)
    for op in block["ops"]:
        yield op
        for region in op.get("regions", ()):
            yield from _walk(region["blocks"][0], depth + 1)


def _numbered(slots: list[str], count: int, word: str) -> tuple[str, ...]:
    return (*slots[:count], *(f"{word} {index}" for index in range(len(slots), count)))


def _string(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise TypeError(f"a name is needed, not {value!r}")
    return value.encode(errors="backslashreplace").decode()


def _attributes(op: Any) -> dict[str, Any]:
    return {_string(attribute["N"]): _plain(attribute["AT"]) for attribute in op.get("A", ())}


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return float(value["VD"]) if "VD" in value else _plain(value.get("D", ""))
    return tuple(map(_plain, value)) if isinstance(value, list) else value


def _variable(name: str, declared: Any) -> Variable:
    if declared["#"] == "0.t_dtensor":
        return Variable(name, ELEMENT_TYPES.get(declared["D"][0]["#"]), declared_shape(declared["D"][1]))
    return Variable(name, kind="sequence" if declared["#"] in ("0.t_vec", "1.t_dense_tensor_array") else "tensor")
