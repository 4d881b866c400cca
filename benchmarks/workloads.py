"""For each op: its inputs, our call, and the calls that do the same job without it.

Every builder takes `count`, the number of boxes, which is what the commands scale.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torchvision.ops
from torch import Tensor
from torchvision.models.detection._utils import Matcher
from torchvision.models.detection.roi_heads import paste_masks_in_image, project_masks_on_boxes
from torchvision.ops.boxes import _batched_nms_vanilla

import torchroi
from benchmarks import inputs
from benchmarks.agreement import require_agreement
from benchmarks.inputs import IMAGE, SIDES, Size


@dataclass(frozen=True)
class Rival:
    """Another way to do the job. `read` turns its result into ours, outside the timing."""

    call: partial[Any]
    read: Callable[[Any], Any] = lambda result: result


@dataclass(frozen=True)
class Workload:
    ours: partial[Any]
    # A name's first word is the library that the rival runs on.
    rivals: dict[str, Rival]
    # What replaces `ours`, and torchvision's call if there is a second, in the "module" form.
    modules: tuple[partial[Any], ...] = ()
    # How many leading arguments, of ours and of each rival's call, get a gradient.
    differentiable: int = 0
    check: Callable[[Any, Any], None] = require_agreement


def _shared_call(name: str, *args: Any, **options: Any) -> tuple[partial[Any], dict[str, Rival]]:
    """Our function and torchvision's of the same name."""
    ours, theirs = (
        partial(getattr(library, name), *args, **options) for library in (torchroi, torchvision.ops)
    )
    return ours, {"torchvision": Rival(theirs)}


