"""Puts the manifest's specialists in a device's store, and takes them out. It needs no free disk.

A device may have a specialist of its own under a published name, as where `teach` ran. That is kept
aside when the manifest's replaces it, and comes back when the manifest no longer names one.

An empty file beside a specialist marks it as the manifest's. `rollout.json` says so too, but that
may be older than the specialist: the disk was full, or a backup was restored over the home.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import trio

from gnusnode.base.errors import explained
from gnusnode.base.home import link_file, make_folder
from gnusnode.fleet.manifest.applied import Placed
from gnusnode.teaching.specialists.store import SpecialistStore

Key = tuple[str, str]  # a tenant and a name


class Placement:
    """A store, and the record of what the manifest has put there."""

    def __init__(
        self, store: SpecialistStore, record: list[Placed], save: Callable[[], None]
    ) -> None:
        self._store, self._record, self._save = store, record, save
        for key, held in store.held.items():
            if self._mark(key, held.hash).exists():
                installed = self._placed(key).installed
                installed += {held.hash} - {*installed}

    def needs(self, key: Key, hash: str) -> bool:
        """Not if the device has replaced this very file since: the manifest lies beneath it."""
        held = self._store.held.get(key)
        if held is None or held.hash == hash:
            return held is None
        return self._placed(key).asked != hash or self._mark(key, held.hash).exists()

    async def install(self, key: Key, hash: str, file: Path) -> None:
        store, placed, held = self._store, self._placed(key), self._store.held.get(key)
        with explained(f"Cannot install {placed.name}"):
            if held and held.hash not in placed.installed:
                await trio.to_thread.run_sync(link_file, store.path(*key), self._aside(key))
        # Recorded first, so that after a kill the file is not taken for the device's own.
        placed.installed = [each for each in placed.installed if held and each == held.hash]
        placed.installed.append(hash)
        self._save()
        make_folder(store.path(*key).parent)
        self._set_mark(key, hash)
        await store.install(placed.tenant, file)

    def settle(self, key: Key, hash: str) -> bool:
        """For one that `needs` nothing. Returns whether the device's own choice overrides it."""
        placed, served = self._placed(key), self._store.held[key].hash == hash
        if served and hash in placed.installed:
            self._set_mark(key, hash)
            self._clear_marks(key, but=hash)
        if placed.asked != hash:
            placed.asked = hash
            self._save()
        return not served

    async def withdraw_all(self, but: Collection[Key]) -> None:
        for key in [(each.tenant, each.name) for each in self._record]:
            if key not in but:
                await self.withdraw(key)

    async def withdraw(self, key: Key) -> None:
        store, placed, aside = self._store, self._placed(key), trio.Path(self._aside(key))
        held = store.held.get(key)
        refused = placed.installed and store.path(*key) in store.refused
        if refused or (held and held.hash in placed.installed):
            if held and await aside.exists():
                await store.install(placed.tenant, Path(aside))
            else:
                await store.remove(*key)
        if held:
            await aside.unlink(missing_ok=True)
        self._clear_marks(key)
        self._record.remove(placed)
        self._save()

    def _placed(self, key: Key) -> Placed:
        for each in self._record:
            if (each.tenant, each.name) == key:
                return each
        self._record.append(Placed(*key))
        return self._record[-1]

    def _aside(self, key: Key) -> Path:
        return self._store.path(*key).with_suffix(".own.gguf")

    def _mark(self, key: Key, hash: str) -> Path:
        return self._store.path(*key).with_suffix(f".{hash[:16]}.fleet")

    def _set_mark(self, key: Key, hash: str) -> None:
        with suppress(OSError):
            self._mark(key, hash).touch(0o600, exist_ok=False)

    def _clear_marks(self, key: Key, but: str = "") -> None:
        pattern = self._mark(key, "*")
        with suppress(OSError):
            for mark in set(pattern.parent.glob(pattern.name)) - {self._mark(key, but)}:
                mark.unlink()
