"""Numbers and sizes as users type them: Python, NumPy or symbolic ones, or tensors of one element.

In each function, ``owner`` and ``name`` are the op or module, and the argument, that errors name.
While ``torch.fx`` traces, a value is a proxy and is returned as it is.
"""

from collections.abc import Iterable
from numbers import Real
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor
from torch.autograd import forward_ad
from torch.fx import Proxy


def require_constant(owner: str, name: str, value: Tensor) -> None:
    """Refuses a tensor that cannot stand for a number, or whose derivative would be lost."""
    if value.numel() != 1:
        raise ValueError(f"{owner}: {name} must be one number, got shape {list(value.shape)}")
    if value.requires_grad or forward_ad.unpack_dual(value).tangent is not None:
        raise ValueError(
            f"{owner}: {name} must be a constant, since it has no derivative, "
            "got a tensor that requires a gradient; detach it"
        )


def _unwrapped(owner: str, name: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        require_constant(owner, name, value)
        return value.item()
    if not isinstance(value, (int, float, Proxy)) and hasattr(value, "item") and value.size == 1:
        # Dynamo can read a tensor's item, but not always a NumPy scalar's.
        return (torch.as_tensor(value) if torch.compiler.is_dynamo_compiling() else value).item()
    return value


def as_float(owner: str, name: str, value: Any) -> float:
    if type(value) is float:
        return value
    value = _unwrapped(owner, name, value)
    if isinstance(value, Proxy):
        return value  # type: ignore[return-value]
    if not isinstance(value, (int, float, SymInt, SymFloat, Real)):
        raise TypeError(f"{owner}: {name} must be a number, got {value!r}")
    return torch.sym_float(value)  # type: ignore[return-value]


def as_int(owner: str, name: str, value: Any) -> int:
    value = _unwrapped(owner, name, value)
    if not isinstance(value, (int, SymInt, Proxy)):
        raise TypeError(f"{owner}: {name} must be an int, got {value!r}")
    return value  # type: ignore[return-value]


def as_bool(owner: str, name: str, value: Any) -> bool:
    value = _unwrapped(owner, name, value)
    return value if isinstance(value, Proxy) else bool(value)  # type: ignore[return-value]


def is_sequence(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return True
    if isinstance(value, (int, float, str, Proxy)):
        return False
    return value.ndim > 0 if hasattr(value, "ndim") else isinstance(value, Iterable)


def as_floats(owner: str, name: str, values: Any) -> list[float]:
    if isinstance(values, Proxy):
        return values  # type: ignore[return-value]
    if not is_sequence(values):
        raise TypeError(f"{owner}: {name} must be a list of numbers, got {values!r}")
    return [as_float(owner, name, value) for value in values]


def both_sides(owner: str, name: str, size: Any) -> tuple[Any, Any]:
    """A size's height and width, as they were given. One number stands for both."""
    if not is_sequence(size):
        return size, size
    if len(size) != 2:
        raise ValueError(f"{owner}: {name} must be an int or a pair (height, width), got {size!r}")
    return size[0], size[1]


def as_pair(owner: str, name: str, size: Any) -> tuple[int, int]:
    if type(size) is int:
        return size, size
    if type(size) is tuple and len(size) == 2 and type(size[0]) is type(size[1]) is int:
        return size
    if isinstance(size, Proxy):
        return size  # type: ignore[return-value]
    height, width = both_sides(owner, name, size)
    return as_int(owner, name, height), as_int(owner, name, width)


def as_size(owner: str, name: str, size: Any) -> int | tuple[int, int]:
    """An int or a pair, whichever was given."""
    return as_pair(owner, name, size) if is_sequence(size) else as_int(owner, name, size)
