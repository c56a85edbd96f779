"""Private copies of the model files that users name.

llama.cpp maps its file, so `cp other.gguf model.gguf` would change the weights under a running node
or kill it with SIGBUS. It runs a copy in the cache instead. A copy that no process holds is deleted
when another is made.
"""

import errno
import fcntl
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import structlog

from gnusnode.base.constants import MB
from gnusnode.base.errors import ModelError, StorageError
from gnusnode.base.home import flocked, write_output
from gnusnode.inference.model.files import cache

log = structlog.get_logger()

_SPARE_MB = 500  # that a copy leaves free on its disk, for the shard and the logs


@contextmanager
def unchanging(path: Path, fingerprint: bytes) -> Iterator[Path]:
    """A file of the same name with that fingerprint, which nobody writes to."""
    with ExitStack() as held:
        if not path.is_relative_to(cache.cache_folder() / "models"):
            try:
                path = _hold_copy(path, fingerprint, held)
            except (OSError, StorageError) as error:
                log.warning(
                    "cannot copy the model into the cache; replace it only with mv while it runs",
                    file=str(path),
                    cause=str(error),
                )
        yield path


def _hold_copy(source: Path, fingerprint: bytes, held: ExitStack) -> Path:
    copies = cache.cache_folder() / "copies"
    copy = copies / fingerprint.hex()[:32] / source.name
    copies.mkdir(mode=0o700, parents=True, exist_ok=True)
    with flocked(copies, fcntl.LOCK_EX):
        if not (copy.exists() and cache.fingerprint(copy) == fingerprint):
            _delete_unheld(copies)
            _write(source, copy)
            if cache.fingerprint(copy) != fingerprint:
                raise ModelError(f"{source} changed while it was read. Try again once it is whole.")
        held.enter_context(flocked(copy.parent, fcntl.LOCK_SH))
    return copy


def _write(source: Path, copy: Path) -> None:
    copy.parent.mkdir(exist_ok=True)
    if shutil.disk_usage(copy.parent).free < source.stat().st_size + _SPARE_MB * MB:
        raise OSError(errno.ENOSPC, "its disk is nearly full")
    with source.open("rb") as file:
        write_output(copy, iter(partial(file.read, MB), b""))


def _delete_unheld(copies: Path) -> None:
    for folder in copies.iterdir():
        with suppress(OSError), flocked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
            shutil.rmtree(folder)
