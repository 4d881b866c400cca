"""IoU, its variants, and matching by it."""

import torch
from torch import Tensor, nn

from . import _onnx


def box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str = "xyxy") -> Tensor:
    """Pairwise IoU ``[..., N, M]`` of ``boxes1 [..., N, 4]`` and ``boxes2 [..., M, 4]``.

    Leading dimensions broadcast. ``fmt`` is ``"xyxy"``, ``"xywh"`` or ``"cxcywh"``. An empty or
    inverted box has IoU 0 with everything.
    """
    if _onnx.exporting():
        return _onnx.box_iou(boxes1, boxes2, fmt)
    return torch.ops.torchroi.box_iou(boxes1, boxes2, fmt)


def generalized_box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """:func:`box_iou` less the share of the enclosing box that neither box covers."""
    _onnx.refuse("generalized_box_iou")
    return torch.ops.torchroi.generalized_box_iou(boxes1, boxes2)


def distance_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7) -> Tensor:
    """:func:`box_iou` less the squared ratio of the centres' distance to the enclosing diagonal."""
    _onnx.refuse("distance_box_iou")
    return torch.ops.torchroi.distance_box_iou(boxes1, boxes2, eps)


def complete_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7) -> Tensor:
    """:func:`distance_box_iou` less an aspect penalty, whose weight derivatives hold constant."""
    _onnx.refuse("complete_box_iou")
    return torch.ops.torchroi.complete_box_iou(boxes1, boxes2, eps)


def paired_box_iou(boxes1: Tensor, boxes2: Tensor, kind: str = "iou") -> Tensor:
    """The element-wise IoU ``[...]`` of two broadcastable ``[..., 4]``, for losses.

    ``kind`` is ``"iou"``, ``"giou"``, ``"diou"`` or ``"ciou"``.
    """
    _onnx.refuse("paired_box_iou")
    return torch.ops.torchroi.paired_box_iou(boxes1, boxes2, kind)


def match_boxes(
    gt_boxes: Tensor,
    boxes: Tensor,
    high_threshold: float,
    low_threshold: float,
    allow_low_quality: bool = False,
) -> tuple[Tensor, Tensor]:
    """Matches each of ``boxes [N, 4]`` to the best of ``gt_boxes [G, 4]``, in O(N + G) memory.

    With ``allow_low_quality``, a box that attains some ground truth's highest IoU keeps its own
    best match whatever the thresholds.

    Returns:
        Each box's ground truth, and its IoU with it. The index is -1 below ``low_threshold``, and
        -2 from there to below ``high_threshold``.
    """
    _onnx.refuse("match_boxes")
    return torch.ops.torchroi.match_boxes(
        gt_boxes, boxes, high_threshold, low_threshold, allow_low_quality
    )


class BoxIoU(nn.Module):
    """:func:`box_iou` as a module."""

    def __init__(self, fmt: str = "xyxy") -> None:
        super().__init__()
        self.fmt = fmt

    def forward(self, boxes1: Tensor, boxes2: Tensor) -> Tensor:
        return box_iou(boxes1, boxes2, self.fmt)

    def extra_repr(self) -> str:
        return f"fmt={self.fmt!r}"
