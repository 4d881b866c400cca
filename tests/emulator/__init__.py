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
EMULATOR_SOURCES = ("csrc/cuda/**/*.cu", "tests/emulator/*.cpp")
CPU_SOURCES = ("csrc/cpu/**/*.cpp",)
VECTOR_BYTES = {"AVX512": 64, "AVX2": 32}
FLAGS = (
    "-std=c++20 -fPIC -fvisibility=hidden -ffp-contract=off -fcf-protection=none "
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


def _build(name, patterns, flags=""):
    """Builds and loads kernels. They include no torch header, so one build serves every torch."""
    folder = ROOT / "build" / f"{name}{'-sanitized' * SANITIZED}"
    folder.mkdir(parents=True, exist_ok=True)
    sources = ["csrc/core/kernel_registry.cpp"]
    sources += sorted(str(path.relative_to(ROOT)) for glob in patterns for path in ROOT.glob(glob))
    compiler = os.environ.get("CXX", "g++")
    flags += f" {FLAGS} {SANITIZER_FLAGS if SANITIZED else '-O2'}"
    # Paths are relative so that a compiler cache can serve several checkouts.
    flags += " -I../../tests/emulator/include -I../../csrc"
    lines = [
        "rule compile",
        f"  command = {compiler} {flags} -MMD -MF $out.d -x c++ -c $in -o $out",
        "  depfile = $out.d",
        "rule link",
        f"  command = {compiler} {flags} -shared $in -o $out",
        *(f"build {source}.o: compile ../../{source}" for source in sources),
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
    width = VECTOR_BYTES.get(torch.backends.cpu.get_cpu_capability(), 16)
    return _build(f"cpu{width}", CPU_SOURCES, f"-DTORCHROI_VECTOR_BYTES={width}")


_stand_ins = []


def active_library():
    """The library whose kernels now run for CPU tensors, and so the one to force routes in."""
    return _stand_ins[-1] if _stand_ins else ctypes.CDLL(torchroi.library_path())


def _use_latest_stand_in():
    """A stand-in also gets fresh tensors full of NaN-like junk, so that an unwritten one shows."""
    product = ctypes.CDLL(torchroi.library_path())
    kernels = None
    if _stand_ins:
        _stand_ins[-1].torchroi_kernels.restype = ctypes.c_void_p
        kernels = _stand_ins[-1].torchroi_kernels()
    product.torchroi_set_cpu_kernels(ctypes.c_void_p(kernels))
    junk_fill = ctypes.c_bool.in_dll(product, "FLAGS_caffe2_cpu_allocator_do_junk_fill")
    junk_fill.value = bool(_stand_ins)


@contextlib.contextmanager
def _on_the_cpu(library):
    _stand_ins.append(library)
    try:
        _use_latest_stand_in()
        yield
    finally:
        _stand_ins.pop()
        _use_latest_stand_in()


def emulated_cuda(schedule="shuffled"):
    """A context in which ops on CPU tensors run the CUDA kernels."""
    emulator_library().set_schedule(SCHEDULES.index(schedule))
    return _on_the_cpu(emulator_library())


def sanitized_cpu():
    """A context in which the CPU kernels are sanitized too, if the process is."""
    return _on_the_cpu(_cpu_library()) if SANITIZED else contextlib.nullcontext()
