"""The frame of every training: its folder, its checkpoints, and a node of its own. No torch."""

import hashlib
import shutil
import zlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
import safetensors.numpy
import structlog

from gnusnode.base.constants import DEFAULT_TENANT
from gnusnode.base.errors import StorageError
from gnusnode.base.home import Home, make_folder
from gnusnode.inference.api.openai.to_jobs import RequestDefaults
from gnusnode.inference.api.settings import ApiSettings
from gnusnode.inference.chat.service import ChatService
from gnusnode.inference.drafters.heads.file_format import Tensors
from gnusnode.inference.drafters.heads.store import write_file
from gnusnode.inference.engine.engine import Engine
from gnusnode.inference.model.settings import ModelSettings
from gnusnode.teaching.specialists.store import FOLDER as SPECIALISTS
from gnusnode.teaching.specialists.store import SpecialistStore

log = structlog.get_logger()

FORMAT = 3  # each file is a CRC-32, then safetensors
WEIGHTS = "weights"  # the name of a network's checkpoint begins with this
CHECKPOINT_S = 30
_CHECKPOINTS = "checkpoints"


class ScratchNode(Protocol):
    """What a training uses of its own node."""

    engine: Engine
    chat: ChatService
    specialists: SpecialistStore


OpenNode = Callable[[Home, ModelSettings], AbstractAsyncContextManager[ScratchNode]]


class Checkpoints:
    """A folder of one run's answers and weights."""

    def __init__(self, folder: Path, run: str) -> None:
        """`run` names all that the work depends on. What any other run left is deleted."""
        self._folder = folder / f"{FORMAT}-{run}"
        self._writable = True
        for other in folder.glob("*"):
            if other != self._folder:
                shutil.rmtree(other, ignore_errors=True)

    @property
    def has_weights(self) -> bool:
        return any(self._folder.glob(f"{WEIGHTS}*"))

    def load(self, name: str) -> Tensors:
        """Empty if there is none, or if it is damaged: the work can be done again."""
        path = self._folder / name
        try:
            data = path.read_bytes()
        except OSError:
            return {}
        if len(data) > 4 and data[:4] == _checksum(data[4:]):
            return safetensors.numpy.load(data[4:])
        log.warning("damaged checkpoint ignored", file=str(path))
        return {}

    def save(self, name: str, tensors: Tensors) -> None:
        """A full disk ends the checkpoints and frees their room, which the result will need."""
        if not self._writable:
            return
        data = safetensors.numpy.save({key: np.array(t, order="C") for key, t in tensors.items()})
        try:
            write_file(self._folder / name, _checksum(data) + data)
        except StorageError as error:
            log.warning("training goes on without checkpoints", cause=str(error))
            self._writable = False
            shutil.rmtree(self._folder, ignore_errors=True)

    def train(self, name: str, steps: Iterable[float], state: Callable[[], Tensors]) -> None:
        """Take the steps, each of which yields the seconds so far, and save as it goes."""
        saved_at, unsaved = 0.0, False
        for seconds in steps:
            unsaved = seconds - saved_at <= CHECKPOINT_S
            if not unsaved:
                self.save(name, state())
                saved_at = seconds
        if unsaved:
            self.save(name, state())


@dataclass(frozen=True)
class Workspace:
    """The folder of one training, within a home."""

    home: Home
    path: Path
    open_node: OpenNode

    @property
    def scratch(self) -> Path:
        return self.path / "scratch"

    def checkpoints(self, depends_on: bytes) -> Checkpoints:
        return Checkpoints(self.path / _CHECKPOINTS, hashlib.sha256(depends_on).hexdigest()[:16])

    @asynccontextmanager
    async def node(self, model: ModelSettings) -> AsyncIterator[ScratchNode]:
        """One of its own: the real node may hold the home, and must learn nothing from this.

        It starts with that node's measurements.
        """
        own = Home(self.scratch / "home")
        shutil.rmtree(own.path / SPECIALISTS, ignore_errors=True)
        make_folder(own.path)
        for name in "costs.json", "kernels.json":
            with suppress(OSError):
                shutil.copy(self.home.path / name, own.path)
        async with self.open_node(own, model) as node:
            yield node


@contextmanager
def workspace(home: Home, path: Path, open_node: OpenNode) -> Iterator[Workspace]:
    """A run that fails or is interrupted leaves its checkpoints. One that ends leaves nothing."""
    space = Workspace(home, path, open_node)
    make_folder(path)
    with Home(path).lock():  # Two runs would delete each other's checkpoints.
        for left in path.iterdir():
            if left.name != _CHECKPOINTS:
                shutil.rmtree(left, ignore_errors=True)
        make_folder(space.scratch)
        try:
            yield space
        finally:
            shutil.rmtree(space.scratch, ignore_errors=True)
        shutil.rmtree(path, ignore_errors=True)


def greedy_defaults(model: ModelSettings, api: ApiSettings | None = None) -> RequestDefaults:
    """What a request gets in training, where it says nothing itself."""
    return RequestDefaults(DEFAULT_TENANT, api or ApiSettings(), replace(model, temperature=0))


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4)
