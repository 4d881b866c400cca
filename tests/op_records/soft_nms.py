"""soft_nms."""

import math

import reference
import torch
from op_checks import assert_identical, assert_near, floats

import torchroi
from benchmarks.cases import BOTH, Case, case
from benchmarks.plan import Plan
from benchmarks.rows import FASTEST, Row, beats
from benchmarks.workloads import nms as workloads

from ._nms import (
    BAD_GROUPS,
    BAD_LIMITS,
    BAD_SCORES,
    draw_ranked,
    sample_with_groups,
)
from ._record import Derivatives, OpRecord
from ._samples import BOXES, OTHERS, THRESHOLDS

METHODS = ("linear", "gaussian")
POINT = torch.cat([BOXES, OTHERS]), floats([0.6, 0.9, 0.3, 0.75, 0.2], torch.float64)


def _decayed_scores(method):
    return lambda boxes, scores: torchroi.soft_nms(boxes, scores, 0.1, method)[1]


def _check_random_call(draw):
    batch = draw_ranked(draw, 1, draw.size(150), grouped=draw.chance(0.5))
    given = {
        **{name: draw.strided(tensor[0]) for name, tensor in batch.items()},
        "iou_threshold": draw.choice(THRESHOLDS),
        "method": draw.any_case(draw.choice(METHODS)),
        "sigma": draw.choice([0.3, 0.5, 10.0]),
        "score_threshold": draw.choice([1e-3, 0.37]),
        "max_output": draw.choice([None, draw.size(50)]),
    }
    draw.describe("soft_nms", given)
    keep, scores = torchroi.soft_nms(**given)
    expected = reference.soft_nms(**given, prefer=keep.tolist())
    assert_identical(keep, expected[0])
    assert_near(scores, expected[1], torch.float32)


def _row(count, method):
    work = case(workloads.soft_nms, count=count, clusters=count // 30, method=method)
    return Row(f"soft_nms {count:,} boxes, {method}", work)


def _draw(dice):
    count = dice.size(10, 2000)
    settings = dice.overlaps(count) | {"method": dice.choice(METHODS)}
    del settings["threshold"]
    return Case(workloads.soft_nms, settings), 1.5e-4 * count


RECORDS = [
    OpRecord(
        name="soft_nms",
        position=23,
        sample=sample_with_groups,
        reference=reference.soft_nms,
        derivatives=Derivatives(
            of="scores, boxes",
            points={method: (_decayed_scores(method), POINT) for method in METHODS},
        ),
        variable_length=True,
        bad_values=[
            *BAD_LIMITS,
            BAD_SCORES,
            BAD_GROUPS,
            ("method", "cubic", "linear", "gaussian", "cubic"),
            ("sigma", 0.0, "0"),
            ("sigma", -2.0, "-2"),
            ("sigma", math.nan, "nan"),
        ],
        check_random_call=_check_random_call,
        benchmarks=Plan(
            cpu_rows=[
                beats(_row(count, method), 2, FASTEST, (count, method) == (1000, "gaussian"))
                for count in (1000, 10_000)
                for method in METHODS
            ],
            gpu_rows=[_row(1000, "gaussian")],
            small=case(workloads.soft_nms, BOTH, count=35, method="gaussian"),
            draws=[_draw],
            linear_memory=True,
        ),
    )
]
