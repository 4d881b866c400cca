"""RoIPool, RoIAlign and multi-scale RoIAlign."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import torchroi
from benchmarks import inputs, peers
from benchmarks.inputs import IMAGE, SIDES, Size
from benchmarks.workloads import Rival, Workload, arithmetic, shared_call


def _rois(boxes: Tensor, batch: int, as_list: bool) -> Tensor | list[Tensor]:
    if as_list:
        return list(boxes.tensor_split(batch))
    images = torch.arange(len(boxes)) * batch // len(boxes)
    return torch.cat([images[:, None].to(boxes), boxes], 1)


def _binned_alike(boxes: Tensor, stride: int, output: Size) -> Tensor:
    """Which boxes get exact RoIPool bins from torchvision, whose bin edges are floats."""
    corners = (boxes / stride + 0.5).floor()
    alike = torch.ones(len(boxes), dtype=torch.bool)
    for axis, bins in enumerate(output[::-1]):
        size = (corners[:, axis + 2, None] - corners[:, axis, None] + 1).clamp(min=1)
        steps = torch.arange(bins + 1)
        # A tensor divisor, because CUDA multiplies by the reciprocal of a scalar one.
        rounded, exact = steps * (size / steps[-1]), steps * size.double() / steps[-1]
        alike &= (rounded.floor() == exact.floor())[:, :-1].all(1)
        alike &= (rounded.ceil() == exact.ceil())[:, 1:].all(1)
    return alike


def pooling(
    op: str,
    count: int,
    channels: int,
    map_size: Size,
    stride: int,
    output: Size,
    batch: int = 1,
    sides: Size = SIDES,
    as_list: bool = False,
    box_gradient: bool = False,
    dtype: torch.dtype = torch.float32,
    layout: str = "contiguous",
    **options: Any,
) -> Workload:
    """`roi_align` or `roi_pool`."""
    import torchvision

    features = inputs.stored(torch.randn(batch, channels, *map_size), dtype, layout)
    image = (map_size[0] * stride, map_size[1] * stride)
    boxes = inputs.proposals(count, image=image, sides=sides).to(arithmetic(dtype))
    if op == "roi_pool":
        # The last spare is one pixel, which any bin count divides alike.
        boxes = torch.cat([boxes, boxes.new_zeros(1, 4)])
        boxes = boxes[_binned_alike(boxes, stride, output)]
        boxes = boxes[torch.arange(count) % len(boxes)]
    args = (features, _rois(boxes, batch, as_list))
    options |= {"output_size": output, "spatial_scale": 1 / stride}
    module = {"roi_align": "RoIAlign", "roi_pool": "RoIPool"}[op]
    modules = tuple(
        partial(getattr(library, module)(**options), *args)
        for library in (torchroi, torchvision.ops)
    )
    adapters = peers.ROI_POOL if op == "roi_pool" else peers.ROI_ALIGN
    return Workload(
        *shared_call(op, *args, **options), modules, 1 + box_gradient, adapters=adapters
    )


def multiscale(
    count: int,
    channels: int,
    output: Size,
    sampling_ratio: int = 2,
    batch: int = 1,
    image: Size = IMAGE,
    levels: int = 4,
    dtype: torch.dtype = torch.float32,
    layout: str = "contiguous",
) -> Workload:
    """A feature pyramid from P2 upwards."""
    import torchvision

    strides = [4 << level for level in range(levels)]
    maps = {
        f"stride {stride}": inputs.stored(
            torch.randn(batch, channels, image[0] // stride, image[1] // stride), dtype, layout
        )
        for stride in strides
    }
    boxes = _rois(inputs.proposals(count, image=image).to(arithmetic(dtype)), batch, as_list=True)
    ours, theirs = (
        partial(
            library.MultiScaleRoIAlign(list(maps), output, sampling_ratio),
            maps,
            boxes,
            [image] * batch,
        )
        for library in (torchroi, torchvision.ops)
    )
    scales = [1 / stride for stride in strides]
    function = partial(
        torchroi.multiscale_roi_align, list(maps.values()), boxes, output, scales, sampling_ratio
    )
    return Workload(function, {"torchvision": Rival(theirs)}, (ours,), differentiable=1)
