"""Mask R-CNN's box and mask heads, to put on any backbone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ._arguments import as_floats, as_int
from ._convolutions import safe_convolutions
from ._pyramid import as_canonical
from ._roi import multiscale_roi_align, roi_pool


class _Pooler(nn.Module):
    """Pools each box from the level that suits its size, by RoIAlign or by RoIPool."""

    channels: int | None

    def __init__(
        self,
        head: str,
        channels: int,
        size: int,
        scales: Sequence[float],
        pooling: str,
        canonical_scale: int,
    ) -> None:
        super().__init__()
        if pooling not in ("align", "pool"):
            raise ValueError(f"{head}: pooling must be 'align' or 'pool', got {pooling!r}")
        scales = as_floats(head, "scales", scales)
        if len(scales) == 0:
            raise ValueError(f"{head}: scales must hold one scale per feature map, got none")
        self.head = head
        self.channels = as_int(head, "in_channels", channels)
        self.size = as_int(head, "pool_size", size)
        self.scales = scales
        self.pooling = pooling
        self.canonical_scale = as_canonical(head, "canonical_scale", canonical_scale)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles from 0.1.0 do not record the channels.
        super().__setstate__({"channels": None} | state)

    def _check(self, features: list[Tensor]) -> None:
        if len(features) != len(self.scales):
            raise ValueError(
                f"{self.head}: features must hold one map per scale, "
                f"got {len(features)} for {len(self.scales)} scales"
            )
        channels = self.channels
        for level in features:
            if channels is not None and level.dim() == 4 and level.size(1) != channels:
                raise ValueError(
                    f"{self.head}: features must have in_channels={channels} channels, "
                    f"got a map of shape {list(level.shape)}"
                )

    def forward(self, features: list[Tensor], boxes: list[Tensor]) -> Tensor:
        if not torch.jit.is_tracing():  # A trace would warn that it cannot keep the checks.
            self._check(features)
        if self.pooling == "align":
            return self._align(features, boxes, self.size, 2)
        if len(features) == 1:
            return roi_pool(features[0], boxes, self.size, self.scales[0])
        return self._pool_levels(features, boxes)

    def _align(self, features: list[Tensor], boxes: list[Tensor], size: int, ratio: int) -> Tensor:
        return multiscale_roi_align(
            features, boxes, size, self.scales, ratio, True, self.canonical_scale
        )

    def _levels(self, boxes: Tensor) -> Tensor:
        """Returns the position [K, 1] of the map that RoIAlign would pool each box from.

        Asking RoIAlign itself keeps one rule for both poolings: every box, centred on the
        origin, samples one-pixel maps that hold their own positions.
        """
        boxes = boxes.detach().to(torch.promote_types(boxes.dtype, torch.float32))
        half_size = (boxes[:, 2:] - boxes[:, :2]) / 2
        maps = [boxes.new_full((1, 1, 1, 1), level) for level in range(len(self.scales))]
        return self._align(maps, [torch.cat([-half_size, half_size], 1)], 1, 1).flatten(1)

    def _pool_levels(self, features: list[Tensor], boxes: list[Tensor]) -> Tensor:
        # Splitting the boxes by level would give data-dependent shapes. Instead every level sees
        # all of them, with the other levels' boxes moved off the map, where they pool zeros.
        levels = [self._levels(image_boxes) for image_boxes in boxes]
        pooled: list[Tensor] = []
        for level, scale in enumerate(self.scales):
            own = [
                torch.where((levels[image] - level).abs() > 0.5, -2 / scale, boxes[image])
                for image in range(len(boxes))
            ]
            pooled.append(roi_pool(features[level], own, self.size, scale).to(features[0].dtype))
        return torch.stack(pooled).sum(0, dtype=features[0].dtype)

    def extra_repr(self) -> str:
        return f"size={self.size}, scales={self.scales}, pooling={self.pooling!r}"


class BoxHead(nn.Module):
    """Classifies and refines boxes: 7×7 pooling, then two fully connected layers.

    Each box is pooled from the feature map that suits its size, as by :func:`multiscale_roi_align`
    with ``aligned=True`` and ``sampling_ratio=2``. How the deltas encode a box, and whether a class
    stands for the background, is up to your losses.

    Args:
        in_channels: channels of every feature map.
        num_classes: number of classes, counting the background if it has a label.
        scales: each feature map's size relative to the image, such as ``[1 / 4, 1 / 8]``.
        width: units in each hidden layer.
        pool_size: side of the pooled patch.
        pooling: ``"align"`` for RoIAlign or ``"pool"`` for RoIPool.
        canonical_scale: side of the smallest box that is pooled at scale 1/16.

    Calling it with ``(features, boxes)`` gives class logits ``[K, num_classes]`` and box deltas
    ``[K, num_classes, 4]``: see :meth:`forward`.

    Example:
        >>> head = torchroi.BoxHead(8, num_classes=5, scales=[1 / 4], width=16)
        >>> boxes = torch.tensor([[0.0, 0, 20, 30], [8, 8, 60, 60]])
        >>> logits, deltas = head([torch.rand(1, 8, 16, 16)], [boxes])
        >>> logits.shape, deltas.shape
        (torch.Size([2, 5]), torch.Size([2, 5, 4]))
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        scales: Sequence[float],
        *,
        width: int = 1024,
        pool_size: int = 7,
        pooling: str = "align",
        canonical_scale: int = 224,
    ) -> None:
        super().__init__()
        self.pooler = _Pooler("BoxHead", in_channels, pool_size, scales, pooling, canonical_scale)
        self.hidden = nn.Sequential(
            nn.Flatten(),
            nn.Linear(in_channels * pool_size**2, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
        )
        self.classifier = nn.Linear(width, num_classes)
        self.regressor = nn.Linear(width, num_classes * 4)
        # Training starts from even class odds and from boxes left where they are.
        for layer, std in ((self.classifier, 0.01), (self.regressor, 0.001)):
            nn.init.normal_(layer.weight, std=std)
            nn.init.zeros_(layer.bias)

    def forward(self, features: list[Tensor], boxes: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Scores each box for every class, and refines it for every class.

        Args:
            features: one ``[B, in_channels, H, W]`` map for each of ``scales``.
            boxes: one ``[L, 4]`` tensor for each image, as ``(x1, y1, x2, y2)`` in image
                coordinates, K boxes in all. Boxes that require a gradient get one through RoIAlign.

        Returns:
            Logits ``[K, num_classes]`` and deltas ``[K, num_classes, 4]``, in the boxes' order.
        """
        hidden = self.hidden(self.pooler(features, boxes))
        return self.classifier(hidden), self.regressor(hidden).unflatten(1, (-1, 4))


class MaskHead(nn.Module):
    """Predicts one binary mask per class and box: 14×14 pooling, convolutions, 2× upsampling.

    Boxes are pooled as in :class:`BoxHead`. The classes do not compete: train with
    :func:`mask_loss`, and take the mask of each box's predicted class with :meth:`predict`.

    Args:
        in_channels: channels of every feature map.
        num_classes: number of masks for each box. Labels run from 0 to ``num_classes - 1``.
        scales: each feature map's size relative to the image, such as ``[1 / 4, 1 / 8]``.
        width: channels of each hidden layer.
        depth: number of 3×3 convolutions before the upsampling.
        pool_size: side of the pooled patch. Masks are twice as large.
        pooling: ``"align"`` for RoIAlign or ``"pool"`` for RoIPool.
        canonical_scale: side of the smallest box that is pooled at scale 1/16.

    Calling it with ``(features, boxes)`` gives logits
    ``[K, num_classes, 2 * pool_size, 2 * pool_size]``: see :meth:`forward`.

    Example:
        >>> head = torchroi.MaskHead(8, num_classes=5, scales=[1 / 4], width=16)
        >>> features, boxes = [torch.rand(1, 8, 16, 16)], [torch.tensor([[0.0, 0, 20, 30]])]
        >>> head(features, boxes).shape
        torch.Size([1, 5, 28, 28])
        >>> head.predict(features, boxes, labels=torch.tensor([3])).shape
        torch.Size([1, 28, 28])
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        scales: Sequence[float],
        *,
        width: int = 256,
        depth: int = 4,
        pool_size: int = 14,
        pooling: str = "align",
        canonical_scale: int = 224,
    ) -> None:
        super().__init__()
        self.pooler = _Pooler("MaskHead", in_channels, pool_size, scales, pooling, canonical_scale)
        channels = [in_channels] + [width] * depth
        layers: list[nn.Conv2d | nn.ConvTranspose2d] = [
            nn.Conv2d(inputs, width, 3, padding=1) for inputs in channels[:-1]
        ]
        layers.append(nn.ConvTranspose2d(channels[-1], width, 2, stride=2))
        self.hidden = nn.Sequential()
        for layer in layers:
            # PyTorch's default shrinks the signal at each layer, and nothing here normalises it.
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
            self.hidden.extend([layer, nn.ReLU()])
        self.predictor = nn.Conv2d(width, num_classes, 1)

    def forward(self, features: list[Tensor], boxes: list[Tensor]) -> Tensor:
        """Predicts every class's mask in each box.

        Args:
            features: one ``[B, in_channels, H, W]`` map for each of ``scales``.
            boxes: one ``[L, 4]`` tensor for each image, as ``(x1, y1, x2, y2)`` in image
                coordinates, K boxes in all. Boxes that require a gradient get one through RoIAlign.

        Returns:
            Logits ``[K, num_classes, 2 * pool_size, 2 * pool_size]``, in the boxes' order. Each
            mask spans its box.
        """
        pooled = self.pooler(features, boxes)
        if not torch.jit.is_scripting():
            with safe_convolutions(pooled):
                return self._logits(pooled)
        return self._logits(pooled)

    def _logits(self, pooled: Tensor) -> Tensor:
        return self.predictor(self.hidden(pooled))

    @torch.jit.export
    def predict(self, features: list[Tensor], boxes: list[Tensor], labels: Tensor) -> Tensor:
        """Predicts the mask of one class in each box.

        Args:
            features: as for :meth:`forward`.
            boxes: as for :meth:`forward`.
            labels: ``[K]`` integers, the class of each box.

        Returns:
            Probabilities ``[K, 2 * pool_size, 2 * pool_size]``, ready for :func:`paste_masks`.
        """
        return _class_masks("MaskHead.predict", self.forward(features, boxes), labels).sigmoid()


def mask_loss(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """Mean sigmoid cross-entropy of each box's labelled mask; other classes get no gradient.

    With no boxes the loss is a 0 that still depends on ``logits``, so that every parameter gets
    a gradient, as ``DistributedDataParallel`` requires.

    Args:
        logits: ``[K, classes, h, w]``, from :class:`MaskHead`.
        labels: ``[K]`` integers, the class of each box, from 0 to ``classes - 1``.
        targets: ``[K, h, w]``, bool or in [0, 1], as from :func:`crop_masks`.

    Returns:
        The mean over all ``K * h * w`` pixels: a float32 scalar, or float64 for float64 logits.

    Example:
        >>> logits, targets = torch.zeros(2, 5, 28, 28), torch.ones(2, 28, 28)
        >>> torchroi.mask_loss(logits, torch.tensor([4, 1]), targets)  # ln 2
        tensor(0.6931)
    """
    chosen = _class_masks("mask_loss", logits, labels)
    if targets.shape != chosen.shape:
        raise ValueError(
            f"mask_loss: targets must have shape {list(chosen.shape)}, got {list(targets.shape)}"
        )
    # A sum over thousands of pixels overflows float16.
    dtype = torch.promote_types(chosen.dtype, torch.float32)
    targets = _castable(targets).to(dtype)
    total = F.binary_cross_entropy_with_logits(chosen.to(dtype), targets, reduction="sum")
    return total / max(chosen.numel(), 1)


def _castable(values: Tensor) -> Tensor:
    """Makes bools safe to cast: compiled code would turn PIL's true byte, 0xFF, into 255."""
    if not torch.jit.is_scripting():  # noqa: SIM102
        if values.dtype == torch.bool and torch.compiler.is_compiling():
            return values.view(torch.uint8).clamp(max=1)
    return values


def _class_masks(caller: str, logits: Tensor, labels: Tensor) -> Tensor:
    if logits.dim() != 4:
        raise ValueError(f"{caller}: logits must be [K, classes, h, w], got {list(logits.shape)}")
    if labels.dim() != 1 or labels.size(0) != logits.size(0):
        raise ValueError(
            f"{caller}: labels must have shape [{logits.size(0)}], got {list(labels.shape)}"
        )
    if labels.is_floating_point():
        raise TypeError(f"{caller}: labels must be integers, got {labels.dtype}")
    # Unlike indexing, gather refuses a negative label, such as an unmatched box's.
    index = _castable(labels).long().view(-1, 1, 1, 1).expand(-1, 1, logits.size(2), logits.size(3))
    return logits.gather(1, index).squeeze(1)
