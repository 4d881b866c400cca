"""`box_iou`: values to the last bit, formats, broadcasting and gradients."""

import math
from functools import partial

import inputs
import pytest
import reference
import torch
import torchvision
from op_checks import (
    assert_identical,
    assert_near,
    assert_same_function,
    floats,
    on,
    with_gradients,
)

import torchroi

FORMATS = ["xyxy", "xywh", "cxcywh"]
SQUARE = floats([[0, 0, 10, 10]])


@pytest.fixture
def box_iou(device):
    return on(device, torchroi.box_iou)


def in_format(count, fmt, seed, dtype=torch.float32):
    return torchvision.ops.box_convert(inputs.boxes(count, seed=seed, dtype=dtype), "xyxy", fmt)


def test_areas_have_no_plus_one(box_iou):
    squares = floats([[0, 0, side, side] for side in (1, 2, 2, 3, 4)])
    assert box_iou(squares[4:], squares).tolist() == [[0.0625, 0.25, 0.25, 0.5625, 1]]


@pytest.mark.parametrize(
    ("fmt", "boxes"),
    [
        ("xyxy", [[2, 2, 6, 6], [4, 2, 10, 6]]),
        ("xywh", [[2, 2, 4, 4], [4, 2, 6, 4]]),
        ("cxcywh", [[4, 4, 4, 4], [7, 4, 6, 4]]),
    ],
)
def test_formats_describe_the_same_boxes(box_iou, fmt, boxes):
    assert box_iou(floats(boxes), floats(boxes), fmt).tolist() == [[1, 0.25], [0.25, 1]]


def test_integer_centres_and_odd_sides_are_not_rounded(box_iou):
    boxes = torch.tensor([[0, 0, 1, 1], [0, 0, 2, 2]])
    assert box_iou(boxes[:1], boxes[1:], "cxcywh").item() == 0.25


@pytest.mark.parametrize("flat", [[5, 5, 5, 5], [8, 2, 2, 8], [8, 8, 2, 2], [10, 0, 0, 10]])
def test_points_and_inverted_boxes_give_zero_with_zero_gradient(box_iou, flat):
    both = torch.cat([floats([flat]), SQUARE])
    for result in with_gradients(box_iou, floats([flat]), both):
        assert not result.any()
    assert not box_iou(both, floats([flat])).signbit().any()


@pytest.mark.parametrize("column", range(4))
def test_a_nan_coordinate_gives_nan_for_that_box_alone(box_iou, column):
    boxes = floats([[0, 0, 10, 10], [0, 0, 10, 10], [50, 50, 60, 60]])
    boxes[0, column] = math.nan
    expected = floats([[math.nan] * 3, [math.nan, 1, 0], [math.nan, 0, 1]])
    assert_identical(box_iou(boxes, boxes), expected)


def test_an_endless_box_has_iou_zero_with_a_finite_one(box_iou):
    assert box_iou(floats([[0, 0, math.inf, 10]]), SQUARE).item() == 0


@pytest.mark.parametrize(
    ("dtype", "first", "second", "iou"),
    [
        (torch.int32, [0, 0, 50000, 50000], [0, 0, 50000, 25000], 0.5),
        (torch.uint8, [0, 0, 10, 10], [20, 20, 30, 30], 0),
        (torch.int8, [-100, -100, 100, 100], [-100, -100, 100, 0], 0.5),
        (torch.int64, [0, 0, 2**40, 2**40], [0, 0, 2**40, 2**38], 0.25),
        (torch.float16, [0, 0, 60000, 60000], [0, 0, 60000, 30000], 0.5),
    ],
)
def test_narrow_dtypes_do_not_overflow(box_iou, dtype, first, second, iou):
    torch.testing.assert_close(
        box_iou(floats([first], dtype), floats([second], dtype)),
        floats([[iou]]),
        rtol=2**-22,
        atol=0,
    )


