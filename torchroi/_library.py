"""Loads the library that fits the running torch, and first builds it if there is none."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from . import _op_layer


def library_path() -> Path:
    """The shared library that registers the ops, for C++ programs to link or load.

    It holds the CPU and CUDA kernels, can be copied elsewhere, and needs libtorch of the running
    torch's minor version, but not Python.

    Returns:
        The library's absolute path, in the package or in the user's cache.

    Example:
        >>> torchroi.library_path().name
        'libtorchroi.so'
    """
    return _LIBRARY


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "torchroi"


def _build(library: Path) -> None:
    """Runs in a process of its own, which keeps cpp_extension's side effects out of this one."""
    _op_layer.find_compiler()
    print(
        f"torchroi: compiling for torch {torch.__version__}, once, in about a minute: {library}",
        file=sys.stderr,
        flush=True,
    )
    for interrupted in library.parent.glob("building-*"):
        shutil.rmtree(interrupted, ignore_errors=True)
    result = subprocess.run(
        [sys.executable, "-P", _op_layer.__file__, "--output", library],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if result.returncode != 0:
        raise ImportError(
            f"torchroi did not compile for torch {torch.__version__}:\n{result.stdout}"
        )


def _cached_library() -> Path:
    library = _op_layer.library_in(_cache_folder(), torch.__version__)
    if library.exists():
        return library

    from filelock import FileLock

    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_name("lock")):
            if not library.exists():
                _build(library)
    except OSError as error:
        raise ImportError(
            f"torchroi has no library for torch {torch.__version__}, and cannot build one in "
            f"{_cache_folder()} (XDG_CACHE_HOME moves that folder).\n{error}"
        ) from None
    return library


def _load() -> Path:
    _op_layer.require_torch(torch.__version__)
    if not (_op_layer.COMPILED / "build_id").exists():
        raise ImportError(
            f"{Path(__file__).parent} has not been built. Import an installed torchroi from "
            f"outside its source folder, or build it there:\n"
            f"    {sys.executable} -m pip install -e ."
        )
    # Besides being absent, the package's library may not link with a vendor's own build of torch.
    with contextlib.suppress(OSError):
        library = _op_layer.prebuilt_library(torch.__version__)
        torch.ops.load_library(library)
        return library
    library = _cached_library()
    torch.ops.load_library(library)
    return library


_LIBRARY = _load()
