"""A random op has the state of its generator as an input, in the slot "generator", and so draws the same again."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from opstep.runtime.dialects.aten.overloads import Overload


def generator_state(arguments: Mapping[str, Any]) -> torch.Tensor:
    """The present state of the generator that an op with these arguments draws from."""
    generator = arguments.get("generator")
    state: torch.Tensor = _default_state(_device(arguments)) if generator is None else generator.get_state()
    return state


@contextlib.contextmanager
def seeded(overload: Overload, arguments: dict[str, Any]) -> Iterator[None]:
    """Take the state out of the arguments, and have the op draw from it. The user's generators do not move."""
    state = arguments.pop("generator", None)
    device = _device(arguments)
    generator = torch.Generator(device)
    if state is not None:  # An op that drew nothing has no state, but may draw after an edit.
        generator.set_state(state.clone())
    if "generator" in overload.parameters:
        arguments["generator"] = generator
        yield
        return
    users = _default_state(device)
    _set_default_state(device, generator.get_state())
    try:
        yield
    finally:
        _set_default_state(device, users)


def _device(arguments: Mapping[str, Any]) -> torch.device:
    devices = (value.device for value in arguments.values() if isinstance(value, torch.Tensor))
    return torch.device(arguments.get("device") or next(devices, "cpu"))


def _default_state(device: torch.device) -> torch.Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def _set_default_state(device: torch.device, state: torch.Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
