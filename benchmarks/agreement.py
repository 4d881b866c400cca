"""The check that a result must pass before its time counts."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves


class Disagreement(Exception):
    """torchroi and a peer gave different results."""


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def require_agreement(ours: Any, theirs: Any, tolerance: float = 1e-3) -> None:
    """Integers must be equal, and floats within `tolerance` of the largest expected magnitude."""
    for actual, expected in zip(tensors_in(ours), tensors_in(theirs), strict=True):
        if actual.shape != expected.shape:
            raise Disagreement(f"shapes {list(actual.shape)} and {list(expected.shape)}")
        if not actual.is_floating_point():
            wrong = actual != expected
        elif actual.numel() > 0:
            actual, expected = actual.detach(), expected.detach()
            rounding = torch.finfo(actual.dtype).eps
            limit = (tolerance + rounding) * expected.abs().max().item()
            wrong = ~((actual - expected).abs_() <= limit)  # negated so that NaN is wrong
        else:
            continue
        if wrong.any():
            raise Disagreement(f"{int(wrong.sum())} of {wrong.numel()} values differ")
