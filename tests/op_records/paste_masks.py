"""paste_masks."""

import math

import inputs
import reference
import torch
from op_checks import assert_identical

import torchroi
from benchmarks.cases import Case, case
from benchmarks.plan import Plan
from benchmarks.rows import Row, beats
from benchmarks.workloads import masks as workloads

from ._record import OpRecord

_ROW = Row("paste_masks 100 into 800×1333", case(workloads.paste_masks, count=100))
_SMALL = case(workloads.paste_masks, count=3, side=7, image=(64, 96))


def _sample(scene):
    return {
        "masks": inputs.uniform(scene.count, 4, 4, dtype=scene.dtype),
        "boxes": scene.boxes,
        "image_size": (scene.side, scene.side + 1),
        "threshold": None,
    }


def _reference(masks, boxes, image_size, threshold):
    if threshold is None:
        return reference.paste_masks(masks, boxes, image_size)
    return reference.paste_binary_masks(masks, boxes, image_size, threshold)


def _check_random_call(draw):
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

    # Every value passes a threshold of 0, so this shows which pixels the mask reaches.
    reached = torchroi.paste_masks(masks, boxes, image_size, 0.0, aligned)
    ones = torch.ones(masks.shape, dtype=reference.arithmetic_type(masks))
    assert_identical(reached, torchroi.paste_masks(ones, boxes, image_size, None, aligned) > 0)


def _draw(dice):
    count, side, image = dice.size(1, 1000), dice.size(2, 112), dice.shape(32, 2048)
    settings = {"count": count, "side": side, "image": image, "threshold": dice.choice([0.5, None])}
    work = Case(workloads.paste_masks, settings | dice.storage())
    return work, count * (2e-4 + 4e-9 * math.prod(image))


RECORDS = [
    OpRecord(
        name="paste_masks",
        position=41,
        sample=_sample,
        reference=_reference,
        dtype_follows_boxes=False,
        threaded_count=400,
        bad_values=[
            ("boxes", torch.zeros(5, 4), "6", "5"),
            ("masks", torch.zeros(6, 4, 4).long(), "float"),
            ("image_size", (4, -5), "-5"),
            ("threshold", math.nan, "nan"),
        ],
        check_random_call=_check_random_call,
        benchmarks=Plan(
            cpu_rows=[beats(_ROW, 12, headline=True)],
            gpu_rows=[beats(_ROW, 20, headline=True)],
            small=_SMALL,
            variants=[_SMALL.changed(threshold=None)],
            draws=[_draw],
        ),
    )
]
