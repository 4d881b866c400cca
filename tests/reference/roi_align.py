"""RoIAlign. Sample positions are rounded to the arithmetic type; everything else is float64."""

import math

import numpy as np
import torch
from torch.nn.functional import grid_sample
from torch.nn.modules.utils import _pair

from .iou import arithmetic_type

_MOST_SAMPLES_TO_LIST = 2**17


def _extent(low, high, scale, aligned):
    """Start and length of one axis of a box on the map, for NumPy or torch numbers."""
    shift = 0.5 if aligned else 0.0
    start, end = low * scale - shift, high * scale - shift
    return start, end - start if aligned else (end - start).clip(min=1)


@np.errstate(all="ignore")
def _axis_weights(start, length, bins, sampling_ratio, size):
    """[bins, size]: the share of each pixel in each bin's average along one axis."""
    real = start.dtype.type
    weights = np.zeros((bins, size))
    bin_size = length / real(bins)
    samples = sampling_ratio if sampling_ratio > 0 else math.ceil(bin_size)
    if samples <= 0 or size == 0:
        return weights
    bin_start = start + np.arange(bins, dtype=real)[:, None] * bin_size
    if samples <= _MOST_SAMPLES_TO_LIST:
        sample = np.arange(samples, dtype=float)
    else:  # They are one pixel apart, so these are all that can land on the map.
        sample = np.floor(-bin_start.astype(float)) + np.arange(-16, size + 16)
    position = bin_start + (sample.astype(real) + real(0.5)) * bin_size / real(samples)
    counted = (sample >= 0) & (sample < float(samples)) & (position >= -1) & (position <= size)
    owner = np.nonzero(counted)[0]
    position = position[counted].astype(float).clip(0, size - 1)
    below = np.floor(position).astype(int)
    np.add.at(weights, (owner, below), 1 - (position - below))
    np.add.at(weights, (owner, np.minimum(below + 1, size - 1)), position - below)
    return weights / float(samples)


@np.errstate(all="ignore")
def _weighted_sum(rows, planes, columns):
    """rows @ planes @ columns.T, in which a weight of 0 reads nothing, not even NaN or inf."""
    finite = np.isfinite(planes)
    total = rows @ np.where(finite, planes, 0) @ columns.T
    if not finite.all():
        for special in (math.nan, math.inf, -math.inf):
            present = np.isnan(planes) if math.isnan(special) else planes == special
            total += np.where(np.sign(rows) @ present @ np.sign(columns).T > 0, special, 0)
    return total


def _span(weights):
    """The pixels in use and their weights, which keeps large maps affordable."""
    used = np.flatnonzero(weights.any(0))
    pixels = slice(used[0], used[-1] + 1) if len(used) else slice(0, 0)
    return pixels, weights[:, pixels]


class _Pool(torch.autograd.Function):
    """`plans` has (image, row span, column span) for each RoI, or None for a non-finite one."""

    @staticmethod
    def forward(ctx, features, plans, bins):
        ctx.plans, ctx.shape = plans, features.shape
        values = features.numpy()
        output = np.full((len(plans), features.shape[1], *bins), math.nan)
        for k, plan in enumerate(plans):
            if plan:
                image, (ys, rows), (xs, columns) = plan
                output[k] = _weighted_sum(rows, values[image, :, ys, xs], columns)
        return torch.from_numpy(output)

    @staticmethod
    def backward(ctx, output_grad):
        grad = np.zeros(ctx.shape)
        for plan, upstream in zip(ctx.plans, output_grad.numpy(), strict=True):
            if plan:
                image, (ys, rows), (xs, columns) = plan
                grad[image, :, ys, xs] += _weighted_sum(rows.T, upstream, columns.T)
        return torch.from_numpy(grad), None, None


@np.errstate(all="ignore")
def roi_align(features, rois, output_size, spatial_scale=1.0, sampling_ratio=-1, aligned=False):
    """Float64 output, differentiable once in the features."""
    bins = _pair(output_size)
    height, width = features.shape[2:]
    corners = rois[:, 1:].detach().to(arithmetic_type(features)).numpy()
    scale = corners.dtype.type(spatial_scale)
    tops, heights = _extent(corners[:, 1], corners[:, 3], scale, aligned)
    lefts, widths = _extent(corners[:, 0], corners[:, 2], scale, aligned)
    plans = [None] * len(rois)
    for k, image in enumerate(rois[:, 0].long().tolist()):
        if np.isfinite([*corners[k], heights[k], widths[k]]).all():
            rows = _axis_weights(tops[k], heights[k], bins[0], sampling_ratio, height)
            columns = _axis_weights(lefts[k], widths[k], bins[1], sampling_ratio, width)
            plans[k] = image, _span(rows), _span(columns)
    return _Pool.apply(features.double(), plans, bins)


def _sample_positions(start, length, bins, sampling_ratio):
    bin_size = length / bins
    samples = sampling_ratio if sampling_ratio > 0 else math.ceil(bin_size.item())
    offsets = (torch.arange(samples) + 0.5).to(start.dtype) * bin_size / samples
    bin_starts = start + torch.arange(bins).to(start.dtype)[:, None] * bin_size
    return (bin_starts + offsets).flatten().double()


def roi_align_by_sampling(
    features, rois, output_size, spatial_scale=1.0, sampling_ratio=-1, aligned=False
):
    """One sample at a time, for ordinary boxes. Differentiable in the boxes too."""
    bins_y, bins_x = _pair(output_size)
    _, channels, height, width = features.shape
    maps, limits = features.double(), torch.tensor([width, height])
    pooled = []
    for image, x1, y1, x2, y2 in rois.to(arithmetic_type(features)):
        ys = _sample_positions(*_extent(y1, y2, spatial_scale, aligned), bins_y, sampling_ratio)
        xs = _sample_positions(*_extent(x1, x2, spatial_scale, aligned), bins_x, sampling_ratio)
        points = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)
        grid = (2 * points + 1) / limits - 1
        planes = maps[int(image.item())][None]
        samples = grid_sample(planes, grid[None], padding_mode="border", align_corners=False)
        samples = samples * ((points >= -1) & (points <= limits)).all(-1)
        pooled.append(samples.view(channels, bins_y, len(ys) // bins_y, bins_x, -1).mean((2, 4)))
    return torch.stack(pooled)


def choose_levels(boxes, scales, canonical_scale=224, canonical_level=4):
    """The index into `scales` of each box's map."""
    levels = [-math.log2(scale) for scale in scales]
    chosen = []
    for area in (boxes[:, 2:] - boxes[:, :2]).prod(1).tolist():
        if not area > 0:
            wanted = min(levels)
        elif math.isinf(area):
            wanted = max(levels)
        else:
            octaves = math.log2(math.sqrt(area) / canonical_scale)
            wanted = math.floor(canonical_level + octaves + 1e-6)
        chosen.append(min((abs(level - wanted), level, i) for i, level in enumerate(levels))[2])
    return torch.tensor(chosen, dtype=torch.int64)


def multiscale_roi_align(
    features, rois, output_size, scales, sampling_ratio=-1, aligned=False, pool=roi_align, **canon
):
    levels = choose_levels(rois[:, 1:].to(arithmetic_type(*features)), scales, **canon)
    output = torch.zeros(len(rois), features[0].shape[1], *_pair(output_size), dtype=torch.float64)
    for level, (maps, scale) in enumerate(zip(features, scales, strict=True)):
        chosen = levels == level
        output[chosen] = pool(maps, rois[chosen], output_size, scale, sampling_ratio, aligned)
    return output
