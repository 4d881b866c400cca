"""BoxHead, MaskHead and mask_loss."""

import io
import math

import inputs
import pytest
import torch
from op_checks import moved
from reference.roi_align import choose_levels, multiscale_roi_align
from reference.roi_pool import roi_pool
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchroi import BoxHead, MaskHead, crop_masks, mask_loss, nms

CHANNELS, CLASSES, SIDE = 4, 3, 64
SCALES = [1 / 4, 1 / 8]
CANONICAL_SCALE = 48  # the levels meet at boxes of side 24

heads = pytest.mark.parametrize("kind", [BoxHead, MaskHead])
poolings = pytest.mark.parametrize("pooling", ["align", "pool"])


def make(kind, pooling="align", scales=SCALES):
    torch.manual_seed(0)
    return kind(
        CHANNELS, CLASSES, scales, width=8, pooling=pooling, canonical_scale=CANONICAL_SCALE
    )


def pyramid(side=SIDE, scales=SCALES):
    return [
        inputs.features(2, CHANNELS, int(side * scale), int(side * scale) + 3, seed=level)
        for level, scale in enumerate(scales)
    ]


def box_lists(*counts):
    return [inputs.boxes(count, SIDE, SIDE, seed=image) for image, count in enumerate(counts)]


def outputs_and_gradients(head, features, boxes):
    features = [feature.clone().requires_grad_() for feature in features]
    outputs = head(features, boxes)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    loss = sum(output.square().sum() for output in outputs)
    return outputs, torch.autograd.grad(loss, [*features, *head.parameters()])


def test_default_heads_have_mask_rcnns_shapes():
    features, boxes = [torch.rand(1, 256, 8, 8)], box_lists(2)
    box_head, mask_head = BoxHead(256, 81, [1 / 8]), MaskHead(256, 80, [1 / 8])
    logits, deltas = box_head(features, boxes)
    assert (logits.shape, deltas.shape) == ((2, 81), (2, 81, 4))
    assert mask_head(features, boxes).shape == (2, 80, 28, 28)


@poolings
@pytest.mark.parametrize(("kind", "size"), [(BoxHead, 7), (MaskHead, 14)])
@pytest.mark.parametrize("scales", [[1 / 4], SCALES, SCALES[::-1]])
def test_each_box_is_pooled_from_its_level(device, kind, size, pooling, scales):
    features, boxes = pyramid(scales=scales), box_lists(5, 3)
    rois = torch.cat([torch.tensor([0.0] * 5 + [1.0] * 3)[:, None], torch.cat(boxes)], 1)
    assert len(choose_levels(rois[:, 1:], scales, CANONICAL_SCALE).unique()) == len(scales)
    options = {"canonical_scale": CANONICAL_SCALE}
    if pooling == "pool":
        options["pool"] = lambda *args: roi_pool(*args[:4]).double()
    expected = multiscale_roi_align(features, rois, size, scales, 2, True, **options)

    pooled = make(kind, pooling, scales).pooler(moved(features, device), moved(boxes, device))
    torch.testing.assert_close(pooled.cpu(), expected.float())


@poolings
def test_a_nan_box_spoils_only_its_own_output(pooling):
    boxes = box_lists(3, 2)
    boxes[0][1, 2] = math.nan
    logits, _ = make(BoxHead, pooling)(pyramid(), boxes)
    assert logits.isnan().any(1).tolist() == [False, True, False, False, False]


@heads
@poolings
@pytest.mark.parametrize("counts", [(0, 0), ()])
def test_no_boxes_give_empty_outputs_and_zero_gradients(device, kind, pooling, counts):
    head = make(kind, pooling).to(device)
    outputs, gradients = outputs_and_gradients(
        head, moved(pyramid(), device), moved(box_lists(*counts), device)
    )
    assert all(output.shape[:2] == (0, CLASSES) for output in outputs)
    assert not any(gradient.any() for gradient in gradients)


def test_predict_takes_the_given_classes_masks():
    head, features, boxes = make(MaskHead), pyramid(), box_lists(2, 1)
    logits = head(features, boxes)
    expected = torch.stack([logits[0, 2], logits[1, 0], logits[2, 1]]).sigmoid()
    torch.testing.assert_close(head.predict(features, boxes, torch.tensor([2, 0, 1])), expected)


def test_mask_loss_by_hand():
    logits = torch.tensor([[[[9.0, -9.0]], [[0.0, math.log(3)]]]])
    loss = mask_loss(logits, torch.tensor([1]), torch.tensor([[[True, False]]]))
    assert loss.item() == pytest.approx((math.log(2) + math.log(4)) / 2)


