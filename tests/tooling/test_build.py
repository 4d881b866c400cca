"""The built library: its threads, its instruction sets, and what it links with."""

import os
import re
import subprocess
import sys

import inputs
import pytest
import torch

import torchroi

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc or an ELF file")


@linux_only
@pytest.mark.slow
def test_kernels_run_on_several_threads():
    """A fresh process has no OpenMP workers until a parallel region really starts one."""
    code = """
import os, numpy, torch, torchroi
torch.set_num_threads(2)
maps = torch.from_numpy(numpy.ones((1, 64, 50, 50), numpy.float32))
rois = torch.from_numpy(numpy.tile(numpy.float32([0, 0, 0, 40, 40]), (200, 1)))
before = len(os.listdir("/proc/self/task"))
torchroi.roi_align(maps, rois, 7)
assert len(os.listdir("/proc/self/task")) > before
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def exact_results(boxes, scores):
    matches = torchroi.match_boxes(boxes[:9], boxes, 0.5, 0.4)
    return torchroi.box_iou(boxes[:99], boxes), torchroi.nms(boxes, scores, 0.6), matches


@pytest.mark.slow
def test_boxes_give_the_same_bits_on_a_narrower_instruction_set(tmp_path):
    arguments = inputs.proposals(3000), inputs.scores(3000)
    torch.save((arguments, exact_results(*arguments)), tmp_path / "case")
    code = """
import sys, torch, test_build
arguments, expected = torch.load(sys.argv[1])
torch.testing.assert_close(test_build.exact_results(*arguments), expected, rtol=0, atol=0)
"""
    command = [sys.executable, "-c", code, tmp_path / "case"]
    narrower = ["default", "avx2"][: 1 + (torch.backends.cpu.get_cpu_capability() == "AVX512")]
    for capability in narrower:
        variables = {"ATEN_CPU_CAPABILITY": capability, "PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.run(command, env=os.environ | variables, check=True)


@linux_only
def test_the_library_needs_neither_python_nor_cuda_nor_an_openmp_runtime():
    dynamic = subprocess.check_output(["readelf", "--dynamic", torchroi.library_path()], text=True)
    needed = set(re.findall(r"NEEDED.*\[(.*?)\.so", dynamic))
    assert "libtorch_cpu" in needed
    assert not [name for name in needed if re.search("python|cuda|omp", name)]
