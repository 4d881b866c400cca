"""Build, test, sanitize and time the CUDA kernels on the GPU that is present.

It needs no network. Each stage writes a log; a stage that fails does not stop later ones, unless
it is the build.
"""

# torchroi is never imported here, since it may not be built yet.
import argparse
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
STAGES = ("build", "test", "memcheck", "racecheck", "benchmark")
_REHEARSED_CAPABILITY = (9, 0)


def stage_command(stage: str, rehearse: bool, output: Path) -> tuple[list[str], dict[str, str]]:
    """The stage's command line, and what it adds to the environment."""
    python = sys.executable
    if stage == "build":
        major, minor = _REHEARSED_CAPABILITY if rehearse else torch.cuda.get_device_capability()
        variables = {"FORCE_CUDA": "1", "TORCH_CUDA_ARCH_LIST": f"{major}.{minor}"}
        return [python, "setup.py", "build_ext", "--inplace"], variables
    if stage == "test":
        backend = "emulated" if rehearse else "cuda"
        workers = ["--numprocesses", "auto", "--maxprocesses", "10"]
        return [python, "-m", "pytest", "-q", "--backend", backend, *workers], {
            "OMP_NUM_THREADS": "2"
        }
    if stage == "benchmark":
        where = (
            ["--rehearse", "--seconds", "0.01"]
            if rehearse
            else ["--device", "cuda", "--seconds", "0.2"]
        )
        name = "rehearsal.json" if rehearse else "gpu.json"
        return [python, "-m", "benchmarks", *where, "--json", str(output / name)], {}
    program = [python, "-m", "benchmarks.every_op"]
    if rehearse:
        return program, {}
    sanitizer = ["compute-sanitizer", "--tool", stage, "--error-exitcode", "1"]
    # Inside one of the caching allocator's large blocks, an overrun would go unseen.
    return [*sanitizer, *program, "--device", "cuda"], {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}


def run_stage(stage: str, rehearse: bool, output: Path, seconds: float) -> str:
    """Run the stage, print the end of its log, and say how it went."""
    command, variables = stage_command(stage, rehearse, output)
    print(
        f"== {stage}:",
        *(f"{name}={value}" for name, value in variables.items()),
        *command,
        flush=True,
    )
    log = output / f"{stage}.log"
    with log.open("w") as stream:
        try:
            status = subprocess.run(
                command,
                cwd=ROOT,
                env=os.environ | variables,
                stdout=stream,
                stderr=subprocess.STDOUT,
                timeout=seconds,
                check=False,
            ).returncode
            outcome = f"FAILED with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            outcome = "FAILED: out of time"
        except FileNotFoundError:
            outcome = f"FAILED: {command[0]} is not on the PATH"
    # The benchmark's log ends with its missed targets, which are of interest even when it passes.
    shown = 2 if outcome == "passed" and stage != "benchmark" else 30
    print(*log.read_text(errors="replace").splitlines()[-shown:], sep="\n", flush=True)
    return outcome


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument(
        "stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)} (default: all)"
    )
    parser.add_argument("--rehearse", action="store_true", help="run all that needs no GPU")
    parser.add_argument(
        "--output",
        type=Path,
        default=ROOT / "output" / "gpu_check",
        help="the folder for logs and JSON (default: output/gpu_check)",
    )
    parser.add_argument(
        "--minutes", type=float, default=8, help="for all the stages (default: %(default)s)"
    )
    args = parser.parse_args(argv)
    if unknown := [stage for stage in args.stages if stage not in STAGES]:
        parser.error(f"expected stages among {', '.join(STAGES)}, got {', '.join(unknown)}")
    if not args.rehearse and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --rehearse runs all that needs none")
    output = args.output.resolve()
    output.mkdir(parents=True, exist_ok=True)

    stages = [stage for stage in STAGES if stage in (args.stages or STAGES)]
    outcomes = dict.fromkeys(stages, "not run")
    deadline = time.monotonic() + 60 * args.minutes
    for stage in stages:
        start = time.monotonic()
        outcome = run_stage(stage, args.rehearse, output, deadline - start)
        outcomes[stage] = f"{outcome} ({time.monotonic() - start:.0f} s)"
        if time.monotonic() > deadline or (stage == "build" and outcome != "passed"):
            break

    where = "REHEARSAL: no GPU, no sanitizer" if args.rehearse else torch.cuda.get_device_name()
    print(f"\n{where}; logs are in {output}")
    for stage, outcome in outcomes.items():
        print(f"{stage:<10}{outcome}")
    return int(not all(outcome.startswith("passed") for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
