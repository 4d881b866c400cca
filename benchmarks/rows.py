"""The benchmark's tables: each row's work, and the least speed-up that it must show."""

from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks import workloads
from benchmarks.cases import BACKWARD, BOTH, FORWARD, Case, case

TORCHVISION = "torchvision"
FASTEST = "fastest peer"


@dataclass(frozen=True)
class Row:
    name: str
    case: Case
    # The least speed-up over a rival, by its name, or over FASTEST.
    targets: dict[str, float] = field(default_factory=dict)
    # Headline rows are charted, and measured at ten times their size.
    headline: bool = False
    # Libraries that would take many seconds here and cannot come first.
    without: tuple[str, ...] = ()


def _backward(row: Row, target: float, passes: str = BACKWARD) -> Row:
    backward = replace(row.case, passes=passes)
    return Row(f"{row.name}, {passes}", backward, {TORCHVISION: target}, row.headline)


def _with_channels_last(rows: list[Row]) -> list[Row]:
    targets = {TORCHVISION: 2.0, "torchroi NCHW": 1.0}
    return rows + [
        Row(f"{row.name}, channels-last", row.case.changed(layout="channels_last"), targets)
        for row in rows
    ]


def _pooling(op: str, shape: tuple[int, int, int], count: int, side: int, **more: Any) -> Row:
    """`shape` is the batch, the channels and the stride of a map of an 800×1344 image."""
    batch, channels, stride = shape
    height, width = 800 // stride, 1344 // stride
    sizes = {"batch": batch, "channels": channels, "map_size": (height, width), "stride": stride}
    settings = {"op": op, "count": count, "output": (side, side), **sizes, **more}
    name = f"{op} {batch}×{channels}×{height}×{width}, {count:,} RoIs, {side}×{side}"
    return Row(name, Case(workloads.pooling, settings))


def _multiscale(count: int, side: int, batch: int) -> Row:
    settings = {"count": count, "channels": 256, "output": (side, side), "batch": batch}
    name = f"MultiScaleRoIAlign {batch}×256×P2–P5, {count:,} RoIs, {side}×{side}"
    return Row(name, Case(workloads.multiscale, settings, form="module"))


def _nms(count: int, clusters: int, threshold: float, **scene: Any) -> Row:
    work = case(workloads.nms, count=count, clusters=clusters, threshold=threshold, **scene)
    return Row(f"nms {count:,} boxes", work)


def _batched_nms(count: int, groups: int, threshold: float, **scene: Any) -> Row:
    settings = {"count": count, "clusters": 200, "groups": groups, "threshold": threshold, **scene}
    name = f"batched_nms {count:,} boxes, {groups} groups"
    return Row(name, Case(workloads.batched_nms, settings))


def _padded_nms(count: int, groups: int, max_output: int, **scene: Any) -> Row:
    sizes = {"count": count, "clusters": 200, "batch": 8, "groups": groups}
    work = Case(workloads.padded_nms, sizes | {"threshold": 0.5, "max_output": max_output} | scene)
    name = f"padded_nms 8×{count:,} boxes, {groups} groups, best {max_output:,}"
    return Row(name, work, {"torchroi loop": 1})


