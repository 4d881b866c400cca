"""What RoIPool and RoIAlign have in common: box formats, bad boxes and every loop's boundaries."""

import math
from functools import partial

import inputs
import pytest
import reference
import torch
from op_checks import (
    assert_identical,
    assert_index_refused,
    assert_same_function,
    floats,
    on,
    only_on,
    with_gradients,
)

import torchroi

pytestmark = pytest.mark.parametrize("op", ["roi_pool", "roi_align"])
both_layouts = pytest.mark.parametrize("layout", inputs.LAYOUTS)


def small_and_large(channels):
    """With few channels, the CPU pools small RoIs and large ones by different loops."""
    return [(9, 19), (3, 4), (70, 60)] if channels <= 8 else [(9, 19)]


@pytest.fixture
def pool(device, op):
    return on(device, getattr(torchroi, op))


@pytest.fixture
def check(pool, op):
    """Compares the output and the feature gradient with the reference's."""

    def compare(maps, rois, *args):
        expected = getattr(reference, op)
        assert_same_function(
            lambda maps: pool(maps, rois, *args), lambda maps: expected(maps, rois, *args), maps
        )

    return compare


@both_layouts
@pytest.mark.parametrize("channels", [*range(1, 10), 15, 16, 17, 31, 33, 63, 64, 65, 72, 256, 257])
def test_every_channel_count(check, layout, channels):
    for sides in small_and_large(channels):
        maps = inputs.features(2, channels, *sides, layout=layout)
        check(maps, inputs.rois(5, maps, seed=channels), (3, 4))


@both_layouts
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("channels", [1, 3, 8, 17, 32, 33, 72])
def test_every_dtype(check, layout, dtype, channels):
    for sides in small_and_large(channels):
        maps = inputs.features(2, channels, *sides, dtype=dtype, layout=layout)
        check(maps, inputs.rois(6, maps, 0.3), (3, 2), 0.3)


@both_layouts
@pytest.mark.parametrize(
    "output_size", [1, (1, 9), (9, 1), 7, 8, (5, 13), 14, 16, (17, 3), (3, 17), (2, 130), 33]
)
def test_every_output_size(check, layout, output_size):
    maps = inputs.features(1, 9, 14, 21, layout=layout)
    check(maps, inputs.rois(3, maps), output_size)


@both_layouts
@pytest.mark.parametrize(
    "sides", [(1, 1), (1, 40), (40, 1), (2, 2), (7, 31), (8, 32), (9, 33), (17, 65), (70, 15)]
)
def test_every_map_size(check, layout, sides):
    for channels in (2, 8):
        maps = inputs.features(2, channels, *sides, layout=layout)
        whole = floats([[1, 0, 0, sides[1], sides[0]]])
        check(maps, torch.cat([inputs.rois(4, maps), whole]), (2, 3))


@both_layouts
@pytest.mark.parametrize("count", [1, 7, 8, 9, 17, 256, 257, 1025])
def test_every_roi_count(check, layout, count):
    maps = inputs.features(1, 8, 6, 10, layout=layout)
    check(maps, inputs.rois(count, maps), 2)


@both_layouts
@pytest.mark.parametrize("channels", [1, 6])
@pytest.mark.parametrize(
    ("sides", "output_size"),
    [
        ((3, 700), (2, 2)),
        ((700, 3), (2, 2)),
        ((3, 520), (1, 40)),
        ((254, 255), 1),
        ((270, 300), 1),
        ((100, 120), (9, 2)),
    ],
)
def test_long_bins(check, layout, channels, sides, output_size):
    """Rounding makes ties, so that RoIPool must choose the first of a long bin's maxima."""
    maps = inputs.features(1, channels, *sides, layout=layout).round().clamp(max=2)
    check(maps, floats([[0, 0, 0, sides[1], sides[0]], [0, 1, 1, 2, 2]]), output_size)


@both_layouts
@pytest.mark.parametrize(("channels", "side"), [(80, 4), (80, 250), (75, 250)])
def test_maps_too_large_for_the_cache(check, backend, layout, channels, side):
    only_on(backend, "cpu", "cuda")
    maps = inputs.features(1, channels, 241, 243, layout=layout)
    rois = floats([[0, shift, 1, shift + side, side] for shift in range(0, 40, 5)])
    check(maps, rois, (9, 11))


@both_layouts
@pytest.mark.parametrize("channels", [1, 2, 19])
@pytest.mark.parametrize("output_size", [1, (3, 4)])
def test_a_rois_bits_do_not_depend_on_the_other_rois(pool, layout, channels, output_size):
    """Tiny boxes and large ones suit different routes, and each kind here outnumbers the other."""
    maps = inputs.features(1, channels, 40, 50, layout=layout)
    large = inputs.rois(20, maps)
    tiny = torch.cat([large[:, :3], large[:, 1:3] + 1.3], 1).abs()
    for rois in (torch.cat([tiny[:2], large]), torch.cat([large[:2], tiny])):
        together = pool(maps, rois, output_size)
        assert_identical(together[:2], pool(maps, rois[:2], output_size))
        assert_identical(together[2:], pool(maps, rois[2:], output_size))


