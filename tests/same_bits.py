"""Saves the box ops' inputs and results on one machine, to check them bit for bit on another."""

import argparse
import platform
import sys

import inputs
import torch

import torchroi

MATRIX_OPS = ("box_iou", "generalized_box_iou", "distance_box_iou", "complete_box_iou")


def calls():
    """Each call's label, op and arguments. 1,500 boxes are enough for NMS to use its tree."""
    for name in inputs.ARRANGEMENTS:
        for dtype in (torch.float32, torch.float64):
            label = f"{name} {dtype} boxes"
            boxes, scores = inputs.arranged(name, 1500, dtype=dtype), inputs.scores(1500)
            for op in MATRIX_OPS:
                yield label, op, (boxes[:70], boxes[:131])
            for threshold in (0.0, 0.3, 0.7):
                yield label, "nms", (boxes, scores, threshold)
            yield label, "batched_nms", (boxes, scores, inputs.integers(5, 1500), 0.5)


def bits(tensor):
    """Processors differ in the sign and payload of the NaN that they produce."""
    if tensor.is_floating_point():
        tensor = tensor.masked_fill(tensor.isnan(), torch.nan)
    return tensor.view(torch.uint8)


def save(path):
    records = [(label, op, args, getattr(torchroi, op)(*args)) for label, op, args in calls()]
    torch.save((platform.machine(), records), path)


def check(path):
    machine, records = torch.load(path)
    differing = [
        f"{op} of {label}"
        for label, op, args, expected in records
        if not torch.equal(bits(getattr(torchroi, op)(*args)), bits(expected))
    ]
    if differing:
        sys.exit(f"These differ from {machine}'s results:\n" + "\n".join(differing))
    print(f"All {len(records)} results on {platform.machine()} have {machine}'s bits.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["save", "check"])
    parser.add_argument("path")
    options = parser.parse_args()
    (save if options.action == "save" else check)(options.path)
