"""accelerate never ignores a patch to torchvision, a customised part, or an unknown version."""

import copy
import functools
import importlib
import sys
import types
from unittest import mock

import pytest
import torch

pytest.importorskip("torchvision")

import inputs
import torchvision
from test_accelerate import (
    assert_close,
    assert_runs_on_torchroi,
    assert_same_behaviour,
    detect,
    make_batch,
    make_model,
    ops_run_by,
    pair,
    train,
)
from torchvision.models.detection import _utils, roi_heads, rpn, transform
from torchvision.ops import boxes as box_ops
from torchvision.ops import poolers

from torchroi import accelerate, roi_align
from torchroi._accelerate import copies, steps, stock

pytestmark = pytest.mark.filterwarnings("ignore:RCNN always returns")


@pytest.fixture(scope="module")
def used_pair():
    """Models that have already run, so that a test's patch comes as late as it can."""
    models = pair(make_model())
    assert_same_behaviour(*models)
    return models


def count_calls(monkeypatch, owner, name):
    """Patches a function with one that passes for it, and returns the list of its calls."""
    function, calls = getattr(owner, name), []

    @functools.wraps(function)
    def patch(*args, **kwargs):
        calls.append(name)
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, patch)
    return calls


def run(model):
    train(model, *make_batch())
    detect(model, make_batch()[0])


def test_the_installed_torchvision_is_known():
    unknown = [step for step in steps.STEPS.values() if not step.is_tested()]
    assert {step.name: stock.fingerprint(step.paths) for step in unknown} == {}


def test_every_function_that_a_replacement_skips_is_watched(used_pair):
    def record(frame, event, _):
        is_torchvisions = frame.f_globals.get("__name__", "").startswith("torchvision")
        if event == "call" and (is_torchvisions or "__name__" not in frame.f_globals):
            called[-1].add(frame.f_code.co_name)

    called = []
    for model in used_pair:
        called.append(set())
        sys.setprofile(record)
        try:
            run(model)
        finally:
            sys.setprofile(None)
    paths = [path for step in steps.STEPS.values() for path in step.paths]
    skipped = called[1] - called[0]
    assert "paste_mask_in_image" in skipped
    # The dispatcher holds these two itself, so patching them changes nothing in any model.
    skipped -= {"_roi_align_setup_context", "_roi_align_backward"}
    assert skipped <= {stock.look_up(path).__name__ for path in paths}


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (box_ops, "nms"),
        (box_ops, "batched_nms"),
        (box_ops, "box_iou"),
        (box_ops, "_box_inter_union"),
        (box_ops, "clip_boxes_to_image"),
        (poolers, "roi_align"),
        (poolers, "_filter_input"),
        (poolers.LevelMapper, "__call__"),
        (poolers.MultiScaleRoIAlign, "forward"),
        (importlib.import_module("torchvision.ops.roi_align"), "check_roi_boxes_shape"),
        (_utils.Matcher, "set_low_quality_matches_"),
        (roi_heads, "roi_align"),
        (roi_heads, "fastrcnn_loss"),
        (roi_heads, "maskrcnn_loss"),
        (roi_heads, "project_masks_on_boxes"),
        (roi_heads, "paste_mask_in_image"),
        (roi_heads.RoIHeads, "assign_targets_to_proposals"),
        (roi_heads.RoIHeads, "forward"),
        (transform, "resize_boxes"),
    ],
)
def test_a_late_patch_is_called_as_often_as_without_conversion(monkeypatch, used_pair, owner, name):
    calls, counts = count_calls(monkeypatch, owner, name), []
    for model in used_pair:
        calls.clear()
        run(model)
        counts.append(len(calls))
    assert counts[0] == counts[1] > 0


