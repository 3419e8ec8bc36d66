"""Names for the parts of a function's arguments and results. Nothing here imports torch."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any


def named_parts(whole: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Whatever nested mappings, dataclasses and sequences hold, with names such as "logits" and "output.0"."""
    if dataclasses.is_dataclass(whole) and not isinstance(whole, Mapping | type):
        whole = {field.name: getattr(whole, field.name, None) for field in dataclasses.fields(whole)}
    elif isinstance(whole, tuple) and hasattr(whole, "_asdict"):
        whole = whole._asdict()
    if isinstance(whole, Mapping):
        for key, part in whole.items():
            yield from named_parts(part, f"{path}.{key}" if path else str(key))
    elif isinstance(whole, list | tuple):
        for index, part in enumerate(whole):
            yield from named_parts(part, f"{path or 'output'}.{index}")
    elif whole is not None:
        yield path or "output", whole


def named_arguments(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[tuple[str, Any]]:
    """The parts of a call's arguments, named after the function's parameters."""
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except (TypeError, ValueError):  # A built-in function has no signature.
        parameters = {}.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    names += [f"input_{position}" for position in range(len(names), len(args))]
    return named_parts({**dict(zip(names, args, strict=False)), **kwargs})
