"""box_iou, and the matrices of GIoU, DIoU and CIoU."""

from functools import partial

import reference
import torch

import torchroi
from benchmarks.cases import BOTH, FORWARD, case
from benchmarks.plan import Plan
from benchmarks.rows import FASTEST, Row, beats
from benchmarks.workloads import iou as workloads

from ._iou import check_random_iou
from ._record import Derivatives, OpRecord
from ._samples import BOXES, OTHERS

PENALIZED = {"generalized_box_iou": "giou", "distance_box_iou": "diou", "complete_box_iou": "ciou"}
BAD_COLUMNS = ("boxes2", torch.zeros(4), "[4]")


def _sample(scene):
    return {"boxes1": scene.boxes, "boxes2": scene.others}


def _check_random_call(draw, op, kind):
    counts = draw.sample([draw.size(300), draw.size(40)], 2)
    options = {}
    if op == "box_iou":
        options["fmt"] = draw.any_case(draw.choice(["xyxy", "xyxy", "xywh", "cxcywh"]))
    one_box = counts[0] > 0 and draw.chance(0.1)

    def call(function, boxes1, boxes2, **more):
        return function(boxes1[0] if one_box else boxes1, boxes2, **options, **more)

    ours, expected = partial(call, getattr(torchroi, op)), partial(call, reference.pairwise_iou)
    check_random_iou(draw, ours, expected, kind, counts)


def _row(op, rows, count, passes=FORWARD):
    name = f"{op} {rows:,}×{count:,}" + ("" if passes == FORWARD else f", {passes}")
    return Row(name, case(workloads.iou_matrix, passes, op=op, rows=rows, count=count))


def _draw(ops, dice):
    op, rows, count = dice.choice(ops), dice.size(1, 300_000), dice.size(1, 300_000)
    passes, cost = dice.passes()
    work = case(workloads.iou_matrix, passes, op=op, rows=rows, count=count, **dice.storage())
    return work, (2e-8 if op == "box_iou" else 6e-8) * cost * rows * count


def _small(op):
    return case(workloads.iou_matrix, BOTH, op=op, rows=5, count=35)


def _plain_record():
    anchors = _row("box_iou", 50, 268_569)
    return OpRecord(
        name="box_iou",
        position=30,
        sample=_sample,
        reference=reference.pairwise_iou,
        derivatives=Derivatives(
            of="both",
            points={
                "": (torchroi.box_iou, (BOXES, OTHERS)),
                "xywh": (partial(torchroi.box_iou, fmt="xywh"), (BOXES, OTHERS)),
                "cxcywh": (partial(torchroi.box_iou, fmt="cxcywh"), (BOXES + 0.07, OTHERS)),
                "broadcast": (torchroi.box_iou, (BOXES[:, None], OTHERS)),
            },
        ),
        onnx=True,
        modules=[("BoxIoU", {}), ("BoxIoU", {"fmt": "cxcywh"})],
        matrix=True,
        bad_values=[
            BAD_COLUMNS,
            ("fmt", "yxyx", "xyxy", "xywh", "cxcywh", "yxyx"),
            ("fmt", "cxcywhr", "cxcywhr"),
            ("fmt", "xyxyxyxy", "xyxyxyxy"),
        ],
        check_random_call=partial(_check_random_call, op="box_iou", kind="iou"),
        benchmarks=Plan(
            cpu_rows=[
                beats(_row("box_iou", 100, 100), 8),
                beats(_row("box_iou", 1000, 1000), 6, FASTEST),
                beats(anchors, 6, FASTEST, headline=True),
            ],
            gpu_rows=[beats(beats(anchors, 1, "compile"), 15, headline=True)],
            small=_small("box_iou"),
            draws=[partial(_draw, ["box_iou"])],
            has_module=True,
        ),
    )


def _penalized_record(op, kind):
    expected = partial(reference.pairwise_iou, kind=kind)
    square = _row(op, 1000, 1000, BOTH)
    # GIoU stands for all three in the chart, and its one draw of the sweep picks among them.
    leads = kind == "giou"
    return OpRecord(
        name=op,
        position=31,
        sample=_sample,
        reference=expected,
        derivatives=Derivatives(
            of="both",
            points={"": (getattr(torchroi, op), (BOXES, OTHERS))},
            expected=expected if kind == "ciou" else None,  # CIoU holds its weight constant.
        ),
        matrix=True,
        bad_values=[BAD_COLUMNS],
        check_random_call=partial(_check_random_call, op=op, kind=kind),
        benchmarks=Plan(
            cpu_rows=[
                beats(square, 10, headline=leads),
                *(beats(_row(op, 900, 20, passes), 2) for passes in (FORWARD, BOTH)),
            ],
            gpu_rows=[square],
            small=_small(op),
            draws=[partial(_draw, list(PENALIZED))] if leads else [],
        ),
    )


RECORDS = [_plain_record(), *(_penalized_record(op, kind) for op, kind in PENALIZED.items())]
