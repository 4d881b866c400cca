"""Pooling from a dict of named feature maps, as detection backbones return them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ._arguments import as_bool, as_float, as_floats, as_int, as_pair
from ._roi import multiscale_roi_align
from ._types import BroadcastingList2


def as_canonical(owner: str, name: str, value: Any) -> Any:
    """Any number will do for a canonical scale or level, but TorchScript needs it as an int."""
    number = as_float(owner, name, value)
    return int(number) if number.is_integer() else number


def _covers(cells: int, pixels: int, halvings: int) -> bool:
    """Whether a map's side covers an image's side at a scale of ``2 ** -halvings``.

    It may fall short by up to 8 cells, as unpadded convolutions leave it, if it is still over 71%
    of what is needed: any less is nearer to the next power of two. Integers keep this exact, and
    let a compiler guard on it.
    """
    needed, stride = pixels * (1 << max(-halvings, 0)), 1 << max(halvings, 0)
    return (cells + 8) * stride >= needed and 100 * cells * stride > 71 * needed


def _halvings_to_cover(size: list[int], images: list[int]) -> int:
    """Padding only makes a map larger than the images need, so the less padded axis decides."""
    halvings = -8  # A map may also be larger than the images.
    while not (_covers(size[0], images[0], halvings) and _covers(size[1], images[1], halvings)):
        halvings += 1
    return halvings


def _halvings_between(fine: list[int], coarse: list[int]) -> int:
    """The ratio of two maps' sizes, as the nearest power of two."""
    halvings, limit = 0, 141  # the square root of 2, in percent
    while 100 * fine[0] > limit * coarse[0] or 100 * fine[1] > limit * coarse[1]:
        halvings += 1
        limit *= 2
    return halvings


def _map_size(level: Tensor) -> list[int]:
    if level.dim() != 4 or level.size(2) < 1 or level.size(3) < 1:
        raise ValueError(f"MultiScaleRoIAlign: x must hold [B, C, H, W] maps, got {level.shape}")
    return [level.size(2), level.size(3)]


def _largest_sides(image_shapes: list[tuple[int, int]]) -> list[int]:
    if len(image_shapes) == 0:
        raise ValueError(
            "MultiScaleRoIAlign: image_shapes must not be empty unless scales is given"
        )
    if not torch.jit.is_scripting():
        image_shapes = [
            as_pair("MultiScaleRoIAlign", "image_shapes", shape) for shape in image_shapes
        ]
    sides = [max([shape[0] for shape in image_shapes]), max([shape[1] for shape in image_shapes])]
    if min(sides) < 1:
        raise ValueError(f"MultiScaleRoIAlign: image_shapes must be positive, got {image_shapes}")
    return sides


def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


# Dynamo in torch 2.11 takes that call for True under torch.compile too, unless told to run it.
_is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _is_real_call(size: list[int]) -> bool:
    """False while a tracer runs the module on stand-ins. torch.compile replays what is stored."""
    if not torch.jit.is_scripting():
        return not _is_exporting() and all(isinstance(side, int) for side in size)
    return True


class _ScaleInference(nn.Module):
    """Infers the finest map's scale from the images' sizes, and the other maps' from that one.

    Padding can only make a scale look too large. So while the finest map keeps its size, as on a
    fixed canvas, the smallest scale seen is the best, and it is kept.
    """

    def __init__(self) -> None:
        super().__init__()
        # Plain ints, which threads that share a scripted module can overwrite safely.
        self.height = 0
        self.width = 0
        # This means nothing until a size is stored. But torch.compile compiles again when it
        # changes, so it starts at the commonest value: a scale of 1/4.
        self.halvings = 2

    def forward(self, features: list[Tensor], image_shapes: list[tuple[int, int]]) -> list[float]:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if isinstance(features, torch.fx.Proxy):
                return self._record_call(features, image_shapes)
        sizes = [_map_size(level) for level in features]
        finest = sizes[0]
        for size in sizes:
            if size[0] + size[1] > finest[0] + finest[1]:
                finest = size
        halvings = _halvings_to_cover(finest, _largest_sides(image_shapes))
        # Sizes are compared last, or torch.compile would compile again for each new one.
        if self.halvings > halvings and self.height == finest[0] and self.width == finest[1]:
            halvings = self.halvings
        elif _is_real_call(finest):
            self.halvings = halvings
            self.height = finest[0]
            self.width = finest[1]
        return [0.5 ** (halvings + _halvings_between(finest, size)) for size in sizes]

    def _record_call(self, features: Any, image_shapes: Any) -> Any:
        """Makes this module a leaf of torch.fx's graph, where it goes on remembering."""
        path = features.tracer.path_of_module(self)
        return features.tracer.create_proxy("call_module", path, (features, image_shapes), {})


def _as_names(names: str | list[str], keys: list[str]) -> list[str]:
    if not isinstance(names, str):
        return names
    if names in keys:
        return [names]
    # torchvision looks for each key inside the string, so there "0123" names four maps.
    inside: list[str] = []
    for key in keys:
        if names.find(key) >= 0:
            inside.append(key)
    return inside


