"""Chooses whether to build the CUDA kernels, with which nvcc, and for which GPUs."""

import contextlib
import ctypes
import importlib.metadata
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from . import op_layer, visible_torch

OLDEST_ARCHITECTURE = 70
# What torch's builds use on each platform. 72, 87 and 110 are the Jetsons.
TORCH_ARCHITECTURES = {
    "x86_64": (70, 75, 80, 86, 90, 100, 120),
    "aarch64": (72, 80, 87, 90, 100, 110, 120),
}


def wanted() -> bool:
    """Even beside a CPU-only torch: an installer may cache the wheel and reuse it with another."""
    choice = os.environ.get("FORCE_CUDA")
    return choice == "1" or (choice != "0" and sys.platform == "linux")


def torch_cuda_version() -> str | None:
    torch = visible_torch()
    return torch.version.cuda if torch else None


def driver_major() -> int | None:
    """The newest CUDA that this machine's driver runs, if it has a driver."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000 or None


def fitting_majors() -> list[str]:
    if version := torch_cuda_version():
        return version.split(".")[:1]
    return ["12"] if driver_major() == 12 else ["12", "13"]


def pip_requirements() -> list[str]:
    """pip's toolkits before CUDA 13 have no nvcc."""
    toolkit = f"cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]=={torch_cuda_version() or 13}.*"
    return [] if fitting_majors() == ["12"] else [toolkit]


def candidates() -> list[str]:
    """Every nvcc in sight, the user's choice first and pip's last."""
    folders = [*os.get_exec_path(), f"{sys.prefix}/bin"]
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        folders.insert(0, f"{home}/bin")
    else:
        folders.append("/usr/local/cuda/bin")
    for package in importlib.metadata.distributions(name="nvidia-cuda-nvcc"):
        files = [file for file in package.files or [] if file.name == "nvcc"]
        folders += [os.path.dirname(file.locate()) for file in files]
    found = [shutil.which("nvcc", path=folder) for folder in folders]
    return list(dict.fromkeys(os.path.abspath(nvcc) for nvcc in found if nvcc))


def run(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def base_flags() -> list[str]:
    """conda names the host compiler in NVCC_PREPEND_FLAGS, and nvcc objects to a second one."""
    if "CXX" not in os.environ or "-ccbin" in os.environ.get("NVCC_PREPEND_FLAGS", ""):
        return ["-std=c++20"]
    # CXX may start with a launcher and end with flags.
    programs = [word for word in op_layer.find_compiler() if not word.startswith("-")]
    return ["-std=c++20", f"-ccbin={programs[-1]}"]


def objection(nvcc: str) -> str | None:
    """Why this nvcc does not fit, or None if it does."""
    majors = fitting_majors()
    release = re.search(r"release (\d+)\.", run(nvcc, "--version").stdout)
    if not release or release[1] not in majors:
        return f"it is not for CUDA {' or '.join(majors)}"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "empty.cu").touch()
        trial = run(nvcc, *base_flags(), "-c", f"{folder}/empty.cu", "-o", f"{folder}/empty.o")
    return f"it cannot compile an empty file:\n{trial.stdout}" if trial.returncode else None


def find_nvcc() -> str:
    passed_over = ""
    for nvcc in candidates():
        reason = objection(nvcc)
        if reason is None:
            return nvcc
        passed_over += f"Passed over {nvcc}: {reason}\n"
    if requirements := pip_requirements():
        command = shlex.join([sys.executable, "-m", "pip", "install", *requirements])
    else:
        command = "conda install -c conda-forge cuda-nvcc=12"
    raise FileNotFoundError(
        f"torchroi found no nvcc that fits.\n{passed_over}To install one, run:\n    {command}\n"
        "Or set CUDA_HOME to a toolkit, or FORCE_CUDA=0 to leave out the CUDA kernels."
    )


def missing_requirements() -> list[str]:
    fits = (objection(nvcc) is None for nvcc in candidates())
    return pip_requirements() if wanted() and not any(fits) else []


def architectures(nvcc: str) -> list[str]:
    """The GPUs to build for, as in "86". "120+PTX" also serves GPUs newer than that one."""
    if listed := os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split():
        if not all(re.fullmatch(r"\d+\.\d[af]?(\+PTX)?", item) for item in listed):
            sys.exit(f"TORCH_CUDA_ARCH_LIST must look like '8.6;9.0+PTX', but it has {listed}")
        return [item.replace(".", "") for item in listed]
    torch = visible_torch()
    # torch.cuda.get_arch_list() is empty on a machine without a GPU.
    torch_flags = torch._C._cuda_getArchFlags() if torch and torch.version.cuda else None
    used = map(int, re.findall(r"\d+", torch_flags)) if torch_flags else None
    known = map(int, re.findall(r"sm_(\d+)", run(nvcc, "--list-gpu-code").stdout))
    numbers = set(used or TORCH_ARCHITECTURES[platform.machine()]) & set(known)
    *older, newest = sorted(number for number in numbers if number >= OLDEST_ARCHITECTURE)
    return [*map(str, older), f"{newest}+PTX"]


def compile_flags(nvcc: str) -> list[str]:
    # No contraction into FMA, as on the CPU.
    flags = [*base_flags(), "-O3", "--fmad=false", "--expt-relaxed-constexpr"]
    flags += ["-Xcompiler=-fPIC,-fvisibility=hidden"]
    if op_layer.STRICT:
        flags += ["-Werror=all-warnings", "-Xptxas=--warn-on-spills,--warning-as-error"]
    for architecture in architectures(nvcc):
        number = architecture.removesuffix("+PTX")
        flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
        if number != architecture:
            flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    return flags


def link_flags(nvcc: str) -> list[str]:
    """Toolkits from NVIDIA, conda and pip differ in layout, so nvcc is asked about its own."""
    plan = run(nvcc, *base_flags(), "--dryrun", "any.cu").stdout
    settings = dict(re.findall(r"^#\$ (\w+)=(.*)$", plan, re.MULTILINE))
    # pip's nvcc names lib64, but its runtime is in lib.
    folders = [*shlex.split(settings.get("LIBRARIES", "")), f"-L{settings['_HERE_']}/../lib"]
    return [*folders, "-lcudart_static"]
