"""roi_align."""

from functools import partial

import inputs
import reference
import torch

import torchroi
from benchmarks.plan import Plan
from benchmarks.rows import FASTEST, backward, beats, with_channels_last

from ._pooling import (
    BAD_MAPS,
    BAD_OUTPUT_SIZES,
    BAD_ROIS,
    BAD_SAMPLING_RATIO,
    HEADS,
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
    return torchroi.roi_align(maps, indexed(boxes), (1, 2), 0.7)


def _aligned_list(maps, boxes):
    return torchroi.roi_align(maps, [boxes], (2, 1), 0.9, 2, True)


def _plan():
    row = partial(pooling_row, "roi_align")
    cpu = [
        beats(
            row((1, 256, 4), 1000, 7, sides=(16, 112), sampling_ratio=2), 10, FASTEST, headline=True
        ),
        beats(row((2, 256, 8), 256, 14, sides=(16, 224), sampling_ratio=2), 10, FASTEST),
        beats(row((1, 1024, 16), 300, 14, sampling_ratio=-1), 10, FASTEST),
    ]
    gpu = [beats(row((2, 256, 4), *head, sides=(16, 112), sampling_ratio=2), 3) for head in HEADS]
    small = small_pooling("roi_align", sampling_ratio=-1)
    return Plan(
        cpu_rows=with_channels_last([*cpu, *(backward(forward, 40) for forward in cpu)]),
        gpu_rows=with_channels_last([*gpu, *(backward(forward, 4) for forward in gpu)]),
        small=small,
        variants=[
            *in_each_storage(small),
            *in_each_storage(small.changed(box_gradient=True, sampling_ratio=2)),
            *in_extreme_shapes(small),
        ],
        draws=[partial(draw_pooling, "roi_align")] * 3,
        has_module=True,
    )


RECORDS = [
    OpRecord(
        name="roi_align",
        position=10,
        sample=sample_on_one_map,
        reference=with_op_names(reference.roi_align),
        derivatives=Derivatives(
            of="features, boxes",
            second="features",
            points={
                "": (_with_index, (MAPS, BOXES)),
                "aligned": (_aligned_list, (MAPS.to(memory_format=torch.channels_last), BOXES)),
            },
        ),
        onnx=True,
        modules=[
            ("RoIAlign", {"output_size": (2, 4), "spatial_scale": 1, "sampling_ratio": 3}),
            (
                "RoIAlign",
                {"output_size": 2, "spatial_scale": 0.9, "sampling_ratio": 0, "aligned": True},
            ),
        ],
        features="input",
        dtype_follows_boxes=False,
        threaded_count=400,
        bad_values=[*BAD_OUTPUT_SIZES, *BAD_ROIS, *BAD_MAPS, BAD_SAMPLING_RATIO],
        check_random_call=partial(check_random_pooling, op="roi_align"),
        other_form={"boxes": [inputs.boxes(2)] * 2},
        benchmarks=_plan(),
    )
]
