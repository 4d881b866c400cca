"""The emulator catches small kernels with known mistakes, and shows what a launch does."""

import ctypes
import os
import subprocess
import sys

import pytest
import torch
from emulator import SCHEDULES, emulator_library, sanitizer_environment

FAULTS = ("none", "missing barrier", "divergent barrier", "past output", "past shared")
RIGHT = [*range(32), *range(32)]


class HostThread(ctypes.Structure):
    _fields_ = (
        ("device", ctypes.c_int),
        ("pending", ctypes.c_int),
        ("last_stream", ctypes.c_void_p),
        ("launches_fail_with", ctypes.c_int),
    )


@pytest.fixture
def host_thread():
    """The emulated CUDA runtime's state for this thread."""
    get = emulator_library().host_thread
    get.restype = ctypes.POINTER(HostThread)
    yield get().contents
    get().contents.launches_fail_with = 0


def run_faulty_kernel(fault, schedule="forward", device=0, stream=None):
    library, output = emulator_library(), torch.zeros(64, dtype=torch.int32)
    library.set_schedule(SCHEDULES.index(schedule))
    library.run_faulty_kernel.restype = ctypes.c_char_p
    error = library.run_faulty_kernel(
        ctypes.c_void_p(output.data_ptr()), FAULTS.index(fault), device, ctypes.c_void_p(stream)
    )
    return error, output.tolist()


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_sound_kernel_passes(schedule):
    assert run_faulty_kernel("none", schedule) == (None, RIGHT)


def test_a_missing_barrier_shows_in_reversed_order_only():
    assert run_faulty_kernel("missing barrier", "forward") == (None, RIGHT)
    assert run_faulty_kernel("missing barrier", "reversed") == (None, [*range(32), *[-1] * 32])


def test_a_divergent_barrier_fails_the_launch():
    assert b"diverged" in run_faulty_kernel("divergent barrier")[0]


def test_work_goes_to_torchs_device_and_stream(host_thread):
    run_faulty_kernel("none", device=3, stream=1000)
    assert (host_thread.device, host_thread.last_stream) == (3, 1000)
    emulator_library().fill_with_zeros(ctypes.create_string_buffer(4), 4, 1, ctypes.c_void_p(2000))
    assert (host_thread.device, host_thread.last_stream) == (1, 2000)


def test_a_failed_launch_leaves_no_error_pending(host_thread):
    assert run_faulty_kernel("divergent barrier")[0]
    assert host_thread.pending == 0
    assert run_faulty_kernel("none") == (None, RIGHT)


OLD_DRIVER = b"built with CUDA 13.0, but the driver supports up to CUDA 12.6. Update the driver"
NO_CODE = b"no code for compute capability 7.0. Install it from source with TORCH_CUDA_ARCH_LIST"


@pytest.mark.parametrize(
    ("status", "advice"), [(35, OLD_DRIVER), (36, OLD_DRIVER), (222, OLD_DRIVER), (209, NO_CODE)]
)
def test_a_build_that_does_not_fit_the_machine_says_what_to_do(host_thread, status, advice):
    host_thread.launches_fail_with = status
    assert advice in run_faulty_kernel("none")[0]
    assert host_thread.pending == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "report"),
    [("past output", "heap-buffer-overflow"), ("past shared", "use-after-poison")],
)
def test_the_sanitizer_catches_a_write_out_of_bounds(fault, report):
    code = f"from {__name__} import run_faulty_kernel; run_faulty_kernel({fault!r})"
    result = subprocess.run(
        [sys.executable, "-c", code],
        env={**sanitizer_environment(), "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode != 0
    assert f"AddressSanitizer: {report}" in result.stderr
