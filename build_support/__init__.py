"""What setup.py needs to compile the kernels. It runs with or without torch installed."""

import importlib.util
import runpy
from types import ModuleType, SimpleNamespace

# Importing it from the package would import torch and the very library that is being built.
op_layer = SimpleNamespace(**runpy.run_path(f"{__path__[0]}/../torchroi/_op_layer.py"))


def visible_torch() -> ModuleType | None:
    """The user's torch, unless there is none or the installer's isolation hides it."""
    return importlib.import_module("torch") if importlib.util.find_spec("torch") else None
