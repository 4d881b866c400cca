"""Arguments work as users type them, and those that would lose a derivative are refused."""

import math

import inputs
import numpy as np
import pytest
import torch
from op_checks import assert_identical, refusal
from torchvision import tv_tensors

import torchroi

MAPS = inputs.features(1, 2, 12, 12)
BOXES = inputs.boxes(9, 12, 12)
SCORES = inputs.scores(9)
GROUPS = inputs.integers(2, 9)
MASKS = inputs.uniform(9, 4, 4)

# (op, argument) -> a call with that argument as given
FLOATS = {
    ("nms", "iou_threshold"): lambda x: torchroi.nms(BOXES, SCORES, x),
    ("batched_nms", "score_threshold"): lambda x: torchroi.batched_nms(BOXES, SCORES, GROUPS, 1, x),
    ("padded_nms", "iou_threshold"): lambda x: torchroi.padded_nms(BOXES[None], SCORES[None], x, 9),
    ("soft_nms", "sigma"): lambda x: torchroi.soft_nms(BOXES, SCORES, 0.3, "gaussian", x),
    ("distance_box_iou", "eps"): lambda x: torchroi.distance_box_iou(BOXES, BOXES, x),
    ("match_boxes", "high_threshold"): lambda x: torchroi.match_boxes(BOXES[:2], BOXES, x, 0.1),
    ("roi_pool", "spatial_scale"): lambda x: torchroi.roi_pool(MAPS, [BOXES], 2, x),
    ("roi_align", "spatial_scale"): lambda x: torchroi.roi_align(MAPS, [BOXES], 2, x),
    ("multiscale_roi_align", "scales"): lambda x: torchroi.multiscale_roi_align(
        [MAPS], [BOXES], 2, [x]
    ),
    ("multiscale_roi_align", "canonical_scale"): lambda x: torchroi.multiscale_roi_align(
        [MAPS], [BOXES], 2, [1], canonical_scale=x
    ),
    ("paste_masks", "threshold"): lambda x: torchroi.paste_masks(MASKS, BOXES, 12, x),
    ("NMS", "iou_threshold"): lambda x: torchroi.NMS(x)(BOXES, SCORES),
    ("RoIPool", "spatial_scale"): lambda x: torchroi.RoIPool(2, x)(MAPS, [BOXES]),
    ("RoIAlign", "spatial_scale"): lambda x: torchroi.RoIAlign(2, x, 2)(MAPS, [BOXES]),
}
SIZES = {
    ("roi_pool", "output_size"): lambda x: torchroi.roi_pool(MAPS, [BOXES], x),
    ("roi_align", "output_size"): lambda x: torchroi.roi_align(MAPS, (BOXES,), x),
    ("multiscale_roi_align", "output_size"): lambda x: torchroi.multiscale_roi_align(
        (MAPS,), [BOXES], x, np.ones(1)
    ),
    ("crop_masks", "output_size"): lambda x: torchroi.crop_masks(MASKS, BOXES, GROUPS, x),
    ("paste_masks", "image_size"): lambda x: torchroi.paste_masks(MASKS, BOXES, x),
    ("RoIAlign", "output_size"): lambda x: torchroi.RoIAlign(x, 1, np.int32(2), np.True_)(
        MAPS, [BOXES]
    ),
}
every_float = pytest.mark.parametrize(("op", "name"), FLOATS)
every_size = pytest.mark.parametrize(("op", "name"), SIZES)


@every_float
def test_a_number_may_come_from_numpy_or_a_tensor(op, name):
    call = FLOATS[op, name]
    for value in (np.float32(0.25), np.float64(0.25), np.array(0.25), torch.tensor(0.25)):
        assert_identical(call(value), call(0.25))
    for value in (1, np.int64(1), torch.tensor(1)):
        assert_identical(call(value), call(1.0))


@every_float
def test_a_number_that_needs_a_derivative_is_refused(op, name):
    with refusal(op, name, "gradient"):
        FLOATS[op, name](torch.tensor(0.25, requires_grad=True))
    with refusal(op, name, "gradient"):
        torch.func.jvp(FLOATS[op, name], (torch.tensor(0.25),), (torch.tensor(1.0),))


