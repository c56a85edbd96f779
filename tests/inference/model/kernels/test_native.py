"""The C itself: its picture of ggml, its arithmetic, and its use of memory."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import llama_cpp
import pytest

from gnusnode.inference.model.kernels.plan import LLAMA_VERSION
from tests.inference.model.kernels.compiling import (
    CHECK,
    DIGESTS,
    ROOT,
    SOURCES,
    as_one_unit,
    compile_c,
    flags_of,
)

pytestmark = pytest.mark.usefixtures("kernels")
SANITIZED = ("-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
# In some versions of GCC, the stack that this check uses is not aligned for AVX-512.
ASAN_OPTIONS = "detect_stack_use_after_return=0"
FIELDS = (
    "type",
    "ne",
    "nb",
    "op",
    "op_params",
    "flags",
    "src",
    "view_src",
    "data",
    "name",
    "extra",
)


@pytest.fixture(scope="module")
def sanitized(kernels, tmp_path_factory):
    built = tmp_path_factory.mktemp("sanitized") / "kernels.so"
    options = ("-fvisibility=default", "-fPIC", "-shared", "-o", built)
    compile_c(*flags_of(kernels.name), *SANITIZED, *options, as_one_unit(built.parent))
    return built


def test_the_abi_is_that_of_the_installed_ggml(tmp_path):
    assert llama_cpp.__version__ == LLAMA_VERSION
    constants = re.findall(r"\b([A-Z][A-Z0-9_]+) = \d", (SOURCES / "ggml_abi.h").read_text())
    claims = [f"(int){name} == (int)GGML_{name}" for name in constants]
    claims += [f"offsetof(Tensor, {f}) == offsetof(struct ggml_tensor, {f})" for f in FIELDS]
    claims += ["sizeof(Tensor) == sizeof(struct ggml_tensor)", "GGML_N_TASKS_MAX == -1"]
    source = tmp_path / "abi.c"
    asserts = "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    source.write_text('#include "ggml.h"\n#include "ggml_abi.h"\n' + asserts)
    headers = Path(llama_cpp.__file__).parents[1] / "include"
    compile_c("-fsyntax-only", f"-I{headers}", source)


def test_the_kernels_agree_with_plain_arithmetic_under_sanitizers(kernels, sanitized, tmp_path):
    compile_c(*flags_of(kernels.name), *SANITIZED, CHECK, sanitized, "-o", tmp_path / "check")
    environment = os.environ | {"ASAN_OPTIONS": ASAN_OPTIONS}
    checked = subprocess.run([tmp_path / "check"], env=environment, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
    assert checked.stdout.strip() == DIGESTS


def test_whole_graphs_run_cleanly_under_sanitizers(sanitized, tmp_path):
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    environment = os.environ | {
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": f"{ASAN_OPTIONS}:detect_leaks=0",
    }
    command = [sys.executable, "-m", "tests.inference.model.kernels.graphs", sanitized, tmp_path]
    ran = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


def test_the_package_builds_without_a_compiler(tmp_path):
    for name in "setup.py", "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "gnusnode", tmp_path / "gnusnode", ignore=shutil.ignore_patterns("*.so"))
    build = [sys.executable, "setup.py", "build_ext", "--inplace"]
    subprocess.run(build, cwd=tmp_path, env=os.environ | {"CC": "false"}, check=True)
    assert not list(tmp_path.rglob("*.so"))
