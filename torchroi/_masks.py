"""Moving masks between image space and box space."""

import torch
from torch import Tensor

from . import _onnx
from ._types import BroadcastingList2


def crop_masks(
    masks: Tensor,
    boxes: Tensor,
    mask_indices: Tensor,
    output_size: BroadcastingList2[int],
    aligned: bool = True,
) -> Tensor:
    """Training targets ``[K, h, w]``: adaptive RoIAlign of ``masks[mask_indices[k]]`` in box ``k``.

    ``masks [G, H, W]`` may be bool, uint8 or float, and is read in place. ``aligned=False`` gives
    the convention of models trained with torchvision.
    """
    _onnx.refuse("crop_masks")
    return torch.ops.torchroi.crop_masks(masks, boxes, mask_indices, output_size, aligned)


def paste_masks(
    masks: Tensor,
    boxes: Tensor,
    image_size: BroadcastingList2[int],
    threshold: float | None = 0.5,
    aligned: bool = True,
) -> Tensor:
    """Resamples probabilities ``[K, h, w]`` from their ``boxes [K, 4]`` into images ``[K, H, W]``.

    The result is bool, by ``>= threshold``, or with ``threshold=None`` the probabilities.
    ``aligned=False`` gives the convention of models trained with torchvision.
    """
    _onnx.refuse("paste_masks")
    return torch.ops.torchroi.paste_masks(masks, boxes, image_size, threshold, aligned)
