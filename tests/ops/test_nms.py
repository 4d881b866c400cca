"""`nms` and `batched_nms` return exactly what the greedy definition does."""

import math

import inputs
import pytest
import reference
import torch
import torchvision
from emulator import active_library
from op_checks import assert_identical, floats, on, only_on

import torchroi
from benchmarks.forcing import forced

THRESHOLDS = [0.0, 0.01, 0.3, 0.5, 0.7, 0.99, 1.0]
SQUARE = [0, 0, 10, 10]


def run(device, boxes, scores, iou_threshold, idxs=None, **options):
    if idxs is None:
        return on(device, torchroi.nms)(boxes, scores, iou_threshold, **options)
    return on(device, torchroi.batched_nms)(boxes, scores, idxs, iou_threshold, **options)


def check(device, *args, **options):
    assert_identical(run(device, *args, **options), reference.nms(*args, **options))


def kept(device, boxes, iou_threshold, **options):
    """The survivors of a list of boxes that is already in visiting order."""
    scores = torch.linspace(0.9, 0.1, len(boxes))
    return run(device, floats(boxes), scores, iou_threshold, **options).tolist()


def ranking(device, scores, **options):
    return run(device, inputs.arranged("disjoint", len(scores)), scores, 0.5, **options).tolist()


def test_nested_squares(device):
    boxes = floats([[0, 0, side, side] for side in (1, 2, 2, 3, 4)])
    assert run(device, boxes, floats([0.5, 0.6, 0.7, 0.8, 0.85]), 0.2).tolist() == [4, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_iou_equal_to_the_rounded_threshold_keeps_both(device, dtype):
    boxes, scores = floats([SQUARE, [0, 0, 10, 3]], dtype), floats([0.9, 0.8])
    just_below = floats(0.3, dtype).nextafter(floats(0, dtype)).item()
    assert run(device, boxes, scores, 0.3).tolist() == [0, 1]
    assert run(device, boxes, scores, just_below).tolist() == [0]


def test_the_comparison_is_with_box_ious_own_quotient(device):
    pairs = inputs.proposals(40, per_object=100).view(20, 2, 4)
    for pair in pairs:
        iou = on(device, torchroi.box_iou)(pair, pair)[0, 1]
        assert kept(device, pair.tolist(), iou.item()) == [0, 1]
        assert kept(device, pair.tolist(), iou.nextafter(floats(0)).item()) == [0]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_far_integer_boxes_are_compared_by_box_ious_own_quotient(device, dtype):
    scores = floats([0.9, 0.8])
    pairs = inputs.proposals(40, per_object=100).to(dtype).view(20, 2, 4)
    for pair in [*pairs, torch.tensor([[0, 0, 3, 3]] * 2, dtype=dtype)]:
        iou = reference.pairwise_iou(pair.double(), pair.double())[0, 1].float()
        assert run(device, pair + 2**26, scores, iou.item()).tolist() == [0, 1]
        assert run(device, pair + 2**26, scores, iou.nextafter(floats(0)).item()).tolist() == [0]


def test_a_suppressed_box_suppresses_nothing(device):
    assert kept(device, [SQUARE, [4, 0, 14, 10], [8, 0, 18, 10]], 0.3) == [0, 2]


def test_a_chain_of_suppressions_crosses_every_chunk(device):
    left = torch.arange(2100.0)
    boxes = torch.stack([left, 0 * left, left + 2, 0 * left + 1], 1)
    assert run(device, boxes, -left, 0.3).tolist() == list(range(0, 2100, 2))


def test_touching_boxes_survive_threshold_zero(device):
    assert kept(device, [SQUARE, [10, 0, 20, 10], [9.99, 9.99, 30, 30]], 0.0) == [0, 1]


@pytest.mark.parametrize("threshold", [1.0, 1.5, math.inf])
def test_duplicates_survive_a_threshold_of_one_or_more(device, threshold):
    assert kept(device, [SQUARE, SQUARE], threshold) == [0, 1]


@pytest.mark.parametrize("flat", [[5, 5, 5, 5], [0, 5, 10, 5], [10, 0, 0, 10], [10, 10, 0, 0]])
def test_flat_and_inverted_boxes_are_kept_and_suppress_nothing(device, flat):
    assert kept(device, [flat, flat, SQUARE, flat], 0.0) == [0, 1, 2, 3]


@pytest.mark.parametrize("value", inputs.NON_FINITE)
@pytest.mark.parametrize("idxs", [None, torch.ones(4, dtype=torch.int64)], ids=["one", "grouped"])
def test_a_non_finite_box_is_kept_and_disturbs_nothing(device, value, idxs):
    for column in range(4):
        broken = [*SQUARE[:column], value, *SQUARE[column + 1 :]]
        assert kept(device, [broken, SQUARE, SQUARE, broken], 0.5, idxs=idxs) == [0, 1, 3]


def test_a_nan_score_ranks_last(device):
    boxes = floats([SQUARE, SQUARE])
    assert run(device, boxes, floats([math.nan, -math.inf]), 0.5).tolist() == [1]


@pytest.mark.parametrize("dtype", inputs.FEATURE_DTYPES)
def test_special_scores_rank_by_value_then_index(device, dtype):
    tiny = torch.finfo(dtype).tiny / 4
    scores = [-math.nan, -0.0, 0.0, math.nan, -math.inf, -0.0, math.inf, tiny, -tiny, -1, -math.nan]
    assert ranking(device, floats(scores, dtype)) == [6, 7, 1, 2, 5, 8, 9, 4, 0, 3, 10]


@pytest.mark.parametrize(
    "rising",
    [
        floats([1, 1 + 2**-52, 1 + 2**-51], torch.float64),
        floats([1e-320, 1e-300, 1e300, 1e301], torch.float64),
        torch.tensor([-(2**31), 2**24, 2**24 + 1, 2**31 - 1], dtype=torch.int32),
        torch.tensor([-(2**63), -(2**63) + 1, 0, 2**62, 2**62 + 1, 2**63 - 1]),
        torch.tensor([0, 2**31, 2**32 - 2, 2**32 - 1], dtype=torch.uint32),
        torch.tensor([0, 2**63 - 1, 2**63, 2**64 - 2, 2**64 - 1], dtype=torch.uint64),
        torch.tensor([False, True]),
    ],
    ids=lambda scores: str(scores.dtype),
)
def test_scores_are_ranked_without_losing_precision(device, rising):
    assert ranking(device, rising) == list(reversed(range(len(rising))))


@pytest.mark.parametrize("count", [40, 1100])
@pytest.mark.parametrize("distinct", [1, 5])
def test_equal_scores_go_by_index(device, count, distinct):
    scores = inputs.integers(distinct, count).float()
    check(device, inputs.proposals(count), scores, 0.5)
    check(device, inputs.proposals(count), scores, 0.5, max_output=count // 8)


@pytest.mark.parametrize("dtype", inputs.FEATURE_DTYPES + inputs.INTEGER_DTYPES)
def test_score_threshold_selects_what_torch_does(device, dtype):
    if dtype.is_floating_point:
        values = [0, -0.0, 0.1, 0.3, 0.7, 1, -0.3, 1e-40, 65504, *inputs.NON_FINITE]
    else:
        limits = torch.iinfo(dtype)
        values = [0, 1, 2, limits.min, limits.max, min(2**24 + 1, limits.max)]
    scores = torch.tensor(values, dtype=dtype)
    for threshold in (-math.inf, -1e300, -0.3, 0.0, 1e-45, 0.1, 0.3, 0.7, 1.5, 2.0**24, math.inf):
        expected = (scores > threshold).nonzero()[:, 0].tolist()
        assert sorted(ranking(device, scores, score_threshold=threshold)) == expected, threshold


@pytest.mark.parametrize("max_output", [0, 1, 31, 32, 33, 150, 1200, 2**40])
def test_max_output_keeps_a_prefix(device, max_output):
    boxes, scores = inputs.proposals(1200), inputs.scores(1200)
    check(device, boxes, scores, 0.5, max_output=max_output, score_threshold=0.1)
    check(device, boxes, scores, 0.5, max_output=max_output, idxs=inputs.integers(3, 1200))


def test_max_output_looks_past_a_crowd_of_better_duplicates(device):
    boxes = torch.cat([inputs.arranged("identical", 1500), inputs.arranged("disjoint", 50)])
    scores = inputs.scores(1550) + (torch.arange(1550) < 1500)
    check(device, boxes, scores, 0.5, max_output=10)


def test_groups_do_not_meet_at_negative_coordinates(device):
    assert kept(device, [[-90, -90, 10, 10]] * 2, 0.5, idxs=torch.tensor([0, 1])) == [0, 1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_thousand_groups_equal_a_loop_over_them(device, dtype):
    boxes = inputs.proposals(2406, dtype=dtype, per_object=2000)
    check(device, boxes, inputs.scores(2406), 0.5, idxs=torch.arange(2406) % 1203)


@pytest.mark.parametrize(
    "ids",
    [
        torch.tensor([0, 1000, 10**6, 10**9]),
        torch.tensor([-3, -1, 0, 2]),
        torch.tensor([5, 2**32 + 5, 2**33 + 5, -(2**32) + 5]),
        torch.tensor([-(2**63), 2**63 - 1, 2**63 - 2, 0]),
        torch.tensor([0, 1, 128, 255], dtype=torch.uint8),
        torch.tensor([-(2**31), 2**31 - 1, 2**31 - 2, 0], dtype=torch.int32),
        floats([0.0, -0.0, 2.0, 80.0]),
    ],
    ids=["sparse", "negative", "past-32-bits", "extreme", "uint8", "int32", "float"],
)
def test_group_ids_are_only_compared(device, ids):
    idxs = ids[inputs.integers(4, 200)]
    check(device, inputs.proposals(200, per_object=50), inputs.scores(200), 0.5, idxs=idxs)


@pytest.mark.parametrize(
    "count", [1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 64, 65, 255, 257, 1023, 1024, 1025, 2049]
)
def test_every_count(device, count):
    boxes, scores = inputs.proposals(count, seed=count), inputs.scores(count)
    check(device, boxes, scores, 0.6)
    check(device, boxes.double(), scores.double(), 0.3, idxs=inputs.integers(3, count))


@pytest.mark.parametrize("count", [8192, 8193])
def test_both_sides_of_the_large_sort(device, count):
    boxes = inputs.proposals(count, per_object=400)
    scores = inputs.scores(count).mul(1000).round()
    scores[::50] = math.nan
    check(device, boxes, scores, 0.3)
    check(device, boxes, scores.long(), 0.3, idxs=inputs.integers(5, count) - 2, score_threshold=99)


@pytest.mark.parametrize("name", inputs.ARRANGEMENTS)
def test_every_arrangement_at_every_threshold(device, backend, name):
    count = 300 if backend == "emulated" else 1500
    for seed, threshold in enumerate(THRESHOLDS):
        dtype = torch.float64 if seed == 2 else torch.float32
        check(device, inputs.arranged(name, count, seed, dtype), inputs.scores(count), threshold)


@pytest.mark.parametrize("name", inputs.ARRANGEMENTS)
def test_every_arrangement_at_scale(device, backend, name):
    only_on(backend, "cpu", "cuda")
    threshold = {"nested": 0.9, "disjoint": 0.5, "mixed": 0.03, "thin": 0.02}.get(name, 0.15)
    check(device, inputs.arranged(name, 20000), inputs.scores(20000), threshold)


@pytest.mark.parametrize("taken", [False, True])
@pytest.mark.parametrize("name", inputs.ARRANGEMENTS)
def test_sweeps_alone_and_the_tree_alone_are_right(device, backend, name, taken):
    only_on(backend, "cpu")
    with forced(active_library(), "nms_tree", taken):
        for count, threshold in [(2, 0.0), (17, 0.5), (300, 0.0), (300, 0.7)]:
            boxes, scores = inputs.arranged(name, count), inputs.scores(count)
            check(device, boxes, scores, threshold)
        check(device, boxes.double(), scores, 0.3, idxs=inputs.integers(3, count), max_output=70)


@pytest.mark.parametrize("taken", [False, True])
@pytest.mark.parametrize("route", ["nms_partial_ranking", "radix_sort"])
def test_every_way_of_ranking_is_right(device, backend, route, taken):
    only_on(backend, "cpu")
    with forced(active_library(), route, taken):
        for count, max_output in [(2, 2), (20, 20), (261, 1), (700, 9), (700, 100), (2500, 10)]:
            boxes, scores = inputs.proposals(count, per_object=300), inputs.scores(count)
            idxs = inputs.integers(2, count) * 2**40
            check(device, boxes, scores.mul(50).round(), 0.2, max_output=max_output)
            check(device, boxes, scores.double(), 0.2, idxs=idxs, max_output=max_output)
            check(device, boxes, scores, 0.2, max_output=max_output, score_threshold=0.99)


def test_one_large_group_among_small_ones(device, backend):
    count = 1500 if backend == "emulated" else 5000
    idxs = inputs.integers(200, count).clamp(max=40)
    check(device, inputs.arranged("scattered", count), inputs.scores(count), 0.3, idxs=idxs)


@pytest.mark.parametrize("threshold", [0.25, 0.5, 0.75])
def test_agrees_with_torchvision(device, threshold):
    boxes, scores, idxs = inputs.proposals(300), inputs.scores(300), inputs.integers(4, 300)
    expected = torchvision.ops.nms(boxes, scores, threshold)
    assert_identical(run(device, boxes, scores, threshold), expected)
    expected = torchvision.ops.batched_nms(boxes, scores, idxs, threshold)
    assert_identical(run(device, boxes, scores, threshold, idxs=idxs), expected)


def test_indices_carry_no_gradient_but_the_kept_boxes_do(device):
    boxes = floats([SQUARE, SQUARE]).to(device).requires_grad_()
    keep = torchroi.nms(boxes, floats([0.1, 0.9]).to(device).requires_grad_(), 0.5)
    assert not keep.requires_grad
    boxes[keep].sum().backward()
    assert boxes.grad.tolist() == [[0] * 4, [1] * 4]


def test_batched_nms_takes_a_shapeless_empty_tensor(device):
    nothing = torch.tensor([], device=device)
    keep = torchroi.batched_nms(nothing, nothing, nothing, 0.5)
    assert (keep.shape, keep.dtype) == ((0,), torch.int64)
