"""Call every op once on small inputs, forward and backward: the program for compute-sanitizer."""

import argparse
from collections.abc import Sequence

import torch

from benchmarks import workloads
from benchmarks.cases import BOTH, Case, Contest, case

_MAP = {"count": 9, "batch": 2, "channels": 5, "map_size": (13, 19), "stride": 16, "output": (3, 2)}
_IMAGE = (64, 96)

SMALL_CASES = {
    "roi_align": case(workloads.pooling, BOTH, op="roi_align", sampling_ratio=-1, **_MAP),
    "roi_pool": case(workloads.pooling, BOTH, op="roi_pool", **_MAP),
    "multiscale_roi_align": case(
        workloads.multiscale, BOTH, count=9, channels=5, output=(3, 2), image=(256, 320), levels=3
    ),
    "nms": case(workloads.nms, count=70, threshold=0.5),
    "batched_nms": case(workloads.batched_nms, count=70, groups=3, threshold=0.5),
    "padded_nms": case(
        workloads.padded_nms, count=70, batch=2, groups=3, threshold=0.5, max_output=20
    ),
    "soft_nms": case(workloads.soft_nms, BOTH, count=35, method="gaussian"),
    **{
        op: case(workloads.iou_matrix, BOTH, op=op, rows=5, count=35)
        for op in ("box_iou", "generalized_box_iou", "distance_box_iou", "complete_box_iou")
    },
    "paired_box_iou": case(workloads.paired_iou, BOTH, count=35, kind="ciou"),
    "match_boxes": case(workloads.match_boxes, truths=5, count=70),
    "crop_masks": case(workloads.crop_masks, count=5, truths=3, side=7, image=_IMAGE),
    "paste_masks": case(workloads.paste_masks, count=3, side=7, image=_IMAGE),
}


def _variants() -> list[Case]:
    """The small cases, and changes to them that reach other kernels or cross their tiles."""
    pooling = [SMALL_CASES[op] for op in ("roi_align", "roi_pool", "multiscale_roi_align")]
    pooling.append(SMALL_CASES["roi_align"].changed(box_gradient=True, sampling_ratio=2))
    return [
        *SMALL_CASES.values(),
        *(
            small.changed(layout=layout, dtype=dtype, channels=channels)
            for small in pooling
            for layout in ("contiguous", "channels_last")
            for dtype, channels in ((torch.float32, 72), (torch.float16, 72), (torch.float64, 3))
        ),
        *(small.scaled(30) for small in SMALL_CASES.values()),
        # Long bins, many bins, and more RoIs than a backward block scans at once.
        *(
            SMALL_CASES[op].changed(**settings)
            for op in ("roi_align", "roi_pool")
            for settings in (
                {
                    "count": 2,
                    "map_size": (300, 310),
                    "stride": 1,
                    "sides": (280, 300),
                    "output": (1, 1),
                },
                {"count": 3, "output": (40, 35)},
                {"count": 1100},
            )
        ),
        SMALL_CASES["batched_nms"].changed(count=9000),
        SMALL_CASES["paste_masks"].changed(threshold=None),
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.every_op", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args(argv).device
    for variant in _variants():
        print(variant, flush=True)
        Contest(variant, device).ours()
        if device == "cuda":
            torch.cuda.synchronize()  # so that a fault is reported under the case that caused it


if __name__ == "__main__":
    main()
