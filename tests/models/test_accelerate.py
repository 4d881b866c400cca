"""accelerate, against the unconverted torchvision model."""

import copy
import io
import pickle
import subprocess
import sys
import types
import zipfile

import pytest
import torch
from torch import nn

pytest.importorskip("torchvision")

import inputs
import torchvision
from op_checks import moved
from torchvision.models import detection
from torchvision.models.detection import backbone_utils, faster_rcnn, keypoint_rcnn
from torchvision.models.detection import mask_rcnn as mask_parts
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import AnchorGenerator

from torchroi import accelerate

pytestmark = pytest.mark.filterwarnings("ignore:RCNN always returns")

WIDTH, CLASSES, KEYPOINTS = 8, 4, 2
SMALL = {
    "min_size": 96,
    "max_size": 128,
    "rpn_post_nms_top_n_train": 40,
    "rpn_post_nms_top_n_test": 20,
    "box_batch_size_per_image": 12,
    "box_detections_per_img": 5,
}


def make_backbone(family, fpn):
    """Returns the backbone and its number of maps."""
    if family == "resnet":
        resnet = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4)
        stem = nn.Sequential(resnet.conv1, resnet.bn1, resnet.relu, resnet.maxpool, resnet.layer1)
        stages = [stem, resnet.layer2, resnet.layer3]
        channels = {"0": 64, "1": 128, "2": 256}
    else:
        stages = list(torchvision.models.mobilenet_v3_small().features[:7])
        channels = {"5": 40, "6": 40}  # two maps of one stride, as in torchvision's detectors
    if not fpn:
        backbone = nn.Sequential(*stages, nn.Conv2d(max(channels.values()), WIDTH, 1))
        backbone.out_channels = WIDTH
        return backbone, 1
    names = {layer: str(index) for index, layer in enumerate(channels)}
    body, widths = nn.Sequential(*stages), list(channels.values())
    return backbone_utils.BackboneWithFPN(body, names, widths, WIDTH), len(channels) + 1


def make_model(kind="mask", family="mobilenet", fpn=True):
    torch.manual_seed(0)
    backbone, maps = make_backbone(family, fpn)

    def pooler(size):
        # A small canonical scale spreads these small images' boxes over all levels.
        return torchvision.ops.MultiScaleRoIAlign(list("012"), size, 2 * fpn, canonical_scale=48)

    options = SMALL | {
        "rpn_anchor_generator": AnchorGenerator(((24, 48),) * maps, ((0.5, 1.5),) * maps),
        "box_roi_pool": pooler(7),
        "box_head": faster_rcnn.TwoMLPHead(WIDTH * 49, 16),
        "box_predictor": faster_rcnn.FastRCNNPredictor(16, CLASSES),
        "box_bg_iou_thresh": 0.3,  # leaves some proposals between the thresholds
    }
    if kind == "faster":
        return detection.FasterRCNN(backbone, **options)
    predictor = {
        "mask": mask_parts.MaskRCNNPredictor(WIDTH, WIDTH, CLASSES),
        "keypoint": keypoint_rcnn.KeypointRCNNPredictor(WIDTH, KEYPOINTS),
    }[kind]
    options[f"{kind}_roi_pool"] = pooler(14)
    options[f"{kind}_head"] = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
    options[f"{kind}_predictor"] = predictor
    return (detection.MaskRCNN if kind == "mask" else detection.KeypointRCNN)(backbone, **options)


def make_batch(counts=(3, 2), mask_dtype=torch.uint8):
    images, targets = [], []
    for seed, (count, size) in enumerate(zip(counts, [(80, 100), (110, 90)], strict=True)):
        boxes = inputs.boxes(count, *size, seed=seed).clamp(0, min(size) + 10)
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        images.append(inputs.uniform(3, *size, seed=seed))
        targets.append(
            {
                "boxes": boxes,
                "labels": 1 + inputs.integers(CLASSES - 1, count, seed=seed),
                "masks": inputs.blobs(count, *size, seed=seed).to(mask_dtype),
                "keypoints": nn.functional.pad(centres, (0, 1), value=1)[:, None].repeat(1, 2, 1),
            }
        )
    return images, targets


