"""Moves torchvision's R-CNN models onto torchroi. Only the submodules import torchvision."""

from torch import nn


def accelerate[Model: nn.Module](model: Model) -> Model:
    """Converts a torchvision Faster, Mask or Keypoint R-CNN in place, to run on torchroi.

    Pooling, NMS, IoU matching, mask targets and mask pasting are replaced. Losses, gradients and
    detections keep torchvision's conventions: boxes get no gradient through pooling, and masks are
    probabilities ``[K, 1, H, W]``. Weights, ``state_dict`` keys, hooks and overridden methods are
    kept, and the model can still be copied, pickled, scripted and traced. Other models are
    unaffected, and a second call changes nothing.

    A step is replaced only while torchvision's code for it is code that torchroi was tested
    against. If you patch any of that code, before or after converting, the step runs as it did.

    Args:
        model: the detector, or any module that contains one, with any backbone.

    Returns:
        ``model`` itself.

    Raises:
        TypeError: if ``model`` is not a module.
        ValueError: if ``model`` holds no unscripted part of an R-CNN.

    Warns:
        UserWarning: if the installed torchvision has unknown code for a step.

    Example:
        >>> from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn
        >>> model = fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, num_classes=3)
        >>> torchroi.accelerate(model) is model
        True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate: model must be a torch.nn.Module, got {type(model).__name__}")
    from .classes import convert

    convert(model)
    return model
