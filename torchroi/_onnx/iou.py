"""IoU in standard ONNX operators."""

import torch
from torch import Tensor

from .graph import arithmetic_type


def needs_float64(boxes: Tensor) -> bool:
    return boxes.dtype in (torch.float64, torch.int32, torch.int64)


def _corners_and_area(boxes: Tensor, fmt: str) -> tuple[Tensor, Tensor, Tensor]:
    first, second = boxes[..., :2], boxes[..., 2:]
    if fmt == "xyxy":
        low, high = first, second
    elif fmt == "xywh":
        low, high = first, first + second
    elif fmt == "cxcywh":
        low, high = first - second / 2, first + second / 2
    else:
        raise ValueError(f'box_iou: fmt must be "xyxy", "xywh" or "cxcywh", got "{fmt}"')
    sides = high - low
    return low, high, sides[..., 0] * sides[..., 1]


def paired_iou(boxes1: Tensor, boxes2: Tensor, fmt: str = "xyxy") -> Tensor:
    """The IoU ``[...]`` of two broadcastable ``[..., 4]``."""
    dtype = torch.float64 if needs_float64(boxes1) or needs_float64(boxes2) else torch.float32
    low1, high1, area1 = _corners_and_area(boxes1.to(dtype), fmt)
    low2, high2, area2 = _corners_and_area(boxes2.to(dtype), fmt)
    sides = (high1.minimum(high2) - low1.maximum(low2)).clamp(min=0)
    intersection = sides[..., 0] * sides[..., 1]
    union = area1 + area2 - intersection
    iou = intersection / torch.where(union <= 0, 1, union)
    return iou.to(arithmetic_type(boxes1, boxes2))


def box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str) -> Tensor:
    if boxes1.dim() == 1:
        boxes1 = boxes1[None]
    return paired_iou(boxes1.unsqueeze(-2), boxes2.unsqueeze(-3), fmt)
