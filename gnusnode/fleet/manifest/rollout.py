"""Makes this device run what the manifest asks of it: check, fetch, try, and report.

A device may have a specialist of its own under a published name, as where `teach` ran. That is kept
aside when the manifest's replaces it, and comes back when the manifest no longer names one.
"""

import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

import structlog
import trio

from gnusnode.base.constants import MB
from gnusnode.base.errors import (
    GnusError,
    ModelError,
    SettingError,
    StorageError,
    explained,
    first_error,
)
from gnusnode.base.home import Home, replace_file
from gnusnode.base.limits import Backoff
from gnusnode.base.wakeup import Wakeup
from gnusnode.fleet.manifest.applied import Applied, FleetLayer, Placed, read_applied, write_applied
from gnusnode.fleet.manifest.document import MODEL, Manifest, Plan, SpecialistFile
from gnusnode.fleet.manifest.exchange import Ledger
from gnusnode.fleet.manifest.files import FleetFiles
from gnusnode.fleet.status.messages import MAX_OVERRIDDEN, RolloutState, as_cause
from gnusnode.inference.model.loading import Model
from gnusnode.swarm.files.chunked_file import ChunkedFile, FileId
from gnusnode.swarm.peer_network import PeerNetwork
from gnusnode.swarm.protocol.network import Unreachable
from gnusnode.teaching.specialists.store import SpecialistStore

log = structlog.get_logger()

FIRST_RETRY_S, LAST_RETRY_S = 2.0, 600.0  # after the disk refused
MAX_TRIES = 2  # of one manifest, that the process did not survive
GIVE_WAY_S = 20.0  # without a chunk of a specialist, after which what waits behind it goes first


class Checked(NamedTuple):
    overridden: frozenset[str]  # the keys that the device sets itself
    model_budget_mb: int | None


class Target(Protocol):
    """The node, as a rollout changes it."""

    @property
    def layer(self) -> FleetLayer: ...

    @property
    def labels(self) -> tuple[str, ...]: ...

    @property
    def model(self) -> Model | None: ...

    def check(self, layer: FleetLayer) -> Checked:
        """Raises `SettingError`."""

    async def run_with(self, layer: FleetLayer) -> None:
        """Serve with it from now on. If it raises, the node serves as it did."""

    def specialists(self) -> AbstractAsyncContextManager[SpecialistStore | None]:
        """The store, which no reload replaces during the block."""


