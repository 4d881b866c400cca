"""Keeps convolutions right under Inductor when their batch size depends on the data.

For such a batch, like the boxes that NMS keeps, torch takes a convolution's output to be contiguous
while Inductor lays it out channels-last. ``torch.compile`` then fails an assertion, and AOTInductor
returns wrong values. Inductor changes the layout of 2-D convolutions only, so the same work is
given to it as 3-D convolutions of depth 1. Swapping the calls, and not the layers, keeps the
weights, the hooks and any layers that a user has put in.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ._op import exporting_to_onnx

# For each function: its 3-D form, and the arguments after input, weight and bias, in order.
_IN_3D: dict[Callable[..., Tensor], tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    torch.conv2d: (torch.conv3d, ("stride", "padding", "dilation", "groups")),
    torch.conv_transpose2d: (
        torch.conv_transpose3d,
        ("stride", "padding", "output_padding", "groups", "dilation"),
    ),
}
# The value of each per-axis argument that leaves the new axis alone.
_ALONG_DEPTH = {"stride": 1, "padding": 0, "output_padding": 0, "dilation": 1}
_DYNAMO_KNOWS_DATA_DEPENDENT_SIZES = torch.__version__ >= "2.15"


def _with_depth(value: int | str | Sequence[int], along_depth: int) -> str | tuple[int, int, int]:
    if isinstance(value, str):  # padding="same" or "valid"
        return value
    if isinstance(value, int):
        return along_depth, value, value
    return along_depth, value[0], value[-1]


class _DepthOneConvolutions(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is not torch.conv2d and function is not torch.conv_transpose2d:
            return function(*args, **kwargs)
        in_3d, options = _IN_3D[function]
        given = dict(zip(("input", "weight", "bias", *options), args, strict=False)) | kwargs
        for name in ("input", "weight"):
            given[name] = given[name].unsqueeze(-3)
        for name, along_depth in _ALONG_DEPTH.items():
            if name in given:
                given[name] = _with_depth(given[name], along_depth)
        return in_3d(**given).squeeze(-3)


def _size_may_depend_on_data(batch: Tensor) -> bool:
    # Importing these takes a second, which the compiler has already spent.
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, has_static_value

    if _DYNAMO_KNOWS_DATA_DEPENDENT_SIZES:
        return has_free_unbacked_symbols(batch)
    return not has_static_value(batch.size(0))


def safe_convolutions(batch: Tensor) -> AbstractContextManager[Any]:
    """The context in which to convolve ``batch``. It acts only in graphs that Inductor may get."""
    if (
        torch.compiler.is_compiling()
        and not exporting_to_onnx()
        and _size_may_depend_on_data(batch)
    ):
        return _DepthOneConvolutions()
    return nullcontext()
