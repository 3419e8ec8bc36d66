"""The messages of paddle.proto."""

from typing import Any

from opstep.runtime.files.schemas import message_classes


def message_class(name: str) -> Any:
    return message_classes("opstep.runtime.dialects.paddle", "paddle")[name]
