"""Builds the kernels. Everything else about the package is in pyproject.toml."""

import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("gnusnode/inference/model/kernels/c")
CPU = SOURCES / "cpu.c"  # chooses among the sets below, and must know their names and needs
STATES = SOURCES / "states.c"  # serves llama.cpp's kernels, on any machine

# No contraction: a compiler that fused a multiply and an add in one copy of a loop and not in
# another would make logits depend on the batch.
COMMON = ["-std=gnu11", "-O3", "-ffp-contract=off", "-fvisibility=hidden", "-Wall", "-Wextra"]
COMMON += ["-fno-wrapv", "-g1"]  # Python's own -fwrapv slows the loops, and its -g the build
AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mprfchw"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-DWITH_AVX512"]
SETS = {
    "x86_64": {
        "avx2": AVX2,
        "avx-vnni": [*AVX2, "-mavxvnni", "-DWITH_VNNI"],
        "avx512": AVX512,
        "avx512-vnni": [*AVX512, "-mavx512vnni", "-DWITH_VNNI"],
    },
    "aarch64": {
        "neon": ["-march=armv8-a"],
        "neon-dotprod": ["-march=armv8.2-a+dotprod"],
        "neon-i8mm": ["-march=armv8.2-a+dotprod+i8mm"],
    },
}


def library(name: str, sources: set[Path], flags: list[str]) -> Extension:
    """A plain shared library, which ctypes loads."""
    return Extension(
        f"gnusnode.inference.model.kernels._{name.replace('-', '_')}",
        sources=sorted(map(str, sources)),
        depends=sorted(map(str, SOURCES.glob("*.h"))),
        extra_compile_args=COMMON + flags,
        libraries=["m"],
        optional=True,  # an old compiler leaves a set out. With none, llama.cpp's kernels run
    )


def kernels(machine: str) -> list[Extension]:
    if machine not in SETS:
        return []
    sources = set(SOURCES.glob("*.c")) - {CPU, STATES}
    sets = [library(name, sources, flags) for name, flags in SETS[machine].items()]
    return [library("cpu", {CPU}, []), *sets]


class InTurn(build_ext):
    """The sets' object files have the same names, so a parallel build would mix them."""

    def build_extensions(self) -> None:
        self.parallel = None
        super().build_extensions()


if __name__ == "__main__":
    libraries = [library("states", {STATES}, []), *kernels(platform.machine())]
    setup(ext_modules=libraries, cmdclass={"build_ext": InTurn})