def test_mask_loss_sees_only_the_labelled_class():
    labels, targets = torch.tensor([2, 0]), inputs.uniform(2, 4, 4)
    labelled = torch.nn.functional.one_hot(labels, CLASSES).bool()
    logits = inputs.normal(2, CLASSES, 4, 4)
    logits[~labelled] = math.nan
    mask_loss(logits.requires_grad_(), labels, targets).backward()
    torch.testing.assert_close(logits.grad[labelled], (logits[labelled].sigmoid() - targets) / 32)
    assert not logits.grad[~labelled].any()


def test_mask_loss_of_many_half_precision_pixels_is_finite():
    logits = torch.zeros(200, 1, 28, 28, dtype=torch.float16)
    loss = mask_loss(logits, torch.zeros(200, dtype=torch.int32), torch.ones(200, 28, 28))
    assert loss.item() == pytest.approx(math.log(2))


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda function: function, id="eager"),
        pytest.param(torch.compile, id="compiled", marks=pytest.mark.slow),
    ],
)
def test_a_bool_is_true_when_its_byte_is_not_zero(convert):
    # Inductor reads strided bools one by one, and that is where their bytes show.
    true_bytes = torch.tensor([255, 0, 0, 0, 2, 0], dtype=torch.uint8)
    labels = true_bytes.view(torch.bool)[::2]
    targets = labels.view(3, 1, 1)
    logits = torch.tensor([-1.0, 2.0]).repeat(3).view(3, 2, 1, 1)
    expected = (2 * math.log1p(math.exp(-2)) + math.log1p(math.exp(-1))) / 3
    assert convert(mask_loss)(logits, labels, targets).item() == pytest.approx(expected)


def test_an_image_with_no_objects_trains():
    head, boxes, none = make(MaskHead), box_lists(0, 0), torch.zeros(0, dtype=torch.int64)
    targets = crop_masks(torch.zeros(0, SIDE, SIDE, dtype=torch.bool), boxes[0], none, 28)
    loss = mask_loss(head(pyramid(), boxes), none, targets)
    loss.backward()
    assert loss.item() == 0
    assert not any(parameter.grad.any() for parameter in head.parameters())


@pytest.mark.torchscript
@heads
@poolings
def test_scripted_and_reloaded_head_matches(kind, pooling):
    head, features, boxes = make(kind, pooling), pyramid(), box_lists(3, 2)
    loaded = torch.jit.load(io.BytesIO(torch.jit.script(head).save_to_buffer()))
    torch.testing.assert_close(
        outputs_and_gradients(loaded, features, boxes), outputs_and_gradients(head, features, boxes)
    )
    if kind is MaskHead:
        arguments = features, boxes, inputs.integers(CLASSES, 5)
        torch.testing.assert_close(loaded.predict(*arguments), head.predict(*arguments))


@pytest.mark.torchscript
@pytest.mark.parametrize("count", [0, 2])
def test_scripted_mask_loss_matches(count):
    logits, targets = inputs.normal(count, CLASSES, 4, 4), inputs.uniform(count, 4, 4)
    arguments = logits, inputs.integers(CLASSES, count), targets
    torch.testing.assert_close(torch.jit.script(mask_loss)(*arguments), mask_loss(*arguments))


@poolings
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_compiled_graph_serves_all_sizes(pooling):
    box_head, mask_head = make(BoxHead, pooling), make(MaskHead, pooling)

    def loss(features, boxes, labels, targets):
        logits, deltas = box_head(features, boxes)
        masks = mask_head(features, boxes)
        return logits.square().sum() + deltas.square().sum() + mask_loss(masks, labels, targets)

    torch.compiler.reset()
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    # Sizes that are equal in the first call would be assumed always equal.
    for side, counts in [(SIDE, (5, 7)), (96, (3, 3)), (48, (9, 2))]:
        features = [feature.requires_grad_() for feature in pyramid(side)]
        labels, targets = inputs.integers(CLASSES, sum(counts)), inputs.uniform(sum(counts), 28, 28)
        losses = [run(features, box_lists(*counts), labels, targets) for run in (compiled, loss)]
        torch.testing.assert_close(*losses)
        torch.testing.assert_close(*(torch.autograd.grad(value, features) for value in losses))


