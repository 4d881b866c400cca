"""Non-maximum suppression."""

from typing import Any

import torch
from torch import Tensor, nn

from . import _vmap
from ._arguments import as_float, as_int
from ._onnx import nms as onnx_forms
from ._op import Op
from ._types import DecayMethod

_NMS = Op("nms", onnx=onnx_forms.nms)
_BATCHED_NMS = Op("batched_nms", onnx=onnx_forms.batched_nms)
_PADDED_NMS = Op("padded_nms")
_SOFT_NMS = Op("soft_nms")


def nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    score_threshold: float | None = None,
    max_output: int | None = None,
) -> Tensor:
    """Non-maximum suppression: keeps each box unless a better, kept one overlaps it too much.

    Args:
        boxes: ``[N, 4]``, as ``(x1, y1, x2, y2)``. An empty, inverted or non-finite box is kept,
            and suppresses nothing.
        scores: ``[N]``. Boxes are visited by falling score, the lower index first among equals,
            and NaN last.
        iou_threshold: a box goes if its IoU with a kept box is above this.
        score_threshold: only boxes that score above this take part.
        max_output: stop once this many are kept.

    Returns:
        The int64 indices of the kept boxes, in the order they were visited.

    Example:
        >>> boxes = torch.tensor([[0, 0, 10, 10], [0, 0, 10, 8], [20, 20, 30, 30]])
        >>> scores = torch.tensor([0.8, 0.9, 0.7])
        >>> torchroi.nms(boxes, scores, 0.5)
        tensor([1, 2])
    """
    if torch.jit.is_scripting():
        return torch.ops.torchroi.nms(boxes, scores, iou_threshold, score_threshold, max_output)
    return _NMS(boxes, scores, iou_threshold, score_threshold, max_output)


def batched_nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor,
    iou_threshold: float,
    score_threshold: float | None = None,
    max_output: int | None = None,
) -> Tensor:
    """:func:`nms` within each group of boxes, such as a class or a pyramid level.

    Args:
        boxes: ``[N, 4]``, as ``(x1, y1, x2, y2)``.
        scores: ``[N]``.
        idxs: ``[N]`` group ids, of any real dtype. Only boxes with equal ids suppress each other.
        iou_threshold: a box goes if its IoU with a kept box of its group is above this.
        score_threshold: only boxes that score above this take part.
        max_output: stop once this many are kept, over all groups.

    Returns:
        The int64 indices of the kept boxes of all groups, by falling score.

    Example:
        >>> boxes = torch.tensor([[0, 0, 10, 10], [0, 0, 10, 8], [20, 20, 30, 30]])
        >>> scores = torch.tensor([0.8, 0.9, 0.7])
        >>> torchroi.batched_nms(boxes, scores, torch.tensor([3, 7, 7]), 0.5)
        tensor([1, 0, 2])
    """
    if torch.jit.is_scripting():
        return torch.ops.torchroi.batched_nms(
            boxes, scores, idxs, iou_threshold, score_threshold, max_output
        )
    return _BATCHED_NMS(boxes, scores, idxs, iou_threshold, score_threshold, max_output)


