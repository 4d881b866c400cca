"""NMS in standard ONNX operators.

ONNX leaves the order of equal and NaN scores open. So the boxes are sorted first, and each gets a
priority in place of its score: N for the first, down to 1, or 0 if it takes no part.
"""

import math
import struct

import torch
from torch import Tensor

from .graph import (
    arithmetic_type,
    constant,
    four_columns,
    indices_of,
    largest,
    positions,
    require_columns,
)
from .iou import needs_float64, paired_iou


def _tiers(values: Tensor) -> Tensor:
    """Numbers the distinct values from 0, largest first. All NaNs share the last number."""
    is_nan = values != values
    if values.is_floating_point():
        values = values.to(arithmetic_type(values))
        values = torch.where(is_nan, constant(-math.inf, values), values)
    else:
        values = values.long()
    falling, order = values.topk(values.size(0))
    previous = falling[(positions(falling) - 1).clamp(min=0)]
    tiers = torch.zeros_like(order).scatter(0, order, (falling < previous).long().cumsum(0))
    return tiers + is_nan.long()


def _stable_order(tiers: Tensor) -> Tensor:
    """The indices that sort ``tiers``, the lower index first among equals.

    TopK may order ties in any way, so each key ends with its position. OpenVINO computes int64 as
    int32; sorting by the low digit and then by the high one keeps the keys within that.
    """
    position = positions(tiers)
    count = largest(position) + 1
    base = (constant(2**30, count) // count).clamp(min=1)
    high = tiers // base
    order = position
    for digit in (tiers - high * base, high):
        keys = digit[order] * count + position
        order = order[keys.topk(keys.size(0), largest=False).indices]
    return order


def _non_max_suppression(boxes: Tensor, priorities: Tensor, threshold: Tensor) -> Tensor:
    """ONNX's operator on ``[N, 4]`` and ``[groups, N]``. Returns the indices that it keeps."""
    most = torch.full((1,), boxes.size(0), dtype=torch.int64, device=boxes.device)
    # A fresh symbol for a size that only the runtime will know. Its value is never read.
    length = indices_of(priorities.amax(0)).size(0)
    return torch.onnx.ops.symbolic(
        "NonMaxSuppression",
        [boxes[None], priorities[None], most, threshold, constant([0.5], boxes)],
        dtype=torch.int64,
        shape=[length, 3],
    )[:, 2]


def _next_float32(value: float) -> float:
    """The float32 after the one nearest to ``value``, which is at least 0."""
    (bits,) = struct.unpack("I", struct.pack("f", abs(value)))
    return struct.unpack("f", struct.pack("I", bits + 1))[0]


def _runtime_threshold(threshold: float, priorities: Tensor) -> Tensor:
    """The threshold at which the runtime suppresses exactly the IoUs above ``threshold``.

    OpenVINO also suppresses an IoU that equals its threshold. Two boxes of IoU 0.5 show whether
    the runtime does; if so, it gets the next float32.
    """
    pair = constant([[0, 0, 1, 2], [0, 0, 1, 1]], priorities)
    # Reading an input stops the exporter from working the answer out by itself.
    scores = constant([[2, 1]], pair) * largest(priorities).clamp(max=2)
    survivors = _non_max_suppression(pair, scores, constant([0.5], pair))
    keeps_both = survivors.sum() > 0
    exact = constant([threshold], pair)
    return torch.where(keeps_both, exact, constant([_next_float32(threshold)], pair))


def _kept_by_operator(
    boxes: Tensor, priorities: Tensor, groups: Tensor | None, threshold: float
) -> Tensor:
    # ONNX would turn an inverted box the right way round. An empty one suppresses nothing.
    boxes = boxes.float()
    sides = boxes[:, 2:] - boxes[:, :2]
    width, height = sides[:, :1], sides[:, 1:]
    usable = (width > 0) & (height > 0) & (width * height < math.inf)
    boxes = torch.where(usable, boxes, constant(0, boxes))
    by_group = priorities[None]
    if groups is not None:
        # The NaN tier may be numbered N.
        numbers = indices_of(positions(_with_spare(groups)) <= largest(groups))
        by_group = by_group * (numbers[:, None] == groups)
    selected = _non_max_suppression(boxes, by_group, _runtime_threshold(threshold, priorities))
    return torch.zeros_like(priorities).scatter(0, selected, priorities[selected]) > 0


def _kept_by_loop(
    boxes: Tensor, priorities: Tensor, groups: Tensor | None, threshold: float
) -> Tensor:
    """Keeps one box in each step. ONNX's operator has no float64."""
    position = positions(priorities)
    limit = constant(threshold, boxes if boxes.is_floating_point() else priorities)

    def any_waiting(waiting: Tensor, kept: Tensor) -> Tensor:
        return waiting.amax(0) > 0

    def keep_next(waiting: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        best = waiting.argmax(0, keepdim=True)
        suppressed = paired_iou(boxes.index_select(0, best), boxes) > limit
        if groups is not None:
            suppressed = suppressed & (groups == groups.index_select(0, best))
        is_best = position == best
        return waiting * ~(suppressed | is_best), kept + is_best

    return torch.while_loop(any_waiting, keep_next, (priorities, priorities * 0))[1] > 0


def _is_above(scores: Tensor, threshold: float) -> Tensor:
    """torch's ``scores > threshold``. Runtimes skip the cast that rounds a bare threshold."""
    if not scores.is_floating_point():
        return scores > threshold
    dtype = arithmetic_type(scores)
    return scores.to(dtype) > constant(threshold, scores).to(dtype)


def _with_spare(tensor: Tensor) -> Tensor:
    """Adds a row of zeros, since runtimes refuse empty tensors in several operators."""
    return torch.cat([tensor, tensor.new_zeros(1, *tensor.shape[1:])])


def batched_nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor | None,
    iou_threshold: float,
    score_threshold: float | None,
    max_output: int | None,
) -> Tensor:
    op = "nms" if idxs is None else "batched_nms"
    require_columns(op, boxes, 4)
    if not iou_threshold >= 0:
        raise ValueError(f"{op}: iou_threshold must be a number, at least 0, got {iou_threshold}")
    if score_threshold is None:
        takes_part = torch.ones_like(scores, dtype=torch.float32)
    else:
        takes_part = _is_above(scores, score_threshold).float()
    order = _stable_order(_tiers(_with_spare(scores)))
    priorities = (order.size(0) - positions(order)).float() * _with_spare(takes_part)[order]
    groups = None if idxs is None else _tiers(_with_spare(idxs))[order]
    boxes = four_columns(_with_spare(boxes.detach())[order])
    find_kept = _kept_by_loop if needs_float64(boxes) else _kept_by_operator
    # No IoU is above 1, and ONNX Runtime refuses a higher threshold.
    kept = find_kept(boxes, priorities, groups, min(float(iou_threshold), 1.0))
    keep = order[indices_of(kept)]
    return keep if max_output is None else keep[:max_output]


def nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    score_threshold: float | None,
    max_output: int | None,
) -> Tensor:
    return batched_nms(boxes, scores, None, iou_threshold, score_threshold, max_output)
