"""The docs' Python blocks and the docstrings' examples run, and `help()` is complete."""

import doctest
import inspect
import re
import runpy
from pathlib import Path

import pytest
import torch

import torchroi

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
PUBLIC = [name for name in torchroi.__all__ if callable(getattr(torchroi, name))]


def programs():
    """Each page's blocks as one program: without those that need TorchScript, then with them."""
    for page in sorted(PAGES):
        blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
        scripted = [index for index, block in enumerate(blocks) if "torch.jit." in block]
        plain = [block for index, block in enumerate(blocks) if index not in scripted]
        if plain:
            yield pytest.param("\n".join(plain), id=page.name)
        if scripted:
            code = "\n".join(blocks[: scripted[-1] + 1])
            yield pytest.param(code, id=f"{page.name}-torchscript", marks=pytest.mark.torchscript)


@pytest.mark.slow
@pytest.mark.parametrize("code", list(programs()))
def test_snippets_run(code, tmp_path, monkeypatch):
    if "torch.onnx" in code:
        pytest.importorskip("onnxscript")
    for runtime in re.findall(r"^import (onnxruntime|openvino)", code, re.M):
        pytest.importorskip(runtime)
    monkeypatch.chdir(tmp_path)
    Path("page.py").write_text(code)  # TorchScript reads its source from a file.
    assert torchroi in runpy.run_path(str(tmp_path / "page.py")).values()


@pytest.mark.parametrize("name", PUBLIC)
def test_help_has_an_example_that_runs(name):
    scope = {"torch": torch, "torchroi": torchroi}
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE)
    for example in doctest.DocTestFinder().find(getattr(torchroi, name), name, globs=scope):
        runner.run(example)
    assert runner.tries > 0, f"help({name}) has no example"
    assert runner.failures == 0


@pytest.mark.parametrize("name", PUBLIC)
def test_help_describes_every_argument(name):
    public = getattr(torchroi, name)
    functions = [public]
    if inspect.isclass(public):
        functions += [
            method
            for label, method in inspect.getmembers(public, inspect.isfunction)
            if method.__module__.startswith("torchroi") and not label.startswith("_")
        ]
    for function in functions:
        text = f"{public.__doc__}\n\n{function.__doc__}"
        parts = doctest.DocTestParser().parse(inspect.cleandoc(text))
        words = re.findall(r"\w+", " ".join(part for part in parts if isinstance(part, str)))
        missing = set(inspect.signature(function).parameters) - {"self", *words}
        assert not missing, f"help({function.__qualname__}) omits {sorted(missing)}"


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in torchroi.__all__ if f"`{name}" not in reference] == []