@torch.fx.wrap
def _select_levels(
    x: dict[str, Tensor], names: str | list[str], scales: list[float] | None
) -> tuple[list[Tensor], list[float]]:
    """Returns the named maps, in the order of ``x``, and their scales if there are any."""
    wanted = _as_names(names, list(x.keys()))
    features: list[Tensor] = []
    chosen: list[float] = []
    for name, level in x.items():
        if name in wanted:
            features.append(level)
            if scales is not None:
                chosen.append(scales[wanted.index(name)])
    if len(features) == 0:
        raise ValueError(
            f"MultiScaleRoIAlign: x must hold one of featmap_names {names}, got {list(x.keys())}"
        )
    return features, chosen


class MultiScaleRoIAlign(nn.Module):
    """Pools each box by RoIAlign from the map that suits its size, out of a dict of named maps.

    It is :func:`multiscale_roi_align` behind the interface of torchvision's module of this name.

    Args:
        featmap_names: the keys of the maps to use, or one key. Those missing from a call's dict
            are skipped.
        output_size: the bins, as an int or ``(h, w)``.
        sampling_ratio: samples a bin on each axis; if at most 0, the bin's size rounded up.
        canonical_scale: side of the smallest box that is pooled from ``canonical_level``.
        canonical_level: that box's level. A map's level is ``-log2`` of its scale.
        aligned: put pixel centres at half-integers. Use it for new models.
        scales: for each of ``featmap_names``, its map's size relative to the image.

    Without ``scales``, each call infers powers of two: the largest at which the finest map covers
    the images on both axes, and the others from the maps' sizes. The map may fall short by up to
    8 cells if it is still over 71% of the images, as unpadded convolutions leave it. Padding can
    only make a scale look too large, so while the maps' size stays the same the module keeps the
    smallest scale that it has inferred. Give ``scales`` if the first images may fill no more than
    half of a fixed canvas, or to compile the module inside an activation checkpoint, where
    ``torch.compile`` lets it store nothing.

    Calling it with ``(x, boxes, image_shapes)`` gives ``[K, C, h, w]``: see :meth:`forward`.

    Example:
        >>> pool = torchroi.MultiScaleRoIAlign(["p2", "p3"], output_size=7, sampling_ratio=2)
        >>> maps = {"p2": torch.rand(1, 8, 64, 64), "p3": torch.rand(1, 8, 32, 32)}
        >>> boxes = torch.tensor([[10.0, 10, 50, 50], [0, 0, 200, 240]])
        >>> pool(maps, [boxes], [(256, 256)]).shape
        torch.Size([2, 8, 7, 7])
    """

    featmap_names: str | list[str]
    scales: list[float] | None

    def __init__(
        self,
        featmap_names: str | Sequence[str],
        output_size: BroadcastingList2[int],
        sampling_ratio: int,
        *,
        canonical_scale: int = 224,
        canonical_level: int = 4,
        aligned: bool = False,
        scales: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        owner = "MultiScaleRoIAlign"
        scales = None if scales is None else as_floats(owner, "scales", scales)
        if isinstance(featmap_names, str) and scales is not None and len(scales) == 1:
            featmap_names = [featmap_names]
        if scales is not None and len(scales) != len(featmap_names):
            raise ValueError(
                f"{owner}: scales must have one entry for each of the "
                f"{len(featmap_names)} featmap_names, got {len(scales)}"
            )
        is_one_string = isinstance(featmap_names, str) and scales is None
        self.featmap_names = str(featmap_names) if is_one_string else list(featmap_names)
        self.output_size = as_pair(owner, "output_size", output_size)
        self.sampling_ratio = as_int(owner, "sampling_ratio", sampling_ratio)
        self.canonical_scale = as_canonical(owner, "canonical_scale", canonical_scale)
        self.canonical_level = as_canonical(owner, "canonical_level", canonical_level)
        self.aligned = as_bool(owner, "aligned", aligned)
        self.scales = scales
        self._infer_scales = _ScaleInference()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_infer_scales"):  # a pickle from 0.1.0
            self._infer_scales = _ScaleInference()

    def forward(
        self, x: dict[str, Tensor], boxes: list[Tensor], image_shapes: list[tuple[int, int]]
    ) -> Tensor:
        """Pools every box.

        Args:
            x: ``[B, C, H, W]`` maps by name, in any order.
            boxes: one ``[L, 4]`` tensor for each image, as ``(x1, y1, x2, y2)`` in image
                coordinates, K boxes in all. Boxes that require a gradient get one.
            image_shapes: each image's ``(height, width)`` before padding. Unused with ``scales``.

        Returns:
            ``[K, C, h, w]`` in the boxes' order, contiguous, in the dtype of the first map used.
        """
        features, scales = _select_levels(x, self.featmap_names, self.scales)
        if self.scales is None:
            scales = self._infer_scales(features, image_shapes)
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
