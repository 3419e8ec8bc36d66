"""Names, numbers and shapes as the panels print them."""

import math
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Literal

from opstep.inspection.binding import Binding
from opstep.runtime.ir.program import Block, Op, Variable
from opstep.runtime.values.layouts import PLAIN


def shortened(text: str, limit: int, keep: Literal["start", "end"] = "start") -> str:
    if len(text) <= limit:
        return text
    return text[: limit - 1] + "…" if keep == "start" else "…" + text[1 - limit :]


def abridged(texts: Iterable[str], limit: int) -> str:
    """The first few, with commas between them, and "…" if there are more."""
    first = list(islice(texts, limit + 1))
    return ", ".join(first if len(first) <= limit else [*first[:limit], "…"])


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def op_label(op: Op) -> str:
    """Its name, after its module unless the name has that already. "node_addmm_3" alone says little."""
    return op.name if not op.module or op.module[-1] in op.name else "/".join([*op.module, op.name])


def block_label(opener: Op, block: Block) -> str:
    """What a block is to the op that runs it, such as "then_branch"."""
    return next((role for role, inner in opener.blocks.items() if inner is block), "")


def number(value: float | None, digits: int = 5) -> str:
    """An integer in full, and a float to a few significant digits."""
    if value is None:
        return "–"
    if isinstance(value, int):
        return str(value)
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Inf" if value > 0 else "-Inf"
    return f"{value:.{digits}g}"


def dimensions(shape: Sequence[int | str | None]) -> str:
    """Where room is short, a long symbol for a size becomes "?"."""
    sizes = ("?" if size is None or (isinstance(size, str) and len(size) > 5) else str(size) for size in shape)
    return "×".join(sizes) or "scalar"


def type_text(declared: Variable | None, binding: Binding | None) -> str:
    """The type of a variable's value if it has one, else the declared type. Only that knows tuples and layouts."""
    if binding is None or (declared and declared.kind == "tuple"):
        return str(declared or "")
    laid_out = declared and declared.layout != PLAIN and len(binding.shape or ()) == 4
    return f"{binding} as {declared.layout}" if declared and laid_out else str(binding)


def stored_bytes(declared: Variable | None, binding: Binding) -> int:
    """With the padding of its layout. NC4HW4 fills the channels up to a multiple of four."""
    if (
        declared is None
        or declared.layout != "NC4HW4"
        or binding.shape is None
        or len(binding.shape) != 4
        or not binding.nbytes
    ):
        return binding.nbytes
    channels = binding.shape[1]
    return binding.nbytes // channels * (channels + -channels % 4)


def byte_size(count: int) -> str:
    size = float(count)
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5 or unit == "GB":
            break
        size /= 1000
    return f"{size:.3g} {unit}"


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.0f} µs"
