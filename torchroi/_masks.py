"""Moving masks between image space and box space."""

import torch
from torch import Tensor

from . import _vmap
from ._op import Op
from ._types import BroadcastingList2

_CROP_MASKS = Op("crop_masks")
_PASTE_MASKS = Op("paste_masks")
_vmap.register(_vmap.into_first_dimension, "paste_masks")


def crop_masks(
    masks: Tensor,
    boxes: Tensor,
    mask_indices: Tensor,
    output_size: BroadcastingList2[int],
    aligned: bool = True,
) -> Tensor:
    """Cuts each box out of a mask and resizes it, which makes the targets of a mask head.

    This is :func:`roi_align` with adaptive sampling. Targets from masks in [0, 1] lie in [0, 1].

    Args:
        masks: ``[G, H, W]``, bool, uint8 or floating point. It is read in place.
        boxes: ``[K, 4]``, as ``(x1, y1, x2, y2)`` in the masks' pixels.
        mask_indices: ``[K]``, the mask to cut each box from.
        output_size: an int or ``(h, w)``.
        aligned: put pixel centres at half-integers. ``False`` is the convention of models that
            were trained with torchvision.

    Returns:
        ``[K, h, w]``, float64 if ``boxes`` is and otherwise float32. It is differentiable in the
        boxes and in floating-point masks.

    Example:
        >>> masks = torch.zeros(1, 8, 8, dtype=torch.bool)
        >>> masks[0, :, :4] = True
        >>> torchroi.crop_masks(masks, torch.tensor([[0, 0, 8, 8]]), torch.tensor([0]), (1, 2))
        tensor([[[1., 0.]]])
    """
    if torch.jit.is_scripting():
        return torch.ops.torchroi.crop_masks(masks, boxes, mask_indices, output_size, aligned)
    return _CROP_MASKS(masks, boxes, mask_indices, output_size, aligned)


def paste_masks(
    masks: Tensor,
    boxes: Tensor,
    image_size: BroadcastingList2[int],
    threshold: float | None = 0.5,
    aligned: bool = True,
) -> Tensor:
    """Stretches each mask over its box, in an image of its own. It has no derivative.

    Each pixel's centre samples the mask bilinearly, with zeros around it.

    Args:
        masks: ``[K, h, w]`` probabilities, or logits.
        boxes: ``[K, 4]``, as ``(x1, y1, x2, y2)`` in the image's pixels. They may leave the image.
        image_size: an int or ``(H, W)``.
        threshold: a pixel is True if its value is at least this, and False at any threshold if the
            mask does not reach it. ``None`` gives the values themselves.
        aligned: ``False`` is the convention of models that were trained with torchvision, which
            pads the mask by a pixel and rounds the box.

    Returns:
        ``[K, H, W]``, bool, or in the dtype of ``masks`` with ``threshold=None``.

    Example:
        >>> torchroi.paste_masks(torch.ones(1, 4, 4), torch.tensor([[1, 0, 3, 1]]), (1, 4))
        tensor([[[False,  True,  True, False]]])
    """
    if torch.jit.is_scripting():
        return torch.ops.torchroi.paste_masks(masks, boxes, image_size, threshold, aligned)
    return _PASTE_MASKS(masks, boxes, image_size, threshold, aligned)
