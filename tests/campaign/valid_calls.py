"""Valid but awkward calls of the public ops, checked against the references."""

import math
from functools import partial

import inputs
import reference
import torch
from op_checks import assert_identical, assert_near, assert_same_function, with_gradients

import torchroi

from .draws import EXTREMES

THRESHOLDS = [0.0, 1e-30, 0.1, 0.3, 0.5, 0.7, 0.999, 1.0]


def _ranked(draw, images, count):
    boxes = torch.stack([draw.crowd(count) for _ in range(images)])
    tensors = {"boxes": boxes, "scores": draw.scores(images, count)}
    if draw.chance(0.5):
        tensors["idxs"] = draw.groups(images, count)
    return tensors


def _hard_nms(draw):
    tensors = {name: draw.strided(t[0]) for name, t in _ranked(draw, 1, draw.size(2500)).items()}
    given = {
        **tensors,
        "iou_threshold": draw.choice(THRESHOLDS),
        "score_threshold": draw.choice([None, None, -math.inf, 0.0, 0.3]),
        "max_output": draw.choice([None, draw.size(500)]),
    }
    draw.describe("nms", given)
    op = torchroi.batched_nms if "idxs" in given else torchroi.nms
    assert_identical(op(**given), reference.nms(**given))


def _padded_nms(draw):
    tensors = _ranked(draw, draw.size(4, 1), draw.size(1200))
    given = {
        **{name: draw.strided(tensor) for name, tensor in tensors.items()},
        "iou_threshold": draw.choice(THRESHOLDS),
        "score_threshold": draw.choice([None, -math.inf, 0.3]),
        "max_output": draw.size(300),
    }
    draw.describe("padded_nms", given)
    assert_identical(torchroi.padded_nms(**given), reference.padded_nms(**given))


def _soft_nms(draw):
    given = {
        **{name: draw.strided(t[0]) for name, t in _ranked(draw, 1, draw.size(150)).items()},
        "iou_threshold": draw.choice(THRESHOLDS),
        "method": draw.choice(["linear", "gaussian"]),
        "sigma": draw.choice([0.3, 0.5, 10.0]),
        "score_threshold": draw.choice([1e-3, 0.37]),
        "max_output": draw.choice([None, draw.size(50)]),
    }
    draw.describe("soft_nms", given)
    keep, scores = torchroi.soft_nms(**given)
    expected = reference.soft_nms(**given, prefer=keep.tolist())
    assert_identical(keep, expected[0])
    assert_near(scores, expected[1], torch.float32)


def _iou(draw):
    kind, count = draw.choice(["iou", "iou", "giou", "diou", "ciou"]), draw.size(300)
    if draw.chance(0.3):
        counts = count, draw.choice([1, count])
        op, expected = partial(torchroi.paired_box_iou, kind=kind), reference.paired_iou
    else:
        counts = draw.sample([count, draw.size(40)], 2)
        prefix = {"iou": "", "giou": "generalized_", "diou": "distance_", "ciou": "complete_"}[kind]
        op, expected = getattr(torchroi, prefix + "box_iou"), reference.pairwise_iou
    expected = partial(expected, kind=kind)
    special = draw.choice([(), (), [math.nan], EXTREMES + inputs.NON_FINITE])
    boxes = [draw.strided(draw.boxes(count, special=special)) for count in counts]
    draw.describe(kind, boxes)
    actual, wanted = op(*boxes), expected(*boxes)
    if len(special) > 1:  # Overflow has no defined value, but it must not stop a gradient pass.
        actual, wanted = actual[wanted.isfinite()], wanted[wanted.isfinite()]
        with_gradients(op, *(part.to(actual.dtype) for part in boxes))
    if kind == "iou":
        assert_identical(actual, wanted)
    elif len(special) <= 1:
        assert_near(actual, wanted)
    if not special:
        assert_same_function(op, expected, *(part.double() for part in boxes))


def _match_boxes(draw):
    low, high = sorted(draw.choices(THRESHOLDS, k=2))
    boxes = draw.crowd(draw.size(2000))
    gt_boxes = draw.choice([boxes[: draw.size(60)].flip(0), draw.hostile_boxes(draw.size(300))])
    args = draw.strided(gt_boxes), draw.strided(boxes), high, low, draw.chance(0.5)
    draw.describe("match_boxes", args)
    assert_identical(torchroi.match_boxes(*args), reference.match_boxes(*args))


def _scene(draw, count, height, width, scale=1.0):
    """Boxes, and whether the pixels under them may be special.

    Rounding decides which pixels a huge box touches, so the two never come together.
    """
    if draw.chance(0.25):
        boxes = draw.boxes(count, height / scale, width / scale, inputs.NON_FINITE)
        return boxes, boxes.is_floating_point()  # as an integer, inf is merely huge
    return draw.hostile_boxes(count, height / scale, width / scale), False


