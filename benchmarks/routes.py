"""Measure the constants of csrc/cpu/roi/costs.h again, on one thread of an idle machine.

Costs are fitted to random cases on a forced route. For each threshold, a route is timed against its
alternative while one quantity grows; the threshold belongs where the ratio crosses 1.
"""

import contextlib
import math
import random
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

import torchroi
from benchmarks import commands, measure
from benchmarks.forcing import forced

Routes = dict[str, bool]
# How many times each constant is paid in one call.
Terms = dict[str, float]

LANES = {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 4)
DIRECT = {"direct": True}
PLANNED = {"direct": False, "planar": False, "sparse_band": False}


@dataclass(frozen=True)
class Case:
    """Square boxes of one size inside a square map. Sides are in the map's pixels."""

    op: str = "roi_align"
    backward: bool = False
    channels: int = 64
    map_side: int = 128
    rois: int = 256
    box_side: int = 14
    bins: int = 7
    sampling_ratio: int = 2
    channels_last: bool = False
    dtype: torch.dtype = torch.float32

    def call(self) -> measure.Call:
        generator = torch.Generator().manual_seed(0)
        maps = torch.randn(1, self.channels, self.map_side, self.map_side, generator=generator)
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        maps = maps.to(self.dtype, memory_format=layout).requires_grad_(self.backward)
        corners = torch.rand(self.rois, 2, generator=generator)
        corners *= self.map_side - self.box_side - 1
        rois = torch.cat([torch.zeros(self.rois, 1), corners, corners + self.box_side], 1)
        options = {"sampling_ratio": self.sampling_ratio} if self.op == "roi_align" else {}
        pool = partial(getattr(torchroi, self.op), maps, rois, self.bins, **options)
        if not self.backward:
            return pool
        output = pool()
        grad = torch.ones_like(output)
        return lambda: torch.autograd.grad(output, maps, grad, retain_graph=True)

    def seconds(self, routes: Routes, patience: float) -> float:
        with contextlib.ExitStack() as stack:
            for name, taken in routes.items():
                stack.enter_context(forced(torchroi.library_path(), f"cpu_roi_{name}", taken))
            return measure.time_call(self.call(), "cpu", patience)["best"]

    def reads(self, direct: bool) -> float:
        """What costs.h's direct_reads or planned_reads gives for each of these boxes."""
        if self.op == "roi_pool":
            return (self.box_side + self.bins) ** 2
        samples = self.bins * self.sampling_ratio
        if direct:
            return samples**2
        reach = self.box_side + 2
        return min(2 * samples, reach + 2 * self.bins) * min(2 * samples, reach)


def _route_terms(name: str, case: Case, direct: bool) -> Terms:
    passes = case.rois * (case.channels if direct else math.ceil(case.channels / LANES))
    return {
        f"{name}.per_roi": case.rois,
        f"{name}.per_side": case.rois * 2 * case.bins,
        f"{name}.per_pass": passes,
        f"{name}.per_bin": passes * case.bins**2,
        f"{name}.per_read": passes * case.reads(direct),
    }


def _forward_terms(name: str, direct: bool, case: Case) -> Terms:
    staged = 0 if direct else case.channels * case.map_side**2
    return _route_terms(name, case, direct) | {"(staged value)": staged}


def _scatter_terms(case: Case) -> Terms:
    values = case.channels * case.map_side**2
    return {
        "kCyclesPerClearedValue": values,
        "kCyclesPerNarrowedValue": values * (case.dtype != torch.float32),
    }


def _direct_backward_terms(case: Case) -> Terms:
    stacked = case.rois * case.channels * case.reads(True) / (case.box_side + 2) ** 2
    terms = _route_terms("kAlignBackwardCosts.direct", case, True)
    return terms | _scatter_terms(case) | {"kCyclesPerStackedAdd": stacked}


def _planned_backward_terms(case: Case) -> Terms:
    vectors = math.ceil(case.channels / LANES) * case.map_side**2
    terms = _route_terms("kAlignBackwardCosts.planned", case, False)
    return terms | {"kCyclesPerBandVector": vectors}


def _argmax_terms(case: Case) -> Terms:
    adds = case.rois * case.channels * case.bins**2
    return _scatter_terms(case) | {"kCyclesPerArgmaxAdd": adds}


_ALIGN = Case()
_POOL = Case("roi_pool")
_ALIGN_BACKWARD = Case(backward=True)

# name -> the kind of case, its routes and its terms.
FITS: dict[str, tuple[Case, Routes, Callable[[Case], Terms]]] = {
    "roi_align, direct": (_ALIGN, DIRECT, partial(_forward_terms, "kAlignCosts.direct", True)),
    "roi_align, planned": (_ALIGN, PLANNED, partial(_forward_terms, "kAlignCosts.planned", False)),
    "roi_pool, direct": (_POOL, DIRECT, partial(_forward_terms, "kPoolCosts.direct", True)),
    "roi_pool, planned": (_POOL, PLANNED, partial(_forward_terms, "kPoolCosts.planned", False)),
    "roi_align backward, direct": (_ALIGN_BACKWARD, DIRECT, _direct_backward_terms),
    "roi_align backward, planned": (_ALIGN_BACKWARD, PLANNED, _planned_backward_terms),
    "roi_pool backward": (replace(_POOL, backward=True), {}, _argmax_terms),
}


