"""Gives the parts of a torchvision R-CNN new classes, whose methods choose what to run.

The choice between a step's replacement and torchvision's method is made anew at each call, so a
patch is seen whenever it is made, and by every copy of a model alike.
"""

import functools
import inspect
import warnings
from typing import Any

import torchvision
from torch import nn
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from . import stock
from .copies import in_namespace
from .steps import STEPS, Step

_BASES = tuple({step.base for step in STEPS.values()})


def convert(model: nn.Module) -> None:
    parts = [module for module in model.modules() if isinstance(module, _BASES)]
    # One-stage detectors have the transform too, but no masks for it to paste.
    if all(isinstance(part, GeneralizedRCNNTransform) for part in parts):
        raise ValueError(
            "accelerate: model must be or contain an unscripted torchvision Faster, Mask or "
            f"Keypoint R-CNN, but found nothing to convert in {type(model).__name__}"
        )
    _warn_of_unknown_code(parts)
    for part in parts:
        if not hasattr(part, "_unconverted_class"):
            part.__class__ = _converted_class(type(part))


def _warn_of_unknown_code(parts: list[nn.Module]) -> None:
    unknown = [
        step.name
        for step in STEPS.values()
        if any(isinstance(part, step.base) for part in parts)
        and not step.is_tested()
        and not any(map(stock.is_patched, step.paths))
    ]
    if unknown:
        warnings.warn(
            f"accelerate: torchroi was not tested against torchvision {torchvision.__version__}'s "
            f"code for these steps, which stay with torchvision: {', '.join(unknown)}",
            stacklevel=4,
        )


def _converted_class(original: type[nn.Module]) -> type[nn.Module]:
    base = next(base for base in _BASES if issubclass(original, base))
    steps = [step for step in STEPS.values() if step.base is base]
    converted = type(base.__name__, (base,), {})
    for step in steps:
        _add_method(converted, step, shown=getattr(base, step.method, None))

    def prepare_scriptable(part: nn.Module) -> nn.Module:
        """torch.jit.script calls this first. A script cannot choose, so the choice is made now."""
        for step in steps:
            shown = step.replacement_for(part) or getattr(base, step.method, None)
            _add_method(converted, step, shown)
        users_own = getattr(original, "__prepare_scriptable__", None)
        return part if users_own is None else users_own(part)

    # Going between a user's subclass and torchvision's class, the new methods lose to the user's
    # overrides and are what those overrides' super() calls reach.
    bases = (converted,) if original is base else (original, converted)
    members = {
        "_unconverted_class": original,
        "__reduce_ex__": _reduce,
        "__prepare_scriptable__": prepare_scriptable,
    }
    return type(original.__name__, bases, members)


def _add_method(converted: type, step: Step, shown: Any) -> None:
    """Adds the method that chooses. Whatever inspects it finds the function ``shown``.

    TorchScript is among those: it compiles the source of the function that a method wraps, with
    the names in the method's own globals. So the method is given ``shown``'s, and uses none itself.
    """
    name = step.method

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        replacement = step.replacement_for(self)
        if replacement is None:
            return getattr(super(converted, self), name)(*args, **kwargs)
        return replacement(self, *args, **kwargs)

    namespace = {}
    if inspect.isfunction(shown):
        namespace = shown.__globals__ | dict(inspect.getclosurevars(shown).nonlocals)
    wrapper = functools.update_wrapper(in_namespace(method, namespace), shown)
    wrapper.__name__ = name  # TorchScript goes by a function's own name
    setattr(converted, name, wrapper)


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """Pickle finds classes by name, so it is told to build this nameless one again instead."""
    return _new_converted, (module._unconverted_class,), module.__getstate__()


def _new_converted(original: type[nn.Module]) -> nn.Module:
    """Users' pickles name this function and its module."""
    return object.__new__(_converted_class(original))