def _soft_nms(count: int, method: str) -> Row:
    work = case(workloads.soft_nms, count=count, clusters=count // 30, method=method)
    return Row(f"soft_nms {count:,} boxes, {method}", work)


def _iou(op: str, rows: int, count: int, passes: str = FORWARD) -> Row:
    name = f"{op} {rows:,}×{count:,}" + ("" if passes == FORWARD else f", {passes}")
    return Row(name, case(workloads.iou_matrix, passes, op=op, rows=rows, count=count))


def _paired_iou(count: int, kind: str) -> Row:
    work = case(workloads.paired_iou, BOTH, count=count, kind=kind)
    return Row(f"paired_box_iou {kind}, {count:,} pairs, {BOTH}", work)


def _beats(row: Row, target: float, rival: str = TORCHVISION, headline: bool = False) -> Row:
    return replace(row, targets=row.targets | {rival: target}, headline=headline)


_IOU_FAMILY = ("generalized_box_iou", "distance_box_iou", "complete_box_iou")
_ROI_POOL = _pooling("roi_pool", (1, 512, 16), 300, 7)
_ANCHOR_IOU = _iou("box_iou", 50, 268_569)
_MATCH = Row("match_boxes 50×268,569", case(workloads.match_boxes, truths=50, count=268_569))
_PASTE = Row("paste_masks 100 into 800×1333", case(workloads.paste_masks, count=100))
_CROP = Row("crop_masks 128 from 20×800×1333", case(workloads.crop_masks, count=128, truths=20))


def cpu_rows() -> list[Row]:
    aligns = [
        _pooling("roi_align", (1, 256, 4), 1000, 7, sides=(16, 112), sampling_ratio=2),
        _pooling("roi_align", (2, 256, 8), 256, 14, sides=(16, 224), sampling_ratio=2),
        _pooling("roi_align", (1, 1024, 16), 300, 14, sampling_ratio=-1),
    ]
    aligns = [_beats(row, 10, FASTEST, headline=row is aligns[0]) for row in aligns]
    pool = _beats(_ROI_POOL, 2, FASTEST, headline=True)
    pooling = [*aligns, *(_backward(row, 40) for row in aligns), pool, _backward(pool, 12, BOTH)]
    multiscale = _beats(_multiscale(1000, 7, batch=1), 20, headline=True)
    scattered = _nms(100_000, 100_000, 0.5, image=(10_000, 10_000), sides=(16, 64))
    return [
        *_with_channels_last(pooling),
        multiscale,
        _backward(multiscale, 25, BOTH),
        _beats(_nms(100, 10, 0.5), 3),
        _beats(_nms(1000, 30, 0.5), 3, FASTEST, headline=True),
        _beats(_nms(2000, 200, 0.7), 4, FASTEST),
        _beats(_nms(12_000, 400, 0.7), 4, FASTEST, headline=True),
        replace(_beats(scattered, 15, FASTEST), without=("onnxruntime",)),
        _beats(_batched_nms(4741, 5, 0.7), 25),
        _beats(_batched_nms(5000, 80, 0.5), 25, headline=True),
        _padded_nms(4741, 5, 1000),
        replace(_padded_nms(2000, 80, 100), headline=True),
        *(
            _beats(_soft_nms(count, method), 2, FASTEST, (count, method) == (1000, "gaussian"))
            for count in (1000, 10_000)
            for method in ("linear", "gaussian")
        ),
        _beats(_iou("box_iou", 100, 100), 8),
        _beats(_iou("box_iou", 1000, 1000), 6, FASTEST),
        _beats(_ANCHOR_IOU, 6, FASTEST, headline=True),
        *(
            _beats(_iou(op, 1000, 1000, BOTH), 10, headline=op == _IOU_FAMILY[0])
            for op in _IOU_FAMILY
        ),
        *(_beats(_iou(op, 900, 20, passes), 2) for op in _IOU_FAMILY for passes in (FORWARD, BOTH)),
        *(
            _beats(_paired_iou(count, kind), 2, headline=(count, kind) == (10_000, "giou"))
            for kind in ("giou", "diou", "ciou")
            for count in (100, 10_000)
        ),
        _beats(_MATCH, 60, headline=True),
        _beats(_PASTE, 12, headline=True),
        _beats(_CROP, 10, headline=True),
    ]


def gpu_rows() -> list[Row]:
    heads = ((1024, 7), (256, 14))
    aligns = [
        _beats(_pooling("roi_align", (2, 256, 4), *head, sides=(16, 112), sampling_ratio=2), 3)
        for head in heads
    ]
    aligns += [_beats(_multiscale(*head, batch=2), 6, headline=True) for head in heads]
    pool = _beats(_ROI_POOL, 2, headline=True)
    # Quarter pixels make areas exact, so torchvision's fused multiply-adds decide as we do.
    exact = {"snap": 0.25}
    suppressions = [
        _nms(1000, 30, 0.5, **exact),
        _nms(2000, 200, 0.7, **exact),
        _nms(12_000, 400, 0.7, **exact),
        _batched_nms(1000, 80, 0.5, **exact),
        _batched_nms(4741, 5, 0.7, **exact),
        _batched_nms(12_000, 80, 0.5, **exact),
    ]
    return [
        *_with_channels_last([*aligns, *(_backward(row, 4) for row in aligns), pool]),
        _backward(pool, 1),
        *(_beats(row, 4, headline=True) for row in suppressions),
        _padded_nms(2000, 80, 100, **exact),
        _soft_nms(1000, "gaussian"),
        _beats(_beats(_ANCHOR_IOU, 1, "compile"), 15, headline=True),
        *(_iou(op, 1000, 1000, BOTH) for op in _IOU_FAMILY),
        _paired_iou(10_000, "giou"),
        _beats(_MATCH, 20, headline=True),
        _beats(_PASTE, 20, headline=True),
        _CROP,
    ]
