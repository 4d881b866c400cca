"""`crop_masks` is adaptive RoIAlign, read straight from the masks."""

import math

import inputs
import pytest
import reference
import torch
from op_checks import (
    assert_identical,
    assert_index_refused,
    assert_near,
    assert_same_function,
    floats,
    moved,
    on,
    with_gradients,
)
from torchvision.models.detection.roi_heads import project_masks_on_boxes

import torchroi


@pytest.fixture
def crop(device):
    return on(device, torchroi.crop_masks)


def targets(count=6, height=30, width=45, dtype=torch.float32):
    boxes = inputs.boxes(count, height, width, dtype=dtype)
    return inputs.blobs(3, height, width), boxes, inputs.integers(3, count)


def test_a_worked_example(crop):
    masks = torch.zeros(2, 4, 4, dtype=torch.bool)
    masks[1, :2, :3] = True
    output = crop(masks, floats([[0, 0, 4, 4]] * 2), torch.tensor([1, 0]), 2)
    assert_identical(output, floats([[[1, 0.5], [0, 0]], [[0, 0], [0, 0]]]))


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.uint8, *inputs.FEATURE_DTYPES])
@pytest.mark.parametrize("box_dtype", [torch.float16, torch.float32, torch.float64, torch.int64])
def test_every_dtype(crop, aligned, mask_dtype, box_dtype):
    masks, boxes, indices = targets(dtype=box_dtype)
    args = masks.to(mask_dtype), boxes, indices, (5, 4), aligned
    output = crop(*args)
    assert output.dtype == reference.arithmetic_type(boxes)
    assert_near(output, reference.crop_masks(*args))


def test_uint8_masks_keep_their_values(crop):
    masks, *rest = targets()
    shades = inputs.integers(256, *masks.shape).to(torch.uint8)
    assert_near(crop(shades, *rest, 4), reference.crop_masks(shades, *rest, 4))


@pytest.mark.parametrize("striding", [None, "stepped", "permuted"])
@pytest.mark.parametrize("box_dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("sides", [(6, 9), (90, 130)])
def test_any_byte_but_zero_is_true(device, striding, box_dtype, sides):
    """PIL's mode "1" stores True as 0xFF."""
    masks, boxes, indices = moved(targets(6, *sides, dtype=box_dtype), device)
    raw = masks * floats([0xFF, 0x80, 2], torch.uint8).view(3, 1, 1).to(device)
    odd = (inputs.STRIDINGS[striding](raw) if striding else raw).view(torch.bool)

    def cropped(masks):
        return with_gradients(lambda boxes: torchroi.crop_masks(masks, boxes, indices, 5), boxes)

    assert_identical(cropped(odd), cropped(masks))


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.uint8, torch.float16, torch.float32])
@pytest.mark.parametrize("box_dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("side", "output_size"), [(40, 7), (150, 5), (700, (1, 2))])
def test_rounding_never_lifts_ones_above_one(
    crop, aligned, mask_dtype, box_dtype, side, output_size
):
    """`binary_cross_entropy` refuses a target above 1."""
    masks = torch.ones(1, side, side, dtype=mask_dtype)
    boxes = inputs.boxes(12, side, side, dtype=box_dtype).clamp(0, side)
    output = crop(masks, boxes, torch.zeros(12, dtype=torch.int64), output_size, aligned)
    assert output.max() == 1
    assert output.min() > 0.9999


@pytest.mark.parametrize("value", [1.001, 2.0, -3.0])
def test_values_past_rounding_are_not_capped(crop, value):
    boxes = floats([[1, 2, 6.5, 7], [3, 4, 77.7, 66.6]])
    output = crop(torch.full((1, 80, 80), value), boxes, torch.tensor([0, 0]), 5)
    assert_near(output, torch.full((2, 5, 5), value))


@pytest.mark.parametrize("sides", [(1, 1), (3, 15), (17, 16), (9, 65), (130, 300)])
@pytest.mark.parametrize("output_size", [1, (3, 17), 28])
def test_every_size(crop, sides, output_size):
    args = *targets(4, *sides), output_size
    assert_near(crop(*args), reference.crop_masks(*args))


@pytest.mark.parametrize("dtype", inputs.INTEGER_DTYPES)
def test_indices_of_any_integer_dtype(crop, dtype):
    masks, boxes, indices = targets()
    assert_identical(crop(masks, boxes, indices.to(dtype), 3), crop(masks, boxes, indices, 3))


def test_indices_are_not_rounded_to_the_boxes_dtype(crop):
    masks = torch.zeros(258, 1, 1, dtype=torch.bool)
    masks[-1] = True
    boxes = floats([[0, 0, 1, 1]] * 2, torch.bfloat16)
    assert crop(masks, boxes, torch.tensor([256, 257]), 1).flatten().tolist() == [0, 1]


def test_awkward_boxes(crop):
    boxes = floats(
        [
            [-50, -50, -9, -9],
            [-20, -20, 90, 90],
            [9, 9, 9, 9],
            [20, 5, 10, 25],
            [0, 0, 1e12, 1e12],
            [0, math.nan, 9, 9],
            [0, 0, math.inf, 9],
        ]
    )
    args = inputs.blobs(1, 30, 45), boxes, torch.zeros(7, dtype=torch.int64), 3
    assert_near(crop(*args), reference.crop_masks(*args))


def test_unaligned_agrees_with_torchvision(crop):
    args = *targets(10), 14
    assert_near(crop(*args, aligned=False), project_masks_on_boxes(*args))


@pytest.mark.parametrize("index", [-1, 3, 2**32, 0.5])
def test_a_bad_mask_index_is_an_error(device, tmp_path, index):
    masks, boxes, _ = targets(2)
    indices = torch.tensor([0, index])
    assert_index_refused(device, tmp_path, "crop_masks", "mask_indices", masks, boxes, indices, 2)


@pytest.mark.parametrize("mask_dtype", inputs.FEATURE_DTYPES)
@pytest.mark.parametrize("box_dtype", [torch.float32, torch.float64])
def test_gradients_of_float_masks_and_boxes(crop, mask_dtype, box_dtype):
    _, boxes, indices = targets(dtype=box_dtype)
    assert_same_function(
        lambda *both: crop(*both, indices, 3),
        lambda *both: reference.crop_masks(*both, indices, 3, pool=reference.roi_align_by_sampling),
        inputs.uniform(3, 30, 45, dtype=mask_dtype),
        boxes,
        arithmetic=box_dtype if mask_dtype == torch.float64 else torch.float32,
    )


def test_box_gradients_under_bool_masks(crop):
    masks, boxes, indices = targets()
    by_sampling = reference.roi_align_by_sampling
    assert_same_function(
        lambda boxes: crop(masks, boxes, indices, 3),
        lambda boxes: reference.crop_masks(masks, boxes, indices, 3, pool=by_sampling),
        boxes,
    )