@every_float
def test_what_is_not_a_number_is_refused(op, name):
    for value, shown in [("0.25", "'0.25'"), (torch.ones(2), "[2]")]:
        with refusal(op, name, "number", shown):
            FLOATS[op, name](value)


@every_size
def test_a_size_is_any_kind_of_int_or_pair(op, name):
    call = SIZES[op, name]
    for size in (7, np.int64(7), np.array(7), torch.tensor(7)):
        assert_identical(call(size), call((7, 7)))
    pairs = [7, 3], torch.Size([7, 3]), np.array([7, 3]), torch.tensor([7, 3])
    for size in (*pairs, (np.int32(7), torch.tensor(3))):
        assert_identical(call(size), call((7, 3)))
    with refusal(op, name, "int", "7.5"):
        call(7.5)


def test_the_ops_themselves_take_one_int_for_a_size():
    rois = inputs.with_image_index(BOXES, 1)
    for op, before, after in [
        ("roi_pool", (MAPS, rois), ()),
        ("roi_align", (MAPS, rois), (0.5, 2)),
        ("multiscale_roi_align", ([MAPS], rois), ([1.0],)),
        ("crop_masks", (MASKS, BOXES, GROUPS), ()),
        ("paste_masks", (MASKS, BOXES), ()),
    ]:
        call = getattr(torch.ops.torchroi, op)
        assert_identical(call(*before, 3, *after), call(*before, (3, 3), *after))


def test_max_output_is_any_kind_of_int():
    for count in (np.int64(2), torch.tensor(2)):
        assert len(torchroi.nms(BOXES, SCORES, 0.9, max_output=count)) == 2
        assert len(torchroi.NMS(0.9, max_output=count)(BOXES, SCORES)) == 2


def test_names_take_any_letter_case():
    assert_identical(torchroi.box_iou(BOXES, BOXES, "XYWH"), torchroi.box_iou(BOXES, BOXES, "xywh"))
    for call, name in [
        (lambda kind: torchroi.paired_box_iou(BOXES, BOXES[0], kind), "GIoU"),
        (lambda method: torchroi.soft_nms(BOXES, SCORES, 0.3, method), "Gaussian"),
    ]:
        assert_identical(call(name), call(name.lower()))


def test_an_image_and_its_boxes_may_be_unrelated_tensor_subclasses():
    image, masks = tv_tensors.Image(MAPS), tv_tensors.Mask(MASKS)
    boxes = tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=(12, 12))
    for pool in (torchroi.roi_align, torchroi.roi_pool):
        assert_identical(pool(image, [boxes], 2), pool(MAPS, [BOXES], 2))
    assert_identical(
        torchroi.crop_masks(masks, boxes, GROUPS, 2), torchroi.crop_masks(MASKS, BOXES, GROUPS, 2)
    )
    assert_identical(torchroi.paste_masks(masks, boxes, 9), torchroi.paste_masks(MASKS, BOXES, 9))


@pytest.mark.parametrize(
    "op", ["box_iou", "generalized_box_iou", "distance_box_iou", "complete_box_iou"]
)
def test_a_single_first_box_is_one_row(op):
    overlap = getattr(torchroi, op)
    for others in (BOXES, BOXES.view(3, 3, 4)):
        assert_identical(overlap(BOXES[0], others), overlap(BOXES[:1], others))


def test_masks_of_another_integer_dtype_are_told_what_works():
    with refusal("crop_masks", "masks", "bool", "uint8", "Long"):
        torchroi.crop_masks(MASKS.long(), BOXES, GROUPS, 2)


def test_vmap_takes_an_empty_batch():
    def pool(maps, boxes, scores):
        pooled = torchroi.roi_align(maps, [boxes], 2) + torchroi.roi_pool(maps, [boxes], 2)
        return (
            pooled,
            torch.func.grad(lambda maps: torchroi.roi_align(maps, [boxes], 2).sum())(maps),
            torchroi.box_iou(boxes, BOXES[:2]),
            torchroi.paste_masks(MASKS, boxes, 5),
            *torchroi.padded_nms(boxes[None], scores[None], 0.5, 3),
        )

    none = [tensor.new_empty(0, *tensor.shape) for tensor in (MAPS, BOXES, SCORES)]
    expected = [result[None][:0] for result in pool(MAPS, BOXES, SCORES)]
    assert_identical(list(torch.vmap(pool)(*none)), expected)


