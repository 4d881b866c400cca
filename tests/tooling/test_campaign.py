"""A short run of the fault campaign, and proof that its caps bite."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="watches memory through Linux's /proc"),
]


def campaign(*options):
    command = [sys.executable, Path(__file__).parents[1] / "campaign", *options]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.parametrize(("kernels", "cases"), [("cpu", 1000), ("emulated", 300)])
def test_a_short_campaign_finds_nothing(kernels, cases):
    result = campaign("--backend", kernels, "--cases", str(cases))
    assert result.returncode == 0, result.stdout
    assert f"{cases} cases, seed 0, {kernels}: 0 failed" in result.stdout


@pytest.mark.parametrize(("cap", "unit"), [("--megabytes", "MB"), ("--seconds", "s")])
def test_exceeding_a_cap_fails_the_campaign(cap, unit):
    result = campaign("--first", "1", "--cases", "1", cap, "0")
    assert result.returncode != 0
    assert f"took more than 0 {unit}" in result.stdout
