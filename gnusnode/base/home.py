"""Where a node keeps its state, and how small files are written there."""

import fcntl
import json
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar
from urllib.parse import quote

from gnusnode.base.errors import StorageError, explained

T = TypeVar("T")

READ_ONLY = ContextVar("read_only", default=False)
_SIGNS_OF_A_HOME = ("config.toml", "*.key", "identity.json", "vtg", "specialists", "feedback")


def _warn(event: str, **facts: object) -> None:
    import structlog  # It would double the time of `gnusnode status`, which logs nothing.

    structlog.get_logger().warning(event, **facts)


@dataclass(frozen=True)
class Home:
    """The folder that holds a node's state."""

    path: Path

    @classmethod
    def find(cls, given: Path | None = None) -> "Home":
        """The flag, else `GNUSNODE_HOME`, else the XDG state folder."""
        state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
        path = given or os.environ.get("GNUSNODE_HOME") or state / "gnusnode"
        return cls(Path(path).expanduser().absolute())

    @property
    def config(self) -> Path:
        return self.path / "config.toml"

    @property
    def socket(self) -> Path:
        return self.path / "gnusnode.sock"

    @property
    def fleet_files(self) -> Path:
        """Holds each of the manifest's files, in a folder that is named for its hash."""
        return self.path / "fleet-files"

    def tenant_folder(self, kind: str, tenant: str) -> Path:
        """Where a tenant's files of one kind are, such as its `heads`."""
        return self.path / kind / quote(tenant, safe="").replace(".", "%2E")

    def require(self) -> None:
        """So that a mistyped path is not taken for a node that holds nothing."""
        with explained(f"Cannot use {self.path} as a home"):
            if self.path.is_dir():
                held = list(self.path.iterdir())
                if not held or any(each.match(sign) for each in held for sign in _SIGNS_OF_A_HOME):
                    return
        raise StorageError(f"There is no home at {self.path}. Name it with --home.")

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Make the home if need be, and keep every other process out of it."""
        with ExitStack() as held:
            with explained(f"Cannot use {self.path} as a home"):
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
                try:
                    held.enter_context(flocked(self.path, fcntl.LOCK_EX | fcntl.LOCK_NB))
                except BlockingIOError:
                    raise StorageError(
                        f"Another gnusnode is using {self.path}. Stop it, or choose another --home."
                    ) from None
            yield


@contextmanager
def flocked(folder: Path, how: int) -> Iterator[None]:
    """Locking the folder itself needs no write, so it works on a read-only disk."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)


def make_folder(path: Path) -> None:
    """Every folder that it makes is private, since it may be the first to make the home."""
    with explained(f"Cannot make {path}"):
        for folder in reversed([each for each in (path, *path.parents) if not each.exists()]):
            folder.mkdir(mode=0o700, exist_ok=True)


def replace_file(path: Path, data: bytes) -> None:
    """Write a private file so that a power cut leaves the old bytes or the new."""
    _write_and_rename(path.with_name(path.name + ".new"), path, [data], 0o600)


def link_file(source: Path, path: Path) -> None:
    """Like `replace_file`, but it needs no free disk where the file system has hard links."""
    draft = path.with_name(path.name + ".new")
    draft.unlink(missing_ok=True)
    try:
        os.link(source, draft)
    except OSError:
        replace_file(path, source.read_bytes())
    else:
        draft.replace(path)
        draft.unlink(missing_ok=True)  # which is still there if the two were one file already


def delete_file(path: Path) -> None:
    with explained(f"Cannot delete {path}"):
        path.unlink(missing_ok=True)


def is_standard_output(path: Path) -> bool:
    """Whether it is `-`, or any name of the file that standard output goes to."""
    try:
        return path == Path("-") or os.path.samestat(path.stat(), os.fstat(1))
    except OSError:
        return False


def refuse_to_replace(path: Path, unless: Callable[[Path], bool] = lambda path: False) -> None:
    """Before an export. `unless` tells an earlier export of its kind, which it may replace."""
    with explained(f"Cannot write {path}"):
        holds_data = path.is_file() and path.stat().st_size and not is_standard_output(path)
        if holds_data and not unless(path):
            raise StorageError(f"{path} exists. Choose another name, or delete it.")


def write_output(path: Path, chunks: Iterable[bytes], mode: int = 0o600) -> None:
    """Write a file that the user named: whole or not at all, and touching no other.

    A link is followed. A pipe or a device is written to, and stays what it is.
    """
    with explained(f"Cannot write {path}"):
        if is_standard_output(path):  # Opening it anew would undo a `>>`.
            sys.stdout.buffer.writelines(chunks)
            sys.stdout.buffer.flush()
        elif path.exists() and not path.is_file():
            with path.open("wb") as stream:
                stream.writelines(chunks)
        else:
            target = path.resolve()
            draft = target.with_name(f".gnusnode-{os.urandom(8).hex()}")
            _write_and_rename(draft, target, chunks, mode)


def _write_and_rename(draft: Path, path: Path, chunks: Iterable[bytes], mode: int) -> None:
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if mode != 0o600:  # Some file systems refuse any change of mode.
                os.fchmod(file.fileno(), mode)  # whatever the umask
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def read_only() -> Iterator[None]:
    """For a command that only looks: opening a store then makes and repairs nothing."""
    token = READ_ONLY.set(True)
    try:
        yield
    finally:
        READ_ONLY.reset(token)


def refuse_newer(path: Path, found: int, known: int) -> None:
    if found > known:
        raise StorageError(
            f"{path} has format {found}, from a newer gnusnode; this one reads up to {known}. "
            "Upgrade, or choose another --home."
        )


def set_aside(path: Path, cause: str) -> None:
    """Move a damaged file out of the way, keeping the latest one for inspection."""
    if READ_ONLY.get():
        _warn("damaged file ignored", file=str(path), cause=cause)
        return
    kept = path.with_name(path.name + ".damaged")
    _warn("damaged file set aside", file=str(path), kept=str(kept), cause=cause)
    try:
        path.replace(kept)
    except OSError as error:
        _warn("cannot move damaged file", file=str(path), cause=error.strerror)


@dataclass(frozen=True)
class VersionedJsonFile(Generic[T]):
    """A small JSON file with a format version, whose contents the node can rebuild.

    Damage may leave valid JSON, so it has a checksum too. Whoever edits one by hand deletes that.
    """

    path: Path
    kind: type[T]  # whatever msgspec can convert a JSON object to
    version: int = 1

    def read(self) -> T | None:
        """The contents; None if the file is missing, or was damaged and is now set aside."""
        import msgspec  # `gnusnode status` has no use for it, and must start quickly.

        with explained(f"Cannot read {self.path}"):
            try:
                stored = json.loads(self.path.read_bytes())
                if "crc" in stored and stored.pop("crc") != _checksum(stored):
                    raise ValueError("its checksum is wrong")
                refuse_newer(self.path, stored["format"], self.version)
                del stored["format"]
                return msgspec.convert(stored, self.kind)
            except FileNotFoundError:
                return None
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                set_aside(self.path, repr(error))
                return None

    def write(self, contents: T) -> bool:
        """Whether it was stored. A full or read-only disk is logged, and stops nothing."""
        import msgspec

        stored = {"format": self.version} | msgspec.to_builtins(contents)
        try:
            replace_file(self.path, json.dumps({"crc": _checksum(stored)} | stored).encode())
        except OSError as error:
            _warn("cannot save", file=str(self.path), cause=error.strerror)
            return False
        return True


def _checksum(contents: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(contents).encode())