class Sized(torch.nn.Module):
    """Reads every size from the shape of `like`."""

    def forward(self, maps, boxes, scores, like):
        size = like.size(0), like.size(1)
        return (
            torchroi.roi_align(maps, [boxes], size),
            torchroi.roi_pool(maps, [boxes], like.size(0)),
            torchroi.crop_masks(maps[0], boxes, scores.long(), size),
            torchroi.paste_masks(maps[0], boxes[:2], like.shape),
            torchroi.nms(boxes, scores, 0.9, -math.inf, like.size(0)),
            *torchroi.padded_nms(boxes[None], scores[None], 0.9, like.size(1)),
        )


def test_export_keeps_symbolic_sizes():
    sizes = None, None, None, [torch.export.Dim.DYNAMIC] * 2
    program = torch.export.export(
        Sized(), (MAPS, BOXES, SCORES, torch.empty(3, 4)), dynamic_shapes=sizes
    )
    other = MAPS, BOXES, SCORES, torch.empty(6, 5)
    for exported in (program, program.run_decompositions()):
        assert_identical(exported.module()(*other), Sized()(*other))


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_tracing_keeps_sizes_read_from_a_tensor():
    traced = torch.jit.trace(Sized(), (MAPS, BOXES, SCORES, torch.empty(3, 4)))
    other = MAPS, BOXES, SCORES, torch.empty(6, 5)
    assert_identical(traced(*other), Sized()(*other))


def with_thresholds(boxes, scores, threshold):
    return (
        torchroi.nms(boxes, scores, threshold, threshold),
        *torchroi.padded_nms(boxes[None], scores[None], threshold, 5),
        *torchroi.match_boxes(boxes[:2], boxes, threshold, 0.05),
        torchroi.paste_masks(MASKS, boxes, np.int64(12), threshold),
        *torchroi.soft_nms(boxes, scores, threshold),
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", [torch.tensor, np.float64])
def test_compiled_code_reads_thresholds_from_tensors(kind):
    torch.compiler.reset()
    backend = "inductor" if kind is torch.tensor else "aot_eager"
    compiled = torch.compile(with_thresholds, fullgraph=True, backend=backend)
    for threshold in (0.125, 0.5):
        expected = with_thresholds(BOXES, SCORES, threshold)
        assert_identical(compiled(BOXES, SCORES, kind(threshold)), expected)


@pytest.mark.parametrize("kind", [torch.tensor, np.float32])
def test_compiled_code_takes_a_scale_from_a_tensor(kind):
    torch.compiler.reset()
    call = FLOATS["roi_align", "spatial_scale"]
    compiled = torch.compile(call, backend="aot_eager")
    for scale in (0.125, 0.5):
        assert_identical(compiled(kind(scale)), call(scale))


@pytest.mark.slow
def test_an_aot_inductor_package_takes_infinite_thresholds(tmp_path):
    class Ragged(torch.nn.Module):
        def forward(self, boxes, scores):
            return (
                *torchroi.padded_nms(boxes, scores, math.inf, 9, None, -math.inf),
                *torchroi.padded_nms(boxes, scores.double(), 0.5, 9, None, -math.inf),
            )

    scores = SCORES.clone()
    scores[5], scores[6:] = torch.finfo().min, -math.inf
    given, path = (BOXES[None], scores[None]), str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(
        torch.export.export(Ragged(), given), package_path=path
    )
    results = tuple(torch._inductor.aoti_load_package(path)(*given))
    assert_identical(results, Ragged()(*given))
    assert results[1].tolist() == [6]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_old_onnx_exporter_is_refused(tmp_path):
    with refusal("torchroi", "dynamo=True", "dynamo=False"):
        torch.onnx.export(torchroi.NMS(0.5), (BOXES, SCORES), tmp_path / "nms.onnx", dynamo=False)
