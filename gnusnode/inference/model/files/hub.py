"""Fetch one revision of a repository from the Hugging Face hub.

The hub's client finds files and handles tokens, mirrors and proxies. It discards a download that
was interrupted, so the transfer itself is done here.
"""

import hashlib
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from time import sleep
from typing import TypeVar

import httpx2
import huggingface_hub
import structlog
from huggingface_hub import constants, errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    parse_ratelimit_headers,
)

from gnusnode.base.errors import ModelError
from gnusnode.inference.model.files.convert import read_config
from gnusnode.inference.model.files.names import Repository, precision
from gnusnode.inference.model.progress import Progress

log = structlog.get_logger()

_CHECKPOINT_FILE = re.compile(
    r"tokenizer(_config)?\.json|generation_config\.json|chat_template\.jinja"
    r"|modules\.json|sentence_bert_config\.json|config_sentence_transformers\.json"
    r"|\d+_Pooling/config\.json|model[\w-]*\.safetensors"
)
_PREFERRED_GGUF = ("q5_0", "q4_0", "q8_0", "q4_k_m")
_SPLIT_GGUF = re.compile(r"-\d{5}-of-\d{5}\.gguf$")
_LOOKUP_TIMEOUT_S = 30
_PROBE_TIMEOUT_S = 10
_ATTEMPTS = 6  # in a row that get no further
_PAUSES_S = (0, *(2**doublings for doublings in range(_ATTEMPTS - 2)))
_MAX_PAUSE_S = 310  # the hub counts requests in windows of five minutes
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_FAULTS = (httpx2.HTTPError, errors.HfHubHTTPError, errors.OfflineModeIsEnabled)

T = TypeVar("T")


@dataclass(frozen=True)
class Snapshot:
    """A repository, pinned to one commit."""

    repository: str
    commit: str
    files: tuple[str, ...]

    def checkpoint_files(self) -> list[str]:
        """What a conversion reads besides `config.json`; nothing if there are no weights."""
        wanted = [file for file in self.files if _CHECKPOINT_FILE.fullmatch(file)]
        return wanted if any(file.endswith(".safetensors") for file in wanted) else []

    def gguf_file(self, variant: str | None) -> str | None:
        """The GGUF file that `variant` names; None if the checkpoint should be converted."""
        files = [file for file in self.files if file.endswith(".gguf") and "mmproj" not in file]
        named = _containing(files, variant) if variant else []
        if not named and self.checkpoint_files():
            return None
        if not files:
            raise ModelError(f"{self.repository} has neither safetensors weights nor a GGUF file.")
        if not variant:
            named = next(filter(None, (_containing(files, tag) for tag in _PREFERRED_GGUF)), files)
        if any(_SPLIT_GGUF.search(file) for file in named):
            raise ModelError(f"{named[0]} is one part of a split model. Name a model in one file.")
        if len(named) != 1:
            raise ModelError(f"Write {self.repository}:FILE, with one of {', '.join(files)}.")
        return named[0]

    def fetch(self, file: str, folder: Path, progress: Progress) -> Path:
        """Download into `folder`, going on from whatever an earlier call left there."""
        # Any other path that the hub gives is cut to its name, so that it stays in the folder.
        target = folder / (file if _CHECKPOINT_FILE.fullmatch(file) else PurePosixPath(file).name)
        if target.exists():
            return target
        target.parent.mkdir(exist_ok=True)
        partial = target.with_name(target.name + ".part")
        url = huggingface_hub.hf_hub_url(self.repository, file, revision=self.commit)
        with _explained(self.repository):
            remote = _retried(
                lambda: huggingface_hub.get_hf_file_metadata(url, timeout=_LOOKUP_TIMEOUT_S)
            )
            if remote.size is None or remote.etag is None:
                raise ModelError(f"The hub gives no size or checksum for {file}.")
            _download(url, partial, remote.size, f"Fetching {target.name}", progress)
        if not _has_checksum(partial, remote.etag):
            partial.unlink()
            raise ModelError(f"{file} arrived damaged: its checksum is wrong. Pull it again.")
        return partial.replace(target)


def download(source: Repository, workspace: Path, progress: Progress) -> tuple[Path, str]:
    """A GGUF file or a checkpoint's folder somewhere in `workspace`, and where it came from."""
    snapshot = _look_up(source)
    origin = f"{snapshot.repository}@{snapshot.commit}"
    folder = workspace / snapshot.commit
    if not folder.exists():  # the branch may have moved since an interrupted pull
        shutil.rmtree(workspace)
        folder.mkdir(parents=True)
    if file := snapshot.gguf_file(source.variant):
        return snapshot.fetch(file, folder, progress), f"{origin}:{file}"
    # Refuse what cannot be converted before the weights are fetched.
    precision(source.variant)
    config = snapshot.fetch("config.json", folder, progress)
    try:
        read_config(folder)
    except ModelError:
        config.unlink()
        raise
    for file in snapshot.checkpoint_files():
        snapshot.fetch(file, folder, progress)
    return folder, origin


