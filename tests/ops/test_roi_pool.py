"""RoIPool's rounding, bin edges and maxima. Shapes and box formats are in test_pooling.py."""

import math

import inputs
import pytest
import reference
import torch
import torchvision
from op_checks import assert_identical, assert_same_function, every_loop, floats, on

import torchroi


@pytest.fixture
def roi_pool(device):
    return on(device, torchroi.roi_pool)


def pool_ramp(roi_pool, width, x1, x2, bins, scale=1.0):
    """The first and last column of each bin, counted from 1; 0 for an empty bin."""
    ramp = torch.arange(1.0, width + 1)
    rois = floats([[0, x1, 0, x2, 0]])
    first, last = roi_pool(torch.stack([-ramp, ramp])[None, :, None], rois, (1, bins), scale)[0]
    return list(zip((-first[0]).tolist(), last[0].tolist(), strict=True))


def repeated(plane, channels, layout, dtype=torch.float32):
    maps = floats(plane, dtype).repeat(1, channels, 1, 1)
    return maps.contiguous(memory_format=inputs.LAYOUTS[layout]).requires_grad_()


def test_a_worked_example(roi_pool):
    maps = torch.arange(25.0).view(1, 1, 5, 5)
    assert roi_pool(maps, floats([[0, 0, 1, 3, 4]]), 2).tolist() == [[[[11, 13], [21, 23]]]]


@pytest.mark.parametrize(
    ("x1", "x2", "bins", "scale", "columns"),
    [
        pytest.param(2, 5, 1, 1, [(3, 6)], id="the end is inclusive"),
        pytest.param(0.5, 2.5, 1, 1, [(2, 4)], id="halves round up"),
        pytest.param(-2.5, -0.5, 1, 1, [(0, 0)], id="negative halves round down"),
        pytest.param(0.49999997, 1.4999999, 1, 1, [(1, 2)], id="just under a half"),
        pytest.param(6, 18, 1, 0.25, [(3, 6)], id="scaling comes first"),
        pytest.param(4, 1, 2, 1, [(5, 5), (5, 5)], id="the size is at least one"),
        pytest.param(0, 4, 3, 1, [(1, 2), (2, 4), (4, 5)], id="bins overlap"),
        pytest.param(-6, 17, 4, 1, [(0, 0), (1, 6), (7, 10), (0, 0)], id="bins are clipped"),
        pytest.param(0, 458751, 2, 1, [(1, 10), (0, 0)], id="a large box"),
        pytest.param(-1e12, 1e12, 3, 1, [(0, 0), (1, 10), (0, 0)], id="a huge box"),
        pytest.param(-1e12, 1e12, 2, 1, [(1, 1), (1, 10)], id="a huge box split exactly"),
        pytest.param(-1e30, 3e30, 3, 1, [(1, 10), (0, 0), (0, 0)], id="past 64 bits"),
    ],
)
def test_bin_edges(roi_pool, x1, x2, bins, scale, columns):
    assert pool_ramp(roi_pool, 10, x1, x2, bins, scale) == columns


def test_the_last_of_seven_bins_ends_with_a_box_of_width_57(roi_pool):
    assert pool_ramp(roi_pool, 64, 0, 56, 7)[-1] == (49, 57)


@pytest.mark.parametrize("bins", [3, 7, 13, 14])
def test_bin_edges_are_exact_at_every_width(roi_pool, bins):
    maps = torch.arange(128.0).view(1, 1, 1, 128) * floats([1, -1]).view(1, 2, 1, 1)
    rois = floats([[0, 0, 0, last, 0] for last in range(128)])
    expected = reference.roi_pool(maps, rois, (1, bins)).float()
    assert_identical(roi_pool(maps, rois, (1, bins)), expected)


@every_loop
def test_the_gradient_goes_to_the_first_maximum_in_row_major_order(roi_pool, channels, layout):
    maps = repeated([[0, 1, 7, 7], [7, 2, 7, 3], [7, 7, 0, 7]], channels, layout)
    roi_pool(maps, floats([[0, 0, 0, 3, 2]]), 1).sum().backward()
    assert_identical(maps.grad, repeated([[0, 0, 1, 0], [0] * 4, [0] * 4], channels, layout))


@every_loop
def test_ties_and_special_values_everywhere(roi_pool, channels, layout):
    maps = inputs.features(2, channels, 11, 37, layout=layout).round().clamp(max=1)
    maps[:, :, :5] = -math.inf
    maps[:, :, 7, ::9] = math.inf
    rois = inputs.rois(9, maps)
    assert_same_function(
        lambda maps: roi_pool(maps, rois, 3), lambda maps: reference.roi_pool(maps, rois, 3), maps
    )


@every_loop
@pytest.mark.parametrize("dtype", inputs.FEATURE_DTYPES)
def test_nan_and_minus_infinity_behave_as_in_max_pool2d(roi_pool, channels, layout, dtype):
    nan, low = math.nan, -math.inf
    plane = [[nan, 1, 2, 9, 5, -nan, low, low], [3, 4, 1, nan, math.inf, 6, low, low]]
    maps, rois = repeated(plane, channels, layout, dtype), floats([[0, 0, 0, 7, 1]])
    expected = torch.nn.functional.max_pool2d
    assert_identical(roi_pool(maps.detach(), rois, (1, 4)), expected(maps, 2))
    assert_same_function(
        lambda maps: roi_pool(maps, rois, (1, 4)), lambda maps: expected(maps, 2), maps
    )


@every_loop
def test_an_empty_bin_is_zero_and_passes_no_gradient(roi_pool, channels, layout):
    maps = repeated([[-1, -2], [-3, -4]], channels, layout)
    output = roi_pool(maps, floats([[0, 5, 0, 9, 1]]), 2)
    output.backward(torch.full_like(output, math.nan))
    assert not output.any()
    assert not maps.grad.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_gradients_are_summed_in_float32(roi_pool, dtype):
    maps = torch.ones(1, 1, 1, 1, dtype=dtype, requires_grad=True)
    roi_pool(maps, torch.zeros(3, 5), 32).sum().backward()
    assert maps.grad.item() == 3 * 32 * 32


def test_boxes_get_a_gradient_of_zero(roi_pool):
    maps = inputs.features(1, 2, 8, 8)
    rois, boxes = inputs.rois(3, maps).requires_grad_(), inputs.boxes(3, 8, 8).requires_grad_()
    (roi_pool(maps, rois, 2) + roi_pool(maps, [boxes], 2)).sum().backward()
    assert_identical((rois.grad, boxes.grad), (torch.zeros(3, 5), torch.zeros(3, 4)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("scale", [1.0, 0.3, 1 / 16])
def test_agrees_with_torchvision(roi_pool, dtype, scale):
    maps = inputs.features(2, 10, 20, 27, dtype=dtype)
    args = inputs.rois(20, maps, scale, dtype=dtype), (4, 8), scale
    assert_same_function(
        lambda maps: roi_pool(maps, *args), lambda maps: torchvision.ops.roi_pool(maps, *args), maps
    )
