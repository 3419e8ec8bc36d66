"""Detectors, and the other settings of their ops. This file runs in Paddle's environments, never in opstep's.

Each function gives a network, its inputs' specs, and feeds.
"""

import numpy as np
import paddle
import paddle.nn.functional as F
from fluid import Fluid
from paddle import nn
from paddle.base.layer_helper import LayerHelper
from paddle.static import InputSpec
from paddle.vision import ops

PIR = not paddle.__version__.startswith("2.")
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def uniform(*shape):
    return RNG.random(shape, np.float32)


def random_boxes(*shape, extent=20):
    starts = uniform(*shape, 2) * extent / 2
    return np.concatenate([starts, starts + (0.2 + uniform(*shape, 2)) * extent / 2], axis=-1)


def specs_of(feed, *fixed):
    """The first axis is free, except in the inputs that are named."""
    shapes = {name: value.shape if name in fixed else (None, *value.shape[1:]) for name, value in feed.items()}
    return [InputSpec(list(shapes[name]), value.dtype.name, name) for name, value in feed.items()]


def multiclass_nms(boxes, scores, counts=None, **changes):
    """Paddle has the op, but leaves its API to PaddleDetection."""
    settings = {"score_threshold": 0.3, "nms_top_k": -1, "keep_top_k": -1, "nms_threshold": 0.4, "normalized": True}
    settings = {**settings, "nms_eta": 1.0, "background_label": -1, **changes}
    if PIR:
        return paddle._C_ops.multiclass_nms3(boxes, scores, counts, *settings.values())
    helper = LayerHelper("multiclass_nms3")
    types = {"Out": "float32", "Index": "int32", "NmsRoisNum": "int32"}
    outputs = {slot: helper.create_variable_for_type_inference(dtype) for slot, dtype in types.items()}
    inputs = {"BBoxes": boxes, "Scores": scores} | ({} if counts is None else {"RoisNum": counts})
    helper.append_op(type="multiclass_nms3", inputs=inputs, outputs=outputs, attrs=settings)
    return tuple(outputs.values())


