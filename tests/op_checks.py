"""Comparisons shared by the op tests."""

import re
import subprocess
import sys

import inputs
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torchroi

REFUSALS = (RuntimeError, ValueError, TypeError, IndexError, NotImplementedError)

# Few channels, NCHW and channels-last each have their own pooling loop.
every_loop = pytest.mark.parametrize(
    ("channels", "layout"), [(1, "nchw"), (3, "nhwc"), (19, "nchw"), (19, "nhwc")]
)


def moved(values, device):
    """`values` with every tensor in it on `device`."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), values)


def on(device, function):
    """`function`, taking and returning CPU tensors but running on `device`."""

    def call(*args, **kwargs):
        result = function(*moved(args, device), **moved(kwargs, device))
        assert all(tensor.device.type == device.type for tensor in tree_leaves(result))
        return moved(result, "cpu")

    return call


def floats(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)


def only_on(backend, *backends):
    if backend not in backends:
        pytest.skip(f"sized for {' and '.join(backends)}")


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_near(actual, expected, arithmetic=None):
    """Equal, but for float32 or float64 arithmetic and one final rounding to `actual`'s dtype."""
    expected = torch.as_tensor(expected, dtype=torch.float64).detach().cpu()
    magnitudes = expected[expected.isfinite()].abs()
    scale = max(1.0, magnitudes.max().item()) if magnitudes.numel() else 1.0
    noise = 1e-12 if (arithmetic or actual.dtype) == torch.float64 else 4e-6
    torch.testing.assert_close(
        actual.detach().cpu().double(),
        expected,
        rtol=torch.finfo(actual.dtype).eps,
        atol=noise * scale,
        equal_nan=True,
    )


def with_gradients(function, *tensors, dtype=None):
    """[output, each tensor's gradient], for a seeded output gradient that `dtype` holds exactly."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    output = function(*leaves)
    upstream = inputs.normal(*output.shape, seed=99, dtype=dtype or output.dtype).to(output)
    return [output.detach(), *torch.autograd.grad(output, leaves, upstream)]


def assert_same_function(function, expected_function, *tensors, arithmetic=None):
    """The values agree, and so do the gradients in each of `tensors`."""
    actual = with_gradients(function, *tensors)
    expected = with_gradients(expected_function, *tensors, dtype=actual[0].dtype)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours, theirs, arithmetic)


def refusal(op, *words):
    """Expects an error that begins with the op's name and holds all of `words`."""
    mentions = "".join(f"(?=.*{re.escape(str(word))})" for word in words)
    return pytest.raises(REFUSALS, match=f"(?si)^{op}: {mentions}")


_CALL_SAVED = """
import sys, torch, torchroi
getattr(torchroi, sys.argv[1])(*torch.load(sys.argv[2]))
torch.cuda.synchronize()
"""


def assert_index_refused(device, tmp_path, op, argument, *args):
    """An exception, or on a GPU a device-side assertion, which spoils the process it fires in."""
    if device.type != "cuda":
        with refusal(op, argument):
            getattr(torchroi, op)(*args)
        return
    torch.save(moved(args, device), tmp_path / "args.pt")
    command = [sys.executable, "-c", _CALL_SAVED, op, tmp_path / "args.pt"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode != 0
    assert "device-side assert" in result.stderr
    assert re.search(r"Assertion .*ind(ex|ices)", result.stdout + result.stderr)
