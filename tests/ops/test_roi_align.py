"""RoIAlign's samples, borders and box gradients. Shapes and box formats are in test_pooling.py."""

import math

import inputs
import pytest
import reference
import torch
import torchvision
from op_checks import (
    assert_identical,
    assert_near,
    assert_same_function,
    every_loop,
    floats,
    on,
    with_gradients,
)

import torchroi

both_alignments = pytest.mark.parametrize("aligned", [False, True])


@pytest.fixture
def roi_align(device):
    return on(device, torchroi.roi_align)


def check(roi_align, maps, *args, expected=reference.roi_align):
    assert_same_function(
        lambda maps: roi_align(maps, *args), lambda maps: expected(maps, *args), maps
    )


@pytest.mark.parametrize(
    ("aligned", "expected"), [(False, [[9, 10], [14, 15]]), (True, [[6, 7], [11, 12]])]
)
def test_a_worked_example(roi_align, aligned, expected):
    maps = torch.arange(25.0).view(1, 1, 5, 5)
    assert roi_align(maps, floats([[0, 1, 1, 3, 3]]), 2, aligned=aligned).tolist() == [[expected]]


@pytest.mark.parametrize(
    ("x1", "x2", "options", "expected"),
    [
        pytest.param(1.25, 1.5, {}, 35, id="unaligned boxes are at least one wide"),
        pytest.param(2, 0, {}, 60, id="unaligned inverted boxes too"),
        pytest.param(1.25, 1.5, {"aligned": True}, 18.75, id="aligned boxes are not"),
        pytest.param(4, 12, {"aligned": True, "spatial_scale": 0.25}, 30, id="scale, then shift"),
        pytest.param(0, 3, {"sampling_ratio": 1}, 30, id="one sample"),
        pytest.param(0, 3, {"sampling_ratio": 2}, 33.75, id="two samples"),
        pytest.param(0, 3, {"sampling_ratio": 0}, 35, id="three, adaptively"),
        pytest.param(0, 2.25, {"sampling_ratio": -7}, 24.583333, id="rounded up to three"),
        pytest.param(-1.5, -0.5, {}, 10, id="a sample at -1 is clamped"),
        pytest.param(-1.625, -0.625, {}, 0, id="a sample before -1 adds nothing"),
        pytest.param(3.5, 4.5, {}, 80, id="a sample at the size is clamped"),
        pytest.param(3.625, 4.625, {}, 0, id="a sample past the size adds nothing"),
        pytest.param(3, 7, {}, 20, id="samples off the map count"),
        pytest.param(2, 2, {"aligned": True}, 0, id="an empty box has no adaptive samples"),
        pytest.param(2, 2, {"aligned": True, "sampling_ratio": 2}, 30, id="but has fixed ones"),
    ],
)
def test_samples_along_each_axis(roi_align, x1, x2, options, expected):
    line, across = floats([10, 20, 40, 80]), 1 / options.get("spatial_scale", 1)
    along_x = roi_align(line.view(1, 1, 1, 4), floats([[0, x1, 0, x2, across]]), 1, **options)
    along_y = roi_align(line.view(1, 1, 4, 1), floats([[0, 0, x1, across, x2]]), 1, **options)
    assert_near(torch.cat([along_x, along_y]).flatten(), [expected] * 2)


@every_loop
def test_an_aligned_box_over_the_map_copies_and_averages_it(roi_align, channels, layout):
    maps, whole = inputs.features(1, channels, 6, 18, layout=layout), floats([[0, 0, 0, 18, 6]])
    assert_identical(roi_align(maps, whole, (6, 18), aligned=True), maps)
    assert_near(roi_align(maps, whole, (2, 6), aligned=True), torch.nn.AvgPool2d(3)(maps))


@both_alignments
@pytest.mark.parametrize("sampling_ratio", [-1, 1, 2, 3, 4, 5, 9])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_agrees_with_torchvision(roi_align, aligned, sampling_ratio, dtype):
    maps = inputs.features(2, 9, 24, 45, dtype=dtype)
    args = inputs.rois(8, maps, 0.3, dtype=dtype), (3, 2), 0.3, sampling_ratio, aligned
    check(roi_align, maps, *args, expected=torchvision.ops.roi_align)
    check(roi_align, maps, *args)


@every_loop
@both_alignments
@pytest.mark.parametrize("sampling_ratio", [-1, 2])
def test_samples_on_pixels_and_borders(roi_align, channels, layout, aligned, sampling_ratio):
    maps = inputs.features(1, channels, 7, 9, layout=layout)
    corners = inputs.integers(30, 40, 4) / 2 - 3  # half are inverted on each axis
    check(roi_align, maps, inputs.with_image_index(corners, 1), 2, 1.0, sampling_ratio, aligned)


