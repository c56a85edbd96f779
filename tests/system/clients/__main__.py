"""Real clients at their defaults, with only the address set: `python -m tests.system.clients`.

It needs Node 20 or later, npm, and `ollama` on the PATH (conda-forge has it). The first run puts
the latest releases of the other clients in FOLDER.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.daemons import Daemon
from tests.system.clients.tasks import environment

PYTHON_CLIENTS = (
    *("openai", "openai-agents", "pydantic-ai-slim[openai]", "ollama"),
    *("langchain", "langchain-openai", "langchain-ollama"),
)


def install(folder):
    if not (folder / "node_modules").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", *PYTHON_CLIENTS], check=True)
        npm = ["npm", "install", "--prefix", folder, "--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run([*npm, "openai", "zod"], check=True)
    shutil.copy(Path(__file__).with_name("clients.mjs"), folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("build/clients"))
    parser.add_argument("--model", default="granite-4.0-350m")
    arguments = parser.parse_args()
    if not all(map(shutil.which, ("npm", "ollama"))):
        return __doc__
    install(folder := arguments.folder.absolute())
    settings = {"model.name": arguments.model, "api.port": 0}
    with tempfile.TemporaryDirectory() as scratch, Daemon(Path(scratch, "home"), settings) as node:
        env = os.environ | environment(node.url) | {"CLIENTS_FOLDER": str(folder), "HOME": scratch}
        table = [folder / "bin/python", "-m", "tests.system.clients.table"]
        return subprocess.run(table, env=env, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
