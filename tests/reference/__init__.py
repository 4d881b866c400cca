"""Slow, obvious versions of every op. They take CPU tensors and share nothing with the kernels."""

from .iou import arithmetic_type, match_boxes, paired_iou, pairwise_iou
from .masks import crop_masks, paste_binary_masks, paste_masks
from .nms import nms, padded_nms, soft_nms, soft_nms_scores
from .roi_align import (
    choose_levels,
    multiscale_roi_align,
    roi_align,
    roi_align_by_sampling,
)
from .roi_pool import roi_pool

__all__ = [
    "arithmetic_type",
    "choose_levels",
    "crop_masks",
    "match_boxes",
    "multiscale_roi_align",
    "nms",
    "padded_nms",
    "paired_iou",
    "pairwise_iou",
    "paste_binary_masks",
    "paste_masks",
    "roi_align",
    "roi_align_by_sampling",
    "roi_pool",
    "soft_nms",
    "soft_nms_scores",
]
