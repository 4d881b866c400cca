"""RoIPool and RoIAlign in standard ONNX operators."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from . import pooling_loop
from .graph import (
    arithmetic_type,
    constant,
    four_columns,
    indices_of,
    opset_is_below,
    positions,
    require_columns,
)

# From this opset on, ONNX Runtime has neither RoiAlign nor MaxRoiPool.
_FIRST_OPSET_WITHOUT_POOLING = 22


def _read_rois(rois: Tensor, maps: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """Image indices ``[K]``, scaled corners ``[K, 4]``, and what to add to the pooled values.

    A runtime never sees a bad RoI: it pools zeros instead, and gets NaN added.
    """
    rois = rois.detach().to(maps.dtype)
    zero = constant(0, rois)
    index = rois[:, 0]
    names_image = (index >= 0) & (index < maps.size(0)) & (index == index.floor())
    corners = four_columns(rois, 1) * constant(scale, rois)
    sides = (corners[:, 2:] - corners[:, :2]).abs()
    usable = names_image & (sides[:, 0] < math.inf) & (sides[:, 1] < math.inf)
    # ONNX has no assertion, but a Gather out of range is an error.
    asserted_zero = constant([0], rois).index_select(0, (~names_image).long())
    poison = torch.where(usable, asserted_zero, constant(math.nan, rois))
    images = torch.where(usable, index, zero).long()
    return images, torch.where(usable[:, None], corners, zero), poison[:, None, None, None]


def _round_half_away(values: Tensor) -> Tensor:
    whole = values.abs().floor()
    return values.sign() * (whole + (values.abs() - whole >= 0.5))


def _bin_edges(low: Tensor, high: Tensor, bins: int, pixels: int) -> tuple[Tensor, Tensor]:
    """The first and the past-the-end pixel ``[K, bins]`` of RoIPool's bins on one axis."""
    start = _round_half_away(low.double())[:, None]
    size = (_round_half_away(high.double())[:, None] - start + 1).clamp(min=1)
    multiples = torch.arange(bins + 1, dtype=size.dtype, device=size.device) * size
    # The halves keep each quotient away from whole numbers, so that rounding cannot move an edge.
    begin = start + ((multiples[:, :-1] + 0.5) / bins).floor()
    end = start + ((multiples[:, 1:] - 0.5) / bins).floor() + 1
    return begin.clamp(0, pixels).float(), end.clamp(0, pixels).float()


def _max_roi_pool(
    maps: Tensor, images: Tensor, rows: tuple[Tensor, Tensor], columns: tuple[Tensor, Tensor]
) -> Tensor:
    """The maximum of each bin. Runtimes' own bin edges are inexact, so each bin is its own RoI."""
    fields = torch.broadcast_tensors(
        images.float()[:, None, None],
        columns[0][:, None, :],
        rows[0][:, :, None],
        columns[1][:, None, :] - 1,
        rows[1][:, :, None] - 1,
    )
    bins = torch.stack(fields, 3).clamp(min=0).flatten(0, 2)

    def pool(values: Tensor) -> Tensor:
        pooled = torch.onnx.ops.symbolic(
            "MaxRoiPool",
            [values, bins],
            {"pooled_shape": [1, 1], "spatial_scale": 1.0},
            dtype=torch.float32,
            shape=[bins.size(0), maps.size(1), 1, 1],
        )
        return pooled.reshape(*fields[0].shape, maps.size(1)).permute(0, 3, 1, 2)

    # MaxRoiPool skips NaN and never returns -inf, so those are found by pooling each pixel's kind:
    # 0 for -inf, 1 for any other number, 2 for NaN.
    kind = pool((maps > -math.inf).float() + 2 * maps.isnan().float())
    special = torch.where(kind == 0, constant(-math.inf, maps), constant(math.nan, maps))
    return torch.where(kind == 1, pool(maps), special)


def roi_pool(input: Tensor, rois: Tensor, output_size: list[int], spatial_scale: float) -> Tensor:
    require_columns("roi_pool", rois, 5)
    maps = input.to(arithmetic_type(input))
    images, corners, poison = _read_rois(rois, maps, spatial_scale)
    x1, y1, x2, y2 = (corners[:, column] for column in range(4))
    rows = _bin_edges(y1, y2, output_size[0], maps.size(2))
    columns = _bin_edges(x1, x2, output_size[1], maps.size(3))
    if maps.dtype == torch.float32 and opset_is_below(_FIRST_OPSET_WITHOUT_POOLING):
        pooled = _max_roi_pool(maps, images, rows, columns)
    else:
        pooled = pooling_loop.max_of_bins(maps, images, rows, columns)
    has_pixels = (rows[0] < rows[1])[:, None, :, None] & (columns[0] < columns[1])[:, None, None, :]
    return (torch.where(has_pixels, pooled, constant(0, pooled)) + poison).to(input.dtype)


