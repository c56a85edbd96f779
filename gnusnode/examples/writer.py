"""Writes files of JSON Lines."""

import os
from collections.abc import Sequence
from pathlib import Path

from gnusnode.constants import Json
from gnusnode.examples.example import ExampleError, compact


def write_examples(path: Path, lines: Sequence[Json]) -> None:
    """To a new file only, since an old one may hold a person's corrections."""
    if path.is_file() and path.stat().st_size:
        raise ExampleError(f"{path} exists. Choose another name, or delete it.")
    append_examples(path, lines)


def append_examples(path: Path, lines: Sequence[Json]) -> None:
    try:
        append_lines(path, [compact(line).encode() for line in lines])
    except OSError as error:
        raise ExampleError(f"Cannot write {path}: {error.strerror}.") from None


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
