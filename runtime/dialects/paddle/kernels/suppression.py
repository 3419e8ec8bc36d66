"""Non-maximum suppression: choosing a detector's results among boxes that overlap. These ops run on the host.

A detection is a row of [class, score, left, top, right, bottom]. Those of all images lie end to end.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opstep.runtime.dialects.paddle.kernels.declare import offsets_of, op
from opstep.runtime.ops.attributes import forwards_to
from opstep.runtime.ops.declarations import Semantics
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.tensor import format_shape

CHOOSES = Semantics(decides=True)

_LOWEST_ADAPTIVE_THRESHOLD = 0.5
"""Paddle stops lowering the overlap threshold by `nms_eta` once it is down to this."""


class _Choice(NamedTuple):
    """What is kept of one image. Each array has a row for each detection."""

    labels: HostArray
    scores: HostArray
    boxes: HostArray
    indices: HostArray
    """The place of each box among those of the whole batch."""


def areas(boxes: HostArray, pixel: int) -> HostArray:
    """A box that is turned inside out has none. `pixel` is 1 for boxes that count pixels, and else 0."""
    widths, heights = boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1]
    return np.where((widths < 0) | (heights < 0), 0, (widths + pixel) * (heights + pixel))


def _overlaps(boxes: HostArray, sizes: HostArray, first: int, others: Any, pixel: int) -> HostArray:
    """The intersection over union of one box with some others. `sizes` are the areas of all."""
    box, rest = boxes[first], boxes[others]
    apart = (rest[:, 0] > box[2]) | (rest[:, 2] < box[0]) | (rest[:, 1] > box[3]) | (rest[:, 3] < box[1])
    sides = np.minimum(box[2:], rest[:, 2:]) - np.maximum(box[:2], rest[:, :2]) + pixel
    shared = sides[:, 0] * sides[:, 1]
    return np.where(apart, 0, shared / (sizes[first] + sizes[others] - shared))


def best_first(scores: HostArray, most: int) -> HostArray:
    """The places of the `most` highest scores, or of all if that is negative. Equal scores keep their order."""
    return np.argsort(-scores, stable=True)[: most if most >= 0 else None]


def _candidates(scores: HostArray, least: float, most: int) -> HostArray:
    above = np.flatnonzero(scores > least)
    return above[best_first(scores[above], most)]


def survivors(boxes: HostArray, threshold: float, eta: float, pixel: int) -> Iterator[int]:
    """Of boxes that are sorted best first, each that overlaps no earlier survivor by more than the threshold."""
    sizes, limit = areas(boxes, pixel), np.float32(threshold)
    waiting, worst = np.arange(len(boxes)), np.zeros(len(boxes), boxes.dtype)
    while waiting.size:
        yield int(waiting[0])
        if eta < 1 and limit > _LOWEST_ADAPTIVE_THRESHOLD:
            limit *= np.float32(eta)
        # A lowered limit applies to the earlier survivors too, so each box remembers its largest overlap.
        worst = np.maximum(worst[1:], _overlaps(boxes, sizes, waiting[0], waiting[1:], pixel))
        clear = worst <= limit
        waiting, worst = waiting[1:][clear], worst[clear]


def _check_shared_boxes(boxes: HostArray, scores: HostArray) -> None:
    if boxes.ndim == 3 and boxes.shape[2] > 4:
        raise NotImplementedError("suppressing polygons is not implemented, only boxes of 4 coordinates")
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ValueError(
            "the boxes must be [batch, count, 4] and the scores [batch, classes, count], "
            f"got {format_shape(boxes.shape)} and {format_shape(scores.shape)}"
        )


def _detections(choices: Sequence[_Choice], dtype: Any) -> tuple[HostArray, HostArray, HostArray]:
    """The rows, the place of each row's box, and how many rows each image has."""
    rows = [np.column_stack([choice.labels, choice.scores, choice.boxes]) for choice in choices]
    indices = np.concatenate([np.empty(0, np.int64), *(choice.indices for choice in choices)])
    counts = np.array([len(choice.labels) for choice in choices], np.int32)
    return np.concatenate([np.empty((0, 6)), *rows]).astype(dtype), indices.astype(np.int32)[:, None], counts


def _suppress(
    boxes: HostArray,
    scores: HostArray,
    sort_by_place: bool,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float = 0.3,
    nms_eta: float = 1,
    normalized: bool = True,
    background_label: int = 0,
) -> tuple[HostArray, HostArray]:
    """The classes and places of what one image keeps, of boxes [classes, count, 4] with scores [classes, count]."""
    kept = []
    for label, row in enumerate(scores):
        if label != background_label:
            order = _candidates(row, score_threshold, nms_top_k)
            chosen = order[list(survivors(boxes[label, order], nms_threshold, nms_eta, 0 if normalized else 1))]
            kept += [(label, place) for place in (np.sort(chosen) if sort_by_place else chosen)]
    labels, places = np.array(kept, np.int64).reshape(-1, 2).T
    best = np.sort(best_first(scores[labels, places], keep_top_k))
    return labels[best], places[best]


