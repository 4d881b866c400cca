"""Fast NMS, box IoU, RoIPool and RoIAlign for PyTorch."""

from ._library import library_path  # The ops must exist before the rest.

# isort: split
from ._accelerate import accelerate
from ._iou import (
    BoxIoU,
    box_iou,
    complete_box_iou,
    distance_box_iou,
    generalized_box_iou,
    match_boxes,
    paired_box_iou,
)
from ._masks import crop_masks, paste_masks
from ._nms import NMS, batched_nms, nms, padded_nms, soft_nms
from ._pyramid import MultiScaleRoIAlign
from ._roi import RoIAlign, RoIPool, multiscale_roi_align, roi_align, roi_pool
from ._version import __version__ as __version__
from .heads import BoxHead, MaskHead, mask_loss

__all__ = [
    "NMS",
    "BoxHead",
    "BoxIoU",
    "MaskHead",
    "MultiScaleRoIAlign",
    "RoIAlign",
    "RoIPool",
    "accelerate",
    "batched_nms",
    "box_iou",
    "complete_box_iou",
    "crop_masks",
    "distance_box_iou",
    "generalized_box_iou",
    "library_path",
    "mask_loss",
    "match_boxes",
    "multiscale_roi_align",
    "nms",
    "padded_nms",
    "paired_box_iou",
    "paste_masks",
    "roi_align",
    "roi_pool",
    "soft_nms",
]
