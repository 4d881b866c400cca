"""The built library: its threads, its instruction sets, and its refusal of another torch."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import inputs
import pytest
import torch

import torchroi

RECORD = json.loads(torchroi.library_path().with_name("_build.json").read_text())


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
        environment = {**os.environ, "ATEN_CPU_CAPABILITY": capability}
        subprocess.run(command, cwd=Path(__file__).parent, env=environment, check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"torch": "2.0"}, "built for torch 2.0 "),
        ({"torch_cuda": "9.2"}, "for CUDA 9, but this is"),
    ],
)
def test_a_build_for_another_torch_says_how_to_fix_it(tmp_path, change, message):
    package = shutil.copytree(Path(torchroi.__file__).parent, tmp_path / "torchroi")
    (package / "_build.json").write_text(json.dumps(RECORD | change))
    command = [sys.executable, "-c", "import torchroi"]
    error = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert "ImportError" in error
    assert message in error
    assert "pip install --force-reinstall" in error
