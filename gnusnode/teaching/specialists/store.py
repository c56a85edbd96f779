"""The specialists that a node holds: their files in the home, and their adapters in the engine.

A tenant's folder has NAME.gguf, which is served, and NAME.previous.gguf, which `rollback` restores.
Each card's outline is kept apart too, so that a file's job is still known if the file is destroyed.
"""

import filecmp
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

import msgspec
import structlog
import trio

from gnusnode.base.constants import MB, Json
from gnusnode.base.errors import BadRequest, ModelError, StorageError
from gnusnode.base.home import Home, delete_file, link_file, make_folder, replace_file
from gnusnode.inference.drafters.heads.head import Head
from gnusnode.inference.drafters.heads.store import HeadStore
from gnusnode.inference.engine.engine import Engine
from gnusnode.inference.model.default import kept_model
from gnusnode.inference.model.files import cache
from gnusnode.inference.model.forward import Adapter
from gnusnode.inference.model.heap import trim_heap
from gnusnode.inference.model.loading import public_name
from gnusnode.inference.model.sentence_encoder import ENCODER_BYTES
from gnusnode.inference.model.settings import AUTO, ModelSettings
from gnusnode.inference.output_head.head import OutputHead, unpack_head
from gnusnode.teaching.specialists.card import (
    Card,
    hash_of,
    outline,
    read_outline,
    read_specialist,
)
from gnusnode.teaching.specialists.matching import leave_to_owners
from gnusnode.teaching.specialists.settings import SpecialistSettings
from gnusnode.teaching.specialists.taught_folder import Part, TaughtFolder

log = structlog.get_logger()

FOLDER = "specialists"
OUTLINES = "jobs"

# How a request reached a specialist; or that it resembled the job and got the bare model.
Match = Literal["named", "exact", "near", "missed"]


@dataclass(frozen=True)
class Specialist:
    """A loaded specialist."""

    tenant: str
    card: Card
    hash: str  # the file's SHA-256, in hex
    size_bytes: int  # without the encoder, which all share
    adapter: Adapter | None  # None if the file has none, or the store no engine
    head: Head | None = None
    output_head: OutputHead | None = None

    def describe(self) -> Json:
        card = self.card
        return {
            "name": card.name,
            "version": card.version,
            "tenant": self.tenant,
            "hash": self.hash,
            "bytes": self.size_bytes,
            "created": card.created,
            "families": len(card.families),
            "calibrated": card.calibration is not None,
            "has_head": bool(self.head or card.head),
            "report": card.report,
        }


@dataclass(frozen=True)
class UnloadedModel:
    """What can be known of a home's model without loading it."""

    name: str
    path: Path
    size_bytes: int
    fingerprint: bytes
    settings: ModelSettings

    @classmethod
    def find(cls, home: Home, settings: ModelSettings) -> "UnloadedModel | None":
        """None if the home has yet to choose one, or to pull it."""
        name = kept_model(home) if settings.name == AUTO else settings.name
        path = cache.find(name) if name and name != "none" else None
        if not (name and path):
            return None
        size, fingerprint = path.stat().st_size, cache.fingerprint(path)
        return cls(public_name(name), path, size, fingerprint, replace(settings, name=name))


