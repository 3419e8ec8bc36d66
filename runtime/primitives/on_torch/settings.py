"""Setting aside, for the length of one op, those of the user's torch settings that would change its result."""

from contextlib import ExitStack
from itertools import starmap

import torch

# The properties of torch.backends call the two functions on precision, and cost more than a small op does.
from torch._C import DisableTorchFunction, _is_torch_function_mode_enabled
from torch._C import _get_fp32_precision_getter as _precision
from torch._C import _set_fp32_precision_setter as _set_precision

# A switch that is "none" follows the one above it. cuDNN's own default cannot be set again once it is
# changed, so their parent goes first, and the others are only touched if the user has set them.
_PRECISION_SWITCHES = {
    "cuda": [("cuda", kind) for kind in ("all", "conv", "rnn", "matmul")],
    "cpu": [("mkldnn", kind) for kind in ("conv", "rnn", "matmul")],
}


def own_settings(device_type: str, *, tf32: bool) -> ExitStack | None:
    """Put opstep's settings in force. Closing the result brings back the user's; None means that they agree."""
    wanted, equal = ("tf32", {"tf32"}) if tf32 else ("ieee", {"ieee", "none"})
    switches = _PRECISION_SWITCHES.get(device_type, ())
    dtype = torch.get_default_dtype()
    autocast = torch.is_autocast_enabled(device_type)
    # Asking for the default device is slow, and one can only be set through a mode.
    elsewhere = _is_torch_function_mode_enabled() and torch.get_default_device().type != "cpu"
    precise = equal.issuperset(starmap(_precision, switches))
    if precise and dtype is torch.float32 and not autocast and not elsewhere:
        return None
    undo = ExitStack()
    if dtype is not torch.float32:
        undo.callback(torch.set_default_dtype, dtype)
        torch.set_default_dtype(torch.float32)
    if autocast:
        undo.enter_context(torch.autocast(device_type, enabled=False))
    if elsewhere:
        undo.enter_context(DisableTorchFunction())
    for switch in () if precise else switches:
        if (precision := _precision(*switch)) != wanted:
            undo.callback(_restore, switch, precision)
            _set_precision(*switch, wanted)
    return undo


def _restore(switch: tuple[str, str], precision: str) -> None:
    """torch tells only a switch's effective value. One that followed its parent must go on doing so."""
    _set_precision(*switch, "none")
    if _precision(*switch) != precision:
        _set_precision(*switch, precision)
