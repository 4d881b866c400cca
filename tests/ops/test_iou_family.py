"""GIoU, DIoU and CIoU, as matrices and pair by pair."""

import math
from functools import partial

import inputs
import pytest
import reference
import torch
import torchvision
from emulator import active_library
from op_checks import (
    assert_identical,
    assert_near,
    assert_same_function,
    floats,
    on,
    only_on,
    with_gradients,
)

import torchroi
from benchmarks.forcing import forced

MATRIX_OPS = {
    "iou": "box_iou",
    "giou": "generalized_box_iou",
    "diou": "distance_box_iou",
    "ciou": "complete_box_iou",
}
every_kind = pytest.mark.parametrize("kind", MATRIX_OPS)
penalised_kinds = pytest.mark.parametrize("kind", ["giou", "diou", "ciou"])
as_torchvision_0_29 = pytest.mark.skipif(
    torch.__version__ < "2.14", reason="clamp has another gradient at its kink in older torch"
)

# Points, lines, inverted boxes and one ordinary box.
DEGENERATE = floats(
    [
        [5, 5, 5, 5],
        [7, 5, 7, 5],
        [0, 0, 0, 0],
        [2, 5, 9, 5],
        [5, 1, 5, 8],
        [8, 2, 3, 6],
        [9, 9, 1, 2],
        [0, 0, 10, 12],
    ]
)


@pytest.fixture
def matrix(device, kind):
    return on(device, getattr(torchroi, MATRIX_OPS[kind]))


@pytest.fixture
def paired(device, kind):
    return partial(on(device, torchroi.paired_box_iou), kind=kind)


def all_pairs(boxes):
    return boxes.repeat_interleave(len(boxes), 0), boxes.repeat(len(boxes), 1)


_ASPECT = 4 / math.pi**2 * (math.atan(1) - math.atan(2)) ** 2


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("iou", 1 / 11),
        ("giou", 1 / 11 - 4 / 15),
        ("diou", 1 / 11 - 5 / 34),
        ("ciou", 1 / 11 - 5 / 34 - _ASPECT**2 / (10 / 11 + _ASPECT)),
    ],
)
def test_a_worked_pair(matrix, paired, expected):
    first, second = floats([0, 0, 2, 2]), floats([1, 1, 5, 3])
    assert_near(matrix(first[None], second[None]), [[expected]])
    assert_near(paired(first, second), expected)


@penalised_kinds
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (17, 3), (9, 33), (257, 2), (3, 1025)])
def test_matrices_agree_with_torchvision(matrix, kind, dtype, rows, columns):
    boxes = inputs.boxes(rows, dtype=dtype), inputs.boxes(columns, seed=1, dtype=dtype)
    assert_same_function(matrix, getattr(torchvision.ops, MATRIX_OPS[kind]), *boxes)


@penalised_kinds
def test_pairs_agree_with_torchvisions_losses(paired, kind):
    loss = getattr(torchvision.ops, MATRIX_OPS[kind] + "_loss")
    boxes = inputs.boxes(50), inputs.boxes(50, seed=1)
    assert_same_function(paired, lambda *both: 1 - loss(*both), *boxes)


@every_kind
@pytest.mark.parametrize("count", [1, 3, 8, 15, 17, 33, 256, 1025])
def test_every_number_of_pairs(paired, kind, count):
    for dtype in (torch.float32, torch.float64):
        boxes = inputs.boxes(count, dtype=dtype), inputs.boxes(count, seed=1, dtype=dtype)
        assert_same_function(paired, partial(reference.paired_iou, kind=kind), *boxes)


@every_kind
@pytest.mark.parametrize(
    ("lead1", "lead2"),
    [((), ()), ((), (19,)), ((19,), (1,)), ((5, 1), (1, 18)), ((2, 1, 3), (4, 1)), ((0, 1), (3,))],
)
def test_pairs_broadcast(paired, kind, lead1, lead2):
    boxes1 = inputs.boxes(math.prod(lead1)).view(*lead1, 4)
    boxes2 = inputs.boxes(math.prod(lead2), seed=1).view(*lead2, 4)
    assert_same_function(paired, partial(reference.paired_iou, kind=kind), boxes1, boxes2)


