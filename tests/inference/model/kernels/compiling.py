"""Builds the kernels as setup.py does, with more flags."""

import runpy
import subprocess
from pathlib import Path

from gnusnode.inference.model.kernels import library

ROOT = Path(__file__).parents[4]
SOURCES = ROOT / "gnusnode/inference/model/kernels/c"
CHECK = Path(__file__).with_name("check.c")
# What check.c prints on every instruction set. The first is what it printed in release 0.1.0, so
# it may never change: homes would lose their answers.
DIGESTS = f"3420452f8986f386 900f7cfd0b6b702d {library.DIGEST:016x}"

_SETUP = runpy.run_path(str(ROOT / "setup.py"))
SETS = _SETUP["SETS"]


def flags_of(name):
    return next(sets[name] for sets in SETS.values() if name in sets)


def as_one_unit(folder):
    """The sources of a set, in one file: the vector headers are slow to parse."""
    sources = sorted(set(SOURCES.glob("*.c")) - {SOURCES / "cpu.c", SOURCES / "states.c"})
    (folder / "whole.c").write_text("".join(f'#include "{source}"\n' for source in sources))
    return folder / "whole.c"


def compile_c(*arguments, compiler="cc"):
    options = [*_SETUP["COMMON"], "-Werror", f"-I{SOURCES}"]
    command = [compiler, *options, *map(str, arguments), "-lm", "-pthread"]
    built = subprocess.run(command, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
