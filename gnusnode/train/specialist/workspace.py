"""Where a teaching keeps its files while it runs."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gnusnode.home import Home, make_folder


@dataclass(frozen=True)
class Workspace:
    """The folder of one specialist's teaching."""

    path: Path

    @property
    def scratch(self) -> Path:
        return self.path / "scratch"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"


@contextmanager
def workspace(home: Home, tenant: str, name: str) -> Iterator[Workspace]:
    """A run that fails or is interrupted leaves its checkpoint. One that ends leaves nothing."""
    space = Workspace(home.tenant_folder("teaching", tenant) / name)
    make_folder(space.path)
    with Home(space.path).lock():
        shutil.rmtree(space.scratch, ignore_errors=True)
        make_folder(space.scratch)
        try:
            yield space
        finally:
            shutil.rmtree(space.scratch, ignore_errors=True)
        shutil.rmtree(space.path, ignore_errors=True)
