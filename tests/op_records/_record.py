"""What a record holds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from campaign.draws import Draws

from benchmarks.plan import Plan

from ._samples import Scene


@dataclass(frozen=True, kw_only=True)
class Derivatives:
    # The arguments that have one, in the words of the docs' feature table.
    of: str
    # label -> (a function of tensors only, a float64 point away from its kinks). The label is
    # added to the op's name. Where only features have a second derivative, the boxes come last.
    points: dict[str, tuple[Callable, tuple]]
    # The arguments whose second derivative is promised. The others' must be right or raise.
    second: Literal["all", "features"] = "all"
    # Given where the gradient holds a term constant, so that finite differences do not apply: a
    # function whose own derivatives are the right ones.
    expected: Callable | None = None
    # Whether the result is constant in the boxes, so that nothing is saved for their gradient.
    constant_in_boxes: bool = False


@dataclass(frozen=True, kw_only=True)
class OpRecord:
    # The op's name in torchroi and in torch.ops.torchroi.
    name: str
    # Its place in tables and in the sweep's round. Ops without one come last.
    position: float = math.inf
    # Makes the keyword arguments of an ordinary call.
    sample: Callable[[Scene], dict]
    # The slow, obvious version, which takes those arguments.
    reference: Callable

    # None if the op has none: it returns only indices, or refuses to be differentiated.
    derivatives: Derivatives | None = None
    # Whether it exports to ONNX. If not, exporting it must raise.
    onnx: bool = False
    # (a module's class name, its constructor's arguments) for modules that only call the op.
    modules: Sequence[tuple[str, dict]] = ()

    # Whether the result's length depends on the data. Then the host waits for it, and vmap raises.
    variable_length: bool = False
    # For an op that pools RoIs, the argument that holds the feature maps.
    features: str | None = None
    # Whether it compares each of `boxes1` with each of `boxes2`.
    matrix: bool = False
    # Whether a floating result is float32, or float64 for float64 boxes. If not, it has the dtype
    # of the features or masks.
    dtype_follows_boxes: bool = True
    # The length of each result for a sample with no boxes.
    length_without_boxes: int = 0
    # How many boxes make the CPU kernel share its work among threads.
    threaded_count: int = 1200

    # (an argument, a value that must be refused, the words that the error must hold...).
    bad_values: Sequence[tuple] = ()
    # Draws a valid but awkward call for the campaign, and checks it against the reference.
    check_random_call: Callable[[Draws], None]
    # The campaign spoils the calls of torch.ops.torchroi that the sample makes. These arguments
    # replace the sample's for a second call, which reaches other inner ops.
    other_form: dict = field(default_factory=dict)

    # The benchmark's rows, the sweep's draws and the sanitizers' calls.
    benchmarks: Plan
