"""Every Python block in the docs runs; those of one page share a namespace."""

import re
import runpy
from pathlib import Path

import pytest

import torchroi

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    if "onnx" in code_of(page):
        pytest.importorskip("onnxscript")
    monkeypatch.chdir(tmp_path)
    Path("page.py").write_text(code_of(page))  # TorchScript reads its source from a file.
    assert torchroi in runpy.run_path(str(tmp_path / "page.py")).values()


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in torchroi.__all__ if f"`{name}" not in reference] == []
