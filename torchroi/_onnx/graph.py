"""What every ONNX form needs to build its graph."""

import inspect

import torch
from torch import Tensor


def constant(value: float | list, like: Tensor) -> Tensor:
    """``value`` in the dtype of ``like``. The exporter may round a bare number to float32."""
    return torch.tensor(value, dtype=like.dtype, device=like.device)


def positions(tensor: Tensor, dim: int = 0) -> Tensor:
    """0, 1, 2 and so on, along one dimension of ``tensor``."""
    return torch.arange(tensor.size(dim), device=tensor.device)


def largest(counts: Tensor) -> Tensor:
    """The largest of ``counts``, and at least 1. Runtimes disagree on the maximum of nothing."""
    return torch.cat([counts.flatten(), counts.new_ones(1)]).amax(0)


def indices_of(mask: Tensor) -> Tensor:
    """Where a one-dimensional ``mask`` is not 0."""
    indices = mask.nonzero()[:, 0]
    # The bound that the exporter would work out by itself can overflow its int64.
    torch._check(indices.size(0) < 2**31)
    return indices


def require_columns(op: str, boxes: Tensor, columns: int) -> None:
    if boxes.dim() != 2 or boxes.size(1) != columns:
        raise ValueError(f"{op}: boxes must be [N, {columns}], got {list(boxes.shape)}")


def four_columns(boxes: Tensor, first: int = 0) -> Tensor:
    """Unlike a slice, this has the fixed width that OpenVINO needs, even if ``boxes`` has not."""
    return boxes.index_select(1, torch.arange(first, first + 4, device=boxes.device))


def arithmetic_type(*tensors: Tensor) -> torch.dtype:
    is_double = any(tensor.dtype == torch.float64 for tensor in tensors)
    return torch.float64 if is_double else torch.float32


def opset_is_below(version: int) -> bool:
    """Whether the running export is known to target an opset below ``version``.

    PyTorch has no call that tells, so this reads the exporter's own argument from the stack.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("torch.onnx"):
            opset = frame.f_locals.get("opset_version")
            if opset is not None:
                return opset < version
        frame = frame.f_back
    return False


# The exporter retries under Dynamo, which must run that function and not trace it. This is what
# torch.compiler.assume_constant_result does, without the second it takes to import Dynamo.
opset_is_below._dynamo_marked_constant = True  # type: ignore[attr-defined]
