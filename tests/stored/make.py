"""Writes the pickles and exported programs of the torchroi that is imported.

Run it once for each release, and never again over that release's files:

    python tests/stored/make.py 0.1.0
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign

import torchroi

SCALES = [1 / 4, 1 / 8]


def modules_and_arguments(features, boxes, scores):
    pyramid = dict(zip("ab", features, strict=True)), [boxes], [(32, 32)]
    small = {"width": 2, "pool_size": 2, "canonical_scale": 32}
    return {
        "NMS": (torchroi.NMS(0.3, 0.1, 4), (boxes, scores)),
        "BoxIoU": (torchroi.BoxIoU("xywh"), (boxes, boxes)),
        "RoIPool": (torchroi.RoIPool(2, 1 / 4), (features[0], [boxes])),
        "RoIAlign": (torchroi.RoIAlign((2, 3), 1 / 4, 2, True), (features[0], [boxes])),
        "inferred scales": (
            torchroi.MultiScaleRoIAlign(["a", "b"], 2, 2, canonical_scale=32),
            pyramid,
        ),
        "given scales": (torchroi.MultiScaleRoIAlign(["b", "a"], 2, 2, scales=[0.1, 0.3]), pyramid),
        "BoxHead": (torchroi.BoxHead(2, 3, SCALES, **small), (features, [boxes])),
        "MaskHead": (torchroi.MaskHead(2, 3, SCALES, depth=1, **small), (features, [boxes])),
        "RoIPool head": (
            torchroi.BoxHead(2, 3, SCALES, pooling="pool", **small),
            (features, [boxes]),
        ),
    }


def accelerated_mask_rcnn():
    model = MaskRCNN(
        nn.Conv2d(3, 2, 4, stride=4),
        min_size=32,
        max_size=32,
        rpn_anchor_generator=AnchorGenerator(((12,),), ((1.0,),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 2, 2),
        box_head=TwoMLPHead(8, 8),
        box_predictor=FastRCNNPredictor(8, 2),
        box_detections_per_img=2,
        mask_roi_pool=MultiScaleRoIAlign(["0"], 2, 2),
        mask_head=MaskRCNNHeads(2, [2], 1),
        mask_predictor=MaskRCNNPredictor(2, 2, 2),
    )
    return torchroi.accelerate(model).eval()


class EveryOp(nn.Module):
    def forward(self, features, boxes, scores):
        groups = torch.arange(len(boxes)) % 2
        others = boxes.flip(0)
        masks = features[0][0]
        return (
            torchroi.nms(boxes, scores, 0.3, 0.1, 4),
            torchroi.batched_nms(boxes, scores, groups, 0.3),
            *torchroi.padded_nms(boxes[None], scores[None], 0.3, 5),
            *torchroi.soft_nms(boxes, scores),
            torchroi.box_iou(boxes, others, "cxcywh"),
            torchroi.generalized_box_iou(boxes, others),
            torchroi.distance_box_iou(boxes, others),
            torchroi.complete_box_iou(boxes, others),
            torchroi.paired_box_iou(boxes, others, "giou"),
            *torchroi.match_boxes(boxes[:2], boxes, 0.5, 0.2, True),
            torchroi.roi_pool(features[0], [boxes], 2, 1 / 4),
            torchroi.roi_align(features[0], [boxes], (2, 3), 1 / 4, 2, True),
            torchroi.multiscale_roi_align(features, [boxes], 2, SCALES, canonical_scale=32),
            torchroi.crop_masks(masks, boxes / 4, groups, 2),
            torchroi.paste_masks(masks, boxes[:2] / 4, (8, 6)),
        )


def save_program(program, path):
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It names files on this machine.
    torch.export.save(program, path)


def main(version):
    folder = Path(__file__).parent
    torch.manual_seed(0)
    features = [torch.rand(1, 2, 8, 8), torch.rand(1, 2, 4, 4)]
    corners = 8 * torch.rand(6, 2)
    boxes = torch.cat([corners, corners + torch.linspace(6, 24, 6)[:, None]], 1)
    arguments = features, boxes, torch.rand(6)

    cases = modules_and_arguments(*arguments)
    detector = accelerated_mask_rcnn(), ([torch.rand(3, 32, 32)],)
    with torch.no_grad():
        results = {name: (module, given, module(*given)) for name, (module, given) in cases.items()}
        torch.save(results, folder / f"modules-{version}.pickle")
        torch.save((*detector, detector[0](*detector[1])), folder / f"accelerated-{version}.pickle")
        torch.save((arguments, EveryOp()(*arguments)), folder / f"ops-{version}.case")

    program = torch.export.export(EveryOp(), arguments)
    save_program(program, folder / f"ops-{version}.pt2")
    save_program(program.run_decompositions(), folder / f"inner-ops-{version}.pt2")


if __name__ == "__main__":
    main(sys.argv[1])
