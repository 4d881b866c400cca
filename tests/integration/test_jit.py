"""TorchScript, tracing, torch.fx, pickling and inference mode."""

import pickle

import inputs
import op_calls
import pytest
import torch
from op_modules import Call, run_in_fresh_process
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import torchroi


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def module_calls():
    """name -> (module, arguments), with each form of argument that the modules accept."""
    maps, boxes = inputs.features(2, 3, 16, 16), inputs.boxes(9, 32, 32)
    rois, listed = inputs.with_image_index(boxes, 2), [boxes[:4], boxes[4:]]
    scores, idxs = inputs.scores(9), inputs.integers(2, 9)
    pyramid = ({"a": maps, "b": maps[..., ::2, ::2]}, listed, [(32, 32), (30, 31)])
    return {
        "nms": (torchroi.NMS(0.1), (boxes, scores)),
        "nms-groups": (torchroi.NMS(0, score_threshold=0, max_output=3), (boxes, scores, idxs)),
        "iou": (torchroi.BoxIoU("xywh"), (boxes, boxes[:2])),
        "pool": (torchroi.RoIPool(3, 1), (maps, rois)),
        "pool-list": (torchroi.RoIPool((3, 2), 0.5), (maps, listed)),
        "align": (torchroi.RoIAlign([3, 2], 0.5, 2), (maps, rois)),
        "align-list": (torchroi.RoIAlign(3, 0.5, -1, True), (maps, listed)),
        "pyramid": (torchroi.MultiScaleRoIAlign(["a", "b"], 3, 2, canonical_scale=32), pyramid),
        "pyramid-scales": (torchroi.MultiScaleRoIAlign(["b"], (3, 2), 2, scales=[0.25]), pyramid),
    }


def to(device, values):
    return tree_map(lambda value: value.to(device) if torch.is_tensor(value) else value, values)


@pytest.mark.torchscript
@pytest.mark.parametrize("op", op_calls.OPS)
def test_scripted_function(device, op):
    function, given = getattr(torchroi, op), to(device, op_calls.arguments(op))
    assert_same(torch.jit.script(function)(**given), function(**given))


@pytest.mark.parametrize("op", op_calls.OPS)
@pytest.mark.parametrize("tracer", [pytest.param("jit", marks=pytest.mark.torchscript), "fx"])
def test_traced_function_takes_other_sizes(device, op, tracer):
    call = Call(op)
    if tracer == "jit":
        traced = torch.jit.trace(call, (call.inputs(device),))
    else:
        traced = torch.fx.symbolic_trace(call)
    other = call.inputs(device, count=11, side=16)
    assert_same(traced(other), call(other))


@pytest.mark.parametrize("name", module_calls())
@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda module: torch.jit.script(module), marks=pytest.mark.torchscript),
        torch.fx.symbolic_trace,
        lambda module: pickle.loads(pickle.dumps(module)),
    ],
    ids=["script", "fx", "pickle"],
)
def test_converted_module(device, name, convert):
    module, arguments = module_calls()[name]
    arguments = to(device, arguments)
    assert_same(convert(module)(*arguments), module(*arguments))


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")  # Inferred scales become constants.
@pytest.mark.parametrize("name", module_calls())
def test_traced_module(device, name):
    module, arguments = module_calls()[name]
    arguments, sizes = (arguments[:2], arguments[2:]) if "pyramid" in name else (arguments, ())
    traced = torch.jit.trace(lambda *tensors: module(*tensors, *sizes), to(device, arguments))
    moved = to(device, tree_map(lambda tensor: tensor.flip(0), arguments))
    assert_same(traced(*moved), module(*moved, *sizes))


@pytest.mark.parametrize("op", op_calls.OPS)
def test_inference_mode(device, op):
    call = Call(op)
    expected = call(call.inputs(device))
    with torch.inference_mode():
        assert_same(call(call.inputs(device)), expected)


@pytest.mark.torchscript
def test_scripted_module_trains(device):
    module, (maps, rois) = module_calls()["align"]
    maps, rois = maps.to(device).requires_grad_(), rois.to(device).requires_grad_()
    scripted = torch.jit.script(module)
    expected = torch.autograd.grad(module(maps, rois).square().sum(), (maps, rois))
    for _ in range(3):  # The executor optimises the graph after its first runs.
        assert_same(
            torch.autograd.grad(scripted(maps, rois).square().sum(), (maps, rois)), expected
        )


@pytest.mark.slow
@pytest.mark.torchscript
def test_saved_programs_run_in_a_fresh_process(tmp_path):
    programs = {name: (torch.jit.script(m), m, args) for name, (m, args) in module_calls().items()}
    for op in op_calls.OPS:
        call = Call(op)
        programs[f"traced-{op}"] = torch.jit.trace(call, (call.inputs(),)), call, (call.inputs(),)
    for name, (program, module, arguments) in programs.items():
        program.save(tmp_path / f"{name}.pt")
        torch.save((arguments, module(*arguments)), tmp_path / f"{name}.case")
    code = """
from pathlib import Path
paths = list(Path(sys.argv[1]).glob("*.pt"))
assert len(paths) == int(sys.argv[2])
for path in paths:
    arguments, expected = torch.load(path.with_suffix(".case"))
    torch.testing.assert_close(torch.jit.load(path)(*arguments), expected, rtol=0, atol=0)
"""
    run_in_fresh_process(code, tmp_path, len(programs))
