"""Choosing a CUDA toolkit at install time, and building a library at the first import.

`scripts/check-installs` does both for real. Here nvcc is a script, and the op layer one function.
"""

import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from build_support import backend, cuda
from torchroi import _op_layer

TOOLKIT = "cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A Linux machine with no nvcc and no driver, whose torch is hidden."""
    for name in ("FORCE_CUDA", "TORCH_CUDA_ARCH_LIST", "CXX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(cuda, "sys", SimpleNamespace(**vars(sys) | {"platform": "linux"}))
    monkeypatch.setattr(cuda.sys, "prefix", str(tmp_path))
    monkeypatch.setattr(cuda.importlib.metadata, "distributions", lambda name: [])
    monkeypatch.setattr(cuda, "driver_major", lambda: None)
    monkeypatch.setattr(cuda, "visible_torch", lambda: None)

    def add_nvcc(release, compiles=True):
        nvcc = tmp_path / f"{release}-{compiles}" / "nvcc"
        nvcc.parent.mkdir()
        nvcc.write_text(
            '#!/bin/sh\ncase "$1" in\n'
            f"--version) echo 'release {release}, V{release}.0' ;;\n"
            "--list-gpu-code) echo sm_50 sm_75 sm_80 sm_86 sm_87 sm_90 sm_100 sm_110 sm_120 ;;\n"
            f"*) echo unsupported GNU version; exit {int(not compiles)} ;;\nesac\n"
        )
        nvcc.chmod(0o755)
        monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{nvcc.parent}")
        return str(nvcc)

    def add_torch(version, flags=""):
        visible = SimpleNamespace(
            version=SimpleNamespace(cuda=version),
            _C=SimpleNamespace(_cuda_getArchFlags=lambda: flags),
        )
        monkeypatch.setattr(cuda, "visible_torch", lambda: visible)

    return SimpleNamespace(add_nvcc=add_nvcc, add_torch=add_torch)


def test_an_nvcc_that_does_not_fit_is_passed_over(machine):
    machine.add_torch("13.2")
    machine.add_nvcc("12.8")
    machine.add_nvcc("13.1", compiles=False)
    assert backend.get_requires_for_build_wheel() == [f"{TOOLKIT}==13.2.*"]
    message = r"(?s)not for CUDA 13.*unsupported GNU version.*pip install 'cuda-toolkit.*13\.2\."
    with pytest.raises(FileNotFoundError, match=message):
        cuda.find_nvcc()
    fitting = machine.add_nvcc("13.0")
    assert cuda.find_nvcc() == fitting
    assert backend.get_requires_for_build_wheel() == []


def test_cuda_is_built_whatever_the_torch_unless_declined(machine, monkeypatch):
    assert backend.get_requires_for_build_wheel() == [f"{TOOLKIT}==13.*"]
    machine.add_torch(None)
    machine.add_nvcc("11.8")
    assert backend.get_requires_for_build_editable() == [f"{TOOLKIT}==13.*"]
    monkeypatch.setenv("FORCE_CUDA", "0")
    assert backend.get_requires_for_build_wheel() == []


def test_a_driver_for_cuda_12_is_not_given_cuda_13(machine, monkeypatch):
    monkeypatch.setattr(cuda, "driver_major", lambda: 12)
    machine.add_nvcc("13.0")
    assert backend.get_requires_for_build_wheel() == []
    with pytest.raises(FileNotFoundError, match=r"conda install .* cuda-nvcc=12"):
        cuda.find_nvcc()
    fitting = machine.add_nvcc("12.6")
    assert cuda.find_nvcc() == fitting


@pytest.mark.parametrize(
    ("processor", "torch_flags", "listed", "expected"),
    [
        ("x86_64", None, "", "75 80 86 90 100 120+PTX"),
        ("aarch64", None, "", "80 87 90 100 110 120+PTX"),
        ("aarch64", "sm_87", "", "87+PTX"),
        ("x86_64", "sm_50 sm_80 sm_90a compute_90 sm_130", "", "80 90+PTX"),
        ("x86_64", "sm_80", "7.5+PTX;8.6 9.0a", "75+PTX 86 90a"),
    ],
)
def test_architectures(machine, monkeypatch, processor, torch_flags, listed, expected):
    monkeypatch.setattr(platform, "machine", lambda: processor)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    if torch_flags:
        machine.add_torch("13.0", torch_flags)
    assert cuda.architectures(machine.add_nvcc("13.0")) == expected.split()


def test_releases_of_one_minor_share_a_library_and_nightlies_do_not():
    library = _op_layer.prebuilt_library
    assert library("2.16.0+cu132") == library("2.16.1+cpu") == library("2.16.0")
    others = ["2.16.0", "2.15.0", "2.16.0.dev20270101+cpu", "2.16.0.dev20270102+cpu", "2.16.0a0"]
    assert len(set(map(library, others))) == len(others)


class Installation:
    """The package's loader around a tiny op layer and kernel, with no library prebuilt."""

    def __init__(self, folder):
        self.site, self.cache = folder / "site packages", folder / "user cache"
        package = self.site / "torchroi"
        self.source = package / "_compiled/csrc/core/layer.cpp"
        self.source.parent.mkdir(parents=True)
        self.source.write_text(
            'int kernel();\nextern "C" [[gnu::visibility("default")]] int op() { return kernel(); }'
        )
        for name in ("_library.py", "_op_layer.py"):
            shutil.copy(Path(_op_layer.__file__).with_name(name), package)
        (package / "__init__.py").write_text("from ._library import library_path")
        (package / "_compiled/build_id").write_text("0123")
        command = [*_op_layer.find_compiler(), "-fPIC", "-xc++", "-c", "-", "-o", "kernels.o"]
        kernel = b"int kernel() { return 42; }"
        subprocess.run(command, input=kernel, cwd=package / "_compiled", check=True)

    def start(self, before="", **variables):
        code = f"{before}import ctypes, torchroi; print(ctypes.CDLL(torchroi.library_path()).op())"
        return subprocess.Popen(
            [sys.executable, "-c", code],
            cwd=self.site,
            env=os.environ | {"XDG_CACHE_HOME": str(self.cache)} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def files(self):
        return {path for path in self.site.rglob("*") if "__pycache__" not in path.parts}


@pytest.fixture
def installation(tmp_path):
    return Installation(tmp_path)


@pytest.mark.slow
def test_after_an_interrupted_build_several_processes_share_one_new_build(installation, tmp_path):
    installed = installation.files()
    stuck, stuck_pid = tmp_path / "c++", tmp_path / "c++.pid"
    stuck.write_text(
        '#!/bin/sh\ncase "$*" in *op_layer*) echo $$ >"$0.pid"; exec sleep 600 ;; esac\n'
        'exec c++ "$@"\n'
    )
    stuck.chmod(0o755)
    stuck_pid.touch()
    with installation.start(CXX=str(stuck)) as first:
        while not stuck_pid.read_text():
            assert first.poll() is None, first.stderr.read()
            time.sleep(0.1)
        os.killpg(first.pid, signal.SIGKILL)
        os.kill(int(stuck_pid.read_text()), signal.SIGKILL)  # ninja gave it a group of its own.
    assert list(installation.cache.rglob("building-*"))

    processes = [installation.start() for _ in range(3)]
    outputs, messages = zip(*(process.communicate() for process in processes), strict=True)
    assert outputs == ("42\n",) * 3, messages
    [line] = "".join(messages).splitlines()
    assert line.startswith(f"torchroi: compiling for torch {torch.__version__}")
    assert not list(installation.cache.rglob("building-*"))
    assert installation.files() == installed
    assert installation.start(CXX="absent").communicate() == ("42\n", "")


@pytest.mark.slow
def test_a_failed_build_shows_the_compilers_words_and_leaves_no_library(installation):
    installation.source.write_text("#error this torch is different")
    _, message = installation.start().communicate()
    assert "ImportError: torchroi did not compile for torch" in message
    assert "this torch is different" in message
    assert not list(installation.cache.rglob("*.so"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        ({"CXX": "absent"}, ["found no 'absent'", "conda install -c conda-forge cxx-compiler"]),
        ({"XDG_CACHE_HOME": os.devnull}, ["cannot build one in /dev/null/", "XDG_CACHE_HOME"]),
        (
            {"before": "import torch; torch.__version__ = '2.9.1+cpu'; "},
            ["needs torch 2.11 or later, but this is torch 2.9.1+cpu", "install --upgrade torch"],
        ),
    ],
)
def test_an_import_that_cannot_build_says_what_to_do(installation, options, phrases):
    _, message = installation.start(**options).communicate()
    error = message.partition("\nImportError: ")[2]
    assert all(phrase in error for phrase in phrases), message
