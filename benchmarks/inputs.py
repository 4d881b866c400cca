"""Random inputs, drawn from torch's global generator on the default device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Size = tuple[int, int]

IMAGE = (800, 1344)
SIDES = (16, 600)


def _log_uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(math.log(low), math.log(high)).exp()


def _extent(image: Size) -> Tensor:
    return torch.tensor(image[::-1], dtype=torch.float32)


def _placed(sizes: Tensor, image: Size) -> Tensor:
    """Boxes of these widths and heights, anywhere inside the image."""
    sizes = sizes.minimum(_extent(image))
    corners = torch.rand_like(sizes) * (_extent(image) - sizes)
    return torch.cat([corners, corners + sizes], 1)


def objects(count: int, image: Size = IMAGE, sides: Size = SIDES) -> Tensor:
    """Boxes of log-uniform size, with aspect ratios from 1:2 to 2:1."""
    sizes = _log_uniform(*sides, count, 1) * _log_uniform(0.5**0.5, 2**0.5, count, 2)
    return _placed(sizes.clamp(max=sides[1]), image)


def jittered(boxes: Tensor, image: Size = IMAGE) -> Tensor:
    """Each edge moved by about a seventh of its box, as a detector would propose it."""
    sizes = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    boxes = boxes + sizes * (0.14 * torch.randn_like(boxes)).clamp(-0.35, 0.35)
    return boxes.clamp(min=0).minimum(_extent(image).repeat(2))


def around(targets: Tensor, count: int, image: Size = IMAGE) -> Tensor:
    """Jittered copies of the targets, shared out evenly and shuffled."""
    return jittered(targets[torch.randperm(count) % len(targets)], image)


def proposals(count: int, clusters: int = 0, image: Size = IMAGE, sides: Size = SIDES) -> Tensor:
    """Boxes around `clusters` objects; by default, ten boxes to an object."""
    return around(objects(clusters or math.ceil(count / 10), image, sides), count, image)


def _disjoint(count: int) -> Tensor:
    cells, columns = torch.randperm(count), math.isqrt(count)
    corners = torch.stack([cells % columns, cells // columns], 1) * 32.0
    return torch.cat([corners, corners + _log_uniform(8, 30, count, 2)], 1)


def _nested(count: int) -> Tensor:
    radii = _log_uniform(1, 400, count, 1).expand(-1, 2)
    return 400 + torch.cat([-radii, radii], 1)


def _thin(count: int) -> Tensor:
    sizes = torch.cat([_log_uniform(300, 3000, count, 1), _log_uniform(1, 8, count, 1)], 1)
    return _placed(torch.where(torch.rand(count, 1) < 0.5, sizes, sizes.flip(1)), (4000, 4000))


# Arrangements that defeat one shortcut or another in NMS.
ARRANGEMENTS: dict[str, Callable[[int], Tensor]] = {
    "identical": lambda count: objects(1).repeat(count, 1),
    "disjoint": _disjoint,
    "nested": _nested,
    "thin": _thin,
    "mixed": lambda count: objects(count, (10_000, 10_000), (1, 10_000)),
}


def scores(count: int) -> Tensor:
    """Distinct scores in (0, 1], because libraries break ties differently."""
    return (torch.randperm(count) + 1) / count


def masks(boxes: Tensor, image: Size) -> Tensor:
    """The ellipse inside each box, as `[len(boxes), *image]` booleans."""
    centres, radii = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    x, y = (
        ((torch.arange(length) - centres[:, axis, None]) / radii[:, axis, None]).square()
        for axis, length in enumerate(image[::-1])
    )
    return y[:, :, None] < 1 - x[:, None, :]


def stored(values: Tensor, dtype: torch.dtype, layout: str) -> Tensor:
    """The values as "contiguous", "channels_last", or "sliced" out of a wider tensor."""
    values = values.to(dtype)
    if layout == "sliced":
        return torch.nn.functional.pad(values, (1, 1))[..., 1:-1].detach()
    formats = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}
    return values.contiguous(memory_format=formats[layout])
