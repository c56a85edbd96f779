"""The file that llama.cpp has mapped: where it lies, and whether it was written to."""

import os
import weakref
from pathlib import Path

from gnusnode.base.errors import ModelError, explained


class MappedFile:
    """A model's file, held open: one that is moved or deleted still has its bytes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with explained(f"Cannot load {path}", ModelError):
            self._descriptor = os.open(path, os.O_RDONLY)
        self.close = weakref.finalize(self, os.close, self._descriptor)
        self._loaded = self._stamp()

    @property
    def overwritten(self) -> bool:
        return self.close.alive and self._stamp() != self._loaded

    def check(self) -> None:
        """Before a pass, this averts SIGBUS. After it, this averts a wrong answer."""
        if self.overwritten:
            raise ModelError(f"{self._path} was overwritten while in use. Restart the node.")

    def ranges(self) -> list[tuple[int, int]]:
        """The address and size of each read-only mapping of it."""
        maps, found = Path("/proc/self/maps"), []
        name = os.fsencode(self._path.resolve())
        for line in maps.read_bytes().splitlines() if maps.exists() else ():
            span, mode, *_, path = line.split(maxsplit=5)
            if (mode, path) == (b"r--s", name):
                start, end = (int(address, 16) for address in span.split(b"-"))
                found.append((start, end - start))
        return found

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns
