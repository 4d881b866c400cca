"""RoIPool and RoIAlign, on one map or on a pyramid."""

import torch
from torch import Tensor, nn

from . import _onnx
from ._types import BroadcastingList2


# torch.fx cannot tell whether a traced argument will be a tensor or a list.
@torch.fx.wrap
def _as_rois(boxes: Tensor | list[Tensor], input: Tensor, op: str) -> Tensor:
    if isinstance(boxes, Tensor):
        return boxes
    return torch.ops.torchroi._boxes_to_rois(boxes, input, op)


def roi_pool(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: BroadcastingList2[int],
    spatial_scale: float = 1.0,
) -> Tensor:
    """Fast R-CNN's RoIPool: the maximum over each bin of a box rounded to whole pixels.

    The arguments are those of :func:`roi_align`.
    """
    rois = _as_rois(boxes, input, "roi_pool")
    if _onnx.exporting():
        return _onnx.roi_pool(input, rois, output_size, spatial_scale)
    return torch.ops.torchroi.roi_pool(input, rois, output_size, spatial_scale)


def roi_align(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: BroadcastingList2[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """Mask R-CNN's RoIAlign: the mean of a grid of bilinear samples in each bin.

    Args:
        input: features ``[B, C, H, W]``.
        boxes: ``[K, 5]`` as ``(image, x1, y1, x2, y2)``, or one ``[L, 4]`` for each image. Boxes
            that require a gradient get one.
        output_size: the bins, as an int or ``(h, w)``.
        spatial_scale: from box coordinates to the map's.
        sampling_ratio: samples a bin on each axis; if at most 0, the bin's size rounded up.
        aligned: put pixel centres at half-integers. Use it for new models.

    Returns:
        ``[K, C, h, w]``, contiguous, in the dtype of ``input``.
    """
    rois = _as_rois(boxes, input, "roi_align")
    if _onnx.exporting():
        return _onnx.roi_align(input, rois, output_size, spatial_scale, sampling_ratio, aligned)
    return torch.ops.torchroi.roi_align(
        input, rois, output_size, spatial_scale, sampling_ratio, aligned
    )


@torch.fx.wrap
def _first_level(features: list[Tensor]) -> Tensor:
    if len(features) == 0:
        raise ValueError("multiscale_roi_align: features must have 1 to 8 levels, got 0")
    return features[0]


def multiscale_roi_align(
    features: list[Tensor],
    boxes: Tensor | list[Tensor],
    output_size: BroadcastingList2[int],
    scales: list[float],
    sampling_ratio: int = -1,
    aligned: bool = False,
    canonical_scale: int = 224,
    canonical_level: int = 4,
) -> Tensor:
    """:func:`roi_align` of each box from the pyramid level that suits its size.

    A box takes level ``floor(canonical_level + log2(sqrt(area) / canonical_scale))`` or the nearest
    one present, a map's level being ``-log2`` of its entry in ``scales``. The output has the dtype
    of the first of ``features``.
    """
    rois = _as_rois(boxes, _first_level(features), "multiscale_roi_align")
    scale, level = float(canonical_scale), float(canonical_level)
    if _onnx.exporting():
        return _onnx.multiscale_roi_align(
            features, rois, output_size, scales, sampling_ratio, aligned, scale, level
        )
    return torch.ops.torchroi.multiscale_roi_align(
        features, rois, output_size, scales, sampling_ratio, aligned, scale, level
    )


class RoIPool(nn.Module):
    """:func:`roi_pool` as a module."""

    def __init__(self, output_size: BroadcastingList2[int], spatial_scale: float) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = float(spatial_scale)

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return roi_pool(input, rois, self.output_size, self.spatial_scale)

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}, spatial_scale={self.spatial_scale}"


class RoIAlign(nn.Module):
    """:func:`roi_align` as a module."""

    def __init__(
        self,
        output_size: BroadcastingList2[int],
        spatial_scale: float,
        sampling_ratio: int,
        aligned: bool = False,
    ) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = float(spatial_scale)
        self.sampling_ratio = sampling_ratio
        self.aligned = aligned

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return roi_align(
            input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
        )

    def extra_repr(self) -> str:
        return (
            f"output_size={self.output_size}, spatial_scale={self.spatial_scale}, "
            f"sampling_ratio={self.sampling_ratio}, aligned={self.aligned}"
        )
