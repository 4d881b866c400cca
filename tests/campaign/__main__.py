"""Seeded random calls of every op, under a memory and time cap.

Valid calls, full of NaN, huge values and odd strides, must match the references. Calls with bad
arguments, made directly on every op in torch.ops.torchroi, must return or raise.
"""

import argparse
import faulthandler
import multiprocessing
import os
import sys
import time
import traceback
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(TESTS))
sys.path.append(str(TESTS.parent))  # The records name their benchmarks.

NOT_STARTED = -1


def run_cases(options, first, current, failures):
    """The worker, which is the only process that loads torch."""
    from campaign.bad_calls import bad_call
    from campaign.draws import Draws
    from campaign.valid_calls import valid_call
    from emulator import SCHEDULES, emulated_cuda, sanitized_cpu

    faulthandler.enable()
    for case in range(first, options.first + options.cases):
        draw = Draws(f"{options.seed}/{case}")
        schedule = draw.choice(SCHEDULES)
        with emulated_cuda(schedule) if options.backend == "emulated" else sanitized_cpu():
            current.value = case
            try:
                (bad_call if case % 2 else valid_call)(draw)
            except Exception:
                failures.value += 1
                print(f"case {case} failed: {draw.description}\n{traceback.format_exc(-1)}")
                sys.stdout.flush()


def resident_megabytes(process):
    """Polled from outside, since a sanitizer reserves more address space than any limit allows."""
    pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") // 2**20


def watch(worker, current, options):
    """Waits for the worker, and returns what went wrong with it, if anything."""
    case, since = NOT_STARTED, time.monotonic()
    while worker.is_alive():
        if current.value != case:
            case, since = current.value, time.monotonic()
        if resident_megabytes(worker) > options.megabytes:
            return f"took more than {options.megabytes} MB"
        if case != NOT_STARTED and time.monotonic() - since > options.seconds:
            return f"took more than {options.seconds} s"
        worker.join(0.05)
    return f"crashed with status {worker.exitcode}" if worker.exitcode else None


def parse_options():
    parser = argparse.ArgumentParser(prog="python tests/campaign", description=__doc__)
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", choices=["cpu", "emulated"], default="cpu")
    parser.add_argument("--first", type=int, default=0, help="the case to start from")
    parser.add_argument("--megabytes", type=int, default=4000, help="cap on resident memory")
    parser.add_argument("--seconds", type=int, default=60, help="cap on each case")
    return parser.parse_args()


def main():
    options = parse_options()
    context = multiprocessing.get_context("fork")
    failures, first = context.RawValue("q", 0), options.first
    while first < options.first + options.cases:
        current = context.RawValue("q", NOT_STARTED)
        worker = context.Process(target=run_cases, args=(options, first, current, failures))
        worker.start()
        fault = watch(worker, current, options)
        worker.kill()
        worker.join()
        if fault is None:
            break
        if current.value == NOT_STARTED:
            sys.exit(f"the worker {fault} before its first case")
        print(f"case {current.value} {fault}", flush=True)
        failures.value += 1
        first = current.value + 1
    print(f"{options.cases} cases, seed {options.seed}, {options.backend}: {failures.value} failed")
    if failures.value:
        sys.exit("to repeat one, add: --first CASE --cases 1")


main()
