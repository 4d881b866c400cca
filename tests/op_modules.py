"""Each public op as a module whose inputs are the op's tensors, for tracers and compilers."""

import subprocess
import sys

import op_calls
import torch
from torch.utils._pytree import tree_map

import torchroi


class Call(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op
        self.names = op_calls.tensor_names(op)
        given = op_calls.arguments(op)
        self.options = {name: given[name] for name in given if name not in self.names}

    def forward(self, tensors):
        named = {name: tensors[index] for index, name in enumerate(self.names)}
        return getattr(torchroi, self.op)(**named, **self.options)

    def inputs(self, device="cpu", grad=False, **sizes):
        def place(tensor):
            differentiable = (
                grad and tensor.is_floating_point() and self.op in op_calls.DIFFERENTIABLE_OPS
            )
            return tensor.to(device).requires_grad_(differentiable)

        given = op_calls.arguments(self.op, **sizes)
        return tree_map(place, tuple(given[name] for name in self.names))


def run_in_fresh_process(code, *arguments):
    command = [sys.executable, "-c", f"import sys, torch, torchroi\n{code}", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
