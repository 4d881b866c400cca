"""Builds the extension. FORCE_CUDA=1 insists on the CUDA kernels, and FORCE_CUDA=0 omits them."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from setuptools import setup
from torch.utils import cpp_extension

TORCH_MINOR = ".".join(torch.__version__.split(".")[:2])
CUDA_ARCHITECTURES = "7.5;8.0;8.6;8.9;9.0;10.0;12.0+PTX"
STRICT = os.environ.get("TORCHROI_STRICT") == "1"


def find_cuda_home() -> str | None:
    """torch guesses from nvcc's path, which is wrong for a wrapper script; nvcc itself knows."""
    guess = cpp_extension.CUDA_HOME
    nvcc = shutil.which("nvcc", path=f"{guess}/bin") if guess else None
    if nvcc is None or Path(f"{guess}/include/cuda_runtime.h").exists():
        return nvcc and guess
    plan = subprocess.run([nvcc, "--dryrun", "any.cu"], capture_output=True, text=True).stderr
    top = re.search(r"^#\$ TOP=(.*)$", plan, re.MULTILINE)
    return os.path.normpath(top[1]) if top else guess


def choose_cuda() -> bool:
    forced = os.environ.get("FORCE_CUDA")
    home = find_cuda_home() if torch.version.cuda and forced != "0" else None
    if forced == "1" and home is None:
        sys.exit(
            f"FORCE_CUDA=1 needs a CUDA build of torch (found {torch.__version__}) and a CUDA "
            "toolkit (put nvcc on PATH or set CUDA_HOME)"
        )
    if home is None:
        return False
    cpp_extension.CUDA_HOME = home
    if not torch.cuda.is_available():
        # Toolkits before 12.8 stop at sm_90.
        known = subprocess.check_output([f"{home}/bin/nvcc", "--list-gpu-code"], text=True)
        default = CUDA_ARCHITECTURES if "sm_120" in known else "7.5;8.0;8.6;8.9;9.0+PTX"
        os.environ.setdefault("TORCH_CUDA_ARCH_LIST", default)
    return True


WITH_CUDA = choose_cuda()


class Build(cpp_extension.BuildExtension):
    """Records beside the library which torch it was built for."""

    def run(self) -> None:
        # ninja decides what is out of date. setuptools would miss a change of torch or of flags.
        self.force = True
        self.build_temp = f"build/objects-torch{torch.__version__}"
        super().run()
        record = {"torch": TORCH_MINOR, "torch_cuda": torch.version.cuda}
        library = Path(self.get_ext_fullpath("torchroi._C"))
        library.with_name("_build.json").write_text(json.dumps(record))


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path("csrc").glob(pattern))


# No contraction into FMA, so that IoUs and sample positions round alike on every device.
cxx = ["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-wrapv", "-fvisibility=hidden"]
nvcc = ["-O3", "--fmad=false", "--expt-relaxed-constexpr", "-Xcompiler=-fvisibility=hidden"]
# at::parallel_for is serial without this. It is not passed to the linker, so the OpenMP runtime
# is the one that torch has loaded.
cxx += ["-fopenmp"]
cxx += ["-DAT_PER_OPERATOR_HEADERS", "-Wall", "-Wextra", "-Wno-psabi"]
cxx += [f"-isystem{path}" for path in cpp_extension.include_paths()]
if STRICT:
    cxx += ["-Werror"]
    nvcc += ["-Werror=all-warnings", "-Xptxas=--warn-on-spills,--warning-as-error"]

extension = (cpp_extension.CUDAExtension if WITH_CUDA else cpp_extension.CppExtension)(
    "torchroi._C",
    files("*.cpp", "cpu/*.cpp") + (files("cuda/*.cpp", "cuda/*.cu") if WITH_CUDA else []),
    depends=files("**/*.h", "**/*.cuh"),
    define_macros=[("TORCHROI_WITH_CUDA", None)] if WITH_CUDA else [],
    extra_compile_args={"cxx": cxx, "nvcc": nvcc},
    py_limited_api=True,
)

setup(
    packages=[
        str(path.parent).replace("/", ".") for path in Path().glob("torchroi/**/__init__.py")
    ],
    package_data={"torchroi": ["py.typed"]},
    include_package_data=False,
    install_requires=[f"torch=={TORCH_MINOR}.*"],
    ext_modules=[extension],
    cmdclass={"build_ext": Build.with_options(no_python_abi_suffix=True)},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