class Rollout:
    """The task that follows the manifest in force."""

    def __init__(
        self,
        home: Home,
        swarm_mark: str,
        network: PeerNetwork,
        ledger: Ledger,
        files: FleetFiles,
        target: Target,
    ) -> None:
        self._home, self._network, self._target = home, network, target
        self._ledger, self._files = ledger, files
        self._applied = read_applied(home)
        if self._applied.swarm != swarm_mark:
            self._applied = Applied(swarm_mark, specialists=self._applied.specialists)
        self._state = RolloutState()
        self._fetching: ChunkedFile | None = None
        self._woken = Wakeup()
        self._interruptible = trio.CancelScope()

    def plan(self) -> Plan | None:
        manifest, me = self._ledger.current, self._network.identity.peer_id
        return manifest.plan(me, self._target.labels) if manifest else None

    def state(self) -> RolloutState:
        if not self._ledger.heads:
            return RolloutState()
        current, *losers = (each.manifest.change for each in self._ledger.heads)
        me, stage = self._network.identity.peer_id, current.stage
        state = replace(
            self._state,
            number=self._applied.number,
            latest=current.number,
            left_out=stage is not None and not stage.includes(me, self._target.labels),
            lost=as_cause("; ".join(f"{each.number}, {each.summary}" for each in losers)),
        )
        if file := self._fetching:
            cause = "It waits for swarm.monthly_cap_mb." if self._network.near_cap else ""
            done, size = file.held_bytes, file.id.size
            return replace(state, state="fetching", cause=cause, fetched=done, total=size)
        if state.state == "current" and (tenant := self._forgotten_tenant()):
            cause = (
                f"The tenant {tenant} was erased here, and takes no specialist until "
                f"`gnusnode vtg forget {tenant} --refill` and a restart."
            )
            return replace(state, state="refused", cause=as_cause(cause))
        return state

    def _forgotten_tenant(self) -> str | None:
        """One for which the manifest has a specialist that this device would otherwise serve."""
        plan = self.plan()
        wanted = plan.specialists if plan and self._target.model else ()
        tenants = (self._network.keys.tenant_tagged(each.tenant) for each in wanted)
        return next((each for each in tenants if each and not self._files.shares(each)), None)

    def wake(self) -> None:
        """The manifest has changed, or the device has."""
        self._state = replace(self._state, state="trying", cause="")
        self._woken.set()
        self._interruptible.cancel()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        task_status.started()
        retries, wait_s = Backoff(FIRST_RETRY_S, LAST_RETRY_S), math.inf
        while True:
            await self._woken.wait(wait_s)
            manifest = self._ledger.current
            error = await self._attempt(manifest) if manifest else None
            wait_s = retries.next_s() if isinstance(error, StorageError) else math.inf
            if error is None:
                retries.reset()

    async def _attempt(self, manifest: Manifest) -> Exception | None:
        try:
            if manifest.number < self._applied.number:  # the later one was lost from the disk
                raise SettingError(f"This device has run manifest {self._applied.number} already.")
            await self._prune()  # first, to make room
            await self._follow(manifest.plan(self._network.identity.peer_id, self._target.labels))
        except _Superseded:
            return None
        except Exception as error:
            known = first_error(error)
            cause = as_cause(str(known or repr(error)))
            if cause != self._state.cause:
                trace = None if known else error
                log.error("manifest refused", number=manifest.number, cause=cause, exc_info=trace)
            self._state = replace(self._state, state="refused", cause=cause)
            return known or error
        if self._applied.number != manifest.number:
            log.info("manifest in effect", number=manifest.number)
            self._applied.number = manifest.number
            self._save()
        if not self._woken.is_set():
            self._state = replace(self._state, state="current", cause="")
        await self._prune()
        return None

    async def _follow(self, plan: Plan) -> None:
        model = plan.model
        layer = FleetLayer(dict(plan.settings), model.path if model else None)
        overridden, budget_mb = self._target.check(layer)
        self._state = replace(self._state, overridden=tuple(sorted(overridden))[:MAX_OVERRIDDEN])
        if MODEL in overridden:
            layer = replace(layer, model=None)
        elif model and layer.model != self._target.layer.model:
            if budget_mb is not None and model.file.size > budget_mb * MB:
                raise ModelError(
                    f"{model.name} takes {math.ceil(model.file.size / MB)} MB, and "
                    f"model.budget_mb is {budget_mb}."
                )
            async with self._transfer(model.file):
                await self._files.fetch_model(model)
            for tenant, each in self._mine(plan):
                with suppress(Unreachable):
                    await self._fetch(each, tenant, GIVE_WAY_S)
        if layer != self._target.layer:
            with self._counting_tries():
                await self._target.run_with(layer)
        if layer != self._applied.layer:
            self._applied.layer = layer
            self._save()
        await self._follow_specialists(plan)

    async def _follow_specialists(self, plan: Plan) -> None:
        """One that is refused, or that no peer sends, does not hold up the others."""
        if self._target.model is None:
            return
        wanted = {(tenant, each.name): each for tenant, each in self._mine(plan)}
        placed = {(each.tenant, each.name): each for each in self._applied.specialists}
        async with self._target.specialists() as store:
            if store:
                store.awaited = set(wanted)
        for key in placed.keys() - wanted.keys():
            async with self._target.specialists() as store:
                if store:
                    await _withdraw(store, placed[key])
                    self._applied.specialists.remove(placed[key])
                    self._save()
        for key in wanted.keys() - placed.keys():
            self._applied.specialists.append(placed.setdefault(key, Placed(*key)))
        waiting, refusals = deque(wanted), []
        while waiting:
            key = waiting.popleft()
            try:
                await self._place(wanted[key], placed[key], GIVE_WAY_S if waiting else math.inf)
            except Unreachable:
                waiting.append(key)
            except GnusError as error:
                refusals.append(error)
        if refusals:
            raise refusals[0]

    async def _place(self, wanted: SpecialistFile, placed: Placed, give_up_s: float) -> None:
        model, hash = self._target.model, wanted.file.hash
        if model and wanted.model != model.fingerprint.hex():
            raise ModelError(f"{wanted.name} was taught on another model than {model.name}.")
        async with self._target.specialists() as store:
            if store is None:
                return
            needed = _needs(store, placed, hash)
            if needed and wanted.file.size > store.max_file_bytes:
                raise ModelError(f"{wanted.name} is larger than specialists.budget_mb.")
        file = await self._fetch(wanted, placed.tenant, give_up_s) if needed else None
        async with self._target.specialists() as store:
            if store and file:
                with self._counting_tries():
                    await _install(store, placed, hash, file, self._save)
            held = store and store.held.get((placed.tenant, placed.name))
        if held and held.hash != hash:
            overridden = (*self._state.overridden, f"specialist {wanted.name}")
            self._state = replace(self._state, overridden=overridden[:MAX_OVERRIDDEN])
        if placed.asked != hash:
            placed.asked = hash
            self._save()

    def _mine(self, plan: Plan) -> Iterator[tuple[str, SpecialistFile]]:
        """The specialists of the tenants that this device has."""
        for each in plan.specialists:
            tenant = self._network.keys.tenant_tagged(each.tenant)
            if tenant and self._files.shares(tenant):
                yield tenant, each

    async def _fetch(self, wanted: SpecialistFile, tenant: str, give_up_s: float) -> Path:
        async with self._transfer(wanted.file):
            await self._files.fetch(wanted.file, tenant, give_up_s)
        return (await self._files.open(wanted.file)).path

    @asynccontextmanager
    async def _transfer(self, id: FileId) -> AsyncIterator[None]:
        """A transfer is the one step that may never end, so `wake` interrupts it."""
        self._fetching = await self._files.open(id)
        try:
            with trio.CancelScope() as self._interruptible:
                if self._woken.is_set():
                    self._interruptible.cancel()
                yield
        finally:
            self._fetching = None
        if self._woken.is_set():
            raise _Superseded

    @contextmanager
    def _counting_tries(self) -> Iterator[None]:
        """A manifest that gets the process killed, as for memory, must not do so at every start."""
        applied, change = self._applied, self._ledger.heads[0].manifest.change.id
        tries = applied.tries if applied.trying == change else 0
        if tries >= MAX_TRIES:
            raise SettingError(f"The node died {tries} times while it tried this manifest.")
        applied.trying, applied.tries = change, tries + 1
        self._save()
        try:
            yield
        finally:
            applied.trying, applied.tries = "", 0
            self._save()

    async def _prune(self) -> None:
        model = self._target.model
        paths = self._applied.layer.model, model and model.settings.name
        await self._files.prune([Path(each).parent.name for each in paths if each])

    def _save(self) -> None:
        write_applied(self._home, self._applied)


class _Superseded(Exception):
    """There is a newer plan than the one that was being followed."""


def _needs(store: SpecialistStore, placed: Placed, hash: str) -> bool:
    """Not if the device has replaced this very file since, since the manifest lies beneath it."""
    held = store.held.get((placed.tenant, placed.name))
    return held is None or hash not in (held.hash, placed.asked)


async def _install(
    store: SpecialistStore, placed: Placed, hash: str, file: Path, save: Callable[[], None]
) -> None:
    key = placed.tenant, placed.name
    held = store.held.get(key)
    with explained(f"Cannot install {placed.name}"):
        if held and held.hash not in placed.installed:
            own = await trio.Path(store.path(*key)).read_bytes()
            await trio.to_thread.run_sync(replace_file, _aside(store, placed), own)
        data = await trio.Path(file).read_bytes()
    # Saved first, so that after a kill the file is not taken for the device's own.
    placed.installed = [each for each in placed.installed if held and each == held.hash] + [hash]
    save()
    await store.install(placed.tenant, data)


async def _withdraw(store: SpecialistStore, placed: Placed) -> None:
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
