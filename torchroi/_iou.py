"""IoU, its variants, and matching by it."""

import torch
from torch import Tensor, nn

from . import _vmap
from ._onnx import iou as onnx_forms
from ._op import Op
from ._types import BoxFormat, IouKind

_BOX_IOU = Op("box_iou", onnx=onnx_forms.box_iou)
_GENERALIZED_BOX_IOU = Op("generalized_box_iou")
_DISTANCE_BOX_IOU = Op("distance_box_iou")
_COMPLETE_BOX_IOU = Op("complete_box_iou")
_PAIRED_BOX_IOU = Op("paired_box_iou")
_MATCH_BOXES = Op("match_boxes")
_vmap.register(_vmap.into_new_dimension, "_box_iou", "_box_iou_backward", "match_boxes")


def box_iou(boxes1: Tensor, boxes2: Tensor, fmt: BoxFormat = "xyxy") -> Tensor:
    """The intersection over union of every first box with every second box.

    Coordinates are continuous: ``(0, 0, 2, 3)`` has an area of 6. An empty or inverted box has IoU
    0 with everything, and a NaN coordinate gives NaN.

    Args:
        boxes1: ``[..., N, 4]``, of any real dtype. One ``[4]`` box counts as ``[1, 4]``.
        boxes2: ``[..., M, 4]``. The leading dimensions of the two broadcast.
        fmt: ``"xyxy"`` for two corners, ``"xywh"`` for a corner and a size, or ``"cxcywh"`` for
            the centre and a size, in any letter case.

    Returns:
        ``[..., N, M]``, differentiable in both arguments. It is float64 if either of them is, and
        otherwise float32.

    Example:
        >>> others = torch.tensor([[0, 0, 4, 2], [5, 5, 6, 6]])
        >>> torchroi.box_iou(torch.tensor([[0, 0, 4, 4]]), others)
        tensor([[0.5000, 0.0000]])
    """
    if torch.jit.is_scripting():
        return torch.ops.torchroi.box_iou(boxes1, boxes2, fmt)
    return _BOX_IOU(boxes1, boxes2, fmt)


def generalized_box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """GIoU: :func:`box_iou` less the share of the enclosing box that neither box covers.

    Args:
        boxes1: ``[..., N, 4]``, as ``(x1, y1, x2, y2)``. One ``[4]`` box counts as ``[1, 4]``.
        boxes2: ``[..., M, 4]``. The leading dimensions of the two broadcast.

    Returns:
        ``[..., N, M]``, at most 1, with :func:`box_iou`'s dtype and derivatives.

    Example:
        >>> first, second = torch.tensor([[0, 0, 2, 2]]), torch.tensor([[4, 0, 8, 2]])
        >>> torchroi.generalized_box_iou(first, second)
        tensor([[-0.2500]])
    """
    if torch.jit.is_scripting():
        return torch.ops.torchroi.generalized_box_iou(boxes1, boxes2)
    return _GENERALIZED_BOX_IOU(boxes1, boxes2)


def distance_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7) -> Tensor:
    """DIoU: :func:`box_iou` less the square of the centres' distance over the enclosing diagonal.

    Args:
        boxes1: ``[..., N, 4]``, as ``(x1, y1, x2, y2)``. One ``[4]`` box counts as ``[1, 4]``.
        boxes2: ``[..., M, 4]``. The leading dimensions of the two broadcast.
        eps: added to the squared diagonal.

    Returns:
        ``[..., N, M]``, at most 1, with :func:`box_iou`'s dtype and derivatives.

    Example:
        >>> first, second = torch.tensor([[0, 0, 2, 2]]), torch.tensor([[4, 0, 8, 2]])
        >>> torchroi.distance_box_iou(first, second)
        tensor([[-0.3676]])
    """
    if torch.jit.is_scripting():
        return torch.ops.torchroi.distance_box_iou(boxes1, boxes2, eps)
    return _DISTANCE_BOX_IOU(boxes1, boxes2, eps)


