"""`match_boxes` equals an argmax and thresholds over the IoU matrix that it never stores."""

import math

import inputs
import pytest
import reference
import torch
import torchvision
from op_checks import assert_identical, assert_same_function, floats, on
from torchvision.models.detection._utils import Matcher

import torchroi

with_and_without_low_quality = pytest.mark.parametrize("low_quality", [False, True])


@pytest.fixture
def match(device):
    return on(device, torchroi.match_boxes)


def strips(*heights, dtype=torch.float32):
    """Boxes whose IoU with `strips(10)` is a tenth of their height."""
    return floats([[0, 0, 10, height] for height in heights], dtype)


def check(match, *args):
    assert_identical(match(*args), reference.match_boxes(*args))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_threshold_belongs_to_the_band_above_it(match, dtype):
    indices, iou = match(strips(10), strips(0, 2, 3, 6, 7, 10, dtype=dtype), 0.7, 0.3)
    assert_identical(indices, torch.tensor([-1, -1, -2, -2, 0, 0]))
    assert_identical(iou, floats([0, 0.2, 0.3, 0.6, 0.7, 1], dtype))


def test_equal_thresholds_leave_no_band_between(match):
    assert match(strips(10), strips(4, 5), 0.5, 0.5)[0].tolist() == [-1, 0]


def test_thresholds_of_zero_match_even_a_distant_box(match):
    assert match(strips(10, 5), strips(5) + 50, 0.0, 0.0)[0].tolist() == [0]


@pytest.mark.parametrize("copies", [2, 17, 300])
def test_the_lowest_index_wins_among_equals(match, copies):
    assert match(strips(1, *[10] * copies), strips(10, 8), 0.5, 0.5)[0].tolist() == [1, 1]


def test_low_quality_promotes_every_box_that_attains_the_best(match):
    boxes = strips(2, 1, 2)
    assert match(strips(10), boxes, 0.7, 0.3)[0].tolist() == [-1, -1, -1]
    assert match(strips(10), boxes, 0.7, 0.3, True)[0].tolist() == [0, -1, 0]


def test_a_promoted_box_keeps_its_own_best_match(match):
    # The second box is the best that ground truth 0 has, but it prefers ground truth 1.
    assert match(strips(1, 10), strips(10, 5), 0.7, 0.3, True)[0].tolist() == [1, 1]


def test_a_ground_truth_that_overlaps_nothing_promotes_nothing(match):
    gt_boxes = torch.cat([strips(10), strips(10) + 100])
    assert match(gt_boxes, strips(9, 4, 1), 0.7, 0.3, True)[0].tolist() == [0, -2, -1]


@with_and_without_low_quality
def test_no_ground_truth_leaves_every_box_unmatched(match, low_quality):
    indices, iou = match(torch.zeros(0, 4), strips(1, 2), 0.0, 0.0, low_quality)
    assert (indices.tolist(), iou.tolist()) == ([-1, -1], [0, 0])


@with_and_without_low_quality
def test_a_nan_coordinate_is_no_overlap(match, low_quality):
    indices, iou = match(strips(math.nan, 10), strips(math.nan, 10), 0.7, 0.3, low_quality)
    assert (indices.tolist(), iou.tolist()) == ([-1, 1], [0, 1])


@with_and_without_low_quality
@pytest.mark.parametrize(
    ("truths", "count"),
    [(1, 1), (1, 17), (3, 15), (33, 32), (255, 7), (257, 33), (1025, 9), (5, 257), (9, 2049)],
)
def test_every_shape(match, low_quality, truths, count):
    for dtype in (torch.float32, torch.float64):
        gt_boxes, boxes = inputs.boxes(truths, dtype=dtype), inputs.boxes(count, seed=1)
        check(match, gt_boxes, boxes, 0.6, 0.3, low_quality)


@pytest.mark.parametrize("name", inputs.ARRANGEMENTS)
def test_every_arrangement(match, name):
    boxes = inputs.arranged(name, 340)
    check(match, boxes[:40], boxes[40:], 0.5, 0.1, True)


def test_ties_far_apart_are_all_promoted(match, backend):
    count = 3000 if backend == "emulated" else 70000
    check(match, inputs.grid_boxes(6) + 0.5, inputs.grid_boxes(count, 6, seed=1), 0.95, 0.3, True)


@with_and_without_low_quality
def test_agrees_with_torchvision(match, low_quality):
    gt_boxes, boxes = inputs.boxes(12), inputs.boxes(500, seed=1)
    matrix = torchvision.ops.box_iou(gt_boxes, boxes)
    expected = Matcher(0.7, 0.3, low_quality)(matrix), matrix.amax(0)
    assert_identical(match(gt_boxes, boxes, 0.7, 0.3, low_quality), expected)


@with_and_without_low_quality
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_far_integer_boxes_match_as_their_float32_matrix_does(match, dtype, low_quality):
    gt_boxes, boxes = inputs.grid_boxes(9, dtype=dtype), inputs.grid_boxes(300, 12, 1, dtype)
    expected = reference.match_boxes(gt_boxes.float(), boxes.float(), 0.7, 0.3, low_quality)
    assert_identical(match(gt_boxes + 2**26, boxes + 2**26, 0.7, 0.3, low_quality), expected)


def test_integer_boxes_ious_are_rounded_before_they_are_compared(match):
    def tall(*heights):
        return torch.tensor([[0, 0, 1, height] for height in heights])

    # IoUs that differ by 1e-9 round to the same float32, and 0.7 rounds down.
    boxes = tall(7 * 10**8 - 1, 7 * 10**8, 3 * 10**8 - 1)
    indices, iou = match(tall(10**9), boxes, 0.7, 0.3)
    assert_identical((indices, iou), (torch.tensor([0, 0, -2]), floats([0.7, 0.7, 0.3])))
    assert match(tall(10**9), boxes, 0.9, 0.8, True)[0].tolist() == [0, 0, -1]
    assert match(boxes, tall(10**9), 0.5, 0.5)[0].tolist() == [0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("truths", "count"), [(0, 5), (4, 0), (7, 300), (40, 9)])
def test_the_iou_is_differentiable_in_every_band(match, dtype, truths, count):
    assert_same_function(
        lambda *both: match(*both, 0.5, 0.2)[1],
        lambda *both: reference.match_boxes(*both, 0.5, 0.2)[1],
        inputs.boxes(truths, dtype=dtype),
        inputs.boxes(count, seed=1, dtype=dtype),
    )


def test_a_nan_box_leaves_the_other_gradients_finite(match):
    gt_boxes = strips(10).requires_grad_()
    match(gt_boxes, strips(math.nan, 5), 0.5, 0.2)[1].sum().backward()
    assert gt_boxes.grad.isfinite().all()
    assert gt_boxes.grad.any()
