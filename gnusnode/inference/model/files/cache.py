"""The cache of models that all homes share.

`KEY.gguf` is a finished model, and `KEY.json` says where it came from. A pull works in
`KEY.partial/` and moves the model out last, so an interruption leaves only what can be resumed.
"""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import structlog

from gnusnode.base.errors import ModelError
from gnusnode.base.home import VersionedJsonFile, flocked
from gnusnode.inference.model.files import names
from gnusnode.inference.model.files.names import Folder, Repository
from gnusnode.inference.model.progress import Progress, unreported

log = structlog.get_logger()

_CONVERTER = "2"  # The first did not read an embedding model's prompt, or its tokenizer's limit.
_MAX_REMEMBERED_FILES = 64


class DamagedModel(ModelError):
    """A cached model is not what was pulled."""


@dataclass(frozen=True)
class CachedModel:
    """One model in the cache, whole or not."""

    path: Path

    @property
    def record(self) -> VersionedJsonFile[dict[str, str]]:
        return VersionedJsonFile(self.path.with_suffix(".json"), dict[str, str])

    @property
    def workspace(self) -> Path:
        return self.path.with_suffix(".partial")

    @property
    def size_bytes(self) -> int:
        files = [self.path, *self.workspace.rglob("*")]
        return sum(file.stat().st_size for file in files if file.is_file())

    def fact(self, key: str) -> str:
        """Its `name`, `origin`, `converter` or `sha256`; empty if unknown."""
        return (self.record.read() or {}).get(key, "")

    def delete(self) -> None:
        self.path.unlink(missing_ok=True)
        shutil.rmtree(self.workspace, ignore_errors=True)
        self.record.path.unlink(missing_ok=True)


def cache_folder() -> Path:
    """`GNUSNODE_CACHE`, else the XDG cache folder."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("GNUSNODE_CACHE") or caches / "gnusnode").expanduser().absolute()


def resolve(name: str, progress: Progress | None = None) -> Path:
    """The GGUF file for a model's name, fetched and converted first if need be."""
    with _explained(name):
        source = names.parse(name)
        if isinstance(source, Path):
            return _checked(source)
        entry = _entry_for(source)
        if not entry.path.exists():
            with _locked():
                if not entry.path.exists():
                    _pull(name, source, entry, progress or unreported)
        return entry.path


def find(name: str) -> Path | None:
    """As `resolve`, but None where that would have to pull."""
    with _explained(name):
        source = names.parse(name)
        if isinstance(source, Path):
            return _checked(source)
        path = _entry_for(source).path
        return path if path.exists() else None


def repair(name: str, progress: Progress | None = None) -> Path:
    """As `resolve`, but read the whole of a cached model, and replace it if it is damaged."""
    entry = CachedModel(resolve(name, progress))
    with _explained(name):
        if _differs_from_pull(entry.path, _sha256(entry.path)):
            log.warning("replacing a damaged model", file=str(entry.path))
            entry.path.unlink()
    return resolve(name, progress)


def resolve_sound(name: str, progress: Progress | None = None) -> tuple[Path, bytes]:
    """The file and its fingerprint. Nobody visits a device, so damage is repaired unasked."""
    path = resolve(name, progress)
    try:
        return path, fingerprint(path)
    except DamagedModel:
        if isinstance(names.parse(name), Path):
            raise  # A file's name does not say where to pull it from.
        return path, fingerprint(repair(name, progress))


def convert_again(name: str, progress: Progress | None = None) -> None:
    """Replace what an older converter made, from the same commit. It stays if that fails."""
    source = names.parse(name)
    if isinstance(source, Path) or source in names.known().values():
        return
    entry = _entry_for(source)
    if entry.fact("converter") == _CONVERTER:
        return
    if isinstance(source, Repository):
        commit = entry.fact("origin").partition("@")[2].partition(":")[0]
        source = replace(source, revision=commit or source.revision)
    try:
        with _explained(name), _locked():
            _pull(name, source, entry, progress or unreported)
    except ModelError as error:
        log.warning("cannot convert the model again until the next start", cause=str(error))


