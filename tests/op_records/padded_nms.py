"""padded_nms."""

import math
from dataclasses import replace

import reference
import torch
from op_checks import assert_identical

import torchroi
from benchmarks.cases import Case, case
from benchmarks.plan import Plan
from benchmarks.rows import Row
from benchmarks.workloads import nms as workloads

from ._nms import (
    BAD_LIMITS,
    EXACT,
    draw_ranked,
    grouped_seconds,
)
from ._record import OpRecord
from ._samples import THRESHOLDS


def _sample(scene):
    return {
        "boxes": torch.stack([scene.boxes, scene.boxes.flip(0)]),
        "scores": torch.stack([scene.scores, scene.scores]),
        "iou_threshold": 0.2,
        "max_output": 5,
        "idxs": torch.stack([scene.idxs, 1 - scene.idxs]),
    }


def _check_random_call(draw):
    tensors = draw_ranked(draw, draw.size(4, 1), draw.size(1200), grouped=draw.chance(0.5))
    given = {
        **{name: draw.strided(tensor) for name, tensor in tensors.items()},
        "iou_threshold": draw.choice(THRESHOLDS),
        "score_threshold": draw.choice([None, -math.inf, 0.3]),
        "max_output": draw.size(300),
    }
    draw.describe("padded_nms", given)
    assert_identical(torchroi.padded_nms(**given), reference.padded_nms(**given))


def _row(count, groups, max_output, **scene):
    sizes = {"count": count, "clusters": 200, "batch": 8, "groups": groups}
    work = Case(workloads.padded_nms, sizes | {"threshold": 0.5, "max_output": max_output} | scene)
    name = f"padded_nms 8×{count:,} boxes, {groups} groups, best {max_output:,}"
    return Row(name, work, {"torchroi loop": 1})


def _draw(dice):
    count, groups, batch = dice.size(10, 100_000), dice.size(1, 80), dice.size(1, 32)
    sizes = {"batch": batch, "groups": groups, "max_output": dice.size(1, 2000)}
    work = Case(workloads.padded_nms, sizes | dice.overlaps(count))
    return work, batch * grouped_seconds(count, groups)


RECORDS = [
    OpRecord(
        name="padded_nms",
        position=22,
        sample=_sample,
        reference=reference.padded_nms,
        length_without_boxes=2,
        bad_values=[
            *BAD_LIMITS,
            ("scores", torch.zeros(3, 6), "[3, 6]"),
            ("idxs", torch.zeros(2, 5).long(), "[2, 5]"),
        ],
        check_random_call=_check_random_call,
        benchmarks=Plan(
            cpu_rows=[_row(4741, 5, 1000), replace(_row(2000, 80, 100), headline=True)],
            gpu_rows=[_row(2000, 80, 100, **EXACT)],
            small=case(
                workloads.padded_nms, count=70, batch=2, groups=3, threshold=0.5, max_output=20
            ),
            draws=[_draw],
            linear_memory=True,
        ),
    )
]
