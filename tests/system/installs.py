"""The last commit, installed outside the checkout, must serve a request on its own kernels.

    python -m tests.system.installs [PYTHON...] [--only wheel|sdist|git]

Each Python gets a new environment, and in it a wheel, the source package and a git URL in turn. It
needs `pip install build`. pip's own variables apply: PIP_CONSTRAINT=constraints.txt tries the lock
file, and PIP_FIND_LINKS can name a folder with llama-cpp-python already built.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.daemons import Daemon
from tests.support.http_clients import json_schema

ROOT = Path(__file__).parents[2]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def run(*command):
    subprocess.run(command, check=True)


def package(kind, python, folder):
    """What to give to pip."""
    if kind == "git":
        return f"git+{ROOT.as_uri()}"
    clone, out = folder / f"{kind}-source", folder / kind
    run("git", "clone", "--quiet", ROOT, clone)
    if kind == "wheel":
        run(python, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", out, clone)
    else:
        run(sys.executable, "-m", "build", "--quiet", "--sdist", "--outdir", out, clone)
    return next(out.iterdir())


def left_out(installed):
    listing = ["git", "ls-tree", "-r", "--name-only", "HEAD", "gnusnode"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).split()
    return [name for name in names if "/kernels/c/" not in name and not (installed / name).exists()]


def serve(venv, home):
    node = Daemon(home, env={"PYTHONPATH": ""})
    node.program = (venv / "bin/gnusnode",)
    with node:
        answer = node.chat("Oslo is in Norway.", response_format=json_schema(CITY))
        model = node.status()["model"]
    assert answer["gnus"]["verdicts"]["schema"]["ok"], answer
    assert model["fallback"] is None, model
    (installed,) = venv.glob("lib/*/site-packages")
    assert not (missing := left_out(installed)), f"not packaged: {missing}"
    return f"{installed.parent.name}, {model['kernels']} kernels"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="*", default=[sys.executable], metavar="PYTHON")
    parser.add_argument("--only", choices=(kinds := ("wheel", "sdist", "git")), action="append")
    arguments = parser.parse_args()
    for interpreter in arguments.pythons:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            run(interpreter, "-m", "venv", venv := folder / "venv")
            python = venv / "bin/python"
            for kind in arguments.only or kinds:
                wanted = package(kind, python, folder)
                run(python, "-m", "pip", "install", "--quiet", "--no-compile", wanted)
                print(f"ok   {kind}: {serve(venv, folder / f'{kind}-home')}", flush=True)
                run(python, "-m", "pip", "uninstall", "--quiet", "--yes", "gnusnode")


if __name__ == "__main__":
    main()
