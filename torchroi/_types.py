"""Annotations that both TorchScript and type checkers understand."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import torch

__all__ = ["BoxFormat", "BroadcastingList2", "DecayMethod", "IouKind"]

# TorchScript knows this annotation by its name: one value, or a pair.
if TYPE_CHECKING:
    type BroadcastingList2[T] = T | Sequence[T]
else:
    from torch.jit.annotations import BroadcastingList2

# TorchScript cannot read a Literal, so where torch has it these are plain strings at run time.
if TYPE_CHECKING or not hasattr(torch.jit, "script"):
    BoxFormat = Literal["xyxy", "xywh", "cxcywh", "XYXY", "XYWH", "CXCYWH"]
    IouKind = Literal["iou", "giou", "diou", "ciou"]
    DecayMethod = Literal["linear", "gaussian"]
else:
    BoxFormat = IouKind = DecayMethod = str
