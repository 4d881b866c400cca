"""Tensors past 2^31 elements, and the memory that calls take and give back."""

import ctypes
import re
from contextlib import contextmanager
from pathlib import Path

import inputs
import pytest
import reference
import torch
from op_calls import OPS, arguments, outputs_and_gradients
from op_checks import assert_identical, assert_near, floats, moved, only_on

import torchroi

pytestmark = pytest.mark.slow

MEGABYTE = 2**20
both_pools = pytest.mark.parametrize("op", ["roi_pool", "roi_align"])
both_layouts = pytest.mark.parametrize("layout", inputs.LAYOUTS)


@pytest.fixture(autouse=True)
def real_hardware(backend):
    only_on(backend, "cpu", "cuda")
    yield
    torch.cuda.empty_cache()


def untouched(*shape, dtype, device, layout="nchw"):
    """On the CPU its pages cost nothing until they are written."""
    return torch.empty(shape, dtype=dtype, device=device, memory_format=inputs.LAYOUTS[layout])


@both_pools
@both_layouts
def test_features_past_2_to_the_31(device, op, layout):
    last = inputs.features(1, 16, 256, 256, dtype=torch.float16)
    maps = untouched(2049, *last.shape[1:], dtype=last.dtype, device=device, layout=layout)
    maps[-1:] = last
    rois = inputs.rois(3, last)
    expected = getattr(reference, op)(last.requires_grad_(), rois, 3)
    expected.sum().backward()

    rois[:, 0] = 2048
    output = getattr(torchroi, op)(maps.requires_grad_(), rois.to(device), 3)
    assert_near(output, expected)
    (gradient,) = torch.autograd.grad(output.sum(), maps)
    assert_near(gradient[-1:], last.grad)
    assert not gradient[0].any()


@both_pools
@both_layouts
def test_one_image_past_2_to_the_31(device, op, layout):
    corner = inputs.features(1, 9, 8, 8, dtype=torch.float16)
    maps = untouched(1, 9, 2**14 + 8, 2**14 + 8, dtype=corner.dtype, device=device, layout=layout)
    maps[..., -8:, -8:] = corner
    boxes = floats([[1, 2, 7, 6]])
    expected = getattr(reference, op)(corner, inputs.with_image_index(boxes, 1), 2)
    assert_near(getattr(torchroi, op)(maps, [boxes.to(device) + 2**14], 2), expected)


@both_pools
def test_pooled_output_past_2_to_the_31(device, op):
    maps = inputs.features(1, 64, 8, 8, dtype=torch.bfloat16)
    rois = inputs.rois(2**15 + 1, maps)
    output = getattr(torchroi, op)(maps.to(device), rois.to(device), 32)
    assert output.numel() > 2**31
    assert_near(output[[0, -1]], getattr(reference, op)(maps, rois[[0, -1]], 32))


def test_output_gradient_past_2_to_the_31(device):
    maps = inputs.features(1, 16, 8, 8, dtype=torch.float16).requires_grad_()
    rois, upstream = inputs.rois(3, maps), inputs.normal(3, 16, 2, 2, dtype=maps.dtype)
    storage = untouched(2**31 + 64, dtype=maps.dtype, device=device)
    spread = storage.as_strided(upstream.shape, (2**30, 4, 2, 1)).copy_(upstream)
    output = torchroi.roi_align(maps.to(device), rois.to(device), 2)
    (expected,) = torch.autograd.grad(reference.roi_align(maps, rois, 2), maps, upstream.double())
    assert_near(torch.autograd.grad(output, maps, spread)[0], expected)


def test_masks_past_2_to_the_31(device):
    last, boxes = inputs.blobs(1, 1024, 1024), inputs.boxes(2, 1024, 1024)
    masks = untouched(2049, 1024, 1024, dtype=torch.bool, device=device)
    masks[-1:] = last
    indices = torch.zeros(2, dtype=torch.int64)
    output = torchroi.crop_masks(masks, boxes.to(device), indices.to(device) + 2048, 7)
    assert_near(output, reference.crop_masks(last, boxes, indices, 7))


def test_pasted_output_past_2_to_the_31(device):
    masks, boxes = moved((inputs.uniform(2049, 4, 4), inputs.boxes(2049, 200, 200) + 800), device)
    output = torchroi.paste_masks(masks, boxes, (1024, 1024))
    ends = torchroi.paste_masks(masks[[0, -1]], boxes[[0, -1]], (1024, 1024))
    assert ends.flatten(1).any(1).all()
    assert_identical(output[[0, -1]], ends)


def test_more_than_2_to_the_31_pairs_to_match(device):
    gt_boxes, boxes = inputs.proposals(2**11 + 1), inputs.boxes(2**10, 800, 1344)
    expected = reference.match_boxes(gt_boxes, boxes, 0.7, 0.3)
    actual = torchroi.match_boxes(gt_boxes.to(device), boxes.to(device).repeat(2**10, 1), 0.7, 0.3)
    assert_identical([result[-(2**10) :].cpu() for result in actual], list(expected))


def test_boxes_strided_past_2_to_the_31(device):
    boxes = inputs.grid_boxes(3, 3, dtype=torch.uint8)
    storage = untouched(2**32 + 4, dtype=boxes.dtype, device=device)
    spread = storage.as_strided((3, 4), (2**31, 1)).copy_(boxes)
    assert_identical(torchroi.box_iou(spread, spread).cpu(), reference.pairwise_iou(boxes, boxes))


