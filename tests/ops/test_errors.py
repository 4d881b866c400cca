"""Bad input is refused with the op, the argument, what was expected and what arrived."""

import math

import pytest
import torch
from op_calls import (
    MATRIX_OPS,
    NMS_OPS,
    POOLING_OPS,
    TENSORS,
    VARIABLE_LENGTH_OPS,
    arguments,
    changed,
    outputs,
)
from op_checks import moved, refusal

every_tensor = pytest.mark.parametrize(("op", "name"), TENSORS)
SIZED_OUTPUTS = [*POOLING_OPS, "crop_masks"]
ALIGN_OPS = ["roi_align", "multiscale_roi_align"]


def assert_refused(device, op, name, change, *words):
    given = changed(moved(arguments(op), device), name, change)
    with refusal(op, name, *words):
        outputs(op, given)


def case(ops, name, value, *words):
    ops = [ops] if isinstance(ops, str) else ops
    return [pytest.param(op, name, value, words, id=f"{op}-{name}-{words[-1]}") for op in ops]


def zeros(*shape):
    return torch.zeros(shape)


BAD_VALUES = [
    *case(NMS_OPS, "iou_threshold", -0.25, "-0.25"),
    *case(NMS_OPS, "iou_threshold", math.nan, "nan"),
    *case(NMS_OPS, "score_threshold", math.nan, "nan"),
    *case(NMS_OPS, "max_output", -3, "-3"),
    *case(VARIABLE_LENGTH_OPS, "scores", zeros(5), "6", "5"),
    *case(["batched_nms", "soft_nms"], "idxs", zeros(7).long(), "6", "7"),
    *case("padded_nms", "scores", zeros(3, 6), "[3, 6]"),
    *case("padded_nms", "idxs", zeros(2, 5).long(), "[2, 5]"),
    *case("soft_nms", "method", "cubic", "linear", "gaussian", "cubic"),
    *case("soft_nms", "sigma", 0.0, "0"),
    *case("soft_nms", "sigma", -2.0, "-2"),
    *case("soft_nms", "sigma", math.nan, "nan"),
    *case("box_iou", "fmt", "yxyx", "xyxy", "xywh", "cxcywh", "yxyx"),
    *case("box_iou", "fmt", "cxcywhr", "cxcywhr"),
    *case("box_iou", "fmt", "xyxyxyxy", "xyxyxyxy"),
    *case("paired_box_iou", "kind", "siou", "giou", "diou", "ciou", "siou"),
    *case("paired_box_iou", "boxes2", zeros(5, 4), "[6, 4]", "[5, 4]"),
    *case(MATRIX_OPS, "boxes2", zeros(4), "[4]"),
    *case("match_boxes", "high_threshold", math.nan, "nan"),
    *case("match_boxes", "low_threshold", math.nan, "nan"),
    *case("match_boxes", "low_threshold", 0.75, "high_threshold", "0.75"),
    *case(SIZED_OUTPUTS, "output_size", 0, "0"),
    *case(SIZED_OUTPUTS, "output_size", (2, -3), "-3"),
    *case(SIZED_OUTPUTS, "output_size", (2**16 + 1, 1), "65536", "65537"),
    *case(SIZED_OUTPUTS, "output_size", (2, 2, 2), "2"),
    *case(POOLING_OPS, "boxes", zeros(6, 4), "5", "[6, 4]"),
    *case(POOLING_OPS, "boxes", [zeros(6, 5)], "4", "[6, 5]"),
    *case(POOLING_OPS, "boxes", [zeros(1, 4), zeros(4)], "[4]"),
    *case(POOLING_OPS, "boxes", [zeros(1, 4)] * 3, "2", "3"),
    *case(POOLING_OPS, "boxes", [zeros(1, 4), *[zeros(0, 4)] * 6], "2", "7"),
    *case(["roi_pool", "roi_align"], "spatial_scale", math.nan, "nan"),
    *case(["roi_pool", "roi_align"], "spatial_scale", math.inf, "inf"),
    *case(["roi_pool", "roi_align"], "input", zeros(2, 3, 4, 4).long(), "float"),
    *case(["roi_pool", "roi_align"], "input", zeros(1).expand(2, 1, 1, 2**24 + 1), "16777217"),
    *case("roi_pool", "input", zeros(1).expand(2, 1, 2**16, 2**15), "32768"),
    *case(ALIGN_OPS, "sampling_ratio", 1025, "1024", "1025"),
    *case("multiscale_roi_align", "features", [], "0"),
    *case("multiscale_roi_align", "features", [zeros(2, 3, 4, 4), zeros(2, 7, 2, 2)], "3", "7"),
    *case("multiscale_roi_align", "features", [zeros(2, 3, 4, 4), zeros(5, 3, 2, 2)], "2", "5"),
    *case("multiscale_roi_align", "scales", [1.0, 0.5, 0.25], "level", "0.25"),
    *case("multiscale_roi_align", "scales", [1.0, 0.0], "0"),
    *case("multiscale_roi_align", "scales", [1.0, -0.5], "-0.5"),
    *case("multiscale_roi_align", "scales", [math.nan, 0.5], "nan"),
    *case("multiscale_roi_align", "canonical_scale", 0, "0"),
    *case("crop_masks", "mask_indices", zeros(5).long(), "6", "5"),
    *case("crop_masks", "masks", zeros(1).expand(2**24 + 1, 1, 1), "2^24", "16777217"),
    *case("paste_masks", "boxes", zeros(5, 4), "6", "5"),
    *case("paste_masks", "masks", zeros(6, 4, 4).long(), "float"),
    *case("paste_masks", "image_size", (4, -5), "-5"),
    *case("paste_masks", "threshold", math.nan, "nan"),
]


