"""What the records of hard and soft NMS share."""

import math

import torch

BAD_LIMITS = [
    ("iou_threshold", -0.25, "-0.25"),
    ("iou_threshold", math.nan, "nan"),
    ("score_threshold", math.nan, "nan"),
    ("max_output", -3, "-3"),
]
BAD_SCORES = ("scores", torch.zeros(5), "6", "5")
BAD_GROUPS = ("idxs", torch.zeros(7).long(), "6", "7")

# For GPU rows. Quarter pixels make areas exact, so torchvision's fused multiply-adds decide as
# we do.
EXACT = {"snap": 0.25}


def sample_without_groups(scene):
    return {"boxes": scene.boxes, "scores": scene.scores, "iou_threshold": 0.2}


def sample_with_groups(scene):
    return {**sample_without_groups(scene), "idxs": scene.idxs}


def draw_ranked(draw, images, count, grouped):
    boxes = torch.stack([draw.crowd(count) for _ in range(images)])
    tensors = {"boxes": boxes, "scores": draw.scores(images, count)}
    if grouped:
        tensors["idxs"] = draw.groups(images, count)
    return tensors


def grouped_seconds(count, groups):
    """torchvision's estimated time for `batched_nms`."""
    return 2e-9 * count**2 / groups + groups * (3e-5 + 1e-9 * count)
