"""Gives the parts of a torchvision R-CNN new classes, whose methods call torchroi.

torchvision's methods reach their ops through module globals, deep inside long bodies. Patching
those globals would change every model in the process, and rewriting the bodies would drift from
the installed version. So the new classes run torchvision's own code against a private copy of its
globals, in which only the ops differ. TorchScript resolves names through that copy too.
"""

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from torch import nn
from torchvision.models.detection import roi_heads
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import MultiScaleRoIAlign
from torchvision.ops import boxes as box_ops

from . import functions

Methods = dict[str, Any]


def convert(model: nn.Module) -> None:
    parts = [module for module in model.modules() if isinstance(module, tuple(_METHODS))]
    # One-stage detectors have the transform too, but no masks for it to paste.
    if all(isinstance(part, GeneralizedRCNNTransform) for part in parts):
        raise ValueError(
            "accelerate: model must be or contain an unscripted torchvision Faster, Mask or "
            f"Keypoint R-CNN, but found nothing to convert in {type(model).__name__}"
        )
    for part in parts:
        if not hasattr(part, "_unconverted_class"):
            part.__class__ = _converted_class(type(part))


def _converted_class(original: type[nn.Module]) -> type[nn.Module]:
    base = next(base for base in _METHODS if issubclass(original, base))
    converted = type(base.__name__, (base,), _METHODS[base]())
    # Going between a user's subclass and torchvision's class, the new methods lose to the user's
    # overrides and are what those overrides' super() calls reach.
    bases = (converted,) if original is base else (original, converted)
    members = {"_unconverted_class": original, "__reduce_ex__": _reduce}
    return type(original.__name__, bases, members)


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """Pickle finds classes by name, so it is told to build this nameless one again instead."""
    return _new_converted, (module._unconverted_class,), module.__getstate__()


def _new_converted(original: type[nn.Module]) -> nn.Module:
    return object.__new__(_converted_class(original))


def _is_torchvisions(function: object) -> bool:
    """False for whatever a user has assigned over one of torchvision's functions."""
    namespace = getattr(function, "__globals__", {})
    return namespace.get("__name__", "").startswith("torchvision.")


def _with_globals(function: Any, **replacements: Any) -> Any:
    """Returns a copy of ``function`` that sees ``replacements``, except over a user's patches."""
    if not _is_torchvisions(function):
        return function
    namespace = _overlay(function.__globals__, replacements)
    # torch.compile caches by code object, and would look globals up in the module of this name.
    del namespace["__name__"]
    code = function.__code__.replace()
    copy = FunctionType(code, namespace, None, function.__defaults__, function.__closure__)
    copy.__module__ = __name__
    copy.__annotations__ = function.__annotations__
    return copy


def _overlay(namespace: dict[str, Any], replacements: dict[str, Any]) -> dict[str, Any]:
    return namespace | {
        name: replacement
        for name, replacement in replacements.items()
        if namespace[name] is box_ops or _is_torchvisions(namespace[name])
    }


def _with_nms(method: Any) -> Any:
    ops = ModuleType(box_ops.__name__)
    vars(ops).update(_overlay(vars(box_ops), {"batched_nms": functions.suppress}))
    return _with_globals(method, box_ops=ops)


def _fused_matching(base: type[nn.Module], fused: Any) -> Methods:
    """Overrides the method that ``fused`` is named after, which it can still fall back on."""
    method = getattr(base, fused.__name__)
    if not _is_torchvisions(method):
        return {}
    fallback = _with_globals(method)
    fallback.__name__ = "_assign_by_matrix"  # TorchScript goes by a function's own name
    return {
        fused.__name__: fused,
        fallback.__name__: fallback,
        "__prepare_scriptable__": functions.note_custom_matching,
    }


def _pooler_methods() -> Methods:
    forward = _with_globals(MultiScaleRoIAlign.forward, _multiscale_roi_align=functions.pool)
    return {"forward": forward}


def _rpn_methods() -> Methods:
    return {
        "filter_proposals": _with_nms(RegionProposalNetwork.filter_proposals),
        **_fused_matching(RegionProposalNetwork, functions.assign_targets_to_anchors),
    }


def _roi_heads_methods() -> Methods:
    loss = _with_globals(roi_heads.maskrcnn_loss, project_masks_on_boxes=functions.mask_targets)
    return {
        "forward": _with_globals(RoIHeads.forward, maskrcnn_loss=loss),
        "postprocess_detections": _with_nms(RoIHeads.postprocess_detections),
        **_fused_matching(RoIHeads, functions.assign_targets_to_proposals),
    }


def _transform_methods() -> Methods:
    postprocess = GeneralizedRCNNTransform.postprocess
    return {"postprocess": _with_globals(postprocess, paste_masks_in_image=functions.paste)}


# Built at each conversion, so that patches made to torchvision until then are seen.
_METHODS: dict[type[nn.Module], Callable[[], Methods]] = {
    MultiScaleRoIAlign: _pooler_methods,
    RegionProposalNetwork: _rpn_methods,
    RoIHeads: _roi_heads_methods,
    GeneralizedRCNNTransform: _transform_methods,
}
