"""A node's part in the swarm: builds and runs the network, presence and gossip."""

import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import structlog
import trio

from gnusnode.base import failures
from gnusnode.base.errors import SettingError
from gnusnode.base.home import Home, VersionedJsonFile
from gnusnode.base.limits import Backoff
from gnusnode.base.tenants import LASTING_BYTES, Tenant, read_key
from gnusnode.inference.policy.outcome import Outcome
from gnusnode.swarm.gossip_catchup import GossipCatchup
from gnusnode.swarm.learning.outcome_events import EVENTS, OutcomeGossip, Seed
from gnusnode.swarm.membership.address_book import AddressBook
from gnusnode.swarm.membership.handshake import ADVICE, CLONE, MAX_TENANTS, CloneWitness, Handshake
from gnusnode.swarm.membership.models import other_models
from gnusnode.swarm.membership.reputation import StoredReputations
from gnusnode.swarm.membership.revocation import RevocationStore
from gnusnode.swarm.membership.roster import PROFILES, Roster
from gnusnode.swarm.peer_network import PeerNetwork
from gnusnode.swarm.presence import Presence
from gnusnode.swarm.protocol.address import Address, from_setting
from gnusnode.swarm.protocol.identity import Identity, Sequencer, load_identity, renew_identity
from gnusnode.swarm.protocol.keys import Keys, derive
from gnusnode.swarm.protocol.profile import DeviceInfo, Profile
from gnusnode.swarm.protocol.wire import Envelope
from gnusnode.swarm.settings import SwarmSettings
from gnusnode.swarm.traffic_meter import TrafficMeter

if TYPE_CHECKING:
    from gnusnode.swarm.p2p.transport import Libp2pTransport

log = structlog.get_logger()

CAP_POLL_S = 1.0
RESTART_S = 5.0
FIRST_SAVE_S = 5.0
SAVE_S = 600.0
MAX_PROBLEMS = 32


