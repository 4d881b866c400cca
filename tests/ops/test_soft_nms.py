"""`soft_nms`: pick order, decayed scores and their gradients."""

import math

import inputs
import pytest
import reference
import torch
from op_checks import assert_identical, assert_near, assert_same_function, floats, on

import torchroi

both_methods = pytest.mark.parametrize("method", ["linear", "gaussian"])

# The second has IoU 0.5 with the first; the third meets neither.
TRIO = floats([[0, 0, 10, 10], [0, 0, 10, 5], [20, 20, 30, 30]])
TRIO_SCORES = floats([1.0, 0.75, 0.5])


@pytest.fixture
def soft_nms(device):
    return on(device, torchroi.soft_nms)


def check(soft_nms, boxes, scores, **options):
    keep, decayed = soft_nms(boxes, scores, **options)
    expected = reference.soft_nms(boxes, scores, prefer=keep.tolist(), **options)
    assert_identical(keep, expected[0])
    assert_near(decayed, expected[1])


@pytest.mark.parametrize(
    ("options", "picks", "decayed"),
    [
        ({}, [0, 2, 1], [1, 0.5, 0.375]),
        ({"iou_threshold": 0.5}, [0, 1, 2], [1, 0.75, 0.5]),
        ({"method": "gaussian"}, [0, 2, 1], [1, 0.5, 0.75 * math.exp(-0.5)]),
        ({"method": "gaussian", "iou_threshold": 0.9}, [0, 2, 1], [1, 0.5, 0.75 * math.exp(-0.5)]),
        ({"method": "gaussian", "sigma": 2.0}, [0, 1, 2], [1, 0.75 * math.exp(-0.125), 0.5]),
        ({"score_threshold": 0.375}, [0, 2], [1, 0.5]),
        ({"score_threshold": 0.5}, [0], [1]),
        ({"score_threshold": 1.0}, [], []),
        ({"max_output": 2}, [0, 2], [1, 0.5]),
        ({"max_output": 0}, [], []),
        ({"idxs": torch.tensor([7, -7, 7])}, [0, 1, 2], [1, 0.75, 0.5]),
    ],
    ids=str,
)
def test_three_boxes(soft_nms, options, picks, decayed):
    keep, scores = soft_nms(TRIO, TRIO_SCORES, **options)
    assert_identical(keep, torch.tensor(picks, dtype=torch.int64))
    assert_near(scores, decayed)


def test_decays_multiply(soft_nms):
    boxes = floats([[0, 0, 10, 5], [0, 5, 10, 10], [0, 0, 10, 10]])
    assert soft_nms(boxes, TRIO_SCORES)[1].tolist() == [1, 0.75, 0.125]


def test_the_iou_threshold_is_rounded_to_the_arithmetic_type(soft_nms):
    boxes = floats([[0, 0, 10, 10], [0, 0, 10, 3]])
    assert soft_nms(boxes, floats([1, 0.5]), 0.3)[1].tolist() == [1, 0.5]


@both_methods
@pytest.mark.parametrize("groups", [1, 3])
def test_equal_scores_go_by_index(soft_nms, method, groups):
    boxes, idxs = inputs.arranged("disjoint", 70), inputs.integers(groups, 70)
    assert soft_nms(boxes, torch.ones(70), method=method, idxs=idxs)[0].tolist() == list(range(70))


def test_a_decayed_score_that_ties_goes_by_index(soft_nms):
    assert soft_nms(TRIO, floats([1, 0.5, 0.25]))[0].tolist() == [0, 1, 2]
    assert soft_nms(TRIO.flip(0), floats([0.25, 0.5, 1]))[0].tolist() == [2, 0, 1]


@both_methods
@pytest.mark.parametrize("count", [1, 2, 7, 9, 16, 17, 31, 33, 130, 257])
def test_every_count(soft_nms, method, count):
    check(soft_nms, inputs.proposals(count, count), inputs.scores(count), method=method)


