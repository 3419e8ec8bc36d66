"""How a tensor's elements lie in memory. torch picks kernels by that, so a replay must lay them out as they were."""

from collections.abc import Sequence

import torch

ALIGNMENT = 64
"""torch starts each storage at a multiple of this many bytes. A view, or a mapped file's weight, starts anywhere."""


def span(shape: Sequence[int], stride: Sequence[int]) -> int:
    """How many elements' worth of memory lie from a tensor's first element to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


def is_dense(shape: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether the elements fill their span, in any order of the axes, with no gap and no overlap."""
    needed = 1
    for step, size in sorted(zip(stride, shape, strict=True)):
        if size != 1 and step != needed:
            return False
        needed *= size
    return True


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    steps, step = [], 1
    for size in reversed(shape):
        steps.append(step)
        step *= max(size, 1)
    return tuple(reversed(steps))


def alignment_of(tensor: torch.Tensor) -> int:
    """How many bytes past a multiple of ALIGNMENT the tensor starts."""
    return tensor.data_ptr() % ALIGNMENT


def strided_copy(tensor: torch.Tensor, alignment: int = 0) -> torch.Tensor:
    """A copy with the same strides. `clone` would close the gaps between the elements."""
    length, lead = span(tensor.shape, tensor.stride()), alignment // tensor.element_size()
    memory = tensor.new_empty(lead + length)
    memory[lead:] = tensor.as_strided((length,), (1,))
    return memory.as_strided(tensor.shape, tensor.stride(), lead)


def store(target: torch.Tensor, values: torch.Tensor) -> None:
    """As `target.copy_(values)`, which refuses a target that has been expanded."""
    once = tuple(slice(None) if step else slice(1) for step in target.stride())
    target[once].copy_(values[once])


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    copies = (tensor.clone(memory_format=torch.contiguous_format) for tensor in (first, second))
    return torch.equal(*(copy.view(-1).view(torch.uint8) for copy in copies))
