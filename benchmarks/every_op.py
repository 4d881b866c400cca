"""Call every op on small inputs, forward and backward: the program for compute-sanitizer."""

import argparse
import itertools
from collections.abc import Sequence

import torch

import torchroi
from benchmarks.cases import Contest
from benchmarks.forcing import forced, route_names
from benchmarks.suite import PLANS


def _run(contest: Contest, note: str = "") -> None:
    print(contest.case, note, flush=True)
    contest.ours()
    if contest.device == "cuda":
        torch.cuda.synchronize()  # so that a fault is reported under the case that caused it


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.every_op", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args(argv).device
    library = torchroi.library_path()
    routes = [
        name for name in route_names(library) if name.startswith("cuda_") == (device == "cuda")
    ]
    for plan in PLANS.values():
        small = Contest(plan.small, device)
        _run(small)
        for route, taken in itertools.product(routes, (True, False)):
            with forced(library, route, taken):
                _run(small, f"{'with' if taken else 'without'} {route}")
        for case in (plan.small.scaled(30), *plan.variants):
            _run(Contest(case, device))


if __name__ == "__main__":
    main()
