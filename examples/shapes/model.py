"""The detector: a two-level feature pyramid, a proposal network and torchroi's heads."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import torchroi

from .boxes import apply_deltas, clip_boxes, regression_loss, sample_matches
from .data import CLASS_NAMES, Scene

CHANNELS = 32
SCALES = (1 / 4, 1 / 8)
CANONICAL_SCALE = 96  # boxes under half this size are pooled from the finer map
MASKS_PER_IMAGE = 8


def _block(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class Backbone(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_stride4 = nn.Sequential(_block(3, 16, 2), _block(16, CHANNELS, 2))
        self.to_stride8 = nn.Sequential(_block(CHANNELS, 48, 2), _block(48, 48))
        self.to_stride16 = nn.Sequential(_block(48, 64, 2), _block(64, 64), _block(64, 48))
        self.merge8 = _block(48, CHANNELS)
        self.merge4 = _block(CHANNELS, CHANNELS)

    def forward(self, images: Tensor) -> list[Tensor]:
        pixels = images.contiguous(memory_format=torch.channels_last) / 255 - 0.5
        stride4 = self.to_stride4(pixels)
        stride8 = self.to_stride8(stride4)
        stride16 = self.to_stride16(stride8)
        coarse = self.merge8(stride8 + F.interpolate(stride16, stride8.shape[2:]))
        fine = self.merge4(stride4 + F.interpolate(coarse, stride4.shape[2:]))
        return [fine, coarse]


class ProposalNetwork(nn.Module):
    """Scores and refines square anchors at every position of the stride-8 map."""

    def __init__(self) -> None:
        super().__init__()
        corners = torch.tensor([-0.5, -0.5, 0.5, 0.5])
        self.cell_anchors = nn.Buffer(torch.tensor([[20.0], [32.0], [48.0]]) * corners)
        self.layers = nn.Sequential(
            _block(CHANNELS, 48), nn.Conv2d(48, 5 * len(self.cell_anchors), 1)
        )

    def forward(self, feature: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the anchors [A, 4], their object logits [B, A] and their deltas [B, A, 4]."""
        rows = torch.arange(feature.size(2), device=feature.device)
        columns = torch.arange(feature.size(3), device=feature.device)
        centres = 8 * (torch.cartesian_prod(rows, columns).flip(1) + 0.5)
        anchors = (centres.repeat(1, 2)[:, None] + self.cell_anchors).flatten(0, 1)
        outputs = self.layers(feature).permute(0, 2, 3, 1).reshape(feature.size(0), -1, 5)
        return anchors, outputs[..., 0], outputs[..., 1:]


def _propose(anchors: Tensor, logits: Tensor, deltas: Tensor, size: list[int]) -> list[Tensor]:
    boxes = clip_boxes(apply_deltas(anchors, deltas.detach()), size)
    kept, _ = torchroi.padded_nms(boxes, logits.detach(), 0.7, max_output=48)
    return [boxes[image, indices[indices >= 0]] for image, indices in enumerate(kept)]


def _proposal_loss(anchors: Tensor, logits: Tensor, deltas: Tensor, scene: Scene) -> Tensor:
    matches, _ = torchroi.match_boxes(scene.boxes, anchors, 0.5, 0.35, allow_low_quality=True)
    foreground, background = sample_matches(matches, positives=32, total=128)
    sampled = torch.cat([foreground, background])
    objectness = F.binary_cross_entropy_with_logits(
        logits[sampled], (matches[sampled] >= 0).float()
    )
    targets = scene.boxes[matches[foreground]]
    return objectness + regression_loss(anchors[foreground], deltas[foreground], targets)