def complete_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7) -> Tensor:
    """CIoU: :func:`distance_box_iou` less a penalty for unlike aspect ratios.

    As in its paper, derivatives hold the weight of that penalty constant.

    Args:
        boxes1: ``[..., N, 4]``, as ``(x1, y1, x2, y2)``. One ``[4]`` box counts as ``[1, 4]``.
        boxes2: ``[..., M, 4]``. The leading dimensions of the two broadcast.
        eps: added to the squared diagonal, and to the denominator of the penalty's weight.

    Returns:
        ``[..., N, M]``, at most 1, with :func:`box_iou`'s dtype and derivatives.

    Example:
        >>> first, second = torch.tensor([[0, 0, 2, 2]]), torch.tensor([[4, 0, 8, 2]])
        >>> torchroi.complete_box_iou(first, second)
        tensor([[-0.3693]])
    """
    if torch.jit.is_scripting():
        return torch.ops.torchroi.complete_box_iou(boxes1, boxes2, eps)
    return _COMPLETE_BOX_IOU(boxes1, boxes2, eps)


def paired_box_iou(boxes1: Tensor, boxes2: Tensor, kind: IouKind = "iou") -> Tensor:
    """The IoU of each first box with the second box in the same place, as losses need it.

    Args:
        boxes1: ``[..., 4]``, as ``(x1, y1, x2, y2)``.
        boxes2: ``[..., 4]``. The two broadcast.
        kind: ``"iou"``, or ``"giou"``, ``"diou"`` or ``"ciou"`` for the generalized, distance or
            complete IoU.

    Returns:
        ``[...]``, with :func:`box_iou`'s dtype and derivatives.

    Example:
        >>> predicted = torch.tensor([[0.0, 0, 4, 2], [0, 0, 4, 4]])
        >>> 1 - torchroi.paired_box_iou(predicted, torch.tensor([0.0, 0, 4, 4]), "giou")
        tensor([0.5000, 0.0000])
    """
    if torch.jit.is_scripting():
        return torch.ops.torchroi.paired_box_iou(boxes1, boxes2, kind)
    return _PAIRED_BOX_IOU(boxes1, boxes2, kind)


def match_boxes(
    gt_boxes: Tensor,
    boxes: Tensor,
    high_threshold: float,
    low_threshold: float,
    allow_low_quality: bool = False,
) -> tuple[Tensor, Tensor]:
    """Matches each box to the ground truth that it overlaps most, without storing all their IoUs.

    Args:
        gt_boxes: ``[..., G, 4]``, as ``(x1, y1, x2, y2)``. Among equals, the first is matched.
        boxes: ``[..., N, 4]``, with the same leading sizes.
        high_threshold: a box is matched if its best IoU is at least this.
        low_threshold: a box is background if its best IoU is below this.
        allow_low_quality: a box that attains some ground truth's highest IoU, if that is above 0,
            keeps its own best match whatever the thresholds.

    Returns:
        int64 indices ``[..., N]`` into ``gt_boxes``, with -1 for background and -2 for a box
        between the thresholds; and each box's best IoU ``[..., N]``, which is differentiable.

    Example:
        >>> boxes = torch.tensor([[0, 0, 4, 3], [0, 0, 4, 2], [5, 5, 6, 6]])
        >>> torchroi.match_boxes(torch.tensor([[0, 0, 4, 4]]), boxes, 0.7, 0.3)
        (tensor([ 0, -2, -1]), tensor([0.7500, 0.5000, 0.0000]))
    """
    if torch.jit.is_scripting():
        return torch.ops.torchroi.match_boxes(
            gt_boxes, boxes, high_threshold, low_threshold, allow_low_quality
        )
    return _MATCH_BOXES(gt_boxes, boxes, high_threshold, low_threshold, allow_low_quality)


class BoxIoU(nn.Module):
    """:func:`box_iou` as a module.

    Call it with ``boxes1 [..., N, 4]`` and ``boxes2 [..., M, 4]`` for their IoUs ``[..., N, M]``.

    Args:
        fmt: ``"xyxy"``, ``"xywh"`` or ``"cxcywh"``, in any letter case.

    Example:
        >>> torchroi.BoxIoU("xywh")(torch.tensor([[1, 1, 4, 4]]), torch.tensor([[1, 1, 4, 2]]))
        tensor([[0.5000]])
    """

    def __init__(self, fmt: BoxFormat = "xyxy") -> None:
        super().__init__()
        self.fmt = fmt

    def forward(self, boxes1: Tensor, boxes2: Tensor) -> Tensor:
        return box_iou(boxes1, boxes2, self.fmt)

    def extra_repr(self) -> str:
        return f"fmt={self.fmt!r}"