@both_methods
@pytest.mark.parametrize("count", [1024, 1025, 8193])
def test_early_stop_among_many_boxes(soft_nms, method, count):
    boxes, scores = inputs.proposals(count, per_object=200), inputs.scores(count)
    check(soft_nms, boxes, scores, method=method, max_output=20)
    check(soft_nms, boxes, scores, method=method, max_output=20, idxs=inputs.integers(3, count))


@both_methods
@pytest.mark.parametrize("name", inputs.ARRANGEMENTS)
def test_every_arrangement(soft_nms, backend, method, name):
    count = 60 if backend == "emulated" else 500
    check(soft_nms, inputs.arranged(name, count), inputs.scores(count), method=method)


@both_methods
@pytest.mark.parametrize("max_output", [None, 25])
def test_groups(soft_nms, method, max_output):
    boxes, scores = inputs.proposals(120, dtype=torch.float64), inputs.scores(120)
    idxs = (inputs.integers(5, 120) - 2) * 2**40
    options = {"iou_threshold": 0.1, "sigma": 0.2, "score_threshold": 0.05}
    check(soft_nms, boxes, scores, method=method, idxs=idxs, max_output=max_output, **options)


@both_methods
@pytest.mark.parametrize("groups", [1, 3])
def test_negative_scores_rise_as_they_decay(soft_nms, method, groups):
    boxes, scores = inputs.proposals(50), inputs.scores(50) - 0.7
    idxs = inputs.integers(groups, 50)
    check(soft_nms, boxes, scores, method=method, idxs=idxs, score_threshold=-0.6)


@both_methods
def test_nan_scores_take_no_part_and_nan_boxes_decay_nothing(soft_nms, method):
    boxes = floats([[0, 0, 10, 10], [0, 0, math.nan, 10], [0, 0, 10, 10], [0, math.nan, 10, 10]])
    keep, scores = soft_nms(boxes, floats([math.nan, 1, 0.5, 0.25]), method=method)
    assert (keep.tolist(), scores.tolist()) == ([1, 2, 3], [1, 0.5, 0.25])


@pytest.mark.parametrize(
    ("box_dtype", "score_dtype", "result_dtype"),
    [
        (torch.float16, torch.bfloat16, torch.float32),
        (torch.int64, torch.uint8, torch.float32),
        (torch.float64, torch.float16, torch.float64),
        (torch.float32, torch.float64, torch.float64),
        (torch.float32, torch.int32, torch.float64),
        (torch.float32, torch.int64, torch.float64),
    ],
)
def test_score_dtype(soft_nms, box_dtype, score_dtype, result_dtype):
    _, scores = soft_nms(TRIO.to(box_dtype), (TRIO_SCORES * 8).to(score_dtype))
    assert_identical(scores, floats([8, 4, 3], result_dtype))


def test_float64_scores_are_ranked_without_losing_precision(soft_nms):
    scores = floats([1, 1 + 2**-50], torch.float64)
    assert_identical(soft_nms(TRIO[1:], scores), (torch.tensor([1, 0]), scores.flip(0)))


@both_methods
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("max_output", [None, 9])
def test_gradients_hold_the_pick_order_fixed(soft_nms, method, dtype, max_output):
    boxes, scores = inputs.boxes(70, dtype=dtype), inputs.scores(70, dtype=dtype)
    options = {"method": method, "idxs": inputs.integers(2, 70)}
    keep, _ = soft_nms(boxes, scores, max_output=max_output, **options)
    assert_same_function(
        lambda *both: soft_nms(*both, max_output=max_output, **options)[1],
        lambda *both: reference.soft_nms_scores(*both, keep, **options),
        boxes,
        scores,
    )


def test_gradients_survive_scores_and_decays_of_zero(soft_nms):
    boxes = floats([[0, 0, 10, 10], [0, 0, 10, 10], [1, 2, 9, 11]])
    scores = floats([1, 0.5, 0])
    keep, _ = soft_nms(boxes, scores, score_threshold=-1.0)
    assert_same_function(
        lambda *both: soft_nms(*both, score_threshold=-1.0)[1],
        lambda *both: reference.soft_nms_scores(*both, keep, "linear", torch.zeros(3)),
        boxes,
        scores,
    )
