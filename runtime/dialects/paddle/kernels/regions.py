"""The ops between the two stages of a detector such as Faster R-CNN: proposing regions, and reading them.

The regions of all images lie end to end. Either a tensor of counts or their LoD says which image each is from.
"""

import itertools
import math
from typing import Any

import numpy as np

from opstep.runtime.dialects.onnx.kernels import sampling
from opstep.runtime.dialects.paddle.kernels.boxes import centres_and_sizes, decoded
from opstep.runtime.dialects.paddle.kernels.declare import offsets_of, op
from opstep.runtime.dialects.paddle.kernels.suppression import CHOOSES, areas, best_first, survivors
from opstep.runtime.ops.attributes import forwards_to
from opstep.runtime.ops.declarations import Semantics
from opstep.runtime.primitives.arrays import beside
from opstep.runtime.values.device import Array, HostArray

_LARGEST_GROWTH = math.log(1000 / 16)
"""Paddle lets a proposal's side be at most 1000/16 times its anchor's."""
_LEVEL_NUDGE = 1e-6
"""Paddle adds this before the logarithm that gives a region's level, so that an empty region has one."""


@op(
    "pd_op.generate_proposals(scores, bbox_deltas, im_shape, anchors, variances)"
    " -> rpn_rois, rpn_roi_probs, rpn_rois_num",
    means=CHOOSES,
    host_only=True,
    lod=None,
)
def generate_proposals(
    scores: HostArray,
    deltas: HostArray,
    image_sizes: HostArray,
    anchors: HostArray,
    variances: HostArray,
    *,
    pre_nms_top_n: int,
    post_nms_top_n: int,
    nms_thresh: float,
    min_size: float,
    eta: float,
    pixel_offset: bool = True,
) -> tuple[HostArray, HostArray, HostArray]:
    if scores.ndim != 4 or deltas.shape != (len(scores), 4 * scores.shape[1], *scores.shape[2:]):
        raise ValueError("the scores must be [batch, anchors, rows, columns], and the deltas have 4 for each anchor")
    if not anchors.size == variances.size == math.prod(deltas.shape[1:]) or image_sizes.shape != (len(scores), 2):
        raise ValueError(
            "there must be an anchor and 4 variances for each score, and a height and width for each image"
        )
    pixel, anchors, variances = int(pixel_offset), anchors.reshape(-1, 4), variances.reshape(-1, 4)
    regions, odds = [], []
    for image, extent in enumerate(image_sizes[:, ::-1]):
        row = np.moveaxis(scores[image], 0, -1).ravel()
        order = best_first(row, pre_nms_top_n or -1)
        shifts = np.moveaxis(deltas[image], 0, -1).reshape(-1, 4)[order] * variances[order]
        shifts[:, 2:] = np.minimum(shifts[:, 2:], _LARGEST_GROWTH)
        boxes = decoded(anchors[order], shifts, pixel).clip(0, np.tile(extent, 2) - pixel)
        centres, sizes = centres_and_sizes(boxes, pixel)
        kept = np.flatnonzero(((sizes >= max(min_size, 1)) & (centres <= extent)).all(axis=1))
        if nms_thresh > 0:
            kept = kept[np.argsort(row[order[kept]], stable=True)[::-1]]  # Of equal scores, the last goes first.
            most = post_nms_top_n if post_nms_top_n > 0 else None
            kept = kept[list(itertools.islice(survivors(boxes[kept], nms_thresh, eta, pixel), most))]
        # An image without proposals gets one of zeros.
        regions.append(boxes[kept] if len(kept) else np.zeros((1, 4), boxes.dtype))
        odds.append(row[order[kept], None] if len(kept) else np.zeros((1, 1), row.dtype))
    return np.concatenate(regions), np.concatenate(odds), np.array(list(map(len, regions)), np.int32)


