"""What an interrupted run leaves for the next one. A finished run deletes it."""

import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy

from gnusnode.drafters.heads.file import Tensors
from gnusnode.drafters.heads.store import write_file

FORMAT = 1


class Checkpoints:
    def __init__(self, folder: Path, run: str) -> None:
        """`run` names all that the work depends on. What any other run left is deleted."""
        self._root, self._folder = folder, folder / f"{FORMAT}-{run}"
        for other in folder.glob("*"):
            if other != self._folder:
                shutil.rmtree(other, ignore_errors=True)

    def load(self, name: str) -> Tensors:
        """Empty if there is none, or if it is damaged: the work can be done again."""
        try:
            return safetensors.numpy.load((self._folder / name).read_bytes())
        except (OSError, safetensors.SafetensorError):
            return {}

    def save(self, name: str, tensors: Tensors) -> None:
        data = safetensors.numpy.save({key: np.array(t, order="C") for key, t in tensors.items()})
        write_file(self._folder / name, data)

    def clear(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)
