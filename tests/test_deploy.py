"""The install scripts, against package indexes on loopback and stand-ins for the system's tools."""

import os
import subprocess
import sys
import threading
import venv
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LINES = (ROOT / "constraints.txt").read_text().splitlines()
PINS = dict(line.split("==") for line in LINES if "==" in line)
USUAL, CPU = PINS["torch"], PINS["torch"] + "+cpu"


def publish(index, name, version, requires=()):
    (index / name).mkdir(parents=True, exist_ok=True)
    facts = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(index / name / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "")
        wheel.writestr(f"{info}/METADATA", "\n".join(["Metadata-Version: 2.1", *facts]))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def indexes(tmp_path):
    """The address of `tmp_path`, whose listings of folders are what pip expects of an index."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def tool(tmp_path):
    """Makes a command that comes first on the PATH of `run`."""

    def make(name, script):
        path = tmp_path / "tools" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    for name in "nvidia-smi", "apt-get", "sudo":
        make(name, "exit 1")
    return make


def run(tmp_path, script, *arguments, **variables):
    variables["PATH"] = f"{tmp_path}/tools:{os.environ['PATH']}"
    command = [ROOT / "deploy" / script, *arguments]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("holder", "expected"),
    [("pypi", CPU), ("pytorch", CPU), (None, USUAL)],
    ids=["where pip looks", "on PyTorch's index", "nowhere"],
)
def test_training_takes_torchs_cpu_build_wherever_it_is_or_else_the_usual_one(
    tmp_path, indexes, tool, holder, expected
):
    for name in "transformers", "sympy":
        publish(tmp_path / "pypi", name, PINS[name])
    publish(tmp_path / "pypi", "torch", USUAL, ["sympy"])
    publish(tmp_path / "pytorch", "sympy", "1.0")  # its copies of other packages lag behind
    if holder:
        publish(tmp_path / holder, "torch", CPU, ["sympy"])
    venv.create(tmp_path / "venv", symlinks=True)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "pip").symlink_to(Path(find_spec("pip").origin).parent)

    result = run(
        tmp_path,
        "install-training.sh",
        tmp_path / "venv/bin/python",
        PIP_CONFIG_FILE=os.devnull,
        PIP_NO_CACHE_DIR="1",
        PIP_DISABLE_PIP_VERSION_CHECK="1",
        PIP_INDEX_URL=f"{indexes}/pypi",
        TORCH_INDEX=f"{indexes}/pytorch",
    )

    assert result.returncode == 0, result.stderr
    installed = {each.name: each.version for each in distributions(path=[str(packages)])}
    others = {name: PINS[name] for name in ("transformers", "sympy")}
    assert installed == {"torch": expected} | others
    assert ("usual torch" in result.stderr) == (expected == USUAL)


@pytest.mark.parametrize("version", ["3.10", "3.14"])
def test_a_python_that_cannot_work_is_refused_before_anything_is_installed(tmp_path, tool, version):
    tool("other-python", f"echo {version}")
    tool("apt-get", f"touch {tmp_path}/asked")
    result = run(tmp_path, "build-tools.sh", PYTHON="other-python")
    assert result.returncode == 1
    assert f"needs Python 3.11, 3.12 or 3.13, and other-python is {version}" in result.stderr
    assert not (tmp_path / "asked").exists()


@pytest.mark.parametrize(
    ("header", "variables", "status"),
    [("", {}, 1), ("struct VkLayerSettingEXT;", {}, 0), ("", {"VULKAN_SDK": "sdk"}, 0)],
)
def test_vulkan_headers_that_are_too_old_are_refused_before_the_build(
    tmp_path, tool, header, variables, status
):
    tool("glslc", "")
    tool("cc", f"echo '{header}'")
    wanted = {"CMAKE_ARGS": "-DGGML_VULKAN=ON", "PYTHON": sys.executable}
    result = run(tmp_path, "build-tools.sh", **wanted, **variables)
    assert result.returncode == status
    assert ("newer Vulkan headers" in result.stderr) == bool(status)


def test_the_packages_that_are_asked_for_are_those_of_the_python_that_was_named(tmp_path, tool):
    bare = f'*ensurepip*) exit 1;; *sysconfig*) echo {tmp_path};; *) {sys.executable} "$@";;'
    tool("bare-python", f'case "$2" in {bare} esac')
    result = run(tmp_path, "build-tools.sh", PYTHON="bare-python")
    name = f"python{sys.version_info.major}.{sys.version_info.minor}"
    assert result.returncode == 1
    assert f"{name}-venv {name}-dev" in result.stderr
