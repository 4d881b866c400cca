"""Loads the compiled ops."""

import json
import sys
from pathlib import Path

import torch

_REBUILD = (
    "In torchroi's source folder, run:\n"
    f"    {sys.executable} -m pip install --force-reinstall --no-deps --no-cache-dir ."
)


def library_path() -> Path:
    """The shared library that registers the ops. It needs libtorch, and not Python."""
    return Path(__file__).with_name("_C.so")


def _describe(minor: str, cuda: str | None) -> str:
    return f"torch {minor} " + (f"for CUDA {cuda.split('.')[0]}" if cuda else "for the CPU")


def _load() -> None:
    record = library_path().with_name("_build.json")
    if not record.exists():
        raise ImportError(
            f"{record.parent} has not been built. Import an installed torchroi from outside its "
            f"source folder, or build it there:\n    {sys.executable} -m pip install -e ."
        )
    build = json.loads(record.read_text())
    built_for = _describe(build["torch"], build["torch_cuda"])
    running = _describe(".".join(torch.__version__.split(".")[:2]), torch.version.cuda)
    if built_for != running:
        raise ImportError(f"torchroi was built for {built_for}, but this is {running}. {_REBUILD}")
    torch.ops.load_library(str(library_path()))


_load()
