"""The ways to batch an op under torch.func.vmap, which each topic registers for its own ops.

Each folds the mapped dimension into a dimension that the kernel already has.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

# rule(op, batch_size, mapped_dimensions, *arguments) gives results mapped over dimension 0.
Rule = Callable[..., Any]


def register(rule: Rule, *names: str) -> None:
    for name in names:
        op = getattr(torch.ops.torchroi, name).default
        torch.library.register_vmap(op, partial(_apply, rule, op))


def _apply(rule: Rule, op: Any, info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Any, int]:
    if info.batch_size > 0:
        return rule(op, info.batch_size, dims, *arguments), 0
    # An empty batch hides the results' shapes once it is folded, so a batch of zeros stands in.
    stand_ins = [_as_batch_of_one(*pair) for pair in zip(arguments, dims, strict=True)]
    return _each_tensor(lambda tensor: tensor[:0], rule(op, 1, dims, *stand_ins)), 0


def _as_batch_of_one(value: Any, dim: Any) -> Any:
    if isinstance(dim, list):
        return [_as_batch_of_one(*pair) for pair in zip(value, dim, strict=True)]
    return value if dim is None else value.sum(dim, keepdim=True).to(value.dtype)


def _batch_first(size: int, value: Any, dim: Any) -> Any:
    """Gives a tensor, or each of a list of them, a leading batch dimension."""
    if isinstance(value, Tensor):
        return value.expand(size, *value.shape) if dim is None else value.movedim(dim, 0)
    if isinstance(value, list) and value and isinstance(value[0], Tensor):
        dims = dim or [None] * len(value)
        return [_batch_first(size, item, dim) for item, dim in zip(value, dims, strict=True)]
    return value


def _each_tensor(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)(_each_tensor(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


def _fold(size: int, arguments: Sequence[Any], dims: Sequence[Any]) -> list[Any]:
    batched = [_batch_first(size, *pair) for pair in zip(arguments, dims, strict=True)]
    return _each_tensor(lambda tensor: tensor.flatten(0, 1), batched)


def _unfold(size: int, result: Any) -> Any:
    return _each_tensor(lambda tensor: tensor.unflatten(0, (size, len(tensor) // size)), result)


def into_new_dimension(op: Any, size: int, dims: Sequence[Any], *arguments: Any) -> Any:
    """For ops that take any leading dimensions."""
    return op(*map(partial(_batch_first, size), arguments, dims))


def into_first_dimension(op: Any, size: int, dims: Sequence[Any], *arguments: Any) -> Any:
    """For ops whose tensors all have the same first dimension, of independent items."""
    return _unfold(size, op(*_fold(size, arguments, dims)))


def _renumber(size: int, rois: Tensor, images: int) -> Tensor:
    """Points each folded RoI at its own copy of the images. Bad indices stay bad."""
    rois = rois if rois.dtype == torch.float64 else rois.float()
    index, corners = rois.unflatten(0, (size, len(rois) // size)).split([1, 4], dim=2)
    offsets = images * torch.arange(size, device=rois.device).view(size, 1, 1)
    valid = (index >= 0) & (index < images) & (index == index.floor())
    return torch.cat([torch.where(valid, index + offsets, -1), corners], dim=2).flatten(0, 1)


def from_maps(op: Any, size: int, dims: Sequence[Any], maps: Any, *rest: Any) -> Any:
    """For ops that take feature maps and then RoIs. Maps that are not mapped over are shared."""
    rois, *others = _fold(size, rest, dims[1:])
    if any(dim is not None for dim in (dims[0] if isinstance(dims[0], list) else [dims[0]])):
        (maps,) = _fold(size, [maps], dims[:1])
        rois = _renumber(size, rois, len(maps[0] if isinstance(maps, list) else maps) // size)
    return _unfold(size, op(maps, rois, *others))


def to_maps(op: Any, size: int, dims: Sequence[Any], *arguments: Any) -> Any:
    """For backward ops, which take RoIs and the number of images."""
    names = [argument.name for argument in op._schema.arguments]
    folded = dict(zip(names, _fold(size, arguments, dims), strict=False))
    folded["rois"] = _renumber(size, folded["rois"], folded["images"])
    folded["images"] *= size
    return _unfold(size, op(*folded.values()))
