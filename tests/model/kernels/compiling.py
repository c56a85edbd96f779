"""Builds the kernels as setup.py does, with more flags."""

import platform
import runpy
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[3]
SOURCES = ROOT / "gnusnode/model/kernels/c"
CHECK = Path(__file__).with_name("check.c")
DIGEST = (
    "900f7cfd0b6b702d"  # what check.c prints on every CPU; it changes only if the rounding does
)


def compile_c(*arguments, machine=None, compiler="cc"):
    flags = runpy.run_path(str(ROOT / "setup.py"))["FLAGS"][machine or platform.machine()]
    command = [compiler, *flags, "-Werror", f"-I{SOURCES}", *map(str, arguments), "-lm", "-pthread"]
    built = subprocess.run(command, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