def _draw(kind: Case, dice: random.Random) -> Case:
    """Small work for each RoI, which is where the choice of route is close."""
    narrow = kind.backward and dice.random() < 0.3
    return replace(
        kind,
        channels=dice.choice([1, 2, 3, 4, 8, 16, 32]),
        map_side=dice.choice([32, 64, 128]),
        rois=dice.choice([16, 256, 1024]),
        box_side=dice.choice([1, 2, 4, 8, 16, 28]),
        bins=dice.choice([1, 2, 3, 5, 7]),
        sampling_ratio=dice.choice([1, 2, 4]),
        dtype=torch.bfloat16 if narrow else torch.float32,
    )


def fit(terms: Sequence[Terms], cycles: Sequence[float]) -> tuple[dict[str, float], float]:
    """Constants, none negative, of least squared relative error; and the median of that error."""
    names = list(terms[0])
    shares = np.array([[row[name] for name in names] for row in terms]) / np.c_[cycles]
    constants = np.zeros(len(names))
    free = np.ones(len(names), bool)
    while True:
        constants[free] = np.linalg.lstsq(shares[:, free], np.ones(len(cycles)))[0]
        if constants.min() >= 0:
            break
        free[constants.argmin()] = False
        constants[~free] = 0
    error = float(np.median(abs(shares @ constants - 1)))
    return dict(zip(names, constants.tolist(), strict=True)), error


def _thresholds() -> Iterator[tuple[str, str, Routes, dict[float, Case]]]:
    """Each constant, the route that it picks, the other routes to force, and its cases by value."""
    wide = Case(channels=512, map_side=48, rois=512, channels_last=True)
    by_bytes = {4.0 * count: replace(wide, channels=count) for count in (128, 256, 512, 1024)}
    yield "kStagedPixelBytes", "in_place", PLANNED, by_bytes

    rois_per_read = (wide.map_side / (wide.box_side + 2)) ** 2
    by_reads = {float(n): replace(wide, rois=round(n * rois_per_read)) for n in (1, 2, 5, 10, 20)}
    yield "kStagedReadsPerPixel", "in_place", PLANNED, by_reads

    vectors = {"direct": False, "in_place": False}
    for name, kind in (("Align", _ALIGN), ("Pool", _POOL)):
        large = replace(kind, map_side=512, rois=16, box_side=280, sampling_ratio=-1)
        by_lanes = {LANES / count: replace(large, channels=count) for count in (16, 8, 4, 2, 1)}
        yield f"kPlanar{name}LanesPerChannel", "planar", vectors, by_lanes

    pair = replace(_POOL, channels=2, map_side=512, rois=64)
    by_rows = {float(n): replace(pair, box_side=n * 2 * pair.bins) for n in (1, 2, 4, 8)}
    yield "kPlanarPoolRowsPerChannel", "planar", vectors, by_rows

    # One box, widened to whole tiles, touches about (side + LANES) * side pixels.
    lone = replace(_ALIGN_BACKWARD, rois=1, sampling_ratio=-1)
    by_untouched = {
        lone.map_side**2 / ((side + LANES) * side) - 1: replace(lone, box_side=side)
        for side in (80, 56, 40, 28, 20)
    }
    yield "kSparseUntouchedPerTouched", "sparse_band", {"direct": False}, by_untouched


def _clock_ghz() -> float | None:
    found = re.search(r"cpu MHz\s*: ([\d.]+)", Path("/proc/cpuinfo").read_text())
    return float(found[1]) / 1e3 if found else None


def main(argv: Sequence[str] | None = None) -> int:
    parser = commands.command_line("benchmarks.routes", __doc__, seconds=0.01)
    parser.add_argument("--cases", type=commands.positive_int, default=200, help="for each fit")
    parser.add_argument("--ghz", type=float, default=_clock_ghz(), help="the CPU's clock rate")
    args = parser.parse_args(argv)
    if args.ghz is None:
        parser.error("--ghz is needed, since this system does not tell its clock rate")
    torch.set_num_threads(1)

    fits = {}
    for name, (kind, routes, terms_of) in FITS.items():
        if not args.only.search(name):
            continue
        dice = random.Random(0)
        cases = [_draw(kind, dice) for _ in range(args.cases)]
        cycles = [case.seconds(routes, args.seconds) * args.ghz * 1e9 for case in cases]
        fits[name], error = fit([terms_of(case) | {"(call)": 1} for case in cases], cycles)
        print(f"\n{name}: cycles at {args.ghz:.2f} GHz, with a median error of {error:.0%}")
        for constant, value in fits[name].items():
            print(f"  {constant} = {commands.figure(value)}")

    ratios: dict[str, dict[float, float]] = {}
    for name, route, others, by_value in _thresholds():
        if not args.only.search(name):
            continue
        print(f"\n{name}: time with {route}, over time without it")
        ratios[name] = {}
        for value, case in by_value.items():
            taken = case.seconds(others | {route: True}, args.seconds)
            ratios[name][value] = taken / case.seconds(others | {route: False}, args.seconds)
            print(f"  at {commands.figure(value)}: {commands.figure(ratios[name][value])}")

    if not fits and not ratios:
        parser.error(f"--only {args.only.pattern} matches no fit and no threshold")
    commands.save(
        args.json, {"environment": commands.environment(), "fits": fits, "ratios": ratios}
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