@every_loop
@pytest.mark.parametrize("sampling_ratio", [-1, 2, 17, 1024])
def test_bins_of_many_pixels(roi_align, channels, layout, sampling_ratio):
    maps = inputs.features(1, channels, 12, 150, layout=layout)
    rois = floats([[0, -3.3, -2.1, 160.2, 13.4], [0, 20.6, 1.2, 37.1, 10.9]])
    check(roi_align, maps, rois, (1, 2), 1.0, sampling_ratio)


@both_alignments
@pytest.mark.parametrize("sampling_ratio", [-1, 40])
def test_gradients_of_bins_that_span_several_tiles(roi_align, aligned, sampling_ratio):
    maps = inputs.features(1, 2, 40, 150)
    rois = floats([[0, -2.5, -1.5, 152, 41], [0, 140.25, 38, 0.5, 1], [0, 31, 7, 97, 9]])
    check(roi_align, maps, rois, (1, 2), 1.0, sampling_ratio, aligned)


def test_positions_far_from_the_origin_round_as_in_torchvision(roi_align):
    maps = inputs.features(1, 1, 2, 5000)
    rois = floats([[0, 4901.37, 0.1, 4990.11, 1.7], [0, 3000.77, 0.3, 3011.9, 1.2]])
    check(roi_align, maps, rois, (1, 7), 1.0, 3, True, expected=torchvision.ops.roi_align)


@every_loop
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("side", [458752, 1e12])
def test_a_huge_box_has_its_defined_value(roi_align, channels, layout, dtype, side):
    maps = torch.ones(1, channels, 6, 9, dtype=dtype).to(memory_format=inputs.LAYOUTS[layout])
    output = roi_align(maps.requires_grad_(), floats([[0, 0, 0, side, side]], dtype), 7)
    output.sum().backward()
    share = 6 * 9 / (side / 7) ** 2  # one sample on each pixel, all in the first bin
    expected = torch.zeros(1, channels, 7, 7)
    expected[..., 0, 0] = 1
    assert_near(output.detach().double() / share, expected, torch.float32)
    assert_near(maps.grad.double().sum((2, 3)) / share, expected[..., 0, 0], torch.float32)


@pytest.mark.parametrize(("dtype", "side"), [(torch.float32, 458752), (torch.float64, 7 * 2**37)])
def test_a_huge_box_centred_on_the_map(roi_align, dtype, side):
    maps = inputs.features(1, 8, 6, 9, dtype=dtype)
    rois = floats([[0, -side / 2, -side / 2, side / 2, side / 2]], dtype)
    samples = (side / 7) ** 2
    assert_near(roi_align(maps, rois, 7) * samples, reference.roi_align(maps, rois, 7) * samples)


@pytest.mark.parametrize("reach", [1e12, 1e19, 1e30, 1e38])
def test_boxes_too_large_to_resolve_give_almost_nothing(roi_align, reach):
    rois = floats([[0, -reach, -reach, reach, reach], [0, -reach, 0, 3, 4], [0, 0, 0, 4, reach]])
    for result in with_gradients(lambda maps: roi_align(maps, rois, 2), torch.ones(1, 8, 5, 5)):
        assert_near(result, torch.zeros_like(result))


@every_loop
@pytest.mark.parametrize("box", [[6, 1, 2, 5], [1, 6, 5, 2], [6, 6, 1, 1]])
def test_an_inverted_aligned_box_has_no_adaptive_samples(roi_align, channels, layout, box):
    maps = inputs.features(1, channels, 8, 8, layout=layout)
    for result in with_gradients(
        lambda maps, boxes: roi_align(maps, [boxes], 2, aligned=True), maps, floats([box])
    ):
        assert not result.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("channels", [1, 8])
def test_half_precision_sums_are_made_in_float32(roi_align, dtype, channels):
    ones = torch.ones(1, channels, 100, 100, dtype=dtype)
    assert roi_align(ones, floats([[0, 0, 0, 100, 100]]), 1).eq(1).all()
    pixel = torch.ones(1, channels, 1, 1, dtype=dtype, requires_grad=True)
    roi_align(pixel, floats([[0, 0, 0, 1, 1]] * 48), 8).sum().backward()
    assert pixel.grad.eq(48 * 64).all()


@every_loop
def test_nan_at_the_origin_reaches_only_the_bins_that_touch_it(roi_align, channels, layout):
    maps = inputs.features(1, channels, 8, 8, layout=layout)
    maps[:, :, 0, 0] = math.nan
    output = roi_align(maps, floats([[0, -6, -6, 10, 10], [0, 20, 20, 30, 30]]), 4, 1.0, 2)
    expected = torch.zeros(2, channels, 4, 4, dtype=torch.bool)
    expected[0, :, 1, 1] = True
    assert_identical(output.isnan(), expected)


