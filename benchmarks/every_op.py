"""Call every op once on small inputs, forward and backward: the program for compute-sanitizer."""

import argparse
from collections.abc import Sequence

import torch

from benchmarks.cases import Contest
from benchmarks.suite import PLANS


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.every_op", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args(argv).device
    cases = [
        case
        for plan in PLANS.values()
        for case in (plan.small, plan.small.scaled(30), *plan.variants)
    ]
    for case in cases:
        print(case, flush=True)
        Contest(case, device).ours()
        if device == "cuda":
            torch.cuda.synchronize()  # so that a fault is reported under the case that caused it


if __name__ == "__main__":
    main()
