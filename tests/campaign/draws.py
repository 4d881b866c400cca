"""Random sizes, dtypes, values and strides that lean towards the awkward."""

import random

import inputs
import torch
from torch.utils._pytree import tree_map_only

EXTREMES = [0.0, -0.0, 1e-45, -1e-40, 1e-20, 65504, 2**24, 2**31, -(2**31), 1e12, -1e12, 1e30, 3e38]
BOX_DTYPES = [*[torch.float32] * 6, *inputs.FEATURE_DTYPES, torch.float64, *inputs.INTEGER_DTYPES]


class Draws(random.Random):
    description = "(while drawing its inputs)"

    def describe(self, op, given):
        def summary(tensor):
            return f"{tensor.dtype}{list(tensor.shape)}"

        self.description = f"{op} {tree_map_only(torch.Tensor, summary, given)}"

    def chance(self, probability):
        return self.random() < probability

    def any_case(self, word):
        return self.choice([word, word, word.upper(), word.title()])

    def new_seed(self):
        return self.randrange(2**31)

    def size(self, most, least=0):
        """Log-uniform, so that small sizes are common and large ones happen."""
        return least if self.chance(0.04) else max(least, round(most ** self.random()))

    def sprinkled(self, tensor, values):
        """`tensor` with a few elements replaced, in place."""
        flat = tensor.view(-1)
        for _ in range(min(self.size(8), len(flat))):
            flat[self.randrange(len(flat))] = torch.tensor(self.choice(values), dtype=torch.float64)
        return tensor

    def strided(self, tensor):
        if tensor.dim() == 4 and self.chance(0.5):
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        if self.chance(0.6) or tensor.numel() == 0:
            return tensor
        return self.choice(list(inputs.STRIDINGS.values()))(tensor)

    def values(self, *shape, special=False):
        values = inputs.normal(*shape, seed=self.new_seed(), dtype=torch.float64)
        if self.chance(0.2):
            values = values.round()
        if special:
            self.sprinkled(values, [*inputs.NON_FINITE, 1e-40, 1e-310])
        return values.to(self.choice(inputs.FEATURE_DTYPES))

    def scores(self, *shape):
        if self.chance(0.2):
            scores = inputs.integers(100, *shape, seed=self.new_seed())
            return scores.to(self.choice(inputs.INTEGER_DTYPES))
        return self.values(*shape, special=self.chance(0.3))

    def groups(self, *shape):
        groups = inputs.integers(self.size(50, 1), *shape, seed=self.new_seed())
        return (groups - self.choice([0, 3])) * self.choice([1, 1, 2**32, 2**57])

    def boxes(self, count, height=100, width=100, special=()):
        """Boxes around an image: some whole, some inverted, some holding `special` values."""
        boxes = inputs.boxes(count, height, width, self.new_seed(), torch.float64)
        if self.chance(0.3):
            boxes = (2 * boxes).round() / 2
        if self.chance(0.3):
            boxes[::3] = boxes[::3][:, self.choice([[2, 1, 0, 3], [2, 3, 0, 1], [0, 1, 0, 3]])]
        if special:
            self.sprinkled(boxes, special)
        return boxes.to(self.choice(BOX_DTYPES))

    def hostile_boxes(self, count, height=100, width=100):
        special = self.choice([(), inputs.NON_FINITE, EXTREMES + inputs.NON_FINITE])
        return self.boxes(count, height, width, special)

    def crowd(self, count):
        """Boxes for NMS and matching."""
        if self.chance(0.4):
            return self.hostile_boxes(count)
        name, dtype = self.choice(list(inputs.ARRANGEMENTS)), self.choice(BOX_DTYPES)
        return inputs.arranged(name, count, self.new_seed(), dtype)
