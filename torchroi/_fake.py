"""Shapes of the ops whose output length depends on the data. The others' are in C++."""

from typing import Any

import torch
from torch import Tensor


def _indices(boxes: Tensor, *_: Any, **__: Any) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _indices_and_scores(boxes: Tensor, scores: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    wide_integers = not scores.is_floating_point() and scores.element_size() >= 4
    wide = wide_integers or torch.float64 in (boxes.dtype, scores.dtype)
    keep = _indices(boxes)
    return keep, keep.new_empty(keep.shape, dtype=torch.float64 if wide else torch.float32)


torch.library.register_fake("torchroi::nms", _indices)
torch.library.register_fake("torchroi::batched_nms", _indices)
torch.library.register_fake("torchroi::soft_nms", _indices_and_scores)