class Yolo(nn.Layer):
    """After PP-YOLO: a deformable convolution, a pyramid of two levels, and both kinds of suppression."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2D(3, 4, 4, 4), nn.BatchNorm2D(4), nn.Mish())
        self.offsets = nn.Conv2D(4, 27, 1, 2)
        self.deformable = ops.DeformConv2D(4, 4, 3, 2, 1)
        self.heads = nn.LayerList([nn.Conv2D(8, 16, 1), nn.Conv2D(12, 14, 1)])

    def forward(self, image, size):
        fine = self.stem(image)
        offsets, mask = paddle.split(self.offsets(fine), [18, 9], axis=1)
        coarse = F.swish(self.deformable(fine, offsets, F.sigmoid(mask)))
        coarse = paddle.concat([coarse, F.max_pool2d(coarse, 3, 1, 1)], axis=1)
        fine = paddle.concat([fine, F.interpolate(coarse, scale_factor=2)], axis=1)
        large = ops.yolo_box(self.heads[0](coarse), size, [9, 12, 14, 8], 2, 0.3, 8, scale_x_y=1.05, iou_aware=True)
        small = ops.yolo_box(self.heads[1](fine), size, [3, 5, 6, 4], 2, 0.3, 4)
        boxes = paddle.concat([large[0], small[0]], axis=1)
        scores = paddle.concat([large[1], small[1]], axis=1).transpose([0, 2, 1])
        decayed = ops.matrix_nms(boxes, scores, 0.3, 0.3, 20, 8, background_label=-1, normalized=False)
        return *multiclass_nms(boxes, scores, nms_top_k=20, keep_top_k=8, normalized=False), *decayed[:2]


def yolo():
    feed = {"image": normal(2, 3, 16, 16) / 3, "size": np.array([[48, 64], [30, 20]], np.int32)}
    return Yolo(), specs_of(feed), [feed]


class Ssd(nn.Layer):
    def __init__(self):
        super().__init__()
        self.stages = nn.LayerList(
            [
                nn.Sequential(nn.Conv2D(3, 4, 3, 2, 1), nn.ReLU6(), nn.MaxPool2D(2, 2, ceil_mode=True)),
                nn.Sequential(nn.Conv2D(4, 4, 3, 2, 1, groups=4), nn.Conv2D(4, 4, 1), nn.Tanh()),
            ]
        )
        self.deltas = nn.LayerList([nn.Conv2D(4, 4 * 4, 1) for _ in range(2)])
        self.classes = nn.LayerList([nn.Conv2D(4, 4 * 3, 1) for _ in range(2)])

    def forward(self, image):
        x, priors, variances, deltas, logits = image, [], [], [], []
        for level, side in enumerate([3.0, 6.0]):
            x = self.stages[level](x)
            boxes, variance = ops.prior_box(x, image, [side], [2 * side], [2.0], flip=True, clip=True)
            priors.append(boxes.reshape([-1, 4]))
            variances.append(variance.reshape([-1, 4]))
            deltas.append(self.deltas[level](x).transpose([0, 2, 3, 1]).reshape([0, -1, 4]))
            logits.append(self.classes[level](x).transpose([0, 2, 3, 1]).reshape([0, -1, 3]))
        priors, variances = paddle.concat(priors), paddle.concat(variances)
        boxes = ops.box_coder(priors, variances, paddle.concat(deltas, 1), "decode_center_size")
        scores = F.softmax(paddle.concat(logits, 1)).transpose([0, 2, 1])
        return multiclass_nms(boxes, scores, nms_top_k=30, keep_top_k=10, nms_threshold=0.45, background_label=0)


def ssd():
    feed = {"image": normal(2, 3, 10, 13) / 2}
    return Ssd(), specs_of(feed), [feed]


class TwoStages(nn.Layer):
    """After Faster R-CNN with a feature pyramid."""

    def __init__(self):
        super().__init__()
        self.stem, self.odds, self.shifts = nn.Conv2D(3, 2, 4, 4), nn.Conv2D(2, 2, 1), nn.Conv2D(2, 8, 1)
        self.classes, self.deltas = nn.Linear(8, 3), nn.Linear(8, 12)

    def forward(self, image, size):
        x = F.tanh(self.stem(image))
        rows, columns = paddle.meshgrid(paddle.arange(2.0, 16, 4), paddle.arange(2.0, 20, 4))
        sides = paddle.assign(np.array([[-2, -2, 2, 2], [-7, -5, 7, 5]], np.float32))
        anchors = paddle.stack([columns, rows, columns, rows], -1).unsqueeze(2) + sides
        proposed = [self.odds(x), self.shifts(x) / 2, size, anchors, paddle.ones_like(anchors)]
        regions, _, counts = ops.generate_proposals(*proposed, 30, 6, 0.5, 2.0, return_rois_num=True)
        levels, places, level_counts = ops.distribute_fpn_proposals(regions, 2, 3, 3, 8, rois_num=counts)
        pooled = [
            ops.roi_align(x, levels[0], level_counts[0], 2, 1 / 4),
            ops.roi_align(F.avg_pool2d(x, 2, ceil_mode=True), levels[1], level_counts[1], 2, 1 / 8),
        ]
        features = paddle.gather(paddle.concat(pooled), places).flatten(1)
        deltas = self.deltas(features).reshape([-1, 3, 4])
        boxes = ops.box_coder(regions, [0.1, 0.1, 0.2, 0.2], deltas, "decode_center_size", False, axis=1)
        return multiclass_nms(boxes, F.softmax(self.classes(features)), counts, keep_top_k=5, background_label=2)


def two_stages():
    feed = {"image": normal(2, 3, 16, 20) / 3, "size": np.array([[16, 20], [12, 15]], np.float32)}
    return TwoStages(), specs_of(feed), [feed]


class Suppression(nn.Layer):
    def forward(self, boxes, scores, distinct, counts):
        own_boxes, own_scores = boxes.reshape([-1, 3, 4]), scores[:, 0].reshape([-1, 3])
        decay = {"score_threshold": 0.3, "post_threshold": 0.2, "nms_top_k": -1, "keep_top_k": -1, "return_index": True}
        return [
            *multiclass_nms(boxes, scores),
            *multiclass_nms(boxes, scores, normalized=False, nms_top_k=5, background_label=1),
            *multiclass_nms(boxes, scores, keep_top_k=5, score_threshold=0.5),
            *multiclass_nms(boxes, scores, nms_threshold=0.8, nms_eta=0.8),
            *multiclass_nms(own_boxes, own_scores, counts),
            *multiclass_nms(own_boxes, own_scores, counts, keep_top_k=3, background_label=0),
            *ops.matrix_nms(boxes, distinct, **decay),
            *ops.matrix_nms(boxes, distinct, **decay, use_gaussian=True, gaussian_sigma=1.5, normalized=False),
            *ops.matrix_nms(boxes, distinct, **{**decay, "nms_top_k": 4, "keep_top_k": 5}, background_label=-1),
        ]


def suppression():
    """Matrix NMS gets scores of its own, since Paddle leaves the order of its ties to the C++ library."""
    boxes, scores, counts = random_boxes(3, 12), uniform(3, 3, 12), np.array([5, 0, 7], np.int32)
    scores[1] /= 10  # This image has no detections.
    odd = boxes.round()
    odd[:, 1] = odd[:, 2] = odd[:, 0]
    odd[:, 3] = odd[:, 4] = [5, 5, 5, 5]
    odd[:, 5:8] = [[9, 9, 3, 3], [0, 0, 4, 4], [4, 0, 8, 4]]  # One is inside out, and two touch.
    cases = [(boxes, scores, scores), (boxes, scores / 10, scores / 10), (odd, (scores * 4).round() / 4, scores)]
    feeds = [{"boxes": b, "scores": s, "distinct": d, "counts": counts} for b, s, d in cases]
    return Suppression(), specs_of(feeds[0]), feeds


class Boxes(nn.Layer):
    def forward(self, x, size, regions, counts, priors):
        maps, deltas, extent = x[:, :2], x[:, :4].reshape([-1, 3, 4]), size.astype("float32")
        anchors = paddle.tile(priors[:2], [12, 1]).reshape([3, 4, 2, 4])
        proposed = [maps, x[:, 4:12] * 3, extent, anchors, anchors / 40 + 0.5]
        levels, places, counted = ops.distribute_fpn_proposals(regions, 1, 4, 3, 8, True, counts)
        return [
            *ops.yolo_box(x, size, [2, 3, 5, 4], 2, 0.4, 2, clip_bbox=False, scale_x_y=1.2),
            *ops.yolo_box(x, size, [2, 3, 5, 4], 1, 0.0, 2, iou_aware=True, iou_aware_factor=0.3),
            *ops.prior_box(maps[:, :, :1], x, [1.0, 2.0], [2.0, 3.0], [1.0, 2.0], min_max_aspect_ratios_order=True),
            *ops.prior_box(maps, x, [2.0], None, [2.0, 0.5], flip=True, steps=[1.5, 2.0], offset=0.25),
            ops.box_coder(priors, priors / 9 + 0.1, regions),
            ops.box_coder(priors, [0.1, 0.1, 0.2, 0.2], regions, box_normalized=False),
            ops.box_coder(priors, [1.0, 0.5, 0.2, 0.1], deltas, "decode_center_size", False),
            ops.box_coder(priors, priors / 20, deltas.transpose([1, 0, 2]), "decode_center_size", axis=1),
            ops.roi_align(maps, regions, counts, (2, 3), 0.25),
            ops.roi_align(maps, regions, counts, 2, 0.5, sampling_ratio=2, aligned=False),
            ops.roi_align(maps, regions - 6, counts, 1, 0.25, aligned=False),
            ops.roi_align(maps, paddle.concat([regions[:, :3], regions[:, 1:2]], 1), counts, 1),
            *ops.generate_proposals(*proposed, -1, -1, 0.8, 3.0, 0.7, pixel_offset=True, return_rois_num=True),
            *ops.generate_proposals(*proposed, 1, 5, 0.0, 0.0, return_rois_num=True),
            *ops.generate_proposals(*proposed, 10, 5, 0.5, 100.0, return_rois_num=True),
            *[*levels, places, *counted],
        ]


def boxes():
    feed = {"x": normal(2, 14, 3, 4), "size": np.array([[18, 24], [9, 11]], np.int32)}
    regions = np.concatenate([random_boxes(2), random_boxes(1, extent=6), random_boxes(2, extent=40)])
    feed |= {"regions": regions, "counts": np.array([3, 2], np.int32), "priors": random_boxes(3)}
    return Boxes(), specs_of(feed, "priors"), [feed]


class Features(nn.Layer):
    """What the backbones, necks and heads of detectors use beyond what a classifier does."""

    def __init__(self):
        super().__init__()
        self.layers = nn.LayerList(
            [
                nn.GroupNorm(2, 4),
                nn.GroupNorm(3, 6, data_format="NHWC", weight_attr=False),
                nn.InstanceNorm2D(4),
                nn.InstanceNorm2D(4, weight_attr=False, bias_attr=False),
                nn.PixelShuffle(2),
            ]
        )
        self.deformable = ops.DeformConv2D(4, 2, 2, 2, 1, dilation=2, deformable_groups=2, groups=2, bias_attr=False)

    def forward(self, x, grid, offsets, index):
        one, rows = x[:, :1], x[0, 0]
        whole, cube = (rows * 1.5).floor(), one.unsqueeze(1)
        array = paddle.tensor.array_write(rows, paddle.zeros([1], "int64"))
        paddle.tensor.array_write(whole, paddle.ones([1], "int64"), array)
        paddings = [(mode, corners) for mode in ("zeros", "border", "reflection") for corners in (False, True)]
        return [
            *[layer(x) for layer in self.layers],
            F.pixel_shuffle(x.transpose([0, 2, 3, 1]), 2, "NHWC"),
            self.deformable(x, offsets),
            self.deformable(x, offsets, F.sigmoid(offsets[:, :8])),
            *[F.grid_sample(one, grid, "bilinear", mode, corners) for mode, corners in paddings],
            *[F.grid_sample(one, grid, "nearest", mode, corners) for mode, corners in paddings],
            *[F.pad(one, [1, 2, 0, 3], mode, 1.5) for mode in ("constant", "reflect", "replicate", "circular")],
            F.pad(cube, [0, 1, 1, 0, 2, 0], data_format="NDHWC"),
            F.pad(rows, [1, 0, 0, 2], value=-1.0),
            F.max_pool2d(one, 2, 1, "SAME", ceil_mode=True),
            F.max_pool2d(one, 1, 3, "SAME", ceil_mode=True),
            F.avg_pool2d(one, 4, 3, "SAME", ceil_mode=True),
            F.avg_pool2d(one, 2, 2, "SAME", exclusive=False),
            F.avg_pool2d(one, 2, 2, 1, ceil_mode=True),
            F.interpolate(one, size=[1, 4], mode="bilinear"),
            F.interpolate(one.reshape([-1, 1, 30, 1]), scale_factor=[0.6, 1.0]),
            *[*paddle.topk(rows, 2), *paddle.topk(rows, index[0, 1], axis=0, largest=False)],
            *[paddle.argsort(rows), paddle.argsort(rows, 0, descending=True)],
            *[paddle.gather_nd(rows, index), paddle.gather_nd(x[0], index), paddle.index_select(rows, index[0], 1)],
            *[paddle.take_along_axis(rows[:3], index, 1), paddle.masked_select(rows, rows > 0), paddle.nonzero(whole)],
            *[rows[::2, 1::3], rows[::-1], rows[3:0:-2], rows[index[0, 1], ::2], rows.flip([0, -1])],
            *[paddle.strided_slice(rows, [1], [4], [-1], [-2]), paddle.strided_slice(rows, [0], [-1], [-4], [-1])],
            *[*paddle.unbind(index, 1), *paddle.unstack(index), rows[0].expand_as(rows)],
            *[rows.cumsum(), rows.cumsum(0), (rows > 0).any(1), (rows > -2).all(), (rows > 0) & ~(whole > 0)],
            *[array[0], array[-1], index | (index + 3), F.softplus(rows * 9, 2, 5), F.mish(rows * 15)],
        ]


def features():
    grid = normal(2, 2, 5, 2)
    grid[0, 0] = [[-1, 1], [0, 0], [1, -1], [0, 0.25], [-0.6, -0.25]]  # On the edges, and between two elements.
    feed = {"x": normal(2, 4, 5, 6), "grid": grid, "offsets": normal(2, 16, 3, 3)}
    feed["index"] = np.array([[0, 2], [3, 4], [1, 1]])
    return Features(), specs_of(feed, "index"), [feed]


def first_generation():
    """The detection ops of Paddle 1, where sequence offsets say which image a box is from."""
    fluid = Fluid()
    op, x = fluid.op, fluid.data("x", [-1, 2, 5, 6])
    boxes, scores = fluid.data("boxes", [-1, 6, 4]), fluid.data("scores", [-1, 3, 6])
    regions = fluid.data("regions", [-1, 4], lod_level=1)
    size = fluid.weight("size", np.array([4, 9], np.int32))
    for method in ("nearest", "bilinear"):
        for name, more, attrs in [
            ("scaled", {}, {"scale": 1.5, "align_corners": False, "align_mode": 0}),
            ("sized", {}, {"out_h": 7, "out_w": 4}),
            ("given", {"OutSize": size}, {"out_h": -1, "out_w": -1, "align_corners": False}),
        ]:
            op(f"{method}_interp", f"{method}.{name}", {"X": x, **more}, interp_method=method, **attrs)
    op("top_k", "best", {"X": op("flatten2", "flat", {"X": x}, "Out XShape", axis=2)}, "Out Indices", k=2)
    op("top_k", "largest", {"X": regions}, "Out Indices", k=1)
    for name, like in [("per_image", x), ("per_sequence", regions)]:
        op("fill_constant_batch_size_like", name, {"Input": like}, shape=[2, -1], output_dim_idx=1, value=2.5)
    op("roi_align", "pooled", {"X": x, "ROIs": regions}, pooled_height=2, pooled_width=2, spatial_scale=0.25)
    levels = {"min_level": 2, "max_level": 3, "refer_level": 3, "refer_scale": 9}
    op("distribute_fpn_proposals", "low", {"FpnRois": regions}, "MultiFpnRois MultiFpnRois RestoreIndex", **levels)
    priors = fluid.weight("priors", random_boxes(3))
    coded = op("box_coder", "coded", {"PriorBox": priors, "TargetBox": regions}, "OutputBox")
    decoding = {"code_type": "decode_center_size"}
    own = op(
        "box_coder", "own", {"PriorBox": priors, "TargetBox": op("tanh", "near", {"X": coded})}, "OutputBox", **decoding
    )
    odds = op("softmax", "odds", {"X": op("reduce_sum", "logits", {"X": coded}, dim=[2])})
    settings = {"score_threshold": 0.3, "nms_top_k": 4, "keep_top_k": 5}
    op("multiclass_nms", "own.kept", {"BBoxes": own, "Scores": odds}, background_label=-1, **settings)
    op("multiclass_nms2", "indexed", {"BBoxes": boxes, "Scores": scores}, "Out Index", **settings)
    kept = op("multiclass_nms", "kept", {"BBoxes": boxes, "Scores": scores}, **settings)
    feed = {"x": normal(2, 2, 5, 6), "boxes": random_boxes(2, 6), "scores": uniform(2, 3, 6)}
    feed |= {"regions": random_boxes(5), "regions@lod": np.array([[0, 2, 5]])}
    factors = np.array([[0.1, 1], [0.1, 0.1]], np.float32)[:, :, None, None]
    return fluid, [kept], [feed, *({**feed, "scores": feed["scores"] * factor} for factor in factors)]


NETWORKS = {build.__name__: build for build in (yolo, ssd, two_stages, suppression, boxes, features)}
