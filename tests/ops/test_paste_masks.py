"""`paste_masks` in both conventions, as probabilities and thresholded."""

import math

import inputs
import pytest
import reference
import torch
from op_checks import assert_identical, assert_near, floats, on
from torchvision.models.detection.roi_heads import paste_masks_in_image

import torchroi

both_alignments = pytest.mark.parametrize("aligned", [False, True])


@pytest.fixture
def paste(device):
    return on(device, torchroi.paste_masks)


def check(paste, masks, boxes, image_size, aligned=True):
    """The probabilities are right, and the bool result is their comparison with the threshold."""
    expected = reference.paste_masks(masks, boxes, image_size, aligned)
    probabilities = paste(masks, boxes, image_size, None, aligned)
    assert probabilities.dtype == masks.dtype
    assert_near(probabilities, expected, reference.arithmetic_type(masks))

    pasted, clear = paste(masks, boxes, image_size, 0.4, aligned), (expected - 0.4).abs() > 1e-5
    assert_identical(pasted & clear, (expected >= 0.4) & clear)


def test_a_box_of_the_masks_own_size_copies_it(paste):
    masks = inputs.uniform(1, 2, 4)
    expected = torch.nn.functional.pad(masks, (3, 2, 1, 2))
    assert_identical(paste(masks, floats([[3, 1, 7, 3]]), (5, 9), None), expected)


def test_zero_padding_fades_across_the_boxs_edge(paste):
    output = paste(torch.ones(1, 1, 1), floats([[2, 0, 6, 1]]), (1, 9), None)
    assert output.tolist() == [[[0.125, 0.375, 0.625, 0.875, 0.875, 0.625, 0.375, 0.125, 0]]]


@pytest.mark.parametrize(
    ("threshold", "count"), [(0.625, 4), (0.626, 2), (0.125, 8), (0.0, 8), (-1.0, 8), (1.5, 0)]
)
def test_the_threshold_itself_is_inside(paste, threshold, count):
    assert paste(torch.ones(1, 1, 1), floats([[2, 0, 6, 1]]), (1, 9), threshold).sum() == count


@both_alignments
@pytest.mark.parametrize("threshold", [0.0, -0.7, -math.inf])
def test_logits_are_false_wherever_no_mask_value_reaches(paste, aligned, threshold):
    logits, boxes = inputs.normal(7, 5, 5), inputs.boxes(7, 30, 45)
    boxes[0] = math.nan
    boxes[1] += 100
    values = reference.paste_masks(logits, boxes, (30, 45), aligned)
    weights = reference.paste_masks(torch.ones_like(logits), boxes, (30, 45), aligned)
    expected = (weights > 0) & (values >= threshold)
    assert_identical(paste(logits, boxes, (30, 45), threshold, aligned), expected)


def test_a_mask_value_of_zero_meets_a_threshold_of_zero(paste):
    pasted = paste(torch.zeros(1, 2, 2), floats([[2, 1, 4, 3]]), (4, 6), 0.0)
    assert pasted[0].nonzero().tolist() == [[1, 2], [1, 3], [2, 2], [2, 3]]


def test_the_default_threshold_is_a_half(paste):
    masks = floats([[[0.49, 0.5]]])
    assert paste(masks, floats([[0, 0, 2, 1]]), (1, 2)).tolist() == [[[False, True]]]


@both_alignments
@pytest.mark.parametrize(
    "image_size", [(1, 1), (1, 70), (70, 1), (5, 15), (8, 16), (9, 17), (33, 65), (3, 1030)]
)
def test_every_image_size(paste, aligned, image_size):
    check(paste, inputs.uniform(5, 7, 7), inputs.boxes(5, *image_size), image_size, aligned)


@pytest.mark.parametrize("sides", [(1, 1), (1, 9), (9, 2), (28, 28), (33, 17)])
def test_every_mask_size(paste, sides):
    check(paste, inputs.uniform(4, *sides), inputs.boxes(4, 25, 37), (25, 37))


@both_alignments
def test_masks_larger_than_the_image(paste, aligned):
    masks = inputs.uniform(3, 130, 130, dtype=torch.float64)
    check(paste, masks, inputs.boxes(3, 25, 37, dtype=torch.float64), (25, 37), aligned)


