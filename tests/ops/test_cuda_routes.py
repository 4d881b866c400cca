"""Each route of the CUDA kernels, forced both ways, and what must not depend on the routes."""

import contextlib
import itertools
from functools import partial

import inputs
import pytest
import reference
import torch
from emulator import active_library
from op_checks import assert_identical, assert_same_function, on, with_gradients

import torchroi
from benchmarks.forcing import forced, route_names

pytestmark = pytest.mark.parametrize("backend", ["emulated", "cuda"], indirect=True)

FORWARD_POOLING = ("pool_packed_channels", "pool_small_tiles")
BACKWARD_POOLING = ("gather_split_tiles",)
IOU = ("iou_pair_list", "iou_backward_short_tiles")
NMS = ("nms_rank_by_counting", "nms_long_kept_lists")


@contextlib.contextmanager
def taking(routes):
    with contextlib.ExitStack() as stack:
        for name, taken in routes.items():
            stack.enter_context(forced(active_library(), f"cuda_{name}", taken))
        yield


def every_way(names):
    """Gives a test, as `routes`, each combination of taking these routes or not."""
    choices = itertools.product((False, True), repeat=len(names))
    ways = [dict(zip(names, taken, strict=True)) for taken in choices]
    labels = ["+".join(name for name in names if way[name]) or "none" for way in ways]
    return pytest.mark.parametrize("routes", ways, ids=labels)


def test_every_route_is_tested_here(device):
    names = {name for name in route_names(active_library()) if name.startswith("cuda_")}
    assert names == {f"cuda_{name}" for name in FORWARD_POOLING + BACKWARD_POOLING + IOU + NMS}


@every_way(FORWARD_POOLING)
@pytest.mark.parametrize("layout", inputs.LAYOUTS)
@pytest.mark.parametrize("op", ["roi_align", "roi_pool"])
def test_forward_pooling_gives_the_same_bits_on_every_route(device, op, layout, routes):
    maps = inputs.features(2, 70, 12, 20, layout=layout)
    options = {"output_size": (3, 2)}
    rois = inputs.rois(3, maps)
    pool = partial(on(device, getattr(torchroi, op)), boxes=rois, **options)
    with taking(routes):
        assert_same_function(pool, lambda x: getattr(reference, op)(x, rois, **options), maps)
        forced_result = pool(maps)
    assert_identical(forced_result, pool(maps))


@pytest.mark.parametrize("op", ["roi_align", "roi_pool"])
def test_a_tile_whose_bin_rows_take_several_pages_of_taps(device, op):
    maps = inputs.features(1, 4, 600, 6)
    rois = torch.tensor([[0.0, 0, 0, 5, 599]])
    with taking({"pool_small_tiles": False}):
        assert_same_function(
            lambda x: on(device, getattr(torchroi, op))(x, rois, (6, 2)),
            lambda x: getattr(reference, op)(x, rois, (6, 2)),
            maps,
        )


@every_way(BACKWARD_POOLING)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("op", ["roi_align", "roi_pool"])
def test_backward_pooling(device, op, count, dtype, routes):
    maps = inputs.features(2, 5, 10, 40, dtype=dtype)
    rois = inputs.rois(count, maps, dtype=torch.promote_types(dtype, torch.float32))
    # More bin columns than a window has.
    size = (2, 17)
    with taking(routes):
        assert_same_function(
            lambda x: on(device, getattr(torchroi, op))(x, rois, size),
            lambda x: getattr(reference, op)(x.to(rois.dtype), rois, size),
            maps,
        )


@every_way(BACKWARD_POOLING)
def test_backward_pooling_of_several_levels(device, routes):
    maps = [inputs.features(1, 3, side, side, dtype=torch.float64) for side in (40, 20)]
    boxes = inputs.boxes(20, 320, 320, dtype=torch.float64) * 1.5
    rois, scales = inputs.with_image_index(boxes, 1), [1 / 8, 1 / 16]
    with taking(routes):
        assert_same_function(
            lambda *x: on(device, torchroi.multiscale_roi_align)(list(x), rois, (2, 2), scales),
            lambda *x: reference.multiscale_roi_align(list(x), rois, (2, 2), scales),
            *maps,
        )


@pytest.mark.parametrize("layout", inputs.LAYOUTS)
@pytest.mark.parametrize("channels", [40, 64])
def test_a_rois_bits_do_not_depend_on_how_many_others_there_are(device, channels, layout):
    """Few RoIs get small tiles. These RoIs are wide, so that their bin rows take several rounds."""
    maps = inputs.features(1, channels, 16, 120, layout=layout)
    rois = torch.tensor([[0, 1.3, 0.7, 110.2, 14.9], [0, 20.1, 2.2, 45.6, 13.3]])

    def values_and_box_gradients(small_tiles):
        with taking({"pool_small_tiles": small_tiles}):
            return with_gradients(lambda x: on(device, torchroi.roi_align)(maps, x, (7, 7)), rois)

    assert_identical(values_and_box_gradients(True), values_and_box_gradients(False))


@every_way(("iou_pair_list",))
@pytest.mark.parametrize("kind", ["iou", "ciou"])
def test_paired_iou(device, kind, routes):
    boxes = [inputs.boxes(9, seed=seed, dtype=torch.float64) for seed in (0, 1)]
    with taking(routes):
        assert_same_function(
            partial(on(device, torchroi.paired_box_iou), kind=kind),
            partial(reference.paired_iou, kind=kind),
            *boxes,
        )


@every_way(("iou_backward_short_tiles",))
def test_iou_backward(device, routes):
    rows = inputs.boxes(37, dtype=torch.float64)
    columns = inputs.boxes(300, seed=1, dtype=torch.float64)
    # Rows without a width take the formula for tiny boxes.
    rows[::5, 2] = rows[::5, 0]
    with taking(routes):
        assert_same_function(
            on(device, torchroi.generalized_box_iou),
            partial(reference.pairwise_iou, kind="giou"),
            rows,
            columns,
        )


@every_way(NMS)
def test_nms(device, routes):
    """Two chunks, with more boxes kept from the first than a long list holds, and tied scores."""
    count = 1200
    boxes, groups = inputs.proposals(count), inputs.integers(3, count)
    scores = inputs.integers(200, count, seed=1).float()
    expected = reference.nms(boxes, scores, 0.6, idxs=groups)
    assert 300 < len(expected) < count
    with taking(routes):
        assert_identical(on(device, torchroi.batched_nms)(boxes, scores, groups, 0.6), expected)
