"""Export to standard ONNX operators, checked in ONNX Runtime and OpenVINO.

Exports are slow, so each graph holds several calls and is exported once.
"""

import functools
import math

import inputs
import numpy as np
import op_calls
import pytest
import torch
from op_modules import Call
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import torchroi

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxscript")
pytestmark = pytest.mark.slow

OPSETS = [None, 22]
CALLS = [Call(op) for op in op_calls.ONNX_OPS]


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, tensors):
        return self.function(*tensors)


@functools.cache
def exported(function, make_example, opset=None):
    example = make_example()
    sizes = tree_map(lambda tensor: [Dim.AUTO] * tensor.dim(), (example,))
    program = torch.onnx.export(
        Function(function).eval(), (example,), dynamic_shapes=sizes, opset_version=opset
    )
    model = program.model_proto
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    return model


@functools.cache
def load(runtime, serialized):
    """A function from a dict of arrays to a list of them."""
    module = pytest.importorskip(runtime)
    if runtime == "onnxruntime":
        return functools.partial(module.InferenceSession(serialized).run, None)
    core = module.Core()
    # It picks bfloat16 where the CPU has it.
    settings = {"INFERENCE_PRECISION_HINT": "f32"}
    compiled = core.compile_model(core.read_model(serialized), "CPU", settings)
    return lambda feed: compiled(list(feed.values())).to_tuple()


def run(runtime, model, tensors):
    pairs = zip(model.graph.input, tree_leaves(tensors), strict=True)
    feed = {entry.name: tensor.contiguous().numpy() for entry, tensor in pairs}
    results = load(runtime, model.SerializeToString())(feed)
    return [torch.from_numpy(np.array(result)) for result in results]


def check(runtime, function, make_example, *cases, opset=None):
    model = exported(function, make_example, opset)
    for case in cases:
        assert_close(run(runtime, model, case), tree_leaves(function(*case)), equal_nan=True)


@pytest.fixture(params=["onnxruntime", "openvino"])
def runtime(request):
    pytest.importorskip(request.param)
    return request.param


@pytest.fixture
def wide_runtime():
    """OpenVINO computes float64 as float32, and int64 as int32."""
    pytest.importorskip("onnxruntime")
    return "onnxruntime"


def select(boxes, scores, idxs):
    keep = torchroi.batched_nms(boxes, scores, idxs, np.float64(0.5))
    return (
        keep,
        torch.arange(keep.size(0)),
        torchroi.nms(boxes, scores, 0.3, score_threshold=0.2, max_output=20),
        torchroi.nms(boxes, scores, 0, score_threshold=-math.inf),
        torchroi.nms(boxes, scores, 1),
    )


def detections(count=30, arrangement="broken"):
    """Scores full of ties, and fractional group ids; some of each are NaN."""
    scores = inputs.scores(count).mul(10).round().div(10)
    scores[::9] = math.nan
    scores[1::17] = -math.inf
    scores[2::19] = math.inf
    idxs = inputs.integers(4, count) / 4 - 0.25
    idxs[::5] = math.nan
    return inputs.arranged(arrangement, count), scores, idxs


@pytest.mark.parametrize("count", [0, 1, 2, 400])
def test_nms_at_other_sizes(runtime, count):
    check(runtime, select, detections, detections(count))


@pytest.mark.parametrize("arrangement", inputs.ARRANGEMENTS)
def test_nms_of_any_arrangement(runtime, arrangement):
    check(runtime, select, detections, detections(300, arrangement))


def test_nms_keeps_an_iou_that_equals_the_threshold(runtime):
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 3], [0, 5, 10, 10], [10, 0, 20, 10]])
    case = boxes, torch.ones(4), torch.zeros(4)
    half, _, tenths, zero, one = run(runtime, exported(select, detections, None), case)
    assert half.tolist() == one.tolist() == [0, 1, 2, 3]
    assert tenths.tolist() == [0, 1, 3]
    assert zero.tolist() == [0, 3]
    _, scores, idxs = detections(500)
    check(runtime, select, detections, (inputs.grid_boxes(500), scores, idxs))


def rank(boxes, scores):
    return torchroi.nms(boxes, scores, 0.5)


