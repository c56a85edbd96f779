"""What an interrupted run leaves for the next one. A finished run deletes it."""

import shutil
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy
import structlog

from gnusnode.drafters.heads.file_format import Tensors
from gnusnode.drafters.heads.store import write_file
from gnusnode.errors import StorageError

log = structlog.get_logger()

FORMAT = 2  # each file is a CRC-32, then safetensors
WEIGHTS = "weights"  # the name of a network's checkpoint begins with this
CHECKPOINT_S = 30


class Checkpoints:
    """A folder of one run's answers and weights."""

    def __init__(self, folder: Path, run: str) -> None:
        """`run` names all that the work depends on. What any other run left is deleted."""
        self._root, self._folder = folder, folder / f"{FORMAT}-{run}"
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

    def clear(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4)
