"""Timers and memory gauges. Those for CPU memory need Linux and glibc."""

import ctypes
import functools
import re
import statistics
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch

from benchmarks.agreement import tensors_in

Call = Callable[[], Any]

MB = 1 << 20
_FEWEST_SAMPLES = 3
_SHORTEST_SAMPLE = 2e-4  # seconds; quicker calls are timed in batches


class Timing(TypedDict):
    """Seconds per call."""

    median: float
    best: float
    samples: int


def summarise(samples: list[float]) -> Timing:
    return Timing(median=statistics.median(samples), best=min(samples), samples=len(samples))


def wait_until_idle() -> None:
    """Outwait thread pools, which spin after their work and would slow the next library down."""
    pause = 0.005
    for _ in range(200):
        used = time.process_time()
        time.sleep(pause)
        if time.process_time() - used < pause / 10:
            return


def _cpu_sampler(call: Call) -> Callable[[], float]:
    wait_until_idle()
    timer, batch = timeit.Timer(call), 1
    while timer.timeit(batch) < _SHORTEST_SAMPLE:
        batch *= 2
    return lambda: timer.timeit(batch) / batch


@functools.cache
def _larger_than_l2() -> torch.Tensor:
    return torch.ones(256 * MB // 4, device="cuda")


def _cuda_sampler(call: Call) -> Callable[[], float]:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def sample() -> float:
        # Reading empties L2 and, unlike writing, leaves no dirty lines for the call to pay for.
        _larger_than_l2().sum()
        start.record()
        call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    sample()
    return sample


def time_call(call: Call, device: str, seconds: float) -> Timing:
    """Warm the call up, then repeat it for about `seconds`."""
    sample = _cuda_sampler(call) if device == "cuda" else _cpu_sampler(call)
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < _FEWEST_SAMPLES or time.perf_counter() < deadline:
        samples.append(sample())
    return summarise(samples)


def bytes_in(value: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(value))


def time_floor(read: int, written: int, device: str, seconds: float) -> Timing:
    """The time to read that many bytes and fill a fresh buffer with that many."""
    source = torch.ones(read // 4, device=device)

    def move() -> None:
        source.sum()
        if device == "cuda":
            torch.ones(written // 4, device=device)
        else:
            # NumPy asks for huge pages, the cheapest way to get fresh memory.
            torch.from_numpy(np.empty(written // 4, np.float32)).fill_(1)

    return time_call(move, device, seconds)


def _status_bytes(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024


def resident_bytes() -> int:
    """Resident memory, less what malloc merely holds on to."""
    ctypes.CDLL(None).malloc_trim(0)
    return _status_bytes("VmRSS")


def peak_extra_bytes(call: Call, device: str) -> int:
    """The most memory that one call holds at a time, beyond its result."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = call()
        peak = torch.cuda.max_memory_allocated()
    else:
        before = resident_bytes()
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        result = call()
        peak = _status_bytes("VmHWM")
    return max(0, peak - before - bytes_in(result))
