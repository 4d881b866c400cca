"""`python tests/feature_table.py` rewrites the table in docs/features.md from the ops' records."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/features.md"
COLUMNS = [
    "Op",
    "Gradient and forward mode",
    "Second derivative",
    "`vmap`",
    "Script, trace, `fx`",
    "`compile`, `export`",
    "ONNX",
]


def _derivative_cells(record, returns_floats):
    if record.derivatives is None:
        return ["raises" if returns_floats else "indices", ""]
    second = "yes" if record.derivatives.second == "all" else "yes, except for boxes"
    return [f"yes: {record.derivatives.of}", second]


def _cells(record, returns_floats):
    vmap = "raises" if record.variable_length else "yes"
    onnx = "yes" if record.onnx else "raises"
    # The shared tests script, trace, compile and export every op that has a record.
    return [
        f"`{record.name}`",
        *_derivative_cells(record, returns_floats),
        vmap,
        "yes",
        "yes",
        onnx,
    ]


def generated_page():
    from op_calls import arguments, outputs
    from op_records import RECORDS

    from benchmarks.commands import table
    from benchmarks.marked import filled

    rows = []
    for op, record in RECORDS.items():
        returns_floats = any(output.is_floating_point() for output in outputs(op, arguments(op)))
        rows.append(_cells(record, returns_floats))
    return filled(PAGE.read_text(encoding="utf-8"), {"features": table(COLUMNS, rows)})


if __name__ == "__main__":
    sys.path.append(str(ROOT))
    PAGE.write_text(generated_page(), encoding="utf-8")
