"""Taking a tensor out of its panel: as Python to paste into a cell, or as a file."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from IPython.core.getipython import get_ipython

from opstep.runtime.errors import UsageError
from opstep.runtime.values.dtypes import INTS, dtype_name
from opstep.runtime.values.tensor import Tensor
from opstep.session import Session
from opstep.widgets.tensor.slicing import Slicing


def expression(session: Session, name: str, path: Sequence[int], stored: bool, slicing: Slicing) -> str:
    """Python for the slice on show, with its axes in the tensor's order. `path` leads into a sequence or a tuple."""
    drawn = (slicing.tiles, slicing.rows, slicing.columns)
    index = ", ".join(":" if axis in drawn else str(place) for axis, place in enumerate(slicing.cursor))
    items = "".join(f"[{item}]" for item in path)
    return f"{_name_of(session)}.scope[{name!r}]{items}{'.stored()' * stored}[{index or '()'}]"


def save(tensor: Tensor, name: str) -> str:
    """Write a new .npy file in the working directory, and say so. It loads with NumPy alone, and holds no pickle."""
    array, remark = tensor.numpy(), ""
    if array.dtype.kind == "O":
        array = array.astype(str)
    elif array.dtype.type.__module__ != "numpy":
        array = array.astype(np.int8 if tensor.dtype in INTS else np.float32)
        remark = f", as {array.dtype}, since .npy has no {dtype_name(tensor.dtype)}"
    stem = re.sub(r"\W+", "_", name)[-60:].strip("_") or "tensor"
    paths = (Path(f"{stem}{f'-{count}' * (count > 1)}.npy") for count in itertools.count(1))
    path = next(path for path in paths if not path.exists() and not path.is_symlink())
    try:
        with path.open("xb") as file:
            try:
                np.save(file, array, allow_pickle=False)
            except BaseException:
                path.unlink()
                raise
    except OSError as error:
        raise UsageError(f"{path} could not be written: {error.strerror or error}.") from None
    return f"Saved {path} in the kernel's folder{remark}."


def _name_of(session: Session) -> str:
    """What the notebook calls the session."""
    shell = get_ipython()
    known = {} if shell is None else shell.user_ns.copy()
    return next((name for name, value in known.items() if value is session and not name.startswith("_")), "s")
