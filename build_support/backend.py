"""setuptools' build backend, made to compile against the torch that the user already has.

pip's isolation hides the target environment, and a library built for any other torch would not
load there.
"""

import importlib.util
import os
import subprocess
import sys

from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def expose_target_environment() -> None:
    """Appends the import path that this interpreter has outside the isolation."""
    isolation = ("PYTHONPATH", "PYTHONNOUSERSITE")
    environment = {name: value for name, value in os.environ.items() if name not in isolation}
    command = [sys.executable, "-c", "import sys; print(*sys.path[1:], sep='\\n')"]
    sys.path += subprocess.check_output(command, env=environment, text=True).splitlines()


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    return [] if importlib.util.find_spec("torch") else ["torch>=2.11,<2.15"]


get_requires_for_build_editable = get_requires_for_build_sdist = get_requires_for_build_wheel
expose_target_environment()
