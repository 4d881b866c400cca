"""The steps of an R-CNN that torchroi replaces, and when it may.

A step is one method of a torchvision class. Its replacement skips some of torchvision's functions,
so it runs only while all of those are unpatched, in a version that it was tested against.

To admit a new torchvision, compare the functions that changed with their replacements. Then add
the fingerprints that ``test_the_installed_torchvision_is_known`` prints, and run the other tests.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torchvision.models.detection import _utils, roi_heads, rpn, transform
from torchvision.ops import poolers

from . import functions, stock
from .copies import box_ops_of, names_read, with_globals

# The fingerprints of torchvision 0.26 and 0.29.2. A step that is the same in both has one.
TESTED = {
    "pooling": {"b36d4fbb0b58eb49", "9cb87513a39f7650"},
    "NMS of proposals": {"13e0507b2bf7f9c7", "4d39ed846f5970ad"},
    "NMS of detections": {"dd408411a52e8ada", "349c4e260804c0b7"},
    "matching of anchors": {"9dcead26130b45bd", "638a028a0bb08b56"},
    "matching of proposals": {"b87e5e6583095adb", "f11a6405dcce7d7b"},
    "mask targets": {"76116b4f478345ec", "92d7287bd02f1972"},
    "mask pasting": {"f7f4183a1ee4fa01"},
}


@dataclass
class Step:
    """One method and its replacement. See ``stock`` for what a path is."""

    name: str
    base: type[nn.Module]
    callers: tuple[str, ...]  # the method's path, then those of other functions that are copied
    skipped: tuple[str, ...]  # the paths of all that the replacement does not call
    replace: Callable[[Any], Any]  # from torchvision's method to its replacement
    suits: Callable[[Any], bool] = lambda part: True  # whether a part's own settings allow it
    replacement: Any = None  # as of the last refresh; None while the code is not the tested code

    @property
    def method(self) -> str:
        return self.callers[0].rpartition(".")[2]

    @property
    def paths(self) -> tuple[str, ...]:
        return self.callers + self.skipped

    def is_tested(self) -> bool:
        return stock.fingerprint(self.paths) in TESTED[self.name]

    def refresh(self) -> None:
        method = stock.look_up(self.callers[0])
        self.replacement = self.replace(method) if self.is_tested() else None

    def replacement_for(self, part: nn.Module) -> Any:
        """Returns the function to run on ``part`` now, or None if torchvision's must run."""
        if torch.compiler.is_dynamo_compiling():
            # torch.compile guards on what it sees used, and so compiles again after a patch.
            for path in _refresh_untraced(self.name):
                callable(stock.look_up(path))
        else:
            self.refresh()
        replacement = self.replacement
        return replacement if replacement is not None and self.suits(part) else None


@torch.compiler.assume_constant_result
def _refresh_untraced(name: str) -> tuple[str, ...]:
    """Refreshes a step, and returns the paths that decided: its own, and its copies' globals.

    torch.compile runs this without tracing it, so only constants can go in and come out.
    """
    step = STEPS[name]
    step.refresh()
    paths = step.paths
    if step.replacement is not None:
        for caller in step.callers:
            function, module = stock.look_up(caller), caller.partition(":")[0]
            read = function.__globals__.keys() & names_read(function.__code__)
            paths += _paths(module, *sorted(read))
    return paths


