"""setuptools' build backend, which also asks for pip's CUDA toolkit when no other fits."""

from setuptools.build_meta import *  # noqa: F403

from . import cuda


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    return cuda.missing_requirements()


get_requires_for_build_editable = get_requires_for_build_wheel
