"""The example's saved model, in a fresh Python process and in a C++ program."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchroi
from examples.shapes.data import random_scene
from examples.shapes.model import MaskRCNN

pytestmark = pytest.mark.slow

CPP_EXAMPLE = Path(__file__).parents[2] / "examples" / "cpp"
LOAD_AND_DETECT = """
import torch, torchroi
with torch.no_grad():
    torch.save(torch.jit.load("model.pt")(torch.load("image.pt")[None])[0], "found.pt")
"""


def run(*command, status=0, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result


@pytest.fixture
def expected(tmp_path):
    """Saves an untrained model and an image, and returns what the unscripted model detects."""
    torch.manual_seed(0)
    image = random_scene(torch.Generator().manual_seed(0)).image[:, :96].contiguous()
    model = MaskRCNN()
    # Spread the scores and straddle the mask threshold, which untrained weights do not.
    torch.nn.init.normal_(model.box_head.classifier.weight)
    torch.nn.init.zeros_(model.mask_head.predictor.bias)
    with torch.no_grad():
        for _ in range(20):  # settles the normalisation statistics
            model(image[None])
        (found,) = model.eval()(image[None])
    assert len(found["scores"]) > 1
    assert found["masks"].any()

    torch.jit.script(model).save(str(tmp_path / "model.pt"))
    torch.save(image, tmp_path / "image.pt")
    pixels = bytes(image.permute(1, 2, 0).flatten().tolist())
    (tmp_path / "image.ppm").write_bytes(b"P6\n128 96\n255\n" + pixels)
    return found


def test_a_fresh_python_process_detects_the_same(tmp_path, expected):
    package_root = Path(torchroi.__file__).parents[1]
    script = f"import sys; sys.path.insert(0, {str(package_root)!r})" + LOAD_AND_DETECT
    run(sys.executable, "-c", script, cwd=tmp_path)
    torch.testing.assert_close(torch.load(tmp_path / "found.pt"), expected, rtol=1e-4, atol=1e-4)


def test_a_cpp_program_without_python_detects_the_same(tmp_path, expected):
    paths = f"-DTORCH_ROOT={torch.__path__[0]}", f"-DTORCHROI_LIBRARY={torchroi.library_path()}"
    run("cmake", "-S", CPP_EXAMPLE, "-B", tmp_path / "build", *paths)
    run("cmake", "--build", tmp_path / "build")
    detect = tmp_path / "build" / "detect"
    libraries = [line.split()[0] for line in run("ldd", detect).stdout.splitlines()]
    assert not [name for name in libraries if "python" in Path(name).name]

    _, *lines = run(detect, "model.pt", "image.ppm", cwd=tmp_path).stdout.splitlines()
    printed = torch.tensor([[float(word) for word in line.split()] for line in lines])
    columns = [expected[key] for key in ("labels", "scores", "boxes")]
    table = torch.column_stack([*columns, expected["masks"].sum((1, 2))])
    torch.testing.assert_close(printed, table, rtol=1e-4, atol=1e-4)

    (tmp_path / "cut.ppm").write_bytes((tmp_path / "image.ppm").read_bytes()[:-1])
    for image, message in [("image.pt", "binary PPM"), ("cut.ppm", "ends before")]:
        assert message in run(detect, "model.pt", image, status=1, cwd=tmp_path).stderr
