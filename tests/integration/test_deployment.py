"""A short run of the example, its package in Python and in C++, and the way on from a script."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from op_modules import run_in_fresh_process

import torchroi
from examples.shapes.data import random_scene
from examples.shapes.model import MaskRCNN

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "stored"
TORCH_ROOT = Path(torch.__path__[0])


def run(*command, status=0, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    """The folder that the example fills. Training and compiling run once for all test workers."""
    pytest.importorskip("pycocotools")
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "example"
    with FileLock(f"{folder}.lock"):
        if not (folder / "model.pt2").exists():
            from examples.shapes.__main__ import main

            main(["--short", "--output", str(folder)])
    return folder


@pytest.fixture(scope="module")
def cases(output):
    """Images of several sizes, each with what the Python model detects in it."""
    model = MaskRCNN().eval()
    model.load_state_dict(torch.load(output / "weights.pt"))
    image = random_scene(torch.Generator().manual_seed(0)).image
    images = [image, image[:, :93].contiguous(), torch.full((3, 32, 45), 30, dtype=torch.uint8)]
    with torch.no_grad():
        cases = [(image, model(image[None])[0]) for image in images]
    assert all(found["masks"].any() for _, found in cases[:2])
    return cases


def assert_same_detections(found, expected):
    for key in ("labels", "scores", "boxes"):
        torch.testing.assert_close(found[key], expected[key], rtol=1e-4, atol=1e-4)


def test_a_short_run_learns_and_saves_its_results(output):
    from matplotlib.image import imread

    assert json.loads((output / "metrics.json").read_text())["AP50"] > 0.2  # 0 untrained
    assert imread(output / "predictions.png").std() > 0
    assert imread(output / "sample.ppm").shape == (128, 128, 3)


def test_a_fresh_python_process_detects_the_same(output, cases, tmp_path):
    torch.save([image for image, _ in cases], tmp_path / "images.pt")
    code = """
model = torch._inductor.aoti_load_package(sys.argv[1])
torch.save([model(image[None])[0] for image in torch.load(sys.argv[2])], sys.argv[3])
"""
    run_in_fresh_process(code, output / "model.pt2", tmp_path / "images.pt", tmp_path / "found.pt")
    for found, (_, expected) in zip(torch.load(tmp_path / "found.pt"), cases, strict=True):
        assert_same_detections(found, expected)
        # Compiled code rounds differently, which can move a pixel across the threshold.
        assert (found["masks"] != expected["masks"]).sum() <= 2


def write_ppm(path, image):
    header = f"P6\n{image.size(2)} {image.size(1)}\n255\n".encode()
    path.write_bytes(header + bytes(image.permute(1, 2, 0).flatten().tolist()))
    return path


def test_a_cpp_program_without_python_detects_the_same(output, cases, tmp_path):
    paths = f"-DTORCH_ROOT={TORCH_ROOT}", f"-DTORCHROI_LIBRARY={torchroi.library_path()}"
    run("cmake", "-S", ROOT / "examples" / "cpp", "-B", tmp_path / "build", *paths)
    run("cmake", "--build", tmp_path / "build")
    detect = tmp_path / "build" / "detect", output / "model.pt2"

    image, expected = cases[1]
    ppm = write_ppm(tmp_path / "image.ppm", image)
    result = run(*detect, ppm, env=os.environ | {"LD_DEBUG": "files"})
    loaded = [Path(path).name for path in re.findall(r"calling init: (\S+)", result.stderr)]
    assert "libtorch_cpu.so" in loaded
    assert [name for name in loaded if "python" in name] == []

    _, *lines = result.stdout.splitlines()
    table = torch.tensor([[float(word) for word in line.split()] for line in lines])
    printed = {"labels": table[:, 0].long(), "scores": table[:, 1], "boxes": table[:, 2:6]}
    assert_same_detections(printed, expected)
    assert (table[:, 6] - expected["masks"].sum((1, 2))).abs().sum() <= 2

    (tmp_path / "cut.ppm").write_bytes(ppm.read_bytes()[:-1])
    for path, message in [
        (output / "metrics.json", "binary PPM"),
        (tmp_path / "cut.ppm", "ends before"),
        (write_ppm(tmp_path / "small.ppm", image[:, :8]), "too small"),
    ]:
        assert message in run(*detect, path, status=1).stderr


def stored_mask_head():
    return torchroi.MaskHead(2, 3, [1 / 4, 1 / 8], width=2, depth=1, pool_size=2)


def test_libtorch_still_runs_a_saved_script(tmp_path):
    libraries = TORCH_ROOT / "lib"
    run(
        *(os.environ.get("CXX", "c++"), "-std=c++20", f"-isystem{TORCH_ROOT / 'include'}"),
        *(Path(__file__).with_name("saved_script.cpp"), "-o", tmp_path / "program"),
        *(f"-L{libraries}", f"-Wl,-rpath,{libraries},--disable-new-dtags,--no-as-needed"),
        *(torchroi.library_path(), "-ltorch_cpu", "-lc10"),
    )
    printed = run(tmp_path / "program", STORED / "mask-head-0.1.0.pt").stdout.split()

    head = stored_mask_head()
    head.load_state_dict(torch.load(STORED / "heads-0.1.0.case")[2]["mask"])
    features = [torch.linspace(0, 1, 2 * side**2).view(1, 2, side, side) for side in (8, 4)]
    expected = head(features, [torch.tensor([[2.0, 3, 20, 30]])])
    torch.testing.assert_close(torch.tensor(list(map(float, printed))), expected.flatten())


@pytest.mark.torchscript
def test_a_saved_scripts_weights_can_be_exported():
    arguments, expected, _ = torch.load(STORED / "heads-0.1.0.case")
    head = stored_mask_head()
    head.load_state_dict(torch.jit.load(STORED / "mask-head-0.1.0.pt").state_dict())
    program = torch.export.export(head, tuple(arguments))
    torch.testing.assert_close(program.module()(*arguments), expected["mask"])