def test_nms_of_a_million_boxes(device):
    """A thousand far-apart copies of one scene, in whole numbers so that shifting is exact."""
    scene, scores = inputs.proposals(1000, per_object=50).round(), inputs.scores(1000)
    copies = torch.arange(1000)
    shifts = 4000 * torch.stack([copies % 32, copies // 32], 1).repeat(1, 2)
    boxes = (scene + shifts[:, None]).flatten(0, 1)
    keep = torchroi.nms(boxes.to(device), scores.repeat(1000).to(device), 0.5)
    expected = reference.nms(scene, scores, 0.5)[:, None] + 1000 * copies
    assert_identical(keep.cpu(), expected.flatten())


def _process_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def bytes_in_use(device):
    if device.type == "cuda":
        return torch.cuda.memory_allocated()
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would still count
    return _process_bytes("VmRSS")


@contextmanager
def at_most(device, allowance):
    """The block's peak memory, less one scratch buffer a thread, is within `allowance` bytes."""
    before = bytes_in_use(device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        yield
        peak = torch.cuda.max_memory_allocated()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        yield
        peak = _process_bytes("VmHWM")
    assert peak - before <= allowance + 24 * MEGABYTE * torch.get_num_threads()


@pytest.fixture
def measurable(device):
    """Two threads, and torch's lazy imports already paid for."""
    if device.type == "cpu" and not Path("/proc/self/clear_refs").exists():
        pytest.skip("measures memory through Linux's /proc")
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    outputs_and_gradients("roi_align", moved(arguments("roi_align"), device))
    yield
    torch.set_num_threads(threads)


@both_pools
@both_layouts
def test_features_are_read_in_place(device, measurable, op, layout):
    maps = untouched(1, 256, 500, 500, dtype=torch.float16, device=device, layout=layout).fill_(1)
    rois = inputs.rois(20, maps).to(device)
    with at_most(device, 0):
        output = getattr(torchroi, op)(maps.requires_grad_(), rois, 7)
    with at_most(device, maps.nbytes):
        output.sum().backward()


def test_roi_pool_keeps_no_argmax_without_a_derivative(device, measurable):
    maps = inputs.features(1, 256, 20, 20).to(device)
    rois = inputs.rois(600, maps).to(device)
    with at_most(device, 600 * 256 * 14 * 14 * 4):
        torchroi.roi_pool(maps, rois, 14)
    with at_most(device, 600 * 256 * 14 * 14 * 4), torch.no_grad():
        torchroi.roi_pool(maps.requires_grad_(), rois, 14)


@pytest.mark.parametrize("op", ["box_iou", "complete_box_iou", "paired_box_iou"])
def test_iou_allocates_only_its_output(device, measurable, op):
    rows, columns = (inputs.proposals(5000, seed).to(device).requires_grad_() for seed in (0, 1))
    with at_most(device, 5000 * 5000 * 4):
        output = getattr(torchroi, op)(rows[:, None] if op == "paired_box_iou" else rows, columns)
    with at_most(device, 0):
        output.backward(output.detach())


def test_matching_and_nms_take_linear_memory(device, measurable):
    boxes, scores = moved((inputs.proposals(100_000), inputs.scores(100_000)), device)
    with at_most(device, 0):
        torchroi.match_boxes(boxes[:1000], boxes.requires_grad_(), 0.7, 0.3, True)[
            1
        ].sum().backward()
        torchroi.nms(boxes, scores, 0.5)
        torchroi.soft_nms(boxes, scores, max_output=500)


def test_masks_are_never_copied_as_floats(device, measurable):
    masks = torch.ones(100, 800, 1333, dtype=torch.bool, device=device)
    boxes, indices = moved((inputs.proposals(100), torch.arange(100)), device)
    with at_most(device, 0):
        crops = torchroi.crop_masks(masks, boxes, indices, 28)
    with at_most(device, masks.nbytes):
        torchroi.paste_masks(crops, boxes, (800, 1333))


@pytest.mark.parametrize("op", OPS)
def test_many_calls_leak_nothing(device, measurable, op):
    given = moved(arguments(op, 64), device)
    marks = []
    for _ in range(3):
        for _ in range(700):
            outputs_and_gradients(op, given)
        marks.append(bytes_in_use(device))
    assert min(marks[1] - marks[0], marks[2] - marks[1]) < 64 * 1024


def test_a_large_call_leaves_no_buffer_behind(device, measurable):
    maps = torch.ones(1, 64, 700, 1400, device=device)
    rois = floats([[0, 0, 0, 1400, 700]] * 4).to(device)
    boxes, scores = moved((inputs.proposals(2_000_000), inputs.scores(2_000_000)), device)
    before = bytes_in_use(device)
    for op in ("roi_pool", "roi_align"):
        outputs_and_gradients(op, {"input": maps, "boxes": rois, "output_size": 200})
    torchroi.nms(boxes, scores, 0.01)
    torchroi.match_boxes(boxes[:3], boxes, 0.7, 0.3, True)
    assert bytes_in_use(device) - before < 8 * MEGABYTE