def test_an_early_patch_holds_back_only_its_step_and_only_until_it_is_undone(monkeypatch, recwarn):
    monkeypatch.setattr(box_ops, "nms", mock.Mock(wraps=box_ops.nms))
    early = accelerate(make_model())
    assert not [warning for warning in recwarn if "accelerate" in str(warning.message)]
    models = early, copy.deepcopy(early)
    for model in models:
        assert {op for op in ops_run_by(model) if "torchvision::" in op} == {"torchvision::nms"}
    monkeypatch.undo()
    for model in models:
        assert_runs_on_torchroi(model)


def test_a_patch_is_seen_by_a_method_that_was_fetched_before_it(monkeypatch):
    forward = accelerate(make_pooler()).forward
    calls = count_calls(monkeypatch, poolers, "roi_align")
    forward(*pyramid())
    assert len(calls) == 4


def test_a_replaced_box_ops_module(monkeypatch, used_pair):
    clip = mock.Mock(wraps=box_ops.clip_boxes_to_image)
    own = types.SimpleNamespace(**vars(box_ops) | {"clip_boxes_to_image": clip})
    monkeypatch.setattr(rpn, "box_ops", own)
    detect(used_pair[0], make_batch()[0])
    assert clip.call_count == 2


def test_a_changed_default_argument(monkeypatch, used_pair):
    monkeypatch.setattr(roi_heads.paste_masks_in_image, "__defaults__", (3,))
    assert_same_behaviour(*used_pair)


def test_a_copied_function_keeps_its_defaults():
    def function(first=1, *, second=2):
        return first, second

    assert copies.with_globals(function)() == (1, 2)


def test_a_torchvision_with_other_code_is_left_to_run_it(monkeypatch, tmp_path):
    release = tmp_path / "boxes.py"
    release.write_text("def nms(*args):\n    return torch.ops.torchvision.nms(*args)[:3]\n")
    defined = {}
    exec(compile(release.read_text(), release, "exec"), vars(box_ops), defined)
    monkeypatch.setattr(box_ops, "nms", defined["nms"])
    with pytest.warns(UserWarning, match="torchvision: NMS of proposals, NMS of detections$"):
        models = pair(make_model())
    assert_same_behaviour(*models)


class MatchNothing(_utils.Matcher):
    def __call__(self, quality):
        return torch.full_like(super().__call__(quality), -1)


@pytest.mark.parametrize(
    ("part", "name", "value"),
    [
        ("rpn", "proposal_matcher", MatchNothing(0.7, 0.3)),
        ("roi_heads", "proposal_matcher", MatchNothing(0.5, 0.5)),
        ("rpn", "box_similarity", torchvision.ops.generalized_box_iou),
        ("rpn.proposal_matcher", "set_low_quality_matches_", lambda *_: None),
        ("rpn.proposal_matcher", "BETWEEN_THRESHOLDS", -1),
    ],
)
def test_custom_matching_is_used_even_if_set_afterwards(monkeypatch, used_pair, part, name, value):
    for model in used_pair:
        monkeypatch.setattr(functools.reduce(getattr, part.split("."), model), name, value)
    assert_same_behaviour(*used_pair)


@pytest.mark.torchscript
def test_scripting_keeps_a_custom_similarity_and_a_late_patch(monkeypatch):
    def doubled_loss(
        logits: torch.Tensor,
        deltas: torch.Tensor,
        labels: list[torch.Tensor],
        targets: list[torch.Tensor],
    ):
        return 2 * logits.sum(), deltas.sum()

    converted, original = pair(make_model("faster"))
    monkeypatch.setattr(roi_heads, "fastrcnn_loss", doubled_loss)
    for model in (converted, original):
        model.rpn.box_similarity = torchvision.ops.generalized_box_iou
    assert_close(train(torch.jit.script(converted), *make_batch()), train(original, *make_batch()))
    # Scripting does not fix the choices of the Python model.
    monkeypatch.undo()
    assert_same_behaviour(converted, original)


def make_pooler(kind=poolers.MultiScaleRoIAlign):
    return kind([str(level) for level in range(9)], 3, 2, canonical_scale=40)