@op(
    "paddle.generate_proposals_v2(Scores, BboxDeltas, ImShape, Anchors, Variances) -> RpnRois, RpnRoiProbs, RpnRoisNum",
    means=CHOOSES,
    host_only=True,
    lod=None,
)
def generate_proposals_v2(
    *operands: HostArray,
    pre_nms_topN: int,
    post_nms_topN: int,
    nms_thresh: float,
    min_size: float,
    eta: float,
    pixel_offset: bool = True,
) -> tuple[HostArray, HostArray, HostArray]:
    return generate_proposals(
        *operands,
        pre_nms_top_n=pre_nms_topN,
        post_nms_top_n=post_nms_topN,
        nms_thresh=nms_thresh,
        min_size=min_size,
        eta=eta,
        pixel_offset=pixel_offset,
    )


@op(
    "pd_op.distribute_fpn_proposals(fpn_rois, rois_num?) -> multi_fpn_rois, multi_level_rois_num, restore_index",
    means=CHOOSES,
    host_only=True,
    lod=None,
)
def distribute_proposals(
    regions: HostArray,
    counts: Any,
    offsets: Any = None,
    *,
    min_level: int,
    max_level: int,
    refer_level: int,
    refer_scale: int,
    pixel_offset: bool = True,
) -> tuple[list[HostArray], list[HostArray], HostArray]:
    """For each level of a feature pyramid, the regions of its size and their counts. Then where each region went."""
    if regions.ndim != 2 or regions.shape[1] != 4:
        raise ValueError("the regions must be [count, 4]")
    if not 0 <= max_level - min_level < 64:
        raise ValueError(f"a pyramid cannot have the levels {min_level} to {max_level}")
    lengths = np.diff(offsets_of(counts, offsets, len(regions)))
    images = np.arange(len(lengths)).repeat(lengths)
    sides = np.sqrt(areas(regions, int(pixel_offset)))
    levels = np.floor(np.log2(sides / refer_scale + _LEVEL_NUDGE) + refer_level)
    levels = np.fmin(np.fmax(levels, min_level), max_level)
    members = [np.flatnonzero(levels == level) for level in range(min_level, max_level + 1)]
    return (
        [regions[rows] for rows in members],
        [np.bincount(images[rows], minlength=len(lengths)).astype(np.int32) for rows in members],
        np.argsort(np.concatenate(members)).astype(np.int32)[:, None],
    )


@op(
    "paddle.distribute_fpn_proposals(FpnRois, RoisNum?, FpnRois?.lod) -> MultiFpnRois, RestoreIndex, MultiLevelRoIsNum",
    means=CHOOSES,
    host_only=True,
    makes_lod=True,
)
@forwards_to(distribute_proposals)
def distribute_proposals_with_offsets(regions: HostArray, counts: Any, offsets: Any, **levels: Any) -> tuple[Any, ...]:
    parts, part_counts, places = distribute_proposals(regions, counts, offsets, **levels)
    starts = [offsets_of(each, None, len(part)) for part, each in zip(parts, part_counts, strict=True)]
    return starts, *parts, places, *part_counts


@op(
    "paddle.roi_align(X, ROIs, RoisNum?, ROIs?.lod)",
    "pd_op.roi_align(x, boxes, boxes_num?)",
    means=Semantics(family="pool"),
    lod=None,
    host_inputs=("regions", "counts", "offsets"),
)
def roi_align(
    x: Array,
    regions: HostArray,
    counts: Any,
    offsets: Any = None,
    *,
    pooled_height: int = 1,
    pooled_width: int = 1,
    spatial_scale: float = 1,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Array:
    lengths = np.diff(offsets_of(counts, offsets, len(regions)))
    if len(regions) and len(lengths) != x.shape[0]:
        raise ValueError(f"the regions are of {len(lengths)} images, but the batch has {x.shape[0]}")
    y = sampling.roi_align(
        x,
        regions,
        np.arange(len(lengths)).repeat(lengths),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=pooled_height,
        output_width=pooled_width,
        sampling_ratio=max(sampling_ratio, 0),
        spatial_scale=spatial_scale,
    )
    if aligned and sampling_ratio <= 0:
        # A region without width or height has no samples. Paddle's CPU kernel still divides by their number.
        y[beside(y, (regions[:, :2] == regions[:, 2:]).any(axis=1))] = math.nan
    return y
