"""The shapes example: its data, its scoring and its losses. test_deployment.py trains it."""

import pytest
import torch

pytest.importorskip("pycocotools")

from examples.shapes.__main__ import main
from examples.shapes.data import Scene, random_scene
from examples.shapes.model import MaskRCNN
from examples.shapes.report import mask_ap


@pytest.fixture(scope="module")
def scenes():
    generator = torch.Generator().manual_seed(0)
    return [random_scene(generator) for _ in range(6)]


def test_masks_are_disjoint_and_boxes_fit_them(scenes):
    for scene in scenes:
        assert scene.masks.sum(0).max() == 1
        for mask, box in zip(scene.masks, scene.boxes, strict=True):
            ys, xs = mask.nonzero().T
            assert box.tolist() == [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda found: found, 1),
        (lambda found: found | {"labels": found["labels"] % 3 + 1}, 0),
        (lambda found: found | {"masks": ~found["masks"]}, 0),
        (lambda found: {key: value[:0] for key, value in found.items()}, 0),
    ],
    ids=["perfect", "wrong classes", "wrong masks", "nothing found"],
)
def test_ap_scores_masks_and_classes(scenes, change, expected):
    truth = [scene._asdict() | {"scores": torch.ones(len(scene.labels))} for scene in scenes]
    scores = mask_ap(scenes, [change(found) for found in truth])
    assert scores == pytest.approx({"AP": expected, "AP50": expected, "AP75": expected})


@pytest.mark.parametrize("pooling", ["align", "pool"])
@pytest.mark.parametrize("others", [0, 1])
def test_a_scene_with_no_objects_trains(scenes, pooling, others):
    image, *objects = scenes[0]
    empty = Scene(image, *(tensor[:0] for tensor in objects))
    model = MaskRCNN(pooling)
    model.loss([empty, *scenes[:others]]).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_the_held_out_seed_is_not_for_training(capsys):
    with pytest.raises(SystemExit):
        main(["--seed", "0"])
    assert "--seed must be positive" in capsys.readouterr().err
