"""`padded_nms` is `batched_nms` on each image, in a fixed shape."""

import math

import inputs
import pytest
import reference
import torch
from emulator import active_library
from op_checks import assert_identical, floats, on, only_on

import torchroi
from benchmarks.forcing import forced


def batch(images, count, dtype=torch.float32):
    boxes = [inputs.proposals(count, seed, dtype) for seed in range(images)]
    return torch.stack(boxes), inputs.scores(images, count, dtype=dtype)


def check(device, *args, **options):
    expected = reference.padded_nms(*args, **options)
    assert_identical(on(device, torchroi.padded_nms)(*args, **options), expected)


def test_pads_with_minus_one_and_counts(device):
    square, apart = [0, 0, 10, 10], [20, 20, 30, 30]
    boxes = floats([[square, square, apart], [square, square, square]])
    scores = floats([[0.5, 0.6, 0.7], [0.9, 0.9, 0.1]])
    indices, counts = on(device, torchroi.padded_nms)(boxes, scores, 0.5, 4)
    assert_identical(indices, torch.tensor([[2, 1, -1, -1], [0, -1, -1, -1]]))
    assert_identical(counts, torch.tensor([2, 1]))


@pytest.mark.parametrize(
    ("images", "count"), [(1, 1), (1, 100), (2, 31), (3, 33), (40, 9), (2, 1024), (3, 1025)]
)
@pytest.mark.parametrize("max_output", [0, 1, 33, 1100])
def test_every_shape(device, images, count, max_output):
    check(device, *batch(images, count), 0.5, max_output)


@pytest.mark.parametrize("dtype", inputs.FEATURE_DTYPES)
@pytest.mark.parametrize("max_output", [20, 300])
def test_groups_and_score_threshold(device, dtype, max_output):
    idxs = (inputs.integers(4, 3, 200) - 1) * 2**40
    check(device, *batch(3, 200, dtype), 0.4, max_output, idxs=idxs, score_threshold=0.3)


@pytest.mark.parametrize("route", ["nms_tree", "nms_partial_ranking"])
def test_an_image_is_unaffected_by_the_scratch_memory_of_the_one_before(device, backend, route):
    only_on(backend, "cpu")
    boxes, scores = batch(5, 500)
    scores *= floats([1, 0.32, 0, 0.6, 1])[:, None]
    with forced(active_library(), route, True):
        check(device, boxes, scores, 0.4, 40, score_threshold=0.3)


def test_far_integer_boxes_keep_their_size(device):
    boxes = torch.tensor([[[0, 0, 3, 3], [0, 0, 3, 3], [3, 0, 6, 3]]]) + 2**26
    indices, _ = on(device, torchroi.padded_nms)(boxes, floats([[0.9, 0.8, 0.7]]), 0.5, 3)
    assert indices.tolist() == [[0, 2, -1]]


def test_images_past_the_large_sort(device):
    boxes, scores = batch(2, 8193)
    check(device, boxes, scores.mul(500).round(), 0.3, 60)
    check(device, boxes, scores, 0.3, 60, idxs=inputs.integers(3, 2, 8193), score_threshold=0.9)


def test_ragged_images_are_padded_with_minus_infinity(device):
    boxes, scores = batch(4, 60)
    lengths = [60, 0, 1, 37]
    for image, length in enumerate(lengths):
        scores[image, length:] = -math.inf
    pad = on(device, torchroi.padded_nms)
    indices, counts = pad(boxes, scores, 0.5, 60, score_threshold=-math.inf)
    for image, length in enumerate(lengths):
        keep = on(device, torchroi.nms)(boxes[image, :length], scores[image, :length], 0.5)
        assert counts[image] == len(keep)
        assert indices[image].tolist() == keep.tolist() + [-1] * (60 - len(keep))


def test_identical_images_do_not_suppress_each_other(device):
    boxes, scores = batch(1, 50)
    check(device, boxes.expand(3, -1, -1), scores.expand(3, -1), 0.5, 50)


def test_broken_boxes_and_nan_scores(device):
    boxes, scores = inputs.arranged("broken", 240).view(2, 120, 4), inputs.scores(2, 120)
    scores[:, ::9] = math.nan
    check(device, boxes, scores, 0.1, 120)


@pytest.mark.parametrize(("images", "count"), [(0, 5), (2, 0), (0, 0)])
def test_empty_batches(device, images, count):
    check(device, torch.zeros(images, count, 4), torch.zeros(images, count), 0.5, 3)
