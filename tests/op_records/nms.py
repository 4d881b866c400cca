"""nms and batched_nms."""

import math
from dataclasses import replace
from functools import partial

import reference
from op_checks import assert_identical

import torchroi
from benchmarks.cases import Case, case
from benchmarks.plan import Plan
from benchmarks.rows import FASTEST, Row, beats
from benchmarks.workloads import nms as workloads

from ._nms import (
    BAD_GROUPS,
    BAD_LIMITS,
    BAD_SCORES,
    EXACT,
    draw_ranked,
    grouped_seconds,
    sample_with_groups,
    sample_without_groups,
)
from ._record import OpRecord
from ._samples import THRESHOLDS


def _check_random_call(draw, grouped):
    batch = draw_ranked(draw, 1, draw.size(2500), grouped)
    tensors = {name: draw.strided(tensor[0]) for name, tensor in batch.items()}
    given = {
        **tensors,
        "iou_threshold": draw.choice(THRESHOLDS),
        "score_threshold": draw.choice([None, None, -math.inf, 0.0, 0.3]),
        "max_output": draw.choice([None, draw.size(500)]),
    }
    draw.describe("nms", given)
    op = torchroi.batched_nms if grouped else torchroi.nms
    assert_identical(op(**given), reference.nms(**given))


def _row(count, clusters, threshold, **scene):
    work = case(workloads.nms, count=count, clusters=clusters, threshold=threshold, **scene)
    return Row(f"nms {count:,} boxes", work)


def _batched_row(count, groups, threshold, **scene):
    settings = {"count": count, "clusters": 200, "groups": groups, "threshold": threshold, **scene}
    name = f"batched_nms {count:,} boxes, {groups} groups"
    return Row(name, Case(workloads.batched_nms, settings))


def _draw(dice):
    count = dice.size(10, 1_000_000)
    return case(workloads.nms, **dice.overlaps(count)), 2e-9 * count**2


def _draw_batched(dice):
    count, groups = dice.size(10, 1_000_000), dice.size(1, 1203)
    work = case(workloads.batched_nms, groups=groups, **dice.overlaps(count))
    return work, grouped_seconds(count, groups)


_SCATTERED = _row(100_000, 100_000, 0.5, image=(10_000, 10_000), sides=(16, 64))
_SMALL_BATCHED = case(workloads.batched_nms, count=70, groups=3, threshold=0.5)

RECORDS = [
    OpRecord(
        name="nms",
        position=20,
        sample=sample_without_groups,
        reference=reference.nms,
        onnx=True,
        modules=[("NMS", {"iou_threshold": 0.9, "score_threshold": 50.0})],
        variable_length=True,
        bad_values=[*BAD_LIMITS, BAD_SCORES],
        check_random_call=partial(_check_random_call, grouped=False),
        benchmarks=Plan(
            cpu_rows=[
                beats(_row(100, 10, 0.5), 3),
                beats(_row(1000, 30, 0.5), 3, FASTEST, headline=True),
                beats(_row(2000, 200, 0.7), 4, FASTEST),
                beats(_row(12_000, 400, 0.7), 4, FASTEST, headline=True),
                replace(beats(_SCATTERED, 15, FASTEST), without=("onnxruntime",)),
            ],
            gpu_rows=[
                beats(_row(*sizes, **EXACT), 4, headline=True)
                for sizes in [(1000, 30, 0.5), (2000, 200, 0.7), (12_000, 400, 0.7)]
            ],
            small=case(workloads.nms, count=70, threshold=0.5),
            draws=[_draw] * 3,
            has_module=True,
            timed_alone=True,
            linear_memory=True,
        ),
    ),
    OpRecord(
        name="batched_nms",
        position=21,
        sample=sample_with_groups,
        reference=reference.nms,
        onnx=True,
        modules=[("NMS", {"iou_threshold": 0.1, "score_threshold": None, "max_output": 4})],
        variable_length=True,
        bad_values=[*BAD_LIMITS, BAD_SCORES, BAD_GROUPS],
        check_random_call=partial(_check_random_call, grouped=True),
        benchmarks=Plan(
            cpu_rows=[
                beats(_batched_row(4741, 5, 0.7), 25),
                beats(_batched_row(5000, 80, 0.5), 25, headline=True),
            ],
            gpu_rows=[
                beats(_batched_row(*sizes, **EXACT), 4, headline=True)
                for sizes in [(1000, 80, 0.5), (4741, 5, 0.7), (12_000, 80, 0.5)]
            ],
            small=_SMALL_BATCHED,
            variants=[_SMALL_BATCHED.changed(count=9000)],
            draws=[_draw_batched],
            has_module=True,
            timed_alone=True,
            linear_memory=True,
        ),
    ),
]
