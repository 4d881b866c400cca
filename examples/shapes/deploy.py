"""Compiles the detector into a package that runs with or without Python."""

from pathlib import Path

import torch
from torch.export import Dim

from .data import IMAGE_SIZE
from .model import MaskRCNN

MIN_SIDE, MAX_SIDE = 32, 4096


def save_package(model: MaskRCNN, path: Path) -> None:
    """The package takes one contiguous image ``[1, 3, H, W]``, with sides in the range above."""
    image = torch.zeros(1, 3, IMAGE_SIZE, IMAGE_SIZE, dtype=torch.uint8)
    side = Dim.DYNAMIC(min=MIN_SIDE, max=MAX_SIDE)
    with torch.no_grad():
        program = torch.export.export(model, (image,), dynamic_shapes=({2: side, 3: side},))
        torch._inductor.aoti_compile_and_package(program, package_path=str(path))
