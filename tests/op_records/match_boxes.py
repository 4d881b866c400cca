"""match_boxes."""

import math

import reference
from op_checks import assert_identical

import torchroi
from benchmarks.cases import case
from benchmarks.plan import Plan
from benchmarks.rows import Row, beats
from benchmarks.workloads import iou as workloads

from ._record import Derivatives, OpRecord
from ._samples import BOXES, OTHERS, THRESHOLDS

_ROW = Row("match_boxes 50×268,569", case(workloads.match_boxes, truths=50, count=268_569))


def _sample(scene):
    return {
        "gt_boxes": scene.others,
        "boxes": scene.boxes,
        "high_threshold": 0.5,
        "low_threshold": 0.2,
        "allow_low_quality": True,
    }


def _best_ious(gt_boxes, boxes):
    return torchroi.match_boxes(gt_boxes, boxes, 0.5, 0.3)[1]


def _check_random_call(draw):
    low, high = sorted(draw.choices(THRESHOLDS, k=2))
    boxes = draw.crowd(draw.size(2000))
    gt_boxes = draw.choice([boxes[: draw.size(60)].flip(0), draw.hostile_boxes(draw.size(300))])
    args = draw.strided(gt_boxes), draw.strided(boxes), high, low, draw.chance(0.5)
    draw.describe("match_boxes", args)
    assert_identical(torchroi.match_boxes(*args), reference.match_boxes(*args))


def _draw(dice):
    truths, count, low_quality = dice.size(1, 2000), dice.size(1, 1_000_000), dice.random() < 0.5
    work = case(
        workloads.match_boxes, truths=truths, count=count, low_quality=low_quality, **dice.storage()
    )
    return work, 2.5e-8 * truths * count


RECORDS = [
    OpRecord(
        name="match_boxes",
        position=33,
        sample=_sample,
        reference=reference.match_boxes,
        derivatives=Derivatives(
            of="both, for the IoUs", points={"": (_best_ious, (BOXES, OTHERS))}
        ),
        threaded_count=3000,
        bad_values=[
            ("high_threshold", math.nan, "nan"),
            ("low_threshold", math.nan, "nan"),
            ("low_threshold", 0.75, "high_threshold", "0.75"),
        ],
        check_random_call=_check_random_call,
        benchmarks=Plan(
            cpu_rows=[beats(_ROW, 60, headline=True)],
            gpu_rows=[beats(_ROW, 20, headline=True)],
            small=case(workloads.match_boxes, truths=5, count=70),
            draws=[_draw],
            linear_memory=True,
        ),
    )
]
