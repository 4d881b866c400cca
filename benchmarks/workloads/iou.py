"""The IoU family and matching."""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

import torchroi
from benchmarks import inputs, peers
from benchmarks.agreement import require_agreement
from benchmarks.workloads import Rival, Workload, shared_call


def _truths_and_boxes(
    truths: int, count: int, dtype: torch.dtype = torch.float32, layout: str = "contiguous"
) -> tuple[Tensor, Tensor]:
    """With `count >= truths`, every ground truth overlaps some box."""
    scene = inputs.objects(max(truths, count // 10))
    boxes = inputs.around(scene, count)
    return inputs.stored(scene[:truths], dtype, layout), inputs.stored(boxes, dtype, layout)


def iou_matrix(op: str, rows: int, count: int, **storage: Any) -> Workload:
    args = _truths_and_boxes(rows, count, **storage)
    modules = (partial(torchroi.BoxIoU(), *args),) if op == "box_iou" else ()
    adapters = peers.BOX_IOU if op == "box_iou" else {}
    return Workload(*shared_call(op, *args), modules, differentiable=2, adapters=adapters)


def _paired_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    import torchvision

    intersection, union = torchvision.ops._utils._loss_inter_union(boxes1, boxes2)
    return intersection / union


def paired_iou(
    count: int,
    kind: Literal["iou", "giou", "diou", "ciou"],
    dtype: torch.dtype = torch.float32,
    layout: str = "contiguous",
) -> Workload:
    import torchvision

    targets = inputs.objects(count)
    args = (
        inputs.stored(inputs.jittered(targets), dtype, layout),
        inputs.stored(targets, dtype, layout),
    )
    loss = {
        "giou": torchvision.ops.generalized_box_iou_loss,
        "diou": torchvision.ops.distance_box_iou_loss,
        "ciou": torchvision.ops.complete_box_iou_loss,
    }.get(kind)
    theirs = _paired_iou if loss is None else lambda *boxes: 1 - loss(*boxes)
    ours = partial(torchroi.paired_box_iou, *args, kind=kind)
    return Workload(ours, {"torchvision": Rival(partial(theirs, *args))}, differentiable=2)


def match_boxes(truths: int, count: int, low_quality: bool = True, **storage: Any) -> Workload:
    import torchvision
    from torchvision.models.detection._utils import Matcher

    args = _truths_and_boxes(truths, count, **storage)
    # torchvision promotes every box for a ground truth that overlaps none.
    low_quality &= count >= truths
    matcher = Matcher(0.7, 0.3, low_quality)
    theirs = partial(lambda *boxes: matcher(torchvision.ops.box_iou(*boxes)), *args)
    return Workload(
        partial(torchroi.match_boxes, *args, 0.7, 0.3, low_quality),
        {"torchvision": Rival(theirs)},
        check=lambda ours, matches: require_agreement(ours[0], matches),
    )
