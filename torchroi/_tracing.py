"""Calls under ``torch.jit.trace``, where a size read from a tensor is itself a tensor.

The tracer would keep such a number as a constant. So the call is written as a line of TorchScript
that takes tensors and reads the numbers from them, which the tracer keeps whole.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._arguments import as_float, as_floats, as_int, as_pair, both_sides, require_constant

Conversion = Callable[[str, str, Any], Any]


# A trace points into the unit that it calls, so every unit must stay alive.
@functools.cache
def _compiled(source: str) -> tuple[Any, Any]:
    """The unit, and its function under the qualified name that a saved trace needs."""
    unit = torch.jit.CompilationUnit(source)
    return unit, unit.create_function("__torch__.call", unit.call.graph)


def call_with_traced_numbers(
    op: str, values: list[Any], conversions: dict[int, tuple[str, Conversion]]
) -> Any:
    """``conversions`` has the name and the conversion of each value that is a number or a size."""
    tensors: list[Tensor] = []

    def parameter(tensor: Tensor) -> str:
        tensors.append(tensor)
        return f"tensor{len(tensors) - 1}"

    def source_of(value: Any, name: str = "", convert: Conversion | None = None) -> str:
        if convert is as_pair:
            sides = [source_of(side, name, as_int) for side in both_sides(op, name, value)]
            return f"[{', '.join(sides)}]"
        if convert is as_floats:
            return f"[{', '.join(source_of(item, name, as_float) for item in value)}]"
        if isinstance(value, Tensor):
            if convert is None:
                return parameter(value)
            require_constant(op, name, value)
            return f"{convert.__name__.removeprefix('as_')}({parameter(value)})"
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(source_of, value))}]"
        if convert is not None and value is not None:
            value = convert(op, name, value)
        # TorchScript has no literal for infinity.
        return f"float('{value!r}')" if isinstance(value, float) else repr(value)

    arguments = [
        source_of(value, *conversions.get(position, ())) for position, value in enumerate(values)
    ]
    parameters = ", ".join(f"tensor{number}" for number in range(len(tensors)))
    source = f"def call({parameters}):\n  return torch.ops.torchroi.{op}({', '.join(arguments)})\n"
    _, call = _compiled(source)
    return call(*tensors)
