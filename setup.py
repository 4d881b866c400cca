"""Fills torchroi/_compiled, which torchroi/_op_layer.py describes. Options: docs/install.md."""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Command, Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel

from build_support import kernels, op_layer, visible_torch


def fill(package: Path, kernels_object: Path) -> None:
    """Puts in the package all that it takes to build a library for any torch."""
    compiled = package / "_compiled"
    shutil.rmtree(compiled / "csrc", ignore_errors=True)
    shutil.copytree("csrc", compiled / "csrc", ignore=shutil.ignore_patterns("cpu", "cuda"))
    shutil.copy(kernels_object, compiled)

    digest = hashlib.sha256()
    for file in [package / "_op_layer.py", kernels_object, *sorted(compiled.glob("csrc/**/*.*"))]:
        digest.update(file.read_bytes())
    build_id = digest.hexdigest()[:16]
    (compiled / "build_id").write_text(build_id)
    for folder in compiled.glob("torch-*"):
        if not folder.name.endswith(build_id):
            shutil.rmtree(folder)


class Build(Command):
    """Compiles the kernels and, if a torch is visible, the library for it."""

    user_options = [("inplace", "i", "build in the source tree")]  # noqa: RUF012
    boolean_options = ["inplace"]  # noqa: RUF012

    def initialize_options(self) -> None:
        self.inplace = False
        self.editable_mode = False
        self.build_lib = None

    def finalize_options(self) -> None:
        self.set_undefined_options("build", ("build_lib", "build_lib"))

    def get_source_files(self) -> list[str]:
        return []  # MANIFEST.in lists them.

    def run(self) -> None:
        package = Path("torchroi")
        if not (self.inplace or self.editable_mode):
            self.run_command("build_py")
            package = Path(str(self.build_lib), package)
        torch = visible_torch()
        try:
            if torch:
                op_layer.require_torch(torch.__version__)
            fill(package, kernels.build())
        except (ImportError, FileNotFoundError) as error:
            sys.exit(str(error))
        if torch:
            script = [sys.executable, "-P", str(package / "_op_layer.py")]
            objects = f"build/op-layer-torch{torch.__version__}"
            subprocess.run([*script, "--sources", "csrc", "--objects", objects], check=True)


class CompiledDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class AnyPythonWheel(bdist_wheel):
    """The library uses no Python API."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(distclass=CompiledDistribution, cmdclass={"build_ext": Build, "bdist_wheel": AnyPythonWheel})