def pyramid(strides=(4, 8, 16, 32)):
    """A pooler's arguments, with a box for every level."""
    maps = {
        str(level): inputs.features(2, 2, 256 // stride, 256 // stride).requires_grad_()
        for level, stride in enumerate(strides)
    }
    boxes = torch.tensor([[3.0, 5, 3 + side, 5 + side] for side in (6, 14, 25, 50, 90, 200)])
    return maps, [boxes, boxes[1:] + 9], [(256, 256)] * 2


class Reversed(poolers.LevelMapper):
    def __call__(self, boxes):
        return self.k_max - self.k_min - super().__call__(boxes)


@pytest.mark.parametrize(
    ("strides", "mapper", "is_fused"),
    [
        ((4, 8, 16, 32), None, True),
        ((32, 32), None, True),
        ((4, 8, 16, 32), poolers.LevelMapper(2, 2), True),
        ((4, 8, 16, 32), poolers.LevelMapper(2, 4, 20, 3), True),
        ((4, 8, 16, 32), poolers.LevelMapper(3, 5, 40), False),
        ((4, 8, 16, 32), poolers.LevelMapper(2, 5, 40, eps=0.5), False),
        ((4, 8, 16, 32), poolers.LevelMapper(2, 5, 40.5), False),
        ((4, 8, 16, 32), Reversed(2, 5, 40), False),
        ((4, 8, 8, 16), None, False),
        ((4, 8, 32), None, False),
        ((32, 16, 8), None, False),
        ((1, 2, 4, 8, 16, 32, 64, 128, 256), None, False),
    ],
)
def test_pooling_takes_the_levels_that_torchvision_takes(strides, mapper, is_fused):
    def pooled_and_gradients(pooler):
        pooled = pooler(*arguments)
        return pooled, torch.autograd.grad(pooled.square().sum(), list(arguments[0].values()))

    original, arguments = make_pooler(), pyramid(strides)
    original(*arguments)
    original.map_levels = mapper or original.map_levels
    converted, _ = pair(original)
    assert_close(pooled_and_gradients(converted), pooled_and_gradients(original))
    with mock.patch("torchroi.roi_align", wraps=roi_align) as per_level:
        converted(*arguments)
    assert per_level.call_count == (0 if is_fused else len(strides))


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_scripting_and_tracing_a_dilated_pyramid():
    converted, original = pair(make_pooler())
    maps, boxes, shapes = pyramid((4, 8, 8, 16))
    scripted = torch.jit.script(converted)
    converted(maps, boxes, shapes)  # infers the scales, which would make two traces differ
    traced = torch.jit.trace(lambda *both: converted(*both, shapes), (maps, boxes))
    fewer = [boxes[0][2:], boxes[1][:1]]
    assert_close(scripted(maps, fewer, shapes), original(maps, fewer, shapes))
    assert_close(traced(maps, fewer), original(maps, fewer, shapes))


class DoubledPooler(poolers.MultiScaleRoIAlign):
    def forward(self, *args):
        return 2 * super().forward(*args)


@pytest.mark.parametrize("kind", [poolers.MultiScaleRoIAlign, DoubledPooler])
def test_a_pooler_compiles_whole_and_again_after_a_patch(monkeypatch, kind):
    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    def assert_both_agree():
        for pooler in compiled:
            assert_close(pooler(*arguments), original(*arguments))

    original, arguments, graphs = make_pooler(kind), pyramid((4, 8)), []
    original(*arguments)
    torch.compiler.reset()
    compiled = [torch.compile(model, backend=backend, fullgraph=True) for model in pair(original)]
    assert_both_agree()
    assert_both_agree()
    assert ["torchroi" in code for code in graphs] == [True, False]
    monkeypatch.setattr(poolers, "_filter_input", lambda x, names: [3 * x["0"], x["1"]])
    assert_both_agree()
    assert "torchroi" in graphs[2]
    monkeypatch.setattr(poolers.LevelMapper, "__call__", lambda _, boxes: torch.ones(11))
    assert_both_agree()
