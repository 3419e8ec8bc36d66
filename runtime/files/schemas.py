"""Message classes for the .proto files of this package.

Beside each .proto file lies its descriptor set, a .binpb file that `make descriptors` writes. Unlike generated code,
a descriptor set works with any version of protobuf.
"""

import functools
from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


@functools.cache
def message_classes(package: str, schema: str) -> dict[str, Any]:
    """The messages of `schema`.proto by name. The file lies in the Python package `package`."""
    content = resources.files(package).joinpath(f"{schema}.binpb").read_bytes()
    files = descriptor_pb2.FileDescriptorSet.FromString(content).file
    classes = message_factory.GetMessages(files, descriptor_pool.DescriptorPool())
    return {name.rpartition(".")[2]: message for name, message in classes.items()}
