"""Compiles every kernel and joins them into one relocatable object, which needs no torch.

The kernels register themselves as they load, and a linker would drop them from an archive.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from . import cuda, op_layer

# Paths are relative to this folder, so that a copy of the tree can reuse its objects.
OBJECTS = Path("build/kernels")
SOURCES = "../../csrc"


def ask(compiler: list[str], question: str) -> str:
    return subprocess.check_output([*compiler, question], text=True).strip()


def find(pattern: str) -> list[Path]:
    return sorted(path.relative_to("csrc") for path in Path("csrc").glob(pattern))


def cpu_commands(compiler: list[str]) -> dict[str, tuple[Path, list[str]]]:
    """Each object's source and compiler command. A kernel is compiled for each vector width."""
    command = [*compiler, *shlex.split(os.environ.get("CXXFLAGS", "")), "-std=c++20", "-O3"]
    command += ["-fPIC", *op_layer.CXX_FLAGS, "-Wno-psabi", *["-Werror"] * op_layer.STRICT]
    commands = {"kernel_registry.o": (Path("core/kernel_registry.cpp"), command)}
    # Of an inline function's copies the linker keeps the first, which must run on every CPU.
    widths = (16, 32, 64) if ask(compiler, "-dumpmachine").startswith("x86_64") else (16,)
    for width in widths:
        for source in find("cpu/**/*.cpp"):
            commands[f"{source}.{width}.o"] = source, [*command, f"-DTORCHROI_VECTOR_BYTES={width}"]
    return commands


def partial_link_flags(compiler: list[str]) -> list[str]:
    if sys.platform == "darwin":
        # Apple's linker would otherwise make hidden symbols local, out of the op layer's reach.
        return ["-Wl,-keep_private_externs"]
    # manylinux's compiler has here what older systems' C++ runtimes lack.
    newer_runtime = ask(compiler, "-print-file-name=libstdc++_nonshared.a")
    return [newer_runtime] if os.path.isabs(newer_runtime) else []


def ninja_step(rule: str, output: str, inputs: list[str], arguments: list[str]) -> str:
    escaped = shlex.join(arguments).replace("$", "$$")
    return f"build {output}: {rule} {' '.join(inputs)}\n  arguments = {escaped}\n"


def build() -> Path:
    """Recompiles what has changed, and returns the joined object."""
    compiler = op_layer.find_compiler()
    commands = cpu_commands(compiler)
    link = [*compiler, "-r", "-nostdlib", "-o", "kernels.o"]
    libraries = partial_link_flags(compiler)
    if cuda.wanted():
        nvcc = cuda.find_nvcc()
        command = [nvcc, *cuda.compile_flags(nvcc)]
        commands |= {f"{source}.o": (source, command) for source in find("cuda/**/*.cu")}
        libraries = cuda.link_flags(nvcc) + libraries

    text = (
        "rule compile\n"
        f"  command = $arguments -I{SOURCES} -MMD -MF $out.d -c $in -o $out\n"
        "  description = $out\n"
        "  depfile = $out.d\n"
        "rule link\n"
        "  command = $arguments\n"
        "  description = $out\n"
    )
    for output, (source, command) in commands.items():
        text += ninja_step("compile", output, [f"{SOURCES}/{source}"], command)
    text += ninja_step("link", "kernels.o", [*commands], [*link, *commands, *libraries])

    OBJECTS.mkdir(parents=True, exist_ok=True)
    (OBJECTS / "build.ninja").write_text(text)
    jobs = ["-j", os.environ["MAX_JOBS"]] if "MAX_JOBS" in os.environ else []
    op_layer.put_ninja_on_path()
    if subprocess.run(["ninja", *jobs], cwd=OBJECTS).returncode != 0:
        sys.exit("torchroi's kernels did not compile.")
    return OBJECTS / "kernels.o"
