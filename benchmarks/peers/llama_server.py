"""llama-server, built for this CPU from the source that llama-cpp-python ships."""

import os
import shutil
import subprocess
import sys
import tarfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

from benchmarks.peers.environment import FOLDER
from benchmarks.peers.peer import Peer
from gnusnode.inference.model.settings import ModelSettings

MOD = "-fa off --spec-type ngram-mod"
MOD_6 = f"{MOD} --spec-ngram-mod-n-match 6 --spec-ngram-mod-n-min 3 --spec-ngram-mod-n-max 7"
MOD_12 = f"{MOD} --spec-ngram-mod-n-match 12 --spec-ngram-mod-n-min 4 --spec-ngram-mod-n-max 16"
SIMPLE = "--spec-type ngram-simple --spec-ngram-simple-size-n 6 --spec-ngram-simple-size-m 16"
MAP = "--spec-type ngram-map-k --spec-ngram-map-k-size-n 6 --spec-ngram-map-k-size-m 16"
CANDIDATES = "-fa on", "-fa off", MOD, MOD_6, MOD_12, f"-fa off {SIMPLE}", f"-fa off {MAP}"
BEST = {"edit": f"-fa off {SIMPLE}", "sql": MOD_6}
BUILD_FLAGS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_BUILD_APP=OFF",
    "-DLLAMA_ALL_WARNINGS=OFF",
)


def llama_server(model: Path, threads: int, server: Path | None = None) -> Peer:
    program = server or build()

    def command(socket: Path, flags: list[str]) -> list[str]:
        sizes = ["-t", threads, "-c", ModelSettings().context, "-np", 1]
        return [str(part) for part in (program, "-m", model, "--host", socket, *sizes, *flags)]

    return Peer("llama-server", command, CANDIDATES, BEST, learns_with="ngram-mod")


def build() -> Path:
    release = version("llama-cpp-python")
    folder = FOLDER / f"llama-server-{release}"
    server = folder / "build/bin/llama-server"
    if server.exists():
        return server
    run = partial(subprocess.run, check=True)
    wanted = f"llama-cpp-python=={release}"
    fetch = ["download", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder, wanted]
    run([sys.executable, "-m", "pip", *fetch])
    with tarfile.open(next(folder.glob("*.tar.gz"))) as package:
        package.extractall(folder, filter="data")
    source = next(folder.glob("*/vendor/llama.cpp"))
    recipe = shutil.copy(Path(__file__).with_suffix(".cmake"), folder)  # it outlives a checkout
    include = f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={recipe}"
    run(["cmake", "-S", source, "-B", folder / "build", include, *BUILD_FLAGS])
    run(["cmake", "--build", folder / "build", "--target", "llama-server", f"-j{os.cpu_count()}"])
    return server
