"""The sweep's cases: seeded random shapes, dtypes, layouts and ways of calling each op."""

from dataclasses import dataclass, replace

from benchmarks.cases import SCRIPT, Case
from benchmarks.dice import Dice
from benchmarks.suite import PLANS

_LONGEST = 0.3  # seconds that torchvision may take over a case
_DRAWS = [(op, draw_case) for op, plan in PLANS.items() for draw_case in plan.draws]


@dataclass(frozen=True)
class Drawn:
    number: int
    op: str
    case: Case
    threads: int
    alone: bool  # too large for torchvision

    def __str__(self) -> str:
        return f"{self.case}, threads={self.threads}".replace("torch.", "")


def draw(number: int, seed: int) -> Drawn:
    """The same case for the same number and seed, whichever others are drawn."""
    dice = Dice(f"{seed} {number}")
    op, draw_case = _DRAWS[number % len(_DRAWS)]
    plan = PLANS[op]
    work, seconds = draw_case(dice)
    while seconds > _LONGEST and not plan.timed_alone:
        work, seconds = draw_case(dice)
    form = dice.choice(["function", "script", *["module"] * plan.has_module])
    if form == "script" and SCRIPT is None:
        form = "function"  # only after the draw, so that a seed gives the same work on any torch
    work = replace(work, form=form, seed=dice.getrandbits(32))
    op = work.settings.get("op", op)  # One draw may pick among several ops.
    return Drawn(number, op, work, threads=dice.choice([1, 2]), alone=seconds > _LONGEST)
