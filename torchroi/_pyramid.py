"""Pooling from a dict of named feature maps, as detection backbones return them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ._roi import multiscale_roi_align
from ._types import BroadcastingList2


def _halvings(sides: list[int], limits: list[int], slack: int) -> int:
    """The fewest halvings of ``sides`` that bring both within ``slack`` percent of ``limits``."""
    count, stride = 0, 1
    while (
        100 * sides[0] > slack * stride * limits[0] or 100 * sides[1] > slack * stride * limits[1]
    ):
        count, stride = count + 1, 2 * stride
    return count


def _infer_scales(features: list[Tensor], image_shapes: list[tuple[int, int]]) -> list[float]:
    """Powers of two: the largest at which the finest map covers the images, and the rest from it.

    Padding only makes a map larger than the images need, so the less padded axis decides. The slack
    is for backbones that round sizes down.
    """
    if len(image_shapes) == 0:
        raise ValueError(
            "MultiScaleRoIAlign: image_shapes must not be empty unless scales is given"
        )
    images = [max([shape[0] for shape in image_shapes]), max([shape[1] for shape in image_shapes])]
    if min(images) < 1:
        raise ValueError(f"MultiScaleRoIAlign: image_shapes must be positive, got {image_shapes}")
    sizes: list[list[int]] = []
    for level in features:
        if level.dim() != 4 or level.size(2) < 1 or level.size(3) < 1:
            raise ValueError(
                f"MultiScaleRoIAlign: x must hold [B, C, H, W] maps, got {level.shape}"
            )
        sizes.append([level.size(2), level.size(3)])
    finest = sizes[0]
    for size in sizes:
        if size[0] + size[1] > finest[0] + finest[1]:
            finest = size
    # Maps may also be larger than the images, so counting starts from a scale of 256.
    first = _halvings([256 * images[0], 256 * images[1]], finest, 126) - 8
    return [0.5 ** (first + _halvings(finest, size, 141)) for size in sizes]


@torch.fx.wrap
def _select_levels(
    x: dict[str, Tensor],
    names: list[str],
    scales: list[float] | None,
    image_shapes: list[tuple[int, int]],
) -> tuple[list[Tensor], list[float]]:
    features: list[Tensor] = []
    chosen: list[float] = []
    for name, level in x.items():
        if name in names:
            features.append(level)
            if scales is not None:
                chosen.append(scales[names.index(name)])
    if len(features) == 0:
        raise ValueError(
            f"MultiScaleRoIAlign: x must hold one of featmap_names {names}, got {list(x.keys())}"
        )
    return features, _infer_scales(features, image_shapes) if scales is None else chosen


class MultiScaleRoIAlign(nn.Module):
    """:func:`multiscale_roi_align` on those of ``featmap_names`` that are in a dict of maps.

    ``scales`` has one entry for each name. Without it, powers of two are inferred on each call
    from the maps' sizes and ``image_shapes``, the images' ``(height, width)`` before padding.
    """

    featmap_names: list[str]
    scales: list[float] | None

    def __init__(
        self,
        featmap_names: Sequence[str],
        output_size: BroadcastingList2[int],
        sampling_ratio: int,
        *,
        canonical_scale: int = 224,
        canonical_level: int = 4,
        aligned: bool = False,
        scales: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        if scales is not None and len(scales) != len(featmap_names):
            raise ValueError(
                f"MultiScaleRoIAlign: scales must have one entry for each of the "
                f"{len(featmap_names)} featmap_names, got {len(scales)}"
            )
        self.featmap_names = list(featmap_names)
        self.output_size = (
            (output_size, output_size) if isinstance(output_size, int) else tuple(output_size)
        )
        self.sampling_ratio = sampling_ratio
        self.canonical_scale = canonical_scale
        self.canonical_level = canonical_level
        self.aligned = aligned
        self.scales = None if scales is None else [float(scale) for scale in scales]

    def forward(
        self, x: dict[str, Tensor], boxes: list[Tensor], image_shapes: list[tuple[int, int]]
    ) -> Tensor:
        features, scales = _select_levels(x, self.featmap_names, self.scales, image_shapes)
        return multiscale_roi_align(
            features,
            boxes,
            self.output_size,
            scales,
            self.sampling_ratio,
            self.aligned,
            self.canonical_scale,
            self.canonical_level,
        )

    def extra_repr(self) -> str:
        return (
            f"featmap_names={self.featmap_names}, output_size={self.output_size}, "
            f"sampling_ratio={self.sampling_ratio}, aligned={self.aligned}, scales={self.scales}"
        )
