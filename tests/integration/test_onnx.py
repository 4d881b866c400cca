"""Export to standard ONNX operators, checked in ONNX Runtime."""

import math

import inputs
import op_calls
import pytest
import torch
from op_modules import Call
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import torchroi

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")
pytestmark = pytest.mark.slow

EXPORTABLE = ["nms", "batched_nms", "box_iou", "roi_pool", "roi_align", "multiscale_roi_align"]


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, tensors):
        return self.function(*tensors)


def exported(module, tensors):
    sizes = tree_map(lambda tensor: [Dim.AUTO] * tensor.dim(), (tensors,))
    model = torch.onnx.export(module.eval(), (tensors,), dynamic_shapes=sizes).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(model.SerializeToString())

    def run(tensors):
        pairs = zip(session.get_inputs(), tree_leaves(tensors), strict=True)
        feed = {entry.name: tensor.numpy() for entry, tensor in pairs}
        return [torch.from_numpy(result) for result in session.run(None, feed)]

    return run


def check(module, example, *cases):
    run = exported(module, example)
    for case in cases:
        assert_close(run(case), tree_leaves(module(case)), equal_nan=True)


@pytest.mark.parametrize("op", EXPORTABLE)
def test_runs_at_other_sizes(op):
    call = Call(op)
    cases = [call.inputs(count=count, side=20) for count in (0, 1, 40)]
    check(call, call.inputs(count=29), *cases)


def test_nms_keeps_its_rules_and_its_length_is_usable():
    def select(boxes, scores, idxs):
        keep = torchroi.batched_nms(boxes, scores, idxs, 0.3)
        top = torchroi.nms(boxes, scores, 0.3, score_threshold=0.2, max_output=20)
        return keep, top, torch.arange(keep.size(0))

    def case(count):
        scores = inputs.scores(count).mul(10).round().div(10)
        scores[::9], scores[1::17] = math.nan, -math.inf
        return inputs.arranged("broken", count), scores, inputs.integers(3, count) * 2**40 - 5

    check(Function(select), case(30), case(400), case(2), case(0))


def test_pooling_takes_lists_and_odd_boxes():
    def pool(maps, first, second):
        return (
            torchroi.RoIAlign(3, 0.5, -1, aligned=True)(maps, [first, second]),
            torchroi.roi_align(maps, [first, second], (2, 4), 0.5, 2),
            torchroi.multiscale_roi_align([maps[..., ::4, ::4], maps], [first], 2, [1 / 8, 1 / 2]),
            torchroi.box_iou(first, second, "cxcywh"),
        )

    maps = inputs.features(2, 3, 100, 100)
    odd = torch.cat([inputs.arranged("broken", 40), inputs.boxes(20, 200, 200)])
    check(Function(pool), (maps, inputs.boxes(5), inputs.boxes(7)), (maps, odd, inputs.boxes(9)))


@pytest.mark.parametrize("op", sorted(set(op_calls.OPS) - set(EXPORTABLE)))
def test_other_ops_raise(op):
    call = Call(op).eval()
    with pytest.raises(Exception, match=f"{op}: has no ONNX form"):
        torch.onnx.export(call, (call.inputs(),))
