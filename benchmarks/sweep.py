"""Time every op against torchvision on random cases, and list the worst ratios first."""

import statistics
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import torch

from benchmarks import commands, measure
from benchmarks.cases import Contest, compare
from benchmarks.commands import duration, figure
from benchmarks.random_cases import Drawn, draw

LEAST_SPEEDUP = 2


def _beside_torchvision(drawn: Drawn, device: str, seconds: float) -> dict[str, Any]:
    contest = Contest(drawn.case, device)
    # Brief timings are noisy, so a bad ratio is measured again, for longer, before it is listed.
    for patience in (1, 5):
        comparison = compare(contest, {"torchvision"}, patience * seconds)
        record = {"number": drawn.number, "op": drawn.op, "case": str(drawn), **asdict(comparison)}
        if comparison.ours is None:
            break
        record["speedup"] = comparison.rivals["torchvision"]["median"] / comparison.ours["median"]
        if record["speedup"] >= LEAST_SPEEDUP:
            break
    return record


def _alone(drawn: Drawn, device: str, seconds: float) -> dict[str, Any]:
    """Work up to the full size, and stop short of it where quadratic time would take minutes."""
    for factor in (1 / 64, 1 / 16, 1 / 4, 1):
        case = drawn.case.scaled(factor)
        timing = measure.time_call(
            Contest(case, device).ours, device, seconds if factor == 1 else 0
        )
        if timing["median"] > 0.1:
            break
    return {
        "number": drawn.number,
        "op": drawn.op,
        "case": str(replace(drawn, case=case)),
        "ours": timing,
        "seconds_per_box": timing["median"] / case.settings["count"],
        "stopped_short": factor < 1,
    }


def _ratio_line(record: dict[str, Any]) -> str:
    ours, theirs = record["ours"]["median"], record["rivals"]["torchvision"]["median"]
    return f"{figure(record['speedup'])}× ({duration(ours)} against {duration(theirs)})"


def _alone_line(record: dict[str, Any]) -> str:
    note = ", stopped short" if record["stopped_short"] else ""
    per_box = figure(record["seconds_per_box"] * 1e9)
    return f"{per_box} ns a box ({duration(record['ours']['median'])}{note})"


def _spread(name: str, ratios: list[dict[str, Any]]) -> list[str]:
    speedups = [record["speedup"] for record in ratios]
    slow = sum(speedup < LEAST_SPEEDUP for speedup in speedups)
    median, worst = statistics.median(speedups), min(speedups)
    return [name, str(len(speedups)), f"{figure(median)}×", f"{figure(worst)}×", str(slow)]


def markdown(results: dict[str, Any]) -> str:
    ratios, alone = results["ratios"], results["alone"]
    ops = sorted({record["op"] for record in ratios})
    groups = {op: [record for record in ratios if record["op"] == op] for op in ops}
    table = commands.table(
        ["Op", "Cases", "Median speed-up", "Worst", f"Under {LEAST_SPEEDUP}×"],
        (_spread(name, group) for name, group in (groups | {"All": ratios}).items() if group),
    )
    counts = (
        f"Seed {results['seed']}. Results unlike torchvision's: {len(results['refused'])}."
        f" Too large for torchvision, and timed alone: {len(alone)}."
    )
    if alone:
        counts += f" The slowest of those takes {_alone_line(alone[0])}."
    return "\n\n".join([commands.provenance(results["environment"]), table, counts])


def main(argv: Sequence[str] | None = None) -> int:
    parser = commands.command_line("benchmarks.sweep", __doc__, seconds=0.02)
    parser.add_argument("--cases", type=commands.positive_int, default=540, help="how many to draw")
    parser.add_argument("--case", type=int, nargs="+", metavar="N", help="run these cases alone")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", type=commands.device, default="cpu", help="cpu or cuda")
    parser.add_argument("--top", type=commands.positive_int, default=30, help="how many to list")
    args = parser.parse_args(argv)
    cases = [draw(number, args.seed) for number in args.case or range(args.cases)]
    cases = [drawn for drawn in cases if args.only.search(str(drawn))]
    if not cases:
        parser.error(f"--only {args.only.pattern} matches no case")

    results = []
    for position, drawn in enumerate(cases, 1):
        print(f"\r[{position}/{len(cases)}] case {drawn.number}", end="", file=sys.stderr)
        torch.set_num_threads(drawn.threads)
        results.append(
            (_alone if drawn.alone else _beside_torchvision)(drawn, args.device, args.seconds)
        )
    print(file=sys.stderr)

    refused = [record for record in results if record["ours"] is None]
    ratios = sorted((r for r in results if "speedup" in r), key=lambda r: r["speedup"])
    alone = sorted(
        (r for r in results if "seconds_per_box" in r), key=lambda r: -r["seconds_per_box"]
    )
    for title, listed, headline in (
        ("Refused: differs from torchvision", refused, lambda r: r["disagreements"]["torchvision"]),
        ("Worst speed-ups over torchvision", ratios[: args.top], _ratio_line),
        ("Too large for torchvision, so unchecked; slowest first", alone[: args.top], _alone_line),
    ):
        if listed:
            print(f"\n{title}")
        for record in listed:
            print(f"--case {record['number']}: {headline(record)}: {record['case']}")

    environment = commands.environment(args.device) | {"threads": "1 or 2"}
    lists = {"refused": refused, "ratios": ratios, "alone": alone}
    outcome = {"environment": environment, "seed": args.seed, **lists}
    commands.save(args.json, outcome)
    print(f"\n{markdown(outcome)}")
    return int(bool(refused))


if __name__ == "__main__":
    sys.exit(main())
