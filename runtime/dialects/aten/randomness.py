"""A random op has the state of its generator as an input, in the slot "generator", and so draws the same again."""

from collections.abc import Mapping
from typing import Any

import torch

from opstep.runtime.dialects.aten.overloads import Overload
from opstep.runtime.primitives.on_torch.settings import Undo


def generator_state(arguments: Mapping[str, Any]) -> torch.Tensor:
    """The present state of the generator that an op with these arguments draws from."""
    generator: torch.Generator = arguments.get("generator") or default_generator(_device(arguments))
    return generator.get_state()


def seed(overload: Overload, arguments: dict[str, Any], undo: Undo) -> None:
    """Take the state out of the arguments, and have the op draw from it. `undo` puts the user's generator back."""
    state = arguments.pop("generator", None)
    generator = torch.Generator(_device(arguments))
    if state is not None:  # An op that drew nothing has no state, but may draw after an edit.
        generator.set_state(state.clone())
    if "generator" in overload.parameters:
        arguments["generator"] = generator
    else:
        users = default_generator(_device(arguments))
        undo.add(users.set_state, users.get_state())
        users.set_state(generator.get_state())


def _device(arguments: Mapping[str, Any]) -> torch.device:
    devices = (value.device for value in arguments.values() if isinstance(value, torch.Tensor))
    return torch.device(arguments.get("device") or next(devices, "cpu"))


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    if device.type == "mps":
        return torch.mps._get_default_mps_generator()
    module = torch.get_device_module(device)
    module.init()
    index = module.current_device() if device.index is None else device.index
    generator: torch.Generator = module.default_generators[index]
    return generator
