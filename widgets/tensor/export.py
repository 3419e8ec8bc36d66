"""Taking a tensor out of its panel: as Python to paste into a cell, or as a file."""

import itertools
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from IPython.core.getipython import get_ipython

from opstep.analysis.report import Report
from opstep.runtime.errors import UsageError
from opstep.runtime.values.dtypes import INTS, dtype_name
from opstep.runtime.values.tensor import Tensor
from opstep.session import Session
from opstep.widgets.tensor.slicing import Slicing


def expression(session: Session, value: str, path: Sequence[int], stored: bool, slicing: Slicing | None) -> str:
    """Python for the slice on show. `value` is a member of the session, and `path` leads into a sequence or a tuple."""
    code = f"{_name_of(session)}.{value}{subscripts(path)}{'.stored()' if stored else ''}"
    if slicing is None:
        return f"{code}[...]"
    drawn = [axis for axis in (slicing.tiles, slicing.rows, slicing.columns) if axis is not None]
    index = ", ".join(":" if axis in drawn else str(place) for axis, place in enumerate(slicing.cursor))
    order = [sorted(drawn).index(axis) for axis in drawn]
    if slicing.rgb:  # An image's channels stay where they are.
        order.insert(order[0], order.pop(0))
    transposed = "" if order == sorted(order) else f".transpose({', '.join(map(str, order))})"
    return f"{code}[{index or '()'}]{transposed}"


def subscripts(path: Sequence[int]) -> str:
    return "".join(f"[{item}]" for item in path)


def save(tensor: Tensor, name: str) -> str:
    """Write a new .npy file in the working directory, and say so. It loads with NumPy alone, and holds no pickle."""
    array, remark = tensor.numpy(), ""
    if array.dtype.kind == "O":
        array = array.astype(str)
    elif array.dtype.type.__module__ != "numpy":
        array = array.astype(np.int8 if tensor.dtype in INTS else np.float32)
        remark = f", as {array.dtype}, since .npy has no {dtype_name(tensor.dtype)}"
    stem = re.sub(r"\W+", "_", name)[-60:].strip("_") or "tensor"
    suffixes = itertools.chain([""], (f"-{count}" for count in itertools.count(2)))
    paths = (Path(f"{stem}{suffix}.npy") for suffix in suffixes)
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
    """What the notebook calls the session. Failing that, a name that means nothing else, and so no other model."""
    shell = get_ipython()
    known = dict(vars(sys.modules["__main__"]) if shell is None else shell.user_ns)
    named = {name: value for name, value in known.items() if not name.startswith("_")}
    names = itertools.chain(
        (name for name, value in named.items() if value is session),
        (
            f"{name}.session"
            for name, value in named.items()
            if isinstance(value, Report) and getattr(value, "session", None) is session
        ),
        (f"Out[{number}]" for number, value in known.get("_oh", {}).items() if value is session),
        (name for name in ("s", "session", "this_session") if name not in known),
    )
    return next(names, "...")
