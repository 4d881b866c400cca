"""torchroi's ops behind the signatures and conventions of the torchvision code they replace."""

import torch
from torch import Tensor, nn
from torchvision.models.detection._utils import Matcher
from torchvision.models.detection.roi_heads import RoIHeads, paste_masks_in_image
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.ops import box_iou
from torchvision.ops.poolers import LevelMapper

import torchroi


def pool(
    features: list[Tensor],
    boxes: list[Tensor],
    output_size: tuple[int, int],
    sampling_ratio: int,
    scales: list[float] | None,
    mapper: LevelMapper | None,
) -> Tensor:
    if scales is None or mapper is None:
        raise ValueError("accelerate: the pooler has not inferred its scales")
    # torchvision gives boxes no gradient.
    boxes = [image_boxes.detach() for image_boxes in boxes]
    return torchroi.multiscale_roi_align(
        features, boxes, output_size, scales, sampling_ratio, False, mapper.s0, mapper.lvl0
    )


def suppress(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    return torchroi.batched_nms(boxes, scores, idxs, iou_threshold)


def mask_targets(masks: Tensor, boxes: Tensor, indices: Tensor, size: int) -> Tensor:
    # torchvision casts any masks to float, so its datasets also hold wider integers.
    if not masks.is_floating_point() and masks.dtype not in (torch.bool, torch.uint8):
        masks = masks.to(boxes.dtype)
    return torchroi.crop_masks(masks, boxes, indices, size, aligned=False)


def paste(masks: Tensor, boxes: Tensor, image_size: tuple[int, int]) -> Tensor:
    if masks.requires_grad:  # paste_masks has no derivative, and torchvision's pasting has
        return paste_masks_in_image(masks, boxes, image_size)
    pasted = torchroi.paste_masks(masks[:, 0], boxes, image_size, threshold=None, aligned=False)
    return pasted[:, None].to(masks.dtype)


def note_custom_matching(self: RegionProposalNetwork | RoIHeads) -> nn.Module:
    """Marks a module whose own matcher or similarity needs the IoU matrix, which ours skips.

    TorchScript cannot run this check, but it resolves ``hasattr`` as it compiles, and so leaves
    torchvision's ops out of a model that does not need them.
    """
    if type(self.proposal_matcher) is not Matcher or self.box_similarity is not box_iou:
        self._has_custom_matching = True
    return self


def assign_targets_to_anchors(
    self: RegionProposalNetwork, anchors: list[Tensor], targets: list[dict[str, Tensor]]
) -> tuple[list[Tensor], list[Tensor]]:
    if not torch.jit.is_scripting():
        note_custom_matching(self)
    if hasattr(self, "_has_custom_matching"):
        return self._assign_by_matrix(anchors, targets)
    labels, matched_boxes = [], []
    for image, target in enumerate(targets):
        matches = _match(self.proposal_matcher, target["boxes"], anchors[image])
        labels.append((matches + 1).clamp_(max=1).float())
        matched_boxes.append(_matched_rows(target["boxes"], matches))
    return labels, matched_boxes


def assign_targets_to_proposals(
    self: RoIHeads, proposals: list[Tensor], gt_boxes: list[Tensor], gt_labels: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    if not torch.jit.is_scripting():
        note_custom_matching(self)
    if hasattr(self, "_has_custom_matching"):
        return self._assign_by_matrix(proposals, gt_boxes, gt_labels)
    indices, labels = [], []
    for image, boxes in enumerate(proposals):
        matches = _match(self.proposal_matcher, gt_boxes[image], boxes)
        indices.append(matches.clamp(min=0))
        labels.append(_matched_rows(gt_labels[image], matches).where(matches >= 0, matches + 1))
    return indices, labels


def _match(matcher: Matcher, gt_boxes: Tensor, boxes: Tensor) -> Tensor:
    """Returns match_boxes' indices. Adding 1 to a negative one gives torchvision's label for it."""
    return torchroi.match_boxes(
        gt_boxes,
        boxes,
        matcher.high_threshold,
        matcher.low_threshold,
        matcher.allow_low_quality_matches,
    )[0]


def _matched_rows(values: Tensor, matches: Tensor) -> Tensor:
    if len(values) == 0:
        return values.new_zeros([len(matches)] + list(values.shape[1:]))  # noqa: RUF005
    return values.index_select(0, matches.clamp(min=0))
