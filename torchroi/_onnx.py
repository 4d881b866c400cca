"""The ops in standard ONNX operators. While ``torch.onnx.export`` runs, they stand in for ours."""

import math

import torch
from torch import Tensor

from ._types import IntOrPair


def _in_onnx_export() -> bool:
    return torch.onnx.is_in_onnx_export()


# The exporter retries under Dynamo, which takes that call for False unless told to run it. This is
# what torch.compiler.assume_constant_result does, without the second it takes to import Dynamo.
_in_onnx_export._dynamo_marked_constant = True  # type: ignore[attr-defined]


def exporting() -> bool:
    if not torch.jit.is_scripting():
        # The first test is much the cheaper.
        return torch.compiler.is_exporting() and _in_onnx_export()
    return False


def refuse(op: str) -> None:
    if exporting():
        raise NotImplementedError(f"{op}: has no ONNX form; use torch.export or TorchScript")


def _unknown_size(tensor: Tensor) -> int:
    """A fresh symbol, for a dimension that only the runtime will know. Its value is never read."""
    return tensor.flatten().nonzero().size(0)


def _constant(value: float, like: Tensor) -> Tensor:
    return torch.tensor([value], device=like.device)


@torch.jit.unused
def nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor | None,
    iou_threshold: float,
    score_threshold: float | None,
    max_output: int | None,
) -> Tensor:
    if not iou_threshold >= 0:
        raise ValueError(f"nms: iou_threshold must be a number, at least 0, got {iou_threshold}")
    # ONNX leaves the order of ties and NaN open, so it is given ranks in place of scores.
    wide = scores.double()
    order = wide.where(~wide.isnan(), -math.inf).topk(scores.size(0)).indices
    order = order[wide[order].isnan().float().topk(scores.size(0), largest=False).indices]
    ranks = (scores.size(0) - torch.arange(scores.size(0), device=scores.device)).float()[None]
    if score_threshold is not None:
        ranks = ranks * (scores > score_threshold)[order]
    if idxs is not None:
        groups = torch.onnx.ops.symbolic(
            "Unique", [idxs.long()], dtype=torch.int64, shape=[_unknown_size(idxs)]
        )
        # A spare row, since runtimes refuse a tensor with no classes.
        ranks = torch.cat([ranks * (groups[:, None] == idxs[order]), ranks * 0])
    # ONNX would turn an inverted box the right way round.
    boxes = boxes.float()[order]
    sides = boxes[:, 2:] - boxes[:, :2]
    usable = (sides > 0) & (sides < math.inf)
    boxes = boxes.where(usable[:, :1] & usable[:, 1:], 0)
    most = 2**30 if max_output is None else max_output
    limits = [_constant(value, boxes) for value in (most, min(iou_threshold, 1.0), 0.5)]
    selected = torch.onnx.ops.symbolic(
        "NonMaxSuppression",
        [boxes[None], ranks[None], *limits],
        dtype=torch.int64,
        shape=[_unknown_size(scores), 3],
    )[:, 2]
    kept = torch.zeros_like(order).scatter(0, selected, torch.ones_like(selected))
    keep = order[kept.nonzero()[:, 0]]
    return keep if max_output is None else keep[:max_output]


@torch.jit.unused
def box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str) -> Tensor:
    if fmt not in ("xyxy", "xywh", "cxcywh"):
        raise ValueError(f'box_iou: fmt must be "xyxy", "xywh" or "cxcywh", got "{fmt}"')
    dtype = torch.float64 if torch.float64 in (boxes1.dtype, boxes2.dtype) else torch.float32

    def measure(boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        low, high = boxes[..., :2].to(dtype), boxes[..., 2:].to(dtype)
        if fmt != "xyxy":
            low, high = (low, low + high) if fmt == "xywh" else (low - high / 2, low + high / 2)
        return low, high, (high - low)[..., 0] * (high - low)[..., 1]

    low1, high1, area1 = measure(boxes1.unsqueeze(-2))
    low2, high2, area2 = measure(boxes2.unsqueeze(-3))
    sides = (high1.minimum(high2) - low1.maximum(low2)).clamp(min=0)
    intersection = sides[..., 0] * sides[..., 1]
    union = area1 + area2 - intersection
    return intersection / torch.where(union <= 0, 1, union)


def _pool(
    name: str, input: Tensor, rois: Tensor, output_size: list[int], attributes: dict
) -> Tensor:
    """Runs RoiAlign or MaxRoiPool. Runtimes never see a non-finite box, which gives NaN."""
    rois = rois.to(input.dtype)
    poison = (rois[:, 1:] * 0).sum(1)
    rois = rois.where(~poison.isnan()[:, None], 0)
    if attributes.get("sampling_ratio") == 0:
        # An inverted box is an empty one; ONNX would count a negative number of samples.
        rois = torch.cat([rois[:, :3], rois[:, 3:].maximum(rois[:, 1:3])], 1)
    inputs = [input, rois[:, 1:], rois[:, 0].long()] if name == "RoiAlign" else [input, rois]
    shape = [rois.size(0), input.size(1), *output_size]
    pooled = torch.onnx.ops.symbolic(name, inputs, attributes, dtype=input.dtype, shape=shape)
    return pooled + poison[:, None, None, None]


def _pair(size: IntOrPair) -> list[int]:
    return [size, size] if isinstance(size, int) else list(size)


@torch.jit.unused
def roi_pool(input: Tensor, rois: Tensor, output_size: IntOrPair, spatial_scale: float) -> Tensor:
    size = _pair(output_size)
    attributes = {"pooled_shape": size, "spatial_scale": float(spatial_scale)}
    return _pool("MaxRoiPool", input.float(), rois, size, attributes).to(input.dtype)


@torch.jit.unused
def roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: IntOrPair,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    size = _pair(output_size)
    attributes = {
        "output_height": size[0],
        "output_width": size[1],
        "spatial_scale": float(spatial_scale),
        "sampling_ratio": max(sampling_ratio, 0),
        "coordinate_transformation_mode": "half_pixel" if aligned else "output_half_pixel",
    }
    wide = input if input.dtype == torch.float64 else input.float()
    return _pool("RoiAlign", wide, rois, size, attributes).to(input.dtype)


@torch.jit.unused
def multiscale_roi_align(
    features: list[Tensor],
    rois: Tensor,
    output_size: IntOrPair,
    scales: list[float],
    sampling_ratio: int,
    aligned: bool,
    canonical_scale: float,
    canonical_level: float,
) -> Tensor:
    sides = rois[:, 3:].double() - rois[:, 1:3].double()
    area = (sides[:, 0] * sides[:, 1]).clamp(min=0)
    wanted = (canonical_level + torch.log2(area.sqrt() / canonical_scale) + 1e-6).floor()
    # Finest first, so that a box moves on only when the next level is strictly nearer.
    levels = sorted({-math.log2(scale): scales.index(scale) for scale in scales}.items())
    place = torch.zeros_like(area, dtype=torch.int64)
    for finer in range(len(levels) - 1):
        place = place + (wanted > (levels[finer][0] + levels[finer + 1][0]) / 2)
    output = features[0].new_zeros(rois.size(0), features[0].size(1), *_pair(output_size))
    for number, (_, index) in enumerate(levels):
        rows = (place == number).nonzero()[:, 0]
        pooled = roi_align(
            features[index], rois[rows], output_size, scales[index], sampling_ratio, aligned
        )
        output = output.index_put([rows], pooled.to(output.dtype))
    return output
