"""The message classes of paddle.proto."""

from typing import Any

from opstep.runtime.formats.schemas import schema_class


def message_class(name: str) -> Any:
    return schema_class("paddle", name)
