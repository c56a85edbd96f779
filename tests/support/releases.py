"""Earlier releases, built from the git history, to run beside today's code."""

import os
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

from gnusnode.inference.model.llama import backend
from tests.support.daemons import TEST_SETTINGS, Daemon

ROOT = Path(__file__).parents[2]
MODEL = TEST_SETTINGS["model.name"]


@dataclass(frozen=True)
class Install:
    """One version of gnusnode: its source, and an interpreter that imports it."""

    name: str
    source: Path
    python: Path
    cache: Path  # of models

    @property
    def env(self):
        own = {"PYTHONPATH": str(self.source), "PYTHONSAFEPATH": "1"}
        if self.source != ROOT:  # it borrows today's llama.cpp, but loads no back end by itself
            own["GGML_BACKEND_PATH"] = cpu_backend()
        return own | {"GNUSNODE_CACHE": str(self.cache), "HF_HUB_OFFLINE": "1"}

    def run(self, *arguments, **env):
        command, env = [self.python, *arguments], os.environ | self.env | env
        done = subprocess.run(command, env=env, cwd=self.source, text=True, capture_output=True)
        assert done.returncode == 0, f"{command}:\n{done.stdout}{done.stderr}"
        return done.stdout.strip()

    def command(self, home, *arguments):
        return self.run("-m", "gnusnode", *arguments, "--home", home)

    def daemon(self, home, settings=None, *flags):
        daemon = Daemon(home, settings, *flags, env=self.env)
        daemon.program = (self.python, "-m", "gnusnode")
        return daemon


def cpu_backend():
    backend.start()
    mapped = Path("/proc/self/maps").read_text().splitlines()
    return next(line.split(maxsplit=5)[5] for line in mapped if "/libggml-cpu" in line)


def install(version, commit):
    folder = ROOT / "build/releases" / f"{commit}-{sys.implementation.cache_tag}"
    source = folder / "source"
    release = Install(version, source, folder / "venv/bin/python", folder / "cache")
    if not (folder / "installed").exists():
        print(f"Building {version} in {folder}", flush=True)
        source.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=source, check=True)
        # A folder named in a .pth file lends its packages, but its own .pth files are not read.
        # So the release gets the compiled llama.cpp, and not today's editable install.
        venv.create(folder / "venv", symlinks=True, clear=True)
        [packages] = folder.glob("venv/lib/*/site-packages")
        (packages / "release.pth").write_text(f"{source}\n{sysconfig.get_path('purelib')}\n")
        release.run("setup.py", "--quiet", "build_ext", "--inplace")
        release.run("-m", "gnusnode", "model", "pull", MODEL, HF_HUB_OFFLINE="0")
        (folder / "installed").touch()
    return release


def assert_runs_its_own_code(version):
    """Python would otherwise be free to import one version twice, and every check would pass."""
    path = version.run("-c", "import gnusnode; print(gnusnode.__file__)")
    assert Path(path).is_relative_to(version.source / "gnusnode"), path
