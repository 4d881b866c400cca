"""What only a GPU shows: streams, graph capture, host waits and agreement with the CPU."""

import inputs
import op_calls
import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import torchroi

pytestmark = pytest.mark.parametrize("backend", ["cuda"], indirect=True)


def on(device, op, count=300):
    given = op_calls.arguments(op, count=count, side=40)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), given)


def tensors(given):
    return [leaf for leaf in tree_leaves(given) if torch.is_tensor(leaf)]


@pytest.mark.parametrize("op", op_calls.OPS)
def test_runs_on_the_current_stream(device, op):
    source = on(device, op)
    expected = op_calls.outputs_and_gradients(op, source)
    given = tree_map_only(torch.Tensor, torch.zeros_like, source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would run before its inputs arrive.
        torch.cuda._sleep(20_000_000)
        torch._foreach_copy_(tensors(given), tensors(source))
        actual = op_calls.outputs_and_gradients(op, given)
    torch.cuda.synchronize()
    assert_close(actual, expected)


@pytest.mark.parametrize(
    ("op", "count"), [*((op, 300) for op in op_calls.FIXED_SHAPE_OPS), ("padded_nms", 9000)]
)
def test_replays_in_a_graph(device, op, count):
    """Capture fails on any wait of the host for the GPU."""
    source = on(device, op, count)
    expected = op_calls.outputs_and_gradients(op, source)
    given = tree_map_only(torch.Tensor, torch.zeros_like, source)
    upstream = inputs.normal(*op_calls.outputs(op, source)[-1].shape, seed=99).to(device)
    graph = torch.cuda.CUDAGraph()
    leaves = [t.requires_grad_() for t in tensors(given) if t.is_floating_point()]
    with torch.cuda.graph(graph):
        actual = op_calls.outputs(op, given)
        if len(expected) > len(actual):
            actual += torch.autograd.grad(actual[-1], leaves, upstream)
    with torch.no_grad():
        torch._foreach_copy_(tensors(given), tensors(source))
    graph.replay()
    assert_close(actual, expected)


@pytest.mark.parametrize("op", op_calls.VARIABLE_LENGTH_OPS)
def test_variable_length_results_wait_once(device, op):
    given = on(device, op)
    with torch.profiler.profile(acc_events=True) as profile:
        op_calls.outputs(op, given)
    assert [event.name for event in profile.events()].count("cudaStreamSynchronize") == 1


def test_a_million_boxes_match_the_cpu_in_bounded_memory(device):
    boxes, scores = inputs.arranged("scattered", 1_000_000), inputs.scores(1_000_000)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    keep = torchroi.nms(boxes.to(device), scores.to(device), 0.5)
    assert torch.cuda.max_memory_allocated() - before < 200 * len(boxes)
    assert torch.equal(keep.cpu(), torchroi.nms(boxes, scores, 0.5))


@pytest.mark.parametrize("op", op_calls.OPS)
def test_mixed_devices_are_refused(device, op):
    given = op_calls.changed(on(device, op), op_calls.tensor_names(op)[-1], torch.Tensor.cpu)
    with pytest.raises(RuntimeError, match=f"{op}: .* same device"):
        op_calls.outputs(op, given)


@pytest.mark.parametrize("op", op_calls.OPS)
def test_runs_on_the_tensors_device(device, op):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    actual = op_calls.outputs_and_gradients(op, on("cuda:1", op))
    assert_close(actual, op_calls.outputs_and_gradients(op, on(device, op)), check_device=False)
