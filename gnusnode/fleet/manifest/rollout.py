"""Makes this device run what the manifest asks of it: check, fetch, try, and report.

What needs no download is done first, and again after each file. A part that is refused or stuck
holds up no other.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass, field, replace
from itertools import cycle
from pathlib import Path
from typing import NamedTuple, Protocol

import structlog
import trio

from gnusnode.base.constants import MB
from gnusnode.base.errors import GnusError, ModelError, SettingError, StorageError, first_error
from gnusnode.base.home import Home
from gnusnode.base.limits import Backoff
from gnusnode.base.wakeup import Wakeup
from gnusnode.fleet.manifest.applied import Applied, FleetLayer, read_applied, write_applied
from gnusnode.fleet.manifest.document import MODEL, Manifest, ModelFile, Plan, SpecialistFile
from gnusnode.fleet.manifest.exchange import Ledger
from gnusnode.fleet.manifest.files import FleetFiles
from gnusnode.fleet.manifest.specialists import Key, Placement
from gnusnode.fleet.status.messages import MAX_OVERRIDDEN, RolloutState, as_cause
from gnusnode.inference.model.loading import Model
from gnusnode.swarm.files.chunked_file import ChunkedFile
from gnusnode.swarm.protocol.network import Unreachable
from gnusnode.swarm.swarm import Swarm
from gnusnode.teaching.specialists.store import SpecialistStore

log = structlog.get_logger()

FIRST_RETRY_S, LAST_RETRY_S = 2.0, 600.0  # after the disk refused
MAX_TRIES = 2  # of one manifest, that the process did not survive
STUCK_S = 20.0  # without a chunk, after which a file is a fault and gives way to the next
NOBODY_MET = "It has never reached its fleet, so it may not run what the manifest says."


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


@dataclass
class _Progress:
    """Of one attempt at a plan."""

    missing: dict[ModelFile | SpecialistFile, ChunkedFile] = field(default_factory=dict)
    unserved: list[str] = field(default_factory=list)  # the specialists that it has no version of
    overridden: list[str] = field(default_factory=list)
    refusals: list[GnusError] = field(default_factory=list)
    # What failed once is not tried again in this attempt.
    failed: list[tuple[FleetLayer | ModelFile | SpecialistFile, GnusError]] = field(
        default_factory=list
    )
    arrived_earlier: dict[str, int] = field(default_factory=dict)  # at least `STUCK_S` ago

    @property
    def held(self) -> dict[str, int]:
        return {each.id.hash: each.held_bytes for each in self.missing.values()}

    @property
    def arrived(self) -> dict[str, int]:
        return {each.id.hash: each.arrived for each in self.missing.values()}

    def failure_of(self, part: object) -> GnusError | None:
        return next((error for each, error in self.failed if each == part), None)

    @contextmanager
    def refusing(self) -> Iterator[None]:
        try:
            yield
        except GnusError as error:
            self.refusals.append(error)

    async def watch(self) -> None:
        while True:
            arrived = self.arrived
            await trio.sleep(STUCK_S)
            self.arrived_earlier = arrived

    def delays(self) -> Iterator[str]:
        if self.arrived.items() <= self.arrived_earlier.items():
            names = ", ".join(each.name for each in self.missing)
            yield f"No chunk of {names} has come for {STUCK_S:g} s. Is a holder of it online?"
        if self.arrived_earlier and self.unserved:
            yield f"It serves without {', '.join(self.unserved)}, which it has yet to fetch."
        yield from map(str, self.refusals[:1])


class Rollout:
    """The task that follows the manifest in force."""

    def __init__(
        self,
        home: Home,
        swarm_mark: str,
        swarm: Swarm,
        ledger: Ledger,
        files: FleetFiles,
        target: Target,
    ) -> None:
        self._home, self._swarm, self._network, self._target = home, swarm, swarm.network, target
        self._ledger, self._files = ledger, files
        self._applied = read_applied(home)
        if self._applied.swarm != swarm_mark:
            self._applied = Applied(swarm_mark, specialists=self._applied.specialists)
        self._state = RolloutState()
        self._progress = _Progress()
        self._woken = Wakeup()
        self._interruptible = trio.CancelScope()

    def plan(self) -> Plan | None:
        manifest, me = self._ledger.current, self._network.identity.peer_id
        return manifest.plan(me, self._target.labels) if manifest else None

    def state(self) -> RolloutState:
        manifest, progress = self._ledger.current, self._progress
        if manifest is None:
            alone = self._swarm.seeks_others and not self._swarm.roster.members
            return RolloutState(cause=NOBODY_MET if alone else "")
        me, stage = self._network.identity.peer_id, manifest.change.stage
        state = replace(
            self._state,
            number=self._applied.number,
            latest=manifest.number,
            overridden=tuple(progress.overridden[:MAX_OVERRIDDEN]),
            left_out=stage is not None and not stage.includes(me, self._target.labels),
            lost=as_cause("; ".join(f"{c.number}, {c.summary}" for c in self._ledger.lost)),
        )
        if state.state == "fetching":
            capped = ["It waits for swarm.monthly_cap_mb."] if self._network.near_cap else []
            # While it tries again, the last refusal stands.
            cause = as_cause(" ".join([*capped, *progress.delays()])) or state.cause
            size = sum(each.file.size for each in progress.missing)
            return replace(state, cause=cause, fetched=sum(progress.held.values()), total=size)
        if state.state == "current" and (tenant := self._forgotten_tenant()):
            cause = (
                f"The tenant {tenant} was erased here, and takes no specialist until "
                f"`gnusnode vtg refill {tenant}` and a restart."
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
        applied, appointments = self._applied, len(self._ledger.authority.operators.chain)
        try:
            # The later one was lost from the disk, unless its signer has been replaced.
            if manifest.number < applied.number and appointments <= applied.appointments:
                raise SettingError(f"This device has run manifest {applied.number} already.")
            await self._prune()  # first, to make room
            await self._follow(manifest.plan(self._network.identity.peer_id, self._target.labels))
        except Exception as error:
            known = first_error(error)
            cause = as_cause(str(known or repr(error)))
            if cause != self._state.cause:
                trace = None if known else error
                log.error("manifest refused", number=manifest.number, cause=cause, exc_info=trace)
            self._state = replace(self._state, state="refused", cause=cause)
            return known or error
        if self._woken.is_set():
            return None
        if (applied.number, applied.appointments) != (manifest.number, appointments):
            log.info("manifest in effect", number=manifest.number)
            applied.number, applied.appointments = manifest.number, appointments
            self._save()
        self._state = replace(self._state, state="current", cause="")
        await self._prune()
        return None

    async def _follow(self, plan: Plan) -> None:
        """Raises the first refusal, once all else is done. A full disk counts first."""
        self._progress = progress = _Progress()
        async with trio.open_nursery() as nursery:
            await self._use_what_is_here(plan)
            nursery.start_soon(progress.watch)
            while progress.missing and not self._woken.is_set():
                await self._fetch_one()
                if not self._woken.is_set():
                    await self._use_what_is_here(plan)
            nursery.cancel_scope.cancel()
        if progress.refusals and not self._woken.is_set():
            raise max(progress.refusals, key=lambda each: isinstance(each, StorageError))

    async def _fetch_one(self) -> None:
        """Whichever comes first. It is the one step that may never end, so `wake` interrupts it."""
        missing = self._progress.missing
        give_up_s = STUCK_S if len(missing) > 1 else math.inf
        self._state = replace(self._state, state="fetching")
        with trio.CancelScope() as self._interruptible:
            for each in cycle(missing):
                tag = each.tenant if isinstance(each, SpecialistFile) else b""
                tenant = self._network.keys.tenant_tagged(tag)
                try:
                    await self._files.fetch(each.file, tenant, give_up_s)
                except Unreachable:
                    continue
                except GnusError as error:
                    self._progress.failed.append((each, error))
                break
        self._state = replace(self._state, state="trying")

    async def _use_what_is_here(self, plan: Plan) -> None:
        progress, path = self._progress, plan.model.path if plan.model else None
        own_model = MODEL in self._target.check(replace(self._target.layer, model=path)).overridden
        model = None if own_model else plan.model
        await self._use_specialists(plan, model)  # which must not wait for a reload
        progress.missing, progress.unserved, progress.refusals = {}, [], []
        await self._use_layer(plan, model)
        overridden, budget_mb = self._target.check(replace(self._target.layer, model=path))
        progress.overridden = sorted(overridden)
        await self._use_specialists(plan, model)
        if model and model.path != self._target.layer.model:
            if budget_mb is not None and model.file.size > budget_mb * MB:
                size_mb = math.ceil(model.file.size / MB)
                cause = f"{model.name} takes {size_mb} MB, and model.budget_mb is {budget_mb}."
                progress.refusals.append(ModelError(cause))
            else:  # its specialists first, so that it does not start without them
                for each in self._mine(plan.specialists).values():
                    await self._want(each)
                await self._want(model)

    async def _want(self, wanted: ModelFile | SpecialistFile) -> Path | None:
        """The file, if it is here. Otherwise it is fetched next."""
        file = await self._files.open(wanted.file)
        if not file.lacking:
            return file.path
        if error := self._progress.failure_of(wanted):
            self._progress.refusals.append(error)
        else:
            self._progress.missing[wanted] = file
        return None

    # The settings and the model

    async def _use_layer(self, plan: Plan, model: ModelFile | None) -> None:
        """All at once, and if that is refused, one key at a time."""
        wanted = FleetLayer(dict(plan.settings), model.path if model else None)
        if model and model.path != self._target.layer.model:
            wanted = replace(wanted, model=self._target.layer.model)
            with self._progress.refusing():
                if await self._files.has_model(model):
                    wanted = replace(wanted, model=model.path)
        if await self._try(wanted):
            keys = sorted({*self._target.layer.settings, *wanted.settings})
            # A setting may suit only the old model, or only the new.
            steps = *keys, MODEL, *keys
            errors = {key: await self._try(self._target.layer.taking(key, wanted)) for key in steps}
            self._progress.refusals += filter(None, errors.values())

    async def _try(self, layer: FleetLayer) -> GnusError | None:
        """Returns why the node refused it, if it did."""
        if error := self._progress.failure_of(layer):
            return error
        if layer != self._target.layer:
            try:
                with self._counting_tries():
                    await self._target.run_with(layer)
            except GnusError as refusal:
                self._progress.failed.append((layer, refusal))
                return refusal
        if layer != self._applied.layer:
            self._applied.layer = layer
            self._save()
        return None

    # The specialists

    async def _use_specialists(self, plan: Plan, model: ModelFile | None) -> None:
        async with self._target.specialists() as store:
            if store is None or (running := self._target.model) is None:
                return
            named = wanted = self._mine(plan.specialists)
            if model and model.path != self._target.layer.model:
                # Until the new model runs, the old one keeps its specialists.
                named, taught_on = named | self._mine(plan.dormant), running.fingerprint.hex()
                wanted = {key: each for key, each in named.items() if each.model == taught_on}
            store.awaited = set(named)
            placement = Placement(store, self._applied.specialists, self._save)
            with self._progress.refusing():
                await placement.withdraw_all(but=named)
            for key, each in wanted.items():
                with self._progress.refusing():
                    if each.model != running.fingerprint.hex():
                        cause = f"{each.name} was taught on another model than {running.name}."
                        raise ModelError(cause)
                    await self._place(store, placement, key, each, each in plan.restored)

    async def _place(
        self,
        store: SpecialistStore,
        placement: Placement,
        key: Key,
        wanted: SpecialistFile,
        restored: bool,
    ) -> None:
        hash = wanted.file.hash
        if placement.needs(key, hash):
            if wanted.file.size > store.max_file_bytes:
                raise ModelError(f"{wanted.name} is larger than specialists.budget_mb.")
            file = await self._want(wanted)
            if file is None:
                if restored:  # what was taken back must not answer meanwhile
                    await placement.withdraw(key)
                if key not in store.held:
                    self._progress.unserved.append(wanted.name)
                return
            with self._counting_tries():
                await placement.install(key, hash, file)
        if placement.settle(key, hash):
            self._progress.overridden.append(f"specialist {wanted.name}")

    def _mine(self, specialists: Iterable[SpecialistFile]) -> dict[Key, SpecialistFile]:
        """Those of the tenants that this device has."""
        mine = {}
        for each in specialists:
            tenant = self._network.keys.tenant_tagged(each.tenant)
            if tenant and self._files.shares(tenant):
                mine[tenant, each.name] = each
        return mine

    @contextmanager
    def _counting_tries(self) -> Iterator[None]:
        """A manifest that gets the process killed, as for memory, must not do so at every start."""
        applied, current = self._applied, self._ledger.current
        change = current.change.id if current else ""
        tries = applied.tries if applied.trying == change else 0
        if tries >= MAX_TRIES:
            raise SettingError(f"The node died {tries} times while it tried this manifest.")
        applied.trying, applied.tries = change, tries + 1
        self._save()
        try:
            yield
        finally:
            applied.tries = tries  # an earlier death counts still: another part may be its cause
            self._save()

    async def _prune(self) -> None:
        model = self._target.model
        paths = self._applied.layer.model, model and model.settings.name
        await self._files.prune([Path(each).parent.name for each in paths if each])

    def _save(self) -> None:
        write_applied(self._home, self._applied)
