"""Direct calls of every op in torch.ops.torchroi, with a few arguments of a valid call spoiled.

The valid calls are recorded from forward, backward and tangent passes, so new ops join by
themselves.
"""

import functools

import inputs
import torch
from op_calls import (
    DIFFERENTIABLE_OPS,
    OPS,
    VARIABLE_LENGTH_OPS,
    arguments,
    outputs,
    outputs_and_gradients,
)
from op_checks import REFUSALS
from op_records import RECORDS
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .draws import EXTREMES

DTYPES = [*inputs.FEATURE_DTYPES, *inputs.INTEGER_DTYPES, torch.bool, torch.uint64, torch.complex64]
# Nothing between 1025 and 2^62: such sizes are valid requests for gigabytes.
INTEGERS = [-(2**62), -(2**31), -1, 0, 1, 2, 3, 5, 9, 11, 1025, 2**62, 2**63 - 1]
FLOATS = [*EXTREMES, *inputs.NON_FINITE, -1.0, 0.5, 1e-310, 1e300]
WORDS = ["", "iou", "giou", "ciou", "xywh", "gaussian", "%s%n", "x" * 300]


def _name(op):
    return op.split(".")[1] if op.startswith("torchroi.") else None


def _with_tangent(tensor):
    return forward_ad.make_dual(tensor, tensor.clone()) if tensor.is_floating_point() else tensor


@functools.cache
def valid_arguments():
    """op name -> the arguments of some valid calls, defaults included."""
    calls = {}

    def record(mode, op, types, args=(), kwargs=None):
        if name := _name(str(op)):
            schema = getattr(torch.ops.torchroi, name).default._schema
            defaults = [argument.default_value for argument in schema.arguments[len(args) :]]
            calls.setdefault(name, []).append([*args, *defaults])
        return op(*args, **(kwargs or {}))

    class Outermost(TorchFunctionMode):
        __torch_function__ = record

    class Innermost(TorchDispatchMode):
        __torch_dispatch__ = record

    for recorder in (Outermost, Innermost):
        for op in OPS:
            for channels in (2, 17):
                with recorder():
                    outputs_and_gradients(op, arguments(op, channels=channels))
    for op in OPS:
        with Outermost():
            outputs(op, arguments(op) | RECORDS[op].other_form)
    for op in DIFFERENTIABLE_OPS:
        with forward_ad.dual_level():
            given = tree_map_only(torch.Tensor, _with_tangent, arguments(op))
            with Innermost():
                outputs(op, given)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), calls)


def _resized(draw, tensor):
    shape = list(tensor.shape)
    if shape:
        dim = draw.randrange(len(shape))
        shape[dim] = draw.choice([0, 1, max(shape[dim] - 1, 0), shape[dim] + 1, 2 * shape[dim]])
    return torch.ones(shape, dtype=tensor.dtype)


def _with_bad_values(draw, tensor):
    bad = EXTREMES + inputs.NON_FINITE + [-2, -1, 0.5, 2, 1000]
    return draw.sprinkled(tensor.clone(memory_format=torch.contiguous_format), bad)


def _spoiled_tensor(draw, tensor):
    return draw.choice(
        [
            lambda: _resized(draw, tensor),
            lambda: _resized(draw, tensor),
            lambda: _with_bad_values(draw, tensor),
            lambda: _with_bad_values(draw, tensor),
            lambda: tensor.to(draw.choice(DTYPES)),
            lambda: tensor.unsqueeze(draw.randint(0, tensor.dim())),
            lambda: tensor[0],
            lambda: tensor.transpose(0, -1),
            lambda: draw.choice(list(inputs.STRIDINGS.values()))(tensor),
            lambda: draw.choice([tensor.to("meta"), tensor.to_sparse()]),
        ]
    )()


def _spoiled(draw, value, kind):
    """Another value of the type that the schema calls `kind`."""
    if isinstance(value, list | tuple):
        value = list(value)
        if draw.chance(0.3):
            return draw.choice([[], value[:-1], value + value[:1], value * 9])
        position = draw.randrange(len(value))
        value[position] = _spoiled(draw, value[position], kind)
        return value
    if "Tensor" in kind:
        return _spoiled_tensor(draw, torch.zeros(6) if value is None else value)
    if "bool" in kind:
        return not value
    return draw.choice(WORDS if "str" in kind else FLOATS if "float" in kind else INTEGERS)


def _call(op, args, differentiate):
    def track(tensor):
        dense = tensor.layout == torch.strided and not tensor.is_meta
        return tensor.detach().requires_grad_(
            differentiate and dense and tensor.is_floating_point()
        )

    return tree_leaves(op(*tree_map_only(torch.Tensor, track, args)))


def bad_call(draw):
    name = draw.choice(sorted(valid_arguments()))
    op, args = getattr(torch.ops.torchroi, name).default, list(draw.choice(valid_arguments()[name]))
    for position in draw.sample(range(len(args)), draw.choice([1, 1, 2])):
        kind = str(op._schema.arguments[position].real_type)
        args[position] = _spoiled(draw, args[position], kind)
    draw.describe(name, args)
    try:
        results = _call(op, args, differentiate=draw.chance(0.3))
    except REFUSALS as error:
        assert "INTERNAL ASSERT" not in str(error)
        by_torch = name in VARIABLE_LENGTH_OPS and "meta Tensors" in str(error)
        assert name not in OPS or by_torch or str(error).startswith(f"{name}: "), error
        return
    for result in results:
        if not result.is_meta:
            result.clone()  # reads every element, for the sanitizers
    if name in DIFFERENTIABLE_OPS and results[-1].requires_grad:
        results[-1].sum().backward()
