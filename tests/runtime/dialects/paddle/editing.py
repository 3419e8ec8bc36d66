"""Changed copies of the fixtures."""

import contextlib
import json
import shutil

from opstep.runtime.dialects.paddle.messages import message_class
from tests.runtime.dialects.paddle.models import FIXTURES


def copy_of(name, tmp_path):
    return shutil.copytree(FIXTURES / name, tmp_path / "copy", ignore=shutil.ignore_patterns("*.npz"))


def program_file(folder):
    return next(path for path in folder.iterdir() if path.name in ("__model__", "model.pdmodel", "model.json"))


@contextlib.contextmanager
def edited(folder):
    """The program as a message or as JSON, written back afterwards."""
    path = program_file(folder)
    if path.suffix == ".json":
        program = json.loads(path.read_text())
        yield program
        path.write_text(json.dumps(program))
    else:
        program = message_class("Program").FromString(path.read_bytes())
        yield program
        path.write_bytes(program.SerializeToString())


def first_op(program, op_type):
    return next(op for block in program.blocks for op in block.ops if op.type == op_type)


def attribute(op, name):
    return next(attribute for attribute in op.attributes if attribute.name == name)
