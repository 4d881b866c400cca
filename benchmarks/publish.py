"""Rewrite the tables of docs/results.md, and the chart, from the runs in benchmarks/results."""

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks import growth, models, report, sweep
from benchmarks.marked import filled

ROOT = Path(__file__).resolve().parents[1]
RUNS = ROOT / "benchmarks/results"
PAGE = ROOT / "docs/results.md"
CHART = ROOT / "docs/speedups.svg"

# A run's name, which is that of its JSON file and of its part of the page, and what tabulates it.
TABLES: dict[str, Callable[[dict[str, Any]], str]] = {
    "cpu": report.markdown,
    "cpu-sweep": sweep.markdown,
    "cpu-growth": growth.markdown,
    "cpu-models": models.markdown,
    "gpu": report.markdown,
}


def _load(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8"))


def generated_page(runs: Path = RUNS) -> str:
    parts = {}
    for name, tabulate in TABLES.items():
        path = runs / f"{name}.json"
        parts[name] = tabulate(_load(path)) if path.exists() else "No run is recorded."
    return filled(PAGE.read_text(encoding="utf-8"), parts)


def main(argv: Sequence[str] | None = None) -> None:
    argparse.ArgumentParser("python -m benchmarks.publish", description=__doc__).parse_args(argv)
    PAGE.write_text(generated_page(), encoding="utf-8")
    results = _load(RUNS / "cpu.json")
    report.draw_chart(report.charted_rows(results), report.caption(results), CHART)
    print(f"Wrote {PAGE.relative_to(ROOT)} and {CHART.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
