"""Moves torchvision's R-CNN models onto torchroi. Only the submodules import torchvision."""

from typing import TypeVar

from torch import nn

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Converts a torchvision Faster, Mask or Keypoint R-CNN in place, and returns it.

    Pooling, NMS, IoU matching, mask targets and mask pasting then run on torchroi, in
    torchvision's conventions. Weights, ``state_dict`` keys, hooks and overridden methods are
    kept, and other models are unaffected. A second call changes nothing.

    Raises:
        ValueError: if ``model`` holds no part of an R-CNN.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate: model must be a torch.nn.Module, got {type(model).__name__}")
    from .classes import convert

    convert(model)
    return model
