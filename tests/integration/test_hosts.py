"""Ops in a forked process, and on a device that has no kernels of its own."""

import pytest
from op_modules import run_in_fresh_process

pytestmark = pytest.mark.slow


def test_a_forked_child_of_a_process_with_threads_does_not_hang():
    code = """
import os, signal
torch.set_num_threads(2)
boxes = torch.rand(40000, 4).cumsum(1).half()
arguments = boxes, torch.rand(40000), torch.arange(40000) % 80, 0.5, 0.1
expected = torchroi.batched_nms(*arguments)
if os.fork() == 0:
    signal.alarm(60)
    os._exit(0 if torch.equal(torchroi.batched_nms(*arguments), expected) else 1)
assert os.wait()[1] == 0
assert torch.equal(torchroi.batched_nms(*arguments), expected)
"""
    run_in_fresh_process(code)


def test_another_device_runs_through_the_host_with_gradients():
    """torch's lazy device takes the same way as MPS and XPU, and needs no hardware."""
    code = """
import torch._lazy.ts_backend
torch._lazy.ts_backend.init()
given = torch.rand(1, 3, 8, 8), 3 * torch.rand(6, 4).cumsum(1), torch.rand(6)

def results(device):
    maps, boxes, scores = (tensor.to(device, copy=True).requires_grad_() for tensor in given)
    values = [
        torchroi.roi_align(maps, [boxes], 2),
        torchroi.roi_pool(maps, [boxes], 2),
        torchroi.generalized_box_iou(boxes, boxes[:2]),
    ]
    values += torch.autograd.grad(sum(value.square().sum() for value in values), (maps, boxes))
    values += [torchroi.nms(boxes, scores, 0.3), torchroi.paste_masks(maps[0], boxes[:3], 8)]
    assert {value.device.type for value in values} == {device}
    return [value.cpu() for value in values]

torch.testing.assert_close(results("lazy"), results("cpu"))
"""
    run_in_fresh_process(code)
