"""The sweep's cases: seeded random shapes, dtypes, layouts and ways of calling each op."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from benchmarks import inputs, workloads
from benchmarks.cases import BACKWARD, BOTH, FORWARD, Case, case

# Estimates of torchvision's time, from its rates on one core, keep a case within this.
_LONGEST = 0.3
_MOST_FEATURES = 1 << 25
_DTYPES = (torch.float32, torch.float32, torch.float64, torch.float16, torch.bfloat16)
_BOX_LAYOUTS = ("contiguous", "contiguous", "sliced")
_MAP_LAYOUTS = ("contiguous", "channels_last", "sliced")
_HAVE_MODULES = ("pooling", "multiscale", "nms", "batched_nms", "box_iou")

# A case, and torchvision's estimated seconds for it.
Estimated = tuple[Case, float]


class _Dice(random.Random):
    def size(self, low: int, high: int) -> int:
        """Log-uniform, with the two ends more likely than chance would make them."""
        inside = round(math.exp(self.uniform(math.log(low), math.log(high))))
        return self.choices([low, inside, high], [1, 10, 1])[0]

    def shape(self, low: int, high: int) -> inputs.Size:
        height = self.size(low, high)
        return height, self.choice([height, height, self.size(low, high)])

    def storage(self, layouts: tuple[str, ...] = _BOX_LAYOUTS) -> dict[str, Any]:
        return {"dtype": self.choice(_DTYPES), "layout": self.choice(layouts)}

    def passes(self) -> tuple[str, int]:
        """Which passes run, and about how many forward passes torchvision's run of them costs."""
        return self.choice([(FORWARD, 1), (FORWARD, 1), (BACKWARD, 4), (BOTH, 4)])

    def overlaps(self, count: int) -> dict[str, Any]:
        threshold = self.choice([0.0, 1.0, 0.5, *(round(self.random(), 2) for _ in range(4))])
        arrangement = self.choice(["clustered", "clustered", *inputs.ARRANGEMENTS])
        settings = {"count": count, "threshold": threshold, "arrangement": arrangement}
        if arrangement == "clustered":
            settings["clusters"] = max(1, count // self.size(1, 100))
        return settings | self.storage()


def _pooling(op: str, dice: _Dice) -> Estimated:
    count, channels, batch = dice.size(1, 20_000), dice.size(1, 2048), dice.size(1, 16)
    map_size, output, stride = dice.shape(1, 2048), dice.shape(1, 256), dice.choice([1, 4, 16])
    side, (passes, cost) = dice.size(1, max(map_size)), dice.passes()
    settings: dict[str, Any] = {
        "op": op,
        "count": count,
        "batch": batch,
        "channels": channels,
        "map_size": map_size,
        "stride": stride,
        "output": output,
        "sides": (math.ceil(side * stride / 8), side * stride),
        "as_list": dice.random() < 0.3,
    }
    ratio = dice.choice([-1, -1, 1, 2, 2, 4]) if op == "roi_align" else -1
    if op == "roi_align":
        settings |= {"sampling_ratio": ratio, "aligned": dice.random() < 0.5}
    samples = math.prod(
        bins * ratio if ratio > 0 else bins + min(side / 2, length)
        for bins, length in zip(output, map_size, strict=True)
    )
    seconds = 6e-9 * cost * count * (channels + 2) * samples
    if batch * channels * math.prod(map_size) > _MOST_FEATURES:
        seconds = math.inf
    return case(workloads.pooling, passes, **settings, **dice.storage(_MAP_LAYOUTS)), seconds


def _multiscale(dice: _Dice) -> Estimated:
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
        **dice.storage(_MAP_LAYOUTS),
    )
    samples = math.prod(bins * ratio if ratio > 0 else bins + 30 for bins in output)
    fits = batch * channels * height * width / 12 <= _MOST_FEATURES
    return work, 8e-9 * cost * count * (channels + 2) * samples if fits else math.inf


def _nms(dice: _Dice) -> Estimated:
    count = dice.size(10, 1_000_000)
    return case(workloads.nms, **dice.overlaps(count)), 2e-9 * count**2


def _grouped_seconds(count: int, groups: int) -> float:
    return 2e-9 * count**2 / groups + groups * (3e-5 + 1e-9 * count)


def _batched_nms(dice: _Dice) -> Estimated:
    count, groups = dice.size(10, 1_000_000), dice.size(1, 1203)
    work = case(workloads.batched_nms, groups=groups, **dice.overlaps(count))
    return work, _grouped_seconds(count, groups)


