"""Puts the manifest's specialists into the device's store, and takes them out again.

A device may have one of its own under the same name, as where `teach` ran. That is kept aside when
the manifest's replaces it, and comes back when the manifest no longer names one.
"""

from collections.abc import Callable
from pathlib import Path

import trio

from gnusnode.errors import StorageError
from gnusnode.fleet.manifest.applied import Placed
from gnusnode.home import replace_file
from gnusnode.specialists.store import SpecialistStore


def needs(store: SpecialistStore, placed: Placed, hash: str) -> bool:
    """Not if the device has replaced this very file since, since the manifest lies beneath it."""
    held = store.held.get((placed.tenant, placed.name))
    return held is None or hash not in (held.hash, placed.asked)


async def install(
    store: SpecialistStore, placed: Placed, hash: str, file: Path, save: Callable[[], None]
) -> None:
    key = placed.tenant, placed.name
    held = store.held.get(key)
    try:
        if held and held.hash not in placed.installed:
            own = await trio.Path(store.path(*key)).read_bytes()
            await trio.to_thread.run_sync(replace_file, _aside(store, placed), own)
        data = await trio.Path(file).read_bytes()
    except OSError as error:
        raise StorageError(f"Cannot install {placed.name}: {error.strerror}.") from None
    # Saved first, so that after a kill the file is not taken for the device's own.
    placed.installed = [each for each in placed.installed if held and each == held.hash] + [hash]
    save()
    await store.install(placed.tenant, data)


async def withdraw(store: SpecialistStore, placed: Placed) -> None:
    key, aside = (placed.tenant, placed.name), trio.Path(_aside(store, placed))
    held = store.held.get(key)
    refused = placed.installed and store.path(*key) in store.refused
    if refused or (held and held.hash in placed.installed):
        if held and await aside.exists():
            await store.install(placed.tenant, await aside.read_bytes())
        else:
            await store.remove(*key)
    if held:
        await aside.unlink(missing_ok=True)


def _aside(store: SpecialistStore, placed: Placed) -> Path:
    return store.path(placed.tenant, placed.name).with_suffix(".own.gguf")
