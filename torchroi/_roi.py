"""RoIPool and RoIAlign, on one map or on a pyramid."""

import torch
from torch import Tensor, nn

from . import _vmap
from ._arguments import as_bool, as_float, as_int, as_size
from ._onnx import roi as onnx_forms
from ._op import Op
from ._types import BroadcastingList2

# It is made of torch's own ops, so it is its own ONNX form.
_BOXES_TO_ROIS = Op("_boxes_to_rois", onnx=torch.ops.torchroi._boxes_to_rois)
_ROI_POOL = Op("roi_pool", onnx=onnx_forms.roi_pool)
_ROI_ALIGN = Op("roi_align", onnx=onnx_forms.roi_align)
_MULTISCALE_ROI_ALIGN = Op("multiscale_roi_align", onnx=onnx_forms.multiscale_roi_align)
_vmap.register(_vmap.from_maps, "roi_pool", "_roi_pool_with_argmax", "_roi_align")
_vmap.register(_vmap.from_maps, "_roi_align_box_tangent", "_roi_align_box_backward")
_vmap.register(_vmap.to_maps, "_roi_pool_backward", "_roi_align_backward")


# torch.fx cannot tell whether a traced argument will be a tensor or a list.
@torch.fx.wrap
def _as_rois(boxes: Tensor | list[Tensor], input: Tensor, op: str) -> Tensor:
    if isinstance(boxes, Tensor):
        return boxes
    if torch.jit.is_scripting():
        return torch.ops.torchroi._boxes_to_rois(boxes, input, op)
    return _BOXES_TO_ROIS(boxes, input, op)


def roi_pool(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: BroadcastingList2[int],
    spatial_scale: float = 1.0,
) -> Tensor:
    """Fast R-CNN's RoIPool: the maximum over each bin of a box rounded to whole pixels.

    The corners are scaled and rounded half away from zero, and the last row and column are part of
    the box. A bin that lies off the map gives 0.

    Args:
        input: features ``[B, C, H, W]``, in any floating dtype and layout.
        boxes: ``[K, 5]`` as ``(image, x1, y1, x2, y2)``, or one ``[L, 4]`` for each image.
        output_size: the bins, as an int or ``(h, w)``.
        spatial_scale: from box coordinates to the map's, such as ``1 / 16``.

    Returns:
        ``[K, C, h, w]``, contiguous, in the dtype of ``input``. Each gradient goes to its bin's
        first maximum; that of the boxes is zero.

    Example:
        >>> ramp = torch.arange(8.0).expand(1, 1, 8, 8)  # each pixel holds its column
        >>> torchroi.roi_pool(ramp, [torch.tensor([[2, 0, 5, 3]])], (1, 2))
        tensor([[[[3., 5.]]]])
    """
    rois = _as_rois(boxes, input, "roi_pool")
    if torch.jit.is_scripting():
        return torch.ops.torchroi.roi_pool(input, rois, output_size, spatial_scale)
    return _ROI_POOL(input, rois, output_size, spatial_scale)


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
        input: features ``[B, C, H, W]``, in any floating dtype and layout.
        boxes: ``[K, 5]`` as ``(image, x1, y1, x2, y2)``, or one ``[L, 4]`` for each image. Boxes
            that require a gradient get one.
        output_size: the bins, as an int or ``(h, w)``.
        spatial_scale: from box coordinates to the map's, such as ``1 / 16``.
        sampling_ratio: samples a bin on each axis; if at most 0, the bin's size rounded up.
        aligned: put pixel centres at half-integers. Use it for new models.

    Returns:
        ``[K, C, h, w]``, contiguous, in the dtype of ``input``. A non-finite box gives NaN.

    Example:
        >>> ramp = torch.arange(8.0).expand(1, 1, 8, 8)  # each pixel holds its column
        >>> torchroi.roi_align(ramp, [torch.tensor([[2, 0, 6, 4]])], (1, 2), aligned=True)
        tensor([[[[2.5000, 4.5000]]]])
    """
    rois = _as_rois(boxes, input, "roi_align")
    if torch.jit.is_scripting():
        return torch.ops.torchroi.roi_align(
            input, rois, output_size, spatial_scale, sampling_ratio, aligned
        )
    return _ROI_ALIGN(input, rois, output_size, spatial_scale, sampling_ratio, aligned)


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
    one present, a map's level being ``-log2`` of its entry in ``scales``.

    Args:
        features: 1 to 8 maps ``[B, C, H, W]``, in any order.
        boxes: ``[K, 5]`` as ``(image, x1, y1, x2, y2)``, or one ``[L, 4]`` for each image.
        output_size: the bins, as an int or ``(h, w)``.
        scales: for each map, the factor from box coordinates to its own, such as ``1 / 16``.
        sampling_ratio: samples a bin on each axis; if at most 0, the bin's size rounded up.
        aligned: put pixel centres at half-integers. Use it for new models.
        canonical_scale: the side of the smallest square that takes ``canonical_level``.
        canonical_level: that level. Level 4 is the map of scale 1/16.

    Returns:
        ``[K, C, h, w]`` in the boxes' order, contiguous, in the dtype of the first map.

    Example:
        >>> maps = [torch.zeros(1, 1, 64, 64), torch.ones(1, 1, 32, 32)]
        >>> boxes = torch.tensor([[0, 0, 50, 50], [0, 0, 200, 200]])
        >>> torchroi.multiscale_roi_align(maps, [boxes], 1, [1 / 4, 1 / 8], 2).flatten()
        tensor([0., 1.])
    """
    rois = _as_rois(boxes, _first_level(features), "multiscale_roi_align")
    if torch.jit.is_scripting():
        scale, level = float(canonical_scale), float(canonical_level)
        return torch.ops.torchroi.multiscale_roi_align(
            features, rois, output_size, scales, sampling_ratio, aligned, scale, level
        )
    return _MULTISCALE_ROI_ALIGN(
        features,
        rois,
        output_size,
        scales,
        sampling_ratio,
        aligned,
        canonical_scale,
        canonical_level,
    )


