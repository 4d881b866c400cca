"""What the commands share: their common options, and results on screen and on disk."""

import argparse
import importlib.metadata
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

THREADS = 2

_PACKAGES = (
    "torchroi",
    "torch",
    "torchvision",
    "onnxruntime",
    "openvino",
    "lsnms",
    "powerboxes",
    "opencv-python",
    "opencv-python-headless",
)


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"not a regular expression: {error}") from error


def positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, got {text}")
    return int(text)


def device(text: str) -> str:
    if text not in ("cpu", "cuda"):
        raise argparse.ArgumentTypeError(f"expected cpu or cuda, got {text}")
    if text == "cuda" and not torch.cuda.is_available():
        raise argparse.ArgumentTypeError("cuda needs a GPU, and torch sees none")
    return text


def command_line(command: str, description: str | None, seconds: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m {command}", description=description)
    parser.add_argument(
        "--only", type=pattern, default="", metavar="REGEX", help="run only the work that matches"
    )
    parser.add_argument("--json", type=Path, metavar="PATH", help="write the results here")
    parser.add_argument(
        "--seconds",
        type=float,
        default=seconds,
        help="how long to repeat each call (default: %(default)s)",
    )
    return parser


def environment(device: str = "cpu") -> dict[str, Any]:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    return {
        "cpu": models[0] if models else os.uname().machine,
        "cores": len(os.sched_getaffinity(0)),
        "threads": torch.get_num_threads(),
        "instruction_set": torch.backends.cpu.get_cpu_capability(),
        "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
        "versions": {name: installed[name] for name in _PACKAGES if name in installed},
    }


def save(path: Path | None, results: dict[str, Any]) -> None:
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def table_row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table_head(titles: list[str]) -> str:
    return f"{table_row(titles)}\n{table_row(['---'] * len(titles))}"


def table(titles: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join([table_head(titles), *map(table_row, rows)])


def hardware(machine: dict[str, Any]) -> str:
    """The hardware of an `environment`, in words."""
    return machine["gpu"] or "{cpu}, {instruction_set}, {threads} threads".format(**machine)


def versions(machine: dict[str, Any]) -> str:
    return ", ".join(f"{package} {version}" for package, version in machine["versions"].items())


def provenance(machine: dict[str, Any]) -> str:
    return f"{hardware(machine)}; {versions(machine)}."


def figure(value: float) -> str:
    """Three significant digits or more, and no exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def duration(seconds: float) -> str:
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{figure(seconds / size)} {unit}"


def megabytes(count: float) -> str:
    return f"{count / 2**20:.1f} MB"
