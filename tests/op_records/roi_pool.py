"""roi_pool."""

from functools import partial

import inputs
import reference
import torch

import torchroi
from benchmarks.cases import BOTH
from benchmarks.plan import Plan
from benchmarks.rows import FASTEST, backward, beats, with_channels_last

from ._pooling import (
    BAD_MAPS,
    BAD_OUTPUT_SIZES,
    BAD_ROIS,
    check_random_pooling,
    draw_pooling,
    in_each_storage,
    in_extreme_shapes,
    indexed,
    pooling_row,
    sample_on_one_map,
    small_pooling,
    with_op_names,
)
from ._record import Derivatives, OpRecord
from ._samples import BOXES, MAPS


def _with_index(maps, boxes):
    return torchroi.roi_pool(maps, indexed(boxes), 2)


def _plan():
    row = pooling_row("roi_pool", (1, 512, 16), 300, 7)
    cpu = beats(row, 2, FASTEST, headline=True)
    gpu = beats(row, 2, headline=True)
    small = small_pooling("roi_pool")
    return Plan(
        cpu_rows=with_channels_last([cpu, backward(cpu, 12, BOTH)]),
        gpu_rows=[*with_channels_last([gpu]), backward(gpu, 1)],
        small=small,
        variants=[*in_each_storage(small), *in_extreme_shapes(small)],
        draws=[partial(draw_pooling, "roi_pool")] * 2,
        has_module=True,
        saved_bytes=4,  # the argmax
    )


RECORDS = [
    OpRecord(
        name="roi_pool",
        position=11,
        sample=sample_on_one_map,
        reference=with_op_names(reference.roi_pool),
        derivatives=Derivatives(
            of="features; zero for boxes",
            second="features",
            points={"": (_with_index, (MAPS, BOXES))},
            constant_in_boxes=True,
        ),
        onnx=True,
        modules=[("RoIPool", {"output_size": 2, "spatial_scale": 0.5})],
        features="input",
        dtype_follows_boxes=False,
        threaded_count=400,
        bad_values=[
            *BAD_OUTPUT_SIZES,
            *BAD_ROIS,
            *BAD_MAPS,
            ("input", torch.zeros(1).expand(2, 1, 2**16, 2**15), "32768"),
        ],
        check_random_call=partial(check_random_pooling, op="roi_pool"),
        other_form={"boxes": [inputs.boxes(2)] * 2},
        benchmarks=_plan(),
    )
]
