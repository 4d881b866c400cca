"""Mask AP by pycocotools, and a picture of the predictions."""

import contextlib
import io
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor

from .data import CLASS_NAMES, IMAGE_SIZE, Scene

Detections = dict[str, Tensor]

CLASS_COLOURS = {"ellipse": "#ffe14d", "rectangle": "#4de1ff", "triangle": "#ff8ad8"}
MIN_DRAWN_SCORE = 0.5


def mask_ap(scenes: list[Scene], detections: list[Detections]) -> dict[str, float]:
    """Returns COCO's mask AP averaged over IoU thresholds, and at 0.5 and 0.75."""
    # pycocotools prints its progress and has no switch for that.
    with contextlib.redirect_stdout(io.StringIO()):
        truth = _as_coco([scene._asdict() for scene in scenes])
        evaluation = COCOeval(truth, _as_coco(detections), "segm")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return dict(zip(("AP", "AP50", "AP75"), evaluation.stats[:3].tolist(), strict=True))


def _as_coco(images: list[Detections]) -> COCO:
    annotations: list[dict[str, Any]] = []
    for image_id, objects in enumerate(images):
        for index, mask in enumerate(objects["masks"]):
            annotation = {
                "id": len(annotations) + 1,  # COCOeval reads 0 as "unmatched"
                "image_id": image_id,
                "category_id": int(objects["labels"][index]),
                "segmentation": rle.encode(np.asfortranarray(mask.byte().numpy())),
                "area": int(mask.sum()),
                "iscrowd": 0,
            }
            if "scores" in objects:
                annotation["score"] = float(objects["scores"][index])
            annotations.append(annotation)
    coco = COCO()
    coco.dataset = {
        "images": [
            {"id": i, "height": IMAGE_SIZE, "width": IMAGE_SIZE} for i in range(len(images))
        ],
        "categories": [{"id": label} for label in range(1, len(CLASS_NAMES))],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco


def save_picture(scenes: list[Scene], detections: list[Detections], path: Path) -> None:
    """Draws the first eight scenes with their confident detections."""
    figure = Figure(figsize=(12, 6), layout="constrained")
    for index, (scene, found) in enumerate(zip(scenes[:8], detections[:8], strict=True)):
        _draw(figure.add_subplot(2, 4, index + 1), scene.image, found)
    figure.savefig(path, dpi=90)


def _draw(axes: Axes, image: Tensor, found: Detections) -> None:
    height, width = image.shape[1:]
    extent = (0, width, height, 0)  # pixel edges at whole numbers, as in box coordinates
    axes.imshow(image.permute(1, 2, 0).numpy(), extent=extent, interpolation="nearest")
    axes.set_axis_off()
    for index in (found["scores"] >= MIN_DRAWN_SCORE).nonzero()[:, 0]:
        name = CLASS_NAMES[found["labels"][index]]
        colour = CLASS_COLOURS[name]
        x1, y1, x2, y2 = found["boxes"][index].tolist()
        axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color=colour, lw=0.5))
        mask = found["masks"][index].numpy()
        axes.contour(mask, [0.5], colors=colour, linewidths=1.6, extent=extent, origin="upper")
        axes.text(
            min(x1, 0.7 * width),
            max(y1 - 2, 6),
            f"{name} {found['scores'][index]:.2f}",
            fontsize=8,
            bbox={"color": colour, "pad": 0.5},
        )