@penalised_kinds
def test_matrices_broadcast(matrix, kind):
    boxes = inputs.boxes(10).view(2, 1, 5, 4), inputs.boxes(21, seed=1).view(3, 7, 4)
    assert_same_function(matrix, partial(reference.pairwise_iou, kind=kind), *boxes)


@every_kind
def test_pairs_are_the_matrixs_entries(matrix, paired):
    boxes = inputs.boxes(19)
    assert_identical(paired(*all_pairs(boxes)).view(19, 19), matrix(boxes, boxes))


@pytest.mark.parametrize("kind", ["diou", "ciou"])
@pytest.mark.parametrize("eps", [0.0, 0.5])
def test_eps_is_used_as_in_torchvision(matrix, kind, eps):
    theirs = partial(getattr(torchvision.ops, MATRIX_OPS[kind]), eps=eps)
    boxes = inputs.boxes(7, 1, 1), inputs.boxes(18, 1, 1, seed=1)
    assert_same_function(partial(matrix, eps=eps), theirs, *boxes)


@as_torchvision_0_29
@penalised_kinds
def test_ties_have_torchvisions_gradients(matrix, kind):
    boxes = inputs.grid_boxes(12, 4), inputs.grid_boxes(20, 4, seed=1)
    assert_same_function(matrix, getattr(torchvision.ops, MATRIX_OPS[kind]), *boxes)


@every_kind
def test_a_box_with_itself_is_one(paired):
    boxes = inputs.boxes(20)
    value, *gradients = with_gradients(paired, boxes, boxes)
    assert_identical(value, torch.ones(20))
    assert_near(torch.stack(gradients), torch.zeros(2, 20, 4))


@every_kind
def test_a_point_with_itself_is_zero(paired):
    for result in with_gradients(paired, DEGENERATE[0], DEGENERATE[0]):
        assert not result.any()


@every_kind
def test_degenerate_boxes_stay_finite(matrix, paired, kind):
    pairs = all_pairs(DEGENERATE)
    assert all(result.isfinite().all() for result in with_gradients(paired, *pairs))
    assert_same_function(paired, partial(reference.paired_iou, kind=kind), *pairs)
    assert_same_function(matrix, partial(reference.pairwise_iou, kind=kind), DEGENERATE, DEGENERATE)


@as_torchvision_0_29
@penalised_kinds
def test_degenerate_boxes_keep_torchvisions_finite_results(paired, kind):
    def theirs(boxes1, boxes2):
        return getattr(torchvision.ops, MATRIX_OPS[kind])(
            boxes1[:, None], boxes2[:, None]
        ).flatten()

    pairs = all_pairs(DEGENERATE)
    expected = with_gradients(theirs, *pairs)
    for ours, wanted in zip(with_gradients(paired, *pairs), expected, strict=True):
        finite = wanted.view(len(wanted), -1).isfinite().all(1)
        assert finite.sum() > 10
        assert_near(ours[finite], wanted[finite])


@pytest.mark.parametrize("kind", ["diou", "ciou"])
def test_zero_denominators_without_eps(matrix, kind):
    expected = partial(reference.pairwise_iou, kind=kind, eps=0.0)
    assert_same_function(partial(matrix, eps=0.0), expected, DEGENERATE, DEGENERATE)


tiny_sides = pytest.mark.parametrize(
    ("dtype", "side"),
    [
        (torch.float32, 1e-10),
        (torch.float32, 1e-20),
        (torch.float64, 1e-20),
        (torch.float64, 1e-158),
    ],
)


def boxes_of_about(side, count, seed, dtype):
    """Overlapping boxes, whose sides are one to three times `side`."""
    corners = inputs.uniform(count, 4, seed=seed, dtype=torch.float64) + floats([-1, -1, 1, 1])
    return (corners * side).to(dtype)


def assert_rows_near(actual, expected):
    """Areas of 1e-40 are subnormal in float32, and keep five digits."""
    error = (actual.double() - expected).abs().amax(-1)
    assert (error <= 1e-4 * expected.abs().amax(-1)).all()


def without_eps(function, kind):
    return partial(function, eps=0.0) if kind in ("diou", "ciou") else function


