"""The numbers on a node's signed messages. They rise across restarts, whatever its clock says."""

import time

from gnusnode.home import Home, VersionedJsonFile

BLOCK = 2**16  # numbers reserved by one write


class Sequencer:
    """A rising counter that reserves its numbers on disk in blocks."""

    def __init__(self, home: Home) -> None:
        self._record = VersionedJsonFile(home.path / "sequence.json", 1)
        stored = (self._record.read() or {}).get("reserved")
        # The clock only helps a node that has lost the record, or cannot write it.
        by_clock = min(max(int(time.time()), 0), 2**36) * BLOCK
        self._last = max(stored if isinstance(stored, int) and stored < 2**53 else 0, by_clock)
        self._reserved = self._last

    def next(self) -> int:
        self._last += 1
        if self._last > self._reserved:
            self._reserved += BLOCK
            self._record.write({"reserved": self._reserved})
        return self._last
