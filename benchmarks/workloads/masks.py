"""Cropping and pasting masks."""

from functools import partial

import torch
from torch import Tensor

import torchroi
from benchmarks import inputs
from benchmarks.agreement import require_agreement
from benchmarks.inputs import Size
from benchmarks.workloads import Rival, Workload, arithmetic


def crop_masks(
    count: int,
    truths: int,
    side: int = 28,
    image: Size = (800, 1333),
    dtype: torch.dtype = torch.uint8,
    layout: str = "contiguous",
) -> Workload:
    from torchvision.models.detection.roi_heads import project_masks_on_boxes

    scene, indices = inputs.objects(truths, image), torch.randint(truths, (count,))
    args = (
        inputs.stored(inputs.masks(scene, image), dtype, layout),
        inputs.jittered(scene[indices], image),
        indices,
    )
    theirs = partial(project_masks_on_boxes, *args, side)
    ours = partial(torchroi.crop_masks, *args, (side, side), aligned=False)
    return Workload(ours, {"torchvision": Rival(theirs)})


def paste_masks(
    count: int,
    threshold: float | None = 0.5,
    side: int = 28,
    image: Size = (800, 1333),
    dtype: torch.dtype = torch.float32,
    layout: str = "contiguous",
) -> Workload:
    from torchvision.models.detection.roi_heads import paste_masks_in_image

    masks = inputs.stored(torch.rand(count, side, side), dtype, layout)
    boxes = inputs.objects(count, image).to(arithmetic(dtype))

    def paste(masks: Tensor, threshold: float | None) -> Tensor:
        soft = paste_masks_in_image(masks[:, None], boxes, image)[:, 0]
        return soft if threshold is None else soft >= threshold

    def check(ours: Tensor, theirs: Tensor) -> None:
        if threshold is not None and not torch.equal(ours, theirs):
            # Rounding may put a pixel that is next to the threshold on either side of it.
            close = paste(masks.to(boxes.dtype), None).sub_(threshold).abs_() < 1e-4
            ours, theirs = ours | close, theirs | close
        require_agreement(ours, theirs)

    ours = partial(torchroi.paste_masks, masks, boxes, image, threshold, aligned=False)
    return Workload(ours, {"torchvision": Rival(partial(paste, masks, threshold))}, check=check)
