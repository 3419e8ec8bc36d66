"""The geometry of a window that slides over a tensor's last axes, as in convolution and pooling."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opstep.runtime.ops.failures import Size, SizeMismatch
from opstep.runtime.primitives.arrays import check_fits, choose, full, namespace
from opstep.runtime.primitives.buffers import blank
from opstep.runtime.values.device import Array

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Window:
    """Every field has one entry for each spatial axis."""

    size: Sizes
    """The input, without padding."""
    kernel: Sizes
    strides: Sizes
    dilations: Sizes
    before: Sizes
    after: Sizes
    output: Sizes

    @functools.cached_property
    def reach(self) -> Sizes:
        """How far the windows extend into the padded input. That can be short of its end, or past it in ceil mode."""
        axes = zip(self.output, self.strides, self.kernel, self.dilations, strict=True)
        return tuple(max(n - 1, 0) * stride + (k - 1) * dilation + 1 for n, stride, k, dilation in axes)

    @functools.cached_property
    def taps(self) -> list[tuple[Any, ...]]:
        """For each kernel position in row-major order, the index of what it meets in the padded input."""
        axes = zip(self.output, self.strides, self.kernel, self.dilations, strict=True)
        slices = [[slice(i * d, i * d + max((n - 1) * s + 1, 0), s) for i in range(k)] for n, s, k, d in axes]
        return [(..., *tap) for tap in itertools.product(*slices)]

    @functools.cached_property
    def extent(self) -> Sizes:
        """The padded size that holds both the input and every window."""
        return tuple(max(b + n, r) for b, n, r in zip(self.before, self.size, self.reach, strict=True))

    @functools.cached_property
    def interior(self) -> tuple[Any, ...]:
        """The index of the input inside the padded input."""
        return (..., *(slice(b, b + n) for b, n in zip(self.before, self.size, strict=True)))

    @functools.cached_property
    def pointwise(self) -> bool:
        """Whether the windows are the input's elements, one each."""
        return self.size == self.extent == self.output and max(self.kernel) == 1

    def pad(self, x: Array, fill: float = 0) -> Array:
        if self.extent == self.size:
            return x
        padded = full(x, (*x.shape[: -len(self.size)], *self.extent), fill)
        padded[self.interior] = x
        return padded


def per_axis(name: str, values: Sequence[int] | None, count: int, least: int) -> Sizes:
    """An attribute with `count` entries, none below `least`, which is also its default."""
    if not values:
        return (least,) * count
    if len(values) != count or min(values) < least:
        raise ValueError(f"{name} must be {count} numbers of at least {least}, not {list(values)}")
    return tuple(values)


def split_padding(totals: Sequence[int], auto_pad: str) -> tuple[Sizes, Sizes]:
    """The padding before and after. The odd element goes after for SAME_UPPER, and otherwise before."""
    less, more = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def pads_itself(auto_pad: str) -> bool:
    """Whether the mode is one of the two that work the padding out from the sizes."""
    choose("auto_pad", auto_pad or "NOTSET", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    return auto_pad.startswith("SAME")


@functools.lru_cache(maxsize=1024)
def slide(
    size: Sizes,
    kernel: Sizes,
    strides: Sizes | None = None,
    dilations: Sizes | None = None,
    pads: Sizes | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> Window:
    """The window that an op's attributes describe, on an input of this spatial size."""
    rank = len(size)
    if not rank or len(kernel) != rank:
        raise ValueError(f"a kernel of shape {list(kernel)} needs an input of rank {max(len(kernel), 1) + 2}")
    kernel = per_axis("kernel_shape", kernel, rank, 1)
    strides, dilations = per_axis("strides", strides, rank, 1), per_axis("dilations", dilations, rank, 1)
    spans = [(k - 1) * dilation + 1 for k, dilation in zip(kernel, dilations, strict=True)]
    if pads_itself(auto_pad):
        totals = [max((-(-n // s) - 1) * s + span - n, 0) for n, s, span in zip(size, strides, spans, strict=True)]
        before, after = split_padding(totals, auto_pad)
    else:
        pads = per_axis("pads", None if auto_pad == "VALID" else pads, 2 * rank, 0)
        before, after = pads[:rank], pads[rank:]
    output: list[int] = []
    for n, span, stride, first, last in zip(size, spans, strides, before, after, strict=True):
        room = first + n + last - span
        count = (-(-room // stride) if ceil_mode else room // stride) + 1
        if ceil_mode and (count - 1) * stride >= first + n:
            count -= 1  # A window may not start in the padding at the end.
        if count < 1 and n:
            message = f"a window that spans {span} does not fit in a padded size of {first + n + last}"
            raise SizeMismatch(message, [Size(size, len(output))])
        output.append(max(count, 0))
    return Window(size, kernel, strides, dilations, before, after, tuple(output))


def unfold(x: Array, window: Window) -> Array:
    """[N, C, *size] to [N, C, taps, *output]: what each kernel position meets."""
    padded = window.pad(x)
    return namespace(x).stack([padded[tap] for tap in window.taps], axis=2)


def fold(columns: Array, window: Window) -> Array:
    """[N, C, taps, *output] to [N, C, *size]: the transpose of `unfold`, which sums where windows overlap."""
    shape = (*columns.shape[:2], *window.extent)
    check_fits(columns, shape)
    padded = blank(columns, shape)
    padded[...] = 0
    for i, (_, *tap) in enumerate(window.taps):
        target = padded[(..., *tap)]
        if all(part.start < part.step for part in tap):  # No earlier tap meets these elements.
            target[...] = columns[:, :, i]
        else:
            target += columns[:, :, i]
    return padded[window.interior]
