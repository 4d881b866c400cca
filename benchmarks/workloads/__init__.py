"""Builders, by topic, of an op's inputs, our call, and the calls that do its job without it.

Every builder takes `count`, the number of boxes, which is what the commands scale. Builders import
torchvision only when called, since the tests load them through the ops' records and may lack it.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

import torchroi
from benchmarks.agreement import require_agreement


@dataclass(frozen=True)
class Rival:
    """Another way to do the job. `read` turns its result into ours, outside the timing."""

    call: partial[Any]
    read: Callable[[Any], Any] = lambda result: result


# Makes an optional library's rival from the arguments of our call, or None if it has no such call.
Adapter = Callable[..., Rival | None]


def library_of(rival: str) -> str:
    return rival.split()[0]


@dataclass(frozen=True)
class Workload:
    ours: partial[Any]
    # A name's first word is the library that the rival runs on.
    rivals: dict[str, Rival]
    # What replaces `ours`, and torchvision's call if there is a second, in the "module" form.
    modules: tuple[partial[Any], ...] = ()
    # How many leading arguments, of ours and of each rival's call, get a gradient.
    differentiable: int = 0
    check: Callable[[Any, Any], None] = require_agreement
    # Optional libraries, by the name of the rival that each makes.
    adapters: dict[str, Adapter] = field(default_factory=dict)

    def adapted_rivals(self, libraries: Collection[str]) -> dict[str, Rival]:
        """What those of the optional libraries have for our call."""
        rivals = {
            name: adapter(*self.ours.args, **self.ours.keywords)
            for name, adapter in self.adapters.items()
            if library_of(name) in libraries
        }
        return {name: rival for name, rival in rivals.items() if rival is not None}


def shared_call(name: str, *args: Any, **options: Any) -> tuple[partial[Any], dict[str, Rival]]:
    """Our function and torchvision's of the same name."""
    import torchvision

    ours, theirs = (
        partial(getattr(library, name), *args, **options) for library in (torchroi, torchvision.ops)
    )
    return ours, {"torchvision": Rival(theirs)}


def arithmetic(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
