"""Checks the NEON kernels on an x86 machine: `python -m tests.system.neon`.

Needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user. It shows that the results
are right, ignore the batch, and equal AVX2's byte for byte. It says nothing about speed.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.model.kernels.compiling import CHECK, DIGEST, SOURCES, compile_c

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
EXPECTED = {
    "cortex-a76": f"neon {DIGEST}",  # Raspberry Pi 5
    "cortex-a72": "this CPU cannot run the kernels",  # Raspberry Pi 4, which has no dot products
}


def main() -> int:
    if missing := [tool for tool in (COMPILER, EMULATOR) if not shutil.which(tool)]:
        sys.exit(f"Missing {' and '.join(missing)}.\n{__doc__}")
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "check"
        sources = [CHECK, *SOURCES.glob("*.c")]
        compile_c("-static", *sources, "-o", program, machine="aarch64", compiler=COMPILER)
        failures = 0
        for cpu, expected in EXPECTED.items():
            ran = subprocess.run([EMULATOR, "-cpu", cpu, program], capture_output=True, text=True)
            said = (ran.stdout + ran.stderr).strip()
            failures += said != expected
            print(f"{cpu}: {said}", "(right)" if said == expected else f"(expected: {expected})")
    return failures


if __name__ == "__main__":
    sys.exit(main())
