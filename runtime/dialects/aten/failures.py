"""torch raises plain errors. The facts that `diagnose` needs are worked out here, from the op's operands."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from opstep.runtime.dialects.aten.overloads import NUMPY_DTYPES, Overload
from opstep.runtime.dialects.aten.semantics import semantics_for
from opstep.runtime.ops.failures import (
    CountMismatch,
    DivisionByZero,
    IndexOutOfRange,
    KernelFailure,
    Size,
    SizeMismatch,
    WrongDtype,
    not_broadcasting,
)
from opstep.runtime.primitives.arrays import broadcast_shape

Arguments = Mapping[str, Any]


def check_before_running(overload: Overload, arguments: Arguments) -> None:
    """On a GPU, an index that is out of range would end the CUDA context, and the process would have to restart."""
    if semantics_for(overload).indexes and not _operand(overload, arguments, "data").is_cpu:
        _check_indices(overload, arguments)


def explained(overload: Overload, arguments: Arguments, error: Exception) -> Exception | None:
    """The typed failure behind torch's error, if one can be told. Otherwise its first line, or None to keep it."""
    message = str(error).strip().partition("\n")[0]
    try:
        _check_count(overload, arguments)
        _check_sizes(overload, arguments, message)
        _check_indices(overload, arguments)
        _check_divisor(overload, arguments)
        _check_dtypes(overload, arguments, message)
    except KernelFailure as failure:
        return failure
    except (RuntimeError, LookupError, TypeError, AttributeError):
        pass  # The operands are wrong in some further way, such as their ranks.
    return ValueError(message) if type(error) is RuntimeError else None


def _operand(overload: Overload, arguments: Arguments, role: Any) -> Any:
    places = semantics_for(overload).roles.get(role, role)
    names = places if isinstance(places, tuple) else (places,)
    return next((arguments[name] for name in map(str, names) if name in arguments), None)


def _tensors(arguments: Arguments) -> list[torch.Tensor]:
    return [value for name, value in arguments.items() if isinstance(value, torch.Tensor) and name != "out"]


def _first_true(mask: torch.Tensor) -> tuple[int, ...] | None:
    return tuple(mask.nonzero()[0].tolist()) if mask.any() else None


def _check_count(overload: Overload, arguments: Arguments) -> None:
    if semantics_for(overload).reshapes and (target := _operand(overload, arguments, "sizes")) is not None:
        count, known = arguments["self"].numel(), math.prod(size for size in target if size != -1)
        if (known and count % known) if -1 in target else count != known:
            raise CountMismatch(f"{count:,} elements do not fill the shape {list(target)}", count, tuple(target))


def _check_sizes(overload: Overload, arguments: Arguments, message: str) -> None:
    if semantics_for(overload).elementwise:
        shapes = [tuple(tensor.shape) for tensor in _tensors(arguments)]
        functools.reduce(broadcast_shape, shapes)
        if overload.written(arguments) == ("self",):
            target = tuple(arguments["self"].shape)
            if sizes := [size for shape in shapes for size in not_broadcasting(shape, target)]:
                raise SizeMismatch(message, sizes)
    for first, axis, second, other_axis in _equal_sizes(overload, arguments):
        if first.shape[axis] != second.shape[other_axis] * arguments.get("groups", 1):
            raise SizeMismatch(message, [_size(first, axis), _size(second, other_axis)])
    if overload.stem == "expand" and (sizes := not_broadcasting(tuple(arguments["self"].shape), arguments["size"])):
        raise SizeMismatch(message, [size for size in sizes if arguments["size"][size.axis - len(size.shape)] != -1])


def _size(tensor: torch.Tensor, axis: int) -> Size:
    return Size(tuple(tensor.shape), axis % tensor.ndim)