def _padded_nms(dice: _Dice) -> Estimated:
    count, groups, batch = dice.size(10, 100_000), dice.size(1, 80), dice.size(1, 32)
    sizes = {"batch": batch, "groups": groups, "max_output": dice.size(1, 2000)}
    work = Case(workloads.padded_nms, sizes | dice.overlaps(count))
    return work, batch * _grouped_seconds(count, groups)


def _soft_nms(dice: _Dice) -> Estimated:
    count = dice.size(10, 2000)
    settings = dice.overlaps(count) | {"method": dice.choice(["linear", "gaussian"])}
    del settings["threshold"]
    return Case(workloads.soft_nms, settings), 1.5e-4 * count


def _iou_matrix(ops: tuple[str, ...], dice: _Dice) -> Estimated:
    op, rows, count = dice.choice(ops), dice.size(1, 300_000), dice.size(1, 300_000)
    passes, cost = dice.passes()
    work = case(workloads.iou_matrix, passes, op=op, rows=rows, count=count, **dice.storage())
    return work, (2e-8 if op == "box_iou" else 6e-8) * cost * rows * count


def _paired_iou(dice: _Dice) -> Estimated:
    count, kind = dice.size(1, 1_000_000), dice.choice(["iou", "giou", "diou", "ciou"])
    passes, cost = dice.passes()
    work = case(workloads.paired_iou, passes, count=count, kind=kind, **dice.storage())
    return work, 1e-7 * cost * count


def _match_boxes(dice: _Dice) -> Estimated:
    truths, count, low_quality = dice.size(1, 2000), dice.size(1, 1_000_000), dice.random() < 0.5
    work = case(
        workloads.match_boxes, truths=truths, count=count, low_quality=low_quality, **dice.storage()
    )
    return work, 2.5e-8 * truths * count


def _crop_masks(dice: _Dice) -> Estimated:
    count, truths, side = dice.size(1, 2000), dice.size(1, 100), dice.size(1, 112)
    image = dice.shape(32, 2048)
    settings = {"count": count, "truths": truths, "side": side, "image": image}
    settings |= dice.storage() | {"dtype": dice.choice([torch.bool, torch.uint8, torch.float32])}
    samples = math.prod(side + min(200, length) for length in image)
    seconds = 2e-8 * count * samples + 3e-9 * truths * math.prod(image)
    return Case(workloads.crop_masks, settings), seconds


def _paste_masks(dice: _Dice) -> Estimated:
    count, side, image = dice.size(1, 1000), dice.size(2, 112), dice.shape(32, 2048)
    settings = {"count": count, "side": side, "image": image, "threshold": dice.choice([0.5, None])}
    work = Case(workloads.paste_masks, settings | dice.storage())
    return work, count * (2e-4 + 4e-9 * math.prod(image))


# Case numbers go round this list, so an op that is in it twice gets twice the cases.
_FAMILIES: list[Callable[[_Dice], Estimated]] = [
    *[partial(_pooling, "roi_align")] * 3,
    *[partial(_pooling, "roi_pool")] * 2,
    _multiscale,
    *[_nms] * 3,
    _batched_nms,
    _padded_nms,
    _soft_nms,
    partial(_iou_matrix, ("box_iou",)),
    partial(_iou_matrix, ("generalized_box_iou", "distance_box_iou", "complete_box_iou")),
    _paired_iou,
    _match_boxes,
    _crop_masks,
    _paste_masks,
]


@dataclass(frozen=True)
class Drawn:
    number: int
    case: Case
    threads: int
    alone: bool  # too large for torchvision

    def __str__(self) -> str:
        return f"{self.case}, threads={self.threads}".replace("torch.", "")


def draw(number: int, seed: int) -> Drawn:
    """The same case for the same number and seed, whichever others are drawn."""
    dice = _Dice(f"{seed} {number}")
    family = _FAMILIES[number % len(_FAMILIES)]
    work, seconds = family(dice)
    while seconds > _LONGEST and family not in (_nms, _batched_nms):
        work, seconds = family(dice)
    has_module = work.builder.__name__ in _HAVE_MODULES or work.settings.get("op") in _HAVE_MODULES
    form = dice.choice(["function", "script", *["module"] * has_module])
    if form == "script" and not hasattr(torch.jit, "script"):
        form = "function"  # only after the draw, so that a seed gives the same work on any torch
    work = replace(work, form=form, seed=dice.getrandbits(32))
    return Drawn(number, work, threads=dice.choice([1, 2]), alone=seconds > _LONGEST)
