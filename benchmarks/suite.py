"""Every op's workloads, gathered from the records in tests/op_records."""

import importlib
import sys
from pathlib import Path

from benchmarks.plan import Plan
from benchmarks.rows import Row

# The records import the tests' helpers as top-level modules, as pytest lets them.
sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

PLANS: dict[str, Plan] = {
    op: record.benchmarks for op, record in importlib.import_module("op_records").RECORDS.items()
}


def cpu_rows() -> list[Row]:
    return [row for plan in PLANS.values() for row in plan.cpu_rows]


def gpu_rows() -> list[Row]:
    return [row for plan in PLANS.values() for row in plan.gpu_rows]
