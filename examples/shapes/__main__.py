"""Trains a small Mask R-CNN on generated shapes, scores it and saves it for deployment."""

import argparse
import json
from pathlib import Path

import torch
from matplotlib.image import imsave
from tqdm import trange

from .data import Scene, random_scene
from .deploy import save_package
from .model import MaskRCNN
from .report import Detections, mask_ap, save_picture

BATCH_SIZE = 8
LEARNING_RATE = 4e-3
FULL_RUN = (2000, 200)  # training steps, held-out images
SHORT_RUN = (100, 24)
HELD_OUT_SEED = 0


def train(model: MaskRCNN, steps: int, generator: torch.Generator, device: torch.device) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LEARNING_RATE, total_steps=steps, pct_start=0.15, cycle_momentum=False
    )
    model.train()
    for _ in (progress := trange(steps, desc=f"Training on {device}", unit="step")):
        loss = model.loss([random_scene(generator).to(device) for _ in range(BATCH_SIZE)])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)


@torch.no_grad()
def detect(model: torch.nn.Module, scenes: list[Scene]) -> list[Detections]:
    images = torch.stack([scene.image for scene in scenes])
    return [found for batch in images.split(BATCH_SIZE) for found in model(batch)]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.shapes", description=__doc__)
    parser.add_argument(
        "--pooling", choices=("align", "pool"), default="align", help="RoIAlign or RoIPool"
    )
    parser.add_argument("--short", action="store_true", help="train briefly, as a check")
    parser.add_argument("--seed", type=int, default=1, help="of the weights and training images")
    parser.add_argument("--output", type=Path, default=Path("output"), help="default: output")
    args = parser.parse_args(argv)
    if args.seed <= HELD_OUT_SEED:
        parser.error(f"--seed must be positive: {HELD_OUT_SEED} draws the held-out images")
    args.output.mkdir(parents=True, exist_ok=True)
    steps, held_out = SHORT_RUN if args.short else FULL_RUN

    torch.manual_seed(args.seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = MaskRCNN(args.pooling).to(device)
    train(model, steps, torch.Generator().manual_seed(args.seed), device)

    # Saved from the CPU, the model needs no GPU to run.
    model.cpu().eval()
    torch.save(model.state_dict(), args.output / "weights.pt")
    generator = torch.Generator().manual_seed(HELD_OUT_SEED)
    scenes = [random_scene(generator) for _ in range(held_out)]
    detections = detect(model, scenes)
    scores = mask_ap(scenes, detections)
    (args.output / "metrics.json").write_text(json.dumps(scores, indent=2) + "\n")
    save_picture(scenes, detections, args.output / "predictions.png")
    imsave(args.output / "sample.ppm", scenes[0].image.permute(1, 2, 0).contiguous().numpy())

    summary = ", ".join(f"{name} {value:.3f}" for name, value in scores.items())
    print(f"Masks on {held_out} held-out images: {summary}")
    print(f"Saved weights.pt, metrics.json, predictions.png and sample.ppm in {args.output}")
    print("Compiling the model with AOTInductor...", flush=True)
    save_package(model, args.output / "model.pt2")
    print(f"Saved {args.output / 'model.pt2'}")


if __name__ == "__main__":
    main()
