"""The model that a home runs when none is named.

What a home has learned is bound to its model, so a home keeps the one that it last served, whatever
the default has become since.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import structlog
from msgspec import Struct

from gnusnode.base.constants import Json
from gnusnode.base.errors import ModelError
from gnusnode.base.home import Home, VersionedJsonFile
from gnusnode.inference.model.files import cache, names
from gnusnode.inference.model.settings import AUTO, DEFAULT_MODEL, ModelSettings

log = structlog.get_logger()

FORMER_DEFAULT = "smollm2-360m"  # of release 0.1.0


class KeptModel(Struct):
    """The contents of `model.json`."""

    name: str | None = None


def choose_model(settings: ModelSettings, home: Home, usual: str | None = None) -> ModelSettings:
    """The settings, with a model in place of `auto`. `usual` is the one that most members run.

    A manifest's model is a setting, and so comes before all of these. The call blocks, since a new
    home may have to find out whether the hub can be reached.
    """
    if settings.name != AUTO:
        return settings
    name = kept_model(home) or settings.default or _if_safe(usual) or _cached_if_offline()
    return replace(settings, name=name or DEFAULT_MODEL)


def has_model(home: Home) -> bool:
    """Whether `auto` stands for a model that is on the disk."""
    kept = kept_model(home)
    return kept is not None and cache.find(kept) is not None


def is_from_manifest(home: Home, name: str | None) -> bool:
    return name is not None and Path(name).is_relative_to(home.fleet_files)


def keep_model(home: Home, name: str) -> None:
    """Make `auto` stand for the model that is served.

    A manifest's never displaces the home's own, which is thus there again after a rollback.
    """
    has_own = has_model(home) and not is_from_manifest(home, kept_model(home))
    if not (has_own and is_from_manifest(home, name)):
        record_model(home, name)


def kept_model(home: Home) -> str | None:
    """The model that the home last ran; None if it has run none, or that one's file is gone."""
    record = _record(home).read()
    name = _inferred(home) if record is None else record.name
    if name is None:
        return None
    try:
        names.parse(name)
    except ModelError as error:
        log.warning("this home's last model is gone", cause=str(error))
        return None
    return name


def record_model(home: Home, name: str | None) -> None:
    """None records that the home has no model yet, whichever ones commands have tried in it."""
    record = _record(home)
    if record.read() != KeptModel(name):
        record.write(KeptModel(name))


def _record(home: Home) -> VersionedJsonFile[KeptModel]:
    return VersionedJsonFile(home.path / "model.json", KeptModel)


def _inferred(home: Home) -> str | None:
    """Release 0.1.0 noted only the model's file name and fingerprint, beside its measurements."""
    kernels = VersionedJsonFile(home.path / "kernels.json", Json)
    costs = VersionedJsonFile(home.path / "costs.json", Json)
    if not (kernels.path.exists() or costs.path.exists()):
        return None
    cached = [entry for entry in cache.entries() if entry.fact("sha256")]
    files = {entry.path.name: entry.fact("name") for entry in cached}
    files |= {f"{names.cache_key(source)}.gguf": name for name, source in names.known().items()}
    fingerprints = {entry.fact("sha256")[:16]: entry.fact("name") for entry in cached}
    with suppress(LookupError, TypeError):
        return files[(kernels.read() or {})["circumstances"][0]]
    with suppress(LookupError, TypeError):
        return fingerprints[(costs.read() or {})["for"][:16]]
    return FORMER_DEFAULT  # which that release would run now


def _if_safe(name: str | None) -> str | None:
    """A peer's word is not enough to open a path or to download from any repository."""
    if name is None or name in names.known() or name in _cached():
        return name
    log.warning("the fleet runs a model that only model.name can choose", model=name)
    return None


def _cached_if_offline() -> str | None:
    cached = _cached()
    if not cached or cache.find(DEFAULT_MODEL):
        return None
    from gnusnode.inference.model.files import hub  # Its HTTP client is slow to import.

    if hub.is_reachable(names.KNOWN[DEFAULT_MODEL]):
        return None
    name = FORMER_DEFAULT if cache.find(FORMER_DEFAULT) else cached[-1]
    log.warning("cannot fetch the default model; using a cached one", model=name)
    return name


def _cached() -> list[str]:
    """The names of the cached language models, the latest pull last."""
    whole = [entry for entry in cache.entries() if entry.path.exists()]
    whole.sort(key=lambda entry: entry.path.stat().st_mtime)
    found = [entry.fact("name") for entry in whole]
    return [name for name in found if name and not name.startswith(names.EMBEDDING_MODEL)]