def _confine_non_finite(
    pool: Callable[[Tensor, Tensor], Tensor], maps: Tensor, corners: Tensor
) -> Tensor:
    """``pool(maps, corners)``, where NaN and infinity reach only the bins that give them weight.

    Runtimes also multiply them by weights of 0. So the channels that hold any are pooled again, in
    three finite parts. The first channel always is, so that no tensor is empty.
    """
    channel = positions(maps, 1)
    is_redone = ~(maps.sum((0, 2, 3)).abs() < math.inf) | (channel == 0)
    values = maps.index_select(1, indices_of(is_redone))
    below_inf, above_minus_inf = values < math.inf, values > -math.inf
    zero, inf = constant(0, maps), constant(math.inf, maps)
    finite = pool(torch.where(below_inf & above_minus_inf, values, zero), corners)
    # NaN is in both of these, and comes out as inf - inf.
    up = torch.where(pool((~below_inf).to(maps.dtype), corners) > 0, inf, zero)
    down = torch.where(pool((~above_minus_inf).to(maps.dtype), corners) > 0, inf, zero)
    both = torch.cat([pool(maps, corners), finite + up - down], 1)
    redone_place = maps.size(1) + is_redone.long().cumsum(0) - 1
    return both.index_select(1, torch.where(is_redone, redone_place, channel))


def _roi_align_operator(
    maps: Tensor,
    images: Tensor,
    corners: Tensor,
    output_size: list[int],
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    attributes: dict = {
        "output_height": int(output_size[0]),
        "output_width": int(output_size[1]),
        "sampling_ratio": max(sampling_ratio, 0),
        "coordinate_transformation_mode": "half_pixel" if aligned else "output_half_pixel",
    }

    def pool(values: Tensor, boxes: Tensor) -> Tensor:
        shape = [images.size(0), values.size(1), *output_size]
        return torch.onnx.ops.symbolic(
            "RoiAlign", [values, boxes, images], attributes, dtype=maps.dtype, shape=shape
        )

    if sampling_ratio > 0 or not aligned:
        return _confine_non_finite(pool, maps, corners)
    # An empty or inverted box has no samples. Runtimes give NaN for it, or fail.
    shifted = corners - 0.5
    has_samples = (shifted[:, 2] > shifted[:, 0]) & (shifted[:, 3] > shifted[:, 1])
    corners = torch.where(has_samples[:, None], corners, constant([0, 0, 1, 1], corners))
    pooled = _confine_non_finite(pool, maps, corners)
    return torch.where(has_samples[:, None, None, None], pooled, constant(0, pooled))


def roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: list[int],
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    require_columns("roi_align", rois, 5)
    maps = input.to(arithmetic_type(input))
    images, corners, poison = _read_rois(rois, maps, spatial_scale)
    has_operator = opset_is_below(_FIRST_OPSET_WITHOUT_POOLING)
    pool = _roi_align_operator if has_operator else pooling_loop.mean_of_samples
    pooled = pool(maps, images, corners, output_size, sampling_ratio, aligned)
    return (pooled + poison).to(input.dtype)


def multiscale_roi_align(
    features: list[Tensor],
    rois: Tensor,
    output_size: list[int],
    scales: list[float],
    sampling_ratio: int,
    aligned: bool,
    canonical_scale: float,
    canonical_level: float,
) -> Tensor:
    require_columns("multiscale_roi_align", rois, 5)
    dtype = arithmetic_type(*features)
    rois = rois.to(dtype)
    area = ((rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])).double()
    finest_first = sorted(set(scales), reverse=True)
    place = torch.zeros_like(area, dtype=torch.int64)
    for finer, coarser in pairwise(finest_first):
        # A box moves on when the level that it wants is past the midpoint of the two maps'.
        first_level = math.floor(-(math.log2(finer) + math.log2(coarser)) / 2) + 1
        side = canonical_scale * 2 ** (first_level - canonical_level - 1e-6)
        place = place + (area >= constant(side * side, area))
    output = rois.new_zeros(rois.size(0), features[0].size(1), *output_size)
    for number, scale in enumerate(finest_first):
        rows = indices_of(place == number)
        maps = features[scales.index(scale)].to(dtype)
        pooled = roi_align(maps, rois[rows], output_size, scale, sampling_ratio, aligned)
        output = output.index_put([rows], pooled)
    return output.to(features[0].dtype)
