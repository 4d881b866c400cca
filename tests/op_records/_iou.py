"""What the records of the IoU family share."""

import math
from functools import partial

import inputs
import torch
from campaign.draws import EXTREMES
from op_checks import assert_identical, assert_near, assert_same_function, with_gradients


def check_random_iou(draw, op, expected, kind, counts):
    """Compares `op` with `expected`, its reference, on two sets of boxes with those counts."""
    expected = partial(expected, kind=kind)
    special = draw.choice([(), (), [math.nan], EXTREMES + inputs.NON_FINITE])
    boxes = [draw.strided(draw.boxes(count, special=special)) for count in counts]
    if all(part.dtype in (torch.int32, torch.int64) for part in boxes) and not special:
        offset = draw.choice([0, 2**26])  # where float32 holds only every eighth whole number
        boxes = [part + offset for part in boxes]
    draw.describe(kind, boxes)
    actual, wanted = op(*boxes), expected(*boxes)
    if len(special) > 1:  # Overflow has no defined value, but it must not stop a gradient pass.
        actual, wanted = actual[wanted.isfinite()], wanted[wanted.isfinite()]
        with_gradients(op, *(part.to(actual.dtype) for part in boxes))
    if kind == "iou":
        assert_identical(actual, wanted)
    elif len(special) <= 1:
        assert_near(actual, wanted)
    if not special:
        assert_same_function(op, expected, *(part.double() for part in boxes))
