"""Times torchvision's detectors before and after `accelerate`, and the ops' share of that time.

The weights are random, so the score threshold is set to give NMS a trained model's load.
"""

import contextlib
import copy
import functools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.ops import boxes as box_ops
from torchvision.ops import poolers

import torchroi
from benchmarks import commands, inputs
from benchmarks.agreement import tensors_in
from benchmarks.measure import summarise
from benchmarks.suite import PLANS

MODELS = ("maskrcnn_resnet50_fpn", "fasterrcnn_mobilenet_v3_large_fpn")
OBJECTS = 12  # in the image
CANDIDATES = 1000  # detections above the score threshold, before NMS
FEWEST_RUNS = 3

Target = dict[str, Tensor]


class OpClock:
    """Adds up the time spent in chosen functions, and in their backward passes."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.seconds = 0.0

    def now(self) -> float:
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter()

    @contextlib.contextmanager
    def watching(self, functions: list[tuple[Any, str]]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for owner, name in functions:
                timed = self._timed(getattr(owner, name))
                stack.enter_context(mock.patch.object(owner, name, timed))
            yield

    def _start(self, *_: Any) -> None:
        self.seconds -= self.now()

    def _stop(self, *_: Any) -> None:
        self.seconds += self.now()

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            self._start()
            result = function(*args, **kwargs)
            self._stop()
            self._time_backward(args, result)
            return result

        return timed

    def _time_backward(self, args: Any, result: Any) -> None:
        seen = {None, *(tensor.grad_fn for tensor in tensors_in(args))}
        pending = [tensor.grad_fn for tensor in tensors_in(result)]
        while pending:
            node = pending.pop()
            if node is not None and node not in seen:
                seen.add(node)
                node.register_prehook(self._start)
                node.register_hook(self._stop)
                pending.extend(earlier for earlier, _ in node.next_functions)


def torchvision_ops(model: Any) -> list[tuple[Any, str]]:
    return [
        (poolers, "_multiscale_roi_align"),
        (box_ops, "batched_nms"),
        (box_ops, "box_iou"),
        (model.rpn, "box_similarity"),
        (detection._utils.Matcher, "__call__"),
        (detection.roi_heads, "project_masks_on_boxes"),
        (detection.transform, "paste_masks_in_image"),
    ]


TORCHROI_OPS = [(torchroi, op) for op in PLANS]


def random_sample(size: inputs.Size) -> tuple[Tensor, Target]:
    boxes = inputs.objects(OBJECTS, size)
    labels = torch.randint(1, 91, (OBJECTS,))
    target = {"boxes": boxes, "labels": labels, "masks": inputs.masks(boxes, size)}
    return torch.rand(3, *size), target


@torch.no_grad()
def untrained_model(name: str, image: Tensor, target: Target) -> nn.Module:
    sides = sorted(image.shape[1:])
    model = getattr(detection, name)(weights_backbone=None, min_size=sides[0], max_size=sides[1])
    # Without statistics from one real pass, activations grow until every score saturates.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    model([image], [target])

    def set_threshold(module: nn.Module, args: Any, outputs: tuple[Tensor, Tensor]) -> None:
        scores = outputs[0].softmax(1)[:, 1:].flatten()
        model.roi_heads.score_thresh = scores.topk(CANDIDATES + 1).values[-1].item()

    with model.roi_heads.box_predictor.register_forward_hook(set_threshold):
        model.eval()([image])
    return model


def training_step(model: nn.Module, image: Tensor, target: Target) -> Tensor:
    """Returns the losses. A rate of 0 does the optimiser's work and keeps the runs alike."""
    model.train().zero_grad()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval()  # frozen, as in torchvision's pretrained detectors
    torch.manual_seed(0)
    losses = torch.stack(list(model([image], [target]).values()))
    losses.sum().backward()
    torch.optim.SGD(model.parameters(), lr=0).step()
    return losses.detach()


@torch.no_grad()
def inference(model: nn.Module, image: Tensor, target: Target) -> Tensor:
    """Returns the scores."""
    return model.eval()([image])[0]["scores"]


def measure(
    run: Callable[[], Tensor], ops: list[tuple[Any, str]], device: str, seconds: float
) -> dict[str, Any]:
    clock = OpClock(device)
    totals: list[float] = []
    in_ops: list[float] = []
    with clock.watching(ops):
        while len(totals) < FEWEST_RUNS or sum(totals) < seconds:
            clock.seconds, start = 0.0, clock.now()
            run()
            totals.append(clock.now() - start)
            in_ops.append(clock.seconds)
    total, op_time = summarise(totals), summarise(in_ops)
    return {"total": total, "ops": op_time, "share": op_time["median"] / total["median"]}


def compare(name: str, size: inputs.Size, device: str, seconds: float) -> Iterator[dict[str, Any]]:
    torch.manual_seed(0)
    with torch.device(device):
        image, target = random_sample(size)
        original = untrained_model(name, image, target)
    converted = torchroi.accelerate(copy.deepcopy(original))
    for work in (training_step, inference):
        before = functools.partial(work, original, image, target)
        after = functools.partial(work, converted, image, target)
        torch.testing.assert_close(after(), before(), rtol=1e-2, atol=1e-3)  # and warms both up
        yield {
            "model": name,
            "work": work.__name__.replace("_", " "),
            "before": measure(before, torchvision_ops(original), device, seconds),
            "after": measure(after, TORCHROI_OPS, device, seconds),
        }


def _cells(timed: dict[str, Any]) -> list[str]:
    return [commands.duration(timed["total"]["median"]), f"{timed['share']:.1%}"]


def markdown(results: dict[str, Any]) -> str:
    table = commands.table(
        ["Model", "Work", "Before", "Ops' share", "After", "Ops' share"],
        (
            [row["model"], row["work"], *_cells(row["before"]), *_cells(row["after"])]
            for row in results["rows"]
        ),
    )
    height, width = results["size"]
    return (
        f"{commands.provenance(results['environment'])} The image is {height}×{width}.\n\n{table}"
    )


def main(argv: list[str] | None = None) -> None:
    parser = commands.command_line("benchmarks.models", __doc__, seconds=10)
    parser.add_argument("--device", type=commands.device, default="cpu", help="cpu or cuda")
    parser.add_argument(
        "--size", type=commands.positive_int, nargs=2, default=(800, 1333), metavar=("H", "W")
    )
    args = parser.parse_args(argv)
    names = list(filter(args.only.search, MODELS))
    if not names:
        parser.error(f"--only matches none of {', '.join(MODELS)}")

    rows: list[dict[str, Any]] = []
    for name in names:
        print(f"timing {name}", file=sys.stderr)
        rows += compare(name, tuple(args.size), args.device, args.seconds)
    results = {"environment": commands.environment(args.device), "size": args.size, "rows": rows}
    commands.save(args.json, results)
    print(markdown(results))


if __name__ == "__main__":
    main()
