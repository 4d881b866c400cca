"""paired_box_iou."""

from functools import partial

import reference
import torch

import torchroi
from benchmarks.cases import BOTH, case
from benchmarks.plan import Plan
from benchmarks.rows import Row, beats
from benchmarks.workloads import iou as workloads

from ._iou import check_random_iou
from ._record import Derivatives, OpRecord
from ._samples import BOXES, OTHERS

KINDS = ("iou", "giou", "diou", "ciou")


def _sample(scene):
    return {"boxes1": scene.boxes, "boxes2": scene.boxes.flip(0), "kind": "ciou"}


def _check_random_call(draw):
    kind, count = draw.choice(KINDS), draw.size(300)
    op = partial(torchroi.paired_box_iou, kind=draw.any_case(kind))
    check_random_iou(draw, op, reference.paired_iou, kind, [count, draw.choice([1, count])])


def _row(count, kind):
    work = case(workloads.paired_iou, BOTH, count=count, kind=kind)
    return Row(f"paired_box_iou {kind}, {count:,} pairs, {BOTH}", work)


def _draw(dice):
    count, kind = dice.size(1, 1_000_000), dice.choice(KINDS)
    passes, cost = dice.passes()
    work = case(workloads.paired_iou, passes, count=count, kind=kind, **dice.storage())
    return work, 1e-7 * cost * count


RECORDS = [
    OpRecord(
        name="paired_box_iou",
        position=32,
        sample=_sample,
        reference=reference.paired_iou,
        derivatives=Derivatives(
            of="both",
            points={
                "": (torchroi.paired_box_iou, (BOXES, OTHERS[:2])),
                "giou": (partial(torchroi.paired_box_iou, kind="giou"), (BOXES[0], OTHERS)),
            },
        ),
        threaded_count=70_000,
        bad_values=[
            ("kind", "siou", "giou", "diou", "ciou", "siou"),
            ("boxes2", torch.zeros(5, 4), "[6, 4]", "[5, 4]"),
        ],
        check_random_call=_check_random_call,
        benchmarks=Plan(
            cpu_rows=[
                beats(_row(count, kind), 2, headline=(count, kind) == (10_000, "giou"))
                for kind in ("giou", "diou", "ciou")
                for count in (100, 10_000)
            ],
            gpu_rows=[_row(10_000, "giou")],
            small=case(workloads.paired_iou, BOTH, count=35, kind="ciou"),
            draws=[_draw],
        ),
    )
]