def _paths(module: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{module}:{name}" for name in names)


def _has_plain_matcher(part: Any) -> bool:
    matcher = part.proposal_matcher
    return (
        type(matcher) is _utils.Matcher
        and "set_low_quality_matches_" not in vars(matcher)
        and (matcher.BELOW_LOW_THRESHOLD, matcher.BETWEEN_THRESHOLDS) == (-1, -2)
        and matcher.low_threshold <= matcher.high_threshold
    )


def _has_plain_matcher_and_similarity(part: Any) -> bool:
    return _has_plain_matcher(part) and part.box_similarity is rpn.box_ops.box_iou


def _with_mask_targets(forward: Any) -> Any:
    loss = with_globals(roi_heads.maskrcnn_loss, project_masks_on_boxes=functions.mask_targets)
    return with_globals(forward, maskrcnn_loss=loss)


_RPN = "models.detection.rpn"
_HEADS = "models.detection.roi_heads"
_TRANSFORM = "models.detection.transform"

_UNDER_EVERY_OP = _paths("extension", "_has_ops") + _paths("ops.boxes", "torchvision._is_tracing")
_UNDER_BOX_AREA = _paths("ops.boxes", "_upcast", "_log_api_usage_once")
_UNDER_BATCHED_NMS = (
    *_paths("ops.boxes", "nms", "_batched_nms_vanilla", "_batched_nms_coordinate_trick"),
    *_paths("ops.boxes", "_log_api_usage_once", "_assert_has_ops"),
    *_UNDER_EVERY_OP,
)
# Not _roi_align, the deterministic form for GPUs: torchvision itself replaces it at its first call.
_UNDER_ROI_ALIGN = (
    *_paths("ops.roi_align", "check_roi_boxes_shape", "convert_boxes_to_roi_format"),
    *_paths("ops.roi_align", "_log_api_usage_once", "_assert_has_ops", "_has_ops"),
    *_UNDER_EVERY_OP,
)
_UNDER_MATCHING = (
    *_paths("models.detection._utils", "Matcher.__call__", "Matcher.set_low_quality_matches_"),
    *_paths("ops.boxes", "_box_inter_union", "box_area"),
    *_UNDER_BOX_AREA,
)
_RPN_BOX_OPS = box_ops_of(rpn, batched_nms=functions.suppress)
_HEADS_BOX_OPS = box_ops_of(roi_heads, batched_nms=functions.suppress)

_STEPS = (
    Step(
        "pooling",
        base=poolers.MultiScaleRoIAlign,
        callers=_paths("ops.poolers", "MultiScaleRoIAlign.forward"),
        skipped=(
            *_paths("ops.poolers", "_multiscale_roi_align", "_convert_to_roi_format", "roi_align"),
            *_paths("ops.poolers", "LevelMapper.__call__", "box_area", "_onnx_merge_levels"),
            *_UNDER_BOX_AREA,
            *_UNDER_ROI_ALIGN,
        ),
        replace=lambda method: with_globals(method, _multiscale_roi_align=functions.pool),
    ),
    Step(
        "NMS of proposals",
        base=rpn.RegionProposalNetwork,
        callers=_paths(_RPN, "RegionProposalNetwork.filter_proposals"),
        skipped=_paths(_RPN, "box_ops.batched_nms") + _UNDER_BATCHED_NMS,
        replace=lambda method: with_globals(method, box_ops=_RPN_BOX_OPS),
    ),
    Step(
        "NMS of detections",
        base=roi_heads.RoIHeads,
        callers=_paths(_HEADS, "RoIHeads.postprocess_detections"),
        skipped=_paths(_HEADS, "box_ops.batched_nms") + _UNDER_BATCHED_NMS,
        replace=lambda method: with_globals(method, box_ops=_HEADS_BOX_OPS),
    ),
    Step(
        "matching of anchors",
        base=rpn.RegionProposalNetwork,
        callers=_paths(_RPN, "RegionProposalNetwork.assign_targets_to_anchors"),
        skipped=_paths(_RPN, "box_ops.box_iou") + _UNDER_MATCHING,
        replace=lambda method: functions.assign_targets_to_anchors,
        suits=_has_plain_matcher_and_similarity,
    ),
    Step(
        "matching of proposals",
        base=roi_heads.RoIHeads,
        callers=_paths(_HEADS, "RoIHeads.assign_targets_to_proposals"),
        skipped=_paths(_HEADS, "box_ops.box_iou") + _UNDER_MATCHING,
        replace=lambda method: functions.assign_targets_to_proposals,
        suits=_has_plain_matcher,
    ),
    Step(
        "mask targets",
        base=roi_heads.RoIHeads,
        callers=_paths(_HEADS, "RoIHeads.forward", "maskrcnn_loss"),
        skipped=_paths(_HEADS, "project_masks_on_boxes", "roi_align") + _UNDER_ROI_ALIGN,
        replace=_with_mask_targets,
    ),
    Step(
        "mask pasting",
        base=transform.GeneralizedRCNNTransform,
        callers=_paths(_TRANSFORM, "GeneralizedRCNNTransform.postprocess"),
        skipped=(
            *_paths(_TRANSFORM, "paste_masks_in_image"),
            *_paths(_HEADS, "paste_mask_in_image", "expand_masks", "expand_boxes"),
            *_paths(_HEADS, "expand_masks_tracing_scale", "_onnx_expand_boxes"),
            *_paths(_HEADS, "_onnx_paste_masks_in_image_loop", "_onnx_paste_mask_in_image"),
            *_paths(_HEADS, "torchvision._is_tracing"),
        ),
        replace=lambda method: with_globals(method, paste_masks_in_image=functions.paste),
    ),
)
STEPS = {step.name: step for step in _STEPS}
