"""torchroi's ops behind the signatures and conventions of the torchvision code they replace."""

import torch
from torch import Tensor
from torchvision.models.detection import transform
from torchvision.models.detection._utils import Matcher
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.ops import poolers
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
    if len(features) == 1:
        return torchroi.roi_align(features[0], boxes, output_size, scales[0], sampling_ratio, False)
    if len(features) != len(scales) or not _chooses_nearest_level(mapper, scales):
        return _pool_level_by_level(features, boxes, output_size, sampling_ratio, scales, mapper)
    # Maps past the mapper's range get no box, but still a gradient. Among equal scales the first
    # is chosen, so they are given the first map's.
    used = mapper.k_max - mapper.k_min + 1
    scales = [scales[index if index < used else 0] for index in range(len(scales))]
    return torchroi.multiscale_roi_align(
        features, boxes, output_size, scales, sampling_ratio, False, mapper.s0, mapper.lvl0
    )


def _chooses_nearest_level(mapper: LevelMapper, scales: list[float]) -> bool:
    """Whether multiscale_roi_align, which goes by scales, agrees with ``mapper``, which counts."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript must not compile the test below)
        if type(mapper) is not poolers.LevelMapper or not _has_integer_settings(mapper):
            return False
    used = mapper.k_max - mapper.k_min + 1
    most_levels = 8  # that multiscale_roi_align takes
    if mapper.eps != 1e-6 or used < 1 or used > len(scales) or len(scales) > most_levels:
        return False
    return scales[:used] == [0.5 ** (mapper.k_min + index) for index in range(used)]


def _has_integer_settings(mapper: LevelMapper) -> bool:
    settings = mapper.k_min, mapper.k_max, mapper.s0, mapper.lvl0
    return all(isinstance(setting, int) for setting in settings)


def _pool_level_by_level(
    features: list[Tensor],
    boxes: list[Tensor],
    output_size: tuple[int, int],
    sampling_ratio: int,
    scales: list[float],
    mapper: LevelMapper,
) -> Tensor:
    """Pools each box from the map that ``mapper`` names. A box for which there is none gets 0."""
    levels, rois = mapper(boxes), poolers._convert_to_roi_format(boxes)
    shape = [rois.size(0), features[0].size(1), output_size[0], output_size[1]]
    pooled = features[0].new_zeros(shape)
    for level in range(min(len(features), len(scales))):
        chosen = torch.where(levels == level)[0]
        pooled[chosen] = torchroi.roi_align(
            features[level], rois[chosen], output_size, scales[level], sampling_ratio, False
        ).to(pooled.dtype)
    return pooled


def suppress(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    return torchroi.batched_nms(boxes, scores, idxs, iou_threshold)


def mask_targets(masks: Tensor, boxes: Tensor, indices: Tensor, size: int) -> Tensor:
    # torchvision casts any masks to float, so its datasets also hold wider integers.
    if not masks.is_floating_point() and masks.dtype not in (torch.bool, torch.uint8):
        masks = masks.to(boxes.dtype)
    return torchroi.crop_masks(masks, boxes, indices, (size, size), aligned=False)


def paste(masks: Tensor, boxes: Tensor, image_size: tuple[int, int]) -> Tensor:
    if torch.jit.is_scripting() or not torch.jit.is_tracing():
        return _paste(masks, boxes, image_size)
    else:
        # A trace would keep only the branch that its example takes, and a script keeps both.
        height = torch.scalar_tensor(image_size[0], dtype=torch.int64)
        width = torch.scalar_tensor(image_size[1], dtype=torch.int64)
        return _paste_at_traced_size(masks, boxes, height, width)


@torch.jit.script_if_tracing
def _paste_at_traced_size(masks: Tensor, boxes: Tensor, height: Tensor, width: Tensor) -> Tensor:
    return _paste(masks, boxes, (int(height), int(width)))


def _paste(masks: Tensor, boxes: Tensor, image_size: tuple[int, int]) -> Tensor:
    if masks.requires_grad:  # paste_masks has no derivative, and torchvision's pasting has
        return transform.paste_masks_in_image(masks, boxes, image_size)
    pasted = torchroi.paste_masks(masks[:, 0], boxes, image_size, threshold=None, aligned=False)
    return pasted[:, None].to(masks.dtype)


def assign_targets_to_anchors(
    self: RegionProposalNetwork, anchors: list[Tensor], targets: list[dict[str, Tensor]]
) -> tuple[list[Tensor], list[Tensor]]:
    labels, matched_boxes = [], []
    for image, target in enumerate(targets):
        matches = _match(self.proposal_matcher, target["boxes"], anchors[image])
        labels.append((matches + 1).clamp_(max=1).float())
        matched_boxes.append(_matched_rows(target["boxes"], matches))
    return labels, matched_boxes


def assign_targets_to_proposals(
    self: RoIHeads, proposals: list[Tensor], gt_boxes: list[Tensor], gt_labels: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    indices, labels = [], []
    for image, boxes in enumerate(proposals):
        matches = _match(self.proposal_matcher, gt_boxes[image], boxes)
        indices.append(matches.clamp(min=0))
        matched_labels = _matched_rows(gt_labels[image], matches).long()
        labels.append(matched_labels.where(matches >= 0, matches + 1))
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
