"""Runs each test that takes `device` on the CPU, on emulated CUDA, and on a GPU."""

import contextlib

import pytest
import torch
from emulator import SCHEDULES, emulated_cuda, sanitized_cpu

BACKENDS = ("cpu", "emulated", "cuda")


def pytest_addoption(parser):
    parser.addoption("--backend", choices=BACKENDS, help="run only the tests of this back end")
    parser.addoption("--schedule", choices=SCHEDULES, default="shuffled", help="of the emulator")


def pytest_collection_modifyitems(config, items):
    if not hasattr(torch.jit, "script"):
        skip = pytest.mark.skip(reason=f"torch {torch.__version__} has no TorchScript")
        for item in items:
            if item.get_closest_marker("torchscript"):
                item.add_marker(skip)

    wanted = config.getoption("backend")
    if wanted is None:
        return
    kept, dropped = [], []
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        (kept if parameters.get("backend") == wanted else dropped).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


@pytest.fixture(params=BACKENDS)
def backend(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with contextlib.ExitStack() as stack:
        if request.param == "emulated":
            stack.enter_context(emulated_cuda(request.config.getoption("schedule")))
        elif request.param == "cpu":
            stack.enter_context(sanitized_cpu())
        yield request.param


@pytest.fixture
def device(backend):
    return torch.device("cuda" if backend == "cuda" else "cpu")
