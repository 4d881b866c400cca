"""Measure how each op's time and memory grow with ten times the work, and whether it leaks."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from benchmarks import commands, measure
from benchmarks.cases import BOTH, Case, Contest
from benchmarks.commands import duration, figure, megabytes
from benchmarks.measure import MB
from benchmarks.plan import Plan
from benchmarks.suite import PLANS

FACTOR = 10
MOST_GROWTH = 12
THREAD_SCRATCH = 16 * MB
MOST_LEAKED = 1 * MB  # over 100,000 calls, less than malloc's smallest block a call


def _measure_size(plan: Plan, case: Case, seconds: float) -> dict[str, Any]:
    contest = Contest(case)
    before = measure.resident_bytes()
    returned = measure.bytes_in(contest.ours())
    retained = measure.resident_bytes() - before
    scratch = THREAD_SCRATCH * torch.get_num_threads()
    allowed = max((contest.bytes_read + returned) // 4, scratch)
    if case.passes == BOTH:
        allowed += plan.saved_bytes * contest.gradient.numel()
    return {
        "time": measure.time_call(contest.ours, "cpu", seconds),
        "floor": contest.time_floor(seconds / 4),
        "peak_extra_bytes": measure.peak_extra_bytes(contest.ours, "cpu"),
        "allowed_extra_bytes": allowed,
        "retained_bytes": retained,
    }


def measure_growth(plan: Plan, case: Case, seconds: float) -> dict[str, Any]:
    usual = _measure_size(plan, case, seconds)
    large = _measure_size(plan, case.scaled(FACTOR), seconds)
    if plan.linear_memory:
        linear = MOST_GROWTH * usual["peak_extra_bytes"]
        large["allowed_extra_bytes"] = max(large["allowed_extra_bytes"], linear)
    growth = large["time"]["median"] / usual["time"]["median"]
    rules = {
        "time": growth <= MOST_GROWTH,
        "peak": all(s["peak_extra_bytes"] <= s["allowed_extra_bytes"] for s in (usual, large)),
        "retained": large["retained_bytes"] <= THREAD_SCRATCH * torch.get_num_threads(),
    }
    missed = [rule for rule, met in rules.items() if not met]
    return {"usual": usual, "large": large, "growth": growth, "missed": missed}


def measure_leak(case: Case, calls: int) -> dict[str, Any]:
    call = Contest(case).ours
    resident = []
    for repeats in (calls // 100 + 1, calls):  # the first round fills caches and free lists
        for _ in range(repeats):
            call()
        resident.append(measure.resident_bytes())
    gained = resident[1] - resident[0]
    return {"calls": calls, "gained_bytes": gained, "missed": ["leak"] * (gained > MOST_LEAKED)}


def _verdict(record: dict[str, Any]) -> str:
    return f"MISSED: {', '.join(record['missed'])}" if record["missed"] else "met"


def _growth_cells(record: dict[str, Any]) -> list[str]:
    usual, large = record["usual"], record["large"]
    return [
        f"{duration(usual['time']['median'])} → {duration(large['time']['median'])}",
        f"{figure(record['growth'])}×",
        f"{figure(large['floor']['median'] / usual['floor']['median'])}×",
        f"{megabytes(usual['peak_extra_bytes'])} → {megabytes(large['peak_extra_bytes'])}",
        megabytes(max(0, large["retained_bytes"])),
    ]


def markdown(results: dict[str, Any]) -> str:
    growths = commands.table(
        ["Work", "Time", "Growth", "Floor's growth", "Extra memory", "Left behind", "Rules"],
        ([name, *_growth_cells(row), _verdict(row)] for name, row in results["growth"].items()),
    )
    leaks = commands.table(
        ["Op", "Calls", "Resident gain", "Rule"],
        (
            [op, f"{row['calls']:,}", f"{row['gained_bytes'] // 1024} kB", _verdict(row)]
            for op, row in results["leaks"].items()
        ),
    )
    return "\n\n".join([commands.provenance(results["environment"]), growths, leaks])


def main(argv: Sequence[str] | None = None) -> None:
    parser = commands.command_line("benchmarks.growth", __doc__, seconds=0.3)
    parser.add_argument(
        "--calls",
        type=commands.positive_int,
        default=100_000,
        help="small calls of each op in the search for leaks (default: %(default)s)",
    )
    args = parser.parse_args(argv)
    torch.set_num_threads(commands.THREADS)
    rows = [
        (plan, row)
        for plan in PLANS.values()
        for row in plan.cpu_rows
        if row.headline and args.only.search(row.name)
    ]
    small = {op: plan.small for op, plan in PLANS.items() if args.only.search(op)}
    if not rows and not small:
        parser.error(f"--only {args.only.pattern} matches no op")

    growths, leaks = {}, {}
    for plan, row in rows:
        print(f"growth of {row.name}", file=sys.stderr)
        growths[row.name] = measure_growth(plan, row.case, args.seconds)
    for op, case in small.items():
        print(f"leaks of {op}", file=sys.stderr)
        leaks[op] = measure_leak(case, args.calls)

    results = {"environment": commands.environment(), "growth": growths, "leaks": leaks}
    commands.save(args.json, results)
    print(markdown(results))


if __name__ == "__main__":
    main()