@op(
    "pd_op.multiclass_nms3(bboxes, scores, rois_num?) -> out, index, nms_rois_num",
    "paddle.multiclass_nms3(BBoxes, Scores, RoisNum?, BBoxes?.lod) -> Out, Index, NmsRoisNum",
    means=CHOOSES,
    host_only=True,
    lod=None,
)
@forwards_to(_suppress)
def multiclass_nms(
    boxes: HostArray, scores: HostArray, counts: Any = None, offsets: Any = None, **settings: Any
) -> tuple[HostArray, HostArray, HostArray]:
    choices = []
    if scores.ndim == 2:  # After a second stage, each region has a box of its own for each class.
        if boxes.shape != (*scores.shape, 4):
            raise ValueError(f"for scores of [regions, classes], the boxes must be {[*scores.shape, 4]}")
        starts = offsets_of(counts, offsets, len(boxes))
        for start, end in itertools.pairwise(starts):
            labels, places = _suppress(boxes[start:end].swapaxes(0, 1), scores[start:end].T, True, **settings)
            rows = start + places
            choices.append(_Choice(labels, scores[rows, labels], boxes[rows, labels], rows * scores.shape[1] + labels))
    else:
        _check_shared_boxes(boxes, scores)
        for image, (own, table) in enumerate(zip(boxes, scores, strict=True)):
            labels, places = _suppress(np.broadcast_to(own, (*table.shape, 4)), table, False, **settings)
            choices.append(_Choice(labels, table[labels, places], own[places], image * len(own) + places))
    return _detections(choices, boxes.dtype)


@op("paddle.multiclass_nms2(BBoxes, Scores, BBoxes?.lod) -> Out, Index", means=CHOOSES, host_only=True, makes_lod=True)
@forwards_to(_suppress)
def multiclass_nms_with_offsets(boxes: HostArray, scores: HostArray, offsets: Any, **settings: Any) -> tuple[Any, ...]:
    rows, indices, counts = multiclass_nms(boxes, scores, None, offsets, **settings)
    return [offsets_of(counts, None, len(rows))] * 2, rows, indices


@op("paddle.multiclass_nms(BBoxes, Scores, BBoxes?.lod)", means=CHOOSES, host_only=True, makes_lod=True)
@forwards_to(_suppress)
def first_multiclass_nms(boxes: HostArray, scores: HostArray, offsets: Any, **settings: Any) -> tuple[Any, ...]:
    (starts, _), rows, _ = multiclass_nms_with_offsets(boxes, scores, offsets, **settings)
    if not len(rows):  # Paddle once had no empty tensors, and this op still says "nothing" with a single -1.
        return [np.array([0, 1])], np.full((1, 1), -1, rows.dtype)
    return [starts], rows


def _decays(boxes: HostArray, pixel: int, sigma: float | None) -> HostArray:
    """For boxes that are sorted best first, the factor by which the better ones lower each one's score."""
    sizes = areas(boxes, pixel)
    decays, largest = np.ones(len(boxes), boxes.dtype), np.zeros(len(boxes), boxes.dtype)
    for first in range(len(boxes) - 1):
        later = slice(first + 1, None)
        overlaps = _overlaps(boxes, sizes, first, later, pixel)
        # A box that is itself overlapped counts for less.
        if sigma is None:
            decay = (1 - overlaps) / (1 - largest[first])
        else:
            decay = np.exp((largest[first] ** 2 - overlaps**2) * sigma)
        decays[later], largest[later] = np.fmin(decays[later], decay), np.fmax(largest[later], overlaps)
    return decays


@op(
    "paddle.matrix_nms(BBoxes, Scores) -> Out, Index, RoisNum",
    "pd_op.matrix_nms(bboxes, scores) -> out, index, roisnum",
    means=CHOOSES,
    host_only=True,
    lod=None,
)
def matrix_nms(
    boxes: HostArray,
    scores: HostArray,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    post_threshold: float = 0,
    use_gaussian: bool = False,
    gaussian_sigma: float = 2,
    background_label: int = 0,
    normalized: bool = True,
) -> tuple[HostArray, HostArray, HostArray]:
    _check_shared_boxes(boxes, scores)
    pixel, sigma = 0 if normalized else 1, gaussian_sigma if use_gaussian else None
    choices = []
    for image, (own, table) in enumerate(zip(boxes, scores, strict=True)):
        lowered = np.full_like(table, -np.inf)
        for label, row in enumerate(table):
            if label != background_label:
                order = _candidates(row, score_threshold, nms_top_k)
                lowered[label, order] = row[order] * _decays(own[order], pixel, sigma)
        labels, places = np.unravel_index(_candidates(lowered.ravel(), post_threshold, keep_top_k), table.shape)
        choices.append(_Choice(labels, lowered[labels, places], own[places], image * len(own) + places))
    return _detections(choices, boxes.dtype)