def train(model, images, targets):
    """Returns the losses and the gradients."""
    torch.manual_seed(1)
    model.train().zero_grad()
    losses = model(images, targets)
    losses = losses[0] if isinstance(model, torch.jit.ScriptModule) else losses
    sum(losses.values()).backward()
    return losses, {name: parameter.grad for name, parameter in model.named_parameters()}


@torch.no_grad()
def detect(model, images):
    # Batch statistics keep an untrained backbone's features, and so its scores, apart.
    model.eval().backbone.train()
    found = model(images)
    return found[1] if isinstance(model, torch.jit.ScriptModule) else found


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def assert_same_behaviour(converted, original, batch=None):
    images, targets = batch or make_batch()
    assert_close(train(converted, images, targets), train(original, images, targets))
    expected = detect(original, images)
    assert all(len(found["scores"]) > 0 for found in expected)
    assert_close(detect(converted, images), expected)


def pair(original):
    return accelerate(copy.deepcopy(original)), original


def ops_run_by(model):
    """The names of the operators that a training step and inference call."""
    images, targets = make_batch()
    with torch.autograd.profiler.profile() as profile:
        train(model, images, targets)
        detect(model, images)
    return {event.name() for event in profile.kineto_results.events()}


def assert_runs_on_torchroi(model):
    names = ops_run_by(model)
    assert not {name for name in names if name.startswith("torchvision::")}
    assert {name for name in names if name.startswith("torchroi::")}


@pytest.mark.parametrize("fpn", [True, False], ids=["fpn", "plain"])
@pytest.mark.parametrize("family", ["resnet", "mobilenet"])
@pytest.mark.parametrize("kind", ["faster", "mask", "keypoint"])
def test_same_losses_gradients_and_detections_with_no_torchvision_op(kind, family, fpn):
    converted, original = pair(make_model(kind, family, fpn))
    assert_same_behaviour(converted, original)
    assert_runs_on_torchroi(converted)


