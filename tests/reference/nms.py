"""Greedy hard and soft NMS."""

import math

import numpy as np
import torch

from .iou import arithmetic_type, overlap_type, pairwise_iou


def _overlaps(box, others):
    """IoU of one box with many, in their own precision. NumPy, as torch is too slow per call."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = np.maximum(sides, 0).prod(1)
    areas = (others[:, 2:] - others[:, :2]).prod(1)
    return shared / ((box[2:] - box[:2]).prod() + areas - shared)


def _numpy_type(dtype):
    return np.float64 if dtype == torch.float64 else np.float32


def _visiting_order(scores, score_threshold):
    values = scores.tolist()  # Python numbers hold every dtype exactly
    taking_part = range(len(values))
    if score_threshold is not None:
        taking_part = (scores > score_threshold).nonzero()[:, 0].tolist()
    scored = [i for i in taking_part if not math.isnan(values[i])]
    unscored = [i for i in taking_part if math.isnan(values[i])]
    return sorted(scored, key=lambda i: -values[i]) + unscored


def _groups(idxs, count):
    return np.zeros(count) if idxs is None else np.array(idxs.tolist())


@np.errstate(all="ignore")
def nms(boxes, scores, iou_threshold, score_threshold=None, max_output=None, idxs=None):
    rounded = _numpy_type(arithmetic_type(boxes))
    boxes = boxes.detach().to(overlap_type(boxes)).numpy()
    groups = _groups(idxs, len(boxes))
    left, right = boxes[:, 0].copy(), boxes[:, 2].copy()
    suppressed = np.zeros(len(boxes), bool)
    keep = []
    for i in _visiting_order(scores, score_threshold):
        if not suppressed[i]:
            keep.append(i)
            near = np.flatnonzero((left < right[i]) & (right > left[i]) & ~suppressed)
            near = near[groups[near] == groups[i]]
            suppressed[near] = rounded(_overlaps(boxes[i], boxes[near])) > rounded(iou_threshold)
    return torch.tensor(keep[:max_output], dtype=torch.int64)


def padded_nms(boxes, scores, iou_threshold, max_output, idxs=None, score_threshold=None):
    indices = torch.full((len(boxes), max_output), -1)
    for image, row in enumerate(indices):
        groups = None if idxs is None else idxs[image]
        keep = nms(boxes[image], scores[image], iou_threshold, score_threshold, max_output, groups)
        row[: len(keep)] = keep
    return indices, (indices >= 0).sum(1)


@np.errstate(all="ignore")
def soft_nms(
    boxes,
    scores,
    iou_threshold=0.3,
    method="linear",
    sigma=0.5,
    score_threshold=1e-3,
    idxs=None,
    max_output=None,
    prefer=(),
):
    """Picks and float64 scores. Where rounding could decide a pick, `prefer`'s order is taken."""
    remaining = (scores > score_threshold).numpy()
    wide_scores = scores.dtype != torch.float32 and scores.element_size() >= 4
    rounded = np.float64 if wide_scores else _numpy_type(arithmetic_type(boxes))
    boxes = boxes.detach().to(torch.float64 if wide_scores else overlap_type(boxes)).numpy()
    scores = scores.detach().double().numpy().copy()
    groups = _groups(idxs, len(boxes))
    preferred = iter(prefer)
    keep = []
    while remaining.any() and len(keep) != max_output:
        pick = np.flatnonzero(remaining)[scores[remaining].argmax()]
        rival = next(preferred, pick)
        if remaining[rival] and math.isclose(scores[rival], scores[pick], rel_tol=1e-5):
            pick = rival
        keep.append(pick)
        remaining[pick] = False
        iou = np.nan_to_num(_overlaps(boxes[pick], boxes), nan=0.0)
        if method.lower() == "linear":
            decay = np.where(rounded(iou) > rounded(iou_threshold), 1 - iou, 1)
        else:
            decay = np.exp(-(iou.astype(float) ** 2) / sigma)
        touched = remaining & (groups == groups[pick]) & (decay != 1)
        scores[touched] *= decay[touched]
        remaining[touched] = scores[touched] > score_threshold
    return torch.tensor(keep, dtype=torch.int64), torch.from_numpy(scores[keep])


def soft_nms_scores(boxes, scores, keep, method, idxs, iou_threshold=0.3, sigma=0.5):
    """The decayed scores as a differentiable function, for a fixed pick order."""
    iou = pairwise_iou(boxes[keep], boxes[keep])
    acts = (idxs[keep, None] == idxs[keep]).tril(-1)
    if method == "linear":
        return scores[keep] * torch.where(acts & (iou > iou_threshold), 1 - iou, 1).prod(1)
    return scores[keep] * torch.where(acts, torch.exp(-(iou**2) / sigma), 1).prod(1)
