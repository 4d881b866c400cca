"""Calls of the public ops by name, for the tests and the campaign that treat them all alike."""

import inputs
import torch
from op_records import RECORDS
from op_records._samples import Scene
from torch.utils._pytree import tree_leaves, tree_map

import torchroi

OPS = list(RECORDS)
DIFFERENTIABLE_OPS = [op for op in OPS if RECORDS[op].derivatives]
VARIABLE_LENGTH_OPS = [op for op in OPS if RECORDS[op].variable_length]
FIXED_SHAPE_OPS = [op for op in OPS if not RECORDS[op].variable_length]
MATRIX_OPS = [op for op in OPS if RECORDS[op].matrix]
POOLING_OPS = [op for op in OPS if RECORDS[op].features]
ONNX_OPS = [op for op in OPS if RECORDS[op].onnx]


def arguments(op, count=6, channels=3, side=12, dtype=torch.float32):
    """The keyword arguments of the op's sample call, with `count` boxes."""
    return RECORDS[op].sample(Scene(count, channels, side, dtype))


def tensor_names(op):
    return [name for name, value in arguments(op).items() if torch.is_tensor(tree_leaves(value)[0])]


TENSORS = [(op, name) for op in OPS for name in tensor_names(op)]


def changed(given, name, change):
    """`given`, with `change` applied to the tensor, or each of the tensors, called `name`."""
    return {**given, name: tree_map(change, given[name])}


def outputs(op, given):
    return tree_leaves(getattr(torchroi, op)(**given))


def outputs_and_gradients(op, given, upstream=lambda gradient: gradient):
    """The outputs, then every floating-point argument's gradient if the op has a derivative."""
    leaves = []

    def track(value):
        if torch.is_tensor(value) and value.is_floating_point() and op in DIFFERENTIABLE_OPS:
            leaves.append(value.detach().requires_grad_())
            return leaves[-1]
        return value

    results = outputs(op, tree_map(track, given))
    last = results[-1]
    if last.requires_grad:
        gradient = upstream(inputs.normal(*last.shape, seed=99).to(last))
        results += torch.autograd.grad(last, leaves, gradient)
    return [result.detach() for result in results]