class SpecialistStore:
    """Loads, installs and removes specialists. Requests go on while it does."""

    def __init__(
        self,
        home: Home,
        settings: SpecialistSettings,
        engine: Engine | UnloadedModel | None,
        on_installed: Callable[[Specialist], None] = lambda specialist: None,
        heads: HeadStore | None = None,
    ) -> None:
        """With no engine it checks and lists the files, and serves nothing."""
        self.held: Mapping[tuple[str, str], Specialist] = {}  # by tenant and name
        self.refused: dict[Path, str] = {}  # files in the home that are not served, and why
        self.awaited: set[tuple[str, str]] = set()  # that the fleet's manifest names
        self.matches: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self._refused_cards: dict[Path, Card] = {}
        self.budget_bytes = settings.budget_mb * MB
        self.max_file_bytes = self.budget_bytes + ENCODER_BYTES
        self._home = home
        self._engine = engine if isinstance(engine, Engine) else None
        self._model = engine.model if isinstance(engine, Engine) else engine
        self._heads = heads
        self._on_installed = on_installed
        self._changing = trio.Lock()

    def of(self, tenant: str) -> list[Specialist]:
        """A tenant's specialists, the latest taught first."""
        own = (each for each in self.held.values() if each.tenant == tenant)
        return sorted(own, key=lambda each: (each.card.created, each.card.name), reverse=True)

    def describe(self) -> list[Json]:
        none: Json = dict.fromkeys(get_args(Match), 0)
        return [self.held[key].describe() | none | self.matches[key] for key in sorted(self.held)]

    def names(self, tenant: str) -> set[str]:
        """Of those that are refused or awaited too."""
        folder = self._home.tenant_folder(FOLDER, tenant)
        refused = {path.stem for path in self.refused if path.parent == folder}
        return refused | {name for owner, name in (*self.held, *self.awaited) if owner == tenant}

    def cards(self, tenant: str) -> list[Card]:
        """The latest taught first, with those of refused files."""
        folder, cards = self._home.tenant_folder(FOLDER, tenant), self._refused_cards
        found = [cards[path] for path in cards.keys() & self.refused if path.parent == folder]
        found += [each.card for each in self.of(tenant)]
        return sorted(found, key=lambda card: (card.created, card.name), reverse=True)

    def is_word(self, text: str) -> bool:
        """The model's vocabulary serves as a dictionary: a common word is one token of it."""
        if self._engine is None:
            return False
        encode = self._engine.model.tokenizer.encode
        return any(len(encode(f" {form}")) == 1 for form in (text, text.title()))

    def get(self, tenant: str, name: str) -> Specialist:
        if (tenant, name) not in self.held:
            names = ", ".join(each.card.name for each in self.of(tenant)) or "none"
            message = f"There is no specialist {name[:100]!r}. The tenant {tenant} has: {names}."
            raise BadRequest(message, param="gnus.specialist", code="specialist_not_found")
        return self.held[tenant, name]

    def path(self, tenant: str, name: str) -> Path:
        return self._home.tenant_folder(FOLDER, tenant) / f"{name}.gguf"

    def previous(self, tenant: str, name: str) -> Path:
        return self.path(tenant, name).with_suffix(".previous.gguf")

    def taught(self, tenant: str, name: str) -> TaughtFolder:
        self._require_file(tenant, name)
        key = tenant, name
        return TaughtFolder(self.path(*key), self.previous(*key), key not in self.held)

    async def keep_taught(
        self, specialist: Specialist, part: Part, chunks: Iterable[bytes]
    ) -> None:
        """The chunks are taken in a thread."""
        async with self._changing:
            folder = self.taught(specialist.tenant, specialist.card.name)
            await trio.to_thread.run_sync(folder.keep, part, specialist.hash, chunks)

    def next_version(self, tenant: str, name: str) -> int:
        """Above the previous version's too, which is the higher one after a rollback."""
        versions = [0]
        for path in self.path(tenant, name), self.previous(tenant, name):
            with suppress(ModelError):
                card, _ = read_specialist(path)
                versions.append(card.version if card else 0)
        return max(versions) + 1

    async def load_all(self, tenants: Iterable[str]) -> None:
        """A file that cannot be served stays where it is, and is listed in `refused`."""
        for tenant in tenants:
            for path in sorted(self._home.tenant_folder(FOLDER, tenant).glob("*.gguf")):
                if "." in path.stem:
                    continue
                try:
                    async with self._swap_in(tenant, path) as specialist:
                        if path != (proper := self.path(tenant, specialist.card.name)):
                            raise ModelError(f"{path} must be named {proper.name}.")
                except ModelError as error:
                    self.refused[path] = str(error)
                    if card := await trio.to_thread.run_sync(self._read_outline, tenant, path):
                        self._refused_cards[path] = replace(card, name=path.stem)
                    log.warning("specialist refused", cause=str(error))

    async def install(self, tenant: str, data: bytes | Path) -> Specialist:
        """Serve a file in place of the specialist of its name, which is kept for a rollback.

        A file in the home is linked, and so needs no free disk. Raises `ModelError` or
        `StorageError`, and then nothing has changed.
        """
        incoming = self._home.tenant_folder(FOLDER, tenant) / "incoming.tmp"
        async with self._changing:
            try:
                await trio.to_thread.run_sync(make_folder, incoming.parent)
                if isinstance(data, Path):
                    await trio.to_thread.run_sync(link_file, data, incoming)
                else:
                    await trio.to_thread.run_sync(replace_file, incoming, data)
                async with self._swap_in(tenant, incoming) as specialist:
                    self._refuse_takeover(specialist)
                    await trio.to_thread.run_sync(self._put_in_place, specialist, incoming)
            except OSError as error:
                raise StorageError(f"Cannot write {incoming.parent}: {error.strerror}.") from None
            except ModelError as error:
                raise ModelError(str(error).replace(str(incoming), "The file")) from None
            finally:
                await trio.to_thread.run_sync(delete_file, incoming)
        self._on_installed(specialist)
        return specialist

    async def rollback(self, tenant: str, name: str) -> Specialist:
        """Serve the previous version. A second rollback undoes the first."""
        self._require_file(tenant, name)
        if not await trio.Path(self.previous(tenant, name)).exists():
            raise BadRequest(
                f"{name} has no earlier version. `gnusnode specialist remove {name}` gives its "
                "requests back to the bare model."
            )
        return await self.install(tenant, self.previous(tenant, name))

    async def remove(self, tenant: str, name: str) -> None:
        """Delete both versions and their examples, also of a specialist that was refused."""
        async with self._changing:
            key = tenant, name
            await trio.to_thread.run_sync(self.taught(*key).erase)
            for path in self.previous(*key), self.path(*key), self._outline(*key):
                await trio.to_thread.run_sync(delete_file, path)
            self.refused.pop(self.path(tenant, name), None)
            await self._unload(tenant, name)

    async def forget(self, tenant: str) -> None:
        """Unload a tenant's specialists, whose folder is about to be erased."""
        async with self._changing:
            for specialist in self.of(tenant):
                await self._unload(tenant, specialist.card.name)
            folder = self._home.tenant_folder(FOLDER, tenant)
            self.refused = {
                path: why for path, why in self.refused.items() if path.parent != folder
            }

    @asynccontextmanager
    async def _swap_in(self, tenant: str, path: Path) -> AsyncIterator[Specialist]:
        """Load a file, and serve it once the block has ended without an error."""
        card, digest, size, has_adapter = await trio.to_thread.run_sync(self._check, tenant, path)
        head = await trio.to_thread.run_sync(self._load_head, card, digest)
        output_head = unpack_head(card.output_head) if card.output_head else None
        adapter = None
        if self._engine:
            adapter = await self._engine.load_adapter(path) if has_adapter else None
            card = replace(card, head=None, output_head=None)  # which are loaded now, and large
        specialist = Specialist(tenant, card, digest, size, adapter, head, output_head)
        dropped: Specialist | None = specialist
        with trio.CancelScope(shield=True):  # The file and the adapter must change together.
            try:
                yield specialist
                dropped = self.held.get((tenant, card.name))
                self.held = {**self.held, (tenant, card.name): specialist}
                self.matches.pop((tenant, card.name), None)
                self.refused.pop(self.path(tenant, card.name), None)
                if self._engine:
                    await trio.to_thread.run_sync(self._keep_outline, specialist)
            finally:
                await self._free(dropped)
                trim_heap()  # loading takes several times the memory that a specialist keeps

    def _refuse_takeover(self, specialist: Specialist) -> None:
        card = specialist.card
        served = [each.card for each in self.of(specialist.tenant)]
        _, owners = leave_to_owners(card, served)
        for other in served:
            if other.name in owners and (other.created, other.name) < (card.created, card.name):
                raise ModelError(
                    f"{card.name} would take over requests that {other.name} answers. "
                    f"Remove {other.name} first."
                )

    def _outline(self, tenant: str, name: str) -> Path:
        return self._home.tenant_folder(OUTLINES, tenant) / f"{name}.json"

    def _keep_outline(self, specialist: Specialist) -> None:
        path = self._outline(specialist.tenant, specialist.card.name)
        data = msgspec.json.encode(outline(specialist.card))
        with suppress(OSError):  # A full disk must not stop a specialist that is whole.
            if not (path.exists() and path.read_bytes() == data):
                make_folder(path.parent)
                replace_file(path, data)

    def _read_outline(self, tenant: str, path: Path) -> Card | None:
        try:
            return msgspec.json.decode(self._outline(tenant, path.stem).read_bytes(), type=Card)
        except (OSError, msgspec.DecodeError):
            return read_outline(path)

    def _check(self, tenant: str, path: Path) -> tuple[Card, str, int, bool]:
        model = self._model
        card, weights = read_specialist(path)
        if card is None:
            raise ModelError(f"{path} is a plain LoRA. Add it with `gnusnode specialist import`.")
        if model and card.model != model.fingerprint.hex():
            raise ModelError(
                f"{card.name} was taught on another model than {model.name}, or at another "
                "precision. Teach it again on this one."
            )
        size = path.stat().st_size - (ENCODER_BYTES if card.needs_encoder else 0)
        others = (each for key, each in self.held.items() if key != (tenant, card.name))
        if size + sum(each.size_bytes for each in others) > self.budget_bytes:
            raise ModelError(
                f"{card.name} takes {size / MB:.1f} MB, which would exceed specialists.budget_mb "
                f"({self.budget_bytes // MB}). Remove a specialist, or raise the budget."
            )
        return card, hash_of(path), size, weights is not None

    def _load_head(self, card: Card, digest: str) -> Head | None:
        """A head changes only the speed, so a specialist is served without one that is refused."""
        if not (card.head and self._heads):
            return None
        try:
            return self._heads.of_specialists.setdefault(digest, self._heads.parse(card.head))
        except ModelError as error:
            log.warning("head refused", specialist=card.name, cause=str(error))
            return None

    def _put_in_place(self, specialist: Specialist, incoming: Path) -> None:
        """In an order that leaves a whole file under the served name at every moment."""
        key = specialist.tenant, specialist.card.name
        path, previous = self.path(*key), self.previous(*key)
        # A file that was refused may be sound, or may not be: it displaces no previous version.
        kept = key in self.held or not previous.exists()
        if key in self.held and specialist.card.is_later_stage_of(self.held[key].card):
            kept = False
        if kept and path.exists() and not filecmp.cmp(path, incoming, shallow=False):
            link_file(path, previous)
        incoming.replace(path)

    def _require_file(self, tenant: str, name: str) -> None:
        if self.path(tenant, name) not in self.refused:
            self.get(tenant, name)

    async def _unload(self, tenant: str, name: str) -> None:
        dropped = self.held.get((tenant, name))
        self.matches.pop((tenant, name), None)
        self.held = {key: each for key, each in self.held.items() if each is not dropped}
        await self._free(dropped)

    async def _free(self, dropped: Specialist | None) -> None:
        if self._engine and dropped and dropped.adapter:
            await self._engine.unload_adapter(dropped.adapter)
