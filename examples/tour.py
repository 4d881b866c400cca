"""A quick tour: proposals, NMS, IoU, pooling, backward and export, each one timed."""

import timeit
from collections.abc import Callable

import torch

import torchroi


def timed[Result](name: str, step: Callable[[], Result]) -> Result:
    seconds = min(timeit.repeat(step, number=1, repeat=10))
    print(f"{name:<52}{seconds * 1e3:8.3f} ms")
    return step()


def main() -> None:
    torch.manual_seed(0)
    corners, sizes = torch.rand(200, 2) * torch.tensor([1200, 680]), 16 + 96 * torch.rand(200, 2)
    objects = torch.cat([corners, corners + sizes], 1)
    proposals = objects.repeat(20, 1) + 4 * torch.randn(4000, 4)
    scores = torch.rand(4000)
    features = torch.randn(1, 256, 200, 336, requires_grad=True)
    pool, align = torchroi.RoIPool(7, 1 / 4), torchroi.RoIAlign(7, 1 / 4, 2, aligned=True)

    print(f"On {torch.get_num_threads()} CPU threads, with a 1×256×200×336 map:")
    keep = timed("nms, 4,000 proposals", lambda: torchroi.nms(proposals, scores, 0.7, None, 1000))
    boxes = proposals[keep]
    timed(f"box_iou, {len(boxes):,} × 200", lambda: torchroi.box_iou(boxes, objects))
    timed("RoIPool, 7×7", lambda: pool(features, [boxes]))
    pooled = timed("RoIAlign, 7×7", lambda: align(features, [boxes]))
    upstream = torch.randn_like(pooled)
    timed(
        "its backward", lambda: torch.autograd.grad(pooled, features, upstream, retain_graph=True)
    )
    exported = torch.export.export(align, (features, [boxes])).module()
    assert torch.equal(timed("RoIAlign, exported", lambda: exported(features, [boxes])), pooled)


if __name__ == "__main__":
    main()
