"""Adds to a file of JSON Lines."""

import os
from collections.abc import Sequence
from pathlib import Path


def append_lines(path: Path, lines: Sequence[bytes]) -> None:
    """Durably, and all or none if the disk is full. A new file is private. Raises `OSError`."""
    with open(path, "a+b", 0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        size = file.seek(0, os.SEEK_END)
        # An editor, or a power cut, may have left the last line open.
        unended = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
        data = b"".join(line + b"\n" for line in ([b"", *lines] if unended and lines else lines))
        try:
            while data:
                data = data[file.write(data) :]
            os.fsync(file.fileno())
        except OSError:
            file.truncate(size)
            raise