class MasksOfKeptBoxes(nn.Module):
    """The head's batch size depends on the data. It has a hook, and layers of a user's own."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head = MaskHead(CHANNELS, CLASSES, [1 / 4], width=8, depth=1, pool_size=4)
        self.head.hidden.append(nn.Conv2d(8, 8, (3, 1), padding="same", dilation=2, groups=2))
        self.head.hidden.append(nn.ConvTranspose2d(8, 8, 3, (2, 1), (1, 0), (1, 0), bias=False))
        self.head.hidden[0].register_forward_hook(lambda layer, given, output: output.flip(2))

    def forward(self, features, boxes, scores, labels):
        kept = nms(boxes, scores, 0.5, score_threshold=0)
        return self.head.predict([features], [boxes[kept]], labels[kept])

    @staticmethod
    def inputs(kept):
        boxes = torch.arange(6.0)[:, None] * 9 + torch.tensor([0, 0, 12, 14])
        scores = kept - torch.arange(6.0)
        return inputs.features(1, CHANNELS, 16, 16), boxes, scores, inputs.integers(CLASSES, 6)


def with_aot_inductor(model, tmp_path):
    program = torch.export.export(model, model.inputs(4))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    return torch._inductor.aoti_load_package(path)


def with_torch_compile(model, tmp_path):
    return torch.compile(model, fullgraph=True)


@pytest.mark.slow
@pytest.mark.parametrize("convert", [with_aot_inductor, with_torch_compile])
@torch.no_grad()
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_inductor_gives_the_masks_of_boxes_that_nms_kept(convert, tmp_path):
    model = MasksOfKeptBoxes().eval()
    compiled = convert(model, tmp_path)
    for kept in (5, 1, 0):
        expected = model(*model.inputs(kept))
        assert len(expected) == kept
        torch.testing.assert_close(compiled(*model.inputs(kept)), expected)


def test_a_fixed_number_of_boxes_keeps_plain_convolutions():
    graph = str(torch.export.export(make(MaskHead), (pyramid(), box_lists(2, 1))).graph)
    assert "aten.conv2d" in graph
    assert "aten.conv3d" not in graph


def test_onnx_gets_plain_convolutions():
    pytest.importorskip("onnxscript")
    model = MasksOfKeptBoxes().eval()
    graph = torch.onnx.export(model, model.inputs(4), verbose=False).model_proto.graph
    ranks = {weight.name: len(weight.dims) for weight in graph.initializer}
    assert [ranks[node.input[1]] for node in graph.node if "Conv" in node.op_type] == [4] * 5


@pytest.mark.skipif(torch.__version__ < "2.15", reason="Dynamo cannot tell where a size is from")
def test_a_checkpointed_mask_head_compiles_whole():
    head, arguments = make(MaskHead), (pyramid(), box_lists(3, 2))

    @torch.compile(backend="eager", fullgraph=True, dynamic=True)
    def compiled(features, boxes):
        return checkpoint(head, features, boxes, use_reentrant=False)

    torch.testing.assert_close(compiled(*arguments), head(*arguments))


@heads
def test_bad_head_arguments_are_named(kind):
    with pytest.raises(ValueError, match=f"{kind.__name__}: pooling must be .* got 'max'"):
        make(kind, "max")
    with pytest.raises(ValueError, match=f"{kind.__name__}: scales .* got none"):
        make(kind, scales=[])
    with pytest.raises(ValueError, match=f"{kind.__name__}: features .* got 1 for 2 scales"):
        make(kind)(pyramid()[:1], box_lists(1, 1))
    with pytest.raises(ValueError, match=rf"{kind.__name__}: .* in_channels=4 .* \[2, 3, 16, 19\]"):
        make(kind)([level[:, :3] for level in pyramid()], box_lists(1, 1))


@pytest.mark.parametrize(
    ("logits", "labels", "targets", "error", "message"),
    [
        ((2, 4, 4), [0, 1], (2, 4, 4), ValueError, r"mask_loss: logits .* got \[2, 4, 4\]"),
        ((2, 3, 4, 4), [0], (2, 4, 4), ValueError, r"mask_loss: labels .* \[2\], got \[1\]"),
        ((2, 3, 4, 4), [0.0, 1.0], (2, 4, 4), TypeError, "mask_loss: labels .* torch.float32"),
        ((2, 3, 4, 4), [0, 1], (2, 1, 4, 4), ValueError, r"mask_loss: targets .* \[2, 4, 4\], got"),
        ((2, 3, 4, 4), [0, 3], (2, 4, 4), RuntimeError, "index 3 is out of bounds"),
        ((2, 3, 4, 4), [0, -1], (2, 4, 4), RuntimeError, "index -1 is out of bounds"),
    ],
)
def test_bad_loss_arguments_are_named(logits, labels, targets, error, message):
    with pytest.raises(error, match=message):
        mask_loss(torch.zeros(logits), torch.tensor(labels), torch.zeros(targets))