@every_kind
@tiny_sides
@pytest.mark.parametrize("shape", [(19, 4), (19, 1, 4)], ids=["matrix", "pairs"])
def test_tiny_boxes_have_the_gradients_of_larger_ones_rescaled(matrix, kind, dtype, side, shape):
    boxes = [boxes_of_about(side, 19, seed, dtype).view(shape) for seed in (0, 1)]
    larger = [tensor.double() / side for tensor in boxes]
    theirs = partial(reference.pairwise_iou, kind=kind, eps=0.0)
    _, *actual = with_gradients(without_eps(matrix, kind), *boxes)
    _, *expected = with_gradients(theirs, *larger, dtype=dtype)
    assert_rows_near(torch.cat(actual), torch.cat(expected) / side)


@every_kind
def test_tiny_boxes_among_ordinary_and_flat_ones_have_the_right_gradients(matrix, paired, kind):
    tiny = boxes_of_about(1e-20, 3, 0, torch.float32)
    boxes = torch.cat([tiny, inputs.boxes(3), floats([[0, 0, 0, 0], [-1, 0, 1, 0]])])
    cases = [
        (matrix, reference.pairwise_iou, (boxes, tiny * 1.3)),
        (matrix, reference.pairwise_iou, (tiny * 1.3, boxes)),
        (matrix, reference.pairwise_iou, (boxes[3:6], tiny)),
        (paired, reference.paired_iou, (boxes, tiny[0].expand(8, 4) * 1.3)),
    ]
    for ours, theirs, pair in cases:
        _, *actual = with_gradients(ours, *pair)
        wide = [tensor.double() for tensor in pair]
        _, *expected = with_gradients(partial(theirs, kind=kind), *wide, dtype=torch.float32)
        for gradient, wanted in zip(actual, expected, strict=True):
            assert_rows_near(gradient.flatten(), wanted.flatten())


@every_kind
@tiny_sides
def test_tiny_boxes_have_the_right_forward_derivative(matrix, kind, dtype, side):
    boxes = boxes_of_about(side, 5, 0, dtype), boxes_of_about(side, 5, 1, dtype)
    tangents = inputs.normal(2, 5, 4, dtype=dtype).unbind()
    _, actual = torch.func.jvp(without_eps(matrix, kind), boxes, tangents)
    _, expected = torch.func.jvp(
        partial(reference.pairwise_iou, kind=kind, eps=0.0),
        tuple(tensor.double() / side for tensor in boxes),
        tuple(tensor.double() for tensor in tangents),
    )
    assert_rows_near(actual, expected / side)


@every_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gradients_are_finite_for_sides_of_every_size(matrix, paired, dtype):
    smallest = math.log10(torch.finfo(dtype).tiny)
    sides = torch.logspace(smallest, 3, 150, dtype=torch.float64)[:, None]
    boxes = boxes_of_about(sides, 150, 0, dtype), boxes_of_about(sides, 150, 1, dtype)
    for function in (matrix, paired):
        assert all(result.isfinite().all() for result in with_gradients(function, *boxes))


@every_kind
def test_pairs_are_right_as_tiles_too(paired, backend, kind):
    only_on(backend, "cpu")
    boxes = inputs.boxes(19), inputs.boxes(19, seed=1)
    expected = paired(*boxes)
    with forced(active_library(), "iou_pairs_in_lanes", False):
        assert_identical(paired(*boxes), expected)
        assert_same_function(paired, partial(reference.paired_iou, kind=kind), *boxes)


@every_kind
def test_a_nan_coordinate_gives_nan(matrix, paired):
    boxes = inputs.boxes(5)
    boxes.diagonal().fill_(math.nan)
    assert paired(boxes, boxes[4]).isnan().tolist() == [True] * 4 + [False]
    assert matrix(boxes[4:], boxes).isnan().tolist() == [[True] * 4 + [False]]


@pytest.mark.parametrize("kind", ["ciou"])
def test_the_aspect_angle_is_accurate_at_every_ratio(paired):
    for dtype in (torch.float32, torch.float64):
        boxes = torch.zeros(400, 4, dtype=dtype)
        boxes[:, 2] = torch.logspace(-6, 6, 200).repeat(2)
        boxes[:, 3] = floats([1, -1]).repeat_interleave(200)
        far_square = floats([-9, -9, -8, -8], dtype)
        assert_near(paired(boxes, far_square), reference.paired_iou(boxes, far_square, "ciou"))