@every_loop
@pytest.mark.parametrize("sampling_ratio", [-1, 1, 2])
def test_pixels_of_weight_zero_are_not_read(roi_align, channels, layout, sampling_ratio):
    maps = inputs.features(1, channels, 20, 40, layout=layout)
    for offset, value in enumerate(inputs.NON_FINITE):
        maps[:, :, 2 + offset :: 7, 3 * offset :: 11] = value
    rois = torch.cat([inputs.rois(5, maps), inputs.rois(5, maps).round()])
    rois[-1] = floats([0, 0, 0, 3, 3])  # every sample falls exactly on a pixel
    check(roi_align, maps, rois, 3, 1.0, sampling_ratio, True)


@every_loop
def test_a_non_finite_gradient_reaches_only_its_bins_pixels(roi_align, channels, layout):
    maps = inputs.features(1, channels, 20, 40, layout=layout).requires_grad_()
    args = floats([[0, 2, 1, 38, 19], [0, 4.2, 3.3, 9.1, 8.6]]), 3, 1.0, 2, True
    upstream = inputs.normal(2, channels, 3, 3)
    upstream[0, :, 1, 1], upstream[1, 0, 0, 2] = math.inf, math.nan
    (expected,) = torch.autograd.grad(reference.roi_align(maps, *args), maps, upstream.double())
    assert_near(torch.autograd.grad(roi_align(maps, *args), maps, upstream)[0], expected)


@every_loop
@both_alignments
@pytest.mark.parametrize("sampling_ratio", [-1, 2])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_box_gradients(roi_align, channels, layout, aligned, sampling_ratio, dtype):
    maps = inputs.features(2, channels, 12, 17, dtype=dtype, layout=layout)
    rois = inputs.rois(6, maps, 0.5, dtype=reference.arithmetic_type(maps))
    rois[0, 1:] = floats([7.3, 5.1, 8.2, 5.9])  # smaller than a pixel
    args = (3, 2), 0.5, sampling_ratio, aligned
    assert_same_function(
        lambda *both: roi_align(*both, *args),
        lambda *both: reference.roi_align_by_sampling(*both, *args),
        maps,
        rois,
    )


@pytest.mark.parametrize(("channels", "output_size"), [(65, 2), (257, 1), (2, (17, 18))])
def test_box_gradients_sum_over_every_channel_and_bin(roi_align, channels, output_size):
    maps = inputs.features(1, channels, 30, 40, dtype=torch.float64)
    assert_same_function(
        lambda rois: roi_align(maps, rois, output_size),
        lambda rois: reference.roi_align_by_sampling(maps, rois, output_size),
        inputs.rois(3, maps, dtype=torch.float64),
    )


@pytest.mark.parametrize("sampling_ratio", [-1, 3, 150])
def test_box_gradients_of_long_bins(roi_align, sampling_ratio):
    maps = inputs.features(1, 5, 4, 700, dtype=torch.float64)
    assert_same_function(
        lambda *both: roi_align(*both, (1, 2), 1.0, sampling_ratio),
        lambda *both: reference.roi_align_by_sampling(*both, (1, 2), 1.0, sampling_ratio),
        maps,
        floats([[0, 20.3, 0.4, 680.1, 3.1]]).double(),
    )


@pytest.mark.parametrize(("channels", "layout"), [(1, "nchw"), (19, "nchw"), (513, "nhwc")])
def test_a_boxs_gradient_does_not_depend_on_the_other_boxes(roi_align, channels, layout):
    """Many boxes make the CPU copy a wide channels-last map that it reads in place for one."""
    maps = inputs.features(1, channels, 6, 7, layout=layout)
    rois = inputs.rois(24, maps)
    upstream = inputs.normal(24, channels, 3, 2, seed=5)

    def first_gradient(count):
        some = rois[:count].clone().requires_grad_()
        return torch.autograd.grad(roi_align(maps, some, (3, 2)), some, upstream[:count])[0][0]

    assert_identical(first_gradient(24), first_gradient(1))


def test_moving_a_box_along_a_ramp(roi_align):
    ramp = (3 * torch.arange(10.0) + 50 * torch.arange(10.0)[:, None]).view(1, 1, 10, 10)
    boxes = floats([[4.2, 5.4, 11.3, 13.1]]).requires_grad_()
    roi_align(ramp, [boxes], 1, 0.5).backward()
    assert_near(boxes.grad, [[0.75, 12.5, 0.75, 12.5]])


def test_a_size_of_exactly_one_splits_the_gradient_as_maximum_does(roi_align):
    ramp = torch.arange(8.0).repeat(1, 1, 8, 1)
    boxes = floats([[2.25, 2, 3.25, 5]]).requires_grad_()
    roi_align(ramp, [boxes], 1).backward()
    assert_near(boxes.grad, [[0.75, 0, 0.25, 0]])


def test_a_non_finite_box_leaves_the_other_box_gradients_alone(roi_align):
    maps, boxes = inputs.features(1, 3, 8, 8), inputs.boxes(3, 8, 8)
    broken = boxes.clone()
    broken[1, 2] = math.nan
    gradients = [
        with_gradients(lambda boxes: roi_align(maps, [boxes], 2), version)[1][::2]
        for version in (boxes, broken)
    ]
    assert_identical(*gradients)
