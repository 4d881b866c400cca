"""Valid but awkward calls of the public ops, which each op's record draws and checks."""

import torch
from op_records import RECORDS


def valid_call(draw):
    torch.set_num_threads(draw.choice([1, 1, 2]))
    draw.choice(list(RECORDS.values())).check_random_call(draw)
