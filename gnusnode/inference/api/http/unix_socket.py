"""Unix sockets at paths of any length. The CLI uses this too, so it stays light."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MAX_ADDRESS_BYTES = 107  # sockaddr_un, less the closing zero


def too_long(path: Path) -> bool:
    return len(os.fsencode(path)) > MAX_ADDRESS_BYTES


@contextmanager
def address_of(path: Path) -> Iterator[str]:
    """An address for `bind` or `connect`: the path, or a short way to it through its folder."""
    if not too_long(path):
        yield str(path)
        return
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
