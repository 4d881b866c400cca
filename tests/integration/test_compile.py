"""opcheck, torch.compile, torch.export and AOTInductor."""

import inputs
import op_calls
import pytest
import torch
from op_modules import Call, run_in_fresh_process
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import torchroi


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # Cached graphs would outlive a change to the ops.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@pytest.fixture
def device(device, backend):
    if backend == "emulated":
        pytest.skip("compilers see the ops, not their kernels")
    return device


def with_gradients(function, tensors):
    results = tree_leaves(function(tensors))
    leaves = [leaf for leaf in tree_leaves(tensors) if leaf.requires_grad]
    if results[-1].requires_grad:
        results += torch.autograd.grad(results[-1].square().sum(), leaves)
    return results


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "torchroi":
            self.calls[op] = args, kwargs
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("op", op_calls.OPS)
def test_opcheck(device, op):
    call = Call(op)
    # opcheck's own loss cannot add a floating output to an integer one that comes first.
    first_output = tree_leaves(call(call.inputs(device)))[0]
    tensors = call.inputs(device, grad=first_output.is_floating_point())
    given = dict(zip(call.names, tensors, strict=True)) | call.options
    torch.library.opcheck(getattr(torch.ops.torchroi, op).default, (), given)


@pytest.mark.parametrize(
    ("op", "layout"),
    [(op, "nchw") for op in op_calls.DIFFERENTIABLE_OPS]
    + [(op, "nhwc") for op in op_calls.POOLING_OPS],
)
def test_opcheck_of_the_inner_ops(device, op, layout):
    def lay_out(tensor):
        return (
            tensor.contiguous(memory_format=inputs.LAYOUTS[layout]) if tensor.dim() == 4 else tensor
        )

    call = Call(op)
    with Recorder() as recorder:
        with_gradients(call, tree_map(lay_out, call.inputs(device, grad=True)))
    assert len(recorder.calls) >= 2
    for inner, arguments in recorder.calls.items():
        detached = tree_map(lambda x: x.detach() if torch.is_tensor(x) else x, arguments)
        torch.library.opcheck(inner, *detached)


@pytest.mark.slow
@pytest.mark.parametrize("op", op_calls.OPS)
def test_compiles_once_for_any_box_count(device, op):
    call = Call(op)
    compiled = torch.compile(call, fullgraph=True, dynamic=True)
    for count, stance in [(29, "default"), (37, "fail_on_recompile"), (50, "fail_on_recompile")]:
        # Inductor reorders the long sums in soft-NMS's gradient, which float32 would show.
        dtype = torch.float64 if op == "soft_nms" else torch.float32
        tensors = call.inputs(device, grad=True, count=count, dtype=dtype)
        with torch.compiler.set_stance(stance):
            assert_close(with_gradients(compiled, tensors), with_gradients(call, tensors))


@pytest.mark.parametrize("op", op_calls.DIFFERENTIABLE_OPS)
def test_compiled_autograd(device, op):
    call = Call(op)
    for count in (6, 6, 9):
        tensors = call.inputs(device, grad=True, count=count)
        leaves = [leaf for leaf in tree_leaves(tensors) if leaf.requires_grad]
        expected = with_gradients(call, tensors)[-len(leaves) :]
        loss = tree_leaves(call(tensors))[-1].square().sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            loss.backward()
        assert_close([leaf.grad for leaf in leaves], expected)


def any_size(tensors):
    return tree_map(lambda tensor: [Dim.AUTO] * tensor.dim(), tensors)


@pytest.mark.parametrize("op", op_calls.OPS)
def test_exports_for_any_size(device, op):
    call = Call(op)
    example = (call.inputs(device, count=29),)
    program = torch.export.export(call, example, dynamic_shapes=any_size(example))
    for exported in (program, program.run_decompositions()):
        for count in (0, 1, 40):
            tensors = call.inputs(device, count=count, side=20)
            assert_close(exported.module()(tensors), call(tensors))


class Detector(torch.nn.Module):
    """Every size after the score filter depends on the data."""

    def __init__(self):
        super().__init__()
        self.pooler = torchroi.MultiScaleRoIAlign(["fine", "coarse"], 4, 2, canonical_scale=64)

    def forward(self, image, boxes, scores, labels):
        confident = scores > 0.3
        boxes, scores, labels = boxes[confident], scores[confident], labels[confident]
        boxes = boxes[torchroi.batched_nms(boxes, scores, labels, 0.3)]
        size = image.size(2), image.size(3)
        pyramid = {"fine": image[..., ::2, ::2], "coarse": image[..., ::4, ::4]}
        masks = self.pooler(pyramid, [boxes], [size])[:, 0].sigmoid()
        pooled = torchroi.roi_pool(image, [boxes], 2)
        return (
            torchroi.box_iou(boxes, boxes),
            pooled,
            torchroi.paste_masks(masks, boxes, size, None),
        )

    @staticmethod
    def inputs(count, height, width):
        image, boxes = inputs.features(1, 3, height, width), inputs.boxes(count, height, width)
        return image, boxes, inputs.scores(count), inputs.integers(2, count)

    def export(self):
        count, height, width = Dim("count"), Dim.DYNAMIC, Dim.DYNAMIC
        sizes = {2: height, 3: width}, {0: count}, {0: count}, {0: count}
        return torch.export.export(self, self.inputs(30, 40, 48), dynamic_shapes=sizes)


@pytest.mark.slow
def test_exported_detector_runs_in_a_fresh_process(tmp_path):
    model = Detector()
    torch.export.save(model.export(), tmp_path / "model.pt2")
    cases = [Detector.inputs(*sizes) for sizes in [(50, 64, 56), (7, 36, 90), (0, 40, 48)]]
    torch.save([(case, model(*case)) for case in cases], tmp_path / "cases.pt")
    code = """
model = torch.export.load(sys.argv[1]).module()
for arguments, expected in torch.load(sys.argv[2]):
    torch.testing.assert_close(model(*arguments), expected)
"""
    run_in_fresh_process(code, tmp_path / "model.pt2", tmp_path / "cases.pt")


@pytest.mark.slow
def test_aot_inductor(tmp_path):
    model, path = Detector(), str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(model.export(), package_path=path)
    case = Detector.inputs(50, 64, 56)
    assert_close(tuple(torch._inductor.aoti_load_package(path)(*case)), model(*case))