class Swarm:
    """The owner of a node's networking tasks, which keeps the transport online."""

    def __init__(
        self,
        home: Home,
        settings: SwarmSettings,
        identity: Identity,
        tenants: Mapping[str, Tenant],
        profile: Callable[[], Profile],
        seed: Seed = lambda family, drafter, offset: None,
        device: Callable[[], DeviceInfo] = DeviceInfo,
        on_renewed: Callable[[], None] = lambda: None,
    ) -> None:
        keys = Keys(tenants, read_key(settings.key_file) if settings.key_file else None)
        _check(settings, keys)
        self.settings = settings
        self.meter = TrafficMeter(home, settings.monthly_cap_mb)
        self.revocations = RevocationStore(home, identity, keys)
        stable_half = (keys.swarm_key or b"")[:LASTING_BYTES]
        self.roster = Roster(home, derive(stable_half, b"roster", settings.name.encode(), 8).hex())
        self.network = PeerNetwork(
            settings.name, identity, keys, self.roster, Sequencer(home), self.meter
        )
        self.network.banned = self.revocations.revoked
        bootstrap = [from_setting("bootstrap", each) for each in settings.bootstrap]
        self.address_book = AddressBook(
            self.roster, bootstrap, metered=settings.monthly_cap_mb is not None
        )
        self.events = OutcomeGossip(self.network, profile, seed)
        self.transport: Libp2pTransport | None = None
        self._listen = [from_setting("listen", each) for each in settings.listen]
        self._announce = [from_setting("announce", each) for each in settings.announce]
        self.on_renewed = on_renewed  # must build the swarm again
        self._home, self._profile = home, profile
        self._reputations = VersionedJsonFile(home.path / "reputation.json", StoredReputations)
        if stored := self._reputations.read():
            self.network.reputation.restore(stored, time.monotonic())
        self._saved_reputations = self.network.reputation.dump(time.monotonic())
        self.network.on_quarantine(lambda peer_id: self._save_reputations())
        self._witness = CloneWitness(identity, self._renew_identity)
        self.network.serve(CLONE, self._witness.answer)
        self._presence = Presence(self.network, self.address_book, profile, device)
        self._catchup = GossipCatchup(self.network)
        self._catchup.keep(PROFILES, self._presence.others)
        self._catchup.keep(EVENTS, self.events.kept)
        self._handshake = Handshake(
            settings.name, identity.peer_id, keys, self.revocations, self.adopt
        )

    @property
    def addresses(self) -> list[str]:
        """Where peers can dial this node."""
        peer_id = self.network.identity.peer_id
        return [str(replace(each, peer=peer_id)) for each in self._presence.addresses]

    @property
    def seeks_others(self) -> bool:
        """Whether it was told where to look for a swarm. The first node waits to be dialled."""
        others = self.address_book.bootstrap.keys() - {self.network.identity.peer_id}
        return bool(others) or self.settings.mdns

    def known_members(self) -> set[str]:
        """Every device, present or not: this node too, and none that was revoked or forgotten."""
        known = {self.network.identity.peer_id, *self.roster.members, *self.revocations.kept}
        return known - self.revocations.revoked - self.roster.forgotten.keys()

    def observe(self, outcome: Outcome) -> None:
        if not self.settings.alone:
            self.events.observe(outcome)

    def adopt(self, *revocations: Envelope, appointments: Sequence[Envelope] = ()) -> None:
        """Each neighbour must then prove the new key, and gets the news in that handshake."""
        if self.revocations.adopt(*revocations, appointments=appointments):
            newly_revoked = self.revocations.revoked - self.network.banned
            self.network.banned = self.revocations.revoked
            for peer_id in newly_revoked:
                self.network.expel(peer_id)
            if self.transport:
                self.transport.host.hang_up_on_all("the keys were replaced")

    def faults(self) -> Iterator[str]:
        for peer_id in sorted(self.revocations.revoked & self.revocations.kept):
            yield (
                "Two revocations crossed, and the later gave the new keys to a device that the "
                f"other shuts out. Run `gnusnode swarm revoke {peer_id}` again."
            )

    def status(self) -> dict[str, Any]:
        """The swarm's part of `GET /gnus/v1/status`."""
        members, name = self.network.members(), self.roster.name
        unreachable = self._unreachable()
        quarantined = self.network.reputation.causes(time.monotonic())
        return {
            "peer_id": self.network.identity.peer_id,
            "addresses": self.addresses,
            "peers": [
                asdict(each) | {"name": name(each.peer_id), "tenants": sorted(each.tenants)}
                for each in members
            ],
            "events": {"sent": self.events.sent, "received": self.events.received},
            "swarm": {
                "name": self.settings.name,
                "state": self._state,
                "size": self.network.size,
                "bytes_sent": self.meter.sent,
                "bytes_received": self.meter.received,
                "unreachable": unreachable,
                "quarantined": quarantined,
                "names": {each: name(each) for each in unreachable | quarantined if name(each)},
                "other_models": other_models(self._profile(), members),
            },
        }

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Raises SettingError, before it has started, if it cannot listen."""
        if self.settings.alone:
            task_status.started()
            return
        async with AsyncExitStack() as ports:
            await self._bind(ports)  # a mistake stops the start; later ones are only retried
        ready = trio.Event()
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._stay_online, ready)
                nursery.start_soon(self._presence.run)
                nursery.start_soon(self._catchup.run)
                nursery.start_soon(self.events.run)
                nursery.start_soon(self._save_periodically)
                await ready.wait()
                task_status.started()
        finally:
            self._save()
            self.meter.save()

    def _unreachable(self) -> dict[str, str]:
        """Why the bootstrap nodes, and the peers that were tried last, are not connected."""
        book, me = self.address_book, self.network.identity.peer_id
        latest = {*list(book.dial_failures)[-MAX_PROBLEMS:], *book.bootstrap}
        causes = {peer: each.cause for peer, each in book.dial_failures.items() if peer in latest}
        ports = {each.port for each in (*self._listen, *self._announce)}
        if self._state == "searching" and {a.port for a in book.bootstrap.get(me, ())} - ports:
            causes[me] = f"this bootstrap node has this node's own identity. {ADVICE}"
        return causes

    def _renew_identity(self) -> None:
        """Another device has this node's identity, and was connected first."""
        if load_identity(self._home) != self.network.identity:
            return  # several neighbours may say so
        try:
            renew_identity(self._home)
        except OSError as error:
            log.error("another device has this node's identity", cannot_renew=error.strerror)
        else:
            log.warning("another device has this node's identity; taking a new one")
            self.on_renewed()

    @property
    def _state(self) -> str:
        if self.settings.alone:
            return "alone"
        if self.transport is None:
            return "capped" if self.meter.wait_s else "offline"
        return "joined" if self.roster.neighbours else "searching"

    async def _stay_online(self, ready: trio.Event) -> None:
        while True:
            while wait_s := self.meter.wait_s:
                log.warning("monthly cap reached", offline_hours=round(wait_s / 3600, 1))
                ready.set()
                await trio.sleep(min(wait_s + 1, 3600))
                self.meter.save()
            try:
                await self._go_online(ready)
            except Exception as error:
                # Nothing that libp2p does may stop the node serving.
                failures.record("the swarm's host", error)
                ready.set()
                await trio.sleep(RESTART_S)

    async def _go_online(self, ready: trio.Event) -> None:
        """Returns when the monthly cap is reached."""
        from gnusnode.swarm.p2p.transport import (
            Libp2pTransport,  # slow to import, and a lone node never needs it
        )

        async with AsyncExitStack() as ports:
            listeners, local = await self._bind(ports)
            self._presence.direct = tuple(replace(at, peer=None) for at in self._announce or local)
            self.transport = Libp2pTransport(
                self.settings,
                self.network,
                self.meter,
                self.address_book,
                self._presence,
                self._handshake,
                self._witness.instance,
            )
            self._presence.on_change = self.transport.dialer.wake
            try:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self.transport.run, listeners, local, ready.set)
                    await self._reach_cap()
                    nursery.cancel_scope.cancel()
            finally:
                self.transport = None
                self._presence.direct = ()

    async def _bind(self, ports: AsyncExitStack) -> tuple[list[trio.SocketListener], list[Address]]:
        from gnusnode.swarm.p2p import tcp

        listeners = [await ports.enter_async_context(await tcp.bind(at)) for at in self._listen]
        # Port 0 is chosen once, so that the address holds when the node comes back online.
        self._listen = [
            replace(address, port=each.socket.getsockname()[1], peer=self.network.identity.peer_id)
            for address, each in zip(self._listen, listeners, strict=True)
        ]
        return listeners, [local for each in self._listen for local in tcp.reachable_at(each)]

    async def _reach_cap(self) -> None:
        if self.settings.monthly_cap_mb is None:
            await trio.sleep_forever()
        while not self.meter.exhausted:  # noqa: ASYNC110 - the sockets enforce it meanwhile
            await trio.sleep(CAP_POLL_S)

    async def _save_periodically(self) -> None:
        """Often at first, while members are being found, then seldom, to limit flash wear."""
        saves = Backoff(FIRST_SAVE_S, SAVE_S)
        while True:
            await trio.sleep(saves.next_s())
            self._save()

    def _save(self) -> None:
        for peer_id, neighbour in self.roster.neighbours.items():
            self.roster.hear(peer_id, neighbour.quiet_s())
        self.roster.save()
        self._save_reputations()

    def _save_reputations(self) -> None:
        reputations = self.network.reputation.dump(time.monotonic())
        if reputations != self._saved_reputations and self._reputations.write(reputations):
            self._saved_reputations = reputations


def _check(settings: SwarmSettings, keys: Keys) -> None:
    if not re.fullmatch(r"[\w.-]{1,64}", settings.name, re.ASCII):
        raise SettingError(
            f"swarm.name cannot be {settings.name!r}: use up to 64 letters, digits, dots, dashes "
            "and underscores."
        )
    for name in ("mdns", "relay", "announce"):
        if getattr(settings, name) and not settings.listen:
            raise SettingError(f"swarm.{name} needs swarm.listen, such as /ip4/0.0.0.0/tcp/4001.")
    if len(keys.tenants) > MAX_TENANTS:
        raise SettingError(f"At most {MAX_TENANTS} tenants can be keyed or public.")
