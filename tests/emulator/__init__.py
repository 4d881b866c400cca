"""Puts other builds of the kernels under torchroi's ops: emulated CUDA, and sanitized CPU code.

In a process started with `sanitizer_environment()`, both are built with the address and
undefined-behaviour sanitizers. `python tests/emulator COMMAND...` starts one.
"""

import contextlib
import ctypes
import functools
import os
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

import torchroi

SCHEDULES = ("forward", "reversed", "shuffled")
SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
EMULATOR_SOURCES = ("emulator.cpp", "cuda_kernels.cpp", "faulty_kernels.cpp")
CPU_SOURCES = {"AVX512": "avx512", "AVX2": "avx2"}
FLAGS = (
    "-std=c++17 -fPIC -fvisibility=hidden -ffp-contract=off -fcf-protection=none "
    "-Wall -Wextra -Werror -Wno-unknown-pragmas -Wno-psabi"
)
SANITIZER_FLAGS = (
    "-O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all "
    "-Wno-maybe-uninitialized"
)


def sanitizer_environment():
    def runtime(name):
        return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()

    # The C++ runtime must be there from the start for the sanitizer to intercept exceptions.
    preload = f"{runtime('libasan.so')} {runtime('libstdc++.so')}"
    options = "detect_leaks=0:allocator_may_return_null=1:detect_stack_use_after_return=0"
    return {**os.environ, "LD_PRELOAD": preload, "ASAN_OPTIONS": options}


def _build(name, sources, flags=""):
    folder = ROOT / "build" / f"{name}{'-sanitized' * SANITIZED}-torch{torch.__version__}"
    folder.mkdir(parents=True, exist_ok=True)
    flags += f" {FLAGS} {SANITIZER_FLAGS if SANITIZED else '-O2'}"
    flags += f" -I'{HERE}/include' -I'{ROOT}/csrc' -isystem '{Path(torch.__file__).parent}/include'"
    escaped = str(HERE).replace(" ", "$ ")
    lines = [
        "rule compile",
        f"  command = g++ {flags} -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "rule link",
        f"  command = g++ {flags} -shared $in -o $out",
        *(f"build {source}.o: compile {escaped}/{source}" for source in sources),
        "build library.so: link " + " ".join(f"{source}.o" for source in sources),
    ]
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    with FileLock(folder / "lock"):
        (folder / "build.ninja").write_text("\n".join(lines) + "\n")
        result = subprocess.run(
            ["ninja"], cwd=folder, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout
        return ctypes.CDLL(folder / "library.so")


@functools.cache
def emulator_library():
    return _build("emulator", EMULATOR_SOURCES)


@functools.cache
def _cpu_library():
    name = CPU_SOURCES.get(torch.backends.cpu.get_cpu_capability(), "baseline")
    return _build(name, ["cpu_kernels.cpp"], f"'-DCPU_KERNELS=\"cpu/{name}.cpp\"'")


@contextlib.contextmanager
def _on_the_cpu(get_backend):
    """Also fills fresh tensors with NaN-like junk, so that an unwritten output shows."""
    get_backend.restype = ctypes.c_void_p
    library = ctypes.CDLL(torchroi.library_path())
    junk_fill = ctypes.c_bool.in_dll(library, "FLAGS_caffe2_cpu_allocator_do_junk_fill")
    library.torchroi_set_cpu_backend(ctypes.c_void_p(get_backend()))
    junk_fill.value = True
    try:
        yield
    finally:
        junk_fill.value = False
        library.torchroi_set_cpu_backend(None)


def emulated_cuda(schedule="shuffled"):
    """A context in which ops on CPU tensors run the CUDA kernels."""
    emulator_library().set_schedule(SCHEDULES.index(schedule))
    return _on_the_cpu(emulator_library().emulated_backend)


def sanitized_cpu():
    """A context in which the CPU kernels are sanitized too, if the process is."""
    return _on_the_cpu(_cpu_library().sanitized_backend) if SANITIZED else contextlib.nullcontext()
