"""Compiles the op layer, the only part that depends on torch, and links it with the kernels.

The package's `_compiled` folder holds:

    kernels.o                                  every kernel, and the CUDA runtime
    csrc/                                      the op layer's sources
    build_id                                   a digest of those two and of this file
    torch-<minor>-<build id>/libtorchroi.so    one for each torch that the package was built with

This file runs as a script, before torchroi can be imported. With no arguments, it adds a library
for the running torch to that folder.
"""

import argparse
import contextlib
import importlib
import os
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

COMPILED = Path(__file__).with_name("_compiled")
OLDEST_TORCH = (2, 11)

# No contraction into FMA, so that IoUs and sample positions round alike on every device.
CXX_FLAGS = ["-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-Wall", "-Wextra"]
STRICT = os.environ.get("TORCHROI_STRICT") == "1"


def require_torch(version: str) -> None:
    if tuple(map(int, version.split(".")[:2])) < OLDEST_TORCH:
        raise ImportError(
            f"torchroi needs torch {'.'.join(map(str, OLDEST_TORCH))} or later, but this is torch "
            f"{version}. To upgrade it, run:\n    {sys.executable} -m pip install --upgrade torch"
        )


def library_in(folder: Path, torch_version: str) -> Path:
    return folder / f"torch-{torch_version}-{(COMPILED / 'build_id').read_text()}/libtorchroi.so"


def prebuilt_library(torch_version: str) -> Path:
    """The releases of one minor version share a library. Nightly builds share nothing."""
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\+.*)?", torch_version)
    return library_in(COMPILED, release[1] if release else torch_version)


def find_compiler() -> list[str]:
    """The C++ compiler's command, as cpp_extension chooses it."""
    command = shlex.split(os.environ.get("CXX", "c++"))
    if command and shutil.which(command[0]):
        return command
    install = "xcode-select --install" if sys.platform == "darwin" else "sudo apt-get install g++"
    raise FileNotFoundError(
        f"torchroi needs a C++ compiler, and found no '{shlex.join(command)}'. Set CXX to one, "
        f"or install one:\n    {install}\nor, in a conda environment:\n"
        "    conda install -c conda-forge cxx-compiler"
    )


def put_ninja_on_path() -> None:
    """pip's ninja is not on PATH unless its environment has been activated."""
    with contextlib.suppress(ImportError):
        folder = importlib.import_module("ninja").BIN_DIR
        os.environ["PATH"] = os.pathsep.join([folder, *os.get_exec_path()])


def write_unity_file(sources: Path, folder: Path) -> Path:
    """Parsing torch's headers takes most of the time, so all sources are compiled as one."""
    files = sorted([*sources.glob("core/*.cpp"), *sources.glob("ops/*/*.cpp")])
    files = [file for file in files if file.name != "kernel_registry.cpp"]
    text = "".join(f'#include "{file.relative_to(sources)}"\n' for file in files)
    unity = folder / "op_layer.cpp"
    if not unity.exists() or unity.read_text() != text:
        unity.write_text(text)
    return unity


def build(sources: Path, folder: Path) -> Path:
    """Builds the library in `folder`, reusing what is there, and checks that it loads."""
    from torch.utils import cpp_extension

    folder.mkdir(parents=True, exist_ok=True)
    library = folder / "libtorchroi.so"
    # ninja does not know that the library depends on the kernels.
    library.unlink(missing_ok=True)
    # Older versions of torch wait for ever on the lock file of an interrupted build.
    (folder / "lock").unlink(missing_ok=True)
    # cpp_extension always links libtorch_python. Dropping it lets C++ programs load the library.
    if sys.platform == "darwin":
        link_flags = ["-Wl,-dead_strip_dylibs"]
    else:
        link_flags = ["-Wl,--as-needed", "-pthread", "-ldl", "-lrt"]
    put_ninja_on_path()
    cpp_extension.load(
        library.stem,
        [str(write_unity_file(sources, folder))],
        extra_cflags=[
            "-O2",
            "-DNDEBUG",
            "-DAT_PER_OPERATOR_HEADERS",
            *CXX_FLAGS,
            *["-Werror"] * STRICT,
        ],
        extra_include_paths=[str(sources)],
        extra_ldflags=[shlex.quote(str(COMPILED.absolute() / "kernels.o")), *link_flags],
        build_directory=str(folder.absolute()),
        with_cuda=False,
        is_python_module=False,
        verbose=True,
    )
    return library


def main() -> None:
    import torch

    parser = argparse.ArgumentParser(description="Builds torchroi's library for this torch.")
    parser.add_argument("--output", type=Path, default=prebuilt_library(torch.__version__))
    parser.add_argument("--sources", type=Path, default=COMPILED / "csrc")
    parser.add_argument("--objects", type=Path, help="a folder that keeps objects between builds")
    options = parser.parse_args()

    options.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="building-", dir=options.output.parent) as scratch:
        library = build(options.sources, options.objects or Path(scratch))
        # A rename is atomic, so no process ever loads half a library.
        os.replace(shutil.copy(library, Path(scratch, "finished")), options.output)


if __name__ == "__main__":
    main()
