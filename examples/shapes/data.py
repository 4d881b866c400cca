"""Generated images of overlapping shapes, with the visible mask and box of each."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

CLASS_NAMES = ("background", "ellipse", "rectangle", "triangle")
IMAGE_SIZE = 128
MAX_SHAPES = 6
MIN_RADIUS, MAX_RADIUS = 12.0, 30.0
MIN_VISIBLE_SHARE = 0.6


class Scene(NamedTuple):
    image: Tensor  # [3, H, W] uint8
    boxes: Tensor  # [G, 4]
    labels: Tensor  # [G], indices into CLASS_NAMES
    masks: Tensor  # [G, H, W] bool

    def to(self, device: torch.device) -> "Scene":
        return Scene(*(tensor.to(device) for tensor in self))


def random_scene(generator: torch.Generator) -> Scene:
    """Paints shapes back to front, leaving out any that would hide too much of an earlier one."""
    labels = torch.randint(1, len(CLASS_NAMES), (MAX_SHAPES,), generator=generator)
    shapes = torch.stack([_random_shape(CLASS_NAMES[label], generator) for label in labels])
    min_areas = MIN_VISIBLE_SHARE * shapes.sum((1, 2))
    painted, masks = [0], shapes[:1]
    for index in range(1, int(torch.randint(2, MAX_SHAPES + 1, (), generator=generator))):
        visible = masks & ~shapes[index]
        if (visible.sum((1, 2)) >= min_areas[painted]).all():
            painted.append(index)
            masks = torch.cat([visible, shapes[index, None]])

    image = 0.3 * torch.rand(3, 1, 1, generator=generator)
    for mask in masks:
        image = torch.where(mask, 0.25 + 0.75 * torch.rand(3, 1, 1, generator=generator), image)
    image += 0.04 * torch.randn(image.shape, generator=generator)
    return Scene((255 * image.clamp(0, 1)).byte(), _bounding_boxes(masks), labels[painted], masks)


def _random_shape(name: str, generator: torch.Generator) -> Tensor:
    size, squash, turn, *position = torch.rand(5, generator=generator).tolist()
    radius = MIN_RADIUS + size * (MAX_RADIUS - MIN_RADIUS)
    pixels = torch.arange(IMAGE_SIZE) + 0.5
    x, y = ((pixels - radius - share * (IMAGE_SIZE - 2 * radius)) / radius for share in position)
    cos, sin = math.cos(2 * math.pi * turn), math.sin(2 * math.pi * turn)
    u = cos * x + sin * y[:, None]
    v = (cos * y[:, None] - sin * x) / (1 - 0.35 * squash)
    if name == "ellipse":
        return u * u + v * v < 0.8
    if name == "rectangle":
        return torch.maximum(u.abs(), v.abs()) < 0.75
    return (u > -0.6) & (u + math.sqrt(3) * v.abs() < 1.2)


def _bounding_boxes(masks: Tensor) -> Tensor:
    occupied = torch.stack([masks.any(1), masks.any(2)], 1).byte()  # [G, x or y, pixel]
    return torch.cat([occupied.argmax(2), IMAGE_SIZE - occupied.flip(2).argmax(2)], 1).float()