class MaskRCNN(nn.Module):
    def __init__(self, pooling: str = "align") -> None:
        super().__init__()
        classes = len(CLASS_NAMES)
        self.backbone = Backbone()
        self.proposal_network = ProposalNetwork()
        self.box_head = torchroi.BoxHead(
            CHANNELS, classes, SCALES, width=192, pooling=pooling, canonical_scale=CANONICAL_SCALE
        )
        self.mask_head = torchroi.MaskHead(
            CHANNELS,
            classes,
            SCALES,
            width=32,
            depth=4,
            pooling=pooling,
            canonical_scale=CANONICAL_SCALE,
        )

    def forward(self, images: Tensor) -> list[dict[str, Tensor]]:
        """Finds the "boxes", "scores", "labels" and "masks" in uint8 images [B, 3, H, W]."""
        size = list(images.shape[2:])
        features = self.backbone(images)
        anchors, logits, deltas = self.proposal_network(features[1])
        return [
            self._detect([feature[image, None] for feature in features], proposals, size)
            for image, proposals in enumerate(_propose(anchors, logits, deltas, size))
        ]

    def _detect(
        self, features: list[Tensor], proposals: Tensor, size: list[int]
    ) -> dict[str, Tensor]:
        logits, deltas = self.box_head(features, [proposals])
        # Every proposal is a candidate for every class but the background.
        boxes = clip_boxes(apply_deltas(proposals[:, None], deltas[:, 1:]), size).flatten(0, 1)
        scores = logits.softmax(1)[:, 1:].flatten()
        labels = torch.arange(1, logits.size(1), device=logits.device).repeat(logits.size(0))
        kept = torchroi.batched_nms(boxes, scores, labels, 0.5, score_threshold=0.05, max_output=20)
        boxes, scores, labels = boxes[kept], scores[kept], labels[kept]
        masks = self.mask_head.predict(features, [boxes], labels)
        masks = torchroi.paste_masks(masks, boxes, (size[0], size[1]))
        return {"boxes": boxes, "scores": scores, "labels": labels, "masks": masks}

    def loss(self, scenes: list[Scene]) -> Tensor:
        """Returns the sum of the proposal, class, box and mask losses."""
        images = torch.stack([scene.image for scene in scenes])
        features = self.backbone(images)
        anchors, logits, deltas = self.proposal_network(features[1])
        proposal_losses = [
            _proposal_loss(anchors, logits[image], deltas[image], scene)
            for image, scene in enumerate(scenes)
        ]
        proposals = _propose(anchors, logits, deltas, list(images.shape[2:]))
        samples = [_Samples(*pair) for pair in zip(proposals, scenes, strict=True)]
        return (
            torch.stack(proposal_losses).mean()
            + self._box_loss(features, samples)
            + self._mask_loss(features, samples)
        )

    def _box_loss(self, features: list[Tensor], samples: list["_Samples"]) -> Tensor:
        boxes = [sample.boxes for sample in samples]
        labels = torch.cat([sample.labels for sample in samples])
        targets = torch.cat([sample.target_boxes for sample in samples])
        logits, deltas = self.box_head(features, boxes)
        objects = labels.nonzero()[:, 0]
        return F.cross_entropy(logits, labels) + regression_loss(
            torch.cat(boxes)[objects], deltas[objects, labels[objects]], targets
        )

    def _mask_loss(self, features: list[Tensor], samples: list["_Samples"]) -> Tensor:
        return torchroi.mask_loss(
            self.mask_head(features, [sample.mask_boxes for sample in samples]),
            torch.cat([sample.mask_labels for sample in samples]),
            torch.cat([sample.target_masks for sample in samples]),
        )


class _Samples:
    """The proposals of one image that the heads train on, objects first, and their targets."""

    def __init__(self, proposals: Tensor, scene: Scene) -> None:
        # The true boxes give the heads something to learn from before the proposals are any good.
        proposals = torch.cat([proposals, scene.boxes])
        matches, _ = torchroi.match_boxes(scene.boxes, proposals, 0.5, 0.5)
        foreground, background = sample_matches(matches, positives=16, total=32)
        objects = matches[foreground]
        self.boxes = proposals[torch.cat([foreground, background])]
        self.labels = F.pad(scene.labels[objects], (0, len(background)))
        self.target_boxes = scene.boxes[objects]

        masked = objects[:MASKS_PER_IMAGE]
        self.mask_boxes = self.boxes[: len(masked)]
        self.mask_labels = scene.labels[masked]
        self.target_masks = torchroi.crop_masks(scene.masks, self.mask_boxes, masked, 28)
