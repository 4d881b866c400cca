"""Values that a narrow dtype, a stray NaN or the thread count could spoil."""

import math

import inputs
import pytest
import torch
from op_checks import assert_identical, floats, on, refusal

import torchroi

FAR = 2**26  # float32 holds only every eighth integer here
wide_integers = pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.uint32])


def far_boxes(dtype):
    return (torch.tensor([[0, 0, 3, 3], [0, 0, 3, 3], [0, 0, 3, 1]]) + FAR).to(dtype)


@wide_integers
def test_far_integer_boxes_keep_their_ious(device, dtype):
    boxes, expected = far_boxes(dtype), floats([1, 1, 1 / 3])
    assert_identical(on(device, torchroi.box_iou)(boxes[:1], boxes), expected[None])
    assert_identical(on(device, torchroi.paired_box_iou)(boxes[0], boxes, "giou"), expected)
    matches, ious = on(device, torchroi.match_boxes)(boxes[:1], boxes, 0.5, 0.2)
    assert_identical((matches, ious), (torch.tensor([0, 0, -2]), expected))


@wide_integers
def test_far_integer_boxes_suppress_each_other(device, dtype):
    boxes, scores = far_boxes(dtype), floats([0.9, 0.8, 0.6]).requires_grad_()
    assert on(device, torchroi.nms)(boxes, scores, 0.5).tolist() == [0, 2]
    keep, decayed = on(device, torchroi.soft_nms)(boxes, scores)
    assert keep.tolist() == [0, 2]
    torch.testing.assert_close(decayed, floats([0.9, 0.4]))
    torch.testing.assert_close(torch.autograd.grad(decayed.sum(), scores)[0], floats([1, 0, 2 / 3]))


@pytest.mark.parametrize("height", range(1, 10))
def test_integer_boxes_compare_the_iou_that_box_iou_returns(device, height):
    boxes, scores = torch.tensor([[0, 0, 10, 10], [0, 0, 10, height]]), floats([2, 1])
    iou = floats(height / 10)
    for threshold, above in [(height / 10, False), (iou.nextafter(floats(0)).item(), True)]:
        assert len(on(device, torchroi.nms)(boxes, scores, threshold)) == 2 - above
        assert (on(device, torchroi.soft_nms)(boxes, scores, threshold)[1][1] < 1) == above
    for threshold, label in [(height / 10, 0), (iou.nextafter(floats(1)).item(), -2)]:
        assert on(device, torchroi.match_boxes)(boxes[:1], boxes[1:], threshold, 0)[0] == label


@pytest.mark.parametrize(
    ("dtype", "most"),
    [(torch.bfloat16, 256), (torch.float16, 2048), (torch.uint8, 256), (torch.int8, 128)],
)
def test_indices_need_a_dtype_that_holds_them_all(device, dtype, most):
    maps = torch.arange(most + 1.0).view(-1, 1, 1, 1)
    rois = torch.tensor([[most - 1, 0, 0, 0, 0]]).to(dtype)
    for op in ("roi_align", "roi_pool"):
        pool = on(device, getattr(torchroi, op))
        assert pool(maps[:most], rois, 1).item() == most - 1
        with refusal(op, "boxes", most + 1, "float32"):
            pool(maps, rois, 1)
    with refusal("crop_masks", "mask_indices", most + 1):
        on(device, torchroi.crop_masks)(maps[:, 0], rois[:, 1:], rois[:, 0], 1)


def test_a_list_of_narrow_boxes_reaches_every_image(device):
    maps = torch.arange(302.0).view(-1, 1, 1, 1)
    boxes = [torch.zeros(1, 4, dtype=torch.bfloat16)] * 302
    assert_identical(on(device, torchroi.roi_pool)(maps, boxes, 1), maps)


def test_any_nonzero_byte_is_true(device):
    """PIL's mode "1" gives such tensors."""
    raw = (inputs.integers(2, 5, 70) * (1 + inputs.integers(255, 5, 70, seed=1))).byte().to(device)
    boxes = inputs.boxes(70).to(device)

    def results(flags):
        return (
            torchroi.batched_nms(boxes, flags[0], flags[1], 0.3, 0.5),
            torchroi.soft_nms(boxes, flags[0], idxs=flags[1]),
            torchroi.box_iou(flags[:4].T, flags[1:].T),
            torchroi.crop_masks(boxes.view(2, 10, 14), boxes / 10, flags[0], 2),
        )

    assert_identical(results(raw.view(torch.bool)), results(raw != 0))


TWO_PAIRS = floats([[0, 0, 10, 10], [1, 2, 11, 13], [50, 50, 60, 60], [52, 51, 63, 61]])


def soft_scores(device, boxes, groups=None):
    return on(device, torchroi.soft_nms)(boxes, floats([0.9, 0.8, 0.85, 0.7]), idxs=groups)[1]


def test_a_nan_derivative_reaches_only_the_boxes_of_its_score(device):
    boxes = TWO_PAIRS.clone().requires_grad_()
    scores = soft_scores(device, boxes)  # of boxes 0, 2, 1 and 3
    (expected,) = torch.autograd.grad(scores, boxes, torch.ones(4), retain_graph=True)
    (gradient,) = torch.autograd.grad(scores, boxes, floats([math.nan, 1, math.nan, 1]))
    assert gradient[:2].isnan().all()
    assert_identical(gradient[2:], expected[2:])

    moves = inputs.normal(4, 4).index_fill(0, torch.tensor(0), math.nan)
    _, changes = torch.func.jvp(lambda boxes: soft_scores(device, boxes), (TWO_PAIRS,), (moves,))
    assert changes.isnan().tolist() == [False, False, True, False]


def test_nan_group_ids_are_one_group(device):
    def gradient(groups):
        boxes = TWO_PAIRS.clone().requires_grad_()
        return torch.autograd.grad(soft_scores(device, boxes, groups).sum(), boxes)[0]

    groups = floats([math.nan, -math.nan, 0.0, -0.0])
    assert_identical(gradient(groups), gradient(torch.tensor([1, 1, 0, 0])))
    assert on(device, torchroi.batched_nms)(TWO_PAIRS, -torch.arange(4), groups, 0.3).tolist() == [
        0,
        2,
    ]


@pytest.mark.parametrize("kind", ["giou", "ciou"])
@pytest.mark.parametrize("one_first", [True, False])
def test_second_derivatives_do_not_depend_on_the_thread_count(kind, one_first):
    def hessian_product(threads):
        torch.set_num_threads(threads)
        boxes = [inputs.boxes(1, seed=1).requires_grad_(), inputs.boxes(70001).requires_grad_()]
        total = torchroi.paired_box_iou(*(boxes if one_first else boxes[::-1]), kind).sum()
        gradients = torch.autograd.grad(total, boxes, create_graph=True)
        return torch.autograd.grad(gradients, boxes, [inputs.normal(*box.shape) for box in boxes])

    threads = torch.get_num_threads()
    try:
        assert_identical(hessian_product(1), hessian_product(3))
    finally:
        torch.set_num_threads(threads)


def test_nms_results_own_no_more_storage_than_they_show(device):
    boxes, scores = inputs.boxes(1).repeat(500, 1).to(device), inputs.scores(500).to(device)
    for result in (torchroi.nms(boxes, scores, 0.5), *torchroi.soft_nms(boxes, scores)):
        assert result.untyped_storage().nbytes() == result.element_size()
