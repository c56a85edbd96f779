"""A GPU for a machine that has none: llama.cpp's Vulkan back end, on Mesa's software device."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
from functools import partial
from pathlib import Path

import llama_cpp

from gnusnode.inference.model.files.cache import cache_folder

RECIPE = Path(__file__).parents[2] / "deploy/llama.cmake"
FOLDER = cache_folder().with_name("gnusnode-build") / f"vulkan-{llama_cpp.__version__}"
TOOLS = FOLDER / "tools"
PACKAGES = "mesa-lavapipe", "shaderc", "libvulkan-headers", "libvulkan-loader", "spirv-headers"
BACKEND = FOLDER / "libggml-vulkan.so"

run = partial(subprocess.run, check=True)


def build():
    """As deploy/llama-wheel.sh would with -DGGML_VULKAN=on, but this one library, unoptimised."""
    channel = "--override-channels", "--channel", "conda-forge"
    run(["micromamba", "create", "--yes", "--quiet", "--prefix", TOOLS, *channel, *PACKAGES])
    wanted = f"llama-cpp-python=={llama_cpp.__version__}"
    fetch = ["download", "--quiet", "--no-deps", "--no-binary", "llama-cpp-python", wanted]
    run([sys.executable, "-m", "pip", *fetch, "--dest", FOLDER])
    [archive] = FOLDER.glob("*.tar.gz")
    with tarfile.open(archive) as package:
        package.extractall(FOLDER, filter="data")
    archive.unlink()
    source, work = FOLDER / f"llama_cpp_python-{llama_cpp.__version__}", FOLDER / "build"
    # The software device uses no optional extension, and their shaders would double the build.
    for test in source.rglob("feature-tests/*.comp"):
        refusal = r'#error "extension not supported: \1"'
        test.write_text(re.sub(r"#extension (\w+).*", refusal, test.read_text()))
    options = {
        "GGML_VULKAN": "on",
        "CMAKE_PROJECT_llama_cpp_INCLUDE": RECIPE,
        "CMAKE_PREFIX_PATH": TOOLS,
        "CMAKE_C_FLAGS_RELEASE": "-DNDEBUG",
        "CMAKE_CXX_FLAGS_RELEASE": "-DNDEBUG",
    }
    run(["cmake", "-S", source, "-B", work, *(f"-D{key}={on}" for key, on in options.items())])
    run(["cmake", "--build", work, "--target", "ggml-vulkan", f"-j{os.cpu_count()}"])
    shutil.move(work / "bin" / BACKEND.name, BACKEND)
    for folder in source, work:
        shutil.rmtree(folder)


def environment(folder):
    """For a process that finds the back end where a wheel puts it, in a copy of that folder."""
    libraries = shutil.copytree(Path(llama_cpp.__file__).with_name("lib"), folder / "lib")
    shutil.copy(BACKEND, libraries)
    return {
        "LLAMA_CPP_LIB_PATH": str(libraries),
        "LD_LIBRARY_PATH": str(TOOLS / "lib"),  # the driver needs its own, later libstdc++
        "VK_DRIVER_FILES": str(TOOLS / "share/vulkan/icd.d"),
        "GGML_VK_VISIBLE_DEVICES": "0",  # llama.cpp would pass over a device that is a CPU
        "GGML_VK_DISABLE_F16": "1",
    }
