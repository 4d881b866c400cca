"""One valid call of every public op, for the tests and the campaign that treat them all alike."""

import inputs
import torch
from torch.utils._pytree import tree_leaves, tree_map

import torchroi

VARIABLE_LENGTH_OPS = ["nms", "batched_nms", "soft_nms"]
NMS_OPS = [*VARIABLE_LENGTH_OPS, "padded_nms"]
MATRIX_OPS = ["box_iou", "generalized_box_iou", "distance_box_iou", "complete_box_iou"]
BOX_OPS = [*NMS_OPS, *MATRIX_OPS, "paired_box_iou", "match_boxes"]
POOLING_OPS = ["roi_pool", "roi_align", "multiscale_roi_align"]
OPS = [*BOX_OPS, *POOLING_OPS, "crop_masks", "paste_masks"]


def arguments(op, count=6, channels=3, side=12, dtype=torch.float32):
    """Keyword arguments with `count` boxes. The boxes are whole numbers, exact in any dtype."""
    boxes = inputs.grid_boxes(count, side // 2, dtype=dtype)
    others = inputs.grid_boxes(count // 4 + 3, side // 2, seed=1, dtype=dtype)
    scores = inputs.integers(100, count).add(1).to(dtype)
    idxs = inputs.integers(2, count, seed=2)
    ranked = {"boxes": boxes, "scores": scores, "iou_threshold": 0.2}
    pooled = {"boxes": inputs.with_image_index(boxes, 2), "output_size": (3, 2)}

    def maps(side):
        return inputs.features(2, channels, side, side + 1, dtype=dtype)

    if op in MATRIX_OPS:
        return {"boxes1": boxes, "boxes2": others}
    return {
        "nms": lambda: ranked,
        "batched_nms": lambda: {**ranked, "idxs": idxs},
        "soft_nms": lambda: {**ranked, "idxs": idxs},
        "padded_nms": lambda: {
            "boxes": torch.stack([boxes, boxes.flip(0)]),
            "scores": torch.stack([scores, scores]),
            "iou_threshold": 0.2,
            "max_output": 5,
            "idxs": torch.stack([idxs, 1 - idxs]),
        },
        "paired_box_iou": lambda: {"boxes1": boxes, "boxes2": boxes.flip(0), "kind": "ciou"},
        "match_boxes": lambda: {
            "gt_boxes": others,
            "boxes": boxes,
            "high_threshold": 0.5,
            "low_threshold": 0.2,
            "allow_low_quality": True,
        },
        "roi_pool": lambda: {"input": maps(side), **pooled, "spatial_scale": 0.7},
        "roi_align": lambda: {"input": maps(side), **pooled, "spatial_scale": 0.7},
        "multiscale_roi_align": lambda: {
            "features": [maps(side), maps(side // 2)],
            **pooled,
            "scales": [1.0, 0.5],
            "canonical_scale": side // 4,
            "canonical_level": 1,
        },
        "crop_masks": lambda: {
            "masks": inputs.uniform(2, side, side + 1, dtype=dtype),
            "boxes": boxes,
            "mask_indices": idxs,
            "output_size": (3, 2),
        },
        "paste_masks": lambda: {
            "masks": inputs.uniform(count, 4, 4, dtype=dtype),
            "boxes": boxes,
            "image_size": (side, side + 1),
            "threshold": None,
        },
    }[op]()


def tensor_names(op):
    return [name for name, value in arguments(op).items() if torch.is_tensor(tree_leaves(value)[0])]


TENSORS = [(op, name) for op in OPS for name in tensor_names(op)]


def changed(given, name, change):
    """`given`, with `change` applied to the tensor, or each of the tensors, called `name`."""
    return {**given, name: tree_map(change, given[name])}


def outputs(op, given):
    return tree_leaves(getattr(torchroi, op)(**given))


def outputs_and_gradients(op, given, upstream=lambda gradient: gradient):
    """The outputs, then every floating-point argument's gradient if the op has a derivative."""
    leaves = []

    def track(value):
        if torch.is_tensor(value) and value.is_floating_point() and op != "paste_masks":
            leaves.append(value.detach().requires_grad_())
            return leaves[-1]
        return value

    results = outputs(op, tree_map(track, given))
    last = results[-1]
    if last.requires_grad:
        gradient = upstream(inputs.normal(*last.shape, seed=99).to(last))
        results += torch.autograd.grad(last, leaves, gradient)
    return [result.detach() for result in results]
