"""Check each op against its peers, time it beside them, and hold the ratios to their targets."""

import sys
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch

from benchmarks import commands, measure, peers, report
from benchmarks.cases import Contest, compare
from benchmarks.rows import FASTEST, Row
from benchmarks.suite import cpu_rows, gpu_rows
from benchmarks.workloads import library_of


def _shrunk(row: Row) -> Row:
    """A GPU row at a size that a CPU gets through quickly. Its targets mean nothing there."""
    case = row.case.scaled(1 / 16)
    if "channels" in case.settings:
        case = case.changed(channels=16)
    return replace(row, name=f"{row.name} (shrunk)", case=case, targets={})


def _relaxed(row: Row) -> Row:
    """The CPU's targets are for AVX-512; narrower vectors must reach half of each."""
    return replace(row, targets={name: max(1, least / 2) for name, least in row.targets.items()})


def measure_row(
    row: Row, device: str, libraries: Collection[str], seconds: float
) -> dict[str, Any]:
    contest = Contest(row.case, device)
    comparison = compare(contest, {"torchroi", *libraries} - set(row.without), seconds)
    record = {"name": row.name, "case": str(row.case), "headline": row.headline}
    record |= asdict(comparison)
    if comparison.ours is None:
        return record

    speedups = {
        name: timing["median"] / comparison.ours["median"]
        for name, timing in comparison.rivals.items()
    }
    others = [name for name in speedups if library_of(name) != "torchroi"]
    fastest = min(others, key=speedups.__getitem__, default=None)
    targets = []
    for rival, least in row.targets.items():
        speedup = speedups.get(fastest if fastest and rival == FASTEST else rival)
        met = None if speedup is None else speedup >= least
        targets.append({"over": rival, "least": least, "speedup": speedup, "met": met})
    return record | {
        "checked": bool(others),
        "speedups": speedups,
        "targets": targets,
        "floor": contest.time_floor(seconds / 2),
        "peak_extra_bytes": measure.peak_extra_bytes(contest.ours, device),
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = commands.command_line("benchmarks", __doc__, seconds=1.0)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--device", type=commands.device, default="cpu", help="cpu or cuda")
    where.add_argument("--rehearse", action="store_true", help="run the GPU rows, shrunk, on a CPU")
    parser.add_argument(
        "--peers",
        nargs="+",
        choices=[*peers.installed(), "none"],
        default=peers.installed(),
        help="the libraries to time beside torchroi (default: all that are installed)",
    )
    parser.add_argument(
        "--threads",
        type=commands.positive_int,
        default=commands.THREADS,
        help="for every library (default: %(default)s)",
    )
    args = parser.parse_args(argv)
    torch.set_num_threads(args.threads)

    environment, libraries = commands.environment(args.device), set(args.peers) - {"none"}
    if args.device == "cuda" or args.rehearse:
        rows = [_shrunk(row) if args.rehearse else row for row in gpu_rows()]
        libraries &= {"torchvision", "compile"}
    else:
        wide = environment["instruction_set"] == "AVX512"
        rows = [row if wide else _relaxed(row) for row in cpu_rows()]
    rows = [row for row in rows if args.only.search(row.name)]
    if not rows:
        parser.error(f"--only {args.only.pattern} matches no row")

    results = {"environment": environment, "rehearsal": args.rehearse, "rows": []}
    print(report.caption(results))
    for number, row in enumerate(rows, 1):
        print(f"[{number}/{len(rows)}] {row.name}", flush=True)
        results["rows"].append(measure_row(row, args.device, libraries, args.seconds))
        print(report.details(results["rows"][-1]), flush=True)
        commands.save(args.json, results)  # after each row, so that a run cut short keeps them
    print(report.summary(results))
    return int(any(record["ours"] is None for record in results["rows"]))


if __name__ == "__main__":
    sys.exit(main())