@both_alignments
@pytest.mark.parametrize("mask_dtype", inputs.FEATURE_DTYPES)
@pytest.mark.parametrize("box_dtype", [torch.float16, torch.float64, torch.int32])
def test_every_dtype(paste, aligned, mask_dtype, box_dtype):
    masks, boxes = inputs.uniform(4, 6, 6, dtype=mask_dtype), inputs.boxes(4, 20, 35, 0, box_dtype)
    check(paste, masks, boxes, (20, 35), aligned)


@both_alignments
def test_boxes_partly_or_wholly_off_the_image(paste, aligned):
    edges = [(-40, -20), (-9, -0.3), (-5.5, 4.2), (-30, 50), (3.1, 3.7), (8.4, 19), (13, 30)]
    boxes = floats([[x[0], y[0], x[1], y[1]] for x in edges for y in edges])
    check(paste, inputs.uniform(len(boxes), 4, 4), boxes, (11, 12), aligned)


@both_alignments
@pytest.mark.parametrize("reach", [1e6, 1e12, 1e30])
def test_a_huge_box_shows_the_middle_of_its_mask(paste, aligned, reach):
    masks = inputs.uniform(1, 3, 3)
    output = paste(masks, floats([[-reach, -reach, reach, reach]]), (2, 2), None, aligned)
    assert_near(output, masks[0, 1, 1].expand(1, 2, 2))


@both_alignments
@pytest.mark.parametrize("threshold", [None, 0.5])
def test_a_non_finite_box_pastes_nothing(paste, aligned, threshold):
    boxes = floats([[1, 1, 6, 6]] * 13)
    for k in range(12):
        boxes[k, k % 4] = inputs.NON_FINITE[k // 4]
    output = paste(torch.ones(13, 3, 3), boxes, (8, 8), threshold, aligned)
    assert output.flatten(1).any(1).tolist() == [False] * 12 + [True]


@pytest.mark.parametrize("threshold", [None, 0.5])
def test_an_empty_aligned_box_pastes_nothing(paste, threshold):
    boxes = floats([[3.5, 3.5, 3.5, 3.5], [1, 3.5, 6, 3.5], [6, 1, 1, 6], [6, 6, 1, 1]])
    assert not paste(torch.ones(4, 3, 3), boxes, (8, 8), threshold).any()


@pytest.mark.parametrize("sides", [(4, 4), (28, 28), (3, 9), (9, 3)])
def test_unaligned_agrees_with_torchvision(paste, sides):
    masks, boxes = inputs.uniform(12, *sides), inputs.boxes(12, 40, 50)
    boxes[0] = 7.5  # an empty box still covers a pixel in this convention
    expected = paste_masks_in_image(masks[:, None], boxes, (40, 50))[:, 0]
    assert_near(paste(masks, boxes, (40, 50), None, False), expected)


def test_pasting_undoes_cropping(paste, device):
    ys, xs = torch.meshgrid(torch.arange(60), torch.arange(80), indexing="ij")
    disc, boxes = ((ys - 30) ** 2 + (xs - 45) ** 2 < 400)[None], floats([[22.3, 7.1, 69.4, 53.8]])
    cropped = on(device, torchroi.crop_masks)(disc, boxes, torch.tensor([0]), 28)
    assert (paste(cropped, boxes, (60, 80)) != disc).sum() < 0.01 * disc.sum()


@pytest.mark.parametrize("moving", [0, 1], ids=["masks", "boxes"])
def test_the_derivative_raises(paste, moving):
    args = [inputs.uniform(2, 4, 4), inputs.boxes(2, 9, 9)]
    args[moving].requires_grad_()
    assert not paste(*args, (9, 9)).requires_grad
    probabilities = paste(*args, (9, 9), None)
    with pytest.raises(RuntimeError, match="paste_masks"):
        probabilities.sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize("threshold", [None, 0.5, 0.0])
def test_a_large_output_is_an_ordinary_tensor(device, threshold):
    masks, boxes = inputs.uniform(2, 4, 4).to(device), inputs.boxes(2, 30, 30).to(device)
    expected = torchroi.paste_masks(masks, boxes, (64, 64), threshold)
    size = 12_000, 12_000 // expected.element_size()
    pasted = torchroi.paste_masks(masks, boxes, size, threshold)
    assert torch.equal(pasted[:, :64, :64], expected)
    for background in (pasted[:, 64:], pasted[:, :, 64:]):
        assert not background.any()
    assert torch.equal(pasted.resize_(3, *size)[:2, :64, :64], expected)