@pytest.mark.parametrize(("op", "name", "value", "words"), BAD_VALUES)
def test_bad_values(device, op, name, value, words):
    with refusal(op, name, *words):
        outputs(op, moved({**arguments(op), name: value}, device))


def test_at_most_eight_levels(device):
    op = "multiscale_roi_align"
    given = {**arguments(op), "features": [zeros(2, 3, 4, 4)] * 9, "scales": [1.0] * 9}
    with refusal(op, "features", "8", "9"):
        outputs(op, moved(given, device))


@pytest.mark.parametrize("op", MATRIX_OPS)
def test_leading_dimensions_that_do_not_broadcast(device, op):
    with refusal(op, "boxes1", "boxes2", "[2, 5, 4]", "[3, 5, 4]"):
        outputs(op, moved({"boxes1": zeros(2, 5, 4), "boxes2": zeros(3, 5, 4)}, device))


@every_tensor
def test_wrong_ranks(device, op, name):
    assert_refused(device, op, name, lambda tensor: tensor.flatten()[0], "[]")
    assert_refused(device, op, name, lambda tensor: tensor[..., None], ", 1]")


@pytest.mark.parametrize(("op", "name"), [pair for pair in TENSORS if "boxes" in pair[1]])
def test_rotated_boxes(device, op, name):
    columns = 5 if op in POOLING_OPS else 4

    def with_angle(boxes):
        return torch.nn.functional.pad(boxes, (0, 1))

    assert_refused(device, op, name, with_angle, f"{columns}]", f"{columns + 1}]")


@every_tensor
def test_complex_tensors(device, op, name):
    assert_refused(device, op, name, lambda tensor: tensor.to(torch.complex64), "omplex")


@every_tensor
@pytest.mark.filterwarnings("ignore:.*quantize")
def test_quantized_tensors(device, op, name):
    def quantize(tensor):
        return torch.quantize_per_tensor(tensor.float(), 1.0, 0, torch.quint8)

    assert_refused(device, op, name, quantize, "uantized")


@every_tensor
def test_sparse_tensors(device, op, name):
    assert_refused(device, op, name, torch.Tensor.to_sparse, "parse")


@every_tensor
def test_tensors_on_different_devices(device, op, name):
    other = "cpu" if device.type == "cuda" else "meta"
    given = changed(moved(arguments(op), device), name, lambda tensor: tensor.to(other))
    # torch itself refuses meta tensors where the output's shape depends on the data.
    by_torch = other == "meta" and op in VARIABLE_LENGTH_OPS
    with pytest.raises(RuntimeError, match=op) if by_torch else refusal(op, other, device.type):
        outputs(op, given)


@pytest.mark.parametrize("op", POOLING_OPS)
def test_the_longest_output_side_is_accepted(device, op):
    given = moved(arguments(op, 1, channels=1), device)
    (output,) = outputs(op, {**given, "output_size": (1, 2**16)})
    assert output.shape == (1, 1, 1, 2**16)
    assert output.isfinite().all()
