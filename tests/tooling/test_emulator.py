"""The emulator can fail: it catches small kernels with known mistakes."""

import ctypes
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from emulator import SCHEDULES, emulator_library, sanitizer_environment

FAULTS = ("none", "missing barrier", "divergent barrier", "past output", "past shared")
RIGHT = [*range(32), *range(32)]


def run_faulty_kernel(fault, schedule="forward"):
    library, output = emulator_library(), torch.zeros(64, dtype=torch.int32)
    library.set_schedule(SCHEDULES.index(schedule))
    library.run_faulty_kernel.restype = ctypes.c_char_p
    error = library.run_faulty_kernel(ctypes.c_void_p(output.data_ptr()), FAULTS.index(fault))
    return error, output.tolist()


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_sound_kernel_passes(schedule):
    assert run_faulty_kernel("none", schedule) == (None, RIGHT)


def test_a_missing_barrier_shows_in_reversed_order_only():
    assert run_faulty_kernel("missing barrier", "forward") == (None, RIGHT)
    assert run_faulty_kernel("missing barrier", "reversed") == (None, [*range(32), *[-1] * 32])


def test_a_divergent_barrier_fails_the_launch():
    assert b"diverged" in run_faulty_kernel("divergent barrier")[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "report"),
    [("past output", "heap-buffer-overflow"), ("past shared", "use-after-poison")],
)
def test_the_sanitizer_catches_a_write_out_of_bounds(fault, report):
    code = f"import test_emulator; test_emulator.run_faulty_kernel({fault!r})"
    result = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parent,
        env=sanitizer_environment(),
        capture_output=True,
        text=True,
    )
    assert result.returncode != 0
    assert f"AddressSanitizer: {report}" in result.stderr
