"""RoIPool in Python's unbounded integers."""

import math
from fractions import Fraction

import numpy as np
import torch
from torch.nn.modules.utils import _pair

from .iou import arithmetic_type


def _round_half_away(value):
    return math.floor(abs(Fraction(value)) + Fraction(1, 2)) * (-1 if value < 0 else 1)


def _bins(first, last, count, limit):
    size = max(last - first + 1, 1)
    for p in range(count):
        begin, end = first + p * size // count, first - (-(p + 1) * size // count)
        yield slice(min(max(begin, 0), limit), min(max(end, 0), limit))


def roi_pool(features, rois, output_size, spatial_scale=1.0):
    """Float64 output, differentiable in the features."""
    bins_y, bins_x = _pair(output_size)
    _, channels, height, width = features.shape
    values = features.detach().double().numpy()
    corners = rois[:, 1:].to(arithmetic_type(features)) * spatial_scale

    # Each output is a copy of one pixel, or of one of the two constants placed after the pixels.
    pool = torch.cat([features.double().flatten(), torch.tensor([0, math.nan]).double()])
    empty, undefined = features.numel(), features.numel() + 1
    sources = np.full((len(rois), channels, bins_y, bins_x), empty)
    for source, image, box in zip(sources, rois[:, 0].long(), corners.tolist(), strict=True):
        if not all(map(math.isfinite, box)):
            source[:] = undefined
            continue
        x1, y1, x2, y2 = map(_round_half_away, box)
        planes = (int(image) * channels + np.arange(channels)) * height * width
        for p, rows in enumerate(_bins(y1, y2, bins_y, height)):
            for q, columns in enumerate(_bins(x1, x2, bins_x, width)):
                window = values[int(image), :, rows, columns]
                if window.size:
                    y, x = divmod(window.reshape(channels, -1).argmax(1), window.shape[2])
                    source[:, p, q] = planes + (rows.start + y) * width + columns.start + x
    return pool[torch.from_numpy(sources)]