def test_every_back_end(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    images, targets = make_batch()
    targets = [{key: value.to(device) for key, value in target.items()} for target in targets]
    assert_same_behaviour(*pair(make_model().to(device)), (moved(images, device), targets))


def test_a_stock_model_whose_pooler_names_missing_maps():
    torch.manual_seed(0)
    build = detection.fasterrcnn_mobilenet_v3_large_320_fpn
    assert_same_behaviour(*pair(build(weights_backbone=None, num_classes=CLASSES, **SMALL)))


@pytest.mark.parametrize("counts", [(0, 2), (0, 0)])
def test_images_with_no_objects(counts):
    assert_same_behaviour(*pair(make_model()), make_batch(counts))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_target_masks_of_any_dtype(dtype):
    converted, original = pair(make_model())
    for model in (converted, original):
        model.transform.resize = lambda image, target: (image, target)  # would cast the masks
    assert_same_behaviour(converted, original, make_batch(mask_dtype=dtype))


def test_no_detections():
    converted, original = pair(make_model())
    converted.roi_heads.score_thresh = original.roi_heads.score_thresh = 1.0
    images, _ = make_batch()
    found = detect(converted, images)
    assert found[0]["masks"].shape == (0, 1, 80, 100)
    assert_close(found, detect(original, images))


def test_gradients_through_detections():
    def image_gradient(model):
        image = make_batch()[0][0].requires_grad_()
        model.eval().backbone.train()
        (found,) = model([image])
        total = found["masks"].sum() + found["boxes"].sum() + found["scores"].sum()
        return torch.autograd.grad(total, image)[0]

    actual, expected = map(image_gradient, pair(make_model()))
    assert (actual - expected).norm() < 1e-3 * expected.norm()


def test_all_five_kinds_of_op_are_replaced_and_only_in_that_model():
    converted, original = pair(make_model())
    ours = " ".join(name for name in ops_run_by(converted) if name.startswith("torchroi::"))
    for op in ("roi_align", "nms", "match_boxes", "crop_masks", "paste_masks"):
        assert op in ours
    theirs = ops_run_by(original)
    assert {"torchvision::roi_align", "torchvision::nms"} <= theirs
    assert not {name for name in theirs if name.startswith("torchroi::")}


def test_conversion_is_in_place_and_happens_once():
    model = make_model()
    before = list(model.modules()), list(model.state_dict()), repr(model)
    wrapper = nn.ModuleList([model])
    assert accelerate(wrapper) is wrapper
    classes = [type(module) for module in model.modules()]
    assert accelerate(model) is model
    assert [type(module) for module in model.modules()] == classes
    assert (list(model.modules()), list(model.state_dict()), repr(model)) == before
    assert_runs_on_torchroi(model)


class HalvedScores(RoIHeads):
    def postprocess_detections(self, *args):
        boxes, scores, labels = super().postprocess_detections(*args)
        return boxes, [values / 2 for values in scores], labels


def test_a_subclass_keeps_its_override_and_its_super_call_is_converted():
    original = make_model()
    original.roi_heads.__class__ = HalvedScores
    converted = pickle.loads(pickle.dumps(pair(original)[0]))
    assert isinstance(converted.roi_heads, HalvedScores)
    assert_same_behaviour(converted, original)
    assert_runs_on_torchroi(converted)


def test_a_method_set_on_the_instance_is_kept():
    model = make_model()
    model.transform.postprocess = types.MethodType(lambda *_: "mine", model.transform)
    assert detect(accelerate(model), make_batch()[0]) == "mine"


def test_a_deep_copy_stays_converted():
    assert_runs_on_torchroi(copy.deepcopy(accelerate(make_model())))


@pytest.mark.torchscript
@pytest.mark.parametrize("kind", ["mask", "keypoint"])
def test_scripting(kind):
    converted, original = pair(make_model(kind))
    saved = torch.jit.script(converted).save_to_buffer()
    loaded = torch.jit.load(io.BytesIO(saved))
    with torch.jit.optimized_execution(False):  # optimising takes longer than the test
        assert_same_behaviour(loaded, original)
        assert_runs_on_torchroi(loaded)
    # Even in a branch that never runs, a torchvision op would make loading need torchvision.
    archive = zipfile.ZipFile(io.BytesIO(saved))
    code = b"".join(archive.read(name) for name in archive.namelist() if name.endswith(".py"))
    assert b"ops.torchroi.match_boxes" in code
    assert b"ops.torchvision" not in code


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:To copy construct")
def test_a_trace_follows_the_image_size_and_whether_masks_need_a_gradient():
    class Masks(nn.Module):
        def __init__(self, detector):
            super().__init__()
            self.detector = detector

        def forward(self, image):
            (found,) = self.detector([image])
            return found["boxes"], found["masks"]

    converted, original = (Masks(model).eval() for model in pair(make_model("mask", "resnet")))
    example, other = make_batch()[0]
    for model in (converted, original):
        model(example)  # the poolers infer their scales, which would make two traces differ
    with torch.jit.optimized_execution(False):
        traced = torch.jit.trace(converted, example)
        assert traced(other)[1].requires_grad
        with torch.no_grad(), torch.autograd.profiler.profile() as profile:
            found = traced(other)
    assert_close(found, original(other))
    names = {event.name() for event in profile.kineto_results.events()}
    assert "torchroi::paste_masks" in names
    assert not {name for name in names if name.startswith("torchvision::")}


@pytest.mark.slow
def test_torchvision_is_first_imported_by_unpickling(tmp_path):
    torch.save(accelerate(make_model()).eval(), tmp_path / "model.pt")
    script = """
import sys, torch, torchroi
assert "torchvision" not in sys.modules
model = torch.load(sys.argv[1], weights_only=False)
with torch.autograd.profiler.profile() as profile:
    model([torch.rand(3, 64, 64)])
libraries = {event.name().split("::")[0] for event in profile.kineto_results.events()}
assert "torchroi" in libraries and "torchvision" not in libraries, libraries
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.pt"], check=True, timeout=300)


def test_models_with_nothing_to_convert_are_refused():
    retinanet = detection.RetinaNet(make_backbone("mobilenet", fpn=True)[0], CLASSES)
    for model in (nn.Linear(1, 1), retinanet):
        with pytest.raises(ValueError, match=f"nothing to convert in {type(model).__name__}"):
            accelerate(model)
    assert type(retinanet.transform) is detection.transform.GeneralizedRCNNTransform
    with pytest.raises(TypeError, match=r"accelerate: model must be a torch\.nn\.Module, got dict"):
        accelerate({})