class RoIPool(nn.Module):
    """:func:`roi_pool` as a module.

    Call it with features ``input [B, C, H, W]`` and ``rois``, which are ``[K, 5]`` as
    ``(image, x1, y1, x2, y2)`` or one ``[L, 4]`` for each image. It returns ``[K, C, h, w]``.

    Args:
        output_size: the bins, as an int or ``(h, w)``.
        spatial_scale: from box coordinates to the map's.

    Example:
        >>> pooler = torchroi.RoIPool(7, 1 / 16)
        >>> pooler(torch.rand(1, 8, 20, 20), [torch.tensor([[10, 20, 200, 150]])]).shape
        torch.Size([1, 8, 7, 7])
    """

    def __init__(self, output_size: BroadcastingList2[int], spatial_scale: float) -> None:
        super().__init__()
        self.output_size = as_size("RoIPool", "output_size", output_size)
        self.spatial_scale = as_float("RoIPool", "spatial_scale", spatial_scale)

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return roi_pool(input, rois, self.output_size, self.spatial_scale)

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}, spatial_scale={self.spatial_scale}"


class RoIAlign(nn.Module):
    """:func:`roi_align` as a module.

    Call it with features ``input [B, C, H, W]`` and ``rois``, which are ``[K, 5]`` as
    ``(image, x1, y1, x2, y2)`` or one ``[L, 4]`` for each image. It returns ``[K, C, h, w]``.

    Args:
        output_size: the bins, as an int or ``(h, w)``.
        spatial_scale: from box coordinates to the map's.
        sampling_ratio: samples a bin on each axis; if at most 0, the bin's size rounded up.
        aligned: put pixel centres at half-integers. Use it for new models.

    Example:
        >>> pooler = torchroi.RoIAlign(7, 1 / 16, 2, aligned=True)
        >>> pooler(torch.rand(1, 8, 20, 20), [torch.tensor([[10, 20, 200, 150]])]).shape
        torch.Size([1, 8, 7, 7])
    """

    def __init__(
        self,
        output_size: BroadcastingList2[int],
        spatial_scale: float,
        sampling_ratio: int,
        aligned: bool = False,
    ) -> None:
        super().__init__()
        self.output_size = as_size("RoIAlign", "output_size", output_size)
        self.spatial_scale = as_float("RoIAlign", "spatial_scale", spatial_scale)
        self.sampling_ratio = as_int("RoIAlign", "sampling_ratio", sampling_ratio)
        self.aligned = as_bool("RoIAlign", "aligned", aligned)

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return roi_align(
            input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
        )

    def extra_repr(self) -> str:
        return (
            f"output_size={self.output_size}, spatial_scale={self.spatial_scale}, "
            f"sampling_ratio={self.sampling_ratio}, aligned={self.aligned}"
        )