def padded_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_output: int,
    idxs: Tensor | None = None,
    score_threshold: float | None = None,
) -> tuple[Tensor, Tensor]:
    """:func:`nms` on each image of a batch. The result has a fixed shape, so on CUDA the host
    does not wait for the GPU.

    Args:
        boxes: ``[B, N, 4]``, as ``(x1, y1, x2, y2)``.
        scores: ``[B, N]``. For a ragged batch, pad them with ``-inf``.
        iou_threshold: a box goes if its IoU with a kept box is above this.
        max_output: the most boxes to keep in each image.
        idxs: ``[B, N]`` group ids. Only boxes with equal ids suppress each other.
        score_threshold: only boxes that score above this take part. ``-inf`` leaves out padding.

    Returns:
        The int64 indices ``[B, max_output]`` of the kept boxes, by falling score and padded with
        -1, and their counts ``[B]``.

    Example:
        >>> boxes = torch.tensor([[0, 0, 10, 10], [0, 0, 10, 8], [20, 20, 30, 30]])
        >>> scores = torch.tensor([0.8, 0.9, 0.7])
        >>> torchroi.padded_nms(boxes[None], scores[None], 0.5, max_output=3)
        (tensor([[ 1,  2, -1]]), tensor([2]))
    """
    if torch.jit.is_scripting():
        return torch.ops.torchroi.padded_nms(
            boxes, scores, iou_threshold, max_output, idxs, score_threshold
        )
    return _PADDED_NMS(boxes, scores, iou_threshold, max_output, idxs, score_threshold)


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float = 0.3,
    method: DecayMethod = "linear",
    sigma: float = 0.5,
    score_threshold: float = 1e-3,
    idxs: Tensor | None = None,
    max_output: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Picks boxes by falling score, and lowers the scores of those that each pick overlaps.

    Args:
        boxes: ``[N, 4]``, as ``(x1, y1, x2, y2)``.
        scores: ``[N]``. Among equals, the lower index is picked first.
        iou_threshold: the linear method lowers only scores whose IoU is above this.
        method: ``"linear"`` multiplies a score by ``1 - iou``, and ``"gaussian"`` by
            ``exp(-iou**2 / sigma)``.
        sigma: the gaussian method's width.
        score_threshold: a box leaves once its score is not above this.
        idxs: ``[N]`` group ids. A pick lowers only the scores of its own group.
        max_output: stop after this many picks.

    Returns:
        The int64 indices in pick order, and their lowered scores. Those are differentiable in the
        scores and the boxes, with the order held fixed.

    Example:
        >>> boxes = torch.tensor([[0, 0, 10, 10], [0, 0, 10, 8], [20, 20, 30, 30]])
        >>> scores = torch.tensor([0.8, 0.9, 0.7])
        >>> torchroi.soft_nms(boxes, scores)
        (tensor([1, 2, 0]), tensor([0.9000, 0.7000, 0.1600]))
    """
    if torch.jit.is_scripting():
        return torch.ops.torchroi.soft_nms(
            boxes, scores, iou_threshold, method, sigma, score_threshold, idxs, max_output
        )
    return _SOFT_NMS(boxes, scores, iou_threshold, method, sigma, score_threshold, idxs, max_output)


class NMS(nn.Module):
    """:func:`nms`, or :func:`batched_nms` when called with ``idxs``.

    Call it with ``boxes [N, 4]``, ``scores [N]`` and, optionally, group ids ``idxs [N]``. It
    returns the int64 indices of the kept boxes, by falling score.

    Args:
        iou_threshold: a box goes if its IoU with a kept box is above this.
        score_threshold: only boxes that score above this take part.
        max_output: stop once this many are kept.

    Example:
        >>> boxes = torch.tensor([[0, 0, 10, 10], [0, 0, 10, 8], [20, 20, 30, 30]])
        >>> scores = torch.tensor([0.8, 0.9, 0.7])
        >>> torchroi.NMS(0.5, max_output=1)(boxes, scores)
        tensor([1])
    """

    score_threshold: float | None
    max_output: int | None

    def __init__(
        self,
        iou_threshold: float,
        score_threshold: float | None = None,
        max_output: int | None = None,
    ) -> None:
        super().__init__()
        if score_threshold is not None:
            score_threshold = as_float("NMS", "score_threshold", score_threshold)
        self.iou_threshold = as_float("NMS", "iou_threshold", iou_threshold)
        self.score_threshold = score_threshold
        self.max_output = None if max_output is None else as_int("NMS", "max_output", max_output)

    def forward(self, boxes: Tensor, scores: Tensor, idxs: Tensor | None = None) -> Tensor:
        return _nms_in_any_groups(
            boxes, scores, idxs, self.iou_threshold, self.score_threshold, self.max_output
        )

    def extra_repr(self) -> str:
        return (
            f"iou_threshold={self.iou_threshold}, score_threshold={self.score_threshold}, "
            f"max_output={self.max_output}"
        )


# torch.fx cannot tell whether a traced argument will be None.
@torch.fx.wrap
def _nms_in_any_groups(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor | None,
    iou_threshold: float,
    score_threshold: float | None,
    max_output: int | None,
) -> Tensor:
    if idxs is None:
        return nms(boxes, scores, iou_threshold, score_threshold, max_output)
    return batched_nms(boxes, scores, idxs, iou_threshold, score_threshold, max_output)


# The lengths of these results depend on the data, which only Python can tell the compilers.
def _fake_indices(boxes: Tensor, *_: Any, **__: Any) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _fake_picks(boxes: Tensor, scores: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    wide_integers = not scores.is_floating_point() and scores.element_size() >= 4
    wide = wide_integers or torch.float64 in (boxes.dtype, scores.dtype)
    keep = _fake_indices(boxes)
    return keep, keep.new_empty(keep.shape, dtype=torch.float64 if wide else torch.float32)


def _refuse_vmap(op: Any, *_: Any) -> None:
    raise RuntimeError(
        f"{op.overloadpacket.__name__}: the result's length depends on the data, so it cannot be "
        "used under vmap; use padded_nms"
    )


torch.library.register_fake("torchroi::nms", _fake_indices)
torch.library.register_fake("torchroi::batched_nms", _fake_indices)
torch.library.register_fake("torchroi::soft_nms", _fake_picks)
_vmap.register(_refuse_vmap, "nms", "batched_nms", "soft_nms")
_vmap.register(_vmap.into_first_dimension, "padded_nms")
