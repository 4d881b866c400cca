"""Non-maximum suppression."""

import torch
from torch import Tensor, nn

from . import _onnx


def nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    score_threshold: float | None = None,
    max_output: int | None = None,
) -> Tensor:
    """Returns the indices of the boxes that no better kept box overlaps by more than the threshold.

    Args:
        boxes: ``[N, 4]``, as ``(x1, y1, x2, y2)``.
        scores: ``[N]``. Boxes are visited by falling score, the lower index first among equals.
        iou_threshold: a box goes if its IoU with a kept box is above this.
        score_threshold: only boxes that score above this take part.
        max_output: stop once this many are kept.
    """
    if _onnx.exporting():
        return _onnx.nms(boxes, scores, None, iou_threshold, score_threshold, max_output)
    return torch.ops.torchroi.nms(boxes, scores, iou_threshold, score_threshold, max_output)


def batched_nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor,
    iou_threshold: float,
    score_threshold: float | None = None,
    max_output: int | None = None,
) -> Tensor:
    """Like :func:`nms`, but only boxes with equal ``idxs`` (``[N]``) suppress each other."""
    if _onnx.exporting():
        return _onnx.nms(boxes, scores, idxs, iou_threshold, score_threshold, max_output)
    return torch.ops.torchroi.batched_nms(
        boxes, scores, idxs, iou_threshold, score_threshold, max_output
    )


def padded_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_output: int,
    idxs: Tensor | None = None,
    score_threshold: float | None = None,
) -> tuple[Tensor, Tensor]:
    """NMS on each of a batch of images, with a fixed-shape result and no wait for the GPU.

    ``boxes`` is ``[B, N, 4]``; ``scores`` and ``idxs`` are ``[B, N]``. For a ragged batch, pad the
    scores with ``-inf`` and pass ``score_threshold=-inf``.

    Returns:
        The kept indices ``[B, max_output]``, padded with -1, and their counts ``[B]``.
    """
    _onnx.refuse("padded_nms")
    return torch.ops.torchroi.padded_nms(
        boxes, scores, iou_threshold, max_output, idxs, score_threshold
    )


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float = 0.3,
    method: str = "linear",
    sigma: float = 0.5,
    score_threshold: float = 1e-3,
    idxs: Tensor | None = None,
    max_output: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Picks boxes by falling score, and lowers the scores of those that each pick overlaps.

    ``"linear"`` multiplies by ``1 - iou`` where ``iou > iou_threshold``, and ``"gaussian"`` by
    ``exp(-iou**2 / sigma)``. A box leaves once its score is not above ``score_threshold``.

    Returns:
        The indices in pick order, and their decayed scores, which are differentiable.
    """
    _onnx.refuse("soft_nms")
    return torch.ops.torchroi.soft_nms(
        boxes, scores, iou_threshold, method, sigma, score_threshold, idxs, max_output
    )


class NMS(nn.Module):
    """:func:`nms`, or :func:`batched_nms` when called with ``idxs``."""

    score_threshold: float | None
    max_output: int | None

    def __init__(
        self,
        iou_threshold: float,
        score_threshold: float | None = None,
        max_output: int | None = None,
    ) -> None:
        super().__init__()
        self.iou_threshold = float(iou_threshold)
        self.score_threshold = None if score_threshold is None else float(score_threshold)
        self.max_output = max_output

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
