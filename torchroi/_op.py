"""The way from a public function to its compiled op, in eager, traced and exported code.

TorchScript cannot follow this, and does not need to: it has typed the arguments already. So each
function has a branch for it that calls ``torch.ops.torchroi`` directly.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.jit import is_tracing

from ._arguments import as_bool, as_float, as_floats, as_int, as_pair
from ._tracing import call_with_traced_numbers

# For each type in a schema: the Python type that needs no conversion, and the conversion.
_CONVERSIONS: dict[str, tuple[type | None, Callable[[str, str, Any], Any]]] = {
    "float": (float, as_float),
    "number": (float, as_float),
    "int": (int, as_int),
    "bool": (bool, as_bool),
    "List[int]": (None, as_pair),
    "List[float]": (None, as_floats),
}


def _in_onnx_export() -> bool:
    return torch.onnx.is_in_onnx_export()


# The exporter retries under Dynamo, which takes that call for False unless told to run it. This is
# what torch.compiler.assume_constant_result does, without the second it takes to import Dynamo.
_in_onnx_export._dynamo_marked_constant = True  # type: ignore[attr-defined]


def exporting_to_onnx() -> bool:
    return torch.compiler.is_exporting() and _in_onnx_export()


def _finite(value: Any) -> Any:
    """AOTInductor cannot read an infinite threshold back, so the largest float stands in."""
    if type(value) is float and torch.fx.experimental.symbolic_shapes.has_static_value(value):
        return min(max(value, -sys.float_info.max), sys.float_info.max)
    return value


class Op:
    """Calls ``torch.ops.torchroi.<name>`` with every argument of its schema, in order.

    ``onnx`` takes the same arguments, and computes the op from what ONNX has.
    """

    def __init__(self, name: str, onnx: Callable[..., Any] | None = None) -> None:
        self.name = name
        self.overload = getattr(torch.ops.torchroi, name).default
        self.eager_call = self.overload.op
        self.onnx = onnx
        self.conversions = []
        self.thresholds = []
        for position, argument in enumerate(self.overload._schema.arguments):
            kind = str(argument.type)
            if isinstance(argument.type, torch.OptionalType):
                kind = str(argument.type.getElementType())
            if kind in _CONVERSIONS:
                self.conversions.append((position, argument.name, *_CONVERSIONS[kind]))
            if kind == "number":
                self.thresholds.append(position)

    def __call__(self, *arguments: Any) -> Any:
        values = [*arguments]
        if is_tracing():
            return self._trace(values)
        for position, name, plain_type, convert in self.conversions:
            value = values[position]
            if type(value) is not plain_type and value is not None:
                values[position] = convert(self.name, name, value)
        if is_compiling():
            return self._in_graph(values)
        try:
            return self.eager_call(*values)
        except TypeError:
            # Unrelated tensor subclasses, such as an image and its boxes, each decline the call.
            with torch._C.DisableTorchFunctionSubclass():
                return self.eager_call(*values)

    def _in_graph(self, values: list[Any]) -> Any:
        if exporting_to_onnx():
            return self._in_onnx(values)
        if torch.compiler.is_exporting():
            for position in self.thresholds:
                values[position] = _finite(values[position])
        return self.overload(*values)

    def _in_onnx(self, values: list[Any]) -> Any:
        if self.onnx is None:
            raise NotImplementedError(f"{self.name}: has no ONNX form; use torch.export")
        return self.onnx(*[value.lower() if type(value) is str else value for value in values])

    def _trace(self, values: list[Any]) -> Any:
        if _in_onnx_export():
            raise NotImplementedError(
                "torchroi: torch.onnx.export must be called with dynamo=True, its default, "
                "got dynamo=False"
            )
        conversions = {position: (name, convert) for position, name, _, convert in self.conversions}
        return call_with_traced_numbers(self.name, values, conversions)