def _arithmetic(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _rois(boxes: Tensor, batch: int, as_list: bool) -> Tensor | list[Tensor]:
    if as_list:
        return list(boxes.tensor_split(batch))
    images = torch.arange(len(boxes)) * batch // len(boxes)
    return torch.cat([images[:, None].to(boxes), boxes], 1)


def _binned_alike(boxes: Tensor, stride: int, output: Size) -> Tensor:
    """Which boxes get exact RoIPool bins from torchvision, whose bin edges are floats."""
    corners = (boxes / stride + 0.5).floor()
    alike = torch.ones(len(boxes), dtype=torch.bool)
    for axis, bins in enumerate(output[::-1]):
        size = (corners[:, axis + 2, None] - corners[:, axis, None] + 1).clamp(min=1)
        steps = torch.arange(bins + 1)
        # A tensor divisor, because CUDA multiplies by the reciprocal of a scalar one.
        rounded, exact = steps * (size / steps[-1]), steps * size.double() / steps[-1]
        alike &= (rounded.floor() == exact.floor())[:, :-1].all(1)
        alike &= (rounded.ceil() == exact.ceil())[:, 1:].all(1)
    return alike


def pooling(
    op: str,
    count: int,
    channels: int,
    map_size: Size,
    stride: int,
    output: Size,
    batch: int = 1,
    sides: Size = SIDES,
    as_list: bool = False,
    box_gradient: bool = False,
    dtype: torch.dtype = torch.float32,
    layout: str = "contiguous",
    **options: Any,
) -> Workload:
    """`roi_align` or `roi_pool`."""
    features = inputs.stored(torch.randn(batch, channels, *map_size), dtype, layout)
    image = (map_size[0] * stride, map_size[1] * stride)
    boxes = inputs.proposals(count, image=image, sides=sides).to(_arithmetic(dtype))
    if op == "roi_pool":
        # The last spare is one pixel, which any bin count divides alike.
        boxes = torch.cat([boxes, boxes.new_zeros(1, 4)])
        boxes = boxes[_binned_alike(boxes, stride, output)]
        boxes = boxes[torch.arange(count) % len(boxes)]
    args = (features, _rois(boxes, batch, as_list))
    options |= {"output_size": output, "spatial_scale": 1 / stride}
    module = {"roi_align": "RoIAlign", "roi_pool": "RoIPool"}[op]
    modules = tuple(
        partial(getattr(library, module)(**options), *args)
        for library in (torchroi, torchvision.ops)
    )
    return Workload(*_shared_call(op, *args, **options), modules, 1 + box_gradient)


def multiscale(
    count: int,
    channels: int,
    output: Size,
    sampling_ratio: int = 2,
    batch: int = 1,
    image: Size = IMAGE,
    levels: int = 4,
    dtype: torch.dtype = torch.float32,
    layout: str = "contiguous",
) -> Workload:
    """A feature pyramid from P2 upwards."""
    strides = [4 << level for level in range(levels)]
    maps = {
        f"stride {stride}": inputs.stored(
            torch.randn(batch, channels, image[0] // stride, image[1] // stride), dtype, layout
        )
        for stride in strides
    }
    boxes = _rois(inputs.proposals(count, image=image).to(_arithmetic(dtype)), batch, as_list=True)
    ours, theirs = (
        partial(
            library.MultiScaleRoIAlign(list(maps), output, sampling_ratio),
            maps,
            boxes,
            [image] * batch,
        )
        for library in (torchroi, torchvision.ops)
    )
    scales = [1 / stride for stride in strides]
    function = partial(
        torchroi.multiscale_roi_align, list(maps.values()), boxes, output, scales, sampling_ratio
    )
    return Workload(function, {"torchvision": Rival(theirs)}, (ours,), differentiable=1)


def _detections(
    count: int,
    arrangement: str = "clustered",
    snap: float = 0,
    dtype: torch.dtype = torch.float32,
    layout: str = "contiguous",
    **scene: Any,
) -> tuple[Tensor, Tensor]:
    """Boxes, on multiples of `snap` if it is given, and their scores."""
    if arrangement == "clustered":
        boxes = inputs.proposals(count, **scene)
    else:
        boxes = inputs.ARRANGEMENTS[arrangement](count)
    if snap:
        boxes = (boxes / snap).round() * snap
    scores = inputs.stored(inputs.scores(count), _arithmetic(dtype), layout)
    return inputs.stored(boxes, dtype, layout), scores


def _as_float32(threshold: float) -> float:
    """torchvision compares in float64 and we in float32; this threshold means the same to both."""
    return torch.tensor(threshold).item()


def nms(count: int, threshold: float, **scene: Any) -> Workload:
    args, threshold = _detections(count, **scene), _as_float32(threshold)
    module = partial(torchroi.NMS(threshold), *args)
    return Workload(*_shared_call("nms", *args, threshold), (module,))


def batched_nms(count: int, groups: int, threshold: float, **scene: Any) -> Workload:
    boxes, scores = _detections(count, **scene)
    idxs, threshold = torch.randint(groups, (count,)), _as_float32(threshold)
    ours, rivals = _shared_call("batched_nms", boxes, scores, idxs, threshold)
    # torchvision may separate groups by shifting them, which rounds the coordinates. Its public
    # call is the one timed, and its exact loop over groups is the one we must equal.
    exact = Rival(
        rivals["torchvision"].call,
        lambda _: _batched_nms_vanilla(boxes.to(scores.dtype), scores, idxs, threshold),
    )
    module = partial(torchroi.NMS(threshold), boxes, scores, idxs)
    return Workload(ours, {"torchvision": exact}, (module,))


def padded_nms(
    count: int, batch: int, groups: int, threshold: float, max_output: int, **scene: Any
) -> Workload:
    images = [_detections(count, **scene) for _ in range(batch)]
    boxes, scores = (torch.stack(part) for part in zip(*images, strict=True))
    idxs, threshold = torch.randint(groups, (batch, count)), _as_float32(threshold)

    def loop(function: Callable[..., Tensor], *tensors: Tensor) -> list[Tensor]:
        return [function(*image, threshold)[:max_output] for image in zip(*tensors, strict=True)]

    def pad(kept: list[Tensor]) -> tuple[Tensor, Tensor]:
        rows = [torch.nn.functional.pad(row, (0, max_output - len(row)), value=-1) for row in kept]
        return torch.stack(rows), idxs.new_tensor([len(row) for row in kept])

    early_stop = partial(torchroi.batched_nms, max_output=max_output)
    rivals = {
        "torchvision": Rival(
            partial(loop, torchvision.ops.batched_nms, boxes, scores, idxs),
            lambda _: pad(loop(_batched_nms_vanilla, boxes.to(scores.dtype), scores, idxs)),
        ),
        "torchroi loop": Rival(partial(loop, early_stop, boxes, scores, idxs), pad),
    }
    return Workload(
        partial(torchroi.padded_nms, boxes, scores, threshold, max_output, idxs), rivals
    )


def _soft_nms_loop(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    method: str,
    sigma: float,
    score_threshold: float,
) -> tuple[Tensor, Tensor]:
    """Soft-NMS as users write it on torchvision, which has none."""
    remaining = torch.arange(len(boxes), device=boxes.device)
    picks, decayed = [], []
    while (alive := scores > score_threshold).any():
        remaining, scores = remaining[alive], scores[alive]
        best = scores.argmax()
        picks.append(remaining[best])
        decayed.append(scores[best].clone())
        iou = torchvision.ops.box_iou(boxes[picks[-1]][None], boxes[remaining])[0].nan_to_num_()
        if method == "gaussian":
            scores = scores * torch.exp(-iou * iou / sigma)
        else:
            scores = scores * torch.where(iou > iou_threshold, 1 - iou, 1)
        scores[best] = -math.inf
    return torch.stack(picks), torch.stack(decayed)


def soft_nms(count: int, method: str, **scene: Any) -> Workload:
    # OpenCV takes whole pixels only, and with those an IoU can equal a rounder threshold.
    args = _detections(count, snap=1, **scene)
    options: dict[str, Any]
    options = {"iou_threshold": 0.30001, "method": method, "sigma": 0.5, "score_threshold": 1e-3}

    def check(ours: Any, theirs: Any) -> None:
        # By box, since rounding reorders near ties and drops scores close to the threshold.
        by_box = [
            scores.new_zeros(count).scatter(0, picks, scores) for picks, scores in (ours, theirs)
        ]
        require_agreement(by_box[0], by_box[1], tolerance=2e-3)

    rivals = {"torchvision": Rival(partial(_soft_nms_loop, *args, **options))}
    ours = partial(torchroi.soft_nms, *args, **options)
    return Workload(ours, rivals, differentiable=2, check=check)


def _truths_and_boxes(
    truths: int, count: int, dtype: torch.dtype = torch.float32, layout: str = "contiguous"
) -> tuple[Tensor, Tensor]:
    """With `count >= truths`, every ground truth overlaps some box."""
    scene = inputs.objects(max(truths, count // 10))
    boxes = inputs.around(scene, count)
    return inputs.stored(scene[:truths], dtype, layout), inputs.stored(boxes, dtype, layout)


def iou_matrix(op: str, rows: int, count: int, **storage: Any) -> Workload:
    args = _truths_and_boxes(rows, count, **storage)
    modules = (partial(torchroi.BoxIoU(), *args),) if op == "box_iou" else ()
    return Workload(*_shared_call(op, *args), modules, differentiable=2)


def _paired_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    intersection, union = torchvision.ops._utils._loss_inter_union(boxes1, boxes2)
    return intersection / union


def paired_iou(
    count: int, kind: str, dtype: torch.dtype = torch.float32, layout: str = "contiguous"
) -> Workload:
    targets = inputs.objects(count)
    args = (
        inputs.stored(inputs.jittered(targets), dtype, layout),
        inputs.stored(targets, dtype, layout),
    )
    loss = {
        "giou": torchvision.ops.generalized_box_iou_loss,
        "diou": torchvision.ops.distance_box_iou_loss,
        "ciou": torchvision.ops.complete_box_iou_loss,
    }.get(kind)
    theirs = _paired_iou if loss is None else lambda *boxes: 1 - loss(*boxes)
    ours = partial(torchroi.paired_box_iou, *args, kind=kind)
    return Workload(ours, {"torchvision": Rival(partial(theirs, *args))}, differentiable=2)


def match_boxes(truths: int, count: int, low_quality: bool = True, **storage: Any) -> Workload:
    args = _truths_and_boxes(truths, count, **storage)
    # torchvision promotes every box for a ground truth that overlaps none.
    low_quality &= count >= truths
    matcher = Matcher(0.7, 0.3, low_quality)
    theirs = partial(lambda *boxes: matcher(torchvision.ops.box_iou(*boxes)), *args)
    return Workload(
        partial(torchroi.match_boxes, *args, 0.7, 0.3, low_quality),
        {"torchvision": Rival(theirs)},
        check=lambda ours, matches: require_agreement(ours[0], matches),
    )


def crop_masks(
    count: int,
    truths: int,
    side: int = 28,
    image: Size = (800, 1333),
    dtype: torch.dtype = torch.uint8,
    layout: str = "contiguous",
) -> Workload:
    scene, indices = inputs.objects(truths, image), torch.randint(truths, (count,))
    args = (
        inputs.stored(inputs.masks(scene, image), dtype, layout),
        inputs.jittered(scene[indices], image),
        indices,
    )
    theirs = partial(project_masks_on_boxes, *args, side)
    ours = partial(torchroi.crop_masks, *args, (side, side), aligned=False)
    return Workload(ours, {"torchvision": Rival(theirs)})


def paste_masks(
    count: int,
    threshold: float | None = 0.5,
    side: int = 28,
    image: Size = (800, 1333),
    dtype: torch.dtype = torch.float32,
    layout: str = "contiguous",
) -> Workload:
    masks = inputs.stored(torch.rand(count, side, side), dtype, layout)
    boxes = inputs.objects(count, image).to(_arithmetic(dtype))

    def paste(masks: Tensor, threshold: float | None) -> Tensor:
        soft = paste_masks_in_image(masks[:, None], boxes, image)[:, 0]
        return soft if threshold is None else soft >= threshold

    def check(ours: Tensor, theirs: Tensor) -> None:
        if threshold is not None and not torch.equal(ours, theirs):
            # Rounding may put a pixel that is next to the threshold on either side of it.
            close = paste(masks.to(boxes.dtype), None).sub_(threshold).abs_() < 1e-4
            ours, theirs = ours | close, theirs | close
        require_agreement(ours, theirs)

    ours = partial(torchroi.paste_masks, masks, boxes, image, threshold, aligned=False)
    return Workload(ours, {"torchvision": Rival(partial(paste, masks, threshold))}, check=check)
