"""Mask cropping and pasting."""

import math

import torch
from torch.nn.functional import grid_sample, pad

from .iou import arithmetic_type
from .roi_align import roi_align


def crop_masks(masks, boxes, mask_indices, output_size, aligned=True, pool=roi_align):
    dtype = arithmetic_type(masks, boxes)
    if masks.dtype == torch.bool:
        masks = masks.view(torch.uint8) != 0
    rois = torch.cat([mask_indices[:, None].to(dtype), boxes.to(dtype)], 1)
    return pool(masks[:, None].to(dtype), rois, output_size, 1.0, -1, aligned)[:, 0]


def _stretch(mask, box, image_size, padding_mode):
    """The mask stretched over the box, read at every pixel centre, and where the box is."""
    x1, y1, x2, y2 = box
    ys = (torch.arange(image_size[0]).double() + 0.5 - y1) / (y2 - y1) * 2 - 1
    xs = (torch.arange(image_size[1]).double() + 0.5 - x1) / (x2 - x1) * 2 - 1
    grid = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1).clamp(-4, 4)
    image = grid_sample(mask[None, None], grid[None], "bilinear", padding_mode, False)
    return image[0, 0], (grid.abs() < 1).all(-1)


def _grown(boxes, mask_side):
    """The boxes that go with masks padded by one pixel."""
    centres = (boxes[:, 2:] + boxes[:, :2]) * 0.5
    halves = (boxes[:, 2:] - boxes[:, :2]) * 0.5 * ((mask_side + 2) / mask_side)
    return torch.cat([centres - halves, centres + halves], 1)


def paste_masks(masks, boxes, image_size, aligned=True):
    """Float64 probabilities. `aligned=False` is for square masks, as in torchvision."""
    boxes = boxes.to(arithmetic_type(masks, boxes))
    masks = masks.double()
    if not aligned:
        boxes = _grown(boxes, masks.shape[-1]).trunc().double() + torch.tensor([0, 0, 1, 1])
        masks = pad(masks, (1, 1, 1, 1))
    images = torch.zeros(len(masks), *image_size, dtype=torch.float64)
    for k, box in enumerate(boxes.tolist()):
        if all(map(math.isfinite, box)) and box[2] > box[0] and box[3] > box[1]:
            image, inside = _stretch(masks[k], box, image_size, "zeros" if aligned else "border")
            images[k] = image if aligned else image * inside
    return images


def paste_binary_masks(masks, boxes, image_size, threshold=0.5, aligned=True):
    """False, whatever the threshold, where no value of the mask has any weight."""
    reached = paste_masks(torch.ones_like(masks), boxes, image_size, aligned) > 0
    return reached & (paste_masks(masks, boxes, image_size, aligned) >= threshold)