def _equal_sizes(overload: Overload, arguments: Arguments) -> Iterator[tuple[torch.Tensor, int, torch.Tensor, int]]:
    """The pairs of axes that the op needs to be equal."""
    semantics, stem = semantics_for(overload), overload.stem
    data, weights = _operand(overload, arguments, "data"), _operand(overload, arguments, "weights")
    if stem in ("convolution", "_convolution"):
        if not arguments["transposed"]:
            yield data, 1, weights, 1
    elif stem == "linear":
        yield data, -1, weights, -1
    elif semantics.accumulates is not None and semantics.family == "layer" and weights is not None:
        yield data, -1, weights, max(weights.ndim - 2, 0)
        if stem in ("bmm", "baddbmm"):
            yield data, 0, weights, 0
    elif semantics.family == "norm" and weights is not None:
        if "normalized_shape" in arguments:
            yield from ((data, -back, weights, -back) for back in range(1, weights.ndim + 1))
        else:
            yield data, 1, weights, 0
    elif stem in ("cat", "stack"):
        first, *others = [tensor for tensor in data if tensor.shape != (0,)]
        joined = arguments.get("dim", 0) % first.ndim if stem == "cat" else None
        yield from ((first, axis, other, axis) for other in others for axis in range(first.ndim) if axis != joined)
    elif stem.startswith("nll_loss") and data.ndim > 1:
        yield data, 0, arguments["target"], 0


def _check_indices(overload: Overload, arguments: Arguments) -> None:
    if not semantics_for(overload).indexes:
        return
    data = _operand(overload, arguments, "data")
    for item, indices, axis, from_the_end in _indexed_axes(overload, arguments, data.ndim):
        bound = data.shape[axis] if data.ndim else 1
        outside = (indices >= bound) | (indices < (-bound if from_the_end else 0))
        if overload.stem.startswith("nll_loss"):
            outside &= indices != arguments["ignore_index"]
        if (where := _first_true(outside)) is not None:
            index, place = int(indices[where]), f" at {list(where)} of the indices" if where else ""
            message = f"index {index}{place} is out of range for axis {axis}, of size {bound}"
            raise IndexOutOfRange(message, where, tuple(indices.shape), index, bound, axis, item=item)


def _indexed_axes(overload: Overload, arguments: Arguments, rank: int) -> Iterator[tuple[int, torch.Tensor, int, bool]]:
    """Each tensor of indices: its number, itself, the axis that it runs along, and whether it may be negative."""
    indices: torch.Tensor | Sequence[torch.Tensor | None] = _operand(overload, arguments, "indices")
    if isinstance(indices, torch.Tensor):
        axis = min(1, rank - 1) if overload.stem.startswith("nll_loss") else arguments.get("dim", 0) % max(rank, 1)
        if not indices.is_floating_point():
            yield 0, indices, axis, overload.stem.startswith("index_fill")
        return
    axis = item = 0
    for index in indices:
        if index is None:
            axis += 1
            continue
        is_mask = index.dtype in (torch.bool, torch.uint8)
        if not is_mask:
            yield item, index, axis, True
        axis += index.ndim if is_mask else 1
        item += 1


def _check_divisor(overload: Overload, arguments: Arguments) -> None:
    divisor = _operand(overload, arguments, "divisor")
    if not semantics_for(overload).divides or not isinstance(divisor, torch.Tensor):
        return
    integers = not any(tensor.is_floating_point() for tensor in _tensors(arguments))
    if integers and (where := _first_true(divisor == 0)) is not None:
        message = f"integers cannot be divided by zero, and the divisor is 0 at {list(where)}"
        raise DivisionByZero(message, where, tuple(divisor.shape))


def _check_dtypes(overload: Overload, arguments: Arguments, message: str) -> None:
    semantics = semantics_for(overload)
    dtypes = list(dict.fromkeys(NUMPY_DTYPES[tensor.dtype] for tensor in _tensors(arguments)))
    if semantics.family == "layer" and semantics.accumulates is not None and len(dtypes) > 1:
        raise WrongDtype(message, dtypes)
    indices = _operand(overload, arguments, "indices") if semantics.indexes else None
    if isinstance(indices, torch.Tensor) and indices.dtype not in (torch.int64, torch.int32):
        raise WrongDtype(message, [NUMPY_DTYPES[indices.dtype]])
