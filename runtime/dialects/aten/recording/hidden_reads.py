"""The functions in which torch reads a tensor's numbers without an op, as it does for `torch.tensor([a, b])`.

What they go on to dispatch has those numbers as constants or attributes, so each such read needs a guard.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch

Reader: TypeAlias = Callable[[Sequence[Any], Mapping[str, Any]], Iterator[torch.Tensor]]
"""From a call's arguments, the tensors that it reads so."""

_LONGEST_AS_TUPLE = 31
"""As an index, a list of tensors up to this long means a tuple of indices, and a longer one is made into a tensor."""


def _listed(data: Any) -> Iterator[torch.Tensor]:
    """The tensors in nested lists."""
    for item in data if isinstance(data, list | tuple) else ():
        if isinstance(item, torch.Tensor):
            yield item
        elif isinstance(item, list | tuple):
            yield from _listed(item)


def _in_lists(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[torch.Tensor]:
    for argument in (*args, *kwargs.values()):
        yield from _listed(argument)


def _in_index(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[torch.Tensor]:
    index = args[1]
    is_tuple = isinstance(index, tuple) or (isinstance(index, list) and len(index) <= _LONGEST_AS_TUPLE)
    return _in_lists(index if is_tuple else [index], {})


def _integers_at(position: int, keyword: str) -> Reader:
    def reader(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[torch.Tensor]:
        argument = args[position] if position < len(args) else kwargs.get(keyword)
        if isinstance(argument, torch.Tensor) and not (argument.is_floating_point() or argument.is_complex()):
            yield argument

    return reader


_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor, torch.Tensor.new)
_ON_PACKED_SEQUENCES = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu, torch._pad_packed_sequence)

READERS: dict[Any, Reader] = {
    **dict.fromkeys(_CONSTRUCTORS, _in_lists),
    **dict.fromkeys((torch.Tensor.__getitem__, torch.Tensor.__setitem__), _in_index),
    **dict.fromkeys(_ON_PACKED_SEQUENCES, _integers_at(1, "batch_sizes")),
    **dict.fromkeys((torch.tensor_split, torch.Tensor.tensor_split), _integers_at(1, "tensor_indices_or_sections")),
    torch.tensordot: _integers_at(2, "dims"),
    torch.Tensor.apply_: lambda args, kwargs: iter(args[:1]),
}
