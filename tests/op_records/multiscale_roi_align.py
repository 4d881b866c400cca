"""multiscale_roi_align."""

import math
from functools import partial

import inputs
import reference
import torch

import torchroi
from benchmarks.cases import BOTH, Case, case
from benchmarks.dice import MAP_LAYOUTS, MOST_FEATURES
from benchmarks.plan import Plan
from benchmarks.rows import Row, backward, beats, with_channels_last
from benchmarks.workloads import pooling as workloads

from ._pooling import (
    BAD_OUTPUT_SIZES,
    BAD_ROIS,
    BAD_SAMPLING_RATIO,
    HEADS,
    check_random_pooling,
    in_each_storage,
)
from ._record import Derivatives, OpRecord
from ._samples import BOXES, MAPS

COARSE_MAPS = inputs.features(2, 2, 2, 2, seed=1, dtype=torch.float64)


def _sample(scene):
    return {
        "features": [scene.maps(), scene.maps(stride=2)],
        "boxes": scene.rois,
        "output_size": (3, 2),
        "scales": [1.0, 0.5],
        "canonical_scale": scene.side // 4,
        "canonical_level": 1,
    }


def _reference(features, boxes, **options):
    return reference.multiscale_roi_align(features, boxes, **options)


def _on_two_levels(fine, coarse, boxes):
    levels = [fine, coarse], [boxes[:1], boxes[1:]], (1, 2), [0.9, 0.45]
    return torchroi.multiscale_roi_align(*levels, canonical_scale=2, canonical_level=0)


def _row(count, side, batch):
    settings = {"count": count, "channels": 256, "output": (side, side), "batch": batch}
    name = f"MultiScaleRoIAlign {batch}×256×P2–P5, {count:,} RoIs, {side}×{side}"
    return Row(name, Case(workloads.multiscale, settings, form="module"))


def _draw(dice):
    count, channels, batch = dice.size(1, 20_000), dice.size(1, 2048), dice.size(1, 8)
    height, width = (64 * side for side in dice.shape(1, 32))
    output, ratio, (passes, cost) = dice.shape(1, 56), dice.choice([-1, 2, 2]), dice.passes()
    work = case(
        workloads.multiscale,
        passes,
        count=count,
        batch=batch,
        channels=channels,
        image=(height, width),
        levels=dice.randint(1, 5),
        output=output,
        sampling_ratio=ratio,
        **dice.storage(MAP_LAYOUTS),
    )
    samples = math.prod(bins * ratio if ratio > 0 else bins + 30 for bins in output)
    fits = batch * channels * height * width / 12 <= MOST_FEATURES
    return work, 8e-9 * cost * count * (channels + 2) * samples if fits else math.inf


def _plan():
    cpu = beats(_row(1000, 7, batch=1), 20, headline=True)
    gpu = [beats(_row(*head, batch=2), 6, headline=True) for head in HEADS]
    small = case(
        workloads.multiscale, BOTH, count=9, channels=5, output=(3, 2), image=(256, 320), levels=3
    )
    return Plan(
        cpu_rows=[cpu, backward(cpu, 25, BOTH)],
        gpu_rows=with_channels_last([*gpu, *(backward(forward, 4) for forward in gpu)]),
        small=small,
        variants=in_each_storage(small),
        draws=[_draw],
        has_module=True,
    )


RECORDS = [
    OpRecord(
        name="multiscale_roi_align",
        position=12,
        sample=_sample,
        reference=_reference,
        derivatives=Derivatives(
            of="features, boxes",
            second="features",
            points={"": (_on_two_levels, (MAPS, COARSE_MAPS, BOXES))},
        ),
        onnx=True,
        features="features",
        dtype_follows_boxes=False,
        threaded_count=400,
        bad_values=[
            *BAD_OUTPUT_SIZES,
            *BAD_ROIS,
            BAD_SAMPLING_RATIO,
            ("features", [], "0"),
            ("features", [torch.zeros(2, 3, 4, 4), torch.zeros(2, 7, 2, 2)], "3", "7"),
            ("features", [torch.zeros(2, 3, 4, 4), torch.zeros(5, 3, 2, 2)], "2", "5"),
            ("scales", [1.0, 0.5, 0.25], "level", "0.25"),
            ("scales", [1.0, 0.0], "0"),
            ("scales", [1.0, -0.5], "-0.5"),
            ("scales", [math.nan, 0.5], "nan"),
            ("canonical_scale", 0, "0"),
        ],
        check_random_call=partial(check_random_pooling, op="multiscale_roi_align"),
        benchmarks=_plan(),
    )
]
