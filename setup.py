"""Builds the kernels. Everything else about the package is in pyproject.toml."""

import platform
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("gnusnode/model/kernels/c")

# No contraction: a compiler that fused a multiply and an add in one copy of a loop and not in
# another would make logits depend on the batch.
COMMON = ["-std=gnu11", "-O3", "-ffp-contract=off", "-fvisibility=hidden", "-Wall", "-Wextra"]
FLAGS = {
    "x86_64": [*COMMON, "-mavx2", "-mfma", "-mf16c", "-mprfchw"],
    "aarch64": [*COMMON, "-march=armv8.2-a+dotprod"],
}


def kernels(machine: str) -> list[Extension]:
    if machine not in FLAGS:
        return []
    library = Extension(
        "gnusnode.model.kernels._native",  # a plain shared library, which ctypes loads
        sources=sorted(map(str, SOURCES.glob("*.c"))),
        depends=sorted(map(str, SOURCES.glob("*.h"))),
        extra_compile_args=FLAGS[machine],
        libraries=["m"],
        optional=True,  # without a compiler, llama.cpp's own kernels run
    )
    return [library]


if __name__ == "__main__":
    setup(ext_modules=kernels(platform.machine()))
