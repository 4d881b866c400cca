"""Turn the JSON of `python -m benchmarks` into a Markdown table and a chart of speed-ups."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import commands
from benchmarks.commands import duration, figure, megabytes

Record = dict[str, Any]


def caption(results: Record) -> str:
    label = "REHEARSAL, shrunk and on a CPU; not GPU results. " if results["rehearsal"] else ""
    return f"{label}{commands.hardware(results['environment'])}, float32"


def _rival(row: Record, name: str) -> str:
    return f"{duration(row['rivals'][name]['median'])} ({figure(row['speedups'][name])}×)"


def _target(target: Record) -> str:
    verdict = {True: "met", False: "MISSED", None: "not measured"}[target["met"]]
    return f"{target['least']:g}× {target['over']}: {verdict}"


def _other_peers(row: Record) -> list[str]:
    """Everything but torchvision and torchroi's own alternatives, fastest first."""
    names = [name for name in row["speedups"] if not name.startswith(("torchvision", "torchroi"))]
    return sorted(names, key=row["speedups"].get)


def details(row: Record) -> str:
    """Everything measured for one row, for the terminal."""
    lines = [f"differs from {name}: {how}" for name, how in row["disagreements"].items()]
    if row["ours"] is None:
        lines.append("REFUSED: a wrong result is not timed")
    else:
        ours, floor = row["ours"]["median"], row["floor"]["median"]
        lines.append(
            f"torchroi {duration(ours)}{'' if row['checked'] else ' (unchecked)'}"
            f", {figure(ours / floor)}× the floor of {duration(floor)}"
            f", {megabytes(row['peak_extra_bytes'])} extra"
        )
        lines.append(", ".join(f"{name} {_rival(row, name)}" for name in row["rivals"]))
        lines += [f"target {_target(aim)}" for aim in row["targets"] if aim["met"] is not None]
    return "\n".join(f"    {line}" for line in lines if line)


def summary(results: Record) -> str:
    """The count of targets met, then what was refused or missed."""
    aims = [(row["name"], aim) for row in results["rows"] for aim in row.get("targets", ())]
    judged = [(name, aim) for name, aim in aims if aim["met"] is not None]
    missed = [
        f"{name}: {figure(aim['speedup'])}×, target {_target(aim)}"
        for name, aim in judged
        if not aim["met"]
    ]
    refused = [f"{row['name']}: REFUSED" for row in results["rows"] if row["ours"] is None]
    count = f"{len(judged) - len(missed)} of {len(judged)} measured targets met"
    return "\n".join(["", count, *missed, *refused])


def markdown(results: Record) -> str:
    header = ["Work", "torchroi", "torchvision", "Fastest other", "Target", "Floor", "Extra memory"]
    table = []
    for row in results["rows"]:
        if row["ours"] is None:
            table.append([row["name"], "refused", *[""] * (len(header) - 2)])
            continue
        others = _other_peers(row) or [name for name in row["rivals"] if name != "torchvision"]
        table.append(
            [
                row["name"],
                duration(row["ours"]["median"]),
                _rival(row, "torchvision") if "torchvision" in row["rivals"] else "",
                f"{others[0]} {_rival(row, others[0])}" if others else "",
                "; ".join(map(_target, row["targets"])),
                duration(row["floor"]["median"]),
                megabytes(row["peak_extra_bytes"]),
            ]
        )
    versions = commands.versions(results["environment"])
    return f"{caption(results)}; {versions}.\n\n{commands.table(header, table)}"


def charted_rows(results: Record) -> list[Record]:
    return [row for row in results["rows"] if row["headline"] and "torchvision" in row["rivals"]]


def draw_chart(rows: list[Record], subtitle: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    chart = Figure(figsize=(9.5, 1.2 + 0.36 * len(rows)), layout="constrained")
    axes = chart.subplots()
    others = [_other_peers(row) for row in rows]
    # Where a row has a second bar, the two share its height.
    for place, (row, names) in enumerate(zip(rows, others, strict=True)):
        bars = [("torchvision", "over torchvision, or Python built on it", "#2b6cb0")]
        bars += [(name, "over the fastest other library", "#dd8a2e") for name in names[:1]]
        for index, (name, label, colour) in enumerate(bars):
            speedup = row["speedups"][name]
            middle = place + 0.4 * index - 0.2 * (len(bars) - 1)
            bar = axes.barh(middle, speedup - 1, 0.38, left=1, color=colour, label=label)
            text = f"{speedup:,.{int(speedup < 10)}f}×" + (f" {name}" if index else "")
            axes.bar_label(bar, [text], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows], fontsize=9)
    axes.set(xscale="log", ylim=(len(rows) - 0.4, -0.6))
    axes.margins(x=0.12)
    axes.xaxis.set_major_formatter("{x:,g}×")
    axes.xaxis.set_minor_formatter("")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    legend = dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    chart.legend(legend.values(), legend, loc="outside lower right", ncols=2, frameon=False)
    chart.suptitle(f"torchroi's speed-up: {subtitle}", fontsize=11)
    # Text stays text and ids stay fixed, so that the file is small and changes only with the data.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "torchroi"}):
        chart.savefig(path, dpi=130, metadata={"Date": None})


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("json", type=Path, help="written by `python -m benchmarks --json`")
    parser.add_argument(
        "--chart",
        type=Path,
        default=Path("docs/speedups.svg"),
        help="an .svg or .png file to write (default: %(default)s)",
    )
    args = parser.parse_args(argv)
    if not args.json.is_file():
        parser.error(f"no such file: {args.json}")
    results = json.loads(args.json.read_text(encoding="utf-8"))
    print(markdown(results))
    rows = charted_rows(results)
    if not rows:
        parser.error("nothing to chart: no headline row was timed beside torchvision")
    draw_chart(rows, caption(results), args.chart)


if __name__ == "__main__":
    main()
