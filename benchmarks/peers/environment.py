"""A Python environment for one library, whose programs run with no network and no telemetry."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gnusnode.cli.bench.workload import digest
from gnusnode.inference.model.files import cache

ROOT = Path(__file__).parents[2]
FOLDER = cache.cache_folder() / "peers"
OFFLINE = (
    *("unshare", "--net", "--map-root-user"),
    *("env", "ORT_DISABLE_TELEMETRY=1", "HF_HUB_DISABLE_TELEMETRY=1", "HF_HUB_OFFLINE=1"),
)


@dataclass(frozen=True)
class Environment:
    packages: Sequence[str]
    removed: Sequence[str] = ()  # dependencies that must not stay

    @property
    def folder(self) -> Path:
        library = self.packages[0].replace("==", "-")
        return FOLDER / f"{library}-{digest([self.packages, self.removed])[:8]}"

    def install(self) -> None:
        installed = self.folder / "installed"
        if installed.exists():
            return
        run = partial(subprocess.run, check=True, env=os.environ | {"PIP_COMPILE": "false"})
        python = self.folder / "bin/python"
        torch = re.search(r"^torch==.*", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[0]
        run([sys.executable, "-m", "venv", self.folder])
        run([ROOT / "deploy/install-training.sh", python])  # exports need torch: its CPU build
        run([python, "-m", "pip", "install", "--quiet", torch, *self.packages])
        if self.removed:
            run([python, "-m", "pip", "uninstall", "--quiet", "--yes", *self.removed])
        installed.touch()

    def command(self, program: str, *arguments: object) -> list[str]:
        return [*OFFLINE, str(self.folder / "bin" / program), *map(str, arguments)]
