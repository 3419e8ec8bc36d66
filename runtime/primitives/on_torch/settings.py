"""Setting aside, for the length of one op, those of the user's torch settings that would change its result."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch

# torch's public functions for these settings are written in Python, so an `Undo` cannot use them.
_native: Any = torch._C  # noqa: SLF001
_get_precision, _set_precision = _native._get_fp32_precision_getter, _native._set_fp32_precision_setter  # noqa: SLF001
_set_default_dtype = _native._set_default_dtype  # noqa: SLF001

# A switch that is "none" follows the one above it. cuDNN's own default cannot be set again once it is
# changed, so their parent goes first, and the others are only touched if the user has set them.
_PRECISION_SWITCHES = {
    "cuda": [("cuda", "all"), ("cuda", "conv"), ("cuda", "rnn"), ("cuda", "matmul")],
    "cpu": [("mkldnn", "conv"), ("mkldnn", "rnn"), ("mkldnn", "matmul")],
}
_PLAIN = (torch.empty(0, device="cpu"),)
"""It has a torch function only while a mode is on."""


class Undo:
    """Calls that bring back the user's settings. Add each before making its change, and `close` in a `finally`.

    An interrupt lands only in Python code, and `close` runs none. That is why this is no context manager.
    """

    def __init__(self) -> None:
        self._calls: list[Any] = [None]
        self.close: Callable[[], object] = functools.partial(list, map(operator.call, iter(self._calls.pop, None)))
        """Make the calls, the latest first."""

    def add(self, function: Callable[..., object], *args: object) -> None:
        """The function must be written in C."""
        self._calls.append(functools.partial(function, *args))

    def replace_last(self, function: Callable[..., object], *args: object) -> None:
        self._calls[-1] = functools.partial(function, *args)


def own_settings(device_type: str, *, tf32: bool) -> Undo | None:
    """Put opstep's settings in force. Closing the result brings back the user's; None means that they agree.

    Most of them belong to the whole process, so the caller must hold a device's lock.
    """
    wanted, equal = ("tf32", {"tf32"}) if tf32 else ("ieee", {"ieee", "none"})
    switches = _PRECISION_SWITCHES.get(device_type, ())
    dtype = torch.get_default_dtype()
    autocast = torch.is_autocast_enabled(device_type)
    # Asking for the default device is slow, and one can only be set through a mode.
    elsewhere = torch.overrides.has_torch_function(_PLAIN) and torch.get_default_device().type != "cpu"
    precise = equal.issuperset(itertools.starmap(_get_precision, switches))
    if precise and dtype is torch.float32 and not autocast and not elsewhere:
        return None
    undo = Undo()
    try:
        if dtype is not torch.float32:
            use_default_dtype(torch.float32, undo)
        if autocast:
            undo.add(torch.set_autocast_enabled, device_type, True)
            torch.set_autocast_enabled(device_type, False)
        if elsewhere:
            # torch has no public way to set a mode aside. Another default device would move what `asarray` is given.
            without_modes = _native.DisableTorchFunction()
            undo.add(without_modes.__exit__, None, None, None)
            without_modes.__enter__()
        for switch in () if precise else switches:
            _use_precision(switch, wanted, undo)
    except BaseException:
        undo.close()
        raise
    return undo


def use_default_dtype(dtype: torch.dtype, undo: Undo) -> None:
    undo.add(_set_default_dtype, torch.get_default_dtype())
    _set_default_dtype(dtype)


def _use_precision(switch: tuple[str, str], wanted: str, undo: Undo) -> None:
    """torch tells only a switch's effective value. One that followed its parent must go on doing so."""
    users = _get_precision(*switch)
    if users == wanted:
        return
    undo.add(_set_precision, *switch, users)
    _set_precision(*switch, "none")
    if _get_precision(*switch) == users:
        undo.replace_last(_set_precision, *switch, "none")
    _set_precision(*switch, wanted)
