"""Checks every instruction set on one x86 machine: `python -m tests.system.instruction_sets`.

Name sets to check only those. Needs Debian's libsimde-dev, qemu-user, gcc-aarch64-linux-gnu and
libc6-dev-arm64-cross. SIMDe stands in for the x86 instructions that this CPU lacks, and qemu runs
the Arm ones. It shows that each set's results are right, ignore the batch and are the same bytes,
and that each CPU gets the right sets. The sentence encoder runs in Python, so it is checked on this
CPU's sets and on qemu's Haswell, where numpy and BLAS take other paths. Nothing is timed.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from gnusnode.inference.model.kernels.library import cpu_sets
from tests.inference.model.kernels.compiling import CHECK, DIGESTS, SETS, as_one_unit, compile_c
from tests.inference.model.test_sentence_encoder import VECTORS, command_for

COMPILERS = {"x86_64": "cc", "aarch64": "aarch64-linux-gnu-gcc"}
# Optimising it takes minutes.
SIMDE = (
    "-include",
    Path(__file__).with_name("simde.h"),
    "-Wno-psabi",
    "-O0",
)
# qemu's CPUs. It has none with AVX-512 or VNNI, whose detection the suite tests by their bits.
CPUS = {
    "x86_64": {"Nehalem": [], "IvyBridge": [], "Haswell,-xsave": [], "Haswell": ["avx2"]},
    "aarch64": {
        "cortex-a72": ["neon"],  # Raspberry Pi 4
        "cortex-a76": ["neon-dotprod", "neon"],  # Raspberry Pi 5
        "max": ["neon-i8mm", "neon-dotprod", "neon"],
    },
}
LIST_SETS = """
#include <stdio.h>
#include "cpu.c"
int main(void) { for (int rank = 0; cpu_set(rank); rank++) puts(cpu_set(rank)); }
"""


def build(folder: Path, machine: str, *arguments: object) -> Path:
    compile_c("-static", *arguments, "-o", folder / "program", compiler=COMPILERS[machine])
    return folder / "program"


def agrees(what: str, command: list[str | Path], expected: list[str]) -> bool:
    ran = subprocess.run(command, capture_output=True, text=True)
    right = not ran.returncode and ran.stdout.split() == expected
    print(f"{what}:", *ran.stdout.split(), "(right)" if right else f"(not {expected}) {ran.stderr}")
    return right


def detects(folder: Path, machine: str) -> list[bool]:
    (folder / "list.c").write_text(LIST_SETS)
    program = build(folder, machine, folder / "list.c")
    return [
        agrees(cpu, [f"qemu-{machine}", "-cpu", cpu, program], sets)
        for cpu, sets in CPUS[machine].items()
    ]


def computes(folder: Path, machine: str, name: str) -> bool:
    flags, how, emulator = SETS[machine][name], "natively", []
    sources = [CHECK, as_one_unit(folder)]
    if machine == "aarch64":
        oldest = next(cpu for cpu, sets in CPUS[machine].items() if name in sets)
        how, emulator = f"on qemu's {oldest}", ["qemu-aarch64", "-cpu", oldest]
    elif name not in cpu_sets():
        defines = [flag for flag in flags if flag.startswith("-D")]
        flags, how = [*SETS[machine]["avx2"], *defines, *SIMDE], "on SIMDe"
    program = build(folder, machine, *flags, *sources)
    return agrees(f"{name} {how}", [*emulator, program], DIGESTS.split())


def main(*only: str) -> int:
    tools = [*COMPILERS.values(), *(f"qemu-{machine}" for machine in SETS)]
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        sys.exit(f"Missing {' and '.join(missing)}.\n{__doc__}")
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for machine, sets in SETS.items():
            results += detects(Path(folder), machine)
            chosen = [name for name in sets if name in only or not only]
            results += [computes(Path(folder), machine, name) for name in chosen]
    for name in [name for name in cpu_sets() if name in only or not only]:
        results.append(agrees(f"the encoder on {name}", command_for(name), [VECTORS]))
    emulated = ["qemu-x86_64", "-cpu", "Haswell", *command_for("avx2")]
    results.append(agrees("the encoder on qemu's Haswell", emulated, [VECTORS]))
    return results.count(False)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
