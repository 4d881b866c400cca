"""A row of the benchmark's tables: its work, and the least speed-up that it must show."""

from dataclasses import dataclass, field, replace

from benchmarks.cases import BACKWARD, Case

TORCHVISION = "torchvision"
FASTEST = "fastest peer"


@dataclass(frozen=True)
class Row:
    name: str
    case: Case
    # The least speed-up over a rival, by its name, or over FASTEST.
    targets: dict[str, float] = field(default_factory=dict)
    # Headline rows are charted, and measured at ten times their size.
    headline: bool = False
    # Libraries that would take many seconds here and cannot come first.
    without: tuple[str, ...] = ()


def beats(row: Row, target: float, rival: str = TORCHVISION, headline: bool = False) -> Row:
    return replace(row, targets=row.targets | {rival: target}, headline=headline)


def backward(row: Row, target: float, passes: str = BACKWARD) -> Row:
    work = replace(row.case, passes=passes)
    return Row(f"{row.name}, {passes}", work, {TORCHVISION: target}, row.headline)


def with_channels_last(rows: list[Row]) -> list[Row]:
    targets = {TORCHVISION: 2.0, "torchroi NCHW": 1.0}
    return rows + [
        Row(f"{row.name}, channels-last", row.case.changed(layout="channels_last"), targets)
        for row in rows
    ]
