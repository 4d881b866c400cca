"""The part of an op's record that the benchmark commands read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmarks.cases import Case
from benchmarks.dice import Dice, Estimated
from benchmarks.rows import Row


@dataclass(frozen=True, kw_only=True)
class Plan:
    cpu_rows: Sequence[Row]
    gpu_rows: Sequence[Row]

    # A small call, with its backward pass if it has one, for the sanitizers and the leak check.
    small: Case
    # Further calls for the sanitizers, which reach other kernels or cross their tiles.
    variants: Sequence[Case] = ()

    # The sweep goes round all the ops' draws, so one that is listed twice gets twice the cases.
    draws: Sequence[Callable[[Dice], Estimated]]
    # Whether the sweep also calls the op as a module.
    has_module: bool = False
    # Whether a draw that is too large for torchvision is timed alone, and not drawn again.
    timed_alone: bool = False

    # Whether working memory may grow in proportion to the boxes, beside outputs that can be tiny.
    linear_memory: bool = False
    # The bytes that the forward pass saves for the backward pass, for each element of the output.
    saved_bytes: int = 0