def entries() -> list[CachedModel]:
    records = sorted((cache_folder() / "models").glob("*.json"))
    return [CachedModel(record.with_suffix(".gguf")) for record in records]


def remove(name: str) -> int:
    """Delete what the cache holds under this name, and return the bytes freed."""
    with _explained(name), _locked():
        found = [entry for entry in entries() if entry.fact("name") == name]
        if not found and not isinstance(source := names.parse(name), Path):
            found = [entry for entry in entries() if entry == _entry_for(source)]
        if not found:
            raise ModelError(f"{name} is not in the cache. `gnusnode model list` shows what is.")
        freed = sum(entry.size_bytes for entry in found)
        for entry in found:
            entry.delete()
        return freed


def fingerprint(path: Path) -> bytes:
    """The file's SHA-256, which is read again only after the file has changed."""
    with _explained(str(path)):
        status = path.stat()
        stamp = f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_ctime_ns}"
        file = cache_folder() / f"fingerprints-{os.getuid()}.json"
        record = VersionedJsonFile(file, dict[str, dict[str, str]])
        known = (record.read() or {}).get("files", {})
        digest = known.get(stamp) or _sha256(path)
    if _differs_from_pull(path, digest):
        raise DamagedModel(f"{path} has changed since its pull. `gnusnode model pull` repairs it.")
    if stamp not in known:
        with suppress(OSError):  # without a cache, each start reads the file
            cache_folder().mkdir(parents=True, exist_ok=True)
        record.write({"files": dict([*known.items(), (stamp, digest)][-_MAX_REMEMBERED_FILES:])})
    return bytes.fromhex(digest)


def _entry_for(source: Folder | Repository) -> CachedModel:
    return CachedModel(cache_folder() / "models" / f"{names.cache_key(source)}.gguf")


def _pull(name: str, source: Folder | Repository, entry: CachedModel, progress: Progress) -> None:
    entry.workspace.mkdir(exist_ok=True)
    if not entry.path.exists():
        entry.record.write({"name": name})
    try:
        made, origin = _make_gguf(source, entry.workspace, progress)
    except BaseException:
        if not entry.size_bytes:
            entry.delete()
        raise
    try:
        with open(_checked(made), "rb") as file:
            os.fsync(file.fileno())
    except ModelError:
        entry.delete()
        raise
    facts = {"name": name, "origin": origin, "converter": _CONVERTER, "sha256": _sha256(made)}
    entry.record.write(facts)
    with suppress(OSError):
        entry.record.path.chmod(0o644)  # a service may read what an administrator pulled
    made.replace(entry.path)
    shutil.rmtree(entry.workspace)
    for older in entries():
        if older != entry and older.fact("name") == name:
            older.delete()


def _make_gguf(source: Folder | Repository, folder: Path, progress: Progress) -> tuple[Path, str]:
    """A GGUF file somewhere in `folder`, and where it came from."""
    # Imported here, so that finding a cached model loads neither numpy nor an HTTP client.
    from gnusnode.inference.model.files import convert, hub

    if isinstance(source, Folder):
        found, origin = source.path, str(source.path)
    else:
        found, origin = hub.download(source, folder, progress)
    if found.is_file():
        return found, origin
    made = folder / "converted"
    convert.convert(found, made, names.PRECISIONS[names.precision(source.variant)], progress)
    return made, origin


def _checked(path: Path) -> Path:
    with open(path, "rb") as file:
        if file.read(4) != b"GGUF":
            raise ModelError(f"{path} is not a GGUF file. For a checkpoint, name its folder.")
    return path


def _sha256(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _differs_from_pull(path: Path, digest: str) -> bool:
    return CachedModel(path) in entries() and CachedModel(path).fact("sha256") not in ("", digest)


@contextmanager
def _locked() -> Iterator[None]:
    """Wait until no other process is changing the cache."""
    models = cache_folder() / "models"
    models.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        try:
            held.enter_context(flocked(models, fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            log.info("waiting for another pull", cache=str(models))
            held.enter_context(flocked(models, fcntl.LOCK_EX))
        yield


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = error.filename or cache_folder()
        raise ModelError(f"Cannot use {place} for {name}: {error.strerror or error}.") from None
