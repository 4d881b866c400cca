"""crop_masks."""

import math

import inputs
import reference
import torch
from op_checks import assert_near

import torchroi
from benchmarks.cases import Case, case
from benchmarks.plan import Plan
from benchmarks.rows import Row, beats
from benchmarks.workloads import masks as workloads

from ._pooling import (
    BAD_OUTPUT_SIZES,
    draw_scene,
)
from ._record import Derivatives, OpRecord
from ._samples import BOXES, MAPS

_ROW = Row("crop_masks 128 from 20×800×1333", case(workloads.crop_masks, count=128, truths=20))


def _sample(scene):
    return {
        "masks": inputs.uniform(2, scene.side, scene.side + 1, dtype=scene.dtype),
        "boxes": scene.boxes,
        "mask_indices": scene.idxs,
        "output_size": (3, 2),
    }


def _crop(masks, boxes):
    return torchroi.crop_masks(masks, boxes, torch.tensor([1, 0], device=boxes.device), 2)


def _check_random_call(draw):
    shape, count = (draw.size(5, 1), draw.size(90, 1), draw.size(90, 1)), draw.size(12)
    boxes, special = draw_scene(draw, count, *shape[1:])
    masks = draw.values(*shape, special=special)
    ones = (masks > 0).to(torch.uint8)
    masks = draw.choice([masks, masks > 0, ones * 2, (ones * 255).view(torch.bool)])
    indices = inputs.integers(shape[0], count, seed=draw.new_seed())
    tensors = map(draw.strided, (masks, boxes, indices))
    args = *tensors, (draw.size(30, 1), draw.size(30, 1)), draw.chance(0.5)
    draw.describe("crop_masks", args)
    targets = torchroi.crop_masks(*args)
    assert_near(targets, reference.crop_masks(*args))
    if masks.dtype == torch.bool:
        assert not ((targets < 0) | (targets > 1)).any()


def _draw(dice):
    count, truths, side = dice.size(1, 2000), dice.size(1, 100), dice.size(1, 112)
    image = dice.shape(32, 2048)
    settings = {"count": count, "truths": truths, "side": side, "image": image}
    settings |= dice.storage() | {"dtype": dice.choice([torch.bool, torch.uint8, torch.float32])}
    samples = math.prod(side + min(200, length) for length in image)
    seconds = 2e-8 * count * samples + 3e-9 * truths * math.prod(image)
    return Case(workloads.crop_masks, settings), seconds


RECORDS = [
    OpRecord(
        name="crop_masks",
        position=40,
        sample=_sample,
        reference=reference.crop_masks,
        derivatives=Derivatives(
            of="float masks, boxes", second="features", points={"": (_crop, (MAPS[0], BOXES))}
        ),
        threaded_count=400,
        bad_values=[
            *BAD_OUTPUT_SIZES,
            ("mask_indices", torch.zeros(5).long(), "6", "5"),
            ("masks", torch.zeros(1).expand(2**24 + 1, 1, 1), "2^24", "16777217"),
        ],
        check_random_call=_check_random_call,
        benchmarks=Plan(
            cpu_rows=[beats(_ROW, 10, headline=True)],
            gpu_rows=[_ROW],
            small=case(workloads.crop_masks, count=5, truths=3, side=7, image=(64, 96)),
            draws=[_draw],
        ),
    )
]