def test_small_and_large_rois_share_a_large_output(pool, backend):
    """Its pages are touched ahead of time, and threads then write each kind of RoI separately."""
    only_on(backend, "cpu", "cuda")
    maps = inputs.features(1, 1, 150, 160)
    rois = inputs.rois(5600, maps)
    rois[::3, 3:] = rois[::3, 1:3] + 2
    pieces = [pool(maps, part, 14) for part in rois.split(700)]
    assert_identical(pool(maps, rois, 14), torch.cat(pieces))


def test_many_images_some_without_boxes(check):
    maps = inputs.features(19, 8, 5, 6)
    check(maps, inputs.rois(12, maps), 2)


@both_layouts
def test_boxes_on_and_past_every_border(check, layout):
    edges = [(-30, -9), (-4, -1), (-2, 2), (-20, 40), (0, 0), (2.5, 2.75), (5, 8), (7, 30), (6, 1)]
    rois = floats([[0, x[0], y[0], x[1], y[1]] for x in edges for y in edges])
    check(inputs.features(1, 8, 6, 7, layout=layout), rois, (2, 3))


@both_layouts
def test_a_detectors_worth_of_work(check, backend, layout):
    only_on(backend, "cpu", "cuda")
    maps = inputs.features(2, 80, 50, 84, layout=layout)
    check(maps, inputs.with_image_index(inputs.proposals(150), 2), 7, 1 / 16)


@pytest.mark.parametrize(
    ("shape", "layout"),
    [((1, 9, 20, 20000), "nchw"), ((1, 9, 300, 1400), "nchw"), ((1, 9, 20000, 20), "nhwc")],
)
def test_rois_that_span_a_very_large_map(check, backend, shape, layout):
    only_on(backend, "cpu", "cuda")
    maps = inputs.features(*shape, layout=layout)
    whole = floats([[0, 0, 0, shape[3], shape[2]], [0, 3, 2, 9, 11]])
    check(maps, torch.cat([inputs.rois(4, maps), whole]), (3, 5))


def test_a_list_holds_each_images_boxes(pool):
    maps = inputs.features(4, 3, 8, 9)
    rois = torch.cat([floats([[0], [0], [2], [2], [2]]), inputs.boxes(5, 8, 9)], 1)
    expected = with_gradients(partial(pool, boxes=rois, output_size=3), maps)
    for boxes in (inputs.per_image(rois, 4), tuple(inputs.per_image(rois, 3))):
        assert_identical(with_gradients(partial(pool, boxes=boxes, output_size=3), maps), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8])
def test_a_list_may_have_more_images_than_its_dtype_can_count(pool, dtype):
    maps = torch.arange(260.0).view(260, 1, 1, 1)
    boxes = [torch.zeros(int(image > 255), 4, dtype=dtype) for image in range(260)]
    assert pool(maps, boxes, 1).flatten().tolist() == [256, 257, 258, 259]


def test_a_list_may_mix_dtypes(pool):
    maps = inputs.features(2, 3, 8, 9)
    boxes = [torch.tensor([[1, 2, 6, 7]]), floats([[0.7, 1.7, 5.7, 6.7]])]
    assert_identical(pool(maps, boxes, 2), pool(maps, [part.float() for part in boxes], 2))


def test_output_size_is_an_int_or_a_pair(pool):
    maps = inputs.features(1, 2, 8, 9)
    rois = inputs.rois(2, maps)
    for pair in ((3, 3), [3, 3], torch.Size([3, 3])):
        assert_identical(pool(maps, rois, pair), pool(maps, rois, 3))


@pytest.mark.parametrize("index", [-1, 2, 0.5, math.nan])
def test_a_bad_image_index_is_an_error(device, tmp_path, op, index):
    rois = floats([[0, 0, 0, 3, 3], [index, 0, 0, 3, 3]])
    assert_index_refused(device, tmp_path, op, "boxes", torch.ones(2, 1, 4, 4), rois, 2)


@both_layouts
@pytest.mark.parametrize("shape", [(2, 8, 9), (2, 150, 160), (17, 8, 9)])
def test_a_non_finite_box_gives_nan_and_no_gradient(pool, check, layout, shape):
    maps = inputs.features(2, *shape, layout=layout)
    rois = inputs.rois(15, maps)
    for k in range(12):
        rois[k + 1, 1 + k % 4] = inputs.NON_FINITE[k // 4]
    check(maps, rois, 2)

    output = pool(maps.requires_grad_(), rois[1:13], 2)
    assert output.isnan().all()
    output.backward(output.detach())
    assert not maps.grad.any()
