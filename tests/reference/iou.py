"""The IoU family and matching in plain torch, so that autograd supplies the derivatives."""

import math

import torch


def arithmetic_type(*tensors):
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32


def overlap_type(*boxes):
    """What an IoU is computed in, before it is rounded to `arithmetic_type`.

    float32 cannot hold the corners of int32 and int64 boxes.
    """
    wide = any(t.dtype != torch.float32 and t.element_size() >= 4 for t in boxes)
    return torch.float64 if wide else torch.float32


def _ratio(numerator, denominator):
    """A quotient that is 0, with no gradient, where the denominator is 0."""
    zero = denominator == 0
    return torch.where(zero, 0, numerator / torch.where(zero, 1, denominator))


def _corners(boxes, fmt):
    first, second = boxes[..., :2], boxes[..., 2:]
    if fmt == "xywh":
        return first, first + second
    if fmt == "cxcywh":
        return first - second / 2, first + second / 2
    return first, second


def _area(sides):
    return sides[..., 0] * sides[..., 1]


def _aspect_angle(sides):
    """atan(w / h), differentiated as atan2 so that the slope stays finite at h = 0."""
    point = (sides == 0).all(-1)
    width, height = torch.where(point, 0, sides[..., 0]), torch.where(point, 1, sides[..., 1])
    smooth = torch.atan2(width, height)
    return torch.atan(width / height).detach() + (smooth - smooth.detach())


def _unrounded_iou(boxes1, boxes2, kind, eps, fmt):
    dtype = overlap_type(boxes1, boxes2)
    low1, high1 = _corners(boxes1.to(dtype), fmt)
    low2, high2 = _corners(boxes2.to(dtype), fmt)
    shared = _area((torch.minimum(high1, high2) - torch.maximum(low1, low2)).relu())
    union = _area(high1 - low1) + _area(high2 - low2) - shared
    iou = _ratio(shared, union)
    if kind == "iou":
        return iou

    hull = (torch.maximum(high1, high2) - torch.minimum(low1, low2)).relu()
    if kind == "giou":
        return iou - _ratio(_area(hull) - union, _area(hull))

    centre_gap = (low1 + high1) / 2 - (low2 + high2) / 2
    diou = iou - _ratio(centre_gap.square().sum(-1), hull.square().sum(-1) + eps)
    if kind == "diou":
        return diou

    aspect = 4 / math.pi**2 * (_aspect_angle(high1 - low1) - _aspect_angle(high2 - low2)) ** 2
    return diou - _ratio(aspect, 1 - iou + aspect + eps).detach() * aspect


def paired_iou(boxes1, boxes2, kind="iou", eps=1e-7, fmt="xyxy"):
    iou = _unrounded_iou(boxes1, boxes2, kind.lower(), eps, fmt.lower())
    return iou.to(arithmetic_type(boxes1, boxes2))


def pairwise_iou(boxes1, boxes2, kind="iou", eps=1e-7, fmt="xyxy"):
    boxes1 = torch.atleast_2d(boxes1)
    return paired_iou(boxes1[..., :, None, :], boxes2[..., None, :, :], kind, eps, fmt)


def match_boxes(gt_boxes, boxes, high_threshold, low_threshold, allow_low_quality=False):
    matrix = pairwise_iou(gt_boxes, boxes).nan_to_num(nan=0.0)
    if matrix.numel() == 0:
        return torch.full((len(boxes),), -1), matrix.sum(0)
    best = matrix.argmax(0)
    iou = matrix.gather(0, best[None])[0]
    indices = best.clone()
    indices[iou < high_threshold] = -2
    indices[iou < low_threshold] = -1
    if allow_low_quality:
        attains = ((matrix == matrix.amax(1, keepdim=True)) & (matrix > 0)).any(0)
        indices[attains] = best[attains]
    return indices, iou
