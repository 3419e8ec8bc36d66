"""Setting aside, for the length of one op, those of the user's torch settings that would change its result."""

from contextlib import ExitStack
from typing import Any

import torch

_backends: Any = torch.backends
# A switch that is "none" follows the one above it. cuDNN's own default cannot be set again once it is
# changed, so their parent goes first, and the others are only touched if the user has set them.
_PRECISION_SWITCHES: dict[str, list[Any]] = {
    "cuda": [_backends.cudnn, _backends.cudnn.conv, _backends.cudnn.rnn, _backends.cuda.matmul],
    "cpu": [_backends.mkldnn.conv, _backends.mkldnn.rnn, _backends.mkldnn.matmul],
}
_PLAIN = (torch.empty(0, device="cpu"),)
"""It has a torch function only while a mode is on."""


def own_settings(device_type: str, *, tf32: bool) -> ExitStack | None:
    """Put opstep's settings in force. Closing the result brings back the user's; None means that they agree.

    Most of them belong to the whole process, so the caller must hold a device's lock.
    """
    wanted, equal = ("tf32", {"tf32"}) if tf32 else ("ieee", {"ieee", "none"})
    switches = _PRECISION_SWITCHES.get(device_type, ())
    dtype = torch.get_default_dtype()
    autocast = torch.is_autocast_enabled(device_type)
    # Asking for the default device is slow, and one can only be set through a mode.
    elsewhere = torch.overrides.has_torch_function(_PLAIN) and torch.get_default_device().type != "cpu"
    precise = equal.issuperset([switch.fp32_precision for switch in switches])
    if precise and dtype is torch.float32 and not autocast and not elsewhere:
        return None
    undo = ExitStack()
    if dtype is not torch.float32:
        undo.callback(torch.set_default_dtype, dtype)
        torch.set_default_dtype(torch.float32)
    if autocast:
        undo.enter_context(torch.autocast(device_type, enabled=False))
    if elsewhere:
        # torch has no public way to set a mode aside. Another default device would move what `asarray` is given.
        undo.enter_context(torch._C.DisableTorchFunction())  # noqa: SLF001
    for switch in () if precise else switches:
        if (precision := switch.fp32_precision) != wanted:
            undo.callback(_restore, switch, precision)
            switch.fp32_precision = wanted
    return undo


def _restore(switch: Any, precision: str) -> None:
    """torch tells only a switch's effective value. One that followed its parent must go on doing so."""
    switch.fp32_precision = "none"
    if switch.fp32_precision != precision:
        switch.fp32_precision = precision
