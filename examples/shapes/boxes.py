"""Box regression and training-sample selection, shared by the detector's two stages."""

import torch
from torch import Tensor

import torchroi


def apply_deltas(boxes: Tensor, deltas: Tensor) -> Tensor:
    """Shifts each box by ``deltas[..., :2]`` of its size and scales it by ``exp`` of the rest."""
    size = boxes[..., 2:] - boxes[..., :2]
    centre = boxes[..., :2] + size * (0.5 + 0.2 * deltas[..., :2])
    half_size = 0.5 * size * (0.4 * deltas[..., 2:]).clamp(max=4).exp()
    return torch.cat([centre - half_size, centre + half_size], -1)


def clip_boxes(boxes: Tensor, image_size: list[int]) -> Tensor:
    height, width = image_size
    return boxes.clamp(min=0).minimum(torch.tensor([width, height] * 2).to(boxes))


def regression_loss(boxes: Tensor, deltas: Tensor, targets: Tensor) -> Tensor:
    giou = torchroi.paired_box_iou(apply_deltas(boxes, deltas), targets, kind="giou")
    return (1 - giou).sum() / max(len(boxes), 1)


def sample_matches(matches: Tensor, positives: int, total: int) -> tuple[Tensor, Tensor]:
    """Picks up to ``positives`` matched boxes at random, and background ones to fill ``total``."""
    order = torch.randperm(len(matches), device=matches.device)
    foreground = order[matches[order] >= 0][:positives]
    background = order[matches[order] == -1][: total - len(foreground)]
    return foreground, background
