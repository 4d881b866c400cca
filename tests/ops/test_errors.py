"""Bad input is refused with the op, the argument, what was expected and what arrived."""

import pytest
import torch
from op_calls import (
    MATRIX_OPS,
    POOLING_OPS,
    TENSORS,
    VARIABLE_LENGTH_OPS,
    arguments,
    changed,
    outputs,
)
from op_checks import moved, refusal
from op_records import RECORDS

every_tensor = pytest.mark.parametrize(("op", "name"), TENSORS)


def assert_refused(device, op, name, change, *words):
    given = changed(moved(arguments(op), device), name, change)
    with refusal(op, name, *words):
        outputs(op, given)


def zeros(*shape):
    return torch.zeros(shape)


BAD_VALUES = [
    pytest.param(op, name, value, words, id=f"{op}-{name}-{words[-1]}")
    for op, record in RECORDS.items()
    for name, value, *words in record.bad_values
]


@pytest.mark.parametrize(("op", "name", "value", "words"), BAD_VALUES)
def test_bad_values(device, op, name, value, words):
    with refusal(op, name, *words):
        outputs(op, moved({**arguments(op), name: value}, device))


@pytest.mark.parametrize("op", POOLING_OPS)
@pytest.mark.parametrize(("dtype", "most"), [(torch.bfloat16, 256), (torch.float16, 2048)])
def test_boxes_whose_dtype_cannot_hold_every_image_index(device, op, dtype, most):
    def with_images(count):
        given = changed(moved(arguments(op), device), "boxes", lambda rois: rois.to(dtype))
        return changed(given, RECORDS[op].features, lambda maps: maps[:1].expand(count, -1, -1, -1))

    assert outputs(op, with_images(most))[0].isfinite().all()
    with refusal(op, "boxes", most + 1):
        outputs(op, with_images(most + 1))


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