def _look_up(source: Repository) -> Snapshot:
    with _explained(source.id):
        info = _retried(lambda: _model_info(source, _LOOKUP_TIMEOUT_S))
    if not re.fullmatch("[0-9a-f]{40}", info.sha or ""):
        raise ModelError(f"The hub names no commit for {source.id}.")
    return Snapshot(source.id, str(info.sha), tuple(file.rfilename for file in info.siblings or ()))


def is_reachable(source: Repository) -> bool:
    """Whether the hub answers for it now. One that asks for patience does."""
    try:
        _model_info(source, _PROBE_TIMEOUT_S)
    except _FAULTS as error:
        return _status(error) == 429
    return True


def _model_info(source: Repository, timeout_s: float) -> huggingface_hub.ModelInfo:
    api = huggingface_hub.HfApi()
    return api.model_info(source.id, revision=source.revision, timeout=timeout_s)


def _containing(files: list[str], tag: str) -> list[str]:
    word = re.compile(rf"(^|[-_./]){re.escape(tag)}(\.gguf|$|-)", re.IGNORECASE)
    return [file for file in files if word.search(file)]


def _download(url: str, partial: Path, size: int, stage: str, progress: Progress) -> None:
    partial.touch()

    def fetched() -> int:
        return partial.stat().st_size

    def attempt() -> None:
        if fetched() < size:
            _append_rest(url, partial, size, stage, progress)
        if fetched() < size:  # a reply that states no length ends without an error when it is cut
            raise httpx2.ReadError("the connection closed early")

    _retried(attempt, fetched)


def _retried(attempt: Callable[[], T], reached: Callable[[], int] = lambda: 0) -> T:
    """Try again after a fault that may pass. An attempt that has `reached` further is free."""
    furthest, pauses = reached(), iter(_PAUSES_S)
    while True:
        try:
            return attempt()
        except _FAULTS as error:
            cut_off = isinstance(error, httpx2.TransportError)
            if not cut_off and _status(error) not in _PASSING_STATUSES:
                raise
            if reached() > furthest:
                furthest, pauses = reached(), iter(_PAUSES_S)
            pause_s, asked_s = next(pauses, None), _asked_pause_s(error)
            if pause_s is None or asked_s > _MAX_PAUSE_S:
                raise
            if pause_s := max(pause_s, asked_s):
                log.info("waiting to ask the hub again", seconds=pause_s, status=_status(error))
                sleep(pause_s)


def _status(error: Exception) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _asked_pause_s(error: Exception) -> int:
    if not isinstance(error, errors.HfHubHTTPError):
        return 0
    headers = error.response.headers
    if _status(error) == 429 and (limit := parse_ratelimit_headers(headers)):
        return int(limit.reset_in_seconds) + 1
    asked = headers.get("Retry-After", "")
    return int(asked) if asked.isdecimal() else 0


def _append_rest(url: str, partial: Path, size: int, stage: str, progress: Progress) -> None:
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    if have := partial.stat().st_size:
        headers["Range"] = f"bytes={have}-"
    with huggingface_hub.get_session().stream(
        "GET",
        url,
        headers=headers,
        follow_redirects=True,
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
    ) as response:
        huggingface_hub.hf_raise_for_status(response)
        with open(partial, "ab" if response.status_code == 206 else "wb") as file:
            for chunk in response.iter_bytes():
                file.write(chunk)
                if file.tell() > size:
                    return  # and fail the checksum
                progress(stage, file.tell(), size)


def _has_checksum(path: Path, etag: str) -> bool:
    """The hub tags large files with their SHA-256, and small ones as git does."""
    git_blob = b"blob %d\0" % path.stat().st_size
    start = hashlib.sha256() if len(etag) == 64 else hashlib.sha1(git_blob, usedforsecurity=False)
    with open(path, "rb") as file:
        return hashlib.file_digest(file, lambda: start).hexdigest() == etag


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    try:
        yield
    except errors.RevisionNotFoundError:
        raise ModelError(f"{repository} has no such revision.") from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        advice = "Check the name; a gated model needs HF_TOKEN." if status < 429 else "Try later."
        raise ModelError(f"The hub answers {status} for {repository}. {advice}") from None
    except errors.HFValidationError as error:
        raise ModelError(str(error)) from None
    except (httpx2.HTTPError, errors.OfflineModeIsEnabled) as error:
        raise ModelError(
            f"Cannot fetch {repository} from {constants.ENDPOINT}: {error}. "
            "Another pull will go on from here. Without a network, name a GGUF file."
        ) from None