@pytest.mark.parametrize(
    ("dtype", "offset"), [(torch.int32, 2**26), (torch.int64, 2**26), (torch.int64, -(2**50))]
)
def test_far_integer_boxes_keep_their_size(box_iou, dtype, offset):
    boxes = torch.tensor([[0, 0, 3, 3], [1, 0, 4, 3]], dtype=dtype) + offset
    assert_identical(box_iou(boxes, boxes), floats([[1, 0.5], [0.5, 1]]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_box_with_itself_is_exactly_one(box_iou, dtype):
    boxes = inputs.proposals(60, dtype=dtype)
    assert_identical(box_iou(boxes, boxes).diagonal(), torch.ones(60))


SHAPES = [(1, 1), (1, 17), (17, 1), (3, 7), (8, 16), (33, 31), (2, 255), (257, 3), (5, 1025)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("rows", "columns"), [*SHAPES, (1024, 9), (65, 256), (3, 2049)])
def test_every_shape(box_iou, dtype, rows, columns):
    boxes1, boxes2 = inputs.boxes(rows, dtype=dtype), inputs.boxes(columns, seed=1, dtype=dtype)
    assert_identical(box_iou(boxes1, boxes2), reference.pairwise_iou(boxes1, boxes2))
    assert_same_function(box_iou, reference.pairwise_iou, boxes1, boxes2)


@pytest.mark.parametrize("name", ["nested", "thin", "mixed", "whole", "coarse", "denormal"])
def test_awkward_sizes_are_right_to_the_last_bit(box_iou, name):
    boxes = inputs.arranged(name, 90)
    assert_identical(box_iou(boxes, boxes), reference.pairwise_iou(boxes, boxes))


@pytest.fixture(scope="module")
def on_the_cpu():
    """Set up before the `device` fixture, so outside the emulator."""
    cases = {fmt: (in_format(20, fmt, 0), in_format(37, fmt, 1)) for fmt in FORMATS}
    return {fmt: (boxes, torchroi.box_iou(*boxes, fmt)) for fmt, boxes in cases.items()}


@pytest.mark.parametrize("fmt", FORMATS)
def test_every_device_and_lane_gives_the_same_bits(on_the_cpu, box_iou, fmt):
    (boxes1, boxes2), expected = on_the_cpu[fmt]
    assert_identical(box_iou(boxes1, boxes2, fmt), expected)
    assert_identical(box_iou(boxes2, boxes1, fmt), expected.T)
    assert_identical(box_iou(boxes1, boxes2[5:6], fmt), expected[:, 5:6])


@pytest.mark.parametrize(
    ("lead1", "lead2"),
    [((3,), (3,)), ((3,), ()), ((), (2, 2)), ((2, 1), (1, 3)), ((1,), (2, 1, 2)), ((0,), (1,))],
)
def test_leading_dimensions_broadcast(box_iou, lead1, lead2):
    boxes1 = inputs.boxes(math.prod(lead1) * 5).view(*lead1, 5, 4)
    boxes2 = inputs.boxes(math.prod(lead2) * 18, seed=1).view(*lead2, 18, 4)
    assert_same_function(box_iou, reference.pairwise_iou, boxes1, boxes2)


@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_agrees_with_torchvision(box_iou, fmt, dtype):
    assert_same_function(
        partial(box_iou, fmt=fmt),
        partial(torchvision.ops.box_iou, fmt=fmt),
        in_format(19, fmt, 0, dtype),
        in_format(40, fmt, 1, dtype),
    )


def test_tied_coordinates_split_the_gradient_equally(box_iou):
    first, second = SQUARE.clone().requires_grad_(), floats([[0, 0, 10, 5]]).requires_grad_()
    box_iou(first, second).backward()
    assert_near(first.grad, [[0.0125, -0.025, -0.0125, -0.05]])
    assert_near(second.grad, [[-0.0125, -0.025, 0.0125, 0.1]])


def test_shared_edges_split_the_gradient_and_touching_ones_carry_none(box_iou):
    boxes1, boxes2 = inputs.grid_boxes(20, 5), inputs.grid_boxes(35, 5, seed=1)
    assert_same_function(box_iou, reference.pairwise_iou, boxes1, boxes2)


def test_each_argument_alone_can_require_a_gradient(box_iou):
    fixed, moving = inputs.boxes(9).long(), inputs.boxes(21, seed=1)
    assert_same_function(partial(box_iou, fixed), partial(reference.pairwise_iou, fixed), moving)
    assert_same_function(
        partial(box_iou, boxes2=fixed), partial(reference.pairwise_iou, boxes2=fixed), moving
    )
