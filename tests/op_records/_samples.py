"""The tensors that the records' sample calls and derivative points are made of."""

import inputs
import torch
from op_checks import floats

# For the campaign's IoU thresholds.
THRESHOLDS = [0.0, 1e-30, 0.1, 0.3, 0.5, 0.7, 0.999, 1.0]

# Two sets of boxes, and maps to put under them, with no edge on a kink of any op.
BOXES = floats([[0.3, 0.7, 3.9, 2.6], [1.45, 1.2, 2.8, 4.15]], torch.float64)
OTHERS = floats([[1.1, 0.2, 4.6, 3.3], [0.6, 1.6, 2.3, 3.7], [7, 7.5, 8, 9]], torch.float64)
MAPS = inputs.features(2, 2, 3, 4, dtype=torch.float64)


class Scene:
    """`count` boxes on an image of about `side` pixels. They are whole, so exact in any dtype."""

    def __init__(self, count=6, channels=3, side=12, dtype=torch.float32):
        self.count = count
        self.channels = channels
        self.side = side
        self.dtype = dtype
        self.boxes = inputs.grid_boxes(count, side // 2, dtype=dtype)
        self.others = inputs.grid_boxes(count // 4 + 3, side // 2, seed=1, dtype=dtype)
        self.scores = inputs.integers(100, count).add(1).to(dtype)
        self.idxs = inputs.integers(2, count, seed=2)
        self.rois = inputs.with_image_index(self.boxes, 2)

    def maps(self, stride=1):
        side = self.side // stride
        return inputs.features(2, self.channels, side, side + 1, dtype=self.dtype)
