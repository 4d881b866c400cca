"""What the ops' records draw the sweep's cases with."""

import math
import random
from typing import Any

import torch

from benchmarks import inputs
from benchmarks.cases import BACKWARD, BOTH, FORWARD, Case

MOST_FEATURES = 1 << 25
_DTYPES = (torch.float32, torch.float32, torch.float64, torch.float16, torch.bfloat16)
_BOX_LAYOUTS = ("contiguous", "contiguous", "sliced")
MAP_LAYOUTS = ("contiguous", "channels_last", "sliced")
# A case, and torchvision's seconds for it, estimated from its rates on one core.
Estimated = tuple[Case, float]


class Dice(random.Random):
    def size(self, low: int, high: int) -> int:
        """Log-uniform, with the two ends more likely than chance would make them."""
        inside = round(math.exp(self.uniform(math.log(low), math.log(high))))
        return self.choices([low, inside, high], [1, 10, 1])[0]

    def shape(self, low: int, high: int) -> inputs.Size:
        height = self.size(low, high)
        return height, self.choice([height, height, self.size(low, high)])

    def storage(self, layouts: tuple[str, ...] = _BOX_LAYOUTS) -> dict[str, Any]:
        return {"dtype": self.choice(_DTYPES), "layout": self.choice(layouts)}

    def passes(self) -> tuple[str, int]:
        """Which passes run, and about how many forward passes torchvision's run of them costs."""
        return self.choice([(FORWARD, 1), (FORWARD, 1), (BACKWARD, 4), (BOTH, 4)])

    def overlaps(self, count: int) -> dict[str, Any]:
        threshold = self.choice([0.0, 1.0, 0.5, *(round(self.random(), 2) for _ in range(4))])
        arrangement = self.choice(["clustered", "clustered", *inputs.ARRANGEMENTS])
        settings = {"count": count, "threshold": threshold, "arrangement": arrangement}
        if arrangement == "clustered":
            settings["clusters"] = max(1, count // self.size(1, 100))
        return settings | self.storage()
