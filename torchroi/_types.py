"""Annotations that both TorchScript and type checkers understand."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeVar

__all__ = ["BroadcastingList2", "IntOrPair"]

# TorchScript knows this annotation by its name: one value, or a pair.
if TYPE_CHECKING:
    _T = TypeVar("_T")
    BroadcastingList2: TypeAlias = _T | Sequence[_T]
    IntOrPair: TypeAlias = BroadcastingList2[int]
else:
    from torch.jit.annotations import BroadcastingList2

    # What such an argument has become, for functions that TorchScript sees but does not compile.
    IntOrPair = list[int]
