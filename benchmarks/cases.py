"""A workload at one size, called one way; and the comparison that every command runs."""

import inspect
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from benchmarks import measure
from benchmarks.agreement import Disagreement, tensors_in
from benchmarks.inputs import IMAGE
from benchmarks.measure import Call, Timing
from benchmarks.workloads import Rival, Workload, library_of

FORWARD, BACKWARD, BOTH = "forward", "backward", "forward and backward"
HALVES = (torch.float16, torch.bfloat16)
SCRIPT: Any = getattr(torch.jit, "script", None)  # torch has it up to 2.15


@dataclass(frozen=True)
class Case:
    builder: Callable[..., Workload]
    settings: dict[str, Any]
    passes: str = FORWARD
    form: str = "function"  # or "module", "script"
    seed: int = 0

    def __str__(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in self.settings.items())
        return f"{self.builder.__name__}({settings}), {self.form}, {self.passes}"

    def changed(self, **settings: Any) -> "Case":
        return replace(self, settings=self.settings | settings)

    def scaled(self, factor: float) -> "Case":
        """With `factor` times the boxes; clusters of them stay as large and as dense."""
        counts = {
            name: math.ceil(self.settings[name] * factor)
            for name in ("count", "clusters")
            if name in self.settings
        }
        if "clusters" not in counts:
            return self.changed(**counts)
        image = tuple(round(side * factor**0.5) for side in self.settings.get("image", IMAGE))
        return self.changed(**counts, image=image)


def case(builder: Callable[..., Workload], passes: str = FORWARD, **settings: Any) -> Case:
    return Case(builder, settings, passes)


def _with_function(call: partial[Any], function: Callable[..., Any]) -> partial[Any]:
    return partial(function, *call.args, **call.keywords)


def _differentiated(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    """Of soft-NMS's indices and scores, the scores."""
    return result[-1] if isinstance(result, tuple) else result


def _upcasting(function: Callable[..., Any]) -> Callable[..., Any]:
    """torchvision lacks half-precision kernels or rounds in them, so it runs as under autocast."""

    def upcast(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype in HALVES else tensor

    return lambda *args, **options: function(*tree_map_only(Tensor, upcast, args), **options)


class Contest:
    """A case's inputs on a device, and the calls to time on them."""

    def __init__(self, case: Case, device: str = "cpu") -> None:
        self.case, self.device = case, device
        torch.manual_seed(case.seed)
        with torch.device(device):
            self.workload = case.builder(**case.settings)

        forward = self.workload.ours
        if case.form == "module":
            forward = self.workload.modules[0]
        elif case.form == "script":
            forward = _with_function(forward, SCRIPT(forward.func))

        self.bytes_read = 0 if case.passes == BACKWARD else measure.bytes_in(forward.args)
        if case.passes != FORWARD:
            output = _differentiated(forward())
            self.gradient = torch.randn(output.shape, device=device).to(output.dtype)
            self.bytes_read += self.gradient.nbytes
        self.ours = self._with_passes(forward)

    def _with_passes(self, forward: partial[Any]) -> Call:
        if self.case.passes == FORWARD:
            return forward
        leaves = tensors_in(forward.args[: self.workload.differentiable])
        for leaf in leaves:
            leaf.requires_grad_()
        if self.case.passes == BACKWARD:
            output = _differentiated(forward())
            return partial(torch.autograd.grad, output, leaves, self.gradient, retain_graph=True)

        def forward_and_backward() -> tuple[Tensor, ...]:
            output = _differentiated(forward())
            return output, *torch.autograd.grad(output, leaves, self.gradient)

        return forward_and_backward

    def _in_our_form(self, call: partial[Any]) -> partial[Any]:
        """torchvision's call as a module or scripted, like ours, where it has that form."""
        function = call.func
        if self.case.form == "module" and len(self.workload.modules) > 1:
            call = self.workload.modules[1]
        elif (
            self.case.form == "script"
            and inspect.isfunction(function)
            and function.__module__.startswith("torchvision.ops")
            # Once optimised, its scripted IoU gives tied edges other gradients than its eager one.
            and (self.case.passes == FORWARD or "iou" not in function.__name__)
        ):
            call = _with_function(call, SCRIPT(function))
        if self.case.settings.get("dtype") in HALVES:
            call = _with_function(call, _upcasting(call.func))
        return call

    def rivals(self, libraries: Collection[str]) -> dict[str, Rival]:
        rivals = {}
        for name, rival in self.workload.rivals.items():
            if library_of(name) in libraries:
                call = self._in_our_form(rival.call) if name == "torchvision" else rival.call
                rivals[name] = Rival(partial(self._with_passes(call)), rival.read)
        if self.case.settings.get("layout") == "channels_last":
            if "torchroi" in libraries:
                twin = Contest(self.case.changed(layout="contiguous"), self.device)
                rivals["torchroi NCHW"] = Rival(partial(twin.ours))
        elif self.case.passes == FORWARD:
            rivals |= self.workload.adapted_rivals(libraries)
        return rivals

    def time_floor(self, seconds: float) -> Timing:
        written = measure.bytes_in(self.ours())
        return measure.time_floor(self.bytes_read, written, self.device, seconds)


@dataclass
class Comparison:
    """`ours` is None when our result was refused. `disagreements` says who differed, and how."""

    ours: Timing | None = None
    rivals: dict[str, Timing] = field(default_factory=dict)
    disagreements: dict[str, str] = field(default_factory=dict)


def compare(contest: Contest, libraries: Collection[str], seconds: float) -> Comparison:
    """Check our result against each rival's, then time us and those that agree.

    torchvision and torchroi's own alternatives are the references: if one of them differs,
    nothing is timed. Any other library that differs is left out.
    """
    comparison = Comparison()
    result = contest.ours()
    agreeing = {}
    for name, rival in contest.rivals(libraries).items():
        if contest.device == "cpu":
            measure.wait_until_idle()
        start = time.perf_counter()
        theirs = rival.call()
        elapsed = time.perf_counter() - start
        try:
            contest.workload.check(result, rival.read(theirs))
            agreeing[name] = rival.call, elapsed
        except Disagreement as disagreement:
            comparison.disagreements[name] = str(disagreement)
            if library_of(name) in ("torchvision", "torchroi"):
                return comparison
        del theirs
    del result

    comparison.ours = measure.time_call(contest.ours, contest.device, seconds)
    for name, (call, elapsed) in agreeing.items():
        # Repeating a peer's call that is this slow would cost minutes and change little.
        slow = elapsed > max(10 * seconds, 0.2) and library_of(name) != "torchroi"
        if slow and contest.device == "cpu":
            comparison.rivals[name] = measure.summarise([elapsed])
        else:
            comparison.rivals[name] = measure.time_call(call, contest.device, seconds)
    return comparison
