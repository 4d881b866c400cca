"""Batching rules for torch.func.vmap. Each folds the mapped dimension into one the kernel has."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

_ops = torch.ops.torchroi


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


def _unfold(size: int, result: Any) -> tuple[Any, int]:
    return _each_tensor(lambda tensor: tensor.unflatten(0, (size, len(tensor) // size)), result), 0


def _into_new_dimension(op: Any, info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
    return op(*map(partial(_batch_first, info.batch_size), arguments, dims)), 0


def _into_first_dimension(op: Any, info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
    return _unfold(info.batch_size, op(*_fold(info.batch_size, arguments, dims)))


def _renumber(size: int, rois: Tensor, images: int) -> Tensor:
    """Points each folded RoI at its own copy of the images. Bad indices stay bad."""
    rois = rois if rois.dtype == torch.float64 else rois.float()
    index, corners = rois.unflatten(0, (size, len(rois) // size)).split([1, 4], dim=2)
    offsets = images * torch.arange(size, device=rois.device).view(size, 1, 1)
    valid = (index >= 0) & (index < images) & (index == index.floor())
    return torch.cat([torch.where(valid, index + offsets, -1), corners], dim=2).flatten(0, 1)


def _from_maps(op: Any, info: Any, dims: Sequence[Any], maps: Any, *rest: Any) -> Any:
    """For ops that take feature maps and then RoIs. Maps that are not mapped over are shared."""
    size = info.batch_size
    rois, *others = _fold(size, rest, dims[1:])
    if any(dim is not None for dim in (dims[0] if isinstance(dims[0], list) else [dims[0]])):
        (maps,) = _fold(size, [maps], dims[:1])
        rois = _renumber(size, rois, len(maps[0] if isinstance(maps, list) else maps) // size)
    return _unfold(size, op(maps, rois, *others))


def _to_maps(images_at: int, op: Any, info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
    """For backward ops, which take a gradient, RoIs and, further on, the number of images."""
    folded = _fold(info.batch_size, arguments, dims)
    folded[1] = _renumber(info.batch_size, folded[1], folded[images_at])
    folded[images_at] *= info.batch_size
    return _unfold(info.batch_size, op(*folded))


def _variable_length(op: Any, *_: Any) -> None:
    raise RuntimeError(
        f"{op.__name__}: the result's length depends on the data, so it cannot be used under "
        "vmap; use padded_nms"
    )


_RULES: list[tuple[Callable[..., Any], list[Any]]] = [
    (_into_new_dimension, [_ops._box_iou, _ops._box_iou_backward, _ops.match_boxes]),
    (_into_first_dimension, [_ops.padded_nms, _ops.paste_masks]),
    (_from_maps, [_ops.roi_pool, _ops._roi_pool_with_argmax, _ops._roi_align]),
    (_from_maps, [_ops._roi_align_box_tangent, _ops._roi_align_box_backward]),
    (partial(_to_maps, 2), [_ops._roi_align_backward]),
    (partial(_to_maps, 3), [_ops._roi_pool_backward]),
    (_variable_length, [_ops.nms, _ops.batched_nms, _ops.soft_nms]),
]
for _rule, _ruled in _RULES:
    for _op in _ruled:
        torch.library.register_vmap(_op.default, partial(_rule, _op))
