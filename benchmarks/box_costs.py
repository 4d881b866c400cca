"""Measures the cost constants of the CPU kernels for NMS, IoU, matching and pasting.

Run it on an idle machine. Each line gives a constant's name in csrc/cpu and its value here. They
only choose between methods and thread counts, and never change a result.
"""

import argparse
import timeit
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch

import torchroi

from . import inputs
from .forcing import forced

type Call = Callable[[], object]
type Constants = Iterator[tuple[str, float]]

LANES = {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 4)


def seconds(call: Call) -> float:
    return min(timeit.repeat(call, number=1, repeat=25))


def seconds_if(route: str, taken: bool, call: Call) -> float:
    with forced(torchroi.library_path(), route, taken):
        return seconds(call)


def first_win(route: str, sizes: Iterable[int], call_for: Callable[[int], Call]) -> float:
    """The first of `sizes` at which taking the route is faster."""
    for size in sizes:
        call = call_for(size)
        if seconds_if(route, True, call) < seconds_if(route, False, call):
            return size
    return float("inf")


def nms_call(boxes: torch.Tensor, max_output: int | None = None) -> Call:
    return partial(torchroi.nms, boxes, torch.rand(len(boxes)), 0.5, max_output=max_output)


def nms_constants(hertz: float) -> Constants:
    count = 3000
    cells = torch.stack([torch.arange(count) % 90, torch.arange(count) // 90], 1).float()
    all_kept = nms_call(torch.cat([cells, cells + 1], 1))
    one_kept = nms_call(inputs.objects(1).repeat(count, 1))
    ranking = seconds_if("nms_tree", False, one_kept)
    sweep_test = (seconds_if("nms_tree", False, all_kept) - ranking) / (count**2 / 2 / LANES)
    building = seconds_if("nms_tree", True, one_kept) - ranking
    querying = seconds_if("nms_tree", True, all_kept) - ranking - building
    yield "kTreeCostPerBox", building / count / sweep_test
    yield "kTreeCostPerKeptBox", querying / count / sweep_test

    groups = torch.randint(80, (count,))
    grouped = partial(torchroi.batched_nms, inputs.proposals(count), torch.rand(count), groups, 0.5)
    yield "kNmsCyclesPerBox", seconds(grouped) * hertz / count

    def head_of_656(ratio: int) -> Call:
        return nms_call(inputs.proposals(656 * ratio), max_output=100)

    def many_sorts(size: int) -> Call:
        boxes = inputs.objects(1).repeat(200, size, 1)
        return partial(torchroi.padded_nms, boxes, torch.rand(200, size), 0.5, 1)

    yield "kBoxesPerHeadBox", first_win("nms_partial_ranking", range(2, 17), head_of_656)
    yield "kLongestInsertionSort", first_win("radix_sort", range(8, 200, 4), many_sorts)


def iou_constants(hertz: float) -> Constants:
    rows, columns = inputs.objects(128), inputs.objects(512)
    vectors = len(rows) * len(columns) / LANES
    plain = seconds(partial(torchroi.box_iou, rows, columns)) / vectors
    yield "kPlainIouCycles", plain * hertz
    penalised = seconds(partial(torchroi.distance_box_iou, rows, columns))
    yield "kPenalisedIouCycles", penalised * hertz / vectors

    leaf = rows.clone().requires_grad_()
    matrix = torchroi.distance_box_iou(leaf, columns)
    upstream = torch.rand_like(matrix)
    backward = seconds(partial(torch.autograd.grad, matrix, leaf, upstream, retain_graph=True))
    yield "kIouGradientCycles", backward * hertz / vectors

    many = inputs.objects(32768)
    single_row = seconds(partial(torchroi.box_iou, rows[:1], many)) / (len(many) / LANES)
    yield "kSingleRowFactor", single_row / plain

    no_truths = seconds(partial(torchroi.match_boxes, rows[:0], many, 0.7, 0.3))
    matching = seconds(partial(torchroi.match_boxes, rows[:32], many, 0.7, 0.3)) - no_truths
    yield "kMatchCyclesPerBox", no_truths * hertz / len(many)
    yield "kMatchCyclesPerVector", matching * hertz / (32 * len(many) / LANES)


def paste_constants(hertz: float) -> Constants:
    def per_mask(image: inputs.Size, sides: inputs.Size) -> float:
        """Empty boxes cost only the call and the zeroing, which the kernel does not do."""
        paste = partial(torchroi.paste_masks, torch.rand(20, 28, 28), image_size=image)
        pasting = seconds(partial(paste, inputs.objects(20, image, sides)))
        return (pasting - seconds(partial(paste, torch.zeros(20, 4)))) / 20

    yield "kPasteCyclesPerMask", per_mask((32, 32), (4, 24)) * hertz
    large = per_mask((200, 336), (4, 150))
    yield "kPasteCyclesPerImagePixel", large * hertz / (200 * 336)


def thread_constants(hertz: float) -> Constants:
    """Shared by two threads, a job takes half as long, plus the time to wake the second."""
    call = partial(torchroi.box_iou, inputs.objects(256), inputs.objects(512))
    alone = seconds(call)
    torch.set_num_threads(2)
    yield "kCyclesPerThread", (seconds(call) - alone / 2) * hertz


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigahertz", type=float, default=3.0, help="the processor's clock rate")
    hertz = parser.parse_args().gigahertz * 1e9
    torch.manual_seed(0)
    torch.set_num_threads(1)
    for measure in (nms_constants, iou_constants, paste_constants, thread_constants):
        for name, value in measure(hertz):
            print(f"{name:28}{value:10.3g}")


if __name__ == "__main__":
    main()
