"""The message classes of the .proto files here, built on first use so that no generated code ties us to a protobuf."""

import functools
import re
from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_MESSAGE = re.compile(r"^message (\w+) \{(.*?)^\}", re.MULTILINE | re.DOTALL)
_FIELD = re.compile(r"^ +(optional|repeated) (\w+) (\w+) = (\d+);", re.MULTILINE)


def schema_class(schema: str, name: str) -> Any:
    """A message of `schema`.proto, whose package is opstep.`schema`."""
    return _classes(schema)[f"opstep.{schema}.{name}"]


@functools.cache
def _classes(schema: str) -> dict[str, Any]:
    package = {"paddle": "opstep.runtime.dialects.paddle", "saved": "opstep.runtime.archive"}[schema]
    text = resources.files(package).joinpath(f"{schema}.proto").read_text(encoding="utf-8")
    file = descriptor_pb2.FileDescriptorProto(name=f"opstep/{schema}.proto", package=f"opstep.{schema}")
    for name, body in _MESSAGE.findall(text):
        message = file.message_type.add(name=name)
        for label, kind, field_name, number in _FIELD.findall(body):
            field = message.field.add(name=field_name, number=int(number), label=f"LABEL_{label.upper()}")
            if kind.islower():
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            else:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{file.package}.{kind}"
    return dict(message_factory.GetMessages([file], descriptor_pool.DescriptorPool()))
