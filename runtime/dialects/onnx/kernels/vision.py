"""The two ends of a vision model: decoding an image and pruning detections. Both run on the host."""

import io

import numpy as np

from opstep.runtime.ops.declarations import Semantics
from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.arrays import choose, scalar
from opstep.runtime.values.device import HostArray

FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")
"""Those that the standard lists. Some of Pillow's others start an outside program."""


@kernel("ImageDecoder", since=20, host_only=True)
def image_decoder(stream: HostArray, *, pixel_format: str = "RGB") -> HostArray:
    try:
        from PIL import Image
    except ImportError as error:
        raise ImportError('decoding an image needs Pillow: pip install "opstep[image]"') from error
    mode = choose("pixel_format", pixel_format, {"RGB": "RGB", "BGR": "RGB", "Grayscale": "L"})
    try:
        with Image.open(io.BytesIO(stream.tobytes()), formats=FORMATS) as image:
            pixels = np.atleast_3d(np.array(image.convert(mode)))
    except (OSError, SyntaxError, ValueError):
        return np.empty((0, 0, len(mode)), np.uint8)  # The standard's answer to a stream that cannot be decoded.
    return pixels[..., ::-1].copy() if pixel_format == "BGR" else pixels


@kernel("NonMaxSuppression", Semantics(decides=True), since=10, host_only=True)
def non_max_suppression(
    boxes: HostArray,
    scores: HostArray,
    limit: HostArray | None = None,
    iou_threshold: HostArray | None = None,
    score_threshold: HostArray | None = None,
    *,
    center_point_box: int = 0,
) -> HostArray:
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ValueError("boxes must be [batch, count, 4] and scores [batch, classes, count]")
    most = 0 if limit is None else int(scalar(limit, "max_output_boxes_per_class"))
    overlap = 0 if iou_threshold is None else scalar(iou_threshold, "iou_threshold")
    first, second = boxes[..., :2], boxes[..., 2:]
    if choose("center_point_box", center_point_box, (0, 1)):
        first, second = first - second / 2, first + second / 2
    low, high = np.minimum(first, second), np.maximum(first, second)
    selected = []
    for image, category in np.ndindex(scores.shape[:2]):
        row = scores[image, category]
        order = np.argsort(-row, kind="stable")
        if score_threshold is not None:
            order = order[row[order] > scalar(score_threshold, "score_threshold")]
        selected += [(image, category, box) for box in _survivors(low[image], high[image], order, most, overlap)]
    return np.array(selected, np.int64).reshape(-1, 3)


def _survivors(low: HostArray, high: HostArray, order: HostArray, most: int, overlap: HostArray | int) -> list[int]:
    areas = (high - low).prod(axis=1)
    kept: list[int] = []
    while order.size and len(kept) < most:
        best, order = order[0], order[1:]
        kept.append(best)
        shared = (np.minimum(high[best], high[order]) - np.maximum(low[best], low[order])).clip(0).prod(axis=1)
        order = order[~(shared / (areas[best] + areas[order] - shared) > overlap)]
    return kept