def tied_scores(count=9):
    return inputs.integers(count // 2, count).float()


def test_ties_are_ordered_where_a_single_int32_key_would_overflow(runtime):
    # Only a few boxes survive, which keeps the runtime's quadratic search short.
    count = 150_000
    boxes = inputs.arranged("disjoint", 200)[inputs.integers(200, count, seed=1)]
    scores = tied_scores(count)
    last = scores < 100
    boxes[last] = inputs.arranged("disjoint", int(last.sum())) + 1000
    check(runtime, rank, lambda: (inputs.boxes(9), tied_scores()), (boxes, scores))


def wide_box_ops(whole, scores, idxs):
    confident = scores % 5 > 0
    fine = whole.double() / 3
    return (
        torchroi.batched_nms(whole, scores, idxs, 0.3),
        torchroi.nms(fine[confident], scores[confident], 0.3, max_output=50),
        torchroi.box_iou(whole, whole.float()),
        torchroi.box_iou(fine, whole, "xywh"),
    )


def whole_detections(count=9, offset=0):
    boxes = inputs.grid_boxes(count, dtype=torch.int64) + offset
    scores = inputs.integers(20, count, seed=1) + offset**2
    return boxes, scores, inputs.integers(3, count, seed=2) + offset**2


def test_wide_boxes_scores_and_ids_lose_no_precision(wide_runtime):
    cases = [whole_detections(count, 2**29) for count in (0, 1, 200)]
    check(wide_runtime, wide_box_ops, whole_detections, *cases)


def test_integer_boxes(runtime):
    model = exported(wide_box_ops, whole_detections, None)
    for case in map(whole_detections, (0, 1, 200)):
        keep, _, iou, _ = run(runtime, model, case)
        expected_keep, _, expected_iou, _ = wide_box_ops(*case)
        assert_close((keep, iou), (expected_keep, expected_iou))


def pool(maps, rois):
    return (
        torchroi.roi_pool(maps, rois, (7, 3), 0.5),
        torchroi.roi_align(maps, rois, 3, 0.5, -1, aligned=True),
        torchroi.roi_align(maps, rois, (2, 4), 0.5, 2),
    )


def regions(count=5, height=20, width=30, dtype=torch.float32):
    maps = inputs.features(2, 3, height, width, dtype=dtype)
    return maps, inputs.rois(count, maps, 0.5, dtype=dtype)


@pytest.mark.parametrize("opset", OPSETS)
@pytest.mark.parametrize("sizes", [(0, 9, 9), (1, 1, 1), (40, 33, 17)], ids=str)
def test_pooling_at_other_sizes(runtime, opset, sizes):
    check(runtime, pool, regions, regions(*sizes), opset=opset)


@pytest.mark.parametrize("opset", OPSETS)
def test_pooling_of_odd_boxes(runtime, opset):
    maps, _ = regions()
    odd = torch.cat([inputs.arranged("broken", 40), inputs.grid_boxes(60, 40) - 9])
    check(runtime, pool, regions, (maps, inputs.with_image_index(odd, 2)), opset=opset)


@pytest.mark.parametrize("opset", OPSETS)
def test_roi_pool_has_exact_bin_edges(runtime, opset):
    ramp = torch.arange(130.0).view(1, 1, 130, 1)
    rois = torch.zeros(128, 5)
    rois[:, 4] = 2 * torch.arange(128)
    maps = torch.cat([ramp, -ramp], 1)
    pooled = run(runtime, exported(pool, regions, opset), (maps, rois))[0]
    assert pooled[56, 0, -1, 0] == 56
    assert torch.equal(pooled, pool(maps, rois)[0])


@pytest.mark.parametrize("opset", OPSETS)
def test_non_finite_features(runtime, opset):
    maps, rois = regions(60)
    maps[:, 0, ::7, ::9] = math.nan
    maps[:, 1, :12] = -math.inf
    maps[:, 2, ::7, ::9] = math.inf
    check(runtime, pool, regions, (maps, rois), opset=opset)


def test_the_loop_takes_huge_boxes(runtime):
    maps, _ = regions()
    rois = torch.tensor([[0, -9000, 3, 9000, 20], [1, 0, 0, 458752, 458752], [0, 0, 0, 1e12, 9]])
    check(runtime, pool, regions, (maps, rois), opset=22)


@pytest.mark.parametrize("opset", OPSETS)
@pytest.mark.parametrize("index", [-1, 2, 0.5, math.nan])
def test_a_bad_image_index_is_an_error_or_nan(runtime, opset, index):
    maps, rois = regions()
    rois[0, 0] = index
    model = exported(pool, regions, opset)
    if runtime == "onnxruntime":
        with pytest.raises(Exception, match="out of data bounds"):
            run(runtime, model, (maps, rois))
    else:
        assert all(pooled[0].isnan().all() for pooled in run(runtime, model, (maps, rois)))


def test_the_default_opset_uses_the_pooling_operators():
    operators = {node.op_type for node in exported(pool, regions, None).graph.node}
    assert {"RoiAlign", "MaxRoiPool"} <= operators


def test_float64_pooling(wide_runtime):
    make = functools.partial(regions, dtype=torch.float64)
    check(wide_runtime, pool, make, make(30), make(0))


def narrow_types(maps, rois, scores):
    boxes = rois[:, 1:]
    return (
        torchroi.roi_pool(maps, rois, np.int64(2), 0.5),
        torchroi.nms(boxes.to(torch.int16), scores, 0.5, score_threshold=0.3),
        torchroi.box_iou(boxes[0], boxes, "XYWH"),
    )


def half_regions(count=5):
    return *regions(count, dtype=torch.float16), inputs.scores(count).half()


def test_narrow_types_and_a_single_box(runtime):
    maps, rois, scores = half_regions(50)
    scores[0] = 0.3
    check(runtime, narrow_types, half_regions, (maps, rois.round(), scores))


def use_lists(maps, first, second):
    pyramid = [maps[..., ::4, ::4], maps]
    return (
        torchroi.multiscale_roi_align(pyramid, [first, second], 2, [1 / 8, 1 / 2], 2),
        torchroi.box_iou(first, second, "cxcywh"),
    )


def lists(first=5, second=7, side=200):
    maps = inputs.features(2, 3, 100, 100)
    return maps, inputs.boxes(first, side, side), inputs.boxes(second, side, side, seed=1)


@pytest.mark.parametrize("opset", [None, 23])
def test_lists_of_boxes_and_a_pyramid(runtime, opset):
    maps, _, second = lists()
    on_a_threshold = torch.tensor([[0.0, 0, 112, 112], [0, 0, 111.99, 112]])
    odd = torch.cat([inputs.arranged("broken", 40), on_a_threshold])
    cases = lists(0, 0), lists(0, 1), lists(9, 9, side=20), lists(20, 30), (maps, odd, second)
    check(runtime, use_lists, lists, *cases, opset=opset)


def detect(maps, rois, scores):
    rois, scores = rois[scores > 0.1], scores[scores > 0.1]
    kept = rois[torchroi.batched_nms(rois[:, 1:], scores, rois[:, 0], 0.5)]
    return torchroi.roi_pool(maps, kept, 2, 0.5), torchroi.RoIAlign(2, 0.5, -1)(maps, kept)


def scored_regions(count=5):
    return *regions(count), inputs.scores(count)


@pytest.mark.parametrize("opset", [18, 22])
def test_pooling_what_nms_keeps_under_a_float64_default(runtime, opset):
    torch.set_default_dtype(torch.float64)
    try:
        check(runtime, detect, scored_regions, scored_regions(40), scored_regions(0), opset=opset)
    finally:
        torch.set_default_dtype(torch.float32)


def every_op(*arguments):
    return [call(tensors) for call, tensors in zip(CALLS, arguments, strict=True)]


def recorded_inputs(count=29):
    return tuple(call.inputs(count=count, side=20) for call in CALLS)


def test_every_op_whose_record_says_so_exports(runtime):
    check(runtime, every_op, recorded_inputs, *map(recorded_inputs, (0, 1, 40)))


@pytest.mark.parametrize("op", sorted(set(op_calls.OPS) - set(op_calls.ONNX_OPS)))
def test_other_ops_raise(op):
    call = Call(op).eval()
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"{op}: has no ONNX form"):
        torch.onnx.export(call, (call.inputs(),))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda boxes: torchroi.nms(boxes, boxes[:, 0], -1), "nms: iou_threshold .* got -1"),
        (lambda boxes: torchroi.roi_pool(boxes[None, None], boxes, 2), r"5\], got \[3, 4"),
    ],
    ids=["threshold", "shape"],
)
def test_bad_arguments_raise(function, message):
    with pytest.raises(torch.onnx.OnnxExporterError, match=message):
        torch.onnx.export(Function(function).eval(), ((inputs.boxes(3),),))
