"""RoIPool and RoIAlign without ONNX's operators for them.

Both are separable: a bin's weight on a pixel is its weight on the pixel's row times that on its
column. Each step of one Loop reads one pixel for every bin of every RoI, so the memory is a few
times the output's, and the steps are as many as the largest bin has pixels of nonzero weight.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .graph import constant, indices_of, largest, positions

# A bin with more samples than this skips those that lie before the map, as the kernels do.
_MOST_VISITED_SAMPLES = 1024


def _taps(weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts ``[K, bins, pixels]`` heaviest first, into weights and pixels ``[pixels, K, bins]``.

    Also returns how many of them are needed to hold every nonzero weight.
    """
    heaviest, pixels = weights.topk(weights.size(2))
    needed = largest((weights > 0).long().sum(2))
    return heaviest.permute(2, 0, 1), pixels.permute(2, 0, 1), needed


def _reduce_bins(
    maps: Tensor,
    images: Tensor,
    row_weights: Tensor,
    column_weights: Tensor,
    neutral: float,
    combine: Callable[[Tensor, Tensor, Tensor], Tensor],
) -> Tensor:
    """Folds each bin's pixels with ``combine(so_far, values, weights)``, from ``neutral``."""
    _, channels, height, width = maps.shape
    # Row 0 stands in for pixels of weight 0, so that a NaN or an infinity there is never read.
    pixels = maps.detach().permute(0, 2, 3, 1).flatten(0, 2)
    pixels = torch.cat([maps.new_full((1, channels), neutral), pixels])
    row_weights, rows, row_count = _taps(row_weights)
    column_weights, columns, column_count = _taps(column_weights)
    row_starts = 1 + (images[:, None] * height + rows) * width

    def unfinished(row: Tensor, column: Tensor, pooled: Tensor) -> Tensor:
        return row < row_count

    def add_pixel(row: Tensor, column: Tensor, pooled: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        row_weight = row_weights.index_select(0, row[None])[0, :, :, None]
        column_weight = column_weights.index_select(0, column[None])[0, :, None, :]
        row_start = row_starts.index_select(0, row[None])[0, :, :, None]
        index = row_start + columns.index_select(0, column[None])[0, :, None, :]
        values = torch.embedding(pixels, index * ((row_weight > 0) & (column_weight > 0)))
        weights = (row_weight * column_weight)[..., None]
        pooled = combine(pooled.reshape(values.shape), values, weights)
        row_is_done = column + 1 == column_count
        return row + row_is_done, (column + 1) * ~row_is_done, pooled.flatten()

    shape = (images.size(0), rows.size(2), columns.size(2), channels)
    # Flat, since while_loop loses track of strides when the number of RoIs depends on data.
    start = maps.new_full(shape, neutral).flatten()
    state = (images.new_zeros(()), images.new_zeros(()), start)
    return torch.while_loop(unfinished, add_pixel, state)[2].reshape(shape).permute(0, 3, 1, 2)


def max_of_bins(
    maps: Tensor, images: Tensor, rows: tuple[Tensor, Tensor], columns: tuple[Tensor, Tensor]
) -> Tensor:
    """The maximum of each bin, from its first and past-the-end ``[K, bins]`` on each axis."""

    def covered(edges: tuple[Tensor, Tensor], dim: int) -> Tensor:
        pixel = positions(maps, dim)
        return ((pixel >= edges[0][..., None]) & (pixel < edges[1][..., None])).float()

    def larger(best: Tensor, values: Tensor, weights: Tensor) -> Tensor:
        # OpenVINO's Max drops NaN.
        return torch.where((values > best) | values.isnan(), values, best)

    return _reduce_bins(maps, images, covered(rows, 2), covered(columns, 3), -math.inf, larger)


def _sample_weights(
    low: Tensor, high: Tensor, bins: int, pixels: int, sampling_ratio: int, aligned: bool
) -> Tensor:
    """RoIAlign's weights ``[K, bins, pixels]`` on one axis, from scaled edges ``[K]``."""
    shift = 0.5 if aligned else 0.0
    start = low[:, None, None] - shift
    length = (high[:, None, None] - shift) - start
    if not aligned:
        length = length.clamp(min=1)
    bin_size = length / bins
    origin = start + torch.arange(bins, dtype=low.dtype, device=low.device)[:, None] * bin_size
    if sampling_ratio > 0:
        samples = remaining = constant(sampling_ratio, low)
        ordinal = torch.arange(sampling_ratio, dtype=low.dtype, device=low.device)
    else:
        # OpenVINO divides by a constant inexactly, which could add a sample.
        samples = bin_size.ceil()
        samples = samples - ((samples - 1) * bins >= length).to(low.dtype)
        remaining = samples
        samples = samples.clamp(min=1)
        step = bin_size.double() / samples.double()
        skipped = ((-3 - origin.double()) / step).floor().clamp(min=0)
        skipped = torch.where(samples > _MOST_VISITED_SAMPLES, skipped, constant(0, skipped))
        origin = (origin.double() + skipped * step).to(low.dtype)
        remaining = remaining - skipped.to(low.dtype)
        candidates = torch.arange(pixels + _MOST_VISITED_SAMPLES, device=low.device)
        ordinal = indices_of(candidates < largest(remaining)).to(low.dtype)
    position = origin + (ordinal + 0.5) * bin_size / samples
    counts = (ordinal < remaining) & (position >= -1) & (position <= pixels)
    share = counts.to(low.dtype) / samples
    position = torch.where(counts, position, constant(0, low)).clamp(0, pixels - 1)
    pixel = position.floor()
    fraction = position - pixel
    weights = low.new_zeros(low.size(0), bins, pixels + 1)
    weights = weights.scatter_add(2, pixel.long(), (1 - fraction) * share)
    weights = weights.scatter_add(2, pixel.long() + 1, fraction * share)
    return weights[..., :pixels]


def mean_of_samples(
    maps: Tensor,
    images: Tensor,
    corners: Tensor,
    output_size: list[int],
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """RoIAlign of the scaled ``corners [K, 4]``."""
    x1, y1, x2, y2 = (corners[:, column] for column in range(4))
    rows = _sample_weights(y1, y2, output_size[0], maps.size(2), sampling_ratio, aligned)
    columns = _sample_weights(x1, x2, output_size[1], maps.size(3), sampling_ratio, aligned)

    def add(total: Tensor, values: Tensor, weights: Tensor) -> Tensor:
        return total + values * weights

    return _reduce_bins(maps, images, rows, columns, 0.0, add)
