"""Hard and soft NMS."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torchroi
from benchmarks import inputs, peers
from benchmarks.agreement import require_agreement
from benchmarks.workloads import Rival, Workload, arithmetic, shared_call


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
    scores = inputs.stored(inputs.scores(count), arithmetic(dtype), layout)
    return inputs.stored(boxes, dtype, layout), scores


def _as_float32(threshold: float) -> float:
    """torchvision compares in float64 and we in float32; this threshold means the same to both."""
    return torch.tensor(threshold).item()


def nms(count: int, threshold: float, **scene: Any) -> Workload:
    args, threshold = _detections(count, **scene), _as_float32(threshold)
    module = partial(torchroi.NMS(threshold), *args)
    return Workload(*shared_call("nms", *args, threshold), (module,), adapters=peers.NMS)


def batched_nms(count: int, groups: int, threshold: float, **scene: Any) -> Workload:
    from torchvision.ops.boxes import _batched_nms_vanilla

    boxes, scores = _detections(count, **scene)
    idxs, threshold = torch.randint(groups, (count,)), _as_float32(threshold)
    ours, rivals = shared_call("batched_nms", boxes, scores, idxs, threshold)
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
    import torchvision
    from torchvision.ops.boxes import _batched_nms_vanilla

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
    import torchvision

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
    return Workload(ours, rivals, differentiable=2, check=check, adapters=peers.SOFT_NMS)