def _pooling(draw, op):
    images, channels, count = draw.size(3, 1), draw.size(140), draw.size(40)
    height, width = draw.size(40, 1), draw.size(80, 1)
    scales = [draw.choice([1.0, 0.5, 0.3, 1 / 16])]
    boxes, special = _scene(draw, count, height, width, scales[0])
    if boxes.is_floating_point():  # A side that overflows has no defined value.
        boxes = torch.where(boxes.isfinite() & (boxes.abs() > 1e37), boxes / 4, boxes)
    rois = draw.strided(inputs.with_image_index(boxes, images, draw.new_seed()))
    maps = [draw.values(images, channels, height, width, special=special)]
    options = {"output_size": (draw.size(18, 1), draw.size(18, 1))}
    if op != "roi_pool":
        options.update(sampling_ratio=draw.choice([-1, 0, 1, 2, 3, 11]), aligned=draw.chance(0.5))
    if op == "multiscale_roi_align":
        for _ in range(draw.size(7)):
            scales.append(2 ** -draw.choice([0, 1, 2, 3, 4, 2.5]))
            sides = draw.size(20, 1), draw.size(20, 1)
            maps.append(draw.values(images, channels, *sides).to(maps[0].dtype))
        options.update(scales=scales, canonical_scale=draw.choice([24, 224]))
    else:
        options.update(spatial_scale=scales[0])
    maps = [draw.strided(level) for level in maps]
    draw.describe(op, (maps, rois, options))

    def call(module, *maps, rois=rois):
        return getattr(module, op)(list(maps) if "scales" in options else maps[0], rois, **options)

    # Even float64 cannot say whether a huge box's sample is just on the map or just off it.
    arithmetic = torch.float32 if (boxes.double().abs() > 1e6).any() else None
    assert_same_function(
        partial(call, torchroi), partial(call, reference), *maps, arithmetic=arithmetic
    )
    box_gradient = with_gradients(lambda rois: call(torchroi, *maps, rois=rois), rois.double())[1]
    assert not box_gradient[:, 0].any()


def _crop_masks(draw):
    shape, count = (draw.size(5, 1), draw.size(90, 1), draw.size(90, 1)), draw.size(12)
    boxes, special = _scene(draw, count, *shape[1:])
    masks = draw.values(*shape, special=special)
    masks = draw.choice([masks, masks > 0, (masks > 0).to(torch.uint8) * 2])
    indices = inputs.integers(shape[0], count, seed=draw.new_seed())
    tensors = map(draw.strided, (masks, boxes, indices))
    args = *tensors, (draw.size(30, 1), draw.size(30, 1)), draw.chance(0.5)
    draw.describe("crop_masks", args)
    assert_near(torchroi.crop_masks(*args), reference.crop_masks(*args))


def _paste_masks(draw):
    count, aligned, side = draw.size(8), draw.chance(0.5), draw.size(30, 1)
    masks = draw.strided(draw.values(count, side, draw.size(30, 1) if aligned else side).sigmoid())
    image_size = draw.size(50, 1), draw.size(150, 1)
    boxes = draw.strided(draw.hostile_boxes(count, *image_size))
    draw.describe("paste_masks", (masks, boxes, image_size, aligned))
    expected = reference.paste_masks(masks, boxes, image_size, aligned)
    probabilities = torchroi.paste_masks(masks, boxes, image_size, None, aligned)
    pasted = torchroi.paste_masks(masks, boxes, image_size, 0.4, aligned)

    # A mask coordinate is rounded to float32, and so is a box that is too large to resolve.
    tolerance = 1e-4 + torch.finfo(masks.dtype).eps
    resolved = ~(boxes.double().abs() > 1e37).any(1) | ~boxes.isfinite().all(1)
    torch.testing.assert_close(
        probabilities[resolved].double(), expected[resolved], rtol=0, atol=tolerance
    )
    clear = ((expected - 0.4).abs() > 1e-4) & resolved[:, None, None]
    assert_identical(pasted[clear], expected[clear] >= 0.4)


CHECKS = [
    _hard_nms,
    _padded_nms,
    _soft_nms,
    _iou,
    _match_boxes,
    partial(_pooling, op="roi_pool"),
    partial(_pooling, op="roi_align"),
    partial(_pooling, op="multiscale_roi_align"),
    _crop_masks,
    _paste_masks,
]


def valid_call(draw):
    torch.set_num_threads(draw.choice([1, 1, 2]))
    draw.choice(CHECKS)(draw)
